"""The turns of a conversation in a cell, as OpenAI, Anthropic, Gemini and others write them."""

import json
import re
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from shoestring.readers.fields import plain
from shoestring.readers.places import Row
from shoestring.tables.examples import Cells
from shoestring.tables.flags import as_bit
from shoestring.tables.lists import as_list
from shoestring.tables.objects import find_parts, spread_objects
from shoestring.tables.skipping import SkipRowError
from shoestring.tables.verbatim import as_written
from shoestring.tokenizer.chat import DetailedMessage, Message, Turn

TURN_COLUMNS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
# These may hold other things, so they are taken only where no column is known to hold a question.
RARER_TURN_COLUMNS = ("contents", "utterances", "data", "items", "chosen")
ALL_TURN_COLUMNS = (*TURN_COLUMNS, *RARER_TURN_COLUMNS)
NOT_TEXT = "with tool calls or content that is not text"

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
}
_SPEAKER_KEYS = ("role", "from", "speaker", "author")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message")
# The keys of an exchange, which is a question and its answer in one object.
_QUESTION_KEYS = ("input", "user", "human", "question", "prompt", "query")
_ANSWER_KEYS = ("output", "assistant", "bot", "gpt", "answer", "response")
# Each key by which a turn says whether to learn it, with the value that means yes.
_MARKS = dict.fromkeys(["weight", "label", "train", "training", "loss"], True) | {"masked": False}
_TEXT_PARTS = ("text", "input_text", "output_text")
_PART_TYPE = re.compile(r"(input_|output_)?(text|image|audio|video|file)(_url)?")
_TRANSCRIPT_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ")


def gather_turn_columns(rows: Sequence[Row]) -> list[Row]:
    """Make one list of turns of lists such as `messages.role` and `messages.content`.

    `datasets` stores a list of objects so.
    """
    gathered = []
    for row in spread_objects(rows, TURN_COLUMNS):
        cells = dict(row.cells)
        for outer in TURN_COLUMNS:
            parts = find_parts(cells, outer)
            lists = {key: as_list(cells[column]) or [] for key, column in parts.items()}
            if _is_turn(lists) and len({len(each) for each in lists.values() if each}) == 1:
                cells = {name: cells[name] for name in cells if name not in parts.values()}
                cells[outer] = _transpose({key: each for key, each in lists.items() if each})
        gathered.append(Row(row.place, cells))
    return gathered


def _transpose(lists: dict[str, list[Any]]) -> list[Cells]:
    """Turn an object of equally long lists into a list of objects."""
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def find_turns(cell: Any, column: str) -> list[Any] | None:
    """Return the turns in a cell, each as an object, or None if the cell is no conversation.

    Turns that do not say who speaks count only in a column that is named like `messages`.
    """
    items = as_list(cell)
    if plain(column) not in ALL_TURN_COLUMNS:
        if items and _is_turn(items[0]):
            return items
        return None
    if items:
        return expand_turns(items)
    if isinstance(cell, str) and _TRANSCRIPT_SPEAKER.match(cell):
        return _split_transcript(cell)
    return None


def expand_turns(items: list[Any]) -> list[Any]:
    """Return an object for each turn of a list of turns, of exchanges or of bare strings.

    Of strings, the first is the user's, and then the two take turns.
    """
    if all(isinstance(item, str) for item in items):
        return _alternate(items)
    turns = []
    for item in items:
        if isinstance(item, list) and len(item) == 2:
            turns += _alternate(item)
        elif isinstance(item, dict) and _find_key(item, _SPEAKER_KEYS) is None:
            turns += _split_exchange(item)
        else:
            turns.append(item)
    return turns


def _alternate(contents: list[Any]) -> list[Cells]:
    roles = cycle(["user", "assistant"])
    return [{"role": next(roles), "content": content} for content in contents]


def _split_exchange(exchange: Cells) -> list[Cells]:
    """Return the turns of an object such as XTuner's {"system", "input", "output"}.

    Its other keys go with the answer. An object that is no exchange comes back as it is.
    """
    rest = dict(exchange)
    question_key = _find_key(rest, _QUESTION_KEYS)
    if question_key is None:
        return [exchange]
    turns = []
    if system := rest.pop("system", None):
        turns.append({"role": "system", "content": system})
    turns.append({"role": "user", "content": rest.pop(question_key)})
    if answer_key := _find_key(rest, _ANSWER_KEYS):
        answer = rest.pop(answer_key)
        turns.append(rest | {"role": "assistant", "content": answer})
    return turns


def _split_transcript(text: str) -> list[Cells]:
    """Return the turns of a text in which each begins with "Human: " or "Assistant: "."""
    _, *pieces = _TRANSCRIPT_SPEAKER.split(text)
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": speaker, "content": content} for speaker, content in pairs]


def _is_turn(item: Any) -> bool:
    """Tell whether an item is an object with a speaker and a content."""
    if not isinstance(item, dict):
        return False
    return bool(item.keys() & _SPEAKER_KEYS and item.keys() & _CONTENT_KEYS)


def is_known_turn(item: Any) -> bool:
    """Tell whether an item is a turn of the system, the user or the assistant."""
    return _is_turn(item) and find_role(item) is not None


def _find_key(turn: Cells, keys: tuple[str, ...]) -> str | None:
    """Return the first of the keys that has a value. Parquet gives null to the others."""
    return next((key for key in keys if turn.get(key) is not None), None)


def find_role(turn: Cells) -> str | None:
    """Return who speaks in a turn: the system, the user, the assistant, or None for any other."""
    return _ROLES.get(plain(turn.get(_find_key(turn, _SPEAKER_KEYS) or "")))


def find_content(turn: Cells) -> Any:
    """Return what is said in a turn, as the file has it."""
    return turn.get(_find_key(turn, _CONTENT_KEYS) or "")


def read_turn(turn: Any) -> Turn:
    """Return one message with its further fields, and whether it is taught."""
    role = _require_role(turn)
    if turn.get("tool_calls") or turn.get("function_call"):
        raise SkipRowError(NOT_TEXT)
    content_key = _find_key(turn, _CONTENT_KEYS) or ""
    content, reasoning = read_content(turn.get(content_key), is_parts=content_key == "parts")
    if not content and role == "assistant":
        raise SkipRowError("with an empty assistant turn")

    used = ("role", "content", _find_key(turn, _SPEAKER_KEYS), content_key)
    others = {key: turn[key] for key in turn if key not in used and turn[key] not in (None, "", [])}
    if reasoning:
        others["reasoning_content"] = reasoning
    marks = {key: as_bit(others[key]) for key in _MARKS if key in others}
    if role == "assistant" and marks.get("weight", True) is None:
        raise SkipRowError("with a turn whose weight is neither 0 nor 1")
    is_wanted = all(flag in (_MARKS[key], None) for key, flag in marks.items())
    fields = {key: value for key, value in others.items() if marks.get(key) is None}
    if not fields and (is_wanted or role != "assistant"):
        return Message(role, content)
    is_taught = is_wanted and role == "assistant"
    return DetailedMessage(role, content, json.loads(as_written(fields)), is_taught)


def _require_role(turn: Any) -> str:
    """Return who speaks in a turn, or skip the conversation if that is nobody known."""
    if not isinstance(turn, dict) or (key := _find_key(turn, _SPEAKER_KEYS)) is None:
        raise SkipRowError("with a turn that has no role")
    role = find_role(turn)
    if role is None:
        raise SkipRowError(f"with the unknown role '{str(turn[key])[:30]}'")
    return role


def read_content(content: Any, is_parts: bool = False) -> tuple[str, str]:
    """Return the text of a turn, and that of any parts in which the assistant only thinks.

    A list of objects is a turn's parts, as is anything that `is_parts`. Any other list or object
    is an answer in JSON.
    """
    if is_parts:
        parts = content if isinstance(content, list) else [content]
    elif isinstance(content, dict) and _PART_TYPE.fullmatch(str(content.get("type"))):
        parts = [content]
    elif isinstance(content, list) and all(isinstance(part, dict) for part in content):
        parts = content
    else:
        return as_written(content), ""

    text = ""
    reasoning = ""
    for part in parts:
        if not isinstance(part, dict):
            text += as_written(part)
        elif part.get("type") == "thinking":  # Anthropic's
            reasoning += as_written(part.get("thinking"))
        elif part.get("thought"):  # Gemini's
            reasoning += as_written(part.get("text"))
        else:
            text += _read_text_part(part)
    return as_written(text), reasoning


def _read_text_part(part: Cells) -> str:
    """Return the text of a part, or skip the conversation if it is an image or the like."""
    keys = {key for key, value in part.items() if value not in (None, False)}
    keys -= {"thoughtSignature", "thought_signature"}  # which Gemini adds to a text
    is_text = part.get("type") in _TEXT_PARTS or keys == {"text"}
    if not (is_text and isinstance(part.get("text"), str)):
        raise SkipRowError(NOT_TEXT)
    return part["text"]
