"""One row of a file as a conversation."""

import json
from typing import Any, NamedTuple

from shoestring.readers.fields import plain
from shoestring.readers.places import Row
from shoestring.tables.cells import as_text
from shoestring.tables.conversation_columns import (
    ANSWER,
    CONTEXT,
    HISTORY,
    OTHER_ANSWERS,
    OTHER_QUESTIONS,
    QUESTION,
    SYSTEM,
    TOOLS,
    find_filled,
)
from shoestring.tables.examples import Cells
from shoestring.tables.flags import as_bit
from shoestring.tables.lists import as_list
from shoestring.tables.schema import ColumnMatch
from shoestring.tables.skipping import SkipRowError
from shoestring.tables.turns import (
    expand_turns,
    find_turns,
    is_known_turn,
    read_content,
    read_turn,
)
from shoestring.tables.verbatim import as_written
from shoestring.tokenizer.chat import Message, Turn


class Conversation(NamedTuple):
    """The messages of a row, and the functions that it offers."""

    messages: list[Turn]
    tools: str | None  # a list, in JSON


class NoQuestionError(SkipRowError):
    """The user's turn is missing or empty."""


def read_conversation(match: ColumnMatch, row: Row) -> Conversation:
    """Return a row's system prompt, history, question and answer, each as it was written."""
    _, answer = find_filled(match, row, ANSWER, OTHER_ANSWERS)
    messages = _add_answer(_read_question(match, row), _read_answer(answer))
    questions = [message.content for message in messages if message.role == "user"]
    if not questions:
        raise NoQuestionError("with no user turn")
    if not all(questions):
        raise NoQuestionError("with an empty user turn")

    system = _read_system_prompt(*find_filled(match, row, SYSTEM))
    if system and messages[0].role != "system":
        messages.insert(0, Message("system", system))
    elif system and system.strip() != messages[0].content.strip():
        raise SkipRowError("with two different system prompts")

    _, tools = find_filled(match, row, TOOLS)
    conversation = Conversation(messages, _read_tools(tools))
    try:
        json.dumps(conversation, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise SkipRowError("with bytes that are not text") from None
    return conversation


def is_rejected(cells: Cells) -> bool:
    """Tell whether a `label` or a `weight` marks a row as a bad example, as for preferences."""
    marks = {plain(name): cell for name, cell in cells.items()}
    return plain(marks.get("label")) == "false" or as_bit(marks.get("weight")) is False


def _read_question(match: ColumnMatch, row: Row) -> list[Turn]:
    """Return a row's turns or, if it has a bare question, its history and that question."""
    column, cell = find_filled(match, row, QUESTION, OTHER_QUESTIONS)
    if turns := find_turns(cell, column):
        return [read_turn(turn) for turn in turns]

    question = _read_prose(cell)
    context_column, context_cell = find_filled(match, row, CONTEXT)
    context = _read_prose(context_cell)
    # Alpaca's `input` may be the whole question, but Dolly's `context` is only a passage.
    if not question and (not context or plain(context_column) == "context"):
        raise NoQuestionError("with no user turn")
    asked = Message("user", "\n\n".join(filter(None, [question, context])))
    _, history = find_filled(match, row, HISTORY)
    return [*_read_history(history), asked]


def _read_prose(cell: Any) -> str:
    """Return a cell as it was written, or a list of paragraphs as one text."""
    if isinstance(cell, list):
        return as_text(cell or None)
    return as_written(cell)


def _read_history(cell: Any) -> list[Turn]:
    """Return the turns before a question, from a list of turns or of pairs."""
    if cell is None:
        return []
    items = as_list(cell)
    if items is None:
        raise SkipRowError("whose history is not a list")
    return [read_turn(turn) for turn in expand_turns(items)]


def _read_answer(cell: Any) -> list[Turn]:
    """Return the turns in an answer's cell. A list of objects that are no turns is one answer."""
    items = as_list(cell) or []
    if any(map(is_known_turn, items)):
        return [read_turn(item) for item in items]
    if answer := as_written(cell):
        return [Message("assistant", answer)]
    return []


def _add_answer(messages: list[Turn], answer: list[Turn]) -> list[Turn]:
    """Join the turns of a row and those of its answer's cell, so that none stands twice."""
    if not answer:
        return messages
    known = _list_words(messages)
    added = _list_words(answer)
    if known[-len(added) :] == added:
        return messages
    if known and added[: len(known)] == known:  # the cell holds the whole conversation
        if messages[0].role == "system" and answer[0].role != "system":
            return [messages[0], *answer]
        return answer
    if messages[-1].role == "assistant" and answer[0].role == "assistant":
        raise SkipRowError("whose turns end with another answer than its column of answers has")
    return messages + answer


def _list_words(messages: list[Turn]) -> list[tuple[str, str]]:
    """Return what the user and the assistant say, to compare conversations by."""
    return [(each.role, each.content.strip()) for each in messages if each.role != "system"]


def _read_system_prompt(column: str, cell: Any) -> str:
    """Return the text of a system prompt, which Anthropic and Gemini write as a list of parts."""
    text, _ = read_content(cell, is_parts=plain(column).endswith(".parts"))
    return text


def _read_tools(cell: Any) -> str | None:
    """Return the functions that a row offers, as a list in JSON."""
    if cell is None:
        return None
    tools = as_list(cell)
    if tools is None:
        raise SkipRowError("whose tools are not a list")
    if not tools:
        return None
    return as_written(tools)
