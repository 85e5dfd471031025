"""One text from each row of some files, which may be too large to hold in memory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from shoestring.readers.context import Reading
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
_KEPT_CELLS = 1000  # of each column, to tell what it holds


def stream_texts(files: Sequence[Path], settings: Settings) -> Iterator[tuple[Place, str]]:
    """Yield the place and the text of every row, which is "" if it has none.

    The files are read twice, since a column may first appear in a file's last row.
    """
    names = _ANY_TEXTS.header_names(settings)
    reading = Reading(settings.data, wants_rows=True, columns=names, must_match=True)
    matches: dict[str, ColumnMatch] = {}
    by_columns: dict[frozenset[str], ColumnMatch] = {}  # such files are read alike
    for file, rows in groupby(stream_rows(files, reading), lambda row: row.place.file):
        kept = _keep_telling_rows(rows)
        columns = frozenset(name for row in kept for name in row.cells)
        if columns not in by_columns:
            by_columns[columns] = _match_text(kept, settings)
        matches[file] = by_columns[columns]
    for path in files:
        for row in read_rows(path, reading):
            yield row.place, matches[row.place.file].read("text", row) or ""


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
