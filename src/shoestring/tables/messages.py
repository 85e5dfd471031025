"""One row of a file as the messages of a conversation."""

import json
import re
from typing import Any

from shoestring.readers.fields import plain
from shoestring.tables.columns import list_of, text_of
from shoestring.tables.examples import Cells, Fields
from shoestring.tables.verbatim import as_written
from shoestring.tokenizer.chat import DetailedMessage, Message, Turn

TURNS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")
TOOLS = ("tools", "functions")
ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
ROLES |= dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model"], "assistant")

_SPEAKERS, _CONTENTS = ("role", "from"), ("content", "value")
# Each key by which a turn says whether to learn it, with the value that means yes.
_MARKS = dict.fromkeys(["weight", "label", "train", "training", "loss"], True) | {"masked": False}
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_TEXT_PARTS = ("text", "input_text", "output_text")
_PART = re.compile(r"(input_|output_)?(text|image|audio|video|file)(_url)?")
_NOT_TEXT = "with tool calls or content that is not text"


class UnusableError(Exception):
    """Its argument finishes the sentence 'Skipped 3 conversations ...'."""


class NoQuestionError(UnusableError):
    """The user's turn is missing or empty."""


def read_messages(row: Cells, fields: Fields) -> list[Turn]:
    """Return a row's system prompt, history, question and answer, each as it was written."""
    messages = _read_question(row, fields) + _read_answer(row.get(fields.label or ""))
    questions = [message.content for message in messages if message.role == "user"]
    if not questions:
        raise NoQuestionError("with no user turn")
    if not all(questions):
        raise NoQuestionError("with an empty user turn")

    system = as_written(_find_cell(row, SYSTEMS))
    if system and messages[0].role != "system":
        messages.insert(0, Message("system", system))
    elif system and system.strip() != messages[0].content.strip():
        raise UnusableError("with two different system prompts")
    _require_unicode(json.dumps(messages, ensure_ascii=False))
    return messages


def read_tools(row: Cells) -> str | None:
    """Return the functions that a row offers, as a list in JSON."""
    cell = _find_cell(row, TOOLS)
    if cell is None or (tools := list_of(cell)) == []:
        return None
    if tools is None:
        raise UnusableError("whose tools are not a list")
    _require_unicode(text := as_written(tools))
    return text


def find_role(turn: Cells) -> str | None:
    """Return who speaks in a turn: the system, the user, the assistant, or None for any other."""
    return ROLES.get(plain(_pick(turn, _SPEAKERS)))


def read_flag(cell: Any) -> bool | None:
    """Return a cell as true or false, or None if it is neither."""
    return _FLAGS.get(plain(cell))


def _find_cell(row: Cells, names: tuple[str, ...]) -> Any:
    filled = (cell for name, cell in row.items() if plain(name) in names and as_written(cell))
    return next(filled, None)


def _read_question(row: Cells, fields: Fields) -> list[Turn]:
    cell = row.get(fields.text)
    turns = list_of(cell)
    if turns and isinstance(turns[0], dict) and (plain(fields.text) in TURNS or _is_turn(turns[0])):
        return [read_turn(turn) for turn in turns]

    question, context = _read_prose(cell), _read_prose(row.get(fields.pair or ""))
    # Alpaca's `input` may be the whole question, but Dolly's `context` is only a passage.
    if not question and (not context or plain(fields.pair) == "context"):
        raise NoQuestionError("with no user turn")
    asked = Message("user", "\n\n".join(filter(None, [question, context])))
    return [*_read_history(_find_cell(row, ("history",))), asked]


def _read_prose(cell: Any) -> str:
    if isinstance(cell, list):  # of paragraphs
        return text_of(cell or None)
    return as_written(cell)


def _read_history(cell: Any) -> list[Turn]:
    items = list_of(cell)
    if items is None and cell is not None:
        raise UnusableError("whose history is not a list")
    turns = []
    for item in items or []:
        if isinstance(item, list) and len(item) == 2:
            turns.append({"role": "user", "content": item[0]})
            turns.append({"role": "assistant", "content": item[1]})
        else:
            turns.append(item)
    return [read_turn(turn) for turn in turns]


def _read_answer(cell: Any) -> list[Turn]:
    """An answer may itself be a list of objects, so it holds turns only if one is a known turn."""
    turns = list_of(cell) or []
    if any(_is_turn(turn) and find_role(turn) for turn in turns):
        return [read_turn(turn) for turn in turns]
    if answer := as_written(cell):
        return [Message("assistant", answer)]
    return []


def _is_turn(item: Any) -> bool:
    return isinstance(item, dict) and all(item.keys() & keys for keys in (_SPEAKERS, _CONTENTS))


def _pick(turn: Cells, keys: tuple[str, ...]) -> Any:
    return next((turn[key] for key in keys if turn.get(key) is not None), None)


def read_turn(turn: Any) -> Turn:
    """Return one message with its further fields, and whether it is taught."""
    speaker = _pick(turn, _SPEAKERS) if isinstance(turn, dict) else None
    if speaker is None:
        raise UnusableError("with a turn that has no role")
    if (role := find_role(turn)) is None:
        raise UnusableError(f"with the unknown role '{str(speaker)[:30]}'")
    if turn.get("tool_calls") or turn.get("function_call"):
        raise UnusableError(_NOT_TEXT)
    content = _read_content(_pick(turn, _CONTENTS))
    if not content and role == "assistant":
        raise UnusableError("with an empty assistant turn")

    # Parquet gives every turn every key, with null where it does not apply.
    others = {key: value for key, value in turn.items() if value not in (None, "", [])}
    others = {key: others[key] for key in others if key not in (*_SPEAKERS, *_CONTENTS)}
    marks = {key: read_flag(others[key]) for key in _MARKS if key in others}
    if role == "assistant" and marks.get("weight", True) is None:
        raise UnusableError("with a turn whose weight is neither 0 nor 1")
    is_wanted = all(flag in (_MARKS[key], None) for key, flag in marks.items())
    fields = {key: value for key, value in others.items() if marks.get(key) is None}
    if not fields and (is_wanted or role != "assistant"):
        return Message(role, content)
    is_taught = is_wanted and role == "assistant"
    return DetailedMessage(role, content, json.loads(as_written(fields)), is_taught)


def _read_content(content: Any) -> str:
    """Join the parts of a turn. Any other list or object is an answer in JSON."""
    if isinstance(content, dict) and _PART.fullmatch(str(content.get("type"))):
        content = [content]
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return as_written(content)
    for part in content:
        keys = {key for key, value in part.items() if value is not None}
        is_text = part.get("type") in _TEXT_PARTS or keys == {"text"}
        if not (is_text and isinstance(part.get("text"), str)):
            raise UnusableError(_NOT_TEXT)
    return as_written("".join(part["text"] for part in content))


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UnusableError("with bytes that are not text") from None
