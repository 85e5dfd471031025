"""The learning rate, as a factor of its peak.

p is the share of the budget spent, a the warm-up, c the cool-down and f the floor. q is the
progress since the warm-up, and cos½(q) = (1 + cos πq)/2. t counts updates, of which W warm up.
"""

import math
from collections.abc import Callable
from functools import cache

from shoestring.budget.stages import teacher_share
from shoestring.errors import InputError
from shoestring.settings.schema import ScheduleSettings as Schedule
from shoestring.utils.plugins import instance


def trapezoid(p: float, s: Schedule) -> float:
    """min(p/a, 1, (1−p)/c)"""
    return min(_rising(p, s), _falling(p, s.cooldown))


def polynomial(p: float, s: Schedule) -> float:
    """p/a, then f + (1−f)(1−q)^power"""
    return _rising(p, s) * _above(s.floor or 0, (1 - _since_warmup(p, s)) ** s.power)


def cosine(p: float, s: Schedule) -> float:
    """p/a, then cos½(q)"""
    return _rising(p, s) * _above(s.floor or 0, _half_cosine(_since_warmup(p, s)))


def floor_cosine(p: float, s: Schedule) -> float:
    """f + (1−f)p/a, then f + (1−f)cos½(q)"""
    floor = 0.1 if s.floor is None else s.floor
    return _above(floor, _rising(p, s) * _half_cosine(_since_warmup(p, s)))


def half_start_cosine(p: float, s: Schedule) -> float:
    """.5 + .5p/a, then f + (1−f)cos½(q)"""
    floor = 5e-4 if s.floor is None else s.floor
    return _above(0.5, _rising(p, s)) * _above(floor, _half_cosine(_since_warmup(p, s)))


def inverse_root(p: float, s: Schedule) -> float:
    """min(p/a, √(a/p)), then straight down to zero over the last c"""
    warmup = s.warmup or 0.01  # the decay takes its scale from it
    held = min(p, max(warmup, 1 - s.cooldown))
    return min(held / warmup, math.sqrt(warmup / max(held, 1e-12))) * _falling(p, s.cooldown)


SHAPES: dict[str, Callable[[float, Schedule], float]] = {
    "trapezoid": trapezoid,
    "linear": polynomial,
    "polynomial": polynomial,
    "cosine": cosine,
    "floor_cosine": floor_cosine,
    "half_start_cosine": half_start_cosine,
    "triangle": lambda p, _: min(0.25 + p, 4 * (1 - p)),
    "one_cycle": lambda p, _: min(2 * p, 2 - 2 * p),
    "inverse_root": inverse_root,
}
FACTORS: dict[str, Callable[[int, Schedule], float]] = {
    "constant": lambda t, s: 1.0,
    "linear_warmup": lambda t, s: min(1, t / s.warmup_steps),
    "rsqrt_decay": lambda t, s: max(t, s.warmup_steps) ** -0.5,
    "rsqrt_normalized_decay": lambda t, s: math.sqrt(s.warmup_steps / max(t, s.warmup_steps)),
    "decay_every": lambda t, s: s.decay_factor ** (t // s.decay_every),
    "cosine_decay": lambda t, s: _half_cosine(_decayed(t, s) % 1),
    "linear_decay": lambda t, s: max(0, 1 - _decayed(t, s)),
}


def rate_factor(s: Schedule, step: int, progress: float) -> float:
    p = min(progress, 1.0)
    if s.name in SHAPES:
        return SHAPES[s.name](p, s)
    if ":" in s.name:
        return _imported_factor(s.name, p) * _rising(p, s)
    t = nominal_step(s, step, p)
    if s.name == "t5_legacy":  # min(.01, 1/√t) for a peak of .01, then straight down to zero
        held = t * min(1, 0.9 / p) if p else t
        return min(1, 100 / math.sqrt(max(1, held))) * _falling(p, 0.1)
    return math.prod(FACTORS[name](t, s) for name in s.name.split("*"))


_imported = cache(lambda path: instance(path, "schedule.name"))


def _imported_factor(path: str, p: float) -> float:
    try:
        if 0 <= (factor := float(_imported(path)(p))) < math.inf:
            return factor
        raise ValueError(f"it gives {factor}")
    except (TypeError, ValueError, ArithmeticError) as error:
        raise InputError(
            f"Setting schedule.name: {path} fails at progress {p:g}: {error}. Make it return a "
            "factor of 0 or more."
        ) from error


def warming(share: float, s: Schedule) -> float:
    """After that share of the warm-up."""
    return _above((s.floor or 0) if s.warmup_from_floor else 0, share) if share < 1 else 1.0


def nominal_step(s: Schedule, step: int, progress: float) -> int:
    """A schedule written for T updates runs on any clock through t = ⌊pT⌋."""
    return step if s.steps is None else math.floor(min(progress, 1.0) * s.steps + 1e-9)


def decay_start(s: Schedule) -> float:
    """The progress up to which a longer run would have had the same rates."""
    if s.name in ("triangle", "one_cycle") or ":" in s.name:  # rates follow the whole budget
        return 0.0
    in_first_stage = max(s.warmup, 1 - max(s.cooldown, s.average) if s.name == "trapezoid" else 0.0)
    return in_first_stage * teacher_share(s.teachers) - 1e-9


def _rising(p: float, s: Schedule) -> float:
    return warming(p / s.warmup, s) if p < s.warmup else 1.0


def _falling(p: float, cooldown: float) -> float:
    return min(1.0, (1 - p) / cooldown) if cooldown else 1.0


def _since_warmup(p: float, s: Schedule) -> float:
    return 1.0 if p == 1 else max(0.0, p - s.warmup) / max(1e-12, 1 - s.warmup)


def _decayed(t: int, s: Schedule) -> float:
    return max(0, t - s.warmup_steps) / s.decay_steps


def _half_cosine(q: float) -> float:
    return (1 + math.cos(math.pi * q)) / 2


def _above(floor: float, share: float) -> float:
    return floor + (1 - floor) * share
