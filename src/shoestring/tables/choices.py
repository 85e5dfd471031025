"""The choices of a multiple-choice question, in the layouts of the well-known question sets."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_lowercase
from typing import Any, NamedTuple

from shoestring.errors import InputError
from shoestring.readers.fields import plain
from shoestring.readers.places import Place, Row
from shoestring.tables.cells import as_label, as_text, read_list
from shoestring.tables.flags import as_bit
from shoestring.tables.lists import as_list
from shoestring.tables.objects import find_parts
from shoestring.tables.table import Table

LIST_COLUMNS = (
    "choices",
    "options",
    "endings",
    "candidates",
    "answers",
    "choice",
    "choices.text",
    "options.text",
    "question.choices",
)
# Objects from each choice to 1 or 0, as in BIG-bench and TruthfulQA.
SCORE_COLUMNS = ("target_scores", "mc1_targets")
# Each list of choices that goes with a list of 1 and 0.
_MARKED_LISTS = {
    "mc1_targets.choices": "mc1_targets.labels",
    "multiple_choice_targets": "multiple_choice_scores",
    "choices": "labels",
}
_ONE_CHOICE = re.compile(
    r"(?P<stem>((mc_)?answer|choice|option|opt|op|ending|solution|sol|candidate)s?[ _.-]?|)"
    r"(?P<key>[a-z]|\d\d?)"
)
_KEY_ORDERS = (ascii_lowercase, [str(n) for n in range(100)], [str(n) for n in range(1, 100)])
_WRONG_CHOICE = re.compile(r"(distractor|(incorrect|wrong)[ _]answer)s?[ _.-]?\d*")
_RIGHT_CHOICE = ("correct_answer", "correct answer", "answer")
_YES_OR_NO = {"false": 0, "no": 0, "true": 1, "yes": 1}
_MMLU_COLUMNS = ["2", "3", "4", "5", "6"]  # of its four choices and its answer
_FEW_ROWS = 20  # among which the last choice may never be right


class Choices(NamedTuple):
    """The choices of one row."""

    place: Place
    texts: list[str]
    keys: Sequence[str] = ()  # what the file calls each, such as "b" or "2"
    answer: int | None = None  # if the layout itself says which is right
    had_empty: bool = False  # wrong choices, as some rows of TruthfulQA have


@dataclass(frozen=True)
class Layout:
    """The columns that hold a table's choices, and the way to read a row's."""

    columns: list[str]
    read: Callable[[Table, list[str], Row], Choices]
    marks_answer: bool = False  # so that it needs no column of answers

    @property
    def is_list(self) -> bool:
        """Tell whether a row's choices stand in one list."""
        return self.read is _read_list

    @property
    def is_yes_or_no(self) -> bool:
        """Tell whether the table has no choices of its own, but answers that mean yes or no."""
        return self.read is _read_yes_or_no


def find_layouts(table: Table, free: Sequence[str]) -> list[Layout]:
    """Return every layout that the `free` columns of a table with a header fit."""
    if marked := _find_marked_list(table) or _find_scores(table):
        return [marked]
    layouts = _find_lists(table, free) + _find_series(table, free)
    if not layouts and (distractors := _find_distractors(table)):
        return [distractors]
    return layouts


def _find_lists(table: Table, free: Sequence[str]) -> list[Layout]:
    """Return a layout for each list of choices, with the list of their names as ARC has it."""
    layouts = []
    for column in table.find_all(LIST_COLUMNS):
        if column in free and any(map(_opens_list, table.cells(column))):
            names = table.find_all([f"{column.partition('.')[0]}.label"])
            layouts.append(Layout([column, *names], _read_list))
    return layouts


def _opens_list(cell: Any) -> bool:
    return isinstance(cell, list) or as_text(cell).startswith(("[", "(", "{", "array("))


def _read_list(table: Table, columns: list[str], row: Row) -> Choices:
    """Read a list of texts, or of objects with a `text` and a `label` or a `value` and a `key`."""
    texts = []
    keys = []
    for item in read_list(table.cell(row, columns[0]), row.place) or []:
        if isinstance(item, dict):
            texts.append(item.get("text", item.get("value")))
            keys.append(item.get("label", item.get("key")))
        else:
            texts.append(item)
    if len(columns) > 1:
        keys = as_list(table.cell(row, columns[1])) or []
    return _check_choices(row.place, texts)._replace(
        keys=[plain(key) for key in keys[: len(texts)]]
    )


def _find_series(table: Table, free: Sequence[str]) -> list[Layout]:
    """Return a layout for each run of columns such as A, B, C or option1, option2."""
    by_stem = defaultdict[str, dict[str, str]](dict)
    for column in free:
        if name := _ONE_CHOICE.fullmatch(plain(column)):
            by_stem[name["stem"]][name["key"]] = column
    runs = []
    for by_key in by_stem.values():
        for order in _KEY_ORDERS:
            run = [by_key[key] for key in takewhile(by_key.__contains__, order)]
            if len(run) > 1:
                runs.append(run)
                break
    # A column without a name goes by its number too, so bare numbers must stand side by side.
    named = [run for run in runs if not run[0].isdigit()]
    runs = named or [run for run in runs if _are_adjacent(run, table)]
    return [Layout(run, _read_series) for run in runs]


def _are_adjacent(columns: list[str], table: Table) -> bool:
    start = table.names.index(columns[0])
    return table.names[start : start + len(columns)] == columns


def _read_series(table: Table, columns: list[str], row: Row) -> Choices:
    """Read a column for each choice, whose name ends with the choice's key."""
    choices = _read_columns(table, columns, row)
    names = [_ONE_CHOICE.fullmatch(plain(column)) for column in columns[: len(choices.texts)]]
    return choices._replace(keys=[name["key"] for name in names if name])


def _read_columns(table: Table, columns: list[str], row: Row) -> Choices:
    """Read a column for each choice. The last ones may be empty, if a question has fewer."""
    cells = [table.cell(row, column) for column in columns]
    while cells and not as_text(cells[-1]):
        cells.pop()
    return _check_choices(row.place, cells)


def _find_distractors(table: Table) -> Layout | None:
    """Return the layout of SciQ: a column with the right choice, and others with wrong ones."""
    right = table.find(_RIGHT_CHOICE)
    wrong = sorted(column for column in table.names if _WRONG_CHOICE.fullmatch(plain(column)))
    if right and wrong:
        return Layout([right, *wrong], _read_distractors, marks_answer=True)
    return None


def _read_distractors(table: Table, columns: list[str], row: Row) -> Choices:
    """Read the right choice, and then the wrong ones, of which one column may hold a list."""
    right, *wrong = (table.cell(row, column) for column in columns)
    if len(wrong) == 1 and plain(columns[1]).endswith("s"):
        wrong = read_list(wrong[0], row.place) or []
    return _check_choices(row.place, [right, *filter(as_text, wrong)])._replace(answer=0)


def _find_marked_list(table: Table) -> Layout | None:
    """Return the layout of a list of choices beside a list that has a 1 for the right one."""
    for names in _MARKED_LISTS.items():
        columns = table.find_all(names)
        if len(columns) < 2:
            continue
        marks = as_list(table.cells(columns[1])[0]) or []
        if len(marks) > 1 and all(mark in (0, 1) for mark in marks):
            return Layout(columns, _read_marked_list, marks_answer=True)
    return None


def _read_marked_list(table: Table, columns: list[str], row: Row) -> Choices:
    texts, marks = (read_list(table.cell(row, column), row.place) or [] for column in columns)
    return _take_marked(row.place, texts, marks)


def _find_scores(table: Table) -> Layout | None:
    """Return the layout of an object from each choice to 1 or 0, which has a column for each."""
    for outer in SCORE_COLUMNS:
        if parts := find_parts(table.names, outer):
            return Layout(list(parts.values()), _read_scores, marks_answer=True)
    return None


def _read_scores(table: Table, columns: list[str], row: Row) -> Choices:
    """Read the choices from a row's own keys, whose letter case may differ from another row's."""
    outer = plain(columns[0].partition(".")[0])
    marks = {text: row.cells[column] for text, column in find_parts(row.cells, outer).items()}
    marks = {text: mark for text, mark in marks.items() if as_text(mark)}
    return _take_marked(row.place, list(marks), list(marks.values()))


def _take_marked(place: Place, texts: list[Any], marks: list[Any]) -> Choices:
    """Return the choices, of which the one marked 1 is right and those marked 0 are wrong."""
    flags = [as_bit(mark) for mark in marks]
    if len(flags) != len(texts) or None in flags or flags.count(True) != 1:
        shown = ", ".join(map(as_label, marks))[:60]
        raise InputError(
            f"{place} has the marks {shown} for {len(texts)} choices. Mark one choice with 1, and "
            "each of the others with 0."
        )
    right = flags.index(True)
    kept = [number for number, text in enumerate(texts) if as_text(text) or number == right]
    choices = _check_choices(place, [texts[number] for number in kept])
    return choices._replace(answer=kept.index(right), had_empty=len(kept) < len(texts))


def find_yes_or_no(table: Table, answers: Sequence[str]) -> Layout | None:
    """Return the layout of BoolQ, if the one column of `answers` says yes or no to a `question`.

    Classes are numbered too, so 1 and 0 count only beside BoolQ's own `passage`.
    """
    if len(answers) != 1 or not table.find(["question"]):
        return None
    known = set(_YES_OR_NO)
    if table.find(["passage"]):
        known |= {"0", "1"}
    values = {as_label(cell).lower() for cell in table.cells(answers[0])} - {""}
    if values and values <= known:
        return Layout(list(answers), _read_yes_or_no, marks_answer=True)
    return None


def _read_yes_or_no(table: Table, columns: list[str], row: Row) -> Choices:
    answer = as_label(require_cell(table, row, columns[0])).lower()
    return Choices(row.place, ["no", "yes"], answer=int(_YES_OR_NO.get(answer, answer)))


def find_unnamed_layout(table: Table, columns: list[str], answer: str) -> Layout | None:
    """Return the layout of MMLU, which has no header, if the answers show that it is one.

    They must be letters that reach the last of the `columns`, or one of those may be no choice.
    """
    letters = {as_text(cell).lower() for cell in table.cells(answer)} - {""}
    keys = list(ascii_lowercase[: len(columns)])
    if len(columns) < 2 or not letters <= set(keys):
        return None
    are_alike = len({table.holds_prose(column) for column in columns}) == 1
    is_like_mmlu = [*columns, answer] == _MMLU_COLUMNS and are_alike
    if keys[-1] in letters or (is_like_mmlu and len(table.rows) <= _FEW_ROWS):
        return Layout(columns, _read_columns)
    return None


def _check_choices(place: Place, cells: list[Any]) -> Choices:
    """Return the cells as choices, or refuse if they are too few or not all texts."""
    if len(cells) < 2 or any(isinstance(cell, dict | list) or not as_text(cell) for cell in cells):
        raise InputError(
            f"{place} needs two or more choices, each a text that is not empty. In one cell of a "
            'table, write them as ["this", "that"].'
        )
    return Choices(place, [str(cell) for cell in cells])


def require_cell(table: Table, row: Row, column: str) -> str:
    """Return a cell as it is written, or refuse one that is empty or holds a list."""
    cell = table.cell(row, column)
    if not as_text(cell):
        raise InputError(f"{row.place}: '{column}' is empty. Fill it in, or remove the row.")
    if isinstance(cell, list):
        raise InputError(f"{row.place}: '{column}' holds a list. Give it a single value.")
    return str(cell)
