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

_ROUNDING = 1e-9  # of progress, and of a number of updates
_TINY = 1e-12  # stands for a divisor of zero


def trapezoid(p: float, schedule: Schedule) -> float:
    """Return min(p/a, 1, (1−p)/c): a warm-up, a constant rate, and a linear cool-down."""
    return min(_warm_up(p, schedule), _cool_down(p, schedule.cooldown))


def polynomial(p: float, schedule: Schedule) -> float:
    """Return p/a during the warm-up, and then f + (1−f)(1−q)^power."""
    decay = (1 - _progress_since_warmup(p, schedule)) ** schedule.power
    return _warm_up(p, schedule) * _lift(decay, schedule.floor or 0)


def cosine(p: float, schedule: Schedule) -> float:
    """Return p/a during the warm-up, and then f + (1−f)cos½(q)."""
    return _warm_up(p, schedule) * _lift(_cosine_decay(p, schedule), schedule.floor or 0)


def floor_cosine(p: float, schedule: Schedule) -> float:
    """Return f + (1−f)p/a during the warm-up, and then f + (1−f)cos½(q)."""
    floor = 0.1 if schedule.floor is None else schedule.floor
    return _lift(_warm_up(p, schedule) * _cosine_decay(p, schedule), floor)


def half_start_cosine(p: float, schedule: Schedule) -> float:
    """Return .5 + .5p/a during the warm-up, and then f + (1−f)cos½(q)."""
    floor = 5e-4 if schedule.floor is None else schedule.floor
    return _lift(_warm_up(p, schedule), 0.5) * _lift(_cosine_decay(p, schedule), floor)


def inverse_root(p: float, schedule: Schedule) -> float:
    """Return min(p/a, √(a/p)), which goes straight down to zero over the last c."""
    warmup = schedule.warmup or 0.01  # the decay takes its scale from it
    held = min(p, max(warmup, 1 - schedule.cooldown))
    factor = min(held / warmup, math.sqrt(warmup / max(held, _TINY)))
    return factor * _cool_down(p, schedule.cooldown)


def t5_legacy(p: float, t: int) -> float:
    """Return min(.01, 1/√t) over its peak of .01, and go straight down over the last tenth."""
    held: float = t
    if p:
        held = t * min(1, 0.9 / p)
    return min(1, 100 / math.sqrt(max(1, held))) * _cool_down(p, 0.1)


# Schedules by progress.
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
# Schedules by update, which multiply: "linear_warmup*rsqrt_decay".
FACTORS: dict[str, Callable[[int, Schedule], float]] = {
    "constant": lambda t, s: 1.0,
    "linear_warmup": lambda t, s: min(1, t / s.warmup_steps),
    "rsqrt_decay": lambda t, s: max(t, s.warmup_steps) ** -0.5,
    "rsqrt_normalized_decay": lambda t, s: math.sqrt(s.warmup_steps / max(t, s.warmup_steps)),
    "decay_every": lambda t, s: s.decay_factor ** (t // s.decay_every),
    "cosine_decay": lambda t, s: _half_cosine(_count_decay_periods(t, s) % 1),
    "linear_decay": lambda t, s: max(0, 1 - _count_decay_periods(t, s)),
}


def rate_factor(schedule: Schedule, step: int, progress: float) -> float:
    """Return the factor of the peak rate at this step and progress."""
    p = min(progress, 1.0)
    if schedule.name in SHAPES:
        return SHAPES[schedule.name](p, schedule)
    if ":" in schedule.name:
        return _call_own_schedule(schedule.name, p) * _warm_up(p, schedule)
    t = nominal_step(schedule, step, p)
    if schedule.name == "t5_legacy":
        return t5_legacy(p, t)
    return math.prod(FACTORS[name](t, schedule) for name in schedule.name.split("*"))


@cache
def _import_schedule(path: str) -> Callable[[float], float]:
    return instance(path, "schedule.name")


def _call_own_schedule(path: str, p: float) -> float:
    """Return the factor that a user's function gives, once it is known to be usable."""
    try:
        factor = float(_import_schedule(path)(p))
        if not 0 <= factor < math.inf:
            raise ValueError(f"it gives {factor}")
    except (TypeError, ValueError, ArithmeticError) as error:
        raise InputError(
            f"Setting schedule.name: {path} fails at progress {p:g}: {error}. Make it return a "
            "factor of 0 or more."
        ) from error
    return factor


def warmup_factor(share: float, schedule: Schedule) -> float:
    """Return the factor of the rate once this share of the warm-up has gone by."""
    if share >= 1:
        return 1.0
    if schedule.warmup_from_floor:
        return _lift(share, schedule.floor or 0)
    return share


def nominal_step(schedule: Schedule, step: int, progress: float) -> int:
    """Return t: the real step or, for a schedule written for T updates, ⌊pT⌋ on any clock."""
    if schedule.steps is None:
        return step
    return math.floor(min(progress, 1.0) * schedule.steps + _ROUNDING)


def decay_start(schedule: Schedule) -> float:
    """Return the progress up to which a longer run would have had the same rates."""
    if schedule.name in ("triangle", "one_cycle") or ":" in schedule.name:
        return 0.0  # their rates follow the whole budget
    in_first_stage = schedule.warmup
    if schedule.name == "trapezoid":
        in_first_stage = max(schedule.warmup, 1 - max(schedule.cooldown, schedule.average))
    return in_first_stage * teacher_share(schedule.teachers) - _ROUNDING


def _warm_up(p: float, schedule: Schedule) -> float:
    """Return the warm-up's factor at progress p, which is 1 once it is over."""
    if p >= schedule.warmup:
        return 1.0
    return warmup_factor(p / schedule.warmup, schedule)


def _cool_down(p: float, cooldown: float) -> float:
    """Return a factor that falls from 1 to 0 over the last `cooldown` of the progress."""
    if not cooldown:
        return 1.0
    return min(1.0, (1 - p) / cooldown)


def _progress_since_warmup(p: float, schedule: Schedule) -> float:
    if p == 1:
        return 1.0
    return max(0.0, p - schedule.warmup) / max(_TINY, 1 - schedule.warmup)


def _cosine_decay(p: float, schedule: Schedule) -> float:
    return _half_cosine(_progress_since_warmup(p, schedule))


def _count_decay_periods(t: int, schedule: Schedule) -> float:
    """Return how many times `decay_steps` have gone by since the warm-up."""
    return max(0, t - schedule.warmup_steps) / schedule.decay_steps


def _half_cosine(q: float) -> float:
    return (1 + math.cos(math.pi * q)) / 2


def _lift(factor: float, floor: float) -> float:
    """Map a factor between 0 and 1 to one between `floor` and 1."""
    return floor + (1 - floor) * factor
