"""A table of multiple-choice questions: its schema, and each row's wording and answer."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shoestring.errors import InputError
from shoestring.readers.fields import plain
from shoestring.readers.places import Place, Row
from shoestring.settings.schema import Settings
from shoestring.tables.answer_keys import INDEX_COLUMNS, TEXT_COLUMNS, Conventions, resolve_answers
from shoestring.tables.cells import as_label, as_text, read_raw
from shoestring.tables.choices import (
    LIST_COLUMNS,
    SCORE_COLUMNS,
    Choices,
    Layout,
    find_layouts,
    find_unnamed_layout,
    find_yes_or_no,
    require_cell,
)
from shoestring.tables.objects import spread_objects
from shoestring.tables.schema import ColumnMatch, Role, Schema, match_columns
from shoestring.tables.table import Table
from shoestring.tables.wording import Parts, Wording, word_questions
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_QUESTIONS = (
    "question",
    "question.stem",
    "question_stem",
    "stem",
    "query",
    "prompt",
    "goal",
    "startphrase",
    "asks-for",
)
_QUESTIONS_OR_PASSAGES = ("input", "inputs", "text", "sentence")  # passages beside a question
_PASSAGES = (
    "context",
    "passage",
    "premise",
    "ctx",
    "article",
    "paragraph",
    "story",
    "support",
    "flores_passage",
)
_ANSWERS = (
    "answer",
    "label",
    "gold",
    "target",
    "answerkey",
    "answer_key",
    "cop",
    "correct",
    "correct_answer",
    "correct_answer_id",
    "correct_answer_num",
    "correct_option",
    *INDEX_COLUMNS,
    *TEXT_COLUMNS,
)
# The names of columns that tell about a question, and are no part of it.
_ABOUT_QUESTION = re.compile(
    r"expla|rationale|reason|solution|answer|target|note|comment|title|subject|topic|categor"
    r"|domain|concept|label|type|name|meta|(source|fact\d*)$|\b(exp|cot|src|id|url)\b"
)
_SOCIAL_IQA = ["answera", "answerb", "answerc", "label"]


def _find_question(match: ColumnMatch, role: Role) -> list[str]:
    return match.find_free(_QUESTIONS) or match.find_free(_QUESTIONS_OR_PASSAGES)


def _find_passages(match: ColumnMatch, role: Role) -> list[str]:
    """Return the columns named like a passage, in the order of the file."""
    passages = match.find_free(_PASSAGES)
    if not passages and plain(match.column(QUESTION.name)) in _QUESTIONS:
        passages = list(filter(match.table.holds_prose, match.find_free(_QUESTIONS_OR_PASSAGES)))
    return sorted(passages, key=match.table.names.index)


def _find_answers(match: ColumnMatch, role: Role) -> list[str]:
    return match.find_free(role.usual)


CHOICES = Role("choices", read_raw, LIST_COLUMNS, is_many=True)
ANSWER = Role(
    "answer",
    read_raw,
    _ANSWERS,
    "task.label_field",
    is_optional=True,
    is_many=True,
    find=_find_answers,
)
QUESTION = Role(
    "question",
    read_raw,
    (*_QUESTIONS, *_QUESTIONS_OR_PASSAGES),
    "data.text_field",
    is_optional=True,
    find=_find_question,
)
PASSAGE = Role(
    "passage",
    read_raw,
    (*_PASSAGES, *_QUESTIONS_OR_PASSAGES),
    "task.pair_field",
    is_optional=True,
    is_many=True,
    find=_find_passages,
)
MULTIPLE_CHOICE = Schema(
    (QUESTION, PASSAGE, CHOICES, ANSWER),
    layout=(
        '{"question": "Snow is", "choices": ["red", "white"], "answer": 1}, or a table with the '
        "header question,A,B,C,answer"
    ),
)


def read_multiple_choice(
    file: Path, rows: Sequence[Row], settings: Settings
) -> tuple[list[Wording], list[int]]:
    """Return each row's question as the model reads it, and the index of each right choice."""
    rows = spread_objects(rows, (*LIST_COLUMNS, *SCORE_COLUMNS, "question"))
    match, layout = _match_layout(Table(rows), settings)
    _require_no_lost_text(match)
    choices = [layout.read(match.table, layout.columns, row) for row in rows]
    answers = _read_answers(file, match, layout, choices)
    match.report()
    if short := [own.place for own in choices if own.had_empty]:
        log.warning(
            f"Left out an empty wrong choice of {counted(len(short), 'question')}, the first at "
            f"{short[0]}."
        )
    parts = [_read_parts(match, row, own) for row, own in zip(rows, choices, strict=True)]
    return word_questions(parts, layout.is_yes_or_no), answers


def looks_like_multiple_choice(table: Table) -> bool:
    """Tell whether a table has choices, and an answer among them."""
    layouts = find_layouts(table, table.names)
    return len(layouts) == 1 and (layouts[0].marks_answer or bool(table.find(_ANSWERS)))


def read_labels_beside(file: Path, row_count: int) -> list[tuple[Place, str]] | None:
    """Return the labels in NAME-labels.lst, as PIQA and Social IQa are published, if it exists."""
    beside = find_labels_file(file)
    if not beside.is_file():
        return None
    lines = beside.read_text(encoding="utf-8-sig", errors="replace").rstrip().splitlines()
    if len(lines) != row_count:
        raise InputError(
            f"{beside} has {counted(len(lines), 'label')} for the {counted(row_count, 'row')} of "
            f"{file.name}. Give each row one."
        )
    return [(Place(str(beside), number), line.strip()) for number, line in enumerate(lines, 1)]


def find_labels_file(file: Path) -> Path:
    """Return where a file's labels stand if they are apart: valid-labels.lst for valid.jsonl."""
    return file.with_name(f"{file.name.partition('.')[0]}-labels.lst")


def _match_layout(table: Table, settings: Settings) -> tuple[ColumnMatch, Layout]:
    """Find how a table holds its choices, and then a column for each role."""
    named = {}
    for role in (QUESTION, PASSAGE, ANSWER):
        named[role.name] = table.find_all((role.named_in(settings) or "").split(","))
    free = [name for name in table.names if not any(name in each for each in named.values())]

    found: dict[str, list[str]] = {}  # the columns that follow from the layout, by role
    if all(name.isdigit() for name in table.names):
        layout, found = _find_layout_by_position(table, free, named)
    else:
        layout = _find_layout_by_name(table, free, named[ANSWER.name])
    found[CHOICES.name] = layout.columns
    if layout.marks_answer:
        found[ANSWER.name] = []
    roles = [_fix_columns(role, found.get(role.name)) for role in MULTIPLE_CHOICE.roles]
    schema = replace(MULTIPLE_CHOICE, roles=tuple(roles))
    return match_columns(table.rows, schema, settings), layout


def _fix_columns(role: Role, columns: list[str] | None) -> Role:
    """Return a role that takes these columns unless the user names others. None leaves it."""
    if columns is None:
        return role
    return replace(role, find=lambda match, role: columns)


def _find_layout_by_name(table: Table, free: list[str], answers: list[str]) -> Layout:
    """Return the one layout that the names of the columns fit, or refuse."""
    layouts = find_layouts(table, free)
    if len(layouts) == 1:
        return layouts[0]
    if not layouts and (yes_or_no := find_yes_or_no(table, answers or table.find_all(_ANSWERS))):
        return yes_or_no
    remedy = "Rename the columns to fit."
    if not table.find(QUESTION.usual):
        remedy += " If the first row is no header, add --set data.header=false."
    raise _refuse_choices(table, remedy)


def _find_layout_by_position(
    table: Table, free: list[str], named: dict[str, list[str]]
) -> tuple[Layout, dict[str, list[str]]]:
    """Return the layout of a table without a header, and its question's and answer's columns.

    The question comes first, after any numbers of the rows, and the answer comes last.
    """
    free = [column for column in free if any(map(as_text, table.cells(column)))]
    if free[:1] == ["1"] and all(as_text(cell).isdigit() for cell in table.cells("1")):
        free = free[1:]
    question = named[QUESTION.name] or free[:1]
    answer = named[ANSWER.name] or free[-1:]
    others = [column for column in free if column not in (*question, *answer)]
    layout = answer and find_unnamed_layout(table, others, answer[0])
    if not layout:
        raise _refuse_choices(table, "Add a header row that names the columns.")
    return layout, {QUESTION.name: question, ANSWER.name: answer}


def _refuse_choices(table: Table, remedy: str) -> InputError:
    return InputError(
        f"In {table.file} it is unclear which columns hold the choices: "
        f"{table.describe(table.names)}. {remedy} An accepted layout: {MULTIPLE_CHOICE.layout}"
    )


def _list_context_columns(match: ColumnMatch) -> list[str]:
    """Return the columns of the passages, and then that of the question."""
    return [*match.chosen[PASSAGE.name], *match.chosen[QUESTION.name]]


def _require_no_lost_text(match: ColumnMatch) -> None:
    """Refuse to leave out a column that may be the question or its passage, unless told to."""
    table = match.table
    spare = [name for name in match.free if not _ABOUT_QUESTION.search(_split_words(name))]
    context = _list_context_columns(match)
    if not context and not QUESTION.named_in(match.settings):
        if unknown := [name for name in spare if _holds_words(table, name)]:
            raise match.refusal("no column is known to hold the question", QUESTION, unknown)
        return
    if PASSAGE.named_in(match.settings):
        return
    lost = [
        name for name in spare if table.holds_prose(name) and not _repeats(table, name, context)
    ]
    if lost:
        passages = ",".join([*match.chosen[PASSAGE.name], lost[0]])
        without = ",".join(match.chosen[PASSAGE.name]) or "none"
        raise InputError(
            f"In {table.file} it is unclear whether the model is to read {table.describe(lost)}. "
            f"To put a passage before the question: --set task.pair_field={passages}. To leave "
            f"such columns out: --set task.pair_field={without}."
        )


def _split_words(name: str) -> str:
    return plain(name).replace("_", " ")


def _holds_words(table: Table, column: str) -> bool:
    """Tell whether a column holds running text, or several words in most of its cells."""
    cells = table.cells(column)
    return table.holds_prose(column) or 2 * sum(" " in as_text(cell) for cell in cells) > len(cells)


def _repeats(table: Table, column: str, context: list[str]) -> bool:
    """Tell whether a column is in most rows only a part of the context, as HellaSwag's `ctx_a`."""
    repeats = 0
    for row in table.rows:
        whole = " ".join(as_text(table.cell(row, name)) for name in context)
        if as_text(table.cell(row, column)).casefold() in whole.casefold():
            repeats += 1
    return 2 * repeats > len(table.rows)


def _read_answers(
    file: Path, match: ColumnMatch, layout: Layout, choices: Sequence[Choices]
) -> list[int]:
    """Return the index of each row's right choice: from the layout, a column or a file beside."""
    table = match.table
    columns = match.chosen[ANSWER.name]
    if layout.marks_answer and set(columns) <= set(layout.columns):
        return [own.answer for own in choices if own.answer is not None]
    answers = {name: [_read_answer(table, row, name) for row in table.rows] for name in columns}
    if not answers:
        labels = read_labels_beside(file, len(choices))
        if labels is None:
            raise match.refusal("no column is known to hold the answer", ANSWER, match.free)
        answers = {"label": [label for _, label in labels]}

    first_index = None
    if layout.is_list:
        first_index = 0
    elif [plain(name) for name in (*layout.columns, *answers)] == _SOCIAL_IQA:
        first_index = 1
    return resolve_answers(choices, answers, Conventions(first_index, layout.is_list))


def _read_answer(table: Table, row: Row, column: str) -> str:
    """Return a row's answer as a label. It may stand in a list of one."""
    cell = table.cell(row, column)
    if isinstance(cell, list) and len(cell) == 1:
        return as_label(cell[0])
    return as_label(require_cell(table, row, column))


def _read_parts(match: ColumnMatch, row: Row, choices: Choices) -> Parts:
    """Return a row's passages, question and choices. It may lack a passage, but no question."""
    table = match.table
    passages = []
    for column in match.chosen[PASSAGE.name]:
        cell = table.cell(row, column)
        if isinstance(cell, list):  # of paragraphs
            cell = as_text(cell or None)
        if as_text(cell):
            passages.append(str(cell))
    if question := match.column(QUESTION.name):
        return Parts(passages, require_cell(table, row, question), choices.texts)
    if match.chosen[PASSAGE.name] and not passages:  # which is then all that there is to continue
        require_cell(table, row, match.chosen[PASSAGE.name][-1])
    return Parts(passages, "", choices.texts)
