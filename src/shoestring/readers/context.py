"""What every reader is given: its options, and a place to report guesses and losses."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from shoestring.errors import InputError
from shoestring.readers.first_rules import ReadingRules, choose_rules
from shoestring.readers.places import Place
from shoestring.settings.schema import DataSettings
from shoestring.utils.console import Meter

_TOLERATED_ROWS = 3  # broken ones, in a file of any size
_TOLERATED_SHARE = 0.05  # of the rows of a larger file
_HOPELESS_ROWS = 1000  # broken ones, after which a file is judged without reading on
_PLACES_IN_NOTICE = 5


class UnreadableError(InputError):
    """A file is damaged, or holds no text."""


class UnclearError(InputError):
    """A file can be read, but only with a setting or after repairs to many rows."""


@dataclass
class Reading:
    """One pass over some files: what is asked of the readers, and what they guess and drop."""

    settings: DataSettings
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    notes: dict[str, list[Any]] = field(default_factory=dict)  # message: [count, first places]
    meter: Meter = field(default_factory=lambda: Meter("Reading", 0))
    is_training: bool = False  # so an archive's held-out splits are left out
    wants_rows: bool = False  # whole, with their places, and not only their text
    columns: tuple[str, ...] = ()  # further names that mark a table's header
    bare_quotes: bool = False  # where in doubt, quotation marks are text
    class_names: bool = False  # in place of the numbers that `datasets` stores
    words: Literal["tagged", "any"] | None = None  # sentences are wanted, so CoNLL is read
    must_match: bool = False  # each row gets a result, in order, so none may be passed over
    may_skip_files: bool = False  # even so, since each result names its file
    only: tuple[str, ...] = ()  # the members of an archive to read, if not all of them

    @cached_property
    def rules(self) -> ReadingRules:
        """Return the rules to read by, which are the current ones unless the run is an old one."""
        return choose_rules(self.settings.rules, self.settings.discovery)

    def wants_member(self, name: str) -> bool:
        """Tell whether to open this member of an archive, which may be an archive itself."""
        return not self.only or any(f"{each}/".startswith(f"{name}/") for each in self.only)

    @contextmanager
    def skipping(self, kinds: type[InputError] | tuple[type[InputError], ...]) -> Iterator[None]:
        """Count and note such an error in one file among many. What the file gave is kept."""
        try:
            yield
        except kinds as error:
            if self.must_match and not self.may_skip_files:
                raise
            self.dropped["unreadable"] += 1
            self.note("Skipped what could not be read", str(error).rstrip("."))

    def note(self, message: str, place: Place | str) -> None:
        """Record that a message applies to a place. Each message is said once, with its places."""
        self._add_places(message, 1, [str(place)])

    def merge(self, later: "Reading") -> None:
        """Take over what another process dropped and noted in the files that follow."""
        self.dropped.update(later.dropped)
        for message, (count, places) in later.notes.items():
            self._add_places(message, count, places)

    def notices(self) -> list[str]:
        """Return a sentence for each message that was noted, with the first of its places."""
        sentences = []
        for message, (count, places) in self.notes.items():
            shown = "; ".join(places)
            if count > len(places):
                shown += f" and {count - len(places):,} more"
            sentences.append(f"{message}: {shown}.")
        return sentences

    def _add_places(self, message: str, count: int, places: list[str]) -> None:
        known_count, known_places = self.notes.get(message, (0, []))
        self.notes[message] = [known_count + count, (known_places + places)[:_PLACES_IN_NOTICE]]


class Damage:
    """The broken rows of one file. A few are skipped; many mean that it is being misread."""

    def __init__(self, name: str, reading: Reading) -> None:
        self.name = name
        self.sound_rows = 0
        self._broken_rows = 0
        self._first_problem = ""
        self._reading = reading

    @property
    def rows(self) -> int:
        """Return how many rows were read, sound or broken."""
        return self.sound_rows + self._broken_rows

    def add(self, place: Place, cause: str, rows: int = 1) -> None:
        """Count broken rows, or refuse them if no row may be passed over."""
        if self._reading.must_match:
            raise UnclearError(
                f"{place}: {cause}. Repair it, or results and rows would not match in order."
            )
        self._first_problem = self._first_problem or f"{place}: {cause}"
        self._broken_rows += rows
        if self._broken_rows > _HOPELESS_ROWS:
            self._require_few_broken()

    def report(self) -> None:
        """At the end of the file, note its broken rows, or refuse it if they are too many."""
        if self._broken_rows:
            self._require_few_broken()
            self._reading.dropped["broken"] += self._broken_rows
            self._reading.note("Skipped broken rows, starting at", self._first_problem)

    def _require_few_broken(self) -> None:
        tolerated = max(_TOLERATED_ROWS, _TOLERATED_SHARE * self.rows)
        if self._broken_rows > tolerated or not self.sound_rows:
            raise UnclearError(
                f"{self._first_problem}. {self._broken_rows:,} of the {self.rows:,} rows read are "
                "broken, too many to skip. Repair the file, or leave it out."
            )
