"""Conversations as `seq2seq` reads them: the last answer, and the text before it."""

import logging
from typing import Any

from shoestring.readers.fields import joined
from shoestring.readers.places import Row
from shoestring.settings.schema import Settings
from shoestring.tables import messages_by_first_rules
from shoestring.tables.examples import Cells
from shoestring.tables.lists import as_list
from shoestring.tables.messages import is_rejected
from shoestring.tables.schema import make_table
from shoestring.tables.skipping import SkipRowError
from shoestring.tables.table import Table
from shoestring.tables.turns import (
    TURN_COLUMNS,
    expand_turns,
    find_content,
    find_role,
    gather_turn_columns,
    is_known_turn,
    read_turn,
)
from shoestring.utils.units import counted

log = logging.getLogger(__name__)


def split_conversations(rows: list[Row], settings: Settings) -> list[Row]:
    """Turn any conversations into rows of an `input` and an `output`. Return others as they are.

    A row that is left without either is skipped and counted later.
    """
    if not rows or settings.data.text_field or settings.data.discovery != "full":
        return rows
    is_first_rules = settings.data.rules == 1
    gathered = rows if is_first_rules else gather_turn_columns(rows)
    table = make_table(gathered, settings)
    column = _find_turn_column(table)
    if column is None:
        return rows
    log.warning(
        f"Taking the last turn of each of {counted(len(rows), 'conversation')} for the target, and "
        "those before it for the text. --task chat would learn every answer, and who says what."
    )
    split = []
    for row in gathered:
        cell = table.cell(row, column)
        if is_first_rules:
            cells = messages_by_first_rules.split_at_last_answer(cell)
        else:
            cells = _split_at_last_answer(cell, is_wanted=not is_rejected(row.cells))
        split.append(Row(row.place, cells))
    return split


def _find_turn_column(table: Table) -> str | None:
    """Return the column whose first cell is a list of turns, if there is one."""

    def first_item(column: str) -> Any:
        items = as_list(table.cell(table.rows[0], column))
        return next(iter(items or []), None)

    column = table.find(TURN_COLUMNS)
    if column and isinstance(first_item(column), dict):
        return column
    column = table.find(["contents"])  # Gemini's, but a common name for any text
    if column and is_known_turn(first_item(column)):
        return column
    return None


def _split_at_last_answer(cell: Any, is_wanted: bool) -> Cells:
    """Return the `input` and the `output` of a cell of turns, each empty if it is unusable."""
    items = [item for item in as_list(cell) or () if isinstance(item, dict)]
    turns = expand_turns(items)
    answer = None
    try:
        if turns and find_role(turns[-1]) == "assistant":
            answer = read_turn(turns.pop())
        questions = [read_turn(turn) for turn in turns if find_role(turn) == "user"]
    except SkipRowError:
        return {"input": "", "output": ""}

    cells = {"input": "", "output": ""}
    text = joined([{"content": find_content(turn)} for turn in turns])
    if isinstance(text, str) and all(question.content for question in questions):
        cells["input"] = text
    if answer and answer.is_taught and is_wanted:
        cells["output"] = answer.content
    return cells
