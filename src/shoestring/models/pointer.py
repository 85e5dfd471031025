"""Predicting a token by pointing at an earlier one (Merity et al., 2016).

p(y) = (softmax(logits)[y] + Σⱼ wⱼ·[idⱼ = y]) / (1 + Σⱼ wⱼ), over the positions j so far.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.models.layers import Projection

_OFFSET, _LIMIT = 6.0, 30.0  # of scores: where they start, and how far they can go


class PointerWeights(NamedTuple):
    weights: Tensor  # [targets, length]
    ids: Tensor

    def at(self, targets: Tensor | slice) -> "PointerWeights":
        return PointerWeights(self.weights[targets], self.ids[targets])

    def split(self, counts: list[int]) -> list["PointerWeights"]:
        return [*map(PointerWeights, self.weights.split(counts), self.ids.split(counts))]

    def weight_of(self, targets: Tensor) -> Tensor:
        return (self.weights * (self.ids == targets[:, None])).sum(dim=1)

    def by_id(self) -> tuple[Tensor, Tensor]:
        """The distinct ids, and the [targets, ids] sums of their weights."""
        ids, places = self.ids.unique(return_inverse=True)
        return ids, self.weights.new_zeros(len(places), len(ids)).scatter_add(
            1, places, self.weights
        )

    def log_total(self) -> Tensor:
        return self.weights.sum(dim=1).log1p()

    def mixed_into(self, logits: Tensor) -> Tensor:
        """ln p"""
        chances = logits.softmax(dim=1).scatter_add(1, self.ids, self.weights)
        return chances.clamp(min=1e-37).log() - self.log_total()[:, None]


class Pointer(nn.Module):
    """A position's key tells what stands there, and what was expected there."""

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        self.query = Projection(width, channels, is_output=True)
        self.keys = Projection(width, channels, channels)

    def forward(self, hidden: Tensor, ids: Tensor) -> PointerWeights:
        queries, (own, expected) = self.query(hidden), self.keys(hidden).chunk(2, dim=-1)
        keys, length = own + F.pad(expected, (0, 0, 1, -1)), ids.shape[1]
        scores = (queries * queries.shape[2] ** -0.5 @ keys.mT).float() - _OFFSET
        weights = scores.clamp(-_LIMIT, _LIMIT).exp().tril()
        return PointerWeights(weights.flatten(0, 1), torch.repeat_interleave(ids, length, dim=0))
