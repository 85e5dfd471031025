"""Whether a table has a header, and where. Taking a row of data for one would lose it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

from shoestring.errors import InputError
from shoestring.readers.context import Damage, Reading, UnclearError
from shoestring.readers.fields import LIKELY, SAMPLE_ROWS, plain
from shoestring.readers.kinds import suffix_of
from shoestring.readers.places import Place, Record

Cells = tuple[Place, list[str]]  # where a row stands, and its cells
MOST_TITLE_ROWS = 20
INDEX_COLUMN = "Unnamed: 0"  # the name that pandas gives to its index when it reads it back

_SNIFFED_LINES = 50
_TABBED_SHARE = 0.9  # of the lines of a table without a header, which have as many tabs
_LONGEST_NAME = 40  # characters
_MOST_SPACES_IN_NAME = 3
_LONGEST_HEADER = 1000  # characters, past which a line or a cell is not compared with names
_NUMBER_OR_DATE = re.compile(r"[-+\d.,:/ ]+")
_WORDS = re.compile(r"(?i)(?!n/?an?$|none$|null$)[^\W\d]\D*")  # and no mark of a missing number
_HOW_TO_CHANGE = "(set data.header to change that)"


def find_known_names(row: Sequence[str], reading: Reading) -> list[int]:
    """Return the positions of the cells that are a usual or a given name of a column."""
    known = set(reading.columns)
    if reading.settings.text_field:
        known.add(plain(reading.settings.text_field))
    else:
        known.update(LIKELY)
    return [
        position
        for position, cell in enumerate(row)
        if _as_name(cell[:_LONGEST_HEADER]) in known and not cell.isdigit()
    ]


def looks_like_a_table(start: str, kind: str | None, name: str, reading: Reading) -> bool:
    """Tell whether a file is a table though its name does not say so, as in "Unicode Text"."""
    if kind and suffix_of(name) != "txt":
        return False
    lines = [line for line in start.split("\n", _SNIFFED_LINES)[:_SNIFFED_LINES] if line.strip()]
    if not lines:
        return False
    separators = "\t" if kind else "[,\t;|]"
    cells = [cell.strip('"') for cell in re.split(separators, lines[0][:_LONGEST_HEADER])]
    has_header = len(cells) > 1 and bool(find_known_names(cells, reading))
    is_table = has_header or (reading.wants_rows and _are_evenly_tabbed(lines))
    if is_table:
        reading.note("Read as a table", name)
    return is_table


def _are_evenly_tabbed(lines: list[str]) -> bool:
    """Tell whether nearly all of three or more lines have the same number of tabs, and not 0."""
    [(tabs, count)] = Counter(line.strip().count("\t") for line in lines).most_common(1)
    return len(lines) > 2 and tabs > 0 and count > _TABBED_SHARE * len(lines)


def is_blank(row: Sequence[str]) -> bool:
    return not any(map(str.strip, row))


def name_cells(rows: Iterator[Cells], damage: Damage, reading: Reading) -> Iterator[Record]:
    """Yield each row of a table's body, with its cells under the names of their columns."""
    sample, filled = _take_sample(rows)
    if not filled:
        for place, _ in _keep_inner_blank_lines(iter(sample)):
            yield place, {"1": ""}
        return
    filled_rows = [sample[position][1] for position in filled]
    top, has_header = _find_header(filled_rows, damage.name, reading)
    top_place, top_row = sample[filled[top]]
    body_start = 0
    if top:
        reading.note("Passed over the title rows above", top_place)
        body_start = filled[top - 1] + 1
    if has_header:
        body_start = filled[top] + 1
        names = _name_columns(top_row, top_place, reading)
    else:
        width = max(len(top_row), _find_usual_width(filled_rows))
        names = [str(number) for number in range(1, width + 1)]
    body: Iterator[Cells] = chain(sample[body_start:], rows)
    if len(names) > 1:
        body = ((place, row) for place, row in body if len(row) > 1 or not is_blank(row))
    elif _is_double_spaced(sample, filled):
        body = ((place, row) for place, row in body if row)
    else:
        body = _keep_inner_blank_lines(body)
    # A lone name that comes again may be a text, which must get its result.
    may_repeat = has_header and (len(names) > 1 or not reading.must_match)
    yield from _read_body(body, names, top_row if may_repeat else None, damage, reading)


def _read_body(
    body: Iterator[Cells],
    names: list[str],
    header: list[str] | None,
    damage: Damage,
    reading: Reading,
) -> Iterator[Record]:
    """Yield the rows as objects. Joined files repeat their `header`, perhaps in another order."""
    spellings = {plain(name): name for name in names}
    header_names = _collect_names(header or [])
    for place, row in body:
        if not is_blank(row[len(names) :]):
            cause = f"it has {len(row)} cells for {len(names)} columns, so text may lack its quotes"
            damage.add(place, cause)
        elif header is None or not _repeats_header(row, header_names):
            yield place, dict(zip(names, row, strict=False))
        elif reading.must_match:
            damage.add(place, "it repeats the header")
        else:
            reading.note("Passed over a repeated header at", place)
            names = [
                spellings.get(_as_name(cell)) or _name_unnamed(number, reading)
                for number, cell in enumerate(row, 1)
            ]


def _take_sample(rows: Iterator[Cells]) -> tuple[list[Cells], list[int]]:
    """Take the first rows, and list the positions of those that show what the columns hold."""
    sample: list[Cells] = []
    filled: list[int] = []
    for position, (place, row) in enumerate(rows):
        sample.append((place, row))
        if not is_blank(row):
            filled.append(position)
        if len(filled) == SAMPLE_ROWS:
            break
    return sample, filled


def _is_double_spaced(sample: list[Cells], filled: list[int]) -> bool:
    """Tell whether an empty line stands before every filled row but the first."""
    return len(filled) > 2 and all(not sample[position - 1][1] for position in filled[1:])


def _keep_inner_blank_lines(rows: Iterator[Cells]) -> Iterator[Cells]:
    """Make an empty cell of each blank line between rows: so a spreadsheet writes a lone column."""
    waiting: list[Cells] = []
    for place, row in rows:
        if row:
            yield from waiting
            waiting.clear()
            yield place, row
        else:
            waiting.append((place, [""]))


def _name_columns(header: list[str], place: Place, reading: Reading) -> list[str]:
    """Return the names of the columns under a header, and refuse two of the same known name."""
    names = [cell.strip() or _name_unnamed(n, reading) for n, cell in enumerate(header, 1)]
    plain_names = [plain(name) for name in names]
    for position in find_known_names(names, reading):
        if plain_names.count(plain_names[position]) > 1:
            raise InputError(f"{place}: two columns are '{plain_names[position]}'. Rename one.")
    if reading.rules.numbers_repeated_columns:
        _number_repeated_names(names, place, reading)
    return names


def _name_unnamed(number: int, reading: Reading) -> str:
    """Return the name for an empty cell of a header: its number, unless it is pandas' index."""
    if number == 1 and reading.rules.names_index_column:
        return INDEX_COLUMN
    return str(number)


def _number_repeated_names(names: list[str], place: Place, reading: Reading) -> None:
    """Rename a second `note` to `note.1`, as pandas does."""
    for position, name in enumerate(names):
        if name not in names[:position]:
            continue
        number = 1
        while f"{name}.{number}" in names:
            number += 1
        names[position] = f"{name}.{number}"
        reading.note("Numbered a repeated column name in", f"{place} ({names[position]})")


def _find_usual_width(rows: list[list[str]]) -> int:
    return Counter(map(len, rows)).most_common(1)[0][0]


def _find_header(rows: list[list[str]], name: str, reading: Reading) -> tuple[int, bool]:
    """Return the position of the first row after any titles, and whether it is a header."""
    asked = reading.settings.header
    if asked is not False:
        named = _find_row_of_known_names(rows, name, reading)
        if named is not None:
            return named, True
    top = _find_first_full_row(rows)
    if reading.rules.names_index_column and _heads_an_index(rows):
        top = 0
    # Without a header, what looks like a title may as well be a row that lacks a cell.
    first_of_data = 0 if reading.must_match else top
    if asked:
        return top, True
    if asked is False:
        return first_of_data, False
    below = rows[top + 1 :]
    if below and _counts_from_zero(rows[top]):
        return top + 1, False
    if not _looks_like_a_header(top, rows, reading):
        reading.note(f"Found no header row {_HOW_TO_CHANGE}, so columns go by number, in", name)
        return first_of_data, False
    lookalikes = [row for row in below if _could_be_names(row)]
    if len(lookalikes) >= len(below) / 2:
        _require_no_guess(rows[top], name, reading)
    shown = _show_row(rows[top])
    reading.note(f"Took a row for the header {_HOW_TO_CHANGE} in", f"{name} ({shown})")
    return top, True


def _find_row_of_known_names(rows: list[list[str]], name: str, reading: Reading) -> int | None:
    """Return the position of a header that has a usual or a given name, if there is one."""
    fewest_cells = min(2, _find_usual_width(rows))
    for top, row in enumerate(rows[:MOST_TITLE_ROWS]):
        # A label can be a usual name too, such as "question". But labels recur.
        if all(_recurs_below(top, column, rows) for column in find_known_names(row, reading)):
            continue
        if len(row) < fewest_cells or (top > 0 and not _could_be_names(row)):
            continue
        if any(_count_filled(above) >= _count_filled(row) for above in rows[:top]):
            _require_no_guess(row, name, reading)  # the rows above look like data
        return top
    return None


def _find_first_full_row(rows: list[list[str]]) -> int:
    """Return the position of the first row that is too wide and too full to be a title."""
    width = _find_usual_width(rows)
    for position, row in enumerate(rows[:MOST_TITLE_ROWS]):
        cells = [cell for cell in row if cell]
        if len(row) >= width and len(cells) >= min(2, width):
            return position
    return 0


def _heads_an_index(rows: list[list[str]]) -> bool:
    """Tell whether the first row is pandas' header, whose first cell is empty above the index."""
    first, *below = rows
    if first[0] or len(first) != _find_usual_width(rows):
        return False
    return bool(below) and all(row[0].isdigit() for row in below)


def _counts_from_zero(row: list[str]) -> bool:
    """Tell whether a row is 0, 1, 2, ..., which pandas writes above columns without names."""
    cells = [cell for cell in row if cell]
    return cells == [str(number) for number in range(len(cells))]


def _looks_like_a_header(top: int, rows: list[list[str]], reading: Reading) -> bool:
    """Tell whether the row at `top`, which has no known name, differs from data as headers do."""
    row = rows[top]
    if not _could_be_names(row) and not _heads_numbers(row, rows[top + 1 :]):
        return False
    if any(_recurs_below(top, column, rows) for column in range(len(row))):
        return False
    if _find_usual_width(rows) == 1 and " " in row[0].strip():
        # A short text cannot be told from a name of several words.
        return bool(find_known_names(row[0].split(), reading))
    return True


def _count_filled(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def _show_row(row: list[str]) -> str:
    """Return the start of a row, for a message."""
    return ", ".join(row)[:80]


def _require_no_guess(row: list[str], name: str, reading: Reading) -> None:
    """Refuse a doubtful header where a wrong guess would give every result to another row."""
    if reading.must_match and reading.settings.header is None:
        raise UnclearError(
            f"In {name} it is unclear whether '{_show_row(row)}' is the header or a row. Say "
            "which: --set data.header=true, or --set data.header=false."
        )


def _heads_numbers(row: list[str], below: list[list[str]]) -> bool:
    """Tell whether words stand above a column of numbers or dates.

    That marks a header, even one of questions that are as long as sentences.
    """
    if len(below) <= 2:
        return False
    for column, cell in enumerate(row):
        if _WORDS.fullmatch(cell.strip()) and all(_has_number(other, column) for other in below):
            return True
    return False


def _has_number(row: list[str], column: int) -> bool:
    return column < len(row) and bool(_NUMBER_OR_DATE.fullmatch(row[column]))


def _recurs_below(top: int, column: int, rows: list[list[str]]) -> bool:
    """Tell whether a cell of the row at `top` comes again in its column, as data would."""
    cell = rows[top][column]
    if not cell.strip():
        return False
    names = _collect_names(rows[top])
    return any(
        column < len(row) and row[column] == cell and not _repeats_header(row, names)
        for row in rows[top + 1 :]
    )


def _repeats_header(row: list[str], header_names: set[str]) -> bool:
    """Tell whether a row has the names of the header, in any order and letter case."""
    is_short = all(len(cell) < _LONGEST_HEADER for cell in row)
    return is_short and _collect_names(row) == header_names


def _collect_names(row: list[str]) -> set[str]:
    """Return the cells as names, less the empty ones and the numbers."""
    return {name for name in map(_as_name, row) if name and not name.isdigit()}


def _as_name(cell: str) -> str:
    """Return a cell in the form in which names are compared. A joined file may keep its mark."""
    return plain(cell.lstrip("\ufeff"))


def _could_be_names(row: list[str]) -> bool:
    """Tell whether no cell of a row is a sentence, a number or a date."""
    for cell in row:
        is_long = len(cell) > _LONGEST_NAME or cell.count(" ") > _MOST_SPACES_IN_NAME
        if is_long or cell.endswith((".", "!", "。")) or _NUMBER_OR_DATE.fullmatch(cell.strip()):
            return False
    return True
