"""A row's messages as `data.rules=1` reads them, so that a stored run keeps its examples."""

from typing import Any

from shoestring.tables.columns import list_of, text_of
from shoestring.tables.examples import Cells, Fields
from shoestring.tables.messages import ROLES, NoQuestionError, UnusableError
from shoestring.tokenizer.chat import Message, Turn


def read_messages(row: Cells, fields: Fields) -> list[Turn]:
    """Return each turn's role and stripped text, and nothing else that it holds."""
    question, answer = row.get(fields.text), row.get(fields.label or "")
    messages = _read_turns(question)
    if not messages:
        history = list_of(row.get("history")) or []
        earlier = (text for pair in history if isinstance(pair, list) for text in pair)
        for number, text in enumerate(earlier):
            messages.append(Message(("user", "assistant")[number % 2], text_of(text)))
        parts = text_of(question), text_of(row.get(fields.pair or ""))
        if asked := "\n\n".join(filter(None, parts)):
            messages.append(Message("user", asked))

    system = text_of(row.get("system")) or text_of(row.get("system_prompt"))
    if system and not (messages and messages[0].role == "system"):
        messages.insert(0, Message("system", system))
    answers = _read_turns(answer) or [Message("assistant", text_of(answer))]
    messages += [message for message in answers if message.content]
    if not any(message.role == "user" for message in messages):
        raise NoQuestionError("with no user turn")
    return messages


def _read_turns(cell: Any) -> list[Turn]:
    turns = list_of(cell)
    if not turns or not isinstance(turns[0], dict):
        return []
    return [_read_turn(turn) for turn in turns]


def _read_turn(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise UnusableError("with a turn that has no role")
    speaker = str(turn.get("role") or turn.get("from"))
    if (role := ROLES.get(speaker.strip().lower())) is None:
        raise UnusableError(f"with the unknown role '{speaker[:30]}'")
    parts = turn.get("content") or turn.get("value")
    if not isinstance(parts, list):
        parts = [{"text": text_of(parts)}]
    if turn.get("tool_calls") or not all(isinstance(x, dict) and "text" in x for x in parts):
        raise UnusableError("with tool calls or content that is not text")
    text = "".join(str(part["text"]) for part in parts).strip()
    if not text and role == "assistant":
        raise UnusableError("with an empty assistant turn")
    return Message(role, text)
