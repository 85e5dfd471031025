"""JSON Lines, a JSON array, or objects one after another. The content says which, not the name."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import IO, Any

import ijson

from shoestring.readers import limits
from shoestring.readers.context import Damage, Reading, UnreadableError
from shoestring.readers.json_tables import is_list_of_cells, is_list_of_turns, unwrap_records
from shoestring.readers.places import Place, Record
from shoestring.readers.text import read_lines

_PADDING = " \t\n\ufeff\x1e\x1a\0"  # marks come from files that were joined end to end
_LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\{\s*"|"[^"\n]*"\s*,))')
_ARRAY = re.compile(r"\s*\[")
_ARRAY_IN_OBJECT = re.compile(r'\s*\{\s*"(?:data|rows|records|items|documents)"\s*:\s*\[')
# Not an array or an indented object, and one of the first lines is a whole record.
_BY_LINE = re.compile(r'(?!\s*\[\s*[\n{"\[]|\s*\{\s*\n)(.*\n){0,9}?\W*?[{"\[].*[}"\]],?[ \t]*\n')
_LIST_BEFORE_LIST = re.compile(r"\s*(\[.*\]),?[ \t]*\n\s*\[")
_PIECE = 2**22  # characters
_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_WHOLE_VALUES = re.compile(rf'(?:[^",\[{{]*+(?:[,\[{{]|{_STRING}))*+')
_STRING_OR_NAN = re.compile(rf"({_STRING})|NaN|-?Infinity")


def looks_like_json(start: str) -> bool:
    """Tell from the start of a file whether it holds JSON records."""
    return bool(_LOOKS_LIKE_JSON.match(start))


def read_json(text: IO[str], start: str, damage: Damage, reading: Reading) -> Iterator[Record]:
    """Yield the records of a JSON file, whose layout is told from a copy of its `start`."""
    if _BY_LINE.match(start) or _has_a_row_in_each_list(start, reading):
        values = _read_by_line(text, damage)
    else:
        values = _read_streamed(text, start, damage.name)
    return unwrap_records(values, damage.name, reading)


def _has_a_row_in_each_list(start: str, reading: Reading) -> bool:
    """Tell whether each line is a list that makes one row, as opposed to a batch of rows."""
    lines = _LIST_BEFORE_LIST.match(start)
    if not lines or not reading.rules.reads_lists_as_rows:
        return False
    try:
        first = json.loads(lines[1], strict=False)
    except (ValueError, RecursionError):  # it may be the first line of one array
        return False
    return is_list_of_turns(first) or (reading.wants_rows and is_list_of_cells(first))


def _read_by_line(text: IO[str], damage: Damage) -> Iterator[Record]:
    decode = json.JSONDecoder(strict=False).decode  # a raw tab inside a string is plain enough
    for number, line in enumerate(read_lines(text, damage.name), 1):
        line = line.strip(_PADDING).removesuffix(",")
        if not line:
            continue
        place = Place(damage.name, number)
        try:
            yield place, decode(line)
        except RecursionError:
            raise limits.too_deep(place) from None
        except ValueError as error:
            damage.add(place, f"it is not JSON ({getattr(error, 'msg', error)})")


def _read_streamed(text: IO[str], start: str, name: str) -> Iterator[Record]:
    """Yield the values of a file one at a time, from inside the outermost array if it has one."""
    builder = _RecordBuilder(_count_outer_levels(start))
    events = ijson.sendable_list()
    parser: Any = ijson.basic_parse_coro(events, multiple_values=True)
    place = Place(name, 1)
    pending = 0  # characters since the last whole record, including what was read ahead
    try:
        for piece in _read_pieces(text):
            pending += len(piece)
            if pending > limits.LONGEST_RECORD + _PIECE:
                raise limits.too_long(place)
            parser.send(piece.encode(errors="surrogateescape"))
            for value in builder.build(events, place):
                yield place, value
                pending = 0
            if builder.has_ended:
                return
            if piece.endswith("\n"):
                place = Place(name, place.number + 1)
            events.clear()
        if start.strip():
            parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        cause = re.split(r"[.]?(\n|\\n)", str(error))[0].removeprefix("b'")
        raise UnreadableError(f"{place} is not JSON: {cause}. Repair it.") from None


def _count_outer_levels(start: str) -> int:
    """Return how many brackets stand around the records: 1 for [...], 2 for {"data": [...]}."""
    if _ARRAY_IN_OBJECT.match(start):
        return 2
    if _ARRAY.match(start):
        return 1
    return 0


class _RecordBuilder:
    """Builds, from the parser's events, the values that stand inside `outer_levels` brackets."""

    def __init__(self, outer_levels: int) -> None:
        self.has_ended = False
        self._outer_levels = outer_levels
        self._depth = 0
        self._size = 0  # characters in the values of the record so far
        self._record = ijson.ObjectBuilder()

    def build(self, events: list[tuple[str, Any]], place: Place) -> Iterator[Any]:
        """Yield the records that these events complete."""
        for event, value in events:
            if event in ("start_map", "start_array"):
                self._depth += 1
                if self._depth > limits.DEEPEST_JSON:
                    raise limits.too_deep(place)
                is_in_record = self._depth > self._outer_levels
            elif event in ("end_map", "end_array"):
                is_in_record = self._depth > self._outer_levels
                self._depth -= 1
            else:
                is_in_record = self._depth >= self._outer_levels
            if not is_in_record:
                if event == "end_array" and self._depth > 0:
                    self.has_ended = True  # what follows in the object only describes the records
                    return
                continue
            self._size += 1  # for the bracket, or for the mark that follows a value
            if value is not None:
                self._size += len(str(value))
            if self._size > limits.LONGEST_RECORD:
                raise limits.too_long(place)
            if type(value) is Decimal:
                value = float(value)
            self._record.event(event, value)
            if self._depth == self._outer_levels:
                yield self._record.value
                self._record = ijson.ObjectBuilder()
                self._size = 0


def _read_pieces(text: IO[str]) -> Iterator[str]:
    """Yield the lines, long ones in pieces, with null for the NaN and Infinity of Python."""
    rest = ""
    while True:
        fresh = text.readline(_PIECE)
        piece = rest + fresh
        if not piece:
            return
        rest = ""
        if len(fresh) == _PIECE and len(piece) <= limits.LONGEST_RECORD + _PIECE:
            # Cut between values, so that a NaN inside a string is known for text.
            whole_values = _WHOLE_VALUES.match(piece)
            assert whole_values  # it may be empty
            rest = piece[whole_values.end() :]
            piece = whole_values[0]
        if "NaN" in piece or "Infinity" in piece:
            yield _STRING_OR_NAN.sub(lambda found: found[1] or "null", piece)
        elif piece:  # an empty one would tell the parser that the file has ended
            yield piece
