"""Whether a table has a header, and where. Taking a row of data for one would lose it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from shoestring.data.reading.context import Damage, Reading, Record
from shoestring.data.reading.fields import LIKELY, SAMPLE_ROWS, plain
from shoestring.data.reading.kinds import suffix_of
from shoestring.errors import InputError

Cells = tuple[str, list[str]]  # where a row stands, and its cells
_MOST_TITLE_ROWS = 20
_NUMBER = re.compile(r"[-+\d.,:/ ]+")  # or a date
_SET = "(set data.header to change that)"


def names_a_column(row: Sequence[str], reading: Reading) -> list[int]:
    """The places of the cells that are a usual or a given name."""
    field = reading.settings.text_field
    known = {*([plain(field)] if field else LIKELY), *reading.columns}
    return [n for n, cell in enumerate(row) if _name(cell[:99]) in known and not cell.isdigit()]


def looks_like_a_table(start: str, kind: str | None, name: str, reading: Reading) -> bool:
    """Under a name that does not say so, as a spreadsheet's "Unicode Text" has."""
    if kind and suffix_of(name) != "txt":
        return False
    rows = [line for line in start.split("\n", 50)[:50] if line.strip()]
    cells = re.split("\t" if kind else "[,\t;|]", rows[0][:1000] if rows else "")
    has_header = cells[1:] and names_a_column([cell.strip('"') for cell in cells], reading)
    tabs = Counter(line.strip().count("\t") for line in rows).most_common(1)
    is_tabbed = reading.wants_rows and rows[2:] and tabs[0][0] and tabs[0][1] > 0.9 * len(rows)
    if has_header or is_tabbed:
        reading.note("Read as a table", name)
    return bool(has_header or is_tabbed)


def under_header(rows: Iterator[Cells], damage: Damage, reading: Reading) -> Iterator[Record]:
    if not (sample := [*islice(rows, SAMPLE_ROWS)]):
        return
    top, has_header = _find_header([cells for _, cells in sample], damage.name, reading)
    place, first = sample[top]
    if top:
        reading.note("Passed over the title rows above", f"{damage.name}, {place}")
    names = [(has_header and cell.strip()) or str(n) for n, cell in enumerate(first, 1)]
    plains = [*map(plain, names)]
    for twice in (plains[n] for n in names_a_column(names, reading) if plains.count(plains[n]) > 1):
        raise InputError(f"{damage.name}, {place}: two columns are '{twice}'. Rename one.")
    spelt = dict(zip(plains, names, strict=True))
    for place, row in chain(sample[top + has_header :], rows):
        if any(map(str.strip, row[len(names) :])):
            cause = f"it has {len(row)} cells for {len(names)} columns, so text may lack its quotes"
            damage.add(place, cause)
        elif has_header and _repeats(row, first):  # joined files do, perhaps in another order
            names = [spelt.get(_name(cell), str(n)) for n, cell in enumerate(row, 1)]
        else:
            yield place, dict(zip(names, row, strict=False))


def _find_header(rows: list[list[str]], name: str, reading: Reading) -> tuple[int, bool]:
    """The first row after any titles, and whether it is a header."""
    asked, usual = reading.settings.header, Counter(map(len, rows)).most_common(1)[0][0]
    for top, row in enumerate(rows[:_MOST_TITLE_ROWS] if asked is not False else ()):
        # A label can be a usual name too, such as "question". But labels recur.
        is_named = any(not _recurs(top, n, rows) for n in names_a_column(row, reading))
        if is_named and len(row) >= min(2, usual) and (not top or all(map(_could_be_a_name, row))):
            return top, True
    full = (
        n
        for n, row in enumerate(rows)
        if len(row) >= usual and sum(map(bool, row)) >= min(2, usual)
    )
    top = next(full, 0)
    top, row = (top, rows[top]) if top < _MOST_TITLE_ROWS else (0, rows[0])
    if asked is not None:
        return top, asked
    if rows[top + 1 :] and (cells := [*filter(None, row)]) == [*map(str, range(len(cells)))]:
        return top + 1, False  # as pandas numbers columns that have no names
    is_header = all(map(_could_be_a_name, row)) or _heads_numbers(row, rows[top + 1 :])
    is_header &= not any(_recurs(top, n, rows) for n in range(len(row)))
    if usual == 1:  # a short text cannot be told from a name of several words
        is_header &= " " not in row[0].strip() or bool(names_a_column(row[0].split(), reading))
    if is_header:
        reading.note(f"Took a row for the header {_SET} in", f"{name} ({', '.join(row)[:80]})")
    else:
        reading.note(f"Found no header row {_SET}, so columns go by number, in", name)
    return top, is_header


def _heads_numbers(row: list[str], below: list[list[str]]) -> bool:
    """A word above numbers or dates marks a header, even one of questions as long as sentences."""
    return len(below) > 2 and any(
        all(other[n:] and _NUMBER.fullmatch(other[n]) for other in below)
        for n, cell in enumerate(row)
        if re.fullmatch(r"(?i)(?!n/?an?$|none$|null$)[^\W\d]\D*", cell.strip())
    )


def _recurs(top: int, column: int, rows: list[list[str]]) -> bool:
    cell, below = (
        rows[top][column],
        (row for row in rows[top + 1 :] if not _repeats(row, rows[top])),
    )
    return bool(cell.strip()) and any(row[column : column + 1] == [cell] for row in below)


def _repeats(row: list[str], header: list[str]) -> bool:
    def names(cells: list[str]) -> set[str]:
        return {name for name in map(_name, cells) if name and not name.isdigit()}

    return all(len(cell) < 1000 for cell in row) and names(row) == names(header)


def _name(cell: str) -> str:
    return plain(cell.lstrip("\ufeff"))


def _could_be_a_name(cell: str) -> bool:
    is_sentence = len(cell) > 40 or cell.count(" ") > 3 or cell.endswith((".", "!", "。"))
    return not is_sentence and not _NUMBER.fullmatch(cell.strip())
