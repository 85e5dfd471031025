"""Predicting a token by pointing at an earlier one (Merity et al., 2016).

p(y) = (softmax(logits)[y] + Σⱼ wⱼ·[idⱼ = y]) / (1 + Σⱼ wⱼ), over the positions j so far.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.kernels.attention import has_attention_kernel
from shoestring.kernels.pointer import LIMIT, OFFSET, PointerSums
from shoestring.models.layers import Projection

_LEAST_CHANCE = 1e-37  # near the smallest normal float32


@dataclass(frozen=True)
class PointerWeights:
    """The weights wⱼ that each target puts on earlier positions, worked out on demand."""

    queries: Tensor  # [rows, length, channels]
    keys: Tensor
    row_ids: Tensor
    places: Tensor | None = None  # of the targets, in the rows laid end to end. None for all

    def at(self, places: Tensor) -> "PointerWeights":
        """Return the weights of only the targets at these places."""
        return replace(self, places=places)

    @cached_property
    def weights(self) -> Tensor:
        """Return the [targets, length] weights, which are 0 for later positions."""
        scores = (self.queries @ self.keys.mT).float() - OFFSET
        return self._select_targets(scores.clamp(-LIMIT, LIMIT).exp().tril())

    @cached_property
    def ids(self) -> Tensor:
        """Return the [targets, length] ids of each target's row."""
        return self._select_targets(self.row_ids[:, None].expand(-1, self.row_ids.shape[1], -1))

    def _select_targets(self, rows: Tensor) -> Tensor:
        """Lay [rows, length, …] values end to end, and keep those of the targets."""
        flat = rows.flatten(0, 1)
        if self.places is None:
            return flat
        return flat[self.places]

    def sums(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed weight on each target's own id, and ln(1 + Σⱼ wⱼ)."""
        if self.places is None and has_attention_kernel(self.queries):
            copied, totals = PointerSums.apply(
                self.queries.float(), self.keys.float(), self.row_ids, targets.view_as(self.row_ids)
            )
            return copied.flatten(), totals.flatten().log1p()
        return (self.weights * (self.ids == targets[:, None])).sum(dim=1), self._log_total()

    def sum_by_id(self) -> tuple[Tensor, Tensor]:
        """Return the distinct ids, and the [targets, ids] sums of their weights."""
        ids, places = self.ids.unique(return_inverse=True)
        sums = self.weights.new_zeros(len(places), len(ids))
        return ids, sums.scatter_add(1, places, self.weights)

    def _log_total(self) -> Tensor:
        """Return ln(1 + Σⱼ wⱼ) for each target."""
        return self.weights.sum(dim=1).log1p()

    def mixed_into(self, logits: Tensor) -> Tensor:
        """Return ln p for every id: the softmax of the logits, mixed with what is copied."""
        chances = logits.float().softmax(dim=1).scatter_add(1, self.ids, self.weights)
        return chances.clamp(min=_LEAST_CHANCE).log() - self._log_total()[:, None]


class Pointer(nn.Module):
    """The layer that points. A position's key tells what stands there, and what was expected."""

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        self.query = Projection(width, channels, is_output=True)
        self.keys = Projection(width, channels, channels)

    def forward(self, hidden: Tensor, ids: Tensor) -> PointerWeights:
        queries = self.query(hidden)
        own, expected = self.keys(hidden).chunk(2, dim=-1)
        keys = own + F.pad(expected, (0, 0, 1, -1))
        return PointerWeights(queries * queries.shape[2] ** -0.5, keys, ids)
