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


class Block(nn.Module):
    """Each branch f computes x + f(Norm(x)) or, with post-norm, Norm(x + f(x))."""

    def __init__(self, config: Architecture, is_first: bool, has_cross: bool) -> None:
        super().__init__()
        has_norm = config.first_norm or not is_first
        self.attention_norm = make_norm(config) if has_norm else nn.Identity()
        self.attention = SelfAttention(config)
        self.cross_norm = make_norm(config) if has_cross else nn.Identity()
        self.cross = CrossAttention(config) if has_cross else None
        self.feed_forward_norm = make_norm(config)
        self.feed_forward = FeedForward(config)
        self.dropout, self._post_norm = Dropout(config), config.post_norm

    def forward(
        self, x: Tensor, context: AttentionContext, cache: KeyValueCache | None = None
    ) -> Tensor:
        x = self._branch(x, self.attention_norm, self.attention, context, cache)
        if self.cross is not None:
            x = self._branch(x, self.cross_norm, self.cross, context, cache)
        return self._branch(x, self.feed_forward_norm, self.feed_forward)

    def _branch(self, x: Tensor, norm: nn.Module, layer: Branch, *more: object) -> Tensor:
        if self._post_norm:
            return norm(x + self.dropout(layer(x, *more)))
        if layer.fuses(x, norm):
            return layer.fused(x, norm, self.dropout, *more)
        return x + self.dropout(layer(norm(x), *more))


class Depth:
    """The blocks that run, or None for all. Every stack and copy of a model shares one."""

    def __init__(self) -> None:
        self.choose(None)

    def choose(self, training: Sequence[int] | None, scoring: Sequence[int] | None = None) -> None:
        self._training, self._scoring = training, scoring

    def __deepcopy__(self, _: object) -> "Depth":
        return self

    def active(self, layers: int, training: bool) -> list[int]:
        chosen = self._training if training else self._scoring
        return [layer for layer in range(layers) if chosen is None or layer in chosen]


class Stack(nn.Module):
    def __init__(self, config: Architecture, layers: int, causal: bool, depth: Depth) -> None:
        super().__init__()
        self.layers, self._causal, self._depth = layers, causal, depth
        self._window = config.window
        has_cross = causal and config.decoder_layers > 0
        self.blocks = nn.ModuleList(
            Block(config, index == 0, has_cross)
            for index in range(1 if config.shared_blocks else layers)
        )
        self.final_norm = nn.Identity() if config.post_norm else make_norm(config)
        is_rotary, is_relative = config.positions == "rotary", config.positions == "relative"
        self.rotary = (
            RotaryAngles(rotary_channels(config), config.rope_base, config.rope_stretch)
            if is_rotary
            else None
        )
        self.relative = RelativeBias(config.heads, causal) if is_relative else None

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        caches: Sequence[KeyValueCache] = (),
        source: Tensor | None = None,
        source_mask: Tensor | None = None,
    ) -> Tensor:
        """`attention_mask` is false at padding, which stands at the end of a row.

        After cached tokens it covers those too, and padding among them takes up no position.
        """
        start, length = caches[0].length if caches else 0, x.shape[1]
        if self._window and length > _CHUNK_REACHES * self._window * self.layers:
            return self._in_chunks(x, attention_mask, reach=self._window * self.layers)
        biases = [] if self.relative is None else [self.relative.between(start, length)]
        if attention_mask is not None and (start or not self._causal):
            biases.append(_padding_bias(attention_mask))
        if self._window and length > self._window + 1:
            biases.append(_window_bias(length, self._window, x))
        if self._causal and (biases or start):
            biases.append(causal_bias(length, start + length, x))
        context = AttentionContext(
            angles=self._angles(start, length, attention_mask),
            bias=sum(biases[1:], biases[0]) if biases else None,
            causal=self._causal and not biases,
            source=source,
            source_bias=None if source_mask is None else _padding_bias(source_mask),
        )
        for layer in self._depth.active(self.layers, self.training):
            block = self.blocks[layer % len(self.blocks)]
            x = block(x, context, caches[layer] if caches else None)
        return self.final_norm(x)

    def _angles(
        self, start: int, length: int, attention_mask: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        if self.rotary is None:
            return None
        if start and attention_mask is not None:
            return self.rotary.at(attention_mask.cumsum(dim=1)[:, None, start:] - 1)
        return self.rotary(start, length)

    def _in_chunks(self, x: Tensor, attention_mask: Tensor | None, reach: int) -> Tensor:
        """The same result in linear time, as no token is affected by any beyond its `reach`."""
        (rows, length, width), size = x.shape, _CHUNK_REACHES * reach
        core = size - 2 * reach
        mask = (
            x.new_ones(rows, length, dtype=torch.bool) if attention_mask is None else attention_mask
        )
        margins = (reach, reach + -length % core)
        masks = F.pad(mask, margins).unfold(1, size, core).flatten(0, 1)
        chunks = F.pad(x, (0, 0, *margins)).unfold(1, size, core).mT.flatten(0, 1)
        is_used = masks[:, reach]
        if x.is_cpu:
            cores = self.forward(chunks[is_used], masks[is_used])[:, reach:-reach]
            whole = cores.new_zeros(len(chunks), core, width).index_put((is_used,), cores)
        else:  # to leave out the chunks of mere padding, the host would have to wait
            cores = self.forward(chunks, masks | ~is_used[:, None])[:, reach:-reach]
            whole = cores.where(is_used[:, None, None], 0)
        return whole.reshape(rows, -1, width)[:, :length]


def _padding_bias(attention_mask: Tensor) -> Tensor:
    return torch.where(attention_mask, 0.0, -torch.inf)[:, None, None]


def _window_bias(length: int, window: int, like: Tensor) -> Tensor:
    """Finite, so that padding which sees only padding still has something to attend to."""
    places = torch.arange(length, device=like.device)
    return torch.where((places[:, None] - places).abs() > window, -1e4, 0.0)
