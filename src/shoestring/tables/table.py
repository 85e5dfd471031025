"""The columns of some rows, and the one way to find a column by its name."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from shoestring.errors import InputError
from shoestring.readers.fields import is_prose, plain, with_examples
from shoestring.readers.places import Row

_INDEX_NAME = re.compile(r"|Unnamed: 0(\.\d+)*|__index_level_\d+__")  # as pandas writes them
_JUDGED_CELLS = 1000
_FEWEST_COUNTED_ROWS = 10  # fewer may count 0, 1, 2 by chance


class Table:
    """The columns that any of the rows has. Letter case in their names does not matter.

    `names` leaves out the index that pandas writes, so that no search can take it for data.
    """

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        self.file = rows[0].place.file
        self._spellings = _collect_spellings(rows)
        self._is_prose: dict[str, bool] = {}  # of the columns that have been judged
        self.names = [name for name in self._spellings if not self._is_index(name)]

    def cell(self, row: Row, column: str) -> Any:
        """Return a row's cell in a column, or None if it has none."""
        for spelling in self._spellings.get(column, ()):
            if spelling in row.cells:
                return row.cells[spelling]
        return None

    def cells(self, column: str) -> list[Any]:
        """Return the cells of a column, from the rows that have it."""
        spellings = self._spellings.get(column, ())
        return [row.cells[name] for row in self.rows for name in spellings if name in row.cells]

    def is_sparse(self, column: str) -> bool:
        """Tell whether some rows lack a column, as those of JSON may."""
        return len(self.cells(column)) < len(self.rows)

    def holds_prose(self, column: str) -> bool:
        """Tell whether most cells of a column are running text, going by some from all over it."""
        if column not in self._is_prose:
            cells = [cell for cell in self.cells(column) if cell not in (None, "")]
            self._is_prose[column] = is_prose(cells[:: len(cells) // _JUDGED_CELLS + 1])
        return self._is_prose[column]

    def find(self, names: Iterable[str | None]) -> str | None:
        """Return the column with the first of these names that any column has."""
        return next(iter(self.find_all(names)), None)

    def find_all(self, names: Iterable[str | None]) -> list[str]:
        """Return the columns that have one of these names, in the order of the names."""
        by_name = {plain(column): column for column in self.names}
        found = [by_name[plain(name)] for name in names if name and plain(name) in by_name]
        return list(dict.fromkeys(found))

    def find_named(self, name: str) -> str | None:
        """Return the column that the user means by a name, which may even be the index."""
        if name in self._spellings:
            return name
        return self.find([name])

    def require(self, name: str, setting: str) -> str:
        """Return the column that a setting names, or refuse and list those that there are."""
        if column := self.find_named(name):
            return column
        raise InputError(
            f"In {self.file} there is no column '{name}'. It has: {self.describe(self.names)}. "
            f"Name one: --set {setting}=NAME."
        )

    def describe(self, columns: Iterable[str]) -> str:
        """List columns for a message, each with one of its cells."""
        return with_examples({column: self.cells(column) for column in columns})

    def _is_index(self, column: str) -> bool:
        """Tell whether a column is pandas' index, and not a text whose header was left empty."""
        if len(self._spellings) == 1:
            return False
        if column == "1" and len(self.rows) >= _FEWEST_COUNTED_ROWS:  # the file has no header
            return all(cell == str(number) for number, cell in enumerate(self.cells(column)))
        return bool(_INDEX_NAME.fullmatch(column)) and not self.holds_prose(column)


def _collect_spellings(rows: Iterable[Row]) -> dict[str, list[str]]:
    """Return each column with its spellings: one file's `Text` is another file's `text`."""
    spellings: dict[str, list[str]] = {}
    first_spelling: dict[str, str] = {}
    seen: set[str] = set()
    for header in dict.fromkeys(tuple(row.cells) for row in rows):
        for name in header:
            if name in seen:
                continue
            seen.add(name)
            column = first_spelling.setdefault(plain(name), name)
            if column in header:  # it is new, or its row has both spellings
                column = name
            spellings.setdefault(column, []).append(name)
    return spellings
