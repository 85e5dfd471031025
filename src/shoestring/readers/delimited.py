"""The cells of CSV and its relatives, and of spreadsheets."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from shoestring.readers import limits
from shoestring.readers.context import Damage, Reading, UnreadableError
from shoestring.readers.headers import MOST_TITLE_ROWS, Cells, find_known_names, is_blank
from shoestring.readers.places import Place
from shoestring.readers.text import read_lines
from shoestring.utils.global_state import raise_csv_field_limit
from shoestring.utils.plugins import require

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # for a single column, whose commas belong to the text
_DECLARATION = re.compile(r'"?sep=(.)"?\s*\n', re.IGNORECASE)  # a first line that Excel obeys
# A cell that only a writer which quotes would leave: an empty one, or one of several lines.
_QUOTED_CELL = re.compile(r'^"(?:(?:[^"\n]|"")*+\n(?:[^"]|"")*+)?"$', re.MULTILINE)
_CODE_FENCE = re.compile(r"```\w*\s*$", re.MULTILINE)  # around a table copied from Markdown
_SAMPLE_LINES = 500
_LONGEST_HEADER = 300  # characters


class _Dialect(NamedTuple):
    """A way to write a table."""

    separator: str
    has_quoting: bool  # otherwise a quotation mark is text like any other
    is_padded: bool  # with a space after each separator


class _Merit(NamedTuple):
    """How good a table a dialect makes of some lines. The earlier fields decide."""

    has_header: bool
    has_columns: bool
    fitting_share: float  # of the rows, which have as many cells as there are columns
    suits_quotes: bool
    width: int


def read_csv(text: IO[str], start: str, damage: Damage, reading: Reading) -> Iterator[Cells]:
    """Yield the cells of each row, in the dialect under which `start` makes the best table."""
    raise_csv_field_limit(limits.LONGEST_RECORD)
    declared = _DECLARATION.match(start)
    sample = re.findall(".*\n|.+", start)[:_SAMPLE_LINES]
    separators = _SEPARATORS
    if declared:
        sample = sample[1:]
        separators = declared[1]
    dialect = _choose_dialect(sample, separators, start, reading)
    is_fenced = reading.rules.skips_code_fences and _CODE_FENCE.match(start)
    for first_line, last_line, row in _parse_rows(read_lines(text, damage.name), dialect):
        place = Place(damage.name, first_line)
        if isinstance(row, csv.Error):
            if "field limit" in str(row):
                raise limits.too_long(place)
            damage.add(place, "a quotation mark is out of place", last_line - first_line + 1)
        elif declared and first_line == 1:
            continue
        elif is_fenced and len(row) == 1 and _CODE_FENCE.fullmatch(row[0]):
            reading.note("Passed over a Markdown code fence at", place)
        elif reading.must_match or not is_blank(row):
            yield place, row


def _choose_dialect(sample: list[str], separators: str, start: str, reading: Reading) -> _Dialect:
    """Return the dialect of the greatest merit. Of equal ones, the commoner is taken."""
    heeds_quotes = reading.rules.keeps_quoted_lines_together and not reading.bare_quotes
    has_quoted_cells = heeds_quotes and _QUOTED_CELL.search(start)
    merits: dict[_Dialect, _Merit] = {}
    for separator in separators + _NO_SEPARATOR:
        quoted = _Dialect(separator, has_quoting=True, is_padded=_is_padded(sample, separator))
        merits[quoted] = _judge_dialect(quoted, sample, reading)
        if separator in ("\t", _NO_SEPARATOR):
            bare = quoted._replace(has_quoting=False)
            merit = _judge_dialect(bare, sample, reading)
            # A single column of bare lines would make several rows of one quoted cell.
            if merit.has_columns or not has_quoted_cells:
                merits[bare] = merit
    return max(merits, key=merits.__getitem__)


def _parse_rows(
    lines: Iterable[str], dialect: _Dialect
) -> Iterator[tuple[int, int, list[str] | csv.Error]]:
    """Yield the numbers of each row's first and last lines, and its cells or its error."""
    reader = csv.reader(
        lines,
        delimiter=dialect.separator,
        quoting=csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE,
        skipinitialspace=dialect.is_padded,
        strict=True,
    )
    while True:
        first_line = reader.line_num + 1
        try:
            row = next(reader)
            yield first_line, reader.line_num, row
        except StopIteration:
            return
        except csv.Error as error:
            yield first_line, reader.line_num, error


def _is_padded(sample: list[str], separator: str) -> bool:
    """Tell whether a space follows every separator in the header, as in `id, text`."""
    top = next((line for line in sample if separator in line), "")
    return top.count(separator) == top.count(f"{separator} ") > 0 and len(top) < _LONGEST_HEADER


def _judge_dialect(dialect: _Dialect, sample: list[str], reading: Reading) -> _Merit:
    rows: list[list[str]] = []  # in which a broken one has no cells
    for _, _, row in _parse_rows(sample, dialect):
        if isinstance(row, csv.Error):
            rows.append([])
        elif not is_blank(row):
            rows.append(row)
    if len(rows) > 1 and not rows[-1]:
        rows.pop()  # the sample may end inside a quoted cell
    widths = Counter(len(row) for row in rows or [[]])
    header = next((row for row in rows[:MOST_TITLE_ROWS] if find_known_names(row, reading)), None)
    width = max(widths, key=lambda width: (width > 0, widths[width]))
    if header:
        width = len(header)
    fitting_share = widths[width] / widths.total()
    return _Merit(
        has_header=bool(header),
        has_columns=width > 1 and fitting_share > 0.5,
        fitting_share=fitting_share,
        suits_quotes=dialect.has_quoting != _has_bare_quotes(sample, dialect.separator, reading),
        width=width,
    )


def _has_bare_quotes(sample: list[str], separator: str, reading: Reading) -> bool:
    """Tell whether quotation marks stand in the lines as plain text.

    A writer that quotes would have wrapped any cell with a quotation mark, and doubled that.
    """
    inside_cell = re.compile(f'(^|[{separator}])[^"{separator}][^{separator}]*"')
    if not any(inside_cell.search(line) for line in sample):
        return False
    return reading.bare_quotes or not any('""' in line for line in sample)


def read_sheet(file: IO[bytes], name: str, reading: Reading) -> Iterator[Cells]:
    """Yield the cells of each row of a workbook's training sheet, or else of its longest."""
    require(name, "python_calamine", error=UnreadableError)
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(file)
        every = [book.get_sheet_by_name(each, load_merged_cells=False) for each in book.sheet_names]
        sheets = [sheet for sheet in every if sheet.height]
    except CalamineError as error:
        raise UnreadableError(f"Cannot read {name}: {error}. Repair it.") from error
    if not sheets:
        return
    chosen = max(sheets, key=lambda sheet: ("train" in sheet.name.lower(), sheet.height))
    if len(sheets) > 1:
        reading.note("Read only one sheet of", f"{name} ({chosen.name})")
    for number, row in enumerate(chosen.iter_rows(), 1):
        cells = [_format_cell(cell) for cell in row]
        if reading.must_match or any(cells):
            yield Place(name, number, "row"), cells


def _format_cell(cell: Any) -> str:
    """Return a cell as a spreadsheet shows it: 1.0 as 1, and to 15 digits."""
    if isinstance(cell, float):
        return f"{cell:.15g}"
    return str(cell)
