"""Writing rows as CSV that is safe to open in a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def to_csv(names: Sequence[str], rows: Iterable[Mapping[str, Any]], header: bool = True) -> str:
    """Return the rows as CSV with the columns `names`. A missing cell is empty."""
    lines = [_format_line(row.get(name) for name in names) for row in rows]
    if header:
        lines.insert(0, _format_line(names))
    return "".join(lines)


def column_names(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """List the names that any of the rows has, in the order in which they first appear."""
    return list(dict.fromkeys(name for row in rows for name in row))


def _format_line(cells: Iterable[Any]) -> str:
    file = io.StringIO()
    # The writer quotes a cell for the characters of its own line end only, so it is given both.
    csv.writer(file, lineterminator="\r\n").writerow(map(_escape_cell, cells))
    return file.getvalue().removesuffix("\r\n") + "\n"


def _escape_cell(cell: Any) -> Any:
    """Return a list or a dict as JSON, and put an apostrophe before what would run as a formula."""
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
