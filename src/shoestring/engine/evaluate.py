"""Scoring held-out batches, with no effect on training."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor

from shoestring.devices import backend_of
from shoestring.distributed.device import Hardware
from shoestring.distributed.group import ProcessGroup
from shoestring.distributed.out_of_memory import reporting_shortage
from shoestring.events import Scores
from shoestring.models.train_module import TrainModule, eval_mode
from shoestring.protocols import FromSource, Term


@torch.no_grad()
def evaluate(
    module: TrainModule,
    batches: Iterable[tuple[Any, int]],
    hardware: Hardware,
    per_example: bool = False,
) -> Scores:
    """Score a module on batches, in float32 whatever the precision of training.

    The processes take turns at the batches, so `module` must not need them to work together.
    """
    group = hardware.group
    keeps_examples = per_example or module.needs_every_example
    whole = _Tally()
    by_source: dict[str, _Tally] = defaultdict(_Tally)
    own: list[tuple[str | None, dict[str, Term]]] = []
    shortage = reporting_shortage("lower eval.batch")
    with eval_mode(module), hardware.fork_rng(), group.barrier(), shortage:
        for number, (batch, size) in enumerate(batches):
            source = None
            if isinstance(batch, FromSource):
                source, batch = batch
            whole.examples += size
            if source:
                by_source[source].examples += size
            if number % group.world_size == group.rank:
                own.append((source, _move_to_host(module(hardware.move(batch)), keeps_examples)))
    # In the order of the batches, so that the sums do not depend on the number of processes.
    in_order = chain.from_iterable(zip_longest(*group.all_gather(own)))
    for source, terms in filter(None, in_order):
        whole.add(terms)
        if source:
            by_source[source].add(terms)
    scores = module.finish(whole.to_scores())
    sources = {name: module.finish(tally.to_scores()) for name, tally in by_source.items()}
    return replace(scores, sources=sources)


def _move_to_host(terms: dict[str, Term], keeps_examples: bool) -> dict[str, Term]:
    """Return the terms on the host, with each example's values only if `keeps_examples`."""
    moved = {}
    for name, term in terms.items():
        values = None
        if keeps_examples and term.per_example is not None:
            values = term.per_example.cpu()
        moved[name] = Term(term.total.cpu(), float(term.items), values)
    return moved


class _Tally:
    """The terms of the held-out batches so far, of one source or of all."""

    def __init__(self) -> None:
        self.examples = 0
        self._sums = MetricSums()
        self._values: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, terms: dict[str, Term]) -> None:
        self._sums.add(terms)
        for name, term in terms.items():
            if term.per_example is not None:
                self._values[name].append(term.per_example)

    def to_scores(self) -> Scores:
        per_example = {name: torch.cat(values) for name, values in self._values.items()}
        return Scores(self.examples, self._sums.means(), per_example)


class MetricSums:
    """The total and the count of each term, over batches and processes."""

    def __init__(self) -> None:
        self._totals: dict[str, Tensor | float] = defaultdict(int)
        self._items: dict[str, Tensor | float] = defaultdict(int)

    def add(self, terms: dict[str, Term], weight: int = 1) -> None:
        """Add one batch's terms. At a `weight` of 0 they count for nothing."""
        for name, term in terms.items():
            # Sums stay on the device, so that adding never waits for it.
            dtype = backend_of(term.total.device).widest_float
            self._totals[name] += term.total.detach().to(dtype) * weight
            self._items[name] += term.items * weight

    def all_reduce(self, group: ProcessGroup, norm: torch.Tensor) -> float:
        """Sum the terms over all processes, and return the norm of all their `norm`s.

        Both go in one transfer, so that an update waits for the device only once.
        """
        first = torch.as_tensor(next(iter(self._totals.values())))
        values = [*self._totals.values(), *self._items.values(), norm.to(first).square()]
        sums = iter(group.all_reduce_sum(torch.stack([_as_tensor_like(first, v) for v in values])))
        self._totals.update({name: next(sums) for name in self._totals})
        self._items.update({name: next(sums) for name in self._items})
        return math.sqrt(next(sums))

    def items(self, name: str) -> float:
        """Return how many items a term has been summed over."""
        return float(self._items[name])

    def means(self) -> dict[str, float]:
        """Return each term's mean, which is NaN for one without items."""
        means = dict.fromkeys(self._totals, math.nan)
        for name, total in self._totals.items():
            if items := self.items(name):
                means[name] = float(total) / items
        return means


def _as_tensor_like(like: Tensor, value: Tensor | float) -> Tensor:
    """Return a value with the type and device of `like`, without waiting for that device."""
    if isinstance(value, Tensor):
        return value.to(like)
    return like.new_full((), value)
