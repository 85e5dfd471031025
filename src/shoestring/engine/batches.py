"""From an update's rows to one process's micro-batches, ahead of time on an accelerator."""

from collections.abc import Sequence
from dataclasses import replace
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


class _Ahead(NamedTuple):
    place: tuple[int, int]  # the cursor, and the number of rows
    rows: np.ndarray
    layout: tuple[object, ...]
    share: Share


class BatchLoader:
    def __init__(self, module: TrainModule, hardware: Hardware) -> None:
        self._module, self._group = module, hardware.group
        self._prefetches = hardware.is_accelerator  # a CPU would gain nothing
        self._next: tuple[Examples, int] | None = None
        self._ahead: _Ahead | None = None

    def read(self, examples: Examples, cursor: int, count: int) -> Any:
        self._next = examples, cursor + count
        if self._ahead and self._ahead.place == (cursor, count):
            return self._ahead.rows
        return examples.read(cursor, count)

    def share(self, rows: Any, plan: UpdatePlan, sync: bool) -> Share:
        """With `sync` it is a collective, and the totals are sure to be the whole update's."""
        plan = split_evenly(plan, self._group.world_size)
        if not self._module.collates_by_row(plan):
            return self._pick(rows, plan)
        ahead = self._ahead
        is_ready = ahead and ahead.rows is rows and ahead.layout == self._layout(plan)
        share = ahead.share if ahead and is_ready else self._collate_own(rows, plan)
        return share._replace(totals=self._summed(share.totals)) if sync else share

    def prefetch(self, plan: UpdatePlan) -> None:
        """While the device is busy, collate the next update, on the guess that it is alike."""
        plan = split_evenly(plan, self._group.world_size)
        if self._prefetches and self._next and self._module.collates_by_row(plan):
            (examples, cursor), self._next = self._next, None
            rows = examples.read(cursor, plan.rows)
            share = self._collate_own(rows, plan)
            self._ahead = _Ahead((cursor, plan.rows), rows, self._layout(plan), share)

    def _layout(self, plan: UpdatePlan) -> tuple[object, ...]:
        return plan.micro, plan.length, self._module.active_layers()

    def _pick(self, rows: Any, plan: UpdatePlan) -> Share:
        whole = self._module.collate(rows, plan)
        count = len(whole.batches)
        turns = self._group.turns(count)
        batches = [whole.batches[turn % count] for turn in turns]
        return Share(batches, [1 if turn < count else 0 for turn in turns], whole)

    def _collate_own(self, rows: np.ndarray, plan: UpdatePlan) -> Share:
        """The batches that `_pick` would give, with totals for them alone."""
        micro, turns = plan.micro, self._group.turns(-(-len(rows) // plan.micro))
        parts = [rows[turn * micro : (turn + 1) * micro] for turn in turns]
        weights = [1 if len(part) else 0 for part in parts]
        own = self._module.collate(np.concatenate(parts) if any(weights) else rows[:micro], plan)
        if not any(weights):
            own = MicroBatches(own.batches, dict.fromkeys(own.counts, 0), 0, 0.0)
        return Share([*own.batches, own.batches[0]][: len(turns)], weights, own)

    def _summed(self, own: MicroBatches) -> MicroBatches:
        values = torch.tensor([own.flops, own.tokens, *own.counts.values()], dtype=torch.float64)
        flops, tokens, *counts = self._group.all_reduce_sum(values)
        named = dict(zip(own.counts, map(round, counts), strict=True))
        return replace(own, counts=named, tokens=round(tokens), flops=flops)
