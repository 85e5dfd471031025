"""How a paused run of release 0.1.0 reads tables: `data.rules=1` and `data.discovery=basic`."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shoestring.readers.places import Place, Row
from shoestring.readers.selection import is_worth_opening
from shoestring.readers.sources import find_files
from shoestring.settings.schema import Settings
from shoestring.tables import cells
from shoestring.tables.drawing import hold_out_groups, require_two_groups, shuffle_names
from shoestring.tables.examples import Fields
from shoestring.tables.table import Table

_SAMPLE_ROWS = 1000
_SPLIT_NAMES = ("train(?:ing)?", "(?:dev|val|valid|validation)", "test")


def find_split_files(settings: Settings, held_out: Sequence[Path]) -> list[list[Path]]:
    """Return the training, validation and test files. Only a folder's top level is split."""
    folder = Path(settings.corpus[0]).expanduser()
    if len(settings.corpus) == 1 and folder.is_dir():
        splits = [_find_named_files(folder, name) for name in _SPLIT_NAMES]
        if splits[0]:
            return splits
    spared = {file.resolve() for file in held_out}
    train = [file for file in find_files(settings.corpus, "basic") if file.resolve() not in spared]
    return [train, [], []]


def _find_named_files(folder: Path, split: str) -> list[Path]:
    """Return the files named after a split, such as dev.csv, DEV-00.parquet or dev/part.jsonl."""
    found = []
    for path in sorted(folder.iterdir()):
        if not re.fullmatch(rf"{split}([-_]?\d.*|\..*)?", path.name, re.IGNORECASE):
            continue
        if path.is_dir():
            found += sorted(path.iterdir())
        else:
            found.append(path)
    return [file for file in found if file.is_file() and is_worth_opening(file.name, is_basic=True)]


def hold_out_rows(
    train: list[Row],
    valid: list[Row],
    fields: Fields,
    settings: Settings,
    by_class: bool,
    noun: str,
) -> tuple[list[Row], list[Row]]:
    """Return given held-out rows with any copies, or draw some by group or else by text."""
    if valid:
        return train, valid
    table = SampledTable(train)

    def read_keys(names: Sequence[str]) -> list[str]:
        columns = [table.require(name, "task.group_field") for name in names]
        return [
            "\n".join(as_label(row.cells.get(column)).casefold() for column in columns)
            for row in train
        ]

    group_field = settings.task.group_field
    groups = read_keys([group_field] if group_field else fields.texts)
    require_two_groups(train, groups, noun)
    labels = None
    if by_class:
        labels = read_keys([str(fields.label)])
    return hold_out_groups(train, groups, shuffle_names(groups), labels, settings.task.holdout)


class SampledTable(Table):
    """A table that knows only the columns of a sample of its rows, each in one spelling."""

    def __init__(self, rows: Sequence[Row]) -> None:
        super().__init__(rows[:: len(rows) // _SAMPLE_ROWS + 1])
        self._spellings = {name: [name] for row in self.rows for name in row.cells}
        self.names = list(self._spellings)


def as_list(cell: Any) -> list[Any] | None:
    """Return the items of a list, or of one spelt in square brackets with commas."""
    if isinstance(cell, list):
        return cell
    if not isinstance(cell, str) or not re.fullmatch(r"(?s)\s*\[.*\]\s*", cell):
        return None
    parsers = [json.loads]
    if not re.search(r"\w['\"]\s+['\"]\w", cell):  # Python would join NumPy's ['a' 'b']
        parsers.append(ast.literal_eval)  # type: ignore[arg-type]
    for parse in parsers:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return as_list(parse(cell.strip()))
    return None


def as_label(cell: Any) -> str:
    """Return the label in a cell, taking 1,000 for 1."""
    return cells.ZERO_DECIMALS.sub(r"\1", cells.as_label(cell))


def _read_class(cell: Any, place: Place) -> str | None:
    label = cells.as_text(cells.take_only_label(cell, as_list(cell), place))
    if label.lower() in cells.NO_LABEL:
        return None
    return as_label(label)


def _read_answer(cell: Any, place: Place) -> list[str] | None:
    if answer := cells.as_text(cell):
        return [answer]
    return None


def _read_items(cell: Any, place: Place) -> list[Any]:
    items = as_list(cell)
    if items is None:
        return cells.as_text(cell).split()
    return items


# What takes the place of each kind of cell.
KINDS: dict[cells.Kind, cells.Kind] = {
    cells.read_class: _read_class,
    cells.read_answer: _read_answer,
    cells.read_items: _read_items,
}
