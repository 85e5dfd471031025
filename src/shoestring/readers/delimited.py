"""The cells of CSV and its relatives, and of spreadsheets."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, Any

from shoestring.readers import context
from shoestring.readers.context import Damage, Reading, UnreadableError, too_long
from shoestring.readers.headers import Cells, is_blank, names_a_column
from shoestring.readers.text import lines
from shoestring.utils.global_state import raise_csv_field_limit
from shoestring.utils.plugins import require

_NO_SEPARATOR = "\x1f"  # for a single column, whose commas belong to the text
# A cell that only a writer which quotes would leave: an empty one, or one of several lines.
_QUOTED_CELL = re.compile(r'^"(?:(?:[^"\n]|"")*+\n(?:[^"]|"")*+)?"$', re.MULTILINE)


def read_csv(text: IO[str], start: str, damage: Damage, reading: Reading) -> Iterator[Cells]:
    """In the dialect under which its first lines make the best table."""
    raise_csv_field_limit(context.LONGEST_RECORD)
    declared = re.match(r'"?sep=(.)"?\s*\n', start, re.IGNORECASE)
    sample = re.findall(".*\n|.+", start)[bool(declared) : 500]
    dialects = [
        {
            "delimiter": separator,
            "quoting": quoting,
            "skipinitialspace": _is_padded(sample, separator),
        }
        for separator in (declared[1] if declared else ",\t;|") + _NO_SEPARATOR
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE)[: 1 + (separator in "\t\x1f")]
    ]
    if reading.settings.rules > 1 and not reading.bare_quotes and _QUOTED_CELL.search(start):
        dialects.pop()  # a single column of bare lines, which would make several rows of one cell
    dialect = max(dialects, key=lambda dialect: _merit(sample, dialect, reading))
    for first, last, row in _parse(lines(text, damage.name), dialect):
        if "field limit" in str(row if isinstance(row, csv.Error) else ""):
            raise too_long(f"{damage.name}, line {first}")
        if isinstance(row, csv.Error):
            damage.add(f"line {first}", "a quotation mark is out of place", last - first + 1)
        elif first > bool(declared) and (reading.must_match or not is_blank(row)):
            yield f"line {first}", row


def _parse(source: Iterable[str], dialect: dict[str, Any]) -> Iterator[tuple[int, int, Any]]:
    """Each row, or its error, after its first and last line numbers."""
    reader = csv.reader(source, strict=True, **dialect)
    while True:
        first = reader.line_num + 1
        try:
            row = next(reader)
            yield first, reader.line_num, row
        except StopIteration:
            return
        except csv.Error as error:
            yield first, reader.line_num, error


def _is_padded(sample: list[str], separator: str) -> bool:
    top = next((line for line in sample if separator in line), "")
    return top.count(separator) == top.count(f"{separator} ") > 0 and len(top) < 300


def _merit(sample: list[str], dialect: dict[str, Any], reading: Reading) -> tuple[float, ...]:
    parsed: list[list[str]] = []
    for _, _, row in _parse(sample, dialect):
        if isinstance(row, csv.Error):
            parsed.append([])
        elif not is_blank(row):
            parsed.append(row)
    parsed = parsed or [[]]
    widths, mark = (
        Counter(map(len, parsed[:-1] if parsed[1:] and not parsed[-1] else parsed)),
        dialect["delimiter"],
    )
    header = next((row for row in parsed[:20] if names_a_column(row, reading)), None)
    width = len(header) if header else max(widths, key=lambda width: (width > 0, widths[width]))
    fitting = widths[width] / widths.total()
    # A writer that quotes would have wrapped any cell with a quotation mark, and doubled that.
    has_bare = any(re.search(f'(^|[{mark}])[^"{mark}][^{mark}]*"', line) for line in sample)
    is_bare = has_bare and (reading.bare_quotes or not any('""' in line for line in sample))
    suits = is_bare == (dialect["quoting"] == csv.QUOTE_NONE)
    return bool(header), width > 1 and fitting > 0.5, fitting, suits, width


def read_sheet(file: IO[bytes], name: str, reading: Reading) -> Iterator[Cells]:
    require(name, "python_calamine", error=UnreadableError)
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(file)
        every = [book.get_sheet_by_name(each, load_merged_cells=False) for each in book.sheet_names]
        sheets = [sheet for sheet in every if sheet.height]
    except CalamineError as error:
        raise UnreadableError(f"Cannot read {name}: {error}. Repair it.") from error
    if sheets[1:]:
        sheets.sort(key=lambda sheet: ("train" not in sheet.name.lower(), -sheet.height))
        reading.note("Read only one sheet of", f"{name} ({sheets[0].name})")
    for number, row in enumerate(sheets[0].iter_rows() if sheets else (), 1):
        cells = [f"{cell:.15g}" if isinstance(cell, float) else str(cell) for cell in row]
        if reading.must_match or any(cells):
            yield f"row {number}", cells
