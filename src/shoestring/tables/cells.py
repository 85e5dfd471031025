"""What a cell means. The `read_` functions are the kinds that a role of a schema can have."""

import math
import re
from collections.abc import Callable
from typing import Any

from shoestring.errors import InputError
from shoestring.readers.fields import joined
from shoestring.readers.places import Place
from shoestring.tables.lists import as_list, is_broken_list
from shoestring.tables.verbatim import as_written

# Takes a cell and its place. Returns its value, or None if it is empty, or refuses it by its place.
Kind = Callable[[Any, Place], Any]

NO_LABEL = ("", "nan", "n/a", "#n/a", "null")  # but NA may be a region, and - a sentiment
ZERO_DECIMALS = re.compile(r"^(-?\d+)[.,]0+$")
_NO_NUMBER = (*NO_LABEL, "na", "-")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]000")
_DECIMAL_OR_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_GROUPED_DIGITS = re.compile(
    r"[-+]?\d{1,3}(?P<mark>[,.' \xa0\u202f’])\d{3}"
    r"(?P<groups>((?P=mark)\d{3})*)(?P<decimals>(?!(?P=mark))[.,]\d+)?"
)


def as_text(cell: Any) -> str:
    """Return a cell as text without spaces around it. A null or NaN gives ""."""
    if cell is None or cell != cell:
        return ""
    return str(joined(cell)).strip()


def as_label(cell: Any) -> str:
    """Return the label in a cell. A spreadsheet turns 1 into 1.0, but 1,000 is another label."""
    label = " ".join(as_text(cell).split())
    if _THOUSANDS.fullmatch(label):
        return label
    return ZERO_DECIMALS.sub(r"\1", label)


def read_raw(cell: Any, place: Place) -> Any:
    """Return the cell as the file has it, for a task that makes sense of it by itself."""
    return cell


def read_text(cell: Any, place: Place) -> str | None:
    """Return the text in a cell. A list of paragraphs is one text."""
    return as_text(cell) or None


def read_answer(cell: Any, place: Place) -> list[str] | None:
    """Return a list of one right answer: the cell exactly as it was written."""
    if answer := as_written(cell):
        return [answer]
    return None


def read_class(cell: Any, place: Place) -> str | None:
    """Return the one label in a cell, which may be a list of one."""
    _refuse_broken_list(cell, place)
    label = as_text(take_only_label(cell, as_list(cell), place))
    if label.lower() in NO_LABEL:
        return None
    return as_label(label)


def take_only_label(cell: Any, items: list[Any] | None, place: Place) -> Any:
    """Return the only one of a cell's `items`, or the cell itself if it is no list."""
    if items is None:
        return cell
    if len(items) > 1:
        raise InputError(f"{place} has several labels. Give it one, or use --task multilabel.")
    return next(iter(items), None)


def read_list(cell: Any, place: Place) -> list[Any] | None:
    """Return the items of a cell that is a list or spells one, and refuse any other."""
    items = as_list(cell)
    if items is None and as_text(cell):
        raise _not_a_list(cell, place)
    return items


def read_items(cell: Any, place: Place) -> list[Any]:
    """Return the items of a list, or else the parts of the cell between its spaces."""
    _refuse_broken_list(cell, place)
    items = as_list(cell)
    if items is None:
        return as_text(cell).split()
    return items


def _refuse_broken_list(cell: Any, place: Place) -> None:
    if is_broken_list(cell):
        raise _not_a_list(cell, place)


def _not_a_list(cell: Any, place: Place) -> InputError:
    return InputError(
        f'{place}: cannot read {as_text(cell)[:60]} as a list. Write it whole, as in ["a", "b"].'
    )


def read_number(cell: Any, place: Place) -> float | None:
    """Return the number in a cell, which may have a decimal comma or marks between thousands."""
    text = as_text(cell)
    if text.lower() in _NO_NUMBER:
        return None
    text = text.replace("−", "-")
    if _DECIMAL_OR_THOUSANDS.fullmatch(text):
        raise InputError(
            f"{place}: {text} is ambiguous. "
            f"Write {text.replace(',', '')} or {text.replace(',', '.')}."
        )
    text = _drop_thousands_marks(text)
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(
            f"{place}: '{text[:40]}' is not a number. Repair it, or use --task classify."
        )
    return number


def _drop_thousands_marks(text: str) -> str:
    grouped = _GROUPED_DIGITS.fullmatch(text)
    if not grouped:
        return text
    is_decimal = grouped["mark"] == "." and not grouped["groups"] and not grouped["decimals"]
    if is_decimal:  # such as 1.234
        return text
    return text.replace(grouped["mark"], "")
