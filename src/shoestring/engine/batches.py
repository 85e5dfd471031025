"""From an update's rows to one process's micro-batches, ahead of time on an accelerator."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from shoestring.budget.plans import split_evenly
from shoestring.distributed.device import Hardware
from shoestring.events import UpdatePlan
from shoestring.models.train_module import TrainModule
from shoestring.protocols import Examples, MicroBatches


class Share(NamedTuple):
    """Every process makes as many passes as the others, so some repeat a batch at weight 0."""

    batches: Sequence[Any]
    weights: Sequence[int]
    totals: MicroBatches


@dataclass(frozen=True)
class LazyRows:
    """An update's examples, of which only the slices that are asked for are read."""

    examples: Examples
    cursor: int
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, some: slice) -> Any:
        start, stop, _ = some.indices(self.count)
        return self.examples.read(self.cursor + start, stop - start)


class BatchLoader:
    def __init__(self, module: TrainModule, hardware: Hardware) -> None:
        self._module, self._group = module, hardware.group
        self._prefetches = hardware.is_accelerator  # a CPU would gain nothing
        self._ahead: dict[tuple[object, ...], Share] = {}

    def read(self, examples: Examples, cursor: int, plan: UpdatePlan) -> Any:
        rows = LazyRows(examples, cursor, plan.rows)
        return rows if self._module.collates_by_row(plan) else rows[:]

    def share(self, rows: Any, plan: UpdatePlan, sync: bool) -> Share:
        """With `sync` it is a collective, and the totals are sure to be the whole update's."""
        plan = split_evenly(plan, self._group.world_size)
        if not self._module.collates_by_row(plan):
            return self._pick(rows, plan)
        share = self._ahead.get(self._key(rows, plan)) if isinstance(rows, LazyRows) else None
        share = share or self._collate_own(rows, plan)
        return share._replace(totals=self._summed(share.totals)) if sync else share

    def prefetch(self, rows: Any, plan: UpdatePlan) -> None:
        """While the device is busy, collate the next update, on the guess that it is alike."""
        if self._prefetches and isinstance(rows, LazyRows):
            rows = replace(rows, cursor=rows.cursor + rows.count)
            plan = split_evenly(plan, self._group.world_size)
            self._ahead = {self._key(rows, plan): self._collate_own(rows, plan)}

    def _key(self, rows: LazyRows, plan: UpdatePlan) -> tuple[object, ...]:
        return rows, plan.micro, plan.length, self._module.active_layers()

    def _pick(self, rows: Any, plan: UpdatePlan) -> Share:
        whole = self._module.collate(rows, plan)
        count = len(whole.batches)
        turns = self._group.turns(count)
        batches = [whole.batches[turn % count] for turn in turns]
        return Share(batches, [1 if turn < count else 0 for turn in turns], whole)

    def _collate_own(self, rows: "np.ndarray | LazyRows", plan: UpdatePlan) -> Share:
        """The batches that `_pick` would give, with totals for them alone."""
        if self._group.world_size == 1:
            return self._pick(rows[:], plan)
        starts = [turn * plan.micro for turn in self._group.turns(-(-len(rows) // plan.micro))]
        parts = [rows[start : start + plan.micro] for start in starts if start < len(rows)]
        own = self._module.collate(np.concatenate(parts or [rows[: plan.micro]]), plan)
        if not parts:
            own = MicroBatches(own.batches, dict.fromkeys(own.counts, 0), 0, 0.0)
        weights = [1 if start < len(rows) else 0 for start in starts]
        return Share([*own.batches, own.batches[0]][: len(starts)], weights, own)

    def _summed(self, own: MicroBatches) -> MicroBatches:
        values = torch.tensor([own.flops, own.tokens, *own.counts.values()], dtype=torch.float64)
        flops, tokens, *counts = self._group.all_reduce_sum(values)
        named = dict(zip(own.counts, map(round, counts), strict=True))
        return replace(own, counts=named, tokens=round(tokens), flops=flops)
