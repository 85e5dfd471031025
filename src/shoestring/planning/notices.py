"""What is said before training, where budget, text and memory do not suit each other."""

import logging
import math
from dataclasses import replace

from shoestring.budget.stages import teacher_share
from shoestring.objectives.base import objective_spec, text_tokens
from shoestring.planning.short_text import MOST_TEACHERS, USEFUL_EPOCHS, most_epochs
from shoestring.planning.sizing import (
    Resources,
    device_memory,
    rows_that_fit,
    size_run,
    tokens_bought,
)
from shoestring.settings.architecture import Architecture
from shoestring.settings.keys import Flat, updated
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.utils.units import format_count, format_duration, rounded

log = logging.getLogger(__name__)

AMPLE_TOKENS, BYTES_PER_TOKEN = 1e18, 4
_RECOMPUTE: Flat = {"parallel.recompute": "true"}
_SHARD: Flat = {"parallel.strategy": "fsdp"}
_SHAPE = ("model.size", "model.width", "model.layers", "model.heads", "model.feed_forward")


def warn_of_repetition(
    request: Request, settings: Settings, resources: Resources, epochs: float, speed: float
) -> None:
    """With the budget that would do for this text, and the text that would use this budget.

    `speed` is the FLOPs per second to expect of a larger model, if more than this one's.
    """
    useful = most_epochs(resources.corpus_tokens) / objective_spec(settings).sizing.target_share
    if settings.schedule.teachers:
        useful /= teacher_share(MOST_TEACHERS)
    if epochs <= useful:
        return
    budget, text = settings.required_budget(), ""
    share = useful / epochs
    if settings.max_steps:
        enough = f"{format_count(useful * resources.corpus_tokens)}tokens"
    elif budget.unit == "seconds":
        seconds = budget.size * share
        enough = format_duration(seconds) if seconds >= 10 else f"{seconds:.2g}s"
    elif budget.unit == "flops":
        enough = f"{budget.size * share:.2g}flops".replace("+", "")
    else:
        enough = f"{format_count(math.ceil(budget.size * share))}{budget.unit}"
    if budget.unit != "epochs" and not settings.max_steps:
        speed = max(0 if "model.width" in request.fixed else speed, resources.flops_per_second)
        ample = replace(resources, corpus_tokens=AMPLE_TOKENS, novelty=0, flops_per_second=speed)
        roomy = size_run(request, ample)
        tokens = tokens_bought(roomy, ample) * text_tokens(roomy) / roomy.data.length
        text = (
            f" To use all of {budget}, bring about {format_count(tokens)} tokens "
            f"({rounded(BYTES_PER_TOKEN * tokens / 1e9):,g} GB) for a single pass, or at least "
            f"{format_count(tokens / USEFUL_EPOCHS)}."
        )
    log.warning(
        f"This budget reads the corpus {epochs:,.0f} times. Passes after about {useful:.0f} gain "
        f"nothing: only more text would. For this text, --budget {enough} would do.{text}"
    )


def warn_of_memory(
    request: Request, settings: Settings, config: Architecture, resources: Resources
) -> None:
    """If an accelerator is too small for the run, or for the model that the budget would suit."""
    if not resources.accelerators:
        return
    room = f"{resources.device_bytes / 1e9:,.1f} GB"
    rows = rows_that_fit(settings, resources, config)
    best = size_run(request, replace(resources, device_bytes=math.inf))
    if not rows:
        remedy = _remedy(settings, config, resources) or _smaller_model(request, resources)
        log.warning(f"This model is unlikely to fit in {room}, even one row at a time. {remedy}")
    elif device_memory(settings, resources, config) > resources.device_bytes:
        log.warning(
            f"batch.micro={settings.batch.micro} is unlikely to fit in {room}. "
            f"--set batch.micro={rows} would."
        )
    elif _shape(best) != _shape(size_run(request, resources)):
        log.info(
            f"The budget would suit {_shape(best)}, but {room} holds only {_shape(settings)}. "
            f"{_remedy(best, best.architecture(), resources) or ''}".strip()
        )


def _remedy(settings: Settings, config: Architecture, resources: Resources) -> str | None:
    for change in (_SHARD, _RECOMPUTE, _SHARD | _RECOMPUTE):
        if rows_that_fit(updated(settings, change), resources, config):
            words = " ".join(f"--set {key}={value}" for key, value in change.items())
            return f"{words} would make {_shape(settings)} fit."
    return None


def _smaller_model(request: Request, resources: Resources) -> str:
    sizes = [key for key in _SHAPE if key in request.given]
    if sizes and not request.settings.from_model:
        rest = {key: value for key, value in request.given.items() if key not in sizes}
        if rows_that_fit(
            free := size_run(Request.gather({}, overrides=rest), resources), resources
        ):
            return f"Leave out {' and '.join(sizes)} to get {_shape(free)}, which would."
    return "Lower data.length, or use more devices with --set parallel.strategy=fsdp."


def _shape(settings: Settings) -> str:
    return f"width {settings.model.width} × {settings.model.layers} layers"
