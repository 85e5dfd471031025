"""The fields of a record: their names, their values at any depth, and the text that they hold."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

# The usual names of the field with the text. The first two are taken without a notice.
SURE = ("text", "input_ids")
LIKELY = (*SURE, "content", "contents", "body", "document", "article", "story", "code", "sentence")
SAMPLE_ROWS = 100  # that show what the columns of a file hold

_TEXT_OF_PART = ("content", "text", "value")  # in a chat's message, or in a part of one
_TIME = re.compile(r"(?i)[\w,./ -]{0,32}\d\d?:\d\d(:\d\d)?[\w,.:+ -]{0,16}")
_JUDGED_CHARACTERS = 200  # of a value, to tell prose by
_FEWEST_LETTERS = 8  # in prose
_SHOWN_COLUMNS = 30
_SHOWN_NAME = 40  # characters
_SHOWN_VALUE = 30  # characters


class Several(list[Any]):
    """The values of one field in a list of objects. Each is a document."""


def plain(name: object) -> str:
    """Return a name in the form in which names are compared: without case or outer space."""
    return str(name).strip().casefold()


def joined(value: Any) -> Any:
    """Return a list of paragraphs, or of a chat's messages, as one text, and all else as it is."""
    if not isinstance(value, list) or not value or isinstance(value[0], int):
        return value
    # A turn that only calls a tool has no text.
    texts = [text for text in map(_text_of_part, value) if text is not None]
    if texts and all(isinstance(text, str) for text in texts):
        return "\n\n".join(texts)
    return value


def joined_lines(value: Any) -> Any:
    """Do as `joined` does, but put nothing between lines that have their own line ends."""
    if not isinstance(value, list):
        return value
    are_texts = len(value) > 1 and all(isinstance(line, str) for line in value)
    if are_texts and all(line.endswith("\n") for line in value[:-1]):
        return "".join(value)
    return joined(value)


def _text_of_part(part: Any) -> Any:
    """Return the content of a message, or of a part of one. Anything else stands for itself."""
    if isinstance(part, Mapping):
        for key in _TEXT_OF_PART:
            if key in part:
                return joined(part[key])
    return part


def flatten_objects(row: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a row's cells, with a column such as `meta.title` for each key of a nested object."""
    cells: dict[str, Any] = {}
    for key, value in row.items():
        if isinstance(value, dict) and value:
            cells.update(flatten_objects(value, f"{prefix}{key}."))
        else:
            cells[f"{prefix}{key}"] = value
    return cells


def walk_fields(
    row: Mapping[str, Any], join: Callable[[Any], Any] = joined, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of every field, with lists of texts made one by `join`.

    In any other list of objects, each key is a field too, whose value is `Several`.
    """
    for key, stored in row.items():
        name = f"{prefix}{key}"
        value = join(stored)
        if isinstance(value, dict) and value:
            yield from walk_fields(value, join, f"{name}.")
            continue
        yield name, value
        if type(value) is list and all(type(item) is dict for item in value):
            yield from _gather_fields(value, join, f"{name}.").items()


def _gather_fields(
    objects: list[dict[str, Any]], join: Callable[[Any], Any], prefix: str
) -> dict[str, Several]:
    """Return all the values that each field has in a list of objects."""
    gathered: dict[str, Several] = {}
    for each in objects:
        for name, value in walk_fields(each, join, prefix):
            values = gathered.setdefault(name, Several())
            if type(value) is Several:
                values.extend(value)
            else:
                values.append(value)
    return gathered


def look_up_field(row: Mapping[str, Any], field: str, join: Callable[[Any], Any] = joined) -> Any:
    """Return the value of a field, whose name may be dotted or in another case, or None."""
    if field in row:
        return join(row[field])
    wanted = plain(field)
    return next((value for name, value in walk_fields(row, join) if plain(name) == wanted), None)


def is_prose(values: Sequence[Any]) -> bool:
    """Tell whether most of a column's texts are running text, unlike ids, dates and links."""
    texts = [value for value in map(joined, values) if isinstance(value, str) and value]
    wordy = sum(1 for text in texts if _is_wordy(text[:_JUDGED_CHARACTERS]))
    return wordy > len(texts) / 2


def _is_wordy(text: str) -> bool:
    """Tell whether a text is several words, or a stretch of a script without spaces."""
    if sum(map(str.isalpha, text)) < _FEWEST_LETTERS or _TIME.fullmatch(text):
        return False
    return text.count(" ") > 1 or not text.isascii()


def are_token_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}


def with_examples(columns: Mapping[str, Sequence[Any]]) -> str:
    """List columns for a message, each with its first value: `id ('1'), label ('good')`."""
    shown = islice(columns.items(), _SHOWN_COLUMNS)
    return ", ".join(f"{name[:_SHOWN_NAME]} ({_show_first(cells)!r})" for name, cells in shown)


def _show_first(cells: Sequence[Any]) -> str:
    """Return the start of the first cell that is not empty, on one line."""
    first = next((cell for cell in cells if cell not in (None, "")), "")
    text = " ".join(str(first).split())
    if len(text) > _SHOWN_VALUE:
        return f"{text[: _SHOWN_VALUE - 1]}…"
    return text


def with_class_names(row: dict[str, Any], features: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the numbers of classes in a row by their names, and return the row.

    `features` are those of `datasets`, as JSON. Its -1, which marks no label, becomes None.
    """
    for column, feature in features.items():
        names = _find_class_names(feature)
        if not names or column not in row:
            continue
        if isinstance(row[column], list):
            row[column] = [names.get(number) for number in row[column]]
        else:
            row[column] = names.get(row[column])
    return row


def _find_class_names(feature: Any) -> dict[int, str]:
    """Return the names, by number, of a feature that is a class or a list of classes."""
    if not isinstance(feature, dict):
        return {}
    item = feature.get("feature", feature)
    if not isinstance(item, dict):
        return {}
    return dict(enumerate(item.get("names") or ()))
