"""Finding the columns that hold a row's labels, in multi-label classification."""

import re
from collections import defaultdict
from collections.abc import Sequence

from shoestring.readers.fields import LIKELY, is_prose, plain
from shoestring.tables import first_rules
from shoestring.tables.cells import as_text
from shoestring.tables.flags import as_bit, holds_flags, spell_flag
from shoestring.tables.lists import as_list
from shoestring.tables.roles import PAIR, TEXT
from shoestring.tables.schema import ColumnMatch, Role
from shoestring.tables.table import Table

LABEL_NAMES = ("labels", "label", "tags", "categories", "classes", "topics", "genres", "category")
_SERIES_NAMES = (*LABEL_NAMES, "tag", "class", "topic", "genre", "cats")
_IDS = ("id", "idx", "index")
_RANK = re.compile(r"^(primary|secondary|tertiary|main|other|first|second|third)[\W_]*|[\W_]*\d+$")


def find_label_columns(match: ColumnMatch, role: Role) -> list[str]:
    """Return one column that lists labels, a series such as label1 and label2, or yes/no columns.

    Refuse a table that has none of these, or more than one.
    """
    table = match.table
    free = [column for column in match.free if _may_hold_labels(table, column)]
    flags = [column for column in free if holds_flags(table.cells(column))]
    not_texts = [column for column in free if plain(column) not in LIKELY]
    others = [column for column in not_texts if column not in flags]
    choices = [series for series in _group_series(others) if _has_usual_name(series)]
    if not choices:
        choices = [[column] for column in others if any(map(as_list, table.cells(column)))]
    if len(flags) > 1:
        choices.append(_prefer_nested(flags))
    elif not choices:
        choices = [series for series in _group_series(not_texts) if not _holds_text(table, series)]
    return _require_one(match, role, choices)


def _may_hold_labels(table: Table, column: str) -> bool:
    """Tell whether a column has any filled cell, and is not the rows' ids."""
    cells = [spell_flag(cell) for cell in table.cells(column)]
    is_id = plain(column) in _IDS and not (holds_flags(cells) and len(set(cells)) < len(cells))
    return any(cells) and not is_id


def strip_rank(column: str) -> str:
    """Return a column's name without its number or rank: `Tag_2` and `main tag` give `tag`."""
    return _RANK.sub("", plain(column))


def _group_series(columns: Sequence[str]) -> list[list[str]]:
    """Group the columns whose names differ only in a number or a rank."""
    by_stem = defaultdict(list)
    for column in columns:
        by_stem[strip_rank(column) or column].append(column)
    return list(by_stem.values())


def _has_usual_name(series: Sequence[str]) -> bool:
    """Tell whether a column, or a series of them, is named as labels usually are."""
    if len(series) == 1:
        return plain(series[0]) in LABEL_NAMES
    return strip_rank(series[0]) in _SERIES_NAMES


def _holds_text(table: Table, series: Sequence[str]) -> bool:
    """Tell whether a column, or a series of them, is more likely the text than its labels."""
    is_named_pair = len(series) > 1 and plain(series[0]) in (*TEXT.usual, *PAIR.usual)
    return is_named_pair or table.holds_prose(series[0])


def _prefer_nested(flags: Sequence[str]) -> list[str]:
    """Return the flags inside an object such as spaCy's `cats` if there is one, or else all."""
    nested = [column for column in flags if plain(column).rpartition(".")[0] in _SERIES_NAMES]
    return nested or list(flags)


def _require_one(match: ColumnMatch, role: Role, choices: Sequence[list[str]]) -> list[str]:
    """Return the only choice of label columns, or refuse and list the choices."""
    if len(choices) == 1:
        return choices[0]
    problem = "it is unclear which columns hold the labels"
    if choices:
        problem += f", {' or '.join(','.join(columns) for columns in choices)[:600]}"
    raise match.refusal(f"{problem}. It has", role)


def find_by_first_rules(match: ColumnMatch, role: Role) -> list[str]:
    """Return the label columns as `data.rules=1` finds them, with only 0 and 1 as flags."""
    free = {
        column: match.table.cells(column)
        for column in match.free
        if plain(column) not in (*_IDS, *LIKELY)
    }
    bits = {name: [as_bit(x) for x in cells if as_text(x)] for name, cells in free.items()}
    flags = [name for name in free if bits[name] and None not in bits[name]]
    named = [name for name in free if plain(name) in LABEL_NAMES and name not in flags]
    if not named:
        named = [name for name in free if any(map(first_rules.as_list, free[name]))]
    choices = [[name] for name in named]
    if len(flags) > 1:
        choices.append(flags)
    elif not choices:
        choices = [[name] for name in free if not is_prose(free[name])]
    return _require_one(match, role, choices)
