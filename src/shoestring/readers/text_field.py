"""Which field of a file's records holds the documents."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from shoestring.errors import InputError
from shoestring.readers.context import Reading, UnclearError, UnreadableError
from shoestring.readers.fields import (
    LIKELY,
    SAMPLE_ROWS,
    SURE,
    are_token_ids,
    is_prose,
    look_up_field,
    plain,
    walk_fields,
    with_examples,
)
from shoestring.readers.places import Record

Rows = Sequence[Mapping[str, Any]]
Columns = Mapping[str, list[Any]]  # the values of some rows, by the dotted name of their field

_CHATS = ("messages", "conversations", "paragraphs.context")  # and SQuAD's passages
_HELD_CHARACTERS = 4_000_000  # of the records that wait for the choice
_LOOK_AHEAD_ROWS = 10_000  # in which a field may begin, and still be taken without being named
_PATIENCE_ROWS = 1_000_000  # in which a named field must begin, so that a slip is refused soon
_JUDGED_VALUES = 10  # of a field that begins late
_MOST_NEW_FIELDS = 100  # with more, the keys are data and not names


def find_text_field(
    records: Iterable[Record], name: str, reading: Reading
) -> tuple[str, Iterator[Record]]:
    """Return the field with the text, and all the records, including those that were looked at.

    A field may begin late. If it begins too late to be taken, the file is refused there.
    """
    records = iter(records)
    sample = take_sample(records)
    rows = list_objects(sample)
    wanted = reading.settings.text_field
    if not rows:
        if reading.rules.finds_late_fields and wanted:
            return wanted, chain(sample, records)
        return "text", chain(sample, records)
    if not reading.rules.finds_late_fields or _find_certain(_to_columns(rows), wanted):
        return choose_text_field(rows, name, reading), chain(sample, records)
    if wanted is not None:
        absent = _refuse_absent_field(wanted, rows, name)
        return wanted, _require_field(chain(sample, records), wanted, absent)
    ahead = take_sample(records, _LOOK_AHEAD_ROWS)
    new_fields = _NewFields(rows)
    late_rows = [row for row in list_objects(ahead) if new_fields.begin_in(row)]
    _require_one_usual_name(rows, late_rows, name)
    field = choose_text_field(rows + late_rows, name, reading)
    rest = _watch_for_rivals(records, field, rows + late_rows, new_fields)
    return field, chain(sample, ahead, rest)


def take_sample(records: Iterator[Record], count: int = SAMPLE_ROWS) -> list[Record]:
    """Take up to `count` records, and fewer if they are long."""
    sample = []
    size = 0
    for record in islice(records, count):
        sample.append(record)
        size += _count_characters(record[1])
        if size > _HELD_CHARACTERS:
            break
    return sample


def list_objects(records: Iterable[Record]) -> list[Mapping[str, Any]]:
    """Return the records that have fields, without their places."""
    return [row for _, row in records if isinstance(row, dict) and row]


def choose_text_field(rows: Rows, name: str, reading: Reading) -> str:
    """Return the field that the user named, or else the only one that can hold the text."""
    columns = _to_columns(rows)
    wanted = reading.settings.text_field
    certain = _find_certain(columns, wanted)
    if certain is not None:
        return certain
    if wanted is not None:
        raise _refuse_absent_field(wanted, rows, name)
    candidates = _list_candidates(columns)
    if len(candidates) != 1:
        raise _refuse_unclear_field(candidates, rows, name)
    field = candidates[0]
    reading.note(f"Took the text from '{field}' (set data.text_field to change it) in", name)
    return field


def _count_characters(value: Any) -> int:
    """Return the rough size of a record: the lengths of its texts and lists."""
    if isinstance(value, dict):
        return sum(map(_count_characters, value.values()))
    if isinstance(value, str | list):
        return len(value)
    return 0


def _to_columns(rows: Rows) -> Columns:
    columns: dict[str, list[Any]] = {}
    for row in rows:
        for name, value in walk_fields(row):
            columns.setdefault(name, []).append(value)
    return columns


def _find_spelling(columns: Columns, names: Iterable[str]) -> str | None:
    """Return the first of the `names` that is a column, as the file spells it."""
    spellings = {plain(column): column for column in reversed(list(columns))}
    return next((spellings[name] for name in names if name in spellings), None)


def _find_certain(columns: Columns, wanted: str | None) -> str | None:
    """Return the column that takes no guess: the `wanted` one or, without that, `text`."""
    if wanted is None:
        return _find_spelling(columns, SURE)
    if wanted in columns:
        return wanted
    return _find_spelling(columns, [plain(wanted)])


def _list_candidates(columns: Columns) -> list[str]:
    """List the columns that have the best claim to hold the text."""
    if sure := _find_spelling(columns, SURE):
        return [sure]
    texts = [name for name in columns if any(isinstance(value, str) for value in columns[name])]
    prose = [name for name in texts if is_prose(columns[name])]
    if usual := [name for name in prose or texts if has_usual_name(name)]:
        return usual
    if chat := _find_spelling(columns, _CHATS):
        return [chat]
    if prose:
        return prose
    named_as_ids = [name for name in columns if "ids" in name or name == "tokens"]
    if ids := [name for name in named_as_ids if are_token_ids(columns[name][0])]:
        return ids
    if len(columns) == 1:
        return texts
    return []


def has_usual_name(field: str) -> bool:
    """Tell whether a field is named as text usually is, like `body` or `meta.content`."""
    return plain(field.rpartition(".")[2]) in LIKELY


class _NewFields:
    """Finds the rows with the first values of the fields that some earlier rows lack."""

    def __init__(self, rows: Rows) -> None:
        self._known = {key for row in rows for key, value in row.items() if value}
        self._counts: Counter[str] = Counter()  # of the values of each new field

    def begin_in(self, row: Mapping[str, Any]) -> bool:
        """Tell whether a row has one of the first few values of a new field, and count it."""
        if row.keys() <= self._known or len(self._counts) > _MOST_NEW_FIELDS:
            return False
        new = [key for key, value in row.items() if value and key not in self._known]
        for key in new:
            self._counts[key] += 1
            if self._counts[key] == _JUDGED_VALUES:
                self._known.add(key)
        return bool(new)


def _require_one_usual_name(rows: Rows, late_rows: Rows, name: str) -> None:
    """Refuse a file whose text goes by one usual name at first, and by another later."""
    if not late_rows:
        return
    every_row = [*rows, *late_rows]
    early = [field for field in _list_candidates(_to_columns(rows)) if has_usual_name(field)]
    late = [field for field in _list_candidates(_to_columns(every_row)) if field not in early]
    if early and late:
        raise _refuse_unclear_field(early + late, every_row, name)


def _watch_for_rivals(
    records: Iterator[Record], field: str, rows: Rows, new_fields: _NewFields
) -> Iterator[Record]:
    """Pass the records on, and refuse one whose new field would have changed the choice."""
    for record in records:
        place, row = record
        if isinstance(row, dict) and new_fields.begin_in(row):
            columns = _to_columns([*rows, row])
            if rivals := [name for name in _list_candidates(columns) if name != field]:
                shown = with_examples({name: columns[name] for name in (field, *rivals)})
                raise InputError(
                    f"The field '{rivals[0]}' begins only at {place}, so it is unclear which "
                    f"holds the text: {shown}. Name one: --set data.text_field=NAME."
                )
        yield record


def _require_field(records: Iterator[Record], field: str, absent: InputError) -> Iterator[Record]:
    """Pass the records on, and raise `absent` if the field does not come."""
    for place, row in islice(records, _PATIENCE_ROWS):
        yield place, row
        if isinstance(row, dict) and look_up_field(row, field) is not None:
            yield from records
            return
    raise absent


def _refuse_absent_field(wanted: str, rows: Rows, name: str) -> InputError:
    return _refuse(f"{name} has no field '{wanted}'. Its fields are", _to_columns(rows), len(rows))


def _refuse_unclear_field(candidates: Sequence[str], rows: Rows, name: str) -> InputError:
    columns = _to_columns(rows)
    shown = {field: columns[field] for field in candidates} or columns
    return _refuse(f"In {name} it is unclear which field holds the text", shown, len(rows))


def _refuse(problem: str, columns: Columns, row_count: int) -> InputError:
    """Return the error for a file whose text is not found, which shows its columns."""
    message = (
        f"{problem}: {with_examples(columns)}. Leave it out, or name one: "
        "--set data.text_field=NAME."
    )
    if row_count > 1:
        return UnclearError(message)
    # A file with a single object is more likely some program's settings than a corpus.
    return UnreadableError(message)
