"""JSON Lines, a JSON array, or objects one after another. The content says which, not the name."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from shoestring.data.reading.context import (
    DEEPEST_JSON,
    LONGEST_RECORD,
    Damage,
    Reading,
    too_deep,
    too_long,
)
from shoestring.data.reading.decoding import lines
from shoestring.data.reading.fields import LIKELY, Document, Record, plain, read_records
from shoestring.errors import InputError

_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string is plain enough
_PADDING = " \t\n\ufeff\x1e\x1a\0"  # marks come from files that were joined end to end
_BETWEEN = re.compile(f"[,{_PADDING}]*")
_OPENING = re.compile(
    rf"[{_PADDING}]*(\[|\{{\s*\"(?:data|rows|records|items|documents)\"\s*:\s*\[)?"
)


def looks_like_json(head: str) -> bool:
    return bool(re.match(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\{\s*"|"[^"\n]*"\s*,))', head))


def read_json(chunks: Iterable[str], name: str, reading: Reading) -> Iterator[Document]:
    chunks, damage = iter(chunks), Damage(name, reading)
    head = next(filter(None, chunks), "")
    chunks = chain([head], chunks)
    records = _by_line(chunks, damage) if _is_by_line(head) else _in_sequence(chunks, name)
    return read_records(_unwrapped(records, name, reading), damage, reading)


def _is_by_line(head: str) -> bool:
    starts = [line for line in head.lstrip(_PADDING).split("\n", 50)[:50] if line.strip()]
    if len(starts) > 1 and re.fullmatch(r"\[[\d, ]*\]\s*", starts[0]):
        return True  # rows of ids
    if not starts or starts[0].startswith("["):
        return False
    if len(starts) > 1 and re.fullmatch(r"\{.*\}\s*", starts[0]):
        return True
    spread = [
        line for line in starts if not line.lstrip().startswith(("{", '"')) or line.strip() == "{"
    ]
    spread += [line for line in starts if re.match(r'\s*"[^"]*"\s*:', line)]
    return (len(starts) > 1 and 2 * len(spread) <= len(starts)) or not starts[0].startswith("{")


def _by_line(chunks: Iterable[str], damage: Damage) -> Iterator[Record]:
    for number, line in enumerate(lines(chunks, damage.name), 1):
        if line := line.strip(_PADDING).removesuffix(","):
            try:
                yield f"line {number}", _DECODER.decode(line)
            except RecursionError:
                raise too_deep(f"{damage.name}, line {number}") from None
            except ValueError as error:
                damage.add(f"line {number}", f"it is not JSON ({getattr(error, 'msg', error)})")


def _in_sequence(chunks: Iterator[str], name: str) -> Iterator[Record]:
    """Values one at a time, from inside the outermost array if there is one."""
    text, line, ended = next(chunks), 1, False
    opening = _OPENING.match(text)
    assert opening
    start, seen, unclosed = opening.end(), 0, int(bool(opening[1]))
    wrapped = opening[0].lstrip(_PADDING).startswith("{")
    while True:
        start = _BETWEEN.match(text, start).end()  # type: ignore[union-attr]
        line, seen = line + text.count("\n", seen, start), start
        if unclosed and text.startswith("]", start):
            if wrapped:
                return  # what follows the records only describes them
            start, unclosed = start + 1, 0
            continue
        if not unclosed and text.startswith("[", start):
            start, unclosed = start + 1, 1
            continue
        try:
            value, end = _DECODER.raw_decode(text, start)
            if end < len(text) or ended:
                yield f"line {line}", value
                start = end
                continue
        except RecursionError:
            raise too_deep(f"{name}, line {line}") from None
        except ValueError as error:
            position, cause = getattr(error, "pos", start), getattr(error, "msg", str(error))
            if ended and start == len(text) and not unclosed:
                return
            if ended or (position < len(text) - 16 and not cause.startswith("Unterminated")):
                cause = "the file ends too soon" if position == len(text) else cause
                place = f"{name}, line {line + text.count(chr(10), start, position)}"
                raise InputError(f"{place} is not JSON: {cause}. Repair the file.") from None
        if len(text) - start > LONGEST_RECORD:
            raise too_long(f"{name}, line {line}")
        text, ended = _doubled(text[start:], chunks)
        start = seen = 0


def _doubled(text: str, chunks: Iterator[str]) -> tuple[str, bool]:
    """Growing by halves would parse a long value over and over. Also says if the file has ended."""
    parts, size = [text], len(text)
    for chunk in chunks:
        parts.append(chunk)
        if (size := size + len(chunk)) > min(2 * len(text), LONGEST_RECORD):
            return "".join(parts), False
    return "".join(parts), True


def _unwrapped(records: Iterable[Record], name: str, reading: Reading) -> Iterator[Record]:
    """Check the depth of each. A lone object that holds a whole table stands for its rows."""
    held: list[Record] = []
    for count, (place, value) in enumerate(records):
        _require_shallow(value, f"{name}, {place}")
        if isinstance(value, list) and any(isinstance(cell, str) for cell in value):
            value = {str(number): cell for number, cell in enumerate(value, 1)}
        if count:
            yield from held
            yield place, value
        held = [] if count else [(place, value)]
    for place, value in held:
        rows = _rows_within(value, name, reading) or [value]
        yield from ((f"{place}, item {index}", row) for index, row in enumerate(rows, 1))


def _rows_within(value: Any, name: str, reading: Reading) -> list[Any] | None:
    field = reading.settings.text_field
    if not isinstance(value, dict):
        return None
    if {"columns", "data"} <= value.keys() <= {"columns", "data", "index"}:  # two ways of pandas
        with suppress(TypeError):
            return [dict(zip(value["columns"], row, strict=False)) for row in value["data"]]
    rows = [*value.values()]
    if len(rows) > 1 and all(key.isdigit() and isinstance(value[key], dict) for key in value):
        return rows
    if reading.words and not any(
        isinstance(v, list) and v and isinstance(v[0], dict) for v in rows
    ):
        return None  # its lists are the words and tags of one sentence
    names = (plain(field),) if field else LIKELY
    for key, column in ((key, value[key]) for key in value if plain(key) in names):
        cells = list(column.values()) if isinstance(column, dict) else column
        by_column = isinstance(cells, list) and all(isinstance(c, str | None) for c in cells)
        return [{key: cell} for cell in cells] if by_column else None
    lists = [
        v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict | str)
    ]
    if any(isinstance(rows[0], dict) and rows[0].keys() & {"role", "from"} for rows in lists):
        return None  # the turns of one conversation
    tables = [rows for rows in lists if isinstance(rows[0], dict)] or (
        lists if len(value) == 1 else []
    )
    if len(tables) > 1 and any(table is value.get("train") for table in tables):
        reading.note("Read only the train split of", name)
        return value["train"]
    return tables[0] if len(tables) == 1 else None


def _require_shallow(value: Any, place: str) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(DEEPEST_JSON):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [v for values in inner for v in values if type(v) in (dict, list)]):
            return
    raise too_deep(place)
