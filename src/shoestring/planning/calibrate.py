"""Measuring a price file on the machine at hand, with random ids."""

import logging
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from shoestring.budget.plans import sample_plans
from shoestring.budget.prices import Price, Prices
from shoestring.distributed.device import Hardware
from shoestring.engine.methods import row_losses
from shoestring.planning.memory import require_memory
from shoestring.planning.pretrain import measured
from shoestring.planning.probe import random_rows, throwaway
from shoestring.planning.sizing import (
    Resources,
    size_run,
    with_micro_batch,
)
from shoestring.settings.keys import as_flat, updated
from shoestring.settings.registry import OPTIMIZERS
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings

log = logging.getLogger(__name__)

_MODEL = ("design", "width", "layers", "heads", "feed_forward", "embedding_width")
_DEFAULTS = (
    "recipe",
    "data.length",
    "batch.size",
    "batch.short_length",
    "batch.ramp_step",
    "softmax.sampled_until",
)
_AMPLE_TOKENS, _REPEATS = 1e12, 3


def measure_prices(request: Request) -> Prices:
    hardware = Hardware.choose(request.settings)
    resources = measured(hardware, request, Resources(_AMPLE_TOKENS))
    settings = with_micro_batch(size_run(request, resources), request, resources)
    require_memory(settings, settings.architecture(), hardware)
    flat, model = as_flat(settings), settings.model
    log.info(f"Timing {settings.recipe} at width {model.width} and up to {model.layers} layers.")
    return Prices(
        machine=str(hardware),
        settings={
            key: flat[key] for key in (*(f"model.{name}" for name in _MODEL), "data.vocab_size")
        },
        defaults={key: flat[key] for key in _DEFAULTS},
        prices=[*_prices(settings, hardware)],
    )


def _prices(settings: Settings, hardware: Hardware) -> Iterator[Price]:
    """An update is a forward and a backward pass, and a step that depends on no row."""

    def timed(work: Callable[[], object]) -> float:
        return statistics.median(hardware.time(work, 1 + _REPEATS)[1:])

    size, depths, steps = settings.batch.size, range(1, settings.model.layers + 1), {}
    phases = {
        (p.length, p.progress < settings.softmax.sampled_until): p
        for p in sample_plans(settings, 1000)
    }
    for name in dict.fromkeys([*OPTIMIZERS, settings.optimizer.name]):
        step = throwaway(updated(settings, {"optimizer.name": name}), hardware)
        for layers in depths:
            step.module.model.depth.choose(range(layers))
            step.forward_backward_in_memory(
                random_rows(settings, 1), replace(sample_plans(settings)[0], rows=1)
            )
            steps[name, layers] = timed(partial(step.optimizers.step, 0.0))
    counts = sorted({1, size, round(size * max(2, settings.selection.pool))})
    for layers, (length, sampled), count in product(depths, phases, counts):
        step.module.model.depth.choose(range(layers), range(layers))
        rows, plan = (
            random_rows(settings, count),
            replace(phases[length, sampled], rows=count, micro=settings.batch.micro),
        )
        price = partial(Price, layers=layers, length=length, rows=count)
        passes = timed(partial(step.forward_backward_in_memory, rows, plan))
        yield from (
            price(kind="update", optimizer=name, sampled=sampled, seconds=passes + seconds)
            for (name, depth), seconds in steps.items()
            if depth == layers
        )
        with step.module.sampling_labels():
            extra = timed(partial(step.forward_backward_in_memory, rows, plan))
        yield price(kind="curvature", sampled=sampled, seconds=extra)
        if not sampled or (length, False) not in phases:
            yield price(
                kind="forward",
                seconds=timed(partial(row_losses, step.module, rows, plan, hardware)),
            )
