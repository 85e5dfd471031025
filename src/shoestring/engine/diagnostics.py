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
from shoestring.events import EpochEnded, Event, Histogram, Inspected, Sampled, Updated
from shoestring.models.base import Model
from shoestring.models.train_module import eval_mode
from shoestring.store.gather import unshard

_BINS = 32
Past = Iterable[tuple[float, dict[str, float]]]  # each update's count of epochs, and its metrics


class Diagnostics:
    """The loop's events, and these. `past` completes the averages of an epoch that was resumed."""

    def __init__(
        self, loop: Loop, sample: Callable[[Model], str] | None = None, past: Past = ()
    ) -> None:
        self._loop, self._sample, settings = loop, sample, loop.settings.log
        self._inspect_every = settings.every
        self._sample_every = settings.samples if sample else None
        self._gradients_every = settings.gradients_every or settings.every
        self._histograms = bool(self._gradients_every) and settings.histograms
        self._tensors = bool(self._gradients_every) and settings.tensors
        self._seconds = array("d")  # of each update since the last inspection
        self._epoch, self._sums, self._counts = 0, defaultdict[str, float](float), Counter[str]()
        for epochs, metrics in past:
            self._close_epoch(epochs, metrics)

    def __iter__(self) -> Iterator[Event]:
        clock, hardware = self._loop.clock, self._loop.core.hardware
        before, self._epoch = clock.usage, _completed(clock.usage.epochs)
        for event in self._loop:
            yield event
            if not isinstance(event, Updated):
                continue
            self._seconds.append(event.cost.seconds)
            means = self._close_epoch(event.usage.epochs, {} if event.skipped else event.metrics)
            if means:
                yield EpochEnded(event.progress, event.usage, self._epoch, means)
            due = [
                clock.crossed(each, before) for each in (self._inspect_every, self._gradients_every)
            ]
            if any(due):
                inspect = partial(self._inspect, event, *due)
                if inspected := within_memory("the weights' statistics", inspect, hardware):
                    yield inspected
            wants_sample = clock.crossed(self._sample_every, before) and not event.skipped
            if wants_sample and (sampled := within_memory("a sample", self._draw, hardware)):
                yield sampled
            before = event.usage

    def _close_epoch(self, epochs: float, metrics: dict[str, float]) -> dict[str, float] | None:
        for name, value in metrics.items():
            if value is not None and math.isfinite(value):  # a term may have had no items
                self._sums[name] += value
                self._counts[name] += 1
        if _completed(epochs) == self._epoch:
            return None
        means = {name: total / self._counts[name] for name, total in self._sums.items()}
        self._epoch = _completed(epochs)
        self._sums.clear()
        self._counts.clear()
        return means

    def _draw(self) -> Sampled:
        assert self._sample is not None
        core, clock, sample = self._loop.core, self._loop.clock, reporting_shortage()(self._sample)
        core.optimizers.zero_grad()
        with core.eval_module() as module, eval_mode(module):
            text = core.group.on_main(partial(sample, module.model))
        return Sampled(clock.progress, clock.usage, text)

    @torch.no_grad()
    def _inspect(self, event: Updated, of_weights: bool, of_gradients: bool) -> Inspected:
        """Only the norm is worked out on the device. The main process alone sees whole tensors."""
        core, group = self._loop.core, self._loop.group
        named = {k.removeprefix("model."): w for k, w in core.module.named_parameters()}
        with sharing_shortage(group):
            norm = float(nn.utils.get_total_norm([*map(local, named.values())]))
        if core.parallel.is_sharded:
            norm = math.hypot(*group.all_gather(norm))
        shown = named if self._histograms or self._tensors else {}
        grads = {name: weight.grad for name, weight in shown.items() if weight.grad is not None}
        weights, gradients = (
            {name: t.detach().cpu().to_dense() for name, t in tensors.items() if group.is_main}
            for tensors in unshard(
                [shown if of_weights else {}, grads if of_gradients else {}], group
            )
        )
        kinds: dict[str, Mapping[str, Tensor]] = {"weights": weights, "gradients": gradients}
        histograms = {
            f"{kind}/{name}": _histogram(tensor)
            for kind, tensors in kinds.items()
            for name, tensor in tensors.items()
            if self._histograms
        }
        copies = (
            {name: t.clone() for name, t in tensors.items() if self._tensors}
            for tensors in kinds.values()
        )
        seconds = {f"p{n}": float(np.percentile(self._seconds, n)) for n in (50, 90, 99)}
        self._seconds = array("d")
        return Inspected(event.progress, event.usage, norm, seconds, histograms, *copies)


def _histogram(tensor: Tensor) -> Histogram:
    counts, edges = torch.histogram(tensor[tensor.isfinite()].double(), _BINS)
    return Histogram(edges.tolist(), counts.long().tolist())


def _completed(epochs: float) -> int:
    return int(epochs + 1e-9)
