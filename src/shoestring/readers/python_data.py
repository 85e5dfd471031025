"""Texts, rows and tables that are passed from Python, written out as JSON Lines."""

import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import zip_longest
from typing import IO, Any

from shoestring.errors import InputError
from shoestring.readers.fields import flatten_objects, with_class_names
from shoestring.readers.places import Place, Row


def write_splits(splits: Mapping[str, Any], file: IO[bytes]) -> None:
    """Write a zip archive with a JSON Lines file for each split."""
    with zipfile.ZipFile(file, "w") as archive:
        for split, table in splits.items():
            entry = zipfile.ZipInfo(f"{split}.jsonl")  # without a date, so that the bytes repeat
            with archive.open(entry, "w", force_zip64=True) as member:
                write_rows(table, member)


def write_rows(table: Any, file: IO[bytes]) -> None:
    """Write a line of JSON for each row of a table, or each item of an iterable."""
    for line in _to_json_lines(table):
        file.write(line.encode() + b"\n")


def as_rows(table: Any) -> list[Row]:
    """Return the rows that reading the file of `write_rows` would give, without that file."""
    return [
        Row(Place("the texts", number, "item"), flatten_objects(json.loads(line)))
        for number, line in enumerate(_to_json_lines(table), 1)
    ]


def _to_json_lines(table: Any) -> Iterator[str]:
    for number, row in enumerate(_iterate_rows(table), 1):
        cells = _to_cells(row, number)
        record = {str(key): _nan_to_none(cell) for key, cell in cells.items()}
        yield json.dumps(record, default=_to_json_value)


def _iterate_rows(table: Any) -> Iterable[Any]:
    """Return the rows of a table of pandas, Polars, Arrow or `datasets`, or of a dict of columns.

    Anything else is taken to be its own rows.
    """
    if isinstance(table, Mapping):
        if not all(isinstance(column, list | tuple) for column in table.values()):
            raise InputError(f"There is no `train` among {', '.join(map(str, table))}. Pass one.")
        return (dict(zip(table, row, strict=True)) for row in zip_longest(*table.values()))
    if hasattr(getattr(table, "features", None), "to_dict") and hasattr(table, "split"):
        features = table.features.to_dict()
        return (with_class_names(row, features) for row in table)
    for method in ("to_dicts", "to_pylist"):
        if hasattr(type(table), method):
            return getattr(table, method)()
    if hasattr(table, "columns"):
        return table.to_dict("records")
    return table


def _to_cells(row: Any, number: int) -> Mapping[Any, Any]:
    """Return an item's cells. Those of a tuple go by number, and a string is in `text`."""
    if isinstance(row, Mapping):
        return row
    if isinstance(row, tuple | list):
        return dict(enumerate(row, 1))
    if isinstance(row, str | None) or row != row:  # NaN marks a missing text
        return {"text": row}
    raise InputError(
        f"Item {number} of the corpus is a {type(row).__name__}, not a string or a row."
    )


def _nan_to_none(cell: Any) -> Any:
    if isinstance(cell, float) and cell != cell:
        return None
    return cell


def _to_json_value(cell: Any) -> Any:
    """Return an array as a list, and anything else that JSON lacks as text."""
    if hasattr(cell, "tolist"):
        return cell.tolist()
    return str(cell)
