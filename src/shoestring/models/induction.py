"""An induction head that a decoder has from its first update (Olsson et al., 2022).

It finds where the present token stood before, and reads the token that came next. Training forms
one slowly: none had formed in the runs that were measured, of up to about a thousand updates.
All of this is in ordinary weights, so the export is still a stock model.

    first block   one head attends to the token before, and writes its code to the last channels
    second block  some heads match a token's own code against those, and read the token there
    the head      scores what they read against each token's own embedding
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from shoestring.errors import InputError
from shoestring.models.attention import SelfAttention
from shoestring.settings.architecture import Architecture

_STRENGTH = 2.0  # of the weights that are set, against about 1 for a random row
_SHARPNESS = 1.5  # of the query and key norms
_CONSTANT = 4.0  # in one channel of every embedding, since the class has no biases
_NEAR_WEIGHTS = (0.65, 0.5, 0.4, 0.3)  # of the fastest rotary pairs, which tell neighbours apart
_TIE = 0.125  # the embedding's share in the head
_TIE_WIDTH = 128  # from which that share falls


def tied_rows(embedded: Tensor) -> Tensor:
    """Return what the head's rows take from the embedding's: their first half, as the last."""
    width = embedded.shape[-1]
    share = _TIE * min(1, _TIE_WIDTH / width)
    return F.pad(embedded[..., : width // 2] * share, (width // 2, 0))


def can_hold_induction(width: int, layers: int, heads: int, head_width: int) -> bool:
    """Tell whether a model of this shape has room for the two heads and their channels."""
    is_even = heads * head_width == width and head_width % 4 == 0
    return is_even and layers >= 2 and heads >= 2 and head_width >= 16


@torch.no_grad()
def build_induction(table: Tensor, layers: list[SelfAttention], config: Architecture) -> None:
    """Overwrite some of the fresh weights of the embedding and the first two attention layers."""
    if not can_hold_induction(config.width, config.layers, config.heads, config.head_width):
        raise InputError(
            "Setting model.induction needs two layers, and two heads of 16 channels or more that "
            "fill the width. Leave it out."
        )
    first, second = layers[:2]
    code = config.head_width // 2  # channels that stand for a token
    constant = config.width - code - 1
    table[:, -code:] = 0
    table[:, constant] = _CONSTANT
    for attention in (first, second):
        for weight in (*attention.query_norm.parameters(), *attention.key_norm.parameters()):
            weight.fill_(_SHARPNESS)
    _attend_to_previous(first, constant, config)
    for head in range(config.heads // 2):
        _attend_after_match(second, head, config)


def _attend_to_previous(attention: SelfAttention, constant: int, config: Architecture) -> None:
    """Make the first head's query its key, turned back by one position."""
    code = config.head_width // 2
    pairs = len(_NEAR_WEIGHTS)
    queries, keys, values = _clear_head(attention, 0, config)
    angles = config.rope_base ** (-torch.arange(pairs) / code)
    weights = _STRENGTH * torch.tensor(_NEAR_WEIGHTS)
    keys[:pairs, constant] = weights
    queries[:pairs, constant] = weights * angles.cos()
    queries[code : code + pairs, constant] = -weights * angles.sin()
    values[:code, :code] = _STRENGTH * torch.eye(code)
    attention.out.weight[-code:, :code] = _STRENGTH * torch.eye(code)


def _attend_after_match(attention: SelfAttention, head: int, config: Architecture) -> None:
    """Make a head match codes in its slowest rotary pairs, and copy its share of the channels."""
    size = config.head_width
    code = size // 2
    queries, keys, values = _clear_head(attention, head, config)
    slow = torch.cat([torch.arange(code // 2, code), torch.arange(code + code // 2, size)])
    queries[slow, :code] = _STRENGTH * torch.eye(code)
    keys[slow, -code:] = _STRENGTH * torch.eye(code)
    own = slice(head * size, (head + 1) * size)
    values[:, own] = _STRENGTH * torch.eye(size)
    second_half = attention.out.weight[config.width // 2 :]
    second_half[own, own] = _STRENGTH * torch.eye(size)


def _clear_head(attention: SelfAttention, head: int, config: Architecture) -> list[Tensor]:
    """Zero a head's query, key and value maps, and return views of them."""
    maps = attention.qkv.weight.view(3, config.heads, config.head_width, config.width)
    return [each.zero_() for each in maps[:, head]]
