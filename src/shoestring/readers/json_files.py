"""JSON Lines, a JSON array, or objects one after another. The content says which, not the name."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import IO, Any

import ijson

from shoestring.readers import context
from shoestring.readers.context import DEEPEST_JSON, Damage, Record, UnreadableError, too_deep
from shoestring.readers.text import lines

_PADDING = " \t\n\ufeff\x1e\x1a\0"  # marks come from files that were joined end to end
_OPENING = re.compile(r'\s*(\{\s*"(?:data|rows|records|items|documents)"\s*:\s*)?(\[)')
# Not an array or an indented object, and one of the first lines is a whole record.
_BY_LINE = re.compile(r'(?!\s*\[\s*[\n{"\[]|\s*\{\s*\n)(.*\n){0,9}?\W*?[{"\[].*[}"\]],?[ \t]*\n')
_PIECE = 2**22  # characters
_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_WHOLE_VALUES = re.compile(rf'(?:[^",\[{{]*+(?:[,\[{{]|{_STRING}))*+')
_NAN = re.compile(rf"({_STRING})|NaN|-?Infinity")


def looks_like_json(start: str) -> bool:
    return bool(re.match(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\{\s*"|"[^"\n]*"\s*,))', start))


def read_json(text: IO[str], start: str, damage: Damage) -> Iterator[Record]:
    return _by_line(text, damage) if _BY_LINE.match(start) else _streamed(text, start, damage.name)


def _by_line(text: IO[str], damage: Damage) -> Iterator[Record]:
    decode = json.JSONDecoder(strict=False).decode  # a raw tab inside a string is plain enough
    for number, line in enumerate(lines(text, damage.name), 1):
        try:
            if line := line.strip(_PADDING).removesuffix(","):
                yield f"line {number}", decode(line)
        except RecursionError:
            raise too_deep(f"{damage.name}, line {number}") from None
        except ValueError as error:
            damage.add(f"line {number}", f"it is not JSON ({getattr(error, 'msg', error)})")


def _streamed(text: IO[str], start: str, name: str) -> Iterator[Record]:
    """Values one at a time, from inside the outermost array if there is one."""
    outer = sum(map(bool, opening.groups())) if (opening := _OPENING.match(start)) else 0
    events, builder, depth, line, size = ijson.sendable_list(), ijson.ObjectBuilder(), 0, 1, 0
    held = 0  # characters in the record's values. `size` also counts what was read ahead
    parser: Any = ijson.basic_parse_coro(events, multiple_values=True)
    try:
        for piece in _without_nan(text):
            if (size := size + len(piece)) > context.LONGEST_RECORD + _PIECE:
                raise context.too_long(f"{name}, line {line}")
            parser.send(piece.encode(errors="surrogateescape"))
            for event, value in events:
                if (depth := depth + event.startswith("start")) > DEEPEST_JSON:
                    raise too_deep(f"{name}, line {line}")
                is_inside = depth > outer or (
                    depth == outer and not event.endswith(("_array", "_map"))
                )
                depth -= event.startswith("end")
                if is_inside:
                    held += _length_of(value)
                    if held > context.LONGEST_RECORD:
                        raise context.too_long(f"{name}, line {line}")
                    builder.event(event, float(value) if type(value) is Decimal else value)
                if is_inside and depth == outer:
                    yield f"line {line}", builder.value
                    builder = ijson.ObjectBuilder()
                    size = held = 0
                elif event == "end_array" and (depth, outer) == (1, 2):
                    return  # what follows the records only describes them
            line += piece.endswith("\n")
            events.clear()
        if start.strip():
            parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        cause = re.split(r"[.]?(\n|\\n)", str(error))[0].removeprefix("b'")
        raise UnreadableError(f"{name}, line {line} is not JSON: {cause}. Repair it.") from None


def _length_of(value: object) -> int:
    """Return the characters of a parsed value, with one for the mark that follows it."""
    if value is None:  # a bracket, or null
        return 1
    return len(str(value)) + 1


def _without_nan(text: IO[str]) -> Iterator[str]:
    """Python writes NaN for a missing value, which JSON spells null. A long line is in pieces."""
    rest = ""
    while piece := rest + (fresh := text.readline(_PIECE)):
        rest = ""
        if len(fresh) == _PIECE and len(piece) <= context.LONGEST_RECORD + _PIECE:
            cut = whole.end() if (whole := _WHOLE_VALUES.match(piece)) else 0
            piece, rest = piece[:cut], piece[cut:]
        if "NaN" in piece or "Infinity" in piece:
            yield _NAN.sub(lambda found: found[1] or "null", piece)
        elif piece:  # an empty one would tell the parser that the file has ended
            yield piece
