"""Amounts as people write them, in settings and in messages: 90s, 20Mtokens, 10%, 3 rows."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from shoestring.errors import InputError

_NUMBER = r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)"
_TIME_PART = re.compile(rf"{_NUMBER}(days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s)")
_COUNT = re.compile(rf"{_NUMBER}([kmbgtp]?)(step|token|flop|epoch)s?")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12, "p": 1e15}
_EXAMPLES = "90s, 10m, 1h30m, 500steps, 20Mtokens, 1e15flops or 3epochs"
_ROUNDING_ERROR = 1e-6  # as in 1.1ksteps
_LISTED_NAMES = 8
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
    """A budget or an interval. It prints as it was written."""

    unit: str  # seconds, steps, tokens, flops, epochs, or progress for a share of the budget
    size: float
    text: str = field(compare=False)

    def __str__(self) -> str:
        return self.text


def parse_budget(
    written: object, limits: Mapping[str, tuple[float, float]] = BUDGET_LIMITS
) -> Amount:
    """Parse an amount such as 1h30m or 20Mtokens, and refuse one outside its unit's `limits`."""
    text = re.sub(r"[\s_]", "", str(written))
    lower = text.lower()
    if re.fullmatch(_NUMBER, lower):
        raise InputError(f"'{written}' has no unit. Write it like {_EXAMPLES}.")
    if re.fullmatch(rf"{_NUMBER}M", text):
        raise InputError(f"'{written}' is ambiguous. Write {lower} for minutes or {text}tokens.")
    if count := _COUNT.fullmatch(lower):
        number, prefix, unit = count.groups()
        amount = Amount(f"{unit}s", float(number) * _PREFIXES[prefix], text)
    elif re.fullmatch(f"(?:{_TIME_PART.pattern})+", lower):
        parts = _TIME_PART.findall(lower)
        amount = Amount("seconds", sum(float(n) * _SECONDS[unit[0]] for n, unit in parts), text)
    else:
        raise InputError(f"'{written}' is not an amount. Write it like {_EXAMPLES}.")
    _require_within(written, amount.size, *limits[amount.unit], amount.unit)
    if amount.unit == "steps" and abs(amount.size - round(amount.size)) > _ROUNDING_ERROR:
        raise InputError(f"'{written}' is not a whole number of steps.")
    return amount


def parse_interval(written: object) -> Amount:
    """Parse an amount as `parse_budget` does, or a percentage of the run's budget."""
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
    """Write the bound of a range for a message: 1,000 for an integer, and 1e-9 for a float."""
    if number == 2**63 - 1:
        return "2^63 - 1"
    if isinstance(number, int):
        return f"{number:,}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{number:g}")


def format_duration(seconds: float) -> str:
    """Write a time as 1h05m, 5m03s or 3s."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    if minutes:
        return f"{minutes}m{rest:02}s"
    return f"{rest}s"


def counted(count: int, noun: str) -> str:
    """Write a count with its noun: `1 row`, or `1,200 rows`."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def listed(names: Iterable[object]) -> str:
    """Join the first few names with commas, and say how many more there are."""
    texts = [str(name) for name in names]
    shown = ", ".join(texts[:_LISTED_NAMES])
    if len(texts) > _LISTED_NAMES:
        shown += f" and {len(texts) - _LISTED_NAMES:,} more"
    return shown


def format_count(count: float) -> str:
    """Write a number to three digits, with k, M, B or T: 1.23M."""
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size * 0.9995:  # which rounds to `size`
            return f"{count / size:.3g}{suffix}"
    return f"{count:.3g}"


def clamp(low: float, value: float, high: float) -> float:
    """Return the number from `low` to `high` that is nearest to `value`."""
    return min(max(low, value), high)


def power_of_two(value: float) -> int:
    """Return the power of two that is nearest to `value` on a logarithmic scale."""
    return 2 ** round(math.log2(value))


def rounded(value: float) -> float:
    """Round to three significant digits."""
    return float(f"{value:.3g}")
