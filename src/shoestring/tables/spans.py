"""Entities given as character spans of a text, as doccano and spaCy write them."""

import logging
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shoestring.errors import InputError
from shoestring.readers.places import Place, Row
from shoestring.tables.cells import as_label, read_list, read_raw
from shoestring.tables.entity_tags import OUTSIDE
from shoestring.tables.lists import as_list
from shoestring.tables.schema import ColumnMatch, Role, Schema
from shoestring.tables.skipping import SkipRowError, build_examples
from shoestring.tables.table import Table
from shoestring.tables.words import Sentence, split_words
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

SPAN_LAYOUT = '{"text": "Ada left.", "entities": [[0, 3, "PER"]]}'
_TEXTS = ("text", "content", "sentence", "data", "data.text")
_ENTITIES = ("entities", "ents", "spans", "label", "labels", "annotations", "2.entities")
_START_KEYS = ("start", "start_offset", "start_char", "begin")
_END_KEYS = ("end", "end_offset", "end_char")
_LABEL_KEYS = ("label", "labels", "type", "entity", "entity_group", "tag")
_UNACCEPTED = ("reject", "ignore")  # in the `answer` that Prodigy gives each row
_TOLERATED_SHARE = 0.05  # of rows whose spans do not fit. More mean that offsets are being misread
_SHOWN_AROUND = 12  # characters on either side of a span, in a message


class Span(NamedTuple):
    """A span marks the characters `text[start:end]` as one entity."""

    start: int
    end: int
    label: str


def _parse_span(item: Any) -> Span | None:
    """Return the span that [start, end, label] or an object with such keys gives, or None."""
    if isinstance(item, Mapping):
        item = [_first_value(item, keys) for keys in (_START_KEYS, _END_KEYS, _LABEL_KEYS)]
    if not isinstance(item, list) or len(item) < len(Span._fields):
        return None
    start, end, label = item[: len(Span._fields)]
    if isinstance(label, list) and len(label) == 1:
        [label] = label
    has_offsets = as_label(start).isdecimal() and as_label(end).isdecimal()
    if not has_offsets or isinstance(label, list | dict) or not as_label(label):
        return None
    return Span(int(as_label(start)), int(as_label(end)), as_label(label))


def _first_value(item: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """Return an object's value for the first of these keys that it has, or None."""
    return next((item[key] for key in keys if item.get(key) is not None), None)


def read_spans(cell: Any, place: Place) -> list[Span] | None:
    """Return the distinct spans in a cell, from left to right, or None if the cell is empty."""
    items = read_list(cell, place)
    if items is None:
        return None
    spans = set()
    for item in items:
        span = _parse_span(item)
        if span is None:
            raise InputError(
                f"{place}: {str(item)[:60]} is no span with a start, an end and one label. An "
                f"accepted layout: {SPAN_LAYOUT}"
            )
        spans.add(span)
    return sorted(spans)


def holds_spans(table: Table, column: str) -> bool:
    """Tell whether the first filled list in a column is one of spans."""
    for cell in table.cells(column):
        items = as_list(cell)
        if items:
            return _parse_span(items[0]) is not None
    return False


def _find_spans(match: ColumnMatch, role: Role) -> list[str]:
    """Return the columns of spans: those with a usual name, if there are any."""
    columns = [column for column in match.free if holds_spans(match.table, column)]
    usual = [column for column in match.find_free(role.usual) if column in columns]
    return usual or columns


def _find_text(match: ColumnMatch, role: Role) -> list[str]:
    """Return the column of strings with a usual name, or else all those of running text."""
    table = match.table
    strings = [
        column for column in match.free if any(isinstance(x, str) for x in table.cells(column))
    ]
    usual = [column for column in match.find_free((*role.usual, "1")) if column in strings]
    return usual[:1] or [column for column in strings if table.holds_prose(column)]


# The text is read raw, since offsets count its leading spaces too.
SPAN_SCHEMA = Schema(
    (
        Role("text", read_raw, _TEXTS, "data.text_field", find=_find_text),
        Role("spans", read_spans, _ENTITIES, "task.label_field", is_target=True, find=_find_spans),
    ),
    layout=SPAN_LAYOUT,
)


def read_spanned(match: ColumnMatch, rows: Sequence[Row]) -> list[tuple[Row, Sentence]]:
    """Return each usable row with its words and their tags.

    A few rows whose spans do not fit their text are skipped and counted. Many are refused.
    """
    misfits: list[str] = []
    cut_at: list[Place] = []

    def build(row: Row) -> Sentence:
        text = match.read("text", row)
        if not isinstance(text, str) or not text.strip():
            raise SkipRowError("without text")
        if row.cells.get("answer") in _UNACCEPTED:
            raise SkipRowError("marked as rejected or ignored")
        spans = match.read("spans", row)
        if spans is None:
            raise SkipRowError("without a list of spans")
        spans = [_trim_span(span, text) for span in spans]
        fault = _find_fault(spans, text)
        if fault:
            misfits.append(f"{row.place}: {fault}")
            _require_few(misfits, len(rows))
            raise SkipRowError("with a span that overlaps another or does not fit the words")
        sentence = _tag_words(text, spans)
        if len(sentence.words) > len(split_words(text)):
            cut_at.append(row.place)
        return sentence

    sentences = build_examples(rows, build)
    if cut_at:
        log.info(
            f"Split a word where a span meets its punctuation, as in Rome-based, in "
            f"{counted(len(cut_at), 'row')}, the first at {cut_at[0]}."
        )
    return sentences


def _require_few(misfits: Sequence[str], rows: int) -> None:
    """Refuse the data once too many of its rows have spans that do not fit."""
    if len(misfits) > _TOLERATED_SHARE * rows:
        raise InputError(
            f"{misfits[0]}. Too many rows are like that to skip them. A span holds whole words, "
            f"counts characters from 0 and stops before its end, as in {SPAN_LAYOUT}. For a "
            "script without spaces, give `tokens` and `tags` instead."
        )


def _trim_span(span: Span, text: str) -> Span:
    """Return a span without the spaces at its ends. One that leaves the text stays as it is."""
    if span.end > len(text):
        return span
    marked = text[span.start : span.end]
    start = span.start + len(marked) - len(marked.lstrip())
    return span._replace(start=start, end=start + len(marked.strip()))


def _find_fault(spans: Sequence[Span], text: str) -> str | None:
    """Describe the first span that tags for whole words cannot express, or return None."""
    last_end = 0
    for start, end, label in spans:
        if not start < end <= len(text):
            return f"the {label} span from {start} to {end} is empty or ends after the text"
        before = text[max(0, start - _SHOWN_AROUND) : start]
        shown = f"{before}[{text[start:end]}]{text[end : end + _SHOWN_AROUND]}"
        if start < last_end:
            return f"the {label} span in {shown!r} overlaps another, and a word has one tag"
        if _is_inside_word(text, start) or _is_inside_word(text, end):
            return f"the {label} span in {shown!r} begins or ends inside a word"
        last_end = end
    return None


def _is_inside_word(text: str, offset: int) -> bool:
    """Tell whether there is a letter, a mark or a digit on both sides of an offset."""
    if not 0 < offset < len(text):
        return False
    return all(unicodedata.category(side)[0] in "LMN" for side in text[offset - 1 : offset + 1])


def _tag_words(text: str, spans: Sequence[Span]) -> Sentence:
    """Split a text into words, also at the ends of its spans, and give them B-, I- and O tags."""
    sentence = Sentence([], [])

    def add_words(piece: str, first_tag: str, later_tag: str) -> None:
        tag = first_tag
        for word in split_words(piece):
            sentence.words.append(word)
            sentence.tags.append(tag)
            tag = later_tag

    done = 0
    for start, end, label in spans:
        add_words(text[done:start], OUTSIDE, OUTSIDE)
        add_words(text[start:end], f"B-{label}", f"I-{label}")
        done = end
    add_words(text[done:], OUTSIDE, OUTSIDE)
    return sentence
