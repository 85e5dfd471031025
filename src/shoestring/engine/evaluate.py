"""Scoring held-out batches, with no effect on training."""

import math
from collections import Counter, defaultdict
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
    """Always in float32, so that a score does not depend on the precision of training.

    The processes take turns at the batches, so `module` must not need them to work together.
    """
    group, examples = hardware.group, Counter[str | None]()  # None stands for all sources
    per_example |= module.needs_every_example
    scored: list[tuple[str | None, dict[str, Term]]] = []
    shortage = reporting_shortage("lower eval.batch")
    with eval_mode(module), hardware.fork_rng(), group.barrier(), shortage:
        for number, (batch, size) in enumerate(batches):
            source, batch = batch if isinstance(batch, FromSource) else (None, batch)
            examples.update(dict.fromkeys({None, source}, size))
            if number % group.world_size == group.rank:
                terms = module(hardware.move(batch)).items()
                scored.append((source, {name: _kept(term, per_example) for name, term in terms}))
    shares = group.all_gather(scored)
    sums_by_source: dict[str | None, MetricSums] = defaultdict(MetricSums)
    kept: dict[str | None, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for source, terms in filter(None, chain.from_iterable(zip_longest(*shares))):
        for key in {None, source}:
            sums_by_source[key].add(terms)
            for name, term in terms.items():
                if term.per_example is not None:
                    kept[key][name].append(term.per_example)

    def scores(key: str | None) -> Scores:
        each = {name: torch.cat(values) for name, values in kept[key].items()}
        means = Scores(examples[key], sums_by_source[key].means(), each)
        return module.finish(means)

    return replace(scores(None), sources={key: scores(key) for key in sums_by_source if key})


def _kept(term: Term, per_example: bool) -> Term:
    values = term.per_example.cpu() if per_example and term.per_example is not None else None
    return Term(term.total.cpu(), float(term.items), values)


class MetricSums:
    """The total and the count of each term, over batches and processes."""

    def __init__(self) -> None:
        self._totals: dict[str, Tensor | float] = defaultdict(int)
        self._items: dict[str, Tensor | float] = defaultdict(int)

    def add(self, terms: dict[str, Term], weight: int = 1) -> None:
        for name, term in terms.items():
            # Sums stay on the device, so that adding never waits for it.
            dtype = backend_of(term.total.device).widest_float
            self._totals[name] += term.total.detach().to(dtype) * weight
            self._items[name] += term.items * weight

    def all_reduce(self, group: ProcessGroup, norm: torch.Tensor) -> float:
        """Over all processes, in one transfer. Returns the norm of all their norms."""
        first = torch.as_tensor(next(iter(self._totals.values())))
        values = [*self._totals.values(), *self._items.values(), norm.to(first).square()]
        tensors = [v.to(first) if isinstance(v, Tensor) else first.new_full((), v) for v in values]
        sums = iter(group.all_reduce_sum(torch.stack(tensors)))
        for each in (self._totals, self._items):
            each.update({name: next(sums) for name in each})
        return math.sqrt(next(sums))

    def items(self, name: str) -> float:
        return float(self._items[name])

    def means(self) -> dict[str, float]:
        return {
            name: float(total) / self.items(name) if self.items(name) else math.nan
            for name, total in self._totals.items()
        }
