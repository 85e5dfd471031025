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
_MANY_STEPS = 1e9  # stands for the updates of a budget that is not in steps
_ROUNDING = 1e-13  # of a total, by which a sum of floats can fall short of it


def plan_update(settings: Settings, step: int, progress: float) -> UpdatePlan:
    """Return the rate, rows and length of the update at this step and progress."""
    rows = _count_rows(settings, step, progress)
    in_stage = stage_at(settings.schedule, progress).progress
    return UpdatePlan(
        step=step,
        progress=progress,
        rate=rate_factor(settings.schedule, step, in_stage),
        rows=rows,
        micro=min(settings.batch.micro, rows),
        length=_choose_length(settings, in_stage),
    )


def samples_softmax(settings: Settings, progress: float) -> bool:
    """Tell whether an update scores only a sample of the vocabulary. A student scores all of it."""
    stage = stage_at(settings.schedule, progress)
    return stage.progress < settings.softmax.sampled_until and not stage.is_student


def sample_plans(settings: Settings, count: int = 100) -> list[UpdatePlan]:
    """Return plans from evenly spaced points of a run, to forecast its cost and its shapes."""
    steps = _MANY_STEPS
    if settings.budget and settings.budget.unit == "steps":
        steps = settings.budget.size
    return [plan_update(settings, int(steps * n / count), n / count) for n in range(count)]


def count_updates(settings: Settings, tokens: float, most: float = math.inf) -> tuple[int, float]:
    """Return the number of a run's updates, up to `most`, and the tokens that they read.

    `tokens` is what the whole budget buys, unless that is in steps.
    """
    budget = settings.required_budget()
    is_in_steps = budget.unit == "steps"
    total = round(budget.size) if is_in_steps else tokens
    step = 0
    read = 0
    spent = 0  # in the unit of `total`
    while step < most and spent < total * (1 - _ROUNDING):
        update_tokens = settings.data.length * _count_rows(settings, step, spent / total)
        update_cost = 1 if is_in_steps else update_tokens
        updates_left = math.ceil((total - spent) / update_cost)
        stride = int(min(max(1, step * _STRIDE), updates_left, most - step))
        step += stride
        read += stride * update_tokens
        spent += stride * update_cost
    if is_in_steps:
        return step, read
    return step, min(read, tokens)


def split_evenly(plan: UpdatePlan, processes: int) -> UpdatePlan:
    """Return the plan with a micro-batch size that gives the processes about equal shares."""
    if processes == 1:
        return plan
    passes = processes * math.ceil(plan.rows / (processes * plan.micro))
    return replace(plan, micro=math.ceil(plan.rows / passes))


def _count_rows(settings: Settings, step: int, progress: float) -> int:
    """Return the size of an update's batch, under any accumulation table and ramp.

    The ramp is min(B, b·(⌊pB/(r·b)⌋ + 1)), for a full batch B at progress r and a step b.
    """
    batch = settings.batch
    rows = batch.size
    progress = stage_at(settings.schedule, progress).progress
    if table := batch.accumulation:
        now = nominal_step(settings.schedule, step, progress)
        parts = next(parts for first, parts in reversed(table) if first <= now)
        _, final_parts = table[-1]
        rows = max(1, round(rows * parts / final_parts))
    if progress < batch.ramp_until:
        rises = math.floor(progress * batch.size / (batch.ramp_until * batch.ramp_step))
        rows = min(rows, batch.ramp_step * (rises + 1))
    return rows


def _choose_length(settings: Settings, progress: float) -> int:
    """Return an update's sequence length: a divisor of `data.length`, so that rows fold evenly."""
    batch = settings.batch
    full = settings.data.length
    if progress >= batch.short_until or batch.short_length >= full:
        return full
    least = batch.short_length
    if batch.length_ramp:
        doublings = math.ceil(math.log2(full / least))
        least *= 2 ** int(doublings * progress / batch.short_until)
    if not settings.model.family_spec.causal:
        least = max(least, _SHORTEST_FRAMED)
    return next((length for length in _list_divisors(full) if length >= least), full)


@cache
def _list_divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return small + [number // each for each in reversed(small)]
