"""Reading each row's set of labels from its label columns, whatever their layout."""

import logging
import re
from collections.abc import Collection, Sequence
from typing import Any

from shoestring.errors import InputError
from shoestring.readers.places import Place, Row
from shoestring.tables.cells import NO_LABEL, as_label, as_text
from shoestring.tables.flags import CROSS, as_bit, as_flag, holds_flags, spell_flag
from shoestring.tables.label_columns import strip_rank
from shoestring.tables.lists import as_list, is_broken_list
from shoestring.tables.schema import ColumnMatch

log = logging.getLogger(__name__)

LabelSet = list[str] | None  # None if the row does not say

_DELIMITERS = ",;|"
_BRACKETED = re.compile(r"(?s)\[.*\]|\{.*\}|\([^()]*[,'\"][^()]*\)")
_BIT_VECTOR = re.compile(r"[01]([ ,;|]+[01])+")
_LIST_REMEDY = 'Use one of , ; | throughout, or write each cell as a list: ["a", "b"].'


def read_label_cell(cell: Any, place: Place) -> Any:
    """Return a cell's items if it is or spells a list, or else the cell as it is.

    An object such as {'sport': 1, 'money': 0} gives the keys that it says yes to.
    """
    items = as_list(cell)
    if items is not None:
        if any(isinstance(item, list | dict) for item in items):
            raise InputError(f"{place}: {str(items)[:60]} is no list of labels. {_LIST_REMEDY}")
        return items
    text = as_text(cell)
    if _BIT_VECTOR.fullmatch(text):
        return re.findall("[01]", text)
    if not _BRACKETED.fullmatch(text) and not is_broken_list(cell):
        return cell
    match as_list(f"[{text}]"):
        case [dict() as flags]:
            return [key for key, flag in flags.items() if _require_flag(flag, str(key), place)]
    raise InputError(f"{place}: cannot read {text[:60]} as a list. {_LIST_REMEDY}")


def read_label_sets(
    match: ColumnMatch, rows: Sequence[Row], known: Collection[str] = ()
) -> list[LabelSet]:
    """Return the labels of each row. The model's `known` labels are never split or renamed."""
    columns = match.chosen["labels"]
    if len(columns) == 1:
        return _read_listed(match, rows, known)
    if _is_series_of_labels(match):
        return [_read_series(match, row) for row in rows]
    return _read_flags(match, rows, _name_flags(columns, known))


def _drop_repeats(items: Sequence[Any]) -> list[str]:
    """Return the distinct labels among the items, in their order, less empty ones."""
    labels = [as_label(item) for item in items]
    return list(dict.fromkeys(label for label in labels if label))


def _read_listed(match: ColumnMatch, rows: Sequence[Row], known: Collection[str]) -> list[LabelSet]:
    """Return the labels in one column of lists, of delimited labels, or of lists of 0 and 1."""
    cells = [match.read("labels", row) for row in rows]
    if _are_bit_vectors(cells):
        column = match.column("labels")
        log.info(f"Reading '{column}' as a 0 or 1 for each label, and naming labels by position.")
        return [_list_positions(cell) for cell in cells]
    texts = [
        (row.place, as_text(cell))
        for row, cell in zip(rows, cells, strict=True)
        if not isinstance(cell, list) and as_text(cell) not in known
    ]
    delimiter = _find_delimiter(texts)
    sets: list[LabelSet] = []
    for cell in cells:
        if cell is None:
            sets.append(None)
        elif isinstance(cell, list):
            sets.append(_drop_repeats(cell))
        elif delimiter and as_text(cell) not in known:
            sets.append(_drop_repeats(as_text(cell).split(delimiter)))
        else:
            sets.append(_drop_repeats([cell]))
    return sets


def _are_bit_vectors(cells: Sequence[Any]) -> bool:
    """Tell whether all the filled cells are lists of 0 and 1, of one length above 1."""
    lists = [cell for cell in cells if isinstance(cell, list)]
    if any(as_text(cell) for cell in cells if not isinstance(cell, list)):
        return False
    sizes = {len(items) for items in lists}
    has_only_bits = all(as_bit(item) is not None for items in lists for item in items)
    return has_only_bits and len(sizes) == 1 and min(sizes) > 1


def _list_positions(cell: Any) -> LabelSet:
    """Return the positions of the ones in a list of 0 and 1, or None for an empty cell."""
    if not isinstance(cell, list):
        return None
    return [str(position) for position, item in enumerate(cell) if as_bit(item)]


def _find_delimiter(cells: Sequence[tuple[Place, str]]) -> str | None:
    """Return the mark that separates labels in these cells, or None. Refuse if it is unclear."""
    first_use: dict[str, Place] = {}
    for place, text in cells:
        for mark in _DELIMITERS:
            if mark in text:
                first_use.setdefault(mark, place)
    if len(first_use) > 1:
        marks = " or ".join(f"'{mark}' ({place})" for mark, place in first_use.items())
        raise InputError(f"It is unclear what separates the labels: {marks}. {_LIST_REMEDY}")
    if first_use:
        return next(iter(first_use))
    whole = {text for _, text in cells}
    for place, text in cells:
        if " " in text and whole.issuperset(text.split()):
            raise InputError(f"{place}: '{text[:60]}' may be one label or several. {_LIST_REMEDY}")
    return None


def _is_series_of_labels(match: ColumnMatch) -> bool:
    """Tell whether the columns are such as label1 and label2, and their cells name labels."""
    columns = match.chosen["labels"]
    if len({strip_rank(column) for column in columns}) > 1:
        return False
    cells = [cell for column in columns for cell in match.table.cells(column) if spell_flag(cell)]
    has_two_values = len({spell_flag(cell) for cell in cells}) <= 2
    # Two values that fill every cell are a yes and a no, even in a spelling that we do not know.
    if has_two_values and len(cells) == len(columns) * len(match.table.rows):
        return False
    return not holds_flags(cells)


def _read_series(match: ColumnMatch, row: Row) -> list[str]:
    """Return the labels that a row names in a series of columns."""
    items = []
    for cell in match.read_each("labels", row).values():
        if isinstance(cell, list):
            items += cell
        elif any(mark in as_text(cell) for mark in _DELIMITERS):
            raise InputError(
                f"{row.place}: '{as_text(cell)[:60]}' may be one label or several. Give each "
                'label a column, or write the cell as a list: ["a", "b"].'
            )
        elif as_text(cell).lower() not in NO_LABEL:
            items.append(cell)
    return _drop_repeats(items)


def _name_flags(columns: Sequence[str], known: Collection[str]) -> dict[str, str]:
    """Return the label of each yes/no column. If all are keys of one object, that is the key."""
    keys = {column: column.partition(".")[2] for column in columns}
    objects = {column.partition(".")[0] for column in columns}
    is_nested = len(objects) == 1 and all(key[:1].isalpha() for key in keys.values())
    if is_nested and not any(column in known for column in columns):
        return keys
    return {column: column for column in columns}


def _read_flags(match: ColumnMatch, rows: Sequence[Row], labels: dict[str, str]) -> list[LabelSet]:
    """Return the labels that each row says yes to, from the label of each column.

    An empty or absent cell is a no, but only in a file that never writes one.
    """
    table = match.table
    spellings = {spell_flag(cell) for column in labels for cell in table.cells(column)}
    if CROSS in spellings and any(as_flag(other) for other in spellings - {CROSS}):
        raise InputError(
            f"In {table.file} the label columns have '{CROSS}' beside another mark for yes, so it "
            "may mean yes or no. Write 0 or 1."
        )
    files_with_no = {
        row.place.file
        for row in rows
        if any(as_flag(table.cell(row, column)) is False for column in labels)
    }
    sets: list[LabelSet] = []
    for row in rows:
        cells = {column: table.cell(row, column) for column in labels}
        if row.place.file not in files_with_no:
            cells = {column: cell for column, cell in cells.items() if spell_flag(cell)}
        sets.append([labels[name] for name in cells if _require_flag(cells[name], name, row.place)])
    return sets


def _require_flag(cell: Any, name: str, place: Place) -> bool:
    """Return whether the cell of a label says yes, and refuse one that says neither yes nor no."""
    flag = as_flag(cell)
    if flag is not None:
        return flag
    found = f"'{as_text(cell)[:40]}'"
    if cell is None:
        found = "absent or null, though other rows write their zeros"
    raise InputError(
        f"{place}: '{name}' is {found}. Write 0 or 1. If that column is no label, list those that "
        "are: --set task.label_field=NAME,NAME."
    )
