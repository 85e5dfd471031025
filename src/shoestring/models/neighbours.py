"""First weights under which an encoder with absolute positions attends to neighbouring tokens.

From random weights, it spends millions of tokens at the loss of ignoring all context, since a
neighbour is of no use until queries, keys and values all fit. Here the first block's queries are
its keys, turned by the angle of one or two positions. No layer is added, and all of them learn.
"""

import numpy as np
import torch
from torch import Tensor, nn

from shoestring.models.blocks import Block
from shoestring.models.positions import Sinusoid
from shoestring.models.transformer import Transformer

_OFFSETS = (-1, 1, -2, 2)  # at which the first heads look
_MOST_PAIRS = 8  # of channels, each a sine and a cosine of the position
_FREQUENCIES = (0.2, 2.6)  # the lowest and highest of a learned table, in radians per position
# Over the deviation of a token's vector. The slower waves of fixed sinusoids need more.
_LEARNED_AMPLITUDE = 2.0
_SINUSOID_AMPLITUDE = 6.0
_TOKEN_SHARE = 0.1  # of their usual size, for the tokens' weights on those channels
_NOISE_SHARE = 0.2  # and for those heads' random weights


@torch.no_grad()
def attend_to_neighbours(model: Transformer) -> None:
    """Write positions into the first channels, and have the first block's heads read them."""
    config = model.config
    embedding = model.embedding
    pairs = min(_MOST_PAIRS, config.head_width // 2, config.table_width // 8)
    channels = 2 * pairs
    if not pairs:
        return
    frequencies = _write_positions(model, pairs)
    embedding.tokens.weight[:, :channels] *= _TOKEN_SHARE
    if isinstance(embedding.widen, nn.Linear):
        embedding.widen.weight[:channels] = torch.eye(channels, config.table_width)

    block = model.blocks()[0]
    assert isinstance(block, Block)
    queries, keys, values = block.attention.qkv.weight.split(config.attention_sizes)
    values[:, :channels] *= _TOKEN_SHARE
    heads = zip(queries.split(config.head_width), keys.split(config.head_width), strict=True)
    for offset, (query, key) in zip(_OFFSETS, heads, strict=False):
        query *= _NOISE_SHARE
        key *= _NOISE_SHARE
        query[:channels, :channels] = _shift_positions(offset * frequencies)
        key[:channels, :channels] = torch.eye(channels)


def _write_positions(model: Transformer, pairs: int) -> Tensor:
    """Make the first pairs of channels waves over the position, and return their frequencies."""
    positions = model.embedding.positions
    deviation = model.config.table_width**-0.5
    if isinstance(positions, Sinusoid):
        positions.scale.fill_(_SINUSOID_AMPLITUDE * deviation)
        return positions.angles.frequencies[:pairs]
    assert isinstance(positions, nn.Embedding)
    frequencies = torch.tensor(
        np.geomspace(*_FREQUENCIES, pairs)
    ).float()  # even steps would repeat
    angles = torch.arange(len(positions.weight))[:, None] * frequencies
    positions.weight.zero_()
    waves = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)
    positions.weight[:, : 2 * pairs] = _LEARNED_AMPLITUDE * deviation * waves
    return frequencies


def _shift_positions(angles: Tensor) -> Tensor:
    """Return the matrix that takes each pair (sin a, cos a) to (sin(a + angle), cos(a + angle))."""
    rotations = torch.stack([angles.cos(), angles.sin(), -angles.sin(), angles.cos()], dim=1)
    return torch.block_diag(*rotations.view(-1, 2, 2))
