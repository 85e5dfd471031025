"""Timing a few updates of a throwaway model, to learn what a second buys on this hardware."""

import logging
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from shoestring.budget.plans import plan_update, sample_plans
from shoestring.distributed.device import Hardware
from shoestring.distributed.group import SINGLE_PROCESS
from shoestring.engine.step import TrainStep, build_train_step
from shoestring.errors import InputError
from shoestring.events import UpdatePlan
from shoestring.models.init import init_model
from shoestring.objectives.base import objective_spec, text_tokens, with_heads_of
from shoestring.planning.memory import describe_shortage, peak_memory
from shoestring.settings.keys import updated
from shoestring.settings.schema import Settings
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.utils.cache_folder import cache_root
from shoestring.utils.files import read_json, write_json
from shoestring.utils.hashing import fingerprint

log = logging.getLogger(__name__)

_VERSION = 1
_FRESH_SECONDS = 3600  # so that `plan` and the runs that follow it agree, whatever the noise
_LONGEST_ROW = 8192
_AMPLE_TOKENS = 2048  # in a timed update
_MOST_PASSES = 4
_PHASES = {0.0: 0.7, 0.8: 0.3}  # each progress that is timed, and the share that it stands for
_SMALL_MODEL = {
    "model.width": 256,
    "model.layers": 2,
    "model.heads": 4,
    "model.head_width": None,
    "model.feed_forward": 512,
    "model.embedding_width": None,
    "model.pair_rows": 1024,
    "model.positions": None,
    "data.vocab_size": 4096,
    "data.length": 256,
    "batch.size": 4,
    "batch.accumulation": (),
}


class _Timing(NamedTuple):
    """What one row and one optimizer step cost, as means over a run."""

    row_flops: float
    row_seconds: float  # of its forward and backward pass
    step_seconds: float  # of the optimizer, which steps once however many rows there were


def flops_per_second(settings: Settings, hardware: Hardware) -> float:
    """Return the speed of all the processes over a whole run, from timing this one alone."""
    alone = replace(hardware, group=SINGLE_PROCESS)
    processes = hardware.group.world_size
    if settings.lora.rank:  # its stand-in trains every weight, which all its blocks may not fit
        settings = updated(
            settings, {"lora.rank": None, "model.layers": min(2, settings.model.layers)}
        )
    if not _fits_alone(settings, alone):
        log.info("The model is too large to time here, so its speed is taken from a small one.")
        settings = updated(settings, _SMALL_MODEL)
    timed = updated(settings, {"data.length": min(settings.data.length, _LONGEST_ROW)})
    timing = _recall_or_measure(timed, alone)
    timed_rows_per_row = settings.data.length / timed.data.length / processes
    batches = [plan.rows * timed_rows_per_row for plan in sample_plans(settings)]
    return processes * fmean(
        rows * timing.row_flops / (rows * timing.row_seconds + timing.step_seconds)
        for rows in batches
    )


def _fits_alone(settings: Settings, alone: Hardware) -> bool:
    """Tell whether one device holds the model. One that FSDP spreads over several may not fit."""
    config = settings.architecture()
    least = peak_memory(settings, config, 1, precision=alone.precision, compiled=False)
    is_too_large = alone.is_accelerator and least > alone.free_memory()
    return not (is_too_large or describe_shortage(settings, config, alone))


def _recall_or_measure(settings: Settings, hardware: Hardware) -> _Timing:
    """Return a fresh timing of the same model from the cache, or measure one and store it."""
    # Several passes where they are short, or clipping would count as part of each.
    micro = settings.batch.micro
    ample_rows = _AMPLE_TOKENS // settings.data.length
    passes = max(1, min(_MOST_PASSES, ample_rows // micro))
    rows = min(settings.batch.size, micro * passes)
    machine = [platform.node(), str(hardware), torch.__version__]
    config = settings.model.model_dump(exclude={"dropout"})
    key = fingerprint(
        machine,
        config,
        settings.recipe,
        settings.optimizer.name,
        settings.optimizer.tables,
        settings.softmax.model_dump(),
        settings.data.vocab_size,
        settings.data.length,
        micro,
        rows,
    )
    path = cache_root(settings.data.cache) / "speeds" / f"{key}.json"
    with suppress(InputError, KeyError):
        known = read_json(path, _VERSION)
        if 0 <= time.time() - known["measured_at"] < _FRESH_SECONDS:
            return _Timing(*(known[name] for name in _Timing._fields))
    with hardware.fork_rng():
        timing = _measure(settings, hardware, rows)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"version": _VERSION, "measured_at": time.time(), **timing._asdict()})
    return timing


def throwaway(settings: Settings, hardware: Hardware) -> TrainStep:
    """Build the training step of a random model with these settings, only to be timed."""
    objective = objective_spec(settings)
    model = init_model(with_heads_of(objective, settings.architecture()))
    vocab = Vocabulary.placeholder(settings.data.vocab_size)
    token_counts = _compute_zipf_chances(settings) * 1e9
    module = objective.module(model, settings, vocab, token_counts)
    return build_train_step(settings, module, hardware)


def random_rows(settings: Settings, count: int) -> np.ndarray:
    """Draw that many rows of ids by Zipf's law, so that timing needs no text."""
    chances = _compute_zipf_chances(settings)
    return np.random.default_rng(0).choice(
        len(chances), (count, text_tokens(settings) + 1), p=chances
    )


def _compute_zipf_chances(settings: Settings) -> np.ndarray:
    """Return the chance of each id under Zipf's law."""
    weights = 1 / np.arange(2, settings.data.vocab_size + 2)
    return weights / weights.sum()


def _measure(settings: Settings, hardware: Hardware, count: int) -> _Timing:
    """Time updates of `count` rows, early and late in a run."""
    rows = random_rows(settings, count)
    step = throwaway(settings, hardware)

    def run_passes(plan: UpdatePlan) -> None:
        _, batches, sums = step.forward_backward_in_memory(rows, plan)
        step.reduce_and_clip(batches, sums, settings.optimizer.clip)

    def time_work(work: Callable[[], object]) -> float:
        return float(np.median(hardware.time(work, 8, 0.2)[1:]))  # the first call warms up

    micro = min(settings.batch.micro, count)
    mean = np.zeros(len(_Timing._fields))
    for progress, weight in _PHASES.items():
        plan = replace(plan_update(settings, 0, progress), rows=count, micro=micro)
        flops = step.module.collate(rows, plan).flops
        pass_seconds = time_work(partial(run_passes, plan))
        step_seconds = time_work(partial(step.optimizers.step, 0.0))
        mean += weight * np.array([flops / count, pass_seconds / count, step_seconds])
    return _Timing(*mean.tolist())
