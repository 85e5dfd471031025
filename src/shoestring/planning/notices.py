"""What is said before training, where budget, text and memory do not suit each other."""

import logging
import math
from dataclasses import replace

from shoestring.budget.stages import teacher_share
from shoestring.objectives.base import objective_spec, text_tokens
from shoestring.planning.cost import Resources, tokens_bought
from shoestring.planning.memory import estimate_device_memory
from shoestring.planning.short_text import MOST_TEACHERS, USEFUL_EPOCHS, count_most_epochs
from shoestring.planning.sizing import count_rows_per_pass, size_run
from shoestring.settings.architecture import Architecture
from shoestring.settings.keys import Flat, updated
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.utils.units import Amount, format_count, format_duration, rounded

log = logging.getLogger(__name__)

AMPLE_TOKENS = 1e18  # a corpus that no run reads twice
BYTES_PER_TOKEN = 4  # a guess, where there is no tokenizer
_LEEWAY = 1.1  # so that the budget which a warning suggests, once rounded, draws none
_RECOMPUTE: Flat = {"parallel.recompute": "true"}
_SHARD: Flat = {"parallel.strategy": "fsdp"}
_SIZE_KEYS = ("model.size", "model.width", "model.layers", "model.heads", "model.feed_forward")


def warn_of_repetition(
    request: Request, settings: Settings, resources: Resources, epochs: float, speed: float
) -> None:
    """Warn if the text is read more often than helps, and say what budget or text would do.

    `request` is from before sizing. `speed` is the FLOPs per second to expect of a larger model.
    """
    target_share = objective_spec(settings).sizing.target_share
    useful = count_most_epochs(resources.corpus_tokens) / target_share
    if settings.schedule.teachers:
        useful /= teacher_share(MOST_TEACHERS)
    if epochs <= _LEEWAY * useful:
        return
    if settings.max_steps:
        enough = f"{format_count(useful * resources.corpus_tokens)}tokens"
    else:
        enough = _format_part_of_budget(settings.required_budget(), useful / epochs)
    message = (
        f"This budget reads the corpus {epochs:,.0f} times. Passes after about {useful:.0f} gain "
        f"nothing: only more text would. For this text, --budget {enough} would do."
    )
    if settings.required_budget().unit != "epochs" and not settings.max_steps:
        message += f" {_describe_text_for_budget(request, resources, speed)}"
    log.warning(message)


def _format_part_of_budget(budget: Amount, share: float) -> str:
    """Write that share of a budget so that --budget takes it."""
    size = budget.size * share
    if budget.unit == "flops":
        return f"{size:.2g}flops".replace("+", "")
    if budget.unit != "seconds":
        return f"{format_count(math.ceil(size))}{budget.unit}"
    if size < 10:
        return f"{size:.2g}s"
    return format_duration(size)


def _describe_text_for_budget(request: Request, resources: Resources, speed: float) -> str:
    """Say how much text the whole budget would use."""
    if not request.is_open("model.width"):  # so more text would not bring a larger model
        speed = 0
    speed = max(speed, resources.flops_per_second)
    ample = replace(resources, corpus_tokens=AMPLE_TOKENS, novelty=0, flops_per_second=speed)
    settings = size_run(request, ample)
    tokens = tokens_bought(settings, ample) * text_tokens(settings) / settings.data.length
    return (
        f"To use all of {settings.budget}, bring about {format_count(tokens)} tokens "
        f"({rounded(BYTES_PER_TOKEN * tokens / 1e9):,g} GB) for a single pass, or at least "
        f"{format_count(tokens / USEFUL_EPOCHS)}."
    )


def warn_of_memory(
    request: Request, settings: Settings, config: Architecture, resources: Resources
) -> None:
    """Warn if an accelerator is too small for the run, or for the model that the budget suits."""
    if not resources.accelerators:
        return
    room = f"{resources.device_bytes / 1e9:,.1f} GB"
    rows = count_rows_per_pass(settings, resources, config)
    if not rows:
        remedy = _suggest_saving_memory(settings, config, resources)
        remedy = remedy or _suggest_smaller_model(request, resources)
        log.warning(f"This model is unlikely to fit in {room}, even one row at a time. {remedy}")
        return
    needed = estimate_device_memory(settings, config, resources.precision, resources.accelerators)
    if needed > resources.device_bytes:
        log.warning(
            f"batch.micro={settings.batch.micro} is unlikely to fit in {room}. "
            f"--set batch.micro={rows} would."
        )
        return
    best = size_run(request, replace(resources, device_bytes=math.inf))
    if _describe_shape(best) != _describe_shape(size_run(request, resources)):
        remedy = _suggest_saving_memory(best, best.architecture(), resources)
        log.info(
            f"The budget would suit {_describe_shape(best)}, but {room} holds only "
            f"{_describe_shape(settings)}. {remedy}".strip()
        )


def _suggest_saving_memory(settings: Settings, config: Architecture, resources: Resources) -> str:
    """Return a sentence with the settings that would make the model fit, or "" if none do."""
    for change in (_SHARD, _RECOMPUTE, _SHARD | _RECOMPUTE):
        if count_rows_per_pass(updated(settings, change), resources, config):
            flags = " ".join(f"--set {key}={value}" for key, value in change.items())
            return f"{flags} would make {_describe_shape(settings)} fit."
    return ""


def _suggest_smaller_model(request: Request, resources: Resources) -> str:
    """Return a sentence that says which of the user's sizes to leave out, or what else to do."""
    sizes = [key for key in _SIZE_KEYS if request.is_given(key)]
    if sizes and not request.settings.from_model:
        others = {key: value for key, value in request.given.items() if key not in sizes}
        smaller = size_run(Request.gather({}, overrides=others), resources)
        if count_rows_per_pass(smaller, resources):
            shape = _describe_shape(smaller)
            return f"Leave out {' and '.join(sizes)} to get {shape}, which would."
    return "Lower data.length, or use more devices with --set parallel.strategy=fsdp."


def _describe_shape(settings: Settings) -> str:
    return f"width {settings.model.width} × {settings.model.layers} layers"
