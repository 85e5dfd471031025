"""Putting files with a word to a line or to a row into one shape: a row for each sentence."""

import logging
import re
from collections.abc import Sequence
from itertools import groupby, pairwise

from shoestring.readers.conll import WORD_LINES
from shoestring.readers.fields import plain
from shoestring.readers.places import Row
from shoestring.settings.schema import Settings
from shoestring.tables.cells import as_label, as_text
from shoestring.tables.table import Table
from shoestring.tables.word_columns import TAG_NAMES, TOKEN_NAMES, WORD_NAMES, list_kinds
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_SENTENCE_ID = re.compile(r"(sentence|sent)[\W_]*(id|idx|index|no|nr|num|number)?")
_OTHER_ID = re.compile(r"(.*[\W_])?id|doc|document|\d+")
_LEAST_SINGLE_SHARE = 0.9  # of the cells, in a column of single words
_LEAST_MEAN_WORDS = 1.5  # of the sentences that an id marks
_HEADER_NAMES = (*TOKEN_NAMES, *WORD_NAMES, *TAG_NAMES, "chunk", "id")


def arrange_sentences(rows: Sequence[Row], settings: Settings) -> list[Row]:
    """Return a row for each sentence. Rows that are sentences already stay as they are."""
    arranged: list[Row] = []
    for is_conll, alike in groupby(rows, lambda row: WORD_LINES in row.cells):
        if is_conll:
            arranged += _put_words_first(_drop_headers(list(alike)), settings)
        else:
            arranged += _join_word_rows(list(alike), settings)
    return arranged


def _drop_headers(rows: Sequence[Row]) -> list[Row]:
    """Return the sentences of CoNLL files without a first line such as `word tag`."""
    kept = []
    for row in rows:
        first_line = [items[0] for name, items in row.cells.items() if name != WORD_LINES]
        is_header = len(first_line) > 1 and all(plain(x) in _HEADER_NAMES for x in first_line)
        if row.place.number == 1 and is_header:
            log.info(f"Taking {row.place} for a header.")
            row = row._replace(cells={name: items[1:] for name, items in row.cells.items()})
        if row.cells[WORD_LINES]:
            kept.append(row)
    return kept


def _put_words_first(rows: list[Row], settings: Settings) -> list[Row]:
    """Swap the two columns of CoNLL files whose lines have the tag before the word."""
    is_named = settings.data.text_field or settings.task.label_field
    if is_named or not all(row.cells.keys() == {"tokens", "tags", WORD_LINES} for row in rows):
        return rows
    firsts = [row.cells["tokens"] for row in rows]
    seconds = [row.cells["tags"] for row in rows]
    if not list_kinds(firsts) or list_kinds(seconds) is not None:
        return rows
    log.info(f"In {rows[0].place.file} each line has the tag first, and then the word.")
    return [
        row._replace(cells=row.cells | {"tokens": row.cells["tags"], "tags": row.cells["tokens"]})
        for row in rows
    ]


def _join_word_rows(rows: list[Row], settings: Settings) -> list[Row]:
    """Join the rows of a table with a word in each, if ids or empty lines show the sentences."""
    table = Table(rows)
    words = _find_word_column(table, settings)
    if words is None:
        return rows
    filled = [row for row in rows if any(map(as_text, row.cells.values()))]
    named = table.find_all([settings.task.label_field, words])
    ids = [name for name in table.names if name not in named and _marks_sentences(table, name)]
    if ids:
        sentences = _split_at_ids(table, filled, ids)
    else:
        sentences = _split_at_gaps(filled)
        if len(sentences) == len({row.place.file for row in rows}):  # no file has an empty line
            return rows
    if not filled or len(filled) < _LEAST_MEAN_WORDS * len(sentences):
        return rows
    source = " and ".join(map(repr, ids)) or "the empty lines"
    log.info(
        f"{table.file} has a word to a row. Joined them into "
        f"{counted(len(sentences), 'sentence')} by {source}."
    )
    shared = [*ids, *table.find_all([settings.task.group_field])]
    return [_join_sentence(table, sentence, shared) for sentence in sentences]


def _find_word_column(table: Table, settings: Settings) -> str | None:
    """Return the column of words if nearly each of its cells is a single word, or else None."""
    column = table.find([settings.data.text_field])
    if not settings.data.text_field:
        column = table.find([*TOKEN_NAMES, *WORD_NAMES, "text"])
    if column is None:
        return None
    has_tags = table.find([settings.task.label_field, *TAG_NAMES])
    if plain(column) not in (*TOKEN_NAMES, *WORD_NAMES) and not has_tags:
        return None  # they may be whole texts, in a script without spaces
    cells = table.cells(column)
    if any(isinstance(cell, list) for row in table.rows for cell in row.cells.values()):
        return None
    single = sum(len(as_text(cell).split()) <= 1 for cell in cells)
    if single < _LEAST_SINGLE_SHARE * len(cells):
        return None
    return column


def _marks_sentences(table: Table, column: str) -> bool:
    """Tell whether a column names the sentence or the document of each word."""
    if _SENTENCE_ID.fullmatch(plain(column)):
        return True
    if not _OTHER_ID.fullmatch(plain(column)):
        return False
    runs = [key for key, _ in groupby(_fill_down(table, table.rows, column))]
    comes_back = len(set(runs)) < len(runs)  # as the values of `tag_id` do
    return not comes_back and 1 < len(runs) <= len(table.rows) / _LEAST_MEAN_WORDS


def _fill_down(table: Table, rows: Sequence[Row], column: str) -> list[tuple[str, str]]:
    """Return each row's file and its cell in a column. An empty cell repeats the one above."""
    keys = []
    latest = ""
    for row in rows:
        latest = as_label(table.cell(row, column)) or latest
        keys.append((row.place.file, latest))
    return keys


def _split_at_ids(table: Table, rows: Sequence[Row], ids: Sequence[str]) -> list[list[Row]]:
    """Split rows into sentences wherever any of the id columns changes."""
    keys = zip(*(_fill_down(table, rows, column) for column in ids), strict=True)
    runs = groupby(zip(keys, rows, strict=True), lambda keyed: keyed[0])
    return [[row for _, row in run] for _, run in runs]


def _split_at_gaps(rows: Sequence[Row]) -> list[list[Row]]:
    """Split rows into sentences wherever one does not stand right below the last."""
    sentences = [list(rows[:1])]
    for above, row in pairwise(rows):
        if row.place != above.place._replace(number=above.place.number + 1):
            sentences.append([])
        sentences[-1].append(row)
    return sentences


def _join_sentence(table: Table, rows: Sequence[Row], shared: Sequence[str]) -> Row:
    """Return one row with a list for each column, or the first cell for the `shared` ones."""
    cells = {}
    for column in table.names:
        if column in shared:
            cells[column] = table.cell(rows[0], column)
        else:
            cells[column] = [as_text(table.cell(row, column)) for row in rows]
    cells[WORD_LINES] = [row.place.number for row in rows]
    return Row(rows[0].place, cells)
