"""Which part of a file is the text, and where a document or a row ends."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from shoestring.readers import context
from shoestring.readers.context import (
    Damage,
    Reading,
    Record,
    UnclearError,
    UnreadableError,
    first_undecoded,
    too_deep,
    too_long,
)
from shoestring.readers.separators import DETECT, find_separator, may_hold_texts

Document = str | list[int]  # text, or the ids of text that was tokenized already
SAMPLE_ROWS, _SAMPLE_CHARACTERS = 100, 4_000_000
_ID_LIST = re.compile(r"\s*\[?[\d,\s]+\]?\s*")
_UNDECODED = "it holds bytes that cannot be decoded (see data.encoding)"
_SURE = ("text", "input_ids")
_CHATS = ("messages", "conversations", "paragraphs.context")  # and SQuAD's passages
LIKELY = (*_SURE, "content", "contents", "body", "document", "article", "story", "code", "sentence")
_MARKER = re.compile(r"<\|endoftext\|>|^</doc>$", re.MULTILINE)
_TIME = re.compile(r"(?i)[\w,./ -]{0,32}\d\d?:\d\d(:\d\d)?[\w,.:+ -]{0,16}")


class Several(list[Any]):
    """The values of one field in a list of objects. Each is a document."""


def plain(name: object) -> str:
    return str(name).strip().casefold()


def in_prose(
    parts: Iterable[str], name: str, reading: Reading, is_whole: bool = False
) -> Iterator[Any]:
    """The documents of plain text, or a row for each line. A long file comes in `parts`."""
    separator = "\n" if reading.wants_rows else reading.settings.separator
    if separator == DETECT:
        parts = iter(parts)
        first = next(parts, "")
        parts = chain([first], parts)
        separator = None
        if not is_whole and may_hold_texts(name):
            separator = _choose_separator(first, name, reading)
    if not separator:
        for number, part in enumerate(parts):
            if not number and len(markers := _MARKER.findall(part)) > 1:
                how = f"--set 'data.separator={markers[0]}' would end a document at each"
                reading.note(f"Typed {markers[0]} markers stay text ({how}) in", name)
            yield part
    elif reading.wants_rows and (is_whole or reading.settings.example == "file"):
        yield f"{name}, line 1", {"text": "".join(parts).strip()}
    elif reading.wants_rows:
        lines = enumerate(_split_lines(parts, name), 1)
        yield from ((f"{name}, line {number}", _line(line)) for number, line in lines)
    else:
        for text in _split(parts, separator.replace("\\n", "\n")):
            # WikiExtractor opens each document with a tag too.
            yield re.sub(r"^\s*<doc\b.*>" if separator == "</doc>" else "^$", "", text).strip("\n")


def _choose_separator(start: str, name: str, reading: Reading) -> str | None:
    """Return what ends the texts of a file that holds many, and say so."""
    if len(markers := _MARKER.findall(start)) > 1:
        separator = markers[0]
    elif not (separator := find_separator(start)):
        return None
    end = {"\n": "line end", "\n\n": "blank line"}.get(separator, separator)
    reading.note(f"Ended a document at each {end} (data.example=file would not) in", name)
    return separator


def _split(parts: Iterable[str], separator: str) -> Iterator[str]:
    rest = ""
    for part in parts:
        *whole, rest = (rest + part).split(separator)
        yield from whole
        if len(rest) > context.LONGEST_RECORD:
            yield rest
            rest = ""
    if rest.strip("\n"):
        yield rest


def _split_lines(parts: Iterable[str], name: str) -> Iterator[str]:
    """Yield each line whole: one that came in pieces would shift every later row."""
    for number, line in enumerate(_split(parts, "\n"), 1):
        if len(line) > context.LONGEST_RECORD:
            raise too_long(f"{name}, line {number}")
        yield line


def _line(line: str) -> dict[str, Any]:
    """fastText puts labels before the text."""
    if not (marks := re.match(r"(__label__\S+\s+)+", line)):
        return {"text": line}
    labels = re.findall(r"__label__(\S+)", marks[0])
    return {"text": line[marks.end() :], "label": labels if labels[1:] else labels[0]}


def documents_in(
    records: Iterable[Record], damage: Damage, reading: Reading, field: str | None = None
) -> Iterator[Document]:
    if not field:
        field, records = find_field(records, damage.name, reading)
    for place, row in records:
        found = _look_up(row, field) if isinstance(row, Mapping) else row
        for value in found if isinstance(found, Several) else [found]:
            if isinstance(value, str) and plain(field) == "input_ids" and _ID_LIST.fullmatch(value):
                value = [*map(int, re.findall(r"\d+", value))]  # as a table's cell holds them
            if isinstance(value, str | list) and len(value) > context.LONGEST_RECORD:
                raise too_long(f"{damage.name}, {place}")
            if isinstance(value, str) and first_undecoded(value) is not None:
                damage.add(place, _UNDECODED)
            elif isinstance(value, str) or _are_ids(value):
                damage.sound += 1
                yield value
            elif value is None or value == []:
                damage.sound += 1
                reading.dropped["no_text"] += 1
            else:
                damage.add(place, f"'{field}' holds a {type(value).__name__}, not text")
    damage.settle()


def rows_in(records: Iterable[Record], damage: Damage, _: Reading) -> Iterator[Record]:
    for place, value in records:
        row: dict[str, Any] = {}  # a null names no column, since the other rows may be objects
        if isinstance(value, Mapping):
            row = dict(_leaves(value, keeps_lists=True))
        elif value is not None:
            row = {"text": value}
        cells = (each for cell in row.values() for each in (cell if type(cell) is list else [cell]))
        texts = (joined([cell]) if isinstance(cell, dict) else cell for cell in cells)
        if any(isinstance(text, str) and first_undecoded(text) is not None for text in texts):
            damage.add(place, _UNDECODED)
        else:
            damage.sound += 1
            yield f"{damage.name}, {place}", row
    damage.settle()


def with_class_names(row: dict[str, Any], features: Mapping[str, Any]) -> dict[str, Any]:
    """`features` are those of `datasets`, as JSON. It marks a row without a label by -1."""
    for column, feature in features.items():
        item = feature.get("feature", feature) if isinstance(feature, dict) else {}
        if isinstance(item, dict) and (names := item.get("names")) and column in row:
            name_of, cell = dict(enumerate(names)).get, row[column]
            row[column] = [*map(name_of, cell)] if isinstance(cell, list) else name_of(cell)
    return row


def unwrapped(records: Iterable[Record], name: str, reading: Reading) -> Iterator[Record]:
    """Of JSON. A lone object that holds a whole table stands for its rows."""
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
        if not (rows := isinstance(value, dict) and _rows_within(value, name, reading)):
            yield place, value
        for number, row in enumerate(rows or (), 1):
            yield f"item {number}", row


def _rows_within(value: dict[str, Any], name: str, reading: Reading) -> list[Any] | None:
    cells = [*value.values()]
    if {"columns", "data"} <= value.keys() <= {"columns", "data", "index"}:  # the ways of pandas
        with suppress(TypeError):
            return [dict(zip(value["columns"], row, strict=False)) for row in value["data"]]
    if cells and all(isinstance(cell, dict) and cell for cell in cells):
        if cells[1:] and all(map(str.isdigit, value)):
            return cells
        if all(map(str.isdigit, cells[0])):
            return [{key: cell.get(row) for key, cell in value.items()} for row in cells[0]]
    tables = [cell for cell in cells if isinstance(cell, list) and cell and type(cell[0]) is dict]
    if any(table[0].keys() & {"role", "from"} for table in tables) or (
        reading.words and not tables
    ):
        return None  # its lists are the turns of one conversation, or the words of one sentence
    field = reading.settings.text_field
    for text in (
        value[key] for key in value if plain(key) in ([plain(field)] if field else LIKELY)
    ):
        if not (isinstance(text, list) and all(isinstance(cell, str | None) for cell in text)):
            return None
        columns = {k: v for k, v in value.items() if isinstance(v, list) and len(v) == len(text)}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if tables[1:] and any(table is value.get("train") for table in tables):
        reading.note("Read only the train split of", name)
        return value["train"]
    if len(cells) == 1 and isinstance(cells[0], list) and str in map(type, cells[0][:1]):
        return cells[0]
    return tables[0] if len(tables) == 1 else None


def _require_shallow(value: Any, place: str) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(context.DEEPEST_JSON):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [v for values in inner for v in values if type(v) in (dict, list)]):
            return
    raise too_deep(place)


def find_field(
    records: Iterable[Record], name: str, reading: Reading
) -> tuple[str, Iterator[Record]]:
    """The text field, going by the first records; and all the records, those included."""
    records, sample, size = iter(records), [], 0
    for record in islice(records, SAMPLE_ROWS):
        sample.append(record)
        values = record[1].values() if isinstance(record[1], Mapping) else [record[1]]
        size += sum(len(value) for value in values if isinstance(value, str | list))
        if size > _SAMPLE_CHARACTERS:
            break
    rows = [row for _, row in sample if isinstance(row, Mapping) and row]
    return choose_field(rows, name, reading) if rows else "text", chain(sample, records)


def choose_field(rows: Sequence[Mapping[str, Any]], name: str, reading: Reading) -> str:
    columns: dict[str, list[Any]] = {}
    for row in rows:
        for key, value in _leaves(row):
            columns.setdefault(key, []).append(value)
    names = {plain(key): key for key in reversed(columns)}
    wanted = reading.settings.text_field
    if wanted is not None:
        if wanted in columns or plain(wanted) in names:
            return wanted if wanted in columns else names[plain(wanted)]
        raise _unclear(f"{name} has no field '{wanted}'. Its fields are", columns, len(rows))
    if sure := next((names[key] for key in _SURE if key in names), None):
        return sure
    texts = [key for key, values in columns.items() if any(isinstance(v, str) for v in values)]
    prose = [key for key in texts if is_prose(columns[key])]
    likely = [key for key in prose or texts if plain(key.rpartition(".")[2]) in LIKELY]
    likely = likely or [names[key] for key in _CHATS if key in names][:1]
    ids = [
        key
        for key, values in columns.items()
        if "ids" in key or key == "tokens"
        if _are_ids(values[0])
    ]
    candidates = likely or prose or ids or (texts if len(columns) == 1 else [])

    if len(candidates) != 1:
        fields = {key: columns[key] for key in candidates} or columns
        raise _unclear(f"In {name} it is unclear which field holds the text", fields, len(rows))
    reading.note(
        f"Took the text from '{candidates[0]}' (set data.text_field to change it) in", name
    )
    return candidates[0]


def _unclear(problem: str, columns: Mapping[str, Sequence[Any]], rows: int) -> Exception:
    """A file with a single object is more likely some program's settings than a corpus."""
    return (UnclearError if rows > 1 else UnreadableError)(
        f"{problem}: {with_examples(columns)}. Leave it out, or name one: "
        "--set data.text_field=NAME."
    )


def with_examples(columns: Mapping[str, Sequence[Any]]) -> str:
    def example(cells: Sequence[Any]) -> str:
        text = " ".join(str(next((cell for cell in cells if cell not in (None, "")), "")).split())
        return text if len(text) <= 30 else f"{text[:29]}…"

    return ", ".join(f"{key[:40]} ({example(columns[key])!r})" for key in islice(columns, 30))


def _leaves(
    row: Mapping[str, Any], prefix: str = "", keeps_lists: bool = False
) -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        value = value if keeps_lists else joined(value)
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{key}.", keeps_lists)
            continue
        yield f"{prefix}{key}", value
        if not keeps_lists and type(value) is list and all(type(each) is dict for each in value):
            inner: dict[str, Several] = {}
            for name, leaf in (pair for each in value for pair in _leaves(each, f"{prefix}{key}.")):
                inner.setdefault(name, Several()).extend(leaf if type(leaf) is Several else [leaf])
            yield from inner.items()


def joined(value: Any) -> Any:
    """A list of paragraphs, or of a chat's messages and their parts, is one text."""
    if not isinstance(value, list) or not value or isinstance(value[0], int):
        return value
    parts = [
        joined(next((part[key] for key in ("content", "text", "value") if key in part), part))
        if isinstance(part, Mapping)
        else part
        for part in value
    ]
    texts = [part for part in parts if part is not None]  # as in a turn that only calls a tool
    return "\n\n".join(texts) if texts and all(isinstance(text, str) for text in texts) else value


def _look_up(row: Mapping[str, Any], field: str) -> Any:
    if field in row:
        return joined(row[field])
    return next((value for key, value in _leaves(row) if plain(key) == plain(field)), None)


def is_prose(values: Sequence[Any]) -> bool:
    """Several words, or a stretch of a script without spaces. Ids, dates and links are neither."""
    texts = [value[:200] for value in map(joined, values) if isinstance(value, str) and value]
    wordy = [
        t for t in texts if sum(map(str.isalpha, t)) >= 8 and (t.count(" ") > 1 or not t.isascii())
    ]
    return 2 * sum(not _TIME.fullmatch(text) for text in wordy) > len(texts)


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}
