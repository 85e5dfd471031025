"""Cutting plain text into documents, or into a row for each line."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from shoestring.readers import limits
from shoestring.readers.context import Reading
from shoestring.readers.places import Place, Row
from shoestring.readers.separators import DETECT, find_separator, may_hold_texts

_MARKER = re.compile(r"<\|endoftext\|>|^</doc>$", re.MULTILINE)
_OPENING_TAG = re.compile(r"^\s*<doc\b.*>")  # WikiExtractor's, which </doc> closes
_FASTTEXT_LABELS = re.compile(r"(__label__\S+\s+)+")
_SEPARATOR_NAMES = {"\n": "line end", "\n\n": "blank line"}


def split_into_documents(
    parts: Iterable[str], name: str, reading: Reading, is_whole: bool = False
) -> Iterator[str]:
    """Yield the documents of a text file, which comes in several `parts` if it is long.

    A page or a book `is_whole`: no separator is looked for in it.
    """
    parts = iter(parts)
    first = next(parts, "")
    parts = chain([first], parts)
    separator = reading.settings.separator
    if separator == DETECT:
        separator = None
        if not is_whole and may_hold_texts(name):
            separator = _detect_separator(first, name, reading)
    if not separator:
        if marker := _find_marker(first):
            how = f"--set 'data.separator={marker}' would end a document at each"
            reading.note(f"Typed {marker} markers stay text ({how}) in", name)
        yield from parts
        return
    for text in _split_at(separator.replace("\\n", "\n"), parts):
        if separator == "</doc>":
            text = _OPENING_TAG.sub("", text)
        yield text.strip("\n")


def split_into_rows(
    parts: Iterable[str], name: str, reading: Reading, is_whole: bool = False
) -> Iterator[Row]:
    """Yield a row for each line of a text file, or one for all of it if it `is_whole`."""
    if is_whole or reading.settings.example == "file":
        yield Row(Place(name, 1), {"text": "".join(parts).strip()})
        return
    for number, line in enumerate(_split_at("\n", parts), 1):
        place = Place(name, number)
        if len(line) > limits.LONGEST_RECORD:  # in pieces, it would shift every later row
            raise limits.too_long(place)
        yield Row(place, _parse_line(line))


def _find_marker(text: str) -> str | None:
    """Return a mark such as <|endoftext|>, if the text has several."""
    markers = _MARKER.findall(text)
    if len(markers) > 1:
        return markers[0]
    return None


def _detect_separator(start: str, name: str, reading: Reading) -> str | None:
    """Return what ends the texts of a file that holds many, and say so."""
    separator = _find_marker(start) or find_separator(start)
    if separator:
        end = _SEPARATOR_NAMES.get(separator, separator)
        reading.note(f"Ended a document at each {end} (data.example=file would not) in", name)
    return separator


def _split_at(separator: str, parts: Iterable[str]) -> Iterator[str]:
    """Yield the texts between separators. One that is past the limit comes in pieces."""
    rest = ""
    for part in parts:
        *whole, rest = (rest + part).split(separator)
        yield from whole
        if len(rest) > limits.LONGEST_RECORD:
            yield rest
            rest = ""
    if rest.strip("\n"):
        yield rest


def _parse_line(line: str) -> dict[str, Any]:
    """Return the cells of a line: its text, and any labels that fastText puts before it."""
    marks = _FASTTEXT_LABELS.match(line)
    if not marks:
        return {"text": line}
    text = line[marks.end() :]
    labels = re.findall(r"__label__(\S+)", marks[0])
    if len(labels) == 1:
        return {"text": text, "label": labels[0]}
    return {"text": text, "label": labels}
