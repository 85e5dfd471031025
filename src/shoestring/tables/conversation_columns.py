"""The schema of conversations: a column of turns, or a question and its answer, or both."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from shoestring.errors import InputError
from shoestring.readers.fields import plain
from shoestring.readers.places import Row
from shoestring.tables.cells import read_raw
from shoestring.tables.objects import find_parts
from shoestring.tables.schema import ColumnMatch, Role, Schema, find_usual
from shoestring.tables.table import Table
from shoestring.tables.turns import (
    ALL_TURN_COLUMNS,
    RARER_TURN_COLUMNS,
    TURN_COLUMNS,
    find_role,
    find_turns,
)
from shoestring.tables.verbatim import as_written

_QUESTIONS = (
    "instruction",
    "prompt",
    "question",
    "query",
    "input",
    "text",
    "text_input",
    "input_text",
)
_ANSWERS = ("output", "response", "completion", "answer", "output_text", "chosen")
_SYSTEMS = (
    "system",
    "system_prompt",
    "system_message",
    "system_instruction",
    "systeminstruction",
    "system_instruction.parts",
    "system_instruction.parts.text",
    "systeminstruction.parts",
    "systeminstruction.parts.text",
)


def _is_filled(cell: Any) -> bool:
    """Tell whether a cell holds anything but a null or white space."""
    return isinstance(cell, list | dict) or bool(as_written(cell))


def find_filled(match: ColumnMatch, row: Row, *roles: Role) -> tuple[str, Any]:
    """Return the first column of these roles that a row fills, and its cell. Else ("", None)."""
    for role in roles:
        for column in match.chosen[role.name]:
            cell = match.table.cell(row, column)
            if _is_filled(cell):
                return column, cell
    return "", None


def require_whole_answers(match: ColumnMatch, role: Role) -> None:
    """Refuse answers that are objects: a reader gives a column for each key, and so no answer."""
    table = match.table
    wholes = match.find_free(role.usual)
    parts = [part for name in role.usual for part in find_parts(match.free, name).values()]
    for part in parts:
        for row in table.rows:
            if _fills_any(table, row, [part]) and not _fills_any(table, row, wholes):
                raise InputError(
                    f"{row.place}: '{part.partition('.')[0]}' holds an object. Write it as a "
                    "string of JSON, or name the part to learn, as in "
                    f"--set task.label_field={part}."
                )


def _fills_any(table: Table, row: Row, columns: Iterable[str]) -> bool:
    return any(_is_filled(table.cell(row, column)) for column in columns)


def _find_alternatives(match: ColumnMatch, main: Role, names: Iterable[str]) -> list[str]:
    """Return the free columns with these names that share no row with `main` or each other.

    They hold the same thing in another layout, as where files of two kinds were joined. There are
    none to a column that the user named.
    """
    table = match.table
    chosen = match.chosen[main.name]
    if not chosen or main.name not in match.found:
        return []
    rows = table.rows
    if plain(chosen[0]) in ALL_TURN_COLUMNS:  # beside turns, a question only repeats the first
        rows = [row for row in rows if not _fills_any(table, row, chosen)]
    found: list[str] = []
    for column in match.find_free(names):
        own = [row for row in rows if _fills_any(table, row, [column])]
        if own and not any(_fills_any(table, row, [*chosen, *found]) for row in own):
            found.append(column)
    return found


def _find_other_questions(match: ColumnMatch, role: Role) -> list[str]:
    """Return the columns of turns or questions for the rows that leave the main one empty."""
    return _find_alternatives(match, QUESTION, (*TURN_COLUMNS, "contents", *_QUESTIONS))


def _find_other_answers(match: ColumnMatch, role: Role) -> list[str]:
    """Return the columns of answers for the rows that leave the main one empty."""
    return _find_alternatives(match, ANSWER, _ANSWERS)


def _find_turns_of(match: ColumnMatch, row: Row) -> list[Any] | None:
    """Return a row's turns, or None if it has a bare question, or nothing."""
    column, cell = find_filled(match, row, QUESTION, OTHER_QUESTIONS)
    return find_turns(cell, column)


def _find_beside_question(match: ColumnMatch, role: Role) -> list[str]:
    """Return the usual column of what goes only with a bare question, if any row has one."""
    columns = find_usual(match, role)
    if columns and any(_find_turns_of(match, row) is None for row in match.table.rows):
        return columns
    return []


def _find_answer(match: ColumnMatch, role: Role) -> list[str]:
    """Return the usual column of answers, unless the turns of every row end with their own."""

    def is_answered(row: Row) -> bool:
        last = (_find_turns_of(match, row) or [None])[-1]
        return isinstance(last, dict) and find_role(last) == "assistant"

    if all(map(is_answered, match.table.rows)):
        return []
    require_whole_answers(match, role)
    return find_usual(match, role)


def _find_every_usual(match: ColumnMatch, role: Role) -> list[str]:
    return match.find_free(role.usual)


QUESTION = Role(
    "question or turns",
    read_raw,
    (*TURN_COLUMNS, *_QUESTIONS, *RARER_TURN_COLUMNS),
    "data.text_field",
)
_EXTRA = Role("", read_raw, is_optional=True, is_many=True, find=_find_every_usual)
OTHER_QUESTIONS = replace(_EXTRA, name="questions of other rows", find=_find_other_questions)
CONTEXT = Role(
    "context",
    read_raw,
    ("input", "context"),
    "task.pair_field",
    is_optional=True,
    find=_find_beside_question,
)
# It is no target, since a row to predict for is read as any other, and then loses its answer.
ANSWER = Role("answer", read_raw, _ANSWERS, "task.label_field", is_optional=True, find=_find_answer)
OTHER_ANSWERS = replace(_EXTRA, name="answers of other rows", find=_find_other_answers)
HISTORY = replace(_EXTRA, name="history", usual=("history",), find=_find_beside_question)
SYSTEM = replace(_EXTRA, name="system prompt", usual=_SYSTEMS)
TOOLS = replace(_EXTRA, name="tools", usual=("tools", "functions"))

CONVERSATIONS = Schema(
    (QUESTION, OTHER_QUESTIONS, CONTEXT, ANSWER, OTHER_ANSWERS, HISTORY, SYSTEM, TOOLS),
    layout=(
        '{"messages": [{"role": "user", "content": "Tea?"}, {"role": "assistant", "content": '
        '"Yes."}]}, or {"prompt": "Tea?", "response": "Yes."}'
    ),
)
