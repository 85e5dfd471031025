"""Epoch means, weight statistics and samples: made between updates, and off the clock."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from shoestring.distributed.dtensor import local
from shoestring.distributed.out_of_memory import reporting_shortage, sharing_shortage
from shoestring.engine.loop import Loop
from shoestring.engine.out_of_memory import within_memory
from shoestring.events import EpochEnded, Event, Histogram, Inspected, Sampled, Updated, Usage
from shoestring.models.base import Model
from shoestring.models.train_module import eval_mode
from shoestring.store.gather import unshard

_BINS = 32
_PERCENTILES = (50, 90, 99)  # of the updates' seconds
_ROUNDING = 1e-9  # a sum of shares of an epoch can fall a hair short of a whole number
Past = Iterable[tuple[float, dict[str, float]]]  # each update's count of epochs, and its metrics


class Diagnostics:
    """Yields a loop's events, and among them `EpochEnded`, `Inspected` and `Sampled`.

    `past` holds the updates from before a resume, which complete the means of their epoch.
    """

    def __init__(
        self, loop: Loop, sample: Callable[[Model], str] | None = None, past: Past = ()
    ) -> None:
        self._loop = loop
        self._sample = sample
        self._settings = loop.settings.log
        self._seconds = array("d")  # of each update since the last inspection
        self._epoch = 0
        self._sums: dict[str, float] = defaultdict(float)
        self._counts = Counter[str]()
        for epochs, metrics in past:
            self._add_metrics(metrics)
            self._close_epoch(epochs)

    def __iter__(self) -> Iterator[Event]:
        before = self._loop.clock.usage
        self._epoch = _count_whole_epochs(before.epochs)
        for event in self._loop:
            yield event
            if isinstance(event, Updated):
                yield from self._follow_update(event, before)
                before = event.usage

    def _follow_update(self, update: Updated, before: Usage) -> Iterator[Event]:
        """Yield the events that are due after an update."""
        clock = self._loop.clock
        hardware = self._loop.core.hardware
        settings = self._settings
        self._seconds.append(update.cost.seconds)
        if not update.skipped:
            self._add_metrics(update.metrics)
        if means := self._close_epoch(update.usage.epochs):
            yield EpochEnded(update.progress, update.usage, self._epoch, means)
        of_weights = clock.crossed(settings.every, before)
        of_gradients = clock.crossed(settings.gradients_every or settings.every, before)
        if of_weights or of_gradients:
            inspect = partial(self._inspect, update, of_weights, of_gradients)
            if inspected := within_memory("the weights' statistics", inspect, hardware):
                yield inspected
        if self._sample and not update.skipped and clock.crossed(settings.samples, before):
            sampled = within_memory("a sample", self._generate_sample, hardware)
            if sampled:
                yield sampled

    def _add_metrics(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if value is not None and math.isfinite(value):  # a term may have had no items
                self._sums[name] += value
                self._counts[name] += 1

    def _close_epoch(self, epochs: float) -> dict[str, float] | None:
        """If an epoch has just ended, return the means of its metrics, and start the next."""
        if _count_whole_epochs(epochs) == self._epoch:
            return None
        means = {name: total / self._counts[name] for name, total in self._sums.items()}
        self._epoch = _count_whole_epochs(epochs)
        self._sums.clear()
        self._counts.clear()
        return means

    def _generate_sample(self) -> Sampled:
        assert self._sample is not None
        core = self._loop.core
        sample = reporting_shortage()(self._sample)
        core.optimizers.zero_grad()
        with core.eval_module() as module, eval_mode(module):
            text = core.group.on_main(partial(sample, module.model))
        return Sampled(self._loop.clock.progress, self._loop.clock.usage, text)

    @torch.no_grad()
    def _inspect(self, update: Updated, of_weights: bool, of_gradients: bool) -> Inspected:
        """Return the weights' norm, the recent updates' times, and any tensors asked for."""
        parameters = self._loop.core.module.named_parameters()
        named = {name.removeprefix("model."): weight for name, weight in parameters}
        norm = self._measure_norm(named.values())
        weights: dict[str, Tensor] = {}
        gradients: dict[str, Tensor] = {}
        needs_tensors = self._settings.histograms or self._settings.tensors
        if needs_tensors and of_weights:
            weights = self._gather_on_host(named)
        if needs_tensors and of_gradients:
            present = {name: w.grad for name, w in named.items() if w.grad is not None}
            gradients = self._gather_on_host(present)
        histograms: dict[str, Histogram] = {}
        if self._settings.histograms:
            histograms |= {f"weights/{name}": _histogram(t) for name, t in weights.items()}
            histograms |= {f"gradients/{name}": _histogram(t) for name, t in gradients.items()}
        seconds = {f"p{n}": float(np.percentile(self._seconds, n)) for n in _PERCENTILES}
        self._seconds = array("d")
        return Inspected(
            update.progress,
            update.usage,
            weight_norm=norm,
            step_seconds=seconds,
            histograms=histograms,
            weights=self._copy_if_asked(weights),
            gradients=self._copy_if_asked(gradients),
        )

    def _measure_norm(self, weights: Iterable[Tensor]) -> float:
        """Return the norm of all the weights, over every process's shards."""
        group = self._loop.group
        with sharing_shortage(group):
            norm = float(nn.utils.get_total_norm([local(weight) for weight in weights]))
        if self._loop.core.parallel.is_sharded:
            return math.hypot(*group.all_gather(norm))
        return norm

    def _gather_on_host(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors whole and dense in the main process, and none in the others."""
        whole = unshard(tensors, self._loop.group)
        if not self._loop.group.is_main:
            return {}
        return {name: tensor.detach().cpu().to_dense() for name, tensor in whole.items()}

    def _copy_if_asked(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return copies that an observer can keep under `log.tensors`, and otherwise none."""
        if not self._settings.tensors:
            return {}
        return {name: tensor.clone() for name, tensor in tensors.items()}


def _histogram(tensor: Tensor) -> Histogram:
    """Count a tensor's finite values in bins of equal width."""
    counts, edges = torch.histogram(tensor[tensor.isfinite()].double(), _BINS)
    return Histogram(edges.tolist(), counts.long().tolist())


def _count_whole_epochs(epochs: float) -> int:
    return int(epochs + _ROUNDING)
