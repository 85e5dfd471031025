"""From an update's rows to one process's micro-batches, ahead of time on an accelerator."""

import math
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
    """One process's micro-batches of an update, each with a weight of 1 or 0.

    Every process makes as many passes as the others, so some repeat a batch at weight 0.
    """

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
    """Reads an update's rows, and collates this process's share of them."""

    def __init__(self, module: TrainModule, hardware: Hardware) -> None:
        self._module = module
        self._group = hardware.group
        self._prefetches = hardware.is_accelerator  # a CPU would gain nothing
        self._ahead: dict[tuple[object, ...], Share] = {}

    def read(self, examples: Examples, cursor: int, plan: UpdatePlan) -> Any:
        """Return an update's rows, unread as yet if each process can collate its own."""
        rows = LazyRows(examples, cursor, plan.rows)
        if self._module.collates_by_row(plan):
            return rows
        return rows[:]

    def share(self, rows: Any, plan: UpdatePlan, sync: bool) -> Share:
        """Return this process's share. With `sync`, all must call, and get the whole totals."""
        plan = split_evenly(plan, self._group.world_size)
        if not self._module.collates_by_row(plan):
            return self._collate_all(rows, plan)
        share = None
        if isinstance(rows, LazyRows):
            share = self._ahead.get(self._prefetch_key(rows, plan))
        if share is None:
            share = self._collate_own(rows, plan)
        if not sync:
            return share
        return share._replace(totals=self._sum_over_processes(share.totals))

    def prefetch(self, rows: Any, plan: UpdatePlan) -> None:
        """While the device is busy, collate the next update, on the guess that it is alike."""
        if self._prefetches and isinstance(rows, LazyRows):
            rows = replace(rows, cursor=rows.cursor + rows.count)
            plan = split_evenly(plan, self._group.world_size)
            self._ahead = {self._prefetch_key(rows, plan): self._collate_own(rows, plan)}

    def _prefetch_key(self, rows: LazyRows, plan: UpdatePlan) -> tuple[object, ...]:
        """Return all that a share depends on, to tell whether the prefetched one can be used."""
        return rows, plan.micro, plan.length, self._module.active_layers()

    def _collate_all(self, rows: Any, plan: UpdatePlan) -> Share:
        """Collate the whole update, and return this process's batches of it."""
        whole = self._module.collate(rows, plan)
        count = len(whole.batches)
        turns = self._group.turns(count)
        batches = [whole.batches[turn % count] for turn in turns]
        weights = [int(turn < count) for turn in turns]
        return Share(batches, weights, whole)

    def _collate_own(self, rows: "np.ndarray | LazyRows", plan: UpdatePlan) -> Share:
        """Collate only this process's batches, with totals for them alone."""
        if self._group.world_size == 1:
            return self._collate_all(rows[:], plan)
        turns = self._group.turns(math.ceil(len(rows) / plan.micro))
        starts = [turn * plan.micro for turn in turns]
        parts = [rows[start : start + plan.micro] for start in starts if start < len(rows)]
        if parts:
            own = self._module.collate(np.concatenate(parts), plan)
        else:  # an idle process still makes a pass, which counts for nothing
            filler = self._module.collate(rows[: plan.micro], plan)
            own = MicroBatches(filler.batches, dict.fromkeys(filler.counts, 0), 0, 0.0)
        padded = [*own.batches, own.batches[0]]
        weights = [int(start < len(rows)) for start in starts]
        return Share(padded[: len(starts)], weights, own)

    def _sum_over_processes(self, own: MicroBatches) -> MicroBatches:
        """Return this process's batches with the totals of the whole update."""
        values = torch.tensor([own.flops, own.tokens, *own.counts.values()], dtype=torch.float64)
        flops, tokens, *counts = self._group.all_reduce_sum(values)
        named = {name: round(count) for name, count in zip(own.counts, counts, strict=True)}
        return replace(own, counts=named, tokens=round(tokens), flops=flops)
