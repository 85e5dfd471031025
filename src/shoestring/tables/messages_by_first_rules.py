"""Conversations as `data.rules=1` reads them, so that a stored run keeps its examples."""

from typing import Any

from shoestring.readers.fields import joined
from shoestring.readers.places import Row
from shoestring.tables.cells import as_text, read_raw
from shoestring.tables.conversation_columns import CONVERSATIONS
from shoestring.tables.examples import Cells
from shoestring.tables.first_rules import as_list
from shoestring.tables.messages import Conversation, NoQuestionError
from shoestring.tables.schema import ColumnMatch, Role, Schema
from shoestring.tables.skipping import SkipRowError
from shoestring.tables.turns import NOT_TEXT, TURN_COLUMNS
from shoestring.tokenizer.chat import Message, Turn

_QUESTIONS = ("instruction", "prompt", "question", "query", "input", "text")
_ANSWERS = ("output", "response", "completion", "answer")
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model"], "assistant"),
}

SCHEMA = Schema(
    (
        Role("question", read_raw, (*TURN_COLUMNS, *_QUESTIONS), "data.text_field"),
        Role("context", read_raw, ("input", "context"), "task.pair_field", is_optional=True),
        Role("answer", read_raw, _ANSWERS, "task.label_field", is_optional=True),
    ),
    CONVERSATIONS.layout,
)
HEADERS = tuple(name for role in SCHEMA.roles for name in role.usual)


def read_conversation(match: ColumnMatch, row: Row) -> Conversation:
    """Return each turn's role and stripped text, and nothing else that a row holds."""
    messages = _read_turns(match.read("question", row)) or _read_bare_question(match, row)
    system = as_text(row.cells.get("system")) or as_text(row.cells.get("system_prompt"))
    if system and not (messages and messages[0].role == "system"):
        messages.insert(0, Message("system", system))
    answer = match.read("answer", row)
    answers = _read_turns(answer) or [Message("assistant", as_text(answer))]
    messages += [message for message in answers if message.content]
    if not any(message.role == "user" for message in messages):
        raise NoQuestionError("with no user turn")
    return Conversation(messages, tools=None)


def split_at_last_answer(cell: Any) -> Cells:
    """Return the `input` and the `output` that `seq2seq` makes of a cell of turns."""
    turns = [turn for turn in as_list(cell) or () if isinstance(turn, dict)]
    last = []
    if turns and _ROLES.get(_find_speaker(turns[-1]).strip().lower()) == "assistant":
        last = [turns.pop()]
    return {"input": _join_turns(turns), "output": _join_turns(last)}


def _join_turns(turns: list[Cells]) -> str:
    text = joined(turns)
    if isinstance(text, str):
        return text
    return ""


def _read_bare_question(match: ColumnMatch, row: Row) -> list[Turn]:
    """Return a row's history of pairs, and then its question with any context."""
    messages: list[Turn] = []
    history = as_list(row.cells.get("history")) or []
    earlier = [text for pair in history if isinstance(pair, list) for text in pair]
    for number, text in enumerate(earlier):
        role = "assistant" if number % 2 else "user"
        messages.append(Message(role, as_text(text)))
    parts = [as_text(match.read(role, row)) for role in ("question", "context")]
    if asked := "\n\n".join(filter(None, parts)):
        messages.append(Message("user", asked))
    return messages


def _read_turns(cell: Any) -> list[Turn]:
    """Return the messages in a cell, or none unless it is a list of objects."""
    turns = as_list(cell)
    if not turns or not isinstance(turns[0], dict):
        return []
    return [_read_turn(turn) for turn in turns]


def _find_speaker(turn: Cells) -> str:
    return str(turn.get("role") or turn.get("from"))


def _read_turn(turn: Any) -> Message:
    """Return a turn's role and stripped text, or skip the conversation."""
    if not isinstance(turn, dict):
        raise SkipRowError("with a turn that has no role")
    speaker = _find_speaker(turn)
    role = _ROLES.get(speaker.strip().lower())
    if role is None:
        raise SkipRowError(f"with the unknown role '{speaker[:30]}'")
    parts = turn.get("content") or turn.get("value")
    if not isinstance(parts, list):
        parts = [{"text": as_text(parts)}]
    is_text = all(isinstance(part, dict) and "text" in part for part in parts)
    if turn.get("tool_calls") or not is_text:
        raise SkipRowError(NOT_TEXT)
    text = "".join(str(part["text"]) for part in parts).strip()
    if not text and role == "assistant":
        raise SkipRowError("with an empty assistant turn")
    return Message(role, text)
