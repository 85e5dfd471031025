"""Reading conversations: `messages`, ShareGPT's `conversations`, or Alpaca's instructions."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from shoestring.data.reading.fields import joined
from shoestring.data.reading.sources import find_files
from shoestring.errors import InputError
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tasks.columns import Columns, list_of, text_of
from shoestring.tasks.examples import Cells, Example, Fields, Inputs, Row, TaskData
from shoestring.tasks.rows import held_apart, read_held_out, read_splits, reader
from shoestring.tokenizer.chat import Message
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_TURNS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_QUESTIONS = ("instruction", "prompt", "question", "query", "input", "text")
_CONTEXTS = ("input", "context")
_ANSWERS = ("output", "response", "completion", "answer")
_HEADERS = (*_TURNS, *_QUESTIONS, *_CONTEXTS, *_ANSWERS)
_SYSTEMS = ("system", "system_prompt")
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model"], "assistant")


class _UnusableError(Exception):
    """Its argument finishes the sentence 'Skipped 3 conversations ...'."""


def load_conversations(settings: Settings, _: Tokenizer) -> TaskData:
    train, valid, test = read_splits(settings, reader(settings, _HEADERS))
    fields = _fields(train, settings)
    train, valid = (
        _answered(rows, _fields(rows, settings)) if rows else [] for rows in (train, valid)
    )
    train, valid = held_apart(train, valid, Fields("$questions", None, None), settings)
    data = TaskData(fields, _examples(train), {"dev": _examples(valid)})
    if test:
        found = _unanswered(test, _fields(test, settings))
        data.tests["test"] = [each or Example("", None, (Message("user", ""),)) for each in found]
    return data


def load_held_out(settings: Settings, _: Tokenizer, __: Architecture) -> TaskData:
    rows = read_held_out(settings, reader(settings, _HEADERS))
    fields = _fields(rows, settings)
    return TaskData(fields, [], {"dev": _examples(_answered(rows, fields))})


def read_unanswered(settings: Settings, _: Architecture) -> Inputs:
    rows = reader(settings, _HEADERS)(find_files(settings.corpus))
    fields = _fields(rows, settings)
    return rows, fields._replace(pair=None), _unanswered(rows, fields)


def as_questions(rows: list[Row]) -> list[Row]:
    """For `seq2seq`: if they are conversations, then each one's last answer and all before it."""
    column = rows and Columns(rows).first_of(_TURNS)
    if not column or not isinstance(next(iter(list_of(rows[0][1].get(column)) or [None])), dict):
        return rows
    log.warning(
        f"Taking the last turn of each of {counted(len(rows), 'conversation')} for the target, and "
        "those before it for the text. --task chat would learn every answer, and who says what."
    )

    def row(cells: Cells) -> Cells:
        turns = [turn for turn in list_of(cells.get(column)) or () if isinstance(turn, dict)]
        speaker = str(turns[-1].get("role") or turns[-1].get("from")).lower() if turns else ""
        answer = [turns.pop()] if _ROLES.get(speaker) == "assistant" else []
        texts = ("" if not isinstance(x := joined(part), str) else x for part in (turns, answer))
        return dict(zip(("input", "output"), texts, strict=True))

    return [(place, row(cells)) for place, cells in rows]


def _fields(rows: Sequence[Row], settings: Settings) -> Fields:
    """A column of turns alone, or those of the question, its context and the answer."""
    columns, task = Columns(rows), settings.task

    def find(given: str | None, setting: str, usual: Sequence[str]) -> str | None:
        return columns.named(given, setting) if given else columns.first_of(usual)

    text = find(settings.data.text_field, "data.text_field", (*_TURNS, *_QUESTIONS))
    if text is None:
        problem = "no column holds turns, as `messages` does, or an `instruction`. It has"
        raise columns.unclear(problem, columns.values, "data.text_field")
    contexts = [name for name in _CONTEXTS if columns.first_of([name]) != text]
    pair = None if task.pair_field == "none" else find(task.pair_field, "task.pair_field", contexts)
    return Fields(text, pair, find(task.label_field, "task.label_field", _ANSWERS))


def _messages(row: Cells, fields: Fields) -> list[Message]:
    system = next(filter(None, (text_of(row.get(name)) for name in _SYSTEMS)), None)
    question, answer = (_turns(row.get(name or "")) for name in (fields.text, fields.label))
    if question is None:
        asked = "\n\n".join(filter(None, (text_of(row.get(name or "")) for name in fields[:2])))
        history = list_of(row.get("history")) or []
        earlier = (text for turn in history if isinstance(turn, list) for text in turn)
        question = [
            Message(("user", "assistant")[n % 2], text_of(x)) for n, x in enumerate(earlier)
        ]
        question += [Message("user", asked)] if asked else []
    if answer is None:
        answer = [Message("assistant", text_of(row.get(fields.label or "")))]
    has_system = question and question[0].role == "system"
    messages = [Message("system", system)] if system and not has_system else []
    messages += [*question, *(message for message in answer if message.content)]
    if not any(role == "user" for role, _ in messages):
        raise _UnusableError("with no user turn")
    return messages


def _turns(cell: Any) -> list[Message] | None:
    turns = list_of(cell)
    return [*map(_message, turns)] if turns and isinstance(turns[0], dict) else None


def _message(turn: Any) -> Message:
    turn = turn if isinstance(turn, dict) else {}
    role, content = turn.get("role") or turn.get("from"), turn.get("content") or turn.get("value")
    if (known := _ROLES.get(str(role).strip().lower())) is None:
        raise _UnusableError(f"with the unknown role '{str(role)[:30]}'")
    parts = content if isinstance(content, list) else [{"text": text_of(content)}]
    if turn.get("tool_calls") or not all(isinstance(x, dict) and "text" in x for x in parts):
        raise _UnusableError("with tool calls or content that is not text")
    text = "".join(str(part["text"]) for part in parts).strip()
    if not text and known == "assistant":
        raise _UnusableError("with an empty assistant turn")
    return Message(known, text)


def _answered(rows: Sequence[Row], fields: Fields) -> list[Row]:
    """With their messages up to the last answer, since nothing after it can be learnt from."""
    usable, skipped = [], defaultdict[str, list[str]](list)
    for place, row in rows:
        try:
            messages = _messages(row, fields)
            roles = [role for role, _ in messages]
            if "assistant" not in roles[roles.index("user") :]:
                raise _UnusableError("with no assistant turn")
        except _UnusableError as reason:
            skipped[str(reason)].append(place)
            continue
        messages = messages[: len(roles) - roles[::-1].index("assistant")]
        questions = "\n".join(content for role, content in messages if role == "user")
        usable.append((place, row | {"$messages": (*messages,), "$questions": questions}))
    counts = [
        f"{counted(len(places), 'conversation')} {reason}, the first at {places[0]}"
        for reason, places in skipped.items()
    ]
    if not usable:
        raise InputError(
            f"There is nothing to learn from: {'; '.join(counts[:3])}. Give each turn one of the "
            "roles system, user and assistant, and each question an answer."
        )
    for count in counts:
        log.warning(f"Skipped {count}.")
    return usable


def _examples(rows: Sequence[Row]) -> list[Example]:
    return [Example(row["$questions"], None, row["$messages"]) for _, row in rows]


def _unanswered(rows: Sequence[Row], fields: Fields) -> list[Example | None]:
    """Each conversation up to the user's last turn."""

    def example(place: str, row: Cells) -> Example | None:
        try:
            messages = _messages(row, fields)
        except _UnusableError as reason:
            if "no user turn" in str(reason):
                return None
            raise InputError(f"{place} is a conversation {reason}. Repair it.") from None
        while messages[-1].role != "user":
            messages.pop()
        return Example(messages[-1].content, None, (*messages,))

    return [example(*row) for row in rows]
