"""Turning the records of a file into documents, or into rows, and counting those that fail."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from shoestring.readers import limits
from shoestring.readers.context import Damage, Reading
from shoestring.readers.fields import (
    Several,
    are_token_ids,
    flatten_objects,
    joined,
    joined_lines,
    look_up_field,
    plain,
)
from shoestring.readers.places import Record, Row
from shoestring.readers.text import find_undecoded

Document = str | list[int]  # text, or the ids of text that was tokenized already

_ID_LIST = re.compile(r"\s*\[?[\d,\s]+\]?\s*")  # as a table's cell holds them
_UNDECODED = "it holds bytes that cannot be decoded (see data.encoding)"


def extract_documents(
    records: Iterable[Record], field: str, damage: Damage, reading: Reading
) -> Iterator[Document]:
    """Yield the text or the ids in each record's `field`. A bare value is its own document."""
    holds_ids = plain(field) == "input_ids"
    join = joined_lines if reading.rules.joins_lines else joined
    without_text = 0  # rows. They are not counted while the whole file may yet be refused.
    for place, found in records:
        if isinstance(found, dict):
            found = look_up_field(found, field, join)
        values = found if type(found) is Several else (found,)
        for value in values:
            if holds_ids and isinstance(value, str) and _ID_LIST.fullmatch(value):
                value = [int(number) for number in re.findall(r"\d+", value)]
            is_text = isinstance(value, str)
            if (is_text or isinstance(value, list)) and len(value) > limits.LONGEST_RECORD:
                raise limits.too_long(place)
            if is_text and find_undecoded(value) is not None:
                damage.add(place, _UNDECODED)
            elif is_text or are_token_ids(value):
                damage.sound_rows += 1
                if without_text:
                    reading.dropped["no_text"] += without_text
                    without_text = 0
                yield value
            elif value is None or value == []:
                damage.sound_rows += 1
                without_text += 1
            else:
                damage.add(place, f"'{field}' holds a {type(value).__name__}, not text")
    if without_text:
        reading.dropped["no_text"] += without_text
    damage.report()


def extract_rows(records: Iterable[Record], damage: Damage) -> Iterator[Row]:
    """Yield a row for each record. A bare value is in the column `text`."""
    for place, value in records:
        cells: dict[str, Any] = {}  # a null names no column, since the other rows may be objects
        if isinstance(value, dict):
            cells = flatten_objects(value)
        elif value is not None:
            cells = {"text": value}
        if any(map(_has_undecoded_text, cells.values())):
            damage.add(place, _UNDECODED)
        else:
            damage.sound_rows += 1
            yield Row(place, cells)
    damage.report()


def _has_undecoded_text(cell: Any) -> bool:
    """Tell whether a cell, one of its items or one of its messages has undecodable bytes."""
    if isinstance(cell, str):
        return find_undecoded(cell) is not None
    if type(cell) is not list:
        return False
    for item in cell:
        if isinstance(item, dict):
            item = joined([item])
        if isinstance(item, str) and find_undecoded(item) is not None:
            return True
    return False
