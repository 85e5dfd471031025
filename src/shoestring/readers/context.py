"""What every reader is given: its limits, and a place to report guesses and losses."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from shoestring.errors import InputError
from shoestring.settings.schema import DataSettings
from shoestring.utils.console import Meter

# Far above any real corpus: they turn a runaway input into a quick refusal.
LONGEST_RECORD = 64_000_000  # characters
DEEPEST_JSON = 200
DEEPEST_ARCHIVE = 4  # layers of compression and archives: a.tar.gz holding b.txt.gz has three
FREE_EXPANSION, MOST_EXPANSION = 256_000_000, 200  # bytes, and times the stored size beyond them

_TOLERATED_ROWS, _TOLERATED_SHARE, _HOPELESS_ROWS = 3, 0.05, 1000
_PLACES = 5  # that a notice names


READ = (
    "text, source code, JSON, JSON Lines, CSV, TSV, spreadsheets, Parquet, Arrow, HTML, EPUB, "
    "DOCX, PDF, zip and tar"
)
Record = tuple[str, Any]  # where it stands, and a mapping or a bare document


class UnreadableError(InputError):
    """A file is damaged, or holds no text."""


class UnclearError(InputError):
    """A file can be read, but only with a setting or after repairs to many rows."""


@dataclass
class Reading:
    settings: DataSettings
    dropped: Counter[str] = field(default_factory=Counter)
    notes: dict[str, list[Any]] = field(default_factory=dict)  # message: [count, first places]
    meter: Meter = field(default_factory=lambda: Meter("Reading", 0))
    is_training: bool = False  # so an archive's held-out splits are left out
    wants_rows: bool = False  # whole, with their places, and not only their text
    columns: tuple[str, ...] = ()  # further names that mark a table's header
    bare_quotes: bool = False  # where in doubt, quotation marks are text
    class_names: bool = False  # in place of the numbers that `datasets` stores
    words: Literal["tagged", "any"] | None = None  # sentences are wanted, so CoNLL is read
    must_match: bool = False  # each row gets a result, in order, so none may be passed over
    only: tuple[str, ...] = ()  # the members of an archive to read, if not all of them

    def wants_member(self, name: str) -> bool:
        """Whether to open this member of an archive, which may be an archive itself."""
        return not self.only or any(f"{each}/".startswith(f"{name}/") for each in self.only)

    @contextmanager
    def skipping(self, kinds: type[InputError] | tuple[type[InputError], ...]) -> Iterator[None]:
        """For one file among many. What it gave before such an error is kept."""
        try:
            yield
        except kinds as error:
            if self.must_match:
                raise
            self.dropped["unreadable"] += 1
            self.note("Skipped what could not be read", str(error).rstrip("."))

    def note(self, message: str, place: str) -> None:
        """Each message is said once, with the places that it applies to."""
        count, places = self.notes.get(message, (0, []))
        self.notes[message] = [count + 1, [*places, place][:_PLACES]]

    def add(self, later: "Reading") -> None:
        """What another process found in the files that follow."""
        self.dropped.update(later.dropped)
        for message, (more, others) in later.notes.items():
            count, places = self.notes.get(message, (0, []))
            self.notes[message] = [count + more, [*places, *others][:_PLACES]]

    def notices(self) -> list[str]:
        return [
            f"{message}: {'; '.join(places)}"
            + (f" and {count - len(places):,} more." if count > len(places) else ".")
            for message, (count, places) in self.notes.items()
        ]


class Damage:
    """The broken rows of one file. A few are skipped; many mean that it is being misread."""

    def __init__(self, name: str, reading: Reading) -> None:
        self.name, self._reading = name, reading
        self.sound = self._broken = 0
        self._first = ""

    @property
    def rows(self) -> int:
        return self.sound + self._broken

    def add(self, place: str, cause: str, rows: int = 1) -> None:
        if self._reading.must_match:
            raise UnclearError(
                f"{self.name}, {place}: {cause}. Repair it, or results and rows would not match in "
                "order."
            )
        self._first = self._first or f"{self.name}, {place}: {cause}"
        self._broken += rows
        if self._broken > _HOPELESS_ROWS:
            self._require_few()

    def settle(self) -> None:
        if self._broken:
            self._require_few()
            self._reading.dropped["broken"] += self._broken
            self._reading.note("Skipped broken rows, starting at", self._first)

    def _require_few(self) -> None:
        rows = self.rows
        if self._broken > max(_TOLERATED_ROWS, _TOLERATED_SHARE * rows) or not self.sound:
            raise UnclearError(
                f"{self._first}. {self._broken:,} of the {rows:,} rows read are broken, too many "
                "to skip. Repair the file, or leave it out."
            )


def first_undecoded(text: str) -> int | None:
    """Bytes that could not be decoded are left as lone surrogates, which no real text holds."""
    try:
        text.encode()  # much the quickest way to look
    except UnicodeEncodeError as error:
        return error.start
    return None


def too_long(place: str) -> InputError:
    return InputError(
        f"{place} holds a record of over {LONGEST_RECORD:,} characters, which is the limit. Split "
        "it, look for an unclosed quote, or save it as .txt, which may be of any length."
    )


def too_deep(place: str) -> InputError:
    return InputError(f"{place} nests JSON past the limit of {DEEPEST_JSON} levels. Flatten it.")


def require_sane_expansion(name: str, expanded: int, stored: int) -> None:
    if expanded > FREE_EXPANSION + MOST_EXPANSION * stored:
        raise InputError(
            f"{name} expands to over {MOST_EXPANSION} times its size, which is the limit. If it "
            "really is text, unpack it yourself."
        )
