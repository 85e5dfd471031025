"""Counting the rows that something happened to, for a notice that names the first."""

from dataclasses import dataclass

from shoestring.utils.units import counted


@dataclass
class Tally:
    """A count of rows. It prints as `3 rows, the first at a.csv, line 7`."""

    count: int = 0
    first: str = ""

    def add(self, place: object) -> None:
        """Count the row at that place."""
        self.count += 1
        self.first = self.first or str(place)

    def __str__(self) -> str:
        return f"{counted(self.count, 'row')}, the first at {self.first}"
