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
from shoestring.engine.step import TrainStep
from shoestring.planning.cost import Resources
from shoestring.planning.memory import require_memory
from shoestring.planning.pretrain import measured
from shoestring.planning.probe import random_rows, throwaway
from shoestring.planning.reference_time import PLANS_FOR_EVERY_PHASE
from shoestring.planning.sizing import fit_micro_batch, size_request
from shoestring.settings.keys import as_flat, updated
from shoestring.settings.registry import OPTIMIZERS
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings

log = logging.getLogger(__name__)

# A run with these prices must share the first settings, and starts from the second.
_MODEL_KEYS = (
    "model.design",
    "model.width",
    "model.layers",
    "model.heads",
    "model.feed_forward",
    "model.embedding_width",
    "data.vocab_size",
)
_DEFAULT_KEYS = (
    "recipe",
    "data.length",
    "batch.size",
    "batch.short_length",
    "batch.ramp_step",
    "softmax.sampled_until",
)
_AMPLE_TOKENS = 1e12
_REPEATS = 3


def measure_prices(request: Request) -> Prices:
    """Time every kind of work of the model that the request's budget buys on this machine."""
    hardware = Hardware.choose(request.settings)
    resources = measured(hardware, request, Resources(_AMPLE_TOKENS))
    settings = fit_micro_batch(size_request(request, resources), resources).settings
    require_memory(settings, settings.architecture(), hardware)
    model = settings.model
    log.info(f"Timing {settings.recipe} at width {model.width} and up to {model.layers} layers.")
    values = as_flat(settings)
    return Prices(
        machine=str(hardware),
        settings={key: values[key] for key in _MODEL_KEYS},
        defaults={key: values[key] for key in _DEFAULT_KEYS},
        prices=list(_measure_all_work(settings, hardware)),
    )


def _measure_all_work(settings: Settings, hardware: Hardware) -> Iterator[Price]:
    """Yield a price for each kind of work, depth, row length, softmax and number of rows.

    An update is a forward and a backward pass, and an optimizer's step, which depends on no row.
    """
    depths = range(1, settings.model.layers + 1)
    step_seconds: dict[str, dict[int, float]] = {}
    for name in dict.fromkeys([*OPTIMIZERS, settings.optimizer.name]):
        step = throwaway(updated(settings, {"optimizer.name": name}), hardware)
        step_seconds[name] = {layers: _time_step(step, settings, layers) for layers in depths}
    phases = {
        (plan.length, plan.progress < settings.softmax.sampled_until): plan
        for plan in sample_plans(settings, PLANS_FOR_EVERY_PHASE)
    }
    size = settings.batch.size
    row_counts = sorted({1, size, round(size * max(2, settings.selection.pool))})
    for layers, (length, is_sampled), count in product(depths, phases, row_counts):
        step.module.model.depth.choose(range(layers), range(layers))
        rows = random_rows(settings, count)
        plan = replace(phases[length, is_sampled], rows=count, micro=settings.batch.micro)
        price = partial(Price, layers=layers, length=length, rows=count)
        run_passes = partial(step.forward_backward_in_memory, rows, plan)
        pass_seconds = _time_work(run_passes, hardware)
        for name, by_depth in step_seconds.items():
            seconds = pass_seconds + by_depth[layers]
            yield price(kind="update", optimizer=name, sampled=is_sampled, seconds=seconds)
        with step.module.sampling_labels():
            seconds = _time_work(run_passes, hardware)
        yield price(kind="curvature", sampled=is_sampled, seconds=seconds)
        if not is_sampled or (length, False) not in phases:  # once for each length
            seconds = _time_work(partial(row_losses, step.module, rows, plan, hardware), hardware)
            yield price(kind="forward", seconds=seconds)


def _time_step(step: TrainStep, settings: Settings, layers: int) -> float:
    """Return the seconds of an optimizer's step, when that many blocks have gradients."""
    step.module.model.depth.choose(range(layers))
    one_row = replace(sample_plans(settings)[0], rows=1)
    step.forward_backward_in_memory(random_rows(settings, 1), one_row)
    return _time_work(partial(step.optimizers.step, 0.0), step.hardware)


def _time_work(work: Callable[[], object], hardware: Hardware) -> float:
    """Return the median seconds of a few calls, after one to warm up."""
    return statistics.median(hardware.time(work, 1 + _REPEATS)[1:])
