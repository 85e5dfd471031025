"""Objects in the cells of a table. A reader gives `{"a": {"b": 1}}` as the column `a.b`."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

from shoestring.readers.fields import plain
from shoestring.readers.places import Row
from shoestring.tables.examples import Cells
from shoestring.tables.lists import as_list


def spread_objects(rows: Sequence[Row], columns: Container[str]) -> list[Row]:
    """Give each key of an object that is spelt out in one of these columns a column of its own.

    So a CSV file that pandas wrote has the same columns as the JSON that it came from.
    """
    spread = []
    for row in rows:
        cells: Cells = {}
        for name, cell in row.cells.items():
            if plain(name) in columns and (found := _parse_object(cell)):
                cells |= _flatten(name, found)
            else:
                cells[name] = cell
        spread.append(Row(row.place, cells))
    return spread


def find_parts(columns: Iterable[str], outer: str) -> dict[str, str]:
    """Return the columns that hold the keys of the object `outer`, by key."""
    parts = {}
    for column in columns:
        prefix, dot, key = column.partition(".")
        if dot and plain(prefix) == outer:
            parts[key] = column
    return parts


def _parse_object(cell: Any) -> Cells | None:
    """Return the object that a cell spells in JSON or Python, or None if it spells none."""
    if not isinstance(cell, str) or not cell.lstrip().startswith("{"):
        return None
    items = as_list(f"[{cell}]") or []
    if len(items) == 1 and isinstance(items[0], dict):
        return items[0]
    return None


def _flatten(name: str, value: Any) -> Cells:
    """Return a cell for each value inside an object, named by its path with dots."""
    if not isinstance(value, dict):
        return {name: value}
    cells: Cells = {}
    for key, inner in value.items():
        cells |= _flatten(f"{name}.{key}", inner)
    return cells
