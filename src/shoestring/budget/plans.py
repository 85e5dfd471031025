"""What one update does, as a function of progress: its rate, its rows and their length."""

import math
from dataclasses import replace
from functools import cache

from shoestring.budget.schedules import nominal_step, rate_factor
from shoestring.budget.stages import stage_at
from shoestring.events import UpdatePlan
from shoestring.settings.schema import Settings

_SHORTEST_FRAMED = 5  # three special tokens and two of text
_STRIDE = 1 / 500  # of the updates so far, that a forecast takes to be alike


def plan_update(settings: Settings, step: int, progress: float) -> UpdatePlan:
    rows = _rows(settings, step, progress)
    in_stage = stage_at(settings.schedule, progress).progress
    return UpdatePlan(
        step=step,
        progress=progress,
        rate=rate_factor(settings.schedule, step, in_stage),
        rows=rows,
        micro=min(settings.batch.micro, rows),
        length=_length(settings, in_stage),
    )


def samples_softmax(settings: Settings, progress: float) -> bool:
    """Tell whether an update scores only a sample of the vocabulary. A student scores all of it."""
    stage = stage_at(settings.schedule, progress)
    return stage.progress < settings.softmax.sampled_until and not stage.is_student


def sample_plans(settings: Settings, count: int = 100) -> list[UpdatePlan]:
    """Plans from evenly spaced points of a run, to forecast its cost and its shapes."""
    budget = settings.budget
    steps = budget.size if budget and budget.unit == "steps" else 1e9
    return [plan_update(settings, int(steps * n / count), n / count) for n in range(count)]


def count_updates(settings: Settings, tokens: float, most: float = math.inf) -> tuple[int, float]:
    """Follow the batch's size through a run: its updates, up to `most`, and the tokens they read.

    `tokens` is what the whole budget buys, unless that is in steps.
    """
    budget, length = settings.required_budget(), settings.data.length
    by_update = budget.unit == "steps"
    total, step, read = round(budget.size) if by_update else tokens, 0, 0
    while step < most and (spent := step if by_update else read) < total * (1 - 1e-13):
        each = length * _rows(settings, step, spent / total)
        left = math.ceil((total - spent) / (1 if by_update else each))
        stride = int(min(max(1, step * _STRIDE), left, most - step))
        step, read = step + stride, read + stride * each
    return step, read if by_update else min(read, tokens)


def split_evenly(plan: UpdatePlan, processes: int) -> UpdatePlan:
    """With micro-batches that give each process about as much as the next."""
    passes = processes * math.ceil(plan.rows / (processes * plan.micro))
    return plan if processes == 1 else replace(plan, micro=math.ceil(plan.rows / passes))


def _rows(settings: Settings, step: int, progress: float) -> int:
    """The ramp is min(B, b·(⌊pB/(r·b)⌋ + 1)), for a full batch B at progress r and a step b."""
    batch, rows = settings.batch, settings.batch.size
    progress = stage_at(settings.schedule, progress).progress
    if table := batch.accumulation:
        now = nominal_step(settings.schedule, step, progress)
        parts = next(parts for first, parts in reversed(table) if first <= now)
        rows = max(1, round(rows * parts / table[-1][1]))
    if progress < batch.ramp_until:
        rises = math.floor(progress * batch.size / (batch.ramp_until * batch.ramp_step))
        rows = min(rows, batch.ramp_step * (rises + 1))
    return rows


def _length(settings: Settings, progress: float) -> int:
    batch, full = settings.batch, settings.data.length
    if progress >= batch.short_until or batch.short_length >= full:
        return full
    least = batch.short_length
    if batch.length_ramp:
        least <<= int(math.ceil(math.log2(full / least)) * progress / batch.short_until)
    if not settings.model.family_spec.causal:
        least = max(least, _SHORTEST_FRAMED)
    return next((length for length in _divisors(full) if length >= least), full)


@cache
def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return small + [number // each for each in reversed(small)]
