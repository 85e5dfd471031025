"""CSV and its relatives, with whatever separator, title rows and empty rows they came with."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from shoestring.data.reading.context import LONGEST_RECORD, Damage, Reading, too_long
from shoestring.data.reading.decoding import lines
from shoestring.data.reading.fields import LIKELY, Document, Record, plain, read_records
from shoestring.errors import InputError
from shoestring.utils.global_state import raise_csv_field_limit

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # for a single column, whose commas belong to the text
_SAMPLE_LINES, _SAMPLE_CHARACTERS, _MOST_TITLE_ROWS = 500, 1_000_000, 20


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool = True
    padded: bool = False

    def rows(self, source: Iterable[str]) -> Iterator[tuple[int, int, list[str] | csv.Error]]:
        """Each row that is not empty, after its first and last line numbers."""
        reader = csv.reader(
            source,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=True,
        )
        while True:
            first = reader.line_num + 1
            try:
                if any(map(str.strip, row := next(reader))):
                    yield first, reader.line_num, row
            except StopIteration:
                return
            except csv.Error as error:
                yield first, reader.line_num, error


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    names: list[str]
    first_line: int  # of the header, or of the data if there is none
    has_header: bool
    merit: tuple[float, ...]


def looks_like_a_table(
    head: str, separators: str = _SEPARATORS, more: tuple[str, ...] = ()
) -> bool:
    """For input without a telling name: is the first line a header with a column for text?"""
    cells = re.split(f"[{separators}]", head[:1000].partition("\n")[0])
    return len(cells) > 1 and any(plain(cell.strip('"')) in LIKELY + more for cell in cells)


def read_table(chunks: Iterable[str], name: str, reading: Reading) -> Iterator[Document]:
    raise_csv_field_limit(LONGEST_RECORD)
    source, sample, size = lines(chunks, name), [], 0
    for line in islice(source, _SAMPLE_LINES):
        sample.append(line)
        if (size := size + len(line)) > _SAMPLE_CHARACTERS and len(sample) > 1:
            break
    if not any(map(str.strip, sample)):
        return iter(())
    layout, damage = _find_layout(sample, name, reading), Damage(name, reading)
    return read_records(_records(chain(sample, source), layout, damage), damage, reading)


def _records(source: Iterable[str], layout: Layout, damage: Damage) -> Iterator[Record]:
    names, spelt = layout.names, {plain(name): name for name in layout.names}
    header = {name for name in spelt if not name.isdigit()}
    for first, last, row in layout.dialect.rows(source):
        place = f"line {first}"
        if first < layout.first_line:
            continue
        if isinstance(row, csv.Error):
            if "field limit" in str(row):
                raise too_long(f"{damage.name}, {place}")
            damage.add(place, "a quotation mark is unclosed or out of place", last - first + 1)
        elif any(map(str.strip, row[len(names) :])):
            cause = f"it has {len(row)} cells for {len(names)} columns, so text may lack its quotes"
            damage.add(place, cause)
        elif layout.has_header and _is_header(row, header):  # joined files repeat it
            names = [spelt.get(_name(cell), str(n)) for n, cell in enumerate(row, 1)]
        else:
            yield place, dict(zip(names, row, strict=False))


def _is_header(row: list[str], header: set[str]) -> bool:
    """Its columns may come in another order."""
    if any(len(cell) > 999 for cell in row):
        return False
    return {name for name in map(_name, row) if name and not name.isdigit()} == header


def _name(cell: str) -> str:
    return plain(cell.lstrip("\ufeff"))


def _find_layout(sample: list[str], name: str, reading: Reading) -> Layout:
    declared = re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.IGNORECASE)
    wanted = [plain(reading.settings.text_field)] if reading.settings.text_field else [*LIKELY]
    wanted += reading.columns
    layouts = [
        layout
        for separator in (declared[1] if declared else _SEPARATORS) + _NO_SEPARATOR
        for quoted in (True, False)
        if quoted or separator in ("\t", _NO_SEPARATOR)
        if (layout := _try(sample, separator, quoted, wanted, reading.bare_quotes))
    ]
    if not layouts:
        raise InputError(
            f"{name} has no header row that can be found. Add one, with a column `text`."
        )
    layout = max(layouts, key=lambda layout: layout.merit)
    plains = [*map(plain, layout.names)]
    if twice := [column for column in wanted if plains.count(column) > 1]:
        raise InputError(
            f"{name}, line {layout.first_line}: two columns are '{twice[0]}'. Rename one."
        )
    if not layout.has_header:
        reading.note("Found no header row, so columns go by number, in", name)
    above = sample[1 if declared else 0 : layout.first_line - 1]
    if any(line.strip(_SEPARATORS + " \n") for line in above):
        reading.note("Passed over the title rows above", f"{name}, line {layout.first_line}")
    return layout


def _try(
    sample: list[str], separator: str, quoted: bool, wanted: Iterable[str], likely_bare: bool
) -> Layout | None:
    """How the sample reads in one dialect, and how well."""
    top = next((line for line in sample if separator in line), "")
    padded = top.count(separator) == top.count(f"{separator} ") > 0 and len(top) < 300
    dialect = Dialect(separator, quoted, padded)
    parsed = list(dialect.rows(sample))
    if parsed and isinstance(parsed[-1][2], csv.Error) and parsed[-1][1] == len(sample):
        parsed.pop()  # the sample may end inside a cell
    rows = [(line, row) for line, _, row in parsed if isinstance(row, list)]
    if not rows:
        return None
    usual = Counter(len(row) for _, row in rows).most_common(1)[0][0]
    usual = max(usual, 1 if separator == _NO_SEPARATOR else 2)
    tops = rows[:_MOST_TITLE_ROWS]
    named = [(line, row) for line, row in tops if set(wanted) & {plain(c[:99]) for c in row}]
    named = [(line, row) for line, row in named if len(row) >= min(2, usual)]
    full = [
        (line, row)
        for line, row in tops
        if len(row) >= usual and sum(map(bool, row)) >= min(2, usual)
    ]
    if not named and not full:
        return None
    line, cells = (named or full)[0]
    has_header = bool(named) or all(map(_could_be_a_name, cells))
    if not named and separator == _NO_SEPARATOR and not has_header:
        return None
    names = [
        cell.strip() if has_header and cell.strip() else str(n) for n, cell in enumerate(cells, 1)
    ]
    body = [row for first, _, row in parsed if first >= line]
    fitting = sum(isinstance(row, list) and len(row) == len(cells) for row in body) / len(body)
    # A writer that quotes would have wrapped any cell with a quotation mark in it.
    bare_quotes = any(
        re.search(f'(^|{re.escape(separator)})[^"{separator}][^{separator}]*"', text)
        for text in sample
    )
    suits = quoted != (bare_quotes and not any('""' in text for text in sample))
    if likely_bare:
        suits = quoted == (not bare_quotes and any('"' in text for text in sample))
    merit = (bool(named), len(cells) > 1 and fitting > 0.5, fitting, has_header, suits, len(cells))
    return Layout(dialect, names, line, has_header, merit)


def _could_be_a_name(cell: str) -> bool:
    sentence = len(cell) > 40 or cell.count(" ") > 3 or cell.endswith((".", "!", "。"))
    return not sentence and not re.fullmatch(r"[-+\d.,:/ ]+", cell.strip() or "x")
