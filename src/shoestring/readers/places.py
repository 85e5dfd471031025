"""Where in a user's file something stands."""

from typing import Any, NamedTuple


class Place(NamedTuple):
    """A line, row or item of a file. It prints as `reviews.csv, line 12`."""

    file: str  # a member of an archive is `data.zip/train.csv`
    number: int  # from 1
    unit: str = "line"  # or `row` in a sheet, Parquet or Arrow, or `item` in one JSON object

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


class Row(NamedTuple):
    """A row of a table. The keys of a nested object are columns such as `meta.title`."""

    place: Place
    cells: dict[str, Any]


# A value as a file's format gives it: an object, or a bare document.
Record = tuple[Place, Any]
