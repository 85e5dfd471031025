"""Finding the rows in JSON values, which may be lists, or one object that holds a whole table."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from shoestring.readers import limits
from shoestring.readers.context import Reading
from shoestring.readers.fields import LIKELY, plain
from shoestring.readers.places import Place, Record

_SPEAKER_KEYS = {"role", "from", "speaker"}


def is_list_of_turns(value: Any) -> bool:
    """Tell whether a value is a conversation: a list of objects that say who speaks."""
    return _is_list_of_objects(value) and not _SPEAKER_KEYS.isdisjoint(value[0])


def is_list_of_cells(value: Any) -> bool:
    """Tell whether a value is a row without names, such as ["Good film", 1]."""
    return isinstance(value, list) and any(isinstance(cell, str) for cell in value)


def unwrap_records(values: Iterator[Record], name: str, reading: Reading) -> Iterator[Record]:
    """Yield a record for each JSON value. A lone object that holds a table stands for its rows."""
    records = _name_cells(values, reading)
    first = list(islice(records, 2))
    rows = None
    if len(first) == 1 and isinstance(first[0][1], dict):
        rows = _find_rows_within(first[0][1], name, reading)
    if not rows:
        yield from chain(first, records)
        return
    for number, row in enumerate(rows, 1):
        yield Place(name, number, "item"), row


def _name_cells(values: Iterator[Record], reading: Reading) -> Iterator[Record]:
    """Make objects of the values that are bare lists of cells or of turns."""
    for place, value in values:
        _require_shallow(value, place)
        if type(value) is list:
            if is_list_of_cells(value):
                value = {str(number): cell for number, cell in enumerate(value, 1)}
            elif reading.rules.reads_lists_as_rows and is_list_of_turns(value):
                value = {"messages": value}
        yield place, value


def _require_shallow(value: Any, place: Place) -> None:
    if not isinstance(value, dict | list):
        return
    level = [value]
    for _ in range(limits.DEEPEST_JSON):
        inner: list[Any] = []
        for container in level:
            items = container.values() if type(container) is dict else container
            inner += [item for item in items if type(item) in (dict, list)]
        if not inner:
            return
        level = inner
    raise limits.too_deep(place)


def _find_rows_within(whole: dict[str, Any], name: str, reading: Reading) -> list[Any] | None:
    """Return the rows of the table that a file's only object holds, or None if it is one row."""
    if reading.rules.reads_notebooks and _is_notebook(whole):
        return _list_notebook_cells(whole, name, reading)
    pandas_rows = _find_pandas_rows(whole)
    if pandas_rows is not None:
        return pandas_rows
    values = list(whole.values())
    tables = [value for value in values if _is_list_of_objects(value)]
    is_conversation = any(table[0].keys() & {"role", "from"} for table in tables)
    is_sentence = reading.words and not tables
    if is_conversation or is_sentence:
        return None
    text_key = _find_text_key(whole, reading)
    if text_key is not None:
        return _zip_columns(whole, whole[text_key])
    if len(tables) > 1 and any(table is whole.get("train") for table in tables):
        reading.note("Read only the train split of", name)
        return whole["train"]
    if len(values) == 1 and isinstance(values[0], list) and is_list_of_cells(values[0][:1]):
        return values[0]
    if len(tables) == 1:
        return tables[0]
    return None


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) is dict


def _is_notebook(whole: dict[str, Any]) -> bool:
    cells = whole.get("cells")
    if not isinstance(cells, list) or not cells:
        return False
    return all(isinstance(cell, dict) and {"cell_type", "source"} <= cell.keys() for cell in cells)


def _list_notebook_cells(notebook: dict[str, Any], name: str, reading: Reading) -> list[Any]:
    """Return a row for each cell of a Jupyter notebook, whose text is the cell's source."""
    rows = []
    for cell in notebook["cells"]:
        source = cell["source"]
        if isinstance(source, list) and all(isinstance(line, str) for line in source):
            source = "".join(source)
        if reading.settings.text_field is None:
            rows.append({"text": source})
        else:
            rows.append(cell | {"text": source, "source": source})
    has_outputs = any(cell.get("outputs") for cell in notebook["cells"])
    if has_outputs and reading.settings.text_field is None:
        reading.note("Read the cells, and not their outputs, of", name)
    return rows


def _find_pandas_rows(whole: dict[str, Any]) -> list[Any] | None:
    """Return the rows of a table that pandas wrote as `split`, by `index` or by `columns`."""
    if {"columns", "data"} <= whole.keys() <= {"columns", "data", "index"}:
        with suppress(TypeError):
            return [dict(zip(whole["columns"], row, strict=False)) for row in whole["data"]]
    objects = list(whole.values())
    if not objects or not all(isinstance(each, dict) and each for each in objects):
        return None
    if len(objects) > 1 and all(key.isdigit() for key in whole):
        return objects
    if all(key.isdigit() for key in objects[0]):
        return [{name: column.get(row) for name, column in whole.items()} for row in objects[0]]
    return None


def _find_text_key(whole: dict[str, Any], reading: Reading) -> str | None:
    """Return the first key that is named as the text, by the user or by custom."""
    names: tuple[str, ...] = LIKELY
    if reading.settings.text_field:
        names = (plain(reading.settings.text_field),)
    return next((key for key in whole if plain(key) in names), None)


def _zip_columns(whole: dict[str, Any], texts: Any) -> list[Any] | None:
    """Return the rows of an object of columns, if `texts` is a column and not a single text."""
    if not isinstance(texts, list) or not all(isinstance(cell, str | None) for cell in texts):
        return None
    columns = {
        name: cells
        for name, cells in whole.items()
        if isinstance(cells, list) and len(cells) == len(texts)
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
