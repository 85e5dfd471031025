"""Timing a few updates of a throwaway model, to learn what a second buys on this hardware."""

import logging
import platform
import time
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
from shoestring.planning.memory import memory_shortage, peak_memory
from shoestring.settings.keys import updated
from shoestring.settings.schema import Settings
from shoestring.settings.usage import recording
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.utils.files import cache_root, fingerprint, read_json, write_json

log = logging.getLogger(__name__)

_VERSION = 1
_FRESH_SECONDS = 3600  # so that `plan` and the runs that follow it agree, whatever the noise
_LONGEST_ROW, _AMPLE_TOKENS, _MOST_PASSES = 8192, 2048, 4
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
    row_flops: float
    row_seconds: float  # of its forward and backward pass
    step_seconds: float  # of the optimizer, which steps once however many rows there were


def flops_per_second(settings: Settings, hardware: Hardware) -> float:
    """Over a whole run, by all the processes. Only this one is timed."""
    alone, processes = replace(hardware, group=SINGLE_PROCESS), hardware.group.world_size
    if settings.lora.rank:  # its stand-in trains every weight, which all its blocks may not fit
        settings = updated(
            settings, {"lora.rank": None, "model.layers": min(2, settings.model.layers)}
        )
    if not _fits_alone(settings, alone):
        log.info("The model is too large to time here, so its speed is taken from a small one.")
        settings = updated(settings, _SMALL_MODEL)
    timed = updated(settings, {"data.length": min(settings.data.length, _LONGEST_ROW)})
    timing = _timing(timed, alone)
    scale = settings.data.length / timed.data.length / processes
    return processes * fmean(
        rows * timing.row_flops / (rows * timing.row_seconds + timing.step_seconds)
        for rows in (plan.rows * scale for plan in sample_plans(settings))
    )


def _fits_alone(settings: Settings, alone: Hardware) -> bool:
    """A run that FSDP spreads over several devices may not."""
    config = settings.architecture()
    least = peak_memory(settings, config, 1, precision=alone.precision, compiled=False)
    is_too_large = alone.is_accelerator and least > alone.free_memory()
    return not (is_too_large or memory_shortage(settings, config, alone))


def _timing(settings: Settings, hardware: Hardware) -> _Timing:
    # Several passes where they are short, or clipping would count as part of each.
    micro, ample = settings.batch.micro, _AMPLE_TOKENS // settings.data.length
    rows = min(settings.batch.size, micro * max(1, min(_MOST_PASSES, ample // micro)))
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
    with hardware.fork_rng(), recording(None):
        timing = _measure(settings, hardware, rows)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"version": _VERSION, "measured_at": time.time(), **timing._asdict()})
    return timing


def throwaway(settings: Settings, hardware: Hardware) -> TrainStep:
    model, vocab = (
        init_model(with_heads_of(objective_spec(settings), settings.architecture())),
        Vocabulary.placeholder(settings.data.vocab_size),
    )
    module = objective_spec(settings).module(model, settings, vocab, _zipf(settings) * 1e9)
    return build_train_step(settings, module, hardware)


def random_rows(settings: Settings, count: int) -> np.ndarray:
    """Draws from Zipf's law: no text is seen, and no loss is read."""
    chances = _zipf(settings)
    return np.random.default_rng(0).choice(
        len(chances), (count, text_tokens(settings) + 1), p=chances
    )


def _zipf(settings: Settings) -> np.ndarray:
    weights = 1 / np.arange(2, settings.data.vocab_size + 2)
    return weights / weights.sum()


def _measure(settings: Settings, hardware: Hardware, count: int) -> _Timing:
    rows, step = random_rows(settings, count), throwaway(settings, hardware)

    def passes(plan: UpdatePlan) -> None:
        _, batches, sums = step.forward_backward_in_memory(rows, plan)
        step.reduce_and_clip(batches, sums, settings.optimizer.clip)

    micro, mean = min(settings.batch.micro, count), np.zeros(3)
    for progress, weight in ((0.0, 0.7), (0.8, 0.3)):
        plan = replace(plan_update(settings, 0, progress), rows=count, micro=micro)
        flops = step.module.collate(rows, plan).flops
        pass_seconds, step_seconds = (
            np.median(hardware.time(work, 8, 0.2)[1:])
            for work in (partial(passes, plan), partial(step.optimizers.step, 0.0))
        )
        mean += weight * np.array([flops / count, pass_seconds / count, step_seconds])
    return _Timing(*mean.tolist())
