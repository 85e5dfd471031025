"""Whether a table has a header, and where. Taking a row of data for one would lose it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

from shoestring.errors import InputError
from shoestring.readers.context import Damage, Reading, Record, UnclearError
from shoestring.readers.fields import LIKELY, SAMPLE_ROWS, plain
from shoestring.readers.kinds import suffix_of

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


def is_blank(row: Sequence[str]) -> bool:
    return not any(map(str.strip, row))


def under_header(rows: Iterator[Cells], damage: Damage, reading: Reading) -> Iterator[Record]:
    """Give the cells of each row the names of their columns."""
    sample, filled = _take_sample(rows)
    if not filled:
        yield from ((place, {"1": ""}) for place, _ in _blank_lines_as_cells(iter(sample)))
        return
    texts = [sample[position][1] for position in filled]
    top, has_header = _find_header(texts, damage.name, reading)
    place, first = sample[filled[top]]
    if top:
        reading.note("Passed over the title rows above", f"{damage.name}, {place}")
    if has_header:
        start, header = filled[top] + 1, first
    else:
        start = filled[top - 1] + 1 if top else 0
        header = [""] * max(len(first), _usual_width(texts))
    names = _name_columns(header, f"{damage.name}, {place}", reading)
    spelt = {plain(name): name for name in names}
    body: Iterator[Cells] = chain(sample[start:], rows)
    if len(names) > 1:
        body = ((place, row) for place, row in body if len(row) > 1 or not is_blank(row))
    elif len(filled) > 2 and all(not sample[position - 1][1] for position in filled[1:]):
        body = ((place, row) for place, row in body if row)  # the file is double-spaced
    else:
        body = _blank_lines_as_cells(body)
    # Joined files repeat their header, perhaps in another order. A lone name may be a text.
    may_repeat = has_header and (len(names) > 1 or not reading.must_match)
    for place, row in body:
        if not is_blank(row[len(names) :]):
            cause = f"it has {len(row)} cells for {len(names)} columns, so text may lack its quotes"
            damage.add(place, cause)
        elif not (may_repeat and _repeats(row, first)):
            yield place, dict(zip(names, row, strict=False))
        elif reading.must_match:
            damage.add(place, "it repeats the header")
        else:
            reading.note("Passed over a repeated header at", f"{damage.name}, {place}")
            names = [spelt.get(_name(cell), str(n)) for n, cell in enumerate(row, 1)]


def _take_sample(rows: Iterator[Cells]) -> tuple[list[Cells], list[int]]:
    """Take the first rows, and list the positions of those that show what the columns hold."""
    sample: list[Cells] = []
    filled: list[int] = []
    for position, row in enumerate(rows):
        sample.append(row)
        if not is_blank(row[1]):
            filled.append(position)
        if len(filled) == SAMPLE_ROWS:
            break
    return sample, filled


def _blank_lines_as_cells(rows: Iterator[Cells]) -> Iterator[Cells]:
    """Keep the blank lines between rows: so a spreadsheet writes a lone column's empty cells."""
    waiting: list[Cells] = []
    for place, row in rows:
        if row:
            yield from waiting
            waiting.clear()
            yield place, row
        else:
            waiting.append((place, [""]))


def _name_columns(header: list[str], place: str, reading: Reading) -> list[str]:
    """A column without a name goes by its number. A second `note` is `note.1`, as in pandas."""
    names = [cell.strip() or str(n) for n, cell in enumerate(header, 1)]
    plains = [*map(plain, names)]
    for twice in (plains[n] for n in names_a_column(names, reading) if plains.count(plains[n]) > 1):
        raise InputError(f"{place}: two columns are '{twice}'. Rename one.")
    if reading.settings.rules == 1:
        return names
    for position, name in enumerate(names):
        if name not in names[:position]:
            continue
        number = 1
        while f"{name}.{number}" in names:
            number += 1
        names[position] = f"{name}.{number}"
        reading.note("Numbered a repeated column name in", f"{place} ({names[position]})")
    return names


def _usual_width(rows: list[list[str]]) -> int:
    return Counter(map(len, rows)).most_common(1)[0][0]


def _find_header(rows: list[list[str]], name: str, reading: Reading) -> tuple[int, bool]:
    """The first row after any titles, and whether it is a header."""
    asked, usual = reading.settings.header, _usual_width(rows)
    for top, row in enumerate(rows[:_MOST_TITLE_ROWS] if asked is not False else ()):
        # A label can be a usual name too, such as "question". But labels recur.
        is_named = any(not _recurs(top, n, rows) for n in names_a_column(row, reading))
        if is_named and len(row) >= min(2, usual) and (not top or all(map(_could_be_a_name, row))):
            if any(_count_filled(above) >= _count_filled(row) for above in rows[:top]):
                _require_no_guess(row, name, reading)  # the rows above look like data
            return top, True
    full = (
        n
        for n, row in enumerate(rows)
        if len(row) >= usual and sum(map(bool, row)) >= min(2, usual)
    )
    top = next(full, 0)
    top, row = (top, rows[top]) if top < _MOST_TITLE_ROWS else (0, rows[0])
    # Without a header, what looks like a title may as well be a row that lacks a cell.
    first_of_data = 0 if reading.must_match else top
    if asked is not None:
        return (top, True) if asked else (first_of_data, False)
    below = rows[top + 1 :]
    if below and (cells := [*filter(None, row)]) == [*map(str, range(len(cells)))]:
        return top + 1, False  # as pandas numbers columns that have no names
    is_header = all(map(_could_be_a_name, row)) or _heads_numbers(row, below)
    is_header &= not any(_recurs(top, n, rows) for n in range(len(row)))
    if usual == 1:  # a short text cannot be told from a name of several words
        is_header &= " " not in row[0].strip() or bool(names_a_column(row[0].split(), reading))
    if not is_header:
        reading.note(f"Found no header row {_SET}, so columns go by number, in", name)
        return first_of_data, False
    if 2 * sum(all(map(_could_be_a_name, other)) for other in below) >= len(below):
        _require_no_guess(row, name, reading)  # the other rows would pass for a header too
    reading.note(f"Took a row for the header {_SET} in", f"{name} ({', '.join(row)[:80]})")
    return top, True


def _count_filled(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def _require_no_guess(row: list[str], name: str, reading: Reading) -> None:
    """Refuse a doubtful header where a wrong guess would give every result to another row."""
    if reading.must_match and reading.settings.header is None:
        raise UnclearError(
            f"In {name} it is unclear whether '{', '.join(row)[:80]}' is the header or a row. Say "
            "which: --set data.header=true, or --set data.header=false."
        )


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
