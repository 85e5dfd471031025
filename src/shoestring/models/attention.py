"""Self-attention, cross-attention and the key-value cache."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.devices import backend_of
from shoestring.kernels.attention import Heads, fused_attention, has_attention_kernel
from shoestring.models.layers import Branch, Projection, RMSNorm
from shoestring.models.positions import rotate
from shoestring.settings.architecture import Architecture

_LONGEST_PLAIN_ROW = 512  # beyond it the score matrices outgrow the processor's cache


class AttentionContext(NamedTuple):
    """What the blocks of a stack share in one pass."""

    angles: tuple[Tensor, Tensor] | None
    bias: Tensor | None  # added to the scores: padding, relative positions, the future
    causal: bool  # and no bias is needed to say so
    source: Tensor | None = None  # an encoder's output
    source_bias: Tensor | None = None


class KeyValueCache:
    """One block's keys and values for the tokens seen so far."""

    def __init__(self, capacity: int) -> None:
        self.length = 0
        self._cross: tuple[Tensor, Tensor] | None = None
        self._capacity = capacity
        self._held: Tensor | None = None  # [2, rows, heads, capacity, head width]

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append the keys and values of new tokens, and return those of all tokens so far."""
        rows, heads, count, head_width = keys.shape
        if self._held is None:
            self._held = keys.new_empty(2, rows, heads, self._capacity, head_width)
        self._held[:, :, :, self.length : self.length + count] = torch.stack([keys, values])
        self.length += count
        return self._held[0, :, :, : self.length], self._held[1, :, :, : self.length]

    def project_source_once(
        self, project: Callable[[], tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        """Return the keys and values of the encoder's output. Only the first call makes them."""
        if self._cross is None:
            self._cross = project()
        return self._cross

    def keep_rows(self, rows: Tensor) -> None:
        """Forget all rows of the batch but these."""
        if self._cross is not None:
            keys, values = self._cross
            self._cross = keys[rows], values[rows]
        if self._held is not None:
            keys, values = self._held[:, :, :, : self.length].index_select(1, rows)
            self._held = None
            self.length = 0
            self.extend(keys, values)


def causal_bias(count: int, seen: int, like: Tensor) -> Tensor:
    """Return the bias that hides the future from the last `count` of `seen` positions."""
    return like.new_full((count, seen), -torch.inf).triu(seen - count + 1)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, causal: bool, dropout: float
) -> Tensor:
    """Return softmax(queries·keysᵀ/√(head width) + bias)·values, with the heads side by side.

    The inputs are [rows, heads, length, head width], and the result is [rows, length, channels].
    """
    queries_per_key = queries.shape[1] // keys.shape[1]
    if queries_per_key > 1:
        keys = keys.repeat_interleave(queries_per_key, dim=1)
        values = values.repeat_interleave(queries_per_key, dim=1)
    if bias is not None:
        bias = bias.to(queries.dtype)
    is_short_on_cpu = queries.is_cpu and queries.shape[2] <= _LONGEST_PLAIN_ROW
    # MPS refuses dropout where no input has a gradient, and would save no memory anyway.
    if is_short_on_cpu or (dropout and backend_of(queries.device).stores_scores):
        mixed = _attend_by_products(queries, keys, values, bias, causal, dropout)
    else:
        mixed = F.scaled_dot_product_attention(queries, keys, values, bias, dropout, causal)
    return mixed.transpose(1, 2).flatten(2)


def _attend_by_products(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, causal: bool, dropout: float
) -> Tensor:
    """Attend by two plain products, which on short rows beat torch's fused CPU kernel."""
    rows, heads, length, head_width = queries.shape
    future = causal_bias(length, length, queries) if causal else queries.new_zeros(())
    scores = torch.baddbmm(
        future,
        queries.flatten(0, 1),
        keys.flatten(0, 1).mT,
        beta=int(causal),
        alpha=head_width**-0.5,
    ).unflatten(0, (rows, heads))
    if bias is not None:
        scores = scores + bias
    return F.dropout(scores.softmax(dim=-1), dropout) @ values


def _split_heads(x: Tensor, head_width: int) -> Tensor:
    """Turn [rows, length, channels] into [rows, heads, length, head width]."""
    return x.unflatten(-1, (-1, head_width)).transpose(1, 2)


def _make_head_norm(config: Architecture) -> nn.Module:
    """Return the norm of each head's queries or keys, or an identity if the design has none."""
    if config.qk_norm:
        return RMSNorm(config.head_width, config.norm_eps)
    return nn.Identity()


class SelfAttention(Branch):
    """Attention among the tokens of one row."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self._config = config
        self._sizes = config.attention_sizes
        self.qkv = Projection(config.width, *self._sizes, bias=config.qkv_bias)
        self.query_norm = _make_head_norm(config)
        self.key_norm = _make_head_norm(config)
        self.out = Projection(self._sizes[0], config.width, bias=config.out_bias, is_output=True)

    @property
    def entry(self) -> Projection:
        return self.qkv

    def mix(self, x: Tensor, context: AttentionContext, cache: KeyValueCache | None) -> Tensor:
        """Attend, given the queries, keys and values side by side in `x`."""
        dropout = 0.0
        if self.training and self._config.drops_attention:
            dropout = self._config.dropout
        shares_keys = len(set(self._sizes)) > 1
        if cache is None and not dropout and not shares_keys and has_attention_kernel(x):
            return self._attend_by_kernel(x, context)
        parts = x.split(self._sizes, dim=-1)
        queries, keys, values = (_split_heads(part, self._config.head_width) for part in parts)
        queries = self.query_norm(queries)
        keys = self.key_norm(keys)
        if context.angles is not None:
            queries = rotate(queries, *context.angles)
            keys = rotate(keys, *context.angles)
        queries = queries.to(values.dtype)
        keys = keys.to(values.dtype)
        if cache is not None:
            keys, values = cache.extend(keys, values)
        return attend(queries, keys, values, context.bias, context.causal, dropout)

    def _attend_by_kernel(self, x: Tensor, context: AttentionContext) -> Tensor:
        config = self._config
        heads = Heads(
            config.heads, config.head_width, context.causal, context.angles, config.norm_eps
        )
        norm_weights = [*self.query_norm.parameters(), *self.key_norm.parameters()]
        return fused_attention(heads, x, None, context.bias, *norm_weights)


class CrossAttention(Branch):
    """Attention from a decoder's tokens to the encoder's output."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        queries, keys, values = config.attention_sizes
        self._heads = config.heads
        self._head_width = config.head_width
        self.query = Projection(config.width, queries)
        self.key_value = Projection(config.width, keys, values)
        self.out = Projection(queries, config.width, is_output=True)

    @property
    def entry(self) -> Projection:
        return self.query

    def mix(self, x: Tensor, context: AttentionContext, cache: KeyValueCache | None) -> Tensor:
        """Attend to the context's source, given the queries in `x`."""
        width = self._head_width
        if cache is None and has_attention_kernel(x):
            source = self.key_value(context.source)
            return fused_attention(Heads(self._heads, width), x, source, context.source_bias)

        def project() -> tuple[Tensor, Tensor]:
            keys, values = self.key_value(context.source).chunk(2, dim=-1)
            return _split_heads(keys, width).contiguous(), _split_heads(values, width).contiguous()

        if cache is None:
            keys, values = project()
        else:
            keys, values = cache.project_source_once(project)
        queries = _split_heads(x, width)
        return attend(queries, keys, values, context.source_bias, causal=False, dropout=0.0)
