"""Finding the text in records, whichever format they came from."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from shoestring.data.reading.context import LONGEST_RECORD, Damage, Reading, too_long
from shoestring.data.reading.decoding import first_undecoded
from shoestring.errors import InputError

Document = str | list[int]  # text, or the ids of text that was tokenized already
Record = tuple[str, Any]  # where it stands, and a mapping or a bare document
SAMPLE_ROWS, _SAMPLE_CHARACTERS = 100, 4_000_000
_ID_LIST = re.compile(r"\s*\[?[\d,\s]+\]?\s*")
_UNDECODED = "it holds bytes that cannot be decoded (see data.encoding)"
_SURE = ("text", "input_ids")
LIKELY = (*_SURE, "content", "contents", "body", "document", "article", "story", "code", "sentence")


def plain(name: object) -> str:
    return str(name).strip().casefold()


def read_records(
    records: Iterable[Record], damage: Damage, reading: Reading, field: str | None = None
) -> Iterator[Document]:
    if reading.rows is not None:
        reading.rows += _whole_rows(records, damage, reading.keeps_lists)
        return
    if not field:
        field, records = find_field(records, damage.name, reading)
    for place, row in records:
        value = _look_up(row, field) if isinstance(row, Mapping) else row
        if isinstance(value, str) and plain(field) == "input_ids" and _ID_LIST.fullmatch(value):
            value = [*map(int, re.findall(r"\d+", value))]  # as a table's cell holds them
        if isinstance(value, str | list) and len(value) > LONGEST_RECORD:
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
            damage.add(place, f"'{field}' holds a value of type {type(value).__name__}, not text")
    damage.settle()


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


def _whole_rows(records: Iterable[Record], damage: Damage, keeps_lists: bool) -> Iterator[Record]:
    for place, value in records:
        row = (
            dict(_leaves(value, "", keeps_lists)) if isinstance(value, Mapping) else {"text": value}
        )
        cells = chain.from_iterable(v if isinstance(v, list) else [v] for v in row.values())
        if any(isinstance(v, str) and first_undecoded(v) is not None for v in cells):
            damage.add(place, _UNDECODED)
        else:
            damage.sound += 1
            yield f"{damage.name}, {place}", row
    damage.settle()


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
        raise _unclear(f"{name} has no field '{wanted}'. Its fields are", columns)
    if sure := next((names[key] for key in _SURE if key in names), None):
        return sure
    texts = [key for key, values in columns.items() if any(isinstance(v, str) for v in values)]
    prose = [key for key in texts if is_prose(columns[key])]
    likely = [key for key in prose or texts if plain(key.rpartition(".")[2]) in LIKELY]
    ids = [
        key
        for key, values in columns.items()
        if "ids" in key or key == "tokens"
        if _are_ids(values[0])
    ]
    candidates = likely or prose or ids or (texts if len(columns) == 1 else [])
    if len(candidates) != 1:
        raise _unclear(f"In {name} it is unclear which field holds the text", candidates or columns)
    reading.note(
        f"Took the text from '{candidates[0]}' (set data.text_field to change it) in", name
    )
    return candidates[0]


def _unclear(problem: str, fields: Iterable[str]) -> InputError:
    listed = ", ".join(field[:40] for field in islice(fields, 30))
    return InputError(
        f"{problem}: {listed}. Leave it out, or name one: --set data.text_field=NAME."
    )


def _leaves(
    row: Mapping[str, Any], prefix: str = "", keeps_lists: bool = False
) -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{key}.", keeps_lists)
        else:
            yield f"{prefix}{key}", value if keeps_lists else joined(value)


def joined(value: Any) -> Any:
    """A list of paragraphs, or of a chat's messages, is one text."""
    if not isinstance(value, list) or not value or isinstance(value[0], int):
        return value
    parts: list[Any] = [
        next((part[key] for key in ("content", "text", "value") if key in part), None)
        if isinstance(part, Mapping)
        else part
        for part in value
    ]
    return "\n\n".join(parts) if all(isinstance(part, str) for part in parts) else value


def _look_up(row: Mapping[str, Any], field: str) -> Any:
    if field in row:
        return joined(row[field])
    return next((value for key, value in _leaves(row) if plain(key) == plain(field)), None)


def is_prose(values: Sequence[Any]) -> bool:
    """Several words, or a stretch of a script without spaces. Ids, dates and links are neither."""
    texts = [value[:200] for value in values if isinstance(value, str) and value]
    wordy = [
        t for t in texts if sum(map(str.isalpha, t)) >= 8 and (t.count(" ") > 1 or not t.isascii())
    ]
    return 2 * len(wordy) > len(texts)


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}
