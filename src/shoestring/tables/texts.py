"""One text from each row of some files, which may be too large to hold in memory."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from shoestring.readers.context import Reading, UnreadableError
from shoestring.readers.files import read_rows
from shoestring.readers.places import Place, Row
from shoestring.settings.schema import Settings
from shoestring.tables.roles import COMMON_HEADERS, PAIR, TEXT
from shoestring.tables.rows import stream_rows
from shoestring.tables.schema import ColumnMatch, Schema, match_columns
from shoestring.tables.table import Table

_LAYOUT = '{"text": "A fine film."}'
_ONE_TEXT = Schema((TEXT,), _LAYOUT, COMMON_HEADERS)
_ANY_TEXTS = Schema((TEXT, PAIR), _LAYOUT, COMMON_HEADERS)  # so that a second text is noticed
_ID = re.compile(r"(?i)(.*[ _.-])?(id|uid|uuid)|docid|idx")
_KEPT_CELLS = 1000  # of each column, to tell what it holds


class Text(NamedTuple):
    """The text of a row, which is "" if it has none, and the row's own id if it has one."""

    place: Place
    text: str
    id: object = None


def stream_texts(
    files: Sequence[Path], settings: Settings, may_skip_files: bool = False
) -> Iterator[Text]:
    """Yield the text of every row.

    The files are read twice, since a column may first appear in a file's last row.
    """
    reading = Reading(
        settings.data,
        wants_rows=True,
        columns=_ANY_TEXTS.header_names(settings),
        must_match=True,
        may_skip_files=may_skip_files,
    )
    matches: dict[str, ColumnMatch] = {}
    by_columns: dict[frozenset[str], ColumnMatch] = {}  # such files are read alike
    for file, rows in groupby(stream_rows(files, reading), lambda row: row.place.file):
        kept = _keep_telling_rows(rows)
        columns = frozenset(name for row in kept for name in row.cells)
        if columns not in by_columns:
            by_columns[columns] = _match_text(kept, settings)
        matches[file] = by_columns[columns]
    for path in files:
        with reading.skipping(UnreadableError):
            for row in read_rows(path, reading):
                yield _read_text(row, matches[row.place.file])


def read_texts(rows: list[Row], settings: Settings) -> list[Text]:
    """Return the text of each of these rows."""
    match = _match_text(rows, settings)
    return [_read_text(row, match) for row in rows]


def _read_text(row: Row, match: ColumnMatch) -> Text:
    ids = sorted(filter(_ID.fullmatch, row.cells), key=len)  # so `id` comes before `author_id`
    return Text(row.place, match.read("text", row) or "", row.cells[ids[0]] if ids else None)


def _keep_telling_rows(rows: Iterable[Row]) -> list[Row]:
    """Return enough of the rows to show every column, and what its filled cells hold."""
    kept: list[Row] = []
    seen = Counter[tuple[str, bool]]()
    for row in rows:
        kinds = [(name, cell in (None, "")) for name, cell in row.cells.items()]
        if not kept or any(seen[kind] < _KEPT_CELLS for kind in kinds):
            kept.append(row)
            seen.update(kinds)
    return kept


def _match_text(rows: list[Row], settings: Settings) -> ColumnMatch:
    """Find the one column of text, or refuse."""
    if settings.data.text_field:
        return match_columns(rows, _ONE_TEXT, settings)
    names = Table(rows).names
    if len(names) == 1:  # whatever it holds
        return match_columns(rows, _ONE_TEXT, settings, trained={"text": names[0]})
    match = match_columns(rows, _ANY_TEXTS, settings)
    if match.column("pair"):
        raise match.refusal("two columns hold text", TEXT, match.fields.texts)
    match.report()
    return match
