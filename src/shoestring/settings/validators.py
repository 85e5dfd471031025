"""The kinds of value that settings take, and how each is read and checked."""

import difflib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
)
from pydantic_core import PydanticCustomError

from shoestring.settings.usage import note_read
from shoestring.utils.plugins import parse_path
from shoestring.utils.units import Amount, format_limit, parse_budget, parse_interval

SHAPES = (
    *("trapezoid", "linear", "polynomial", "cosine", "floor_cosine", "half_start_cosine"),
    *("triangle", "one_cycle", "inverse_root", "t5_legacy"),
)
FACTORS = (
    *("constant", "linear_warmup", "rsqrt_decay", "rsqrt_normalized_decay", "decay_every"),
    *("cosine_decay", "linear_decay"),
)
SMALLEST, LARGEST = 1e-30, 1e30  # well inside float32
LARGEST_COUNT = 2**63 - 1


@dataclass(frozen=True)
class Limits:
    """The numbers that a setting or a flag takes."""

    least: float
    most: float
    or_zero: bool = False
    below: bool = False  # `most` itself is left out

    def __contains__(self, number: float) -> bool:
        is_inside = self.least <= number <= self.most and not (self.below and number == self.most)
        return is_inside or (self.or_zero and number == 0)

    def __str__(self) -> str:
        least, most = format_limit(self.least), format_limit(self.most)
        return f"{'0, or ' * self.or_zero}from {least} to {'below ' * self.below}{most}"

    def __call__(self, number: float) -> float:
        if number not in self:
            raise PydanticCustomError("limits", "Input should be {limits}", {"limits": str(self)})
        return number


def within(least: float, most: float, or_zero: bool = False, below: bool = False) -> AfterValidator:
    return AfterValidator(Limits(least, most, or_zero, below))


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def from_percent(value: Any) -> Any:
    return float(value[:-1]) / 100 if isinstance(value, str) and value.endswith("%") else value


def from_commas(value: Any) -> Any:
    return str(value).split(",") if isinstance(value, str | int | float) else value


def known_encoding(name: str) -> str:
    try:
        b"\0\0\0\0".decode(name)
    except LookupError:
        raise ValueError(
            f"'{name}' is no encoding. Try utf-8, utf-16, cp1252 or gb18030."
        ) from None
    return name


def one_of(names: Collection[str]) -> Callable[[str], str]:
    def check(name: str) -> str:
        if close := [known for known in names if _bare(known) == _bare(name)]:
            return close[0]
        close = difflib.get_close_matches(name, names, 1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise ValueError(f"'{name}' is unknown. {hint}Choose from: {', '.join(names)}.")

    return check


def or_import_path(names: Collection[str]) -> Callable[[str], str]:
    return lambda name: import_path(name) if ":" in name else one_of(names)(name)


def import_path(path: str) -> str:
    parse_path(path)
    return path


def _bare(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def known_schedule(name: str) -> str:
    if ":" in name:
        return import_path(name)
    return "*".join(map(one_of(FACTORS if "*" in name else SHAPES + FACTORS), name.split("*")))


def rising_from_zero(table: tuple[tuple[int, int], ...]) -> tuple[tuple[int, int], ...]:
    firsts = [first for first, _ in table]
    if table and (firsts[0] or firsts != sorted(set(firsts))):
        raise ValueError("the first updates must start at 0 and rise, as in [[0, 1], [500, 4]].")
    return table


def as_project(value: Any) -> Any:
    return ("shoestring" if value else None) if isinstance(value, bool) else value


def as_word(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


Budget = Annotated[Amount, PlainValidator(parse_budget), PlainSerializer(str)]
Interval = Annotated[Amount, PlainValidator(parse_interval), PlainSerializer(str)]
Share = Annotated[float, BeforeValidator(from_percent), within(SMALLEST, 1, or_zero=True)]
Below1 = Annotated[
    float, BeforeValidator(from_percent), within(SMALLEST, 1, or_zero=True, below=True)
]
Rate = Annotated[float, BeforeValidator(from_percent), within(1e-9, 0.999)]
Count = Annotated[int, within(1, LARGEST_COUNT)]
CountOrZero = Annotated[int, within(0, LARGEST_COUNT)]
Positive = Annotated[float, within(SMALLEST, LARGEST)]
NonNegative = Annotated[float, within(SMALLEST, LARGEST, or_zero=True)]
Paths = Annotated[tuple[str, ...], BeforeValidator(_listed)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    if not TYPE_CHECKING:  # or mypy would allow any attribute

        def __getattribute__(self, name: str) -> Any:
            note_read(type(self), name)
            return object.__getattribute__(self, name)
