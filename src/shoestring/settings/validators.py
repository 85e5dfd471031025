"""The kinds of value that settings take, and how each is read and checked."""

import difflib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
)
from pydantic_core import PydanticCustomError

from shoestring.utils.plugins import parse_path
from shoestring.utils.units import Amount, format_limit, parse_budget, parse_interval

SHAPES = (
    "trapezoid",
    "linear",
    "polynomial",
    "cosine",
    "floor_cosine",
    "half_start_cosine",
    "triangle",
    "one_cycle",
    "inverse_root",
    "t5_legacy",
)
FACTORS = (
    "constant",
    "linear_warmup",
    "rsqrt_decay",
    "rsqrt_normalized_decay",
    "decay_every",
    "cosine_decay",
    "linear_decay",
)
# Both lie well inside the range of float32.
SMALLEST = 1e-30
LARGEST = 1e30
LARGEST_COUNT = 2**63 - 1


@dataclass(frozen=True)
class Limits:
    """The numbers that a setting or a flag takes. Calling it checks a number."""

    least: float
    most: float
    or_zero: bool = False
    below: bool = False  # `most` itself is left out

    def __contains__(self, number: float) -> bool:
        if self.or_zero and number == 0:
            return True
        if self.below:
            return self.least <= number < self.most
        return self.least <= number <= self.most

    def __str__(self) -> str:
        upper = format_limit(self.most)
        if self.below:
            upper = f"below {upper}"
        span = f"from {format_limit(self.least)} to {upper}"
        if self.or_zero:
            return f"0, or {span}"
        return span

    def __call__(self, number: float) -> float:
        if number not in self:
            raise PydanticCustomError("limits", "Input should be {limits}", {"limits": str(self)})
        return number


def within(least: float, most: float, or_zero: bool = False, below: bool = False) -> AfterValidator:
    """Return a validator that refuses any number outside these `Limits`."""
    return AfterValidator(Limits(least, most, or_zero, below))


def _wrap_in_list(value: Any) -> Any:
    if isinstance(value, str):
        return [value]
    return value


def parse_percent(value: Any) -> Any:
    """Turn "5%" into 0.05, and leave any other value as it is."""
    if isinstance(value, str) and value.endswith("%"):
        return float(value[:-1]) / 100
    return value


def split_at_commas(value: Any) -> Any:
    """Turn "3,1" or a single number into a list, and leave a list as it is."""
    if isinstance(value, str | int | float):
        return str(value).split(",")
    return value


def check_encoding(name: str) -> str:
    """Return the name of a text encoding, or refuse one that Python does not know."""
    try:
        b"\0\0\0\0".decode(name)
    except LookupError:
        raise ValueError(
            f"'{name}' is no encoding. Try utf-8, utf-16, cp1252 or gb18030."
        ) from None
    return name


def match_name(name: str, names: Collection[str]) -> str:
    """Return the one of `names` that is meant, whatever the case and punctuation, or refuse."""
    for known in names:
        if _strip_punctuation(known) == _strip_punctuation(name):
            return known
    choices = f"Choose from: {', '.join(names)}."
    if close := difflib.get_close_matches(name, names, 1):
        raise ValueError(f"'{name}' is unknown. Did you mean {close[0]}? {choices}")
    raise ValueError(f"'{name}' is unknown. {choices}")


def _strip_punctuation(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def one_of(names: Collection[str]) -> Callable[[str], str]:
    """Return a check that accepts these names."""
    return lambda name: match_name(name, names)


def one_of_or_import_path(names: Collection[str]) -> Callable[[str], str]:
    """Return a check that accepts these names, and the import path of the user's own code."""

    def check(name: str) -> str:
        if is_import_path(name):
            return check_import_path(name)
        return match_name(name, names)

    return check


def is_import_path(name: str) -> bool:
    """Tell whether a name points to the user's own code, as `torch.optim:AdamW` does."""
    return ":" in name


def check_import_path(path: str) -> str:
    """Return an import path, or refuse one that is written wrongly. Nothing is imported."""
    parse_path(path)
    return path


def check_schedule(name: str) -> str:
    """Return the proper spelling of a shape, a product of factors or an import path."""
    if is_import_path(name):
        return check_import_path(name)
    if "*" in name:
        return "*".join(match_name(factor, FACTORS) for factor in name.split("*"))
    return match_name(name, SHAPES + FACTORS)


def check_accumulation(table: tuple[tuple[int, int], ...]) -> tuple[tuple[int, int], ...]:
    """Return the table of `batch.accumulation`, or refuse it unless its updates rise from 0."""
    firsts = [first for first, _ in table]
    if table and (firsts[0] != 0 or firsts != sorted(set(firsts))):
        raise ValueError("the first updates must start at 0 and rise, as in [[0, 1], [500, 4]].")
    return table


def name_wandb_project(value: Any) -> Any:
    """Turn true into the default project's name and false into None. A name stays as it is."""
    if value is True:
        return "shoestring"
    if value is False:
        return None
    return value


def spell_boolean(value: Any) -> Any:
    """Turn a boolean into the word "true" or "false", and leave any other value as it is."""
    if isinstance(value, bool):
        return str(value).lower()
    return value


Budget = Annotated[Amount, PlainValidator(parse_budget), PlainSerializer(str)]
Interval = Annotated[Amount, PlainValidator(parse_interval), PlainSerializer(str)]
Share = Annotated[float, BeforeValidator(parse_percent), within(SMALLEST, 1, or_zero=True)]
Below1 = Annotated[
    float, BeforeValidator(parse_percent), within(SMALLEST, 1, or_zero=True, below=True)
]
Rate = Annotated[float, BeforeValidator(parse_percent), within(1e-9, 0.999)]
Count = Annotated[int, within(1, LARGEST_COUNT)]
CountOrZero = Annotated[int, within(0, LARGEST_COUNT)]
Positive = Annotated[float, within(SMALLEST, LARGEST)]
NonNegative = Annotated[float, within(SMALLEST, LARGEST, or_zero=True)]
Paths = Annotated[tuple[str, ...], BeforeValidator(_wrap_in_list)]
ImportPath = Annotated[str, AfterValidator(check_import_path)]
ImportPaths = Annotated[tuple[ImportPath, ...], BeforeValidator(_wrap_in_list)]


class Section(BaseModel):
    """A frozen group of settings that refuses unknown names."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )
