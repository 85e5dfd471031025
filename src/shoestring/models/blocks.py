"""Blocks, and a stack of them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.models.attention import (
    AttentionContext,
    CrossAttention,
    KeyValueCache,
    SelfAttention,
    causal_bias,
)
from shoestring.models.layers import Branch, Dropout, FeedForward, make_norm
from shoestring.models.positions import RelativeBias, RotaryAngles, rotary_channels
from shoestring.settings.architecture import Architecture

_CHUNK_REACHES = 8  # the length of a chunk of a long row, under sliding-window attention
_OUTSIDE_WINDOW = -1e4  # finite, so that padding which sees only padding can still attend


class Block(nn.Module):
    """One layer. Each of its branches f computes x + f(Norm(x)) or, post-norm, Norm(x + f(x))."""

    def __init__(self, config: Architecture, is_first: bool, has_cross: bool) -> None:
        super().__init__()
        self.attention_norm = make_norm(config, is_present=config.first_norm or not is_first)
        self.attention = SelfAttention(config)
        self.cross_norm = make_norm(config, is_present=has_cross)
        self.cross = None
        if has_cross:
            self.cross = CrossAttention(config)
        self.feed_forward_norm = make_norm(config)
        self.feed_forward = FeedForward(config)
        self.dropout = Dropout(config)
        self._post_norm = config.post_norm

    def forward(
        self, x: Tensor, context: AttentionContext, cache: KeyValueCache | None = None
    ) -> Tensor:
        x = self._add_branch(x, self.attention_norm, self.attention, context, cache)
        if self.cross is not None:
            x = self._add_branch(x, self.cross_norm, self.cross, context, cache)
        return self._add_branch(x, self.feed_forward_norm, self.feed_forward)

    def _add_branch(self, x: Tensor, norm: nn.Module, branch: Branch, *context: object) -> Tensor:
        """Return `x` plus what a branch makes of it, with the norm before or after."""
        if self._post_norm:
            return norm(x + self.dropout(branch(x, *context)))
        if branch.can_fuse(x, norm):
            return branch.run_fused(x, norm, self.dropout, *context)
        return x + self.dropout(branch(norm(x), *context))


class Depth:
    """Which blocks run. Every stack and copy of a model shares one."""

    def __init__(self) -> None:
        self.choose(None)

    def choose(self, training: Sequence[int] | None, scoring: Sequence[int] | None = None) -> None:
        """Set the numbers of the blocks that run in training and in scoring. None means all."""
        self._training = training
        self._scoring = scoring

    def __deepcopy__(self, _: object) -> "Depth":
        return self

    def active(self, layers: int, training: bool) -> list[int]:
        """Return the numbers of the blocks that run, in a stack of so many layers."""
        chosen = self._training if training else self._scoring
        return [layer for layer in range(layers) if chosen is None or layer in chosen]


class Stack(nn.Module):
    """The blocks of an encoder or a decoder, with their positions, masks and final norm."""

    def __init__(self, config: Architecture, layers: int, causal: bool, depth: Depth) -> None:
        super().__init__()
        self.layers = layers
        self._causal = causal
        self._depth = depth
        self._window = config.window
        has_cross = causal and config.decoder_layers > 0
        distinct_blocks = 1 if config.shared_blocks else layers
        self.blocks = nn.ModuleList(
            Block(config, index == 0, has_cross) for index in range(distinct_blocks)
        )
        self.final_norm = make_norm(config, is_present=not config.post_norm)
        self.rotary = None
        self.relative = None
        if config.positions == "rotary":
            channels = rotary_channels(config)
            self.rotary = RotaryAngles(channels, config.rope_base, config.rope_stretch)
        elif config.positions == "relative":
            self.relative = RelativeBias(config.heads, causal)

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        caches: Sequence[KeyValueCache] = (),
        source: Tensor | None = None,
        source_mask: Tensor | None = None,
    ) -> Tensor:
        """Run the active blocks on [rows, length, width] states.

        `attention_mask` is false at padding, which stands at the end of a row. After cached tokens
        it covers those too, and padding among them takes up no position.
        """
        length = x.shape[1]
        if self._window and length > _CHUNK_REACHES * self._window * self.layers:
            return self._run_in_chunks(x, attention_mask, reach=self._window * self.layers)
        start = count_cached(caches)
        bias = self._sum_biases(x, start, attention_mask)
        source_bias = None
        if source_mask is not None:
            source_bias = _padding_bias(source_mask)
        context = AttentionContext(
            angles=self._rotary_angles(start, length, attention_mask),
            bias=bias,
            causal=self._causal and bias is None,
            source=source,
            source_bias=source_bias,
        )
        for layer in self._depth.active(self.layers, self.training):
            block = self.blocks[layer % len(self.blocks)]
            x = block(x, context, caches[layer] if caches else None)
        return self.final_norm(x)

    def _sum_biases(self, x: Tensor, start: int, attention_mask: Tensor | None) -> Tensor | None:
        """Return what is added to the scores of tokens that follow `start` cached ones.

        None means that attention needs no bias, or only its own causal mask.
        """
        length = x.shape[1]
        biases = []
        if self.relative is not None:
            biases.append(self.relative.score_distances(start, length))
        if attention_mask is not None and (start or not self._causal):
            biases.append(_padding_bias(attention_mask))
        if self._window and length > self._window + 1:
            biases.append(_window_bias(length, self._window, x))
        if self._causal and (biases or start):
            biases.append(causal_bias(length, start + length, x))
        if not biases:
            return None
        return sum(biases[1:], biases[0])

    def _rotary_angles(
        self, start: int, length: int, attention_mask: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        """Return the cosines and sines for tokens that follow `start` cached ones, if rotary."""
        if self.rotary is None:
            return None
        if start and attention_mask is not None:
            return self.rotary.at_positions(attention_mask.cumsum(dim=1)[:, None, start:] - 1)
        return self.rotary(start, length)

    def _run_in_chunks(self, x: Tensor, attention_mask: Tensor | None, reach: int) -> Tensor:
        """Run long rows in overlapping chunks, for the same result in linear time.

        No token is affected by one beyond its `reach`, so each chunk has margins of that length,
        and only the core between them is kept.
        """
        rows, length, width = x.shape
        size = _CHUNK_REACHES * reach
        core = size - 2 * reach
        if attention_mask is None:
            attention_mask = x.new_ones(rows, length, dtype=torch.bool)
        margins = (reach, reach + -length % core)
        masks = F.pad(attention_mask, margins).unfold(1, size, core).flatten(0, 1)
        chunks = F.pad(x, (0, 0, *margins)).unfold(1, size, core).mT.flatten(0, 1)
        is_used = masks[:, reach]
        if x.is_cpu:
            cores = self.forward(chunks[is_used], masks[is_used])[:, reach:-reach]
            whole = cores.new_zeros(len(chunks), core, width).index_put((is_used,), cores)
        else:  # to leave out the chunks of mere padding, the host would have to wait
            cores = self.forward(chunks, masks | ~is_used[:, None])[:, reach:-reach]
            whole = cores.where(is_used[:, None, None], 0)
        return whole.reshape(rows, -1, width)[:, :length]


def count_cached(caches: Sequence[KeyValueCache]) -> int:
    """Return how many positions a stack's caches hold, which is 0 if there are no caches."""
    if not caches:
        return 0
    return caches[0].length


def _padding_bias(attention_mask: Tensor) -> Tensor:
    """Return the [rows, 1, 1, keys] bias that hides padding."""
    return torch.where(attention_mask, 0.0, -torch.inf)[:, None, None]


def _window_bias(length: int, window: int, like: Tensor) -> Tensor:
    """Return the [queries, keys] bias that hides every token farther away than `window`."""
    places = torch.arange(length, device=like.device)
    return torch.where((places[:, None] - places).abs() > window, _OUTSIDE_WINDOW, 0.0)
