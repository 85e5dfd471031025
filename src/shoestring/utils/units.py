"""Amounts of compute, as people write them: 90s, 1h30m, 500steps, 20Mtokens, 1e15flops, 10%."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from shoestring.errors import InputError

_NUMBER = r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)"
_TIME_PART = re.compile(rf"{_NUMBER}(days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s)")
_COUNT = re.compile(rf"{_NUMBER}([kmbgtp]?)(step|token|flop|epoch)s?")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12, "p": 1e15}
_EXAMPLES = "90s, 10m, 1h30m, 500steps, 20Mtokens, 1e15flops or 3epochs"
# The least and the most of each unit.
BUDGET_LIMITS = {
    "seconds": (1e-9, 1e10),
    "steps": (1, 1e12),
    "tokens": (1, 1e18),
    "flops": (1, 1e30),
    "epochs": (1e-12, 1e9),
}
# A long interval is a way to say "never", and does no harm.
INTERVAL_LIMITS = {unit: (least, max(most, 1e19)) for unit, (least, most) in BUDGET_LIMITS.items()}
PERCENT_LIMITS = (1e-9, 1e19)


@dataclass(frozen=True)
class Amount:
    unit: str  # seconds, steps, tokens, flops, epochs, or progress for a share of the budget
    size: float
    text: str = field(compare=False)

    def __str__(self) -> str:
        return self.text


def parse_budget(
    written: object, limits: Mapping[str, tuple[float, float]] = BUDGET_LIMITS
) -> Amount:
    text = re.sub(r"[\s_]", "", str(written))
    lower = text.lower()
    if re.fullmatch(_NUMBER, lower):
        raise InputError(f"'{written}' has no unit. Write it like {_EXAMPLES}.")
    if re.fullmatch(rf"{_NUMBER}M", text):
        raise InputError(f"'{written}' is ambiguous. Write {lower} for minutes or {text}tokens.")
    if count := _COUNT.fullmatch(lower):
        amount = Amount(f"{count[3]}s", float(count[1]) * _PREFIXES[count[2]], text)
    elif re.fullmatch(f"(?:{_TIME_PART.pattern})+", lower):
        parts = _TIME_PART.findall(lower)
        amount = Amount("seconds", sum(float(n) * _SECONDS[unit[0]] for n, unit in parts), text)
    else:
        raise InputError(f"'{written}' is not an amount. Write it like {_EXAMPLES}.")
    _require_within(written, amount.size, *limits[amount.unit], amount.unit)
    if amount.unit == "steps" and abs(amount.size - round(amount.size)) > 1e-6:
        raise InputError(f"'{written}' is not a whole number of steps.")
    return amount


def parse_interval(written: object) -> Amount:
    """A budget, or a percentage of the run's own."""
    percent = re.fullmatch(rf"{_NUMBER} ?%", str(written))
    if percent and float(percent[1]) > 0:
        _require_within(written, float(percent[1]), *PERCENT_LIMITS, "percent")
        return Amount("progress", float(percent[1]) / 100, str(written))
    try:
        return parse_budget(written, INTERVAL_LIMITS)
    except InputError as error:
        raise InputError(
            f"{error} An interval may also be a share, such as 25%, or null."
        ) from None


def _require_within(written: object, size: float, least: float, most: float, unit: str) -> None:
    if not least <= size <= most:
        limits = f"{format_limit(least)} to {format_limit(most)} {unit}"
        raise InputError(f"'{written}' must be from {limits}.")


def format_limit(number: float) -> str:
    if number == 2**63 - 1:
        return "2^63 - 1"
    if isinstance(number, int):
        return f"{number:,}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{number:g}")


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_count(count: float) -> str:
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{suffix}"
    return f"{count:.3g}"


def clamp(low: float, value: float, high: float) -> float:
    return min(max(low, value), high)


def power_of_two(value: float) -> int:
    return 2 ** round(math.log2(value))


def rounded(value: float) -> float:
    return float(f"{value:.3g}")
