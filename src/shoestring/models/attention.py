"""Self-attention, cross-attention and the key-value cache."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.kernels.attention import Heads, fused_attention, suits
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
        rows, heads, count, head_width = keys.shape
        if self._held is None:
            self._held = keys.new_empty(2, rows, heads, self._capacity, head_width)
        self._held[:, :, :, self.length : self.length + count] = torch.stack([keys, values])
        self.length += count
        return self._held[0, :, :, : self.length], self._held[1, :, :, : self.length]

    def cross(self, project: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """The keys and values of the encoder's output, which are projected only once."""
        self._cross = self._cross or project()
        return self._cross

    def keep(self, rows: Tensor) -> None:
        """Forget all other rows."""
        if self._cross is not None:
            self._cross = self._cross[0][rows], self._cross[1][rows]
        if self._held is not None:
            keys, values = self._held[:, :, :, : self.length].index_select(1, rows)
            self._held, self.length = None, 0
            self.extend(keys, values)


def causal_bias(count: int, seen: int, like: Tensor) -> Tensor:
    """For queries that are the last `count` of `seen` positions."""
    return like.new_full((count, seen), -torch.inf).triu(seen - count + 1)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, causal: bool, dropout: float
) -> Tensor:
    """[rows, heads, length, head width] in, and [rows, length, channels] out."""
    if (groups := queries.shape[1] // keys.shape[1]) > 1:
        keys, values = (part.repeat_interleave(groups, dim=1) for part in (keys, values))
    bias = None if bias is None else bias.to(queries.dtype)
    if queries.device.type != "cpu" or queries.shape[2] > _LONGEST_PLAIN_ROW:
        mixed = F.scaled_dot_product_attention(queries, keys, values, bias, dropout, causal)
        return mixed.transpose(1, 2).flatten(2)
    # On short rows, two plain products beat the fused CPU kernel, by several times in bf16.
    count, scale = queries.shape[2], queries.shape[3] ** -0.5
    future = causal_bias(count, count, queries) if causal else queries.new_zeros(())
    scores = torch.baddbmm(
        future, queries.flatten(0, 1), keys.flatten(0, 1).mT, beta=int(causal), alpha=scale
    ).unflatten(0, queries.shape[:2])
    weights = F.dropout((scores if bias is None else scores + bias).softmax(dim=-1), dropout)
    return (weights @ values).transpose(1, 2).flatten(2)


def _by_head(x: Tensor, head_width: int) -> Tensor:
    return x.unflatten(-1, (-1, head_width)).transpose(1, 2)


class SelfAttention(Branch):
    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self._config, self._sizes = config, config.attention_sizes
        self._dropout = config.dropout if config.drops_attention else 0.0
        self.qkv = Projection(config.width, *self._sizes, bias=config.qkv_bias)
        self.query_norm, self.key_norm = (
            RMSNorm(config.head_width, config.norm_eps) if config.qk_norm else nn.Identity()
            for _ in range(2)
        )
        self.out = Projection(self._sizes[0], config.width, bias=config.out_bias, is_output=True)

    @property
    def entry(self) -> Projection:
        return self.qkv

    def mix(self, x: Tensor, context: AttentionContext, cache: KeyValueCache | None) -> Tensor:
        dropout = self._dropout if self.training else 0.0
        can_fuse = cache is None and not dropout and len(set(self._sizes)) == 1
        if can_fuse and suits(x):
            return self._fused(x, context)
        parts = x.split(self._sizes, dim=-1)
        queries, keys, values = (_by_head(part, self._config.head_width) for part in parts)
        queries, keys = self.query_norm(queries), self.key_norm(keys)
        if context.angles is not None:
            queries, keys = rotate(queries, *context.angles), rotate(keys, *context.angles)
        queries, keys = queries.to(values.dtype), keys.to(values.dtype)
        if cache is not None:
            keys, values = cache.extend(keys, values)
        return attend(queries, keys, values, context.bias, context.causal, dropout)

    def _fused(self, x: Tensor, context: AttentionContext) -> Tensor:
        config, weights = self._config, [*self.query_norm.parameters(), *self.key_norm.parameters()]
        heads = Heads(
            config.heads, config.head_width, context.causal, context.angles, config.norm_eps
        )
        return fused_attention(heads, x, None, context.bias, *weights)


class CrossAttention(Branch):
    def __init__(self, config: Architecture) -> None:
        super().__init__()
        queries, keys, values = config.attention_sizes
        self._heads, self._head_width = config.heads, config.head_width
        self.query = Projection(config.width, queries)
        self.key_value = Projection(config.width, keys, values)
        self.out = Projection(queries, config.width, is_output=True)

    @property
    def entry(self) -> Projection:
        return self.query

    def mix(self, x: Tensor, context: AttentionContext, cache: KeyValueCache | None) -> Tensor:
        width = self._head_width
        if cache is None and suits(x):
            heads, source = Heads(self._heads, width), self.key_value(context.source)
            return fused_attention(heads, x, source, context.source_bias)

        def project() -> tuple[Tensor, Tensor]:
            keys, values = self.key_value(context.source).chunk(2, dim=-1)
            return _by_head(keys, width).contiguous(), _by_head(values, width).contiguous()

        keys, values = project() if cache is None else cache.cross(project)
        return attend(_by_head(x, width), keys, values, context.source_bias, False, 0.0)
