"""Predicting a token by pointing at an earlier one (Merity et al., 2016).

p(y) = (softmax(logits)[y] + Σⱼ wⱼ·[idⱼ = y]) / (1 + Σⱼ wⱼ), over the positions j so far.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.kernels.attention import suits
from shoestring.kernels.pointer import LIMIT, OFFSET, PointerSums
from shoestring.models.layers import Projection


@dataclass(frozen=True)
class PointerWeights:
    """Of each target. They are worked out only if they are asked for."""

    queries: Tensor  # [rows, length, channels]
    keys: Tensor
    row_ids: Tensor
    places: Tensor | None = None  # of the targets, in the rows laid end to end. None for all

    def at(self, places: Tensor) -> "PointerWeights":
        return replace(self, places=places)

    @cached_property
    def weights(self) -> Tensor:
        """[targets, length]"""
        scores = (self.queries @ self.keys.mT).float() - OFFSET
        return self._of_targets(scores.clamp(-LIMIT, LIMIT).exp().tril())

    @cached_property
    def ids(self) -> Tensor:
        return self._of_targets(self.row_ids[:, None].expand(-1, self.row_ids.shape[1], -1))

    def _of_targets(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1) if self.places is None else rows.flatten(0, 1)[self.places]

    def sums(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The weight on each of these ids, and ln(1 + Σⱼ wⱼ)."""
        if self.places is None and suits(self.queries):
            vectors = self.queries.float(), self.keys.float()
            copied, totals = PointerSums.apply(
                *vectors, self.row_ids, targets.view_as(self.row_ids)
            )
            return copied.flatten(), totals.flatten().log1p()
        return (self.weights * (self.ids == targets[:, None])).sum(dim=1), self._log_total()

    def by_id(self) -> tuple[Tensor, Tensor]:
        """The distinct ids, and the [targets, ids] sums of their weights."""
        ids, places = self.ids.unique(return_inverse=True)
        return ids, self.weights.new_zeros(len(places), len(ids)).scatter_add(
            1, places, self.weights
        )

    def _log_total(self) -> Tensor:
        return self.weights.sum(dim=1).log1p()

    def mixed_into(self, logits: Tensor) -> Tensor:
        """ln p"""
        chances = logits.float().softmax(dim=1).scatter_add(1, self.ids, self.weights)
        return chances.clamp(min=1e-37).log() - self._log_total()[:, None]


class Pointer(nn.Module):
    """A position's key tells what stands there, and what was expected there."""

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        self.query = Projection(width, channels, is_output=True)
        self.keys = Projection(width, channels, channels)

    def forward(self, hidden: Tensor, ids: Tensor) -> PointerWeights:
        queries, (own, expected) = self.query(hidden), self.keys(hidden).chunk(2, dim=-1)
        keys = own + F.pad(expected, (0, 0, 1, -1))
        return PointerWeights(queries * queries.shape[2] ** -0.5, keys, ids)
