"""Counting the rows that something happened to, for a notice that names the first."""

from dataclasses import dataclass

from shoestring.utils.units import counted


@dataclass
class Tally:
    count: int = 0
    first: str = ""

    def add(self, place: str) -> None:
        self.count += 1
        self.first = self.first or place

    def __str__(self) -> str:
        return f"{counted(self.count, 'row')}, the first at {self.first}"
