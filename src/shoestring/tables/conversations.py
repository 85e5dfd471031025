"""Files of conversations: `messages`, ShareGPT's `conversations`, or Alpaca's instructions.

An example's text is its questions, its pair any tools in JSON, and its target the messages.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence

from shoestring.errors import InputError
from shoestring.readers.fields import joined, plain
from shoestring.readers.sources import find_files
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables import messages_by_first_rules
from shoestring.tables.columns import Columns, list_of
from shoestring.tables.examples import Cells, Example, Fields, Inputs, Row, TaskData
from shoestring.tables.messages import (
    SYSTEMS,
    TOOLS,
    TURNS,
    NoQuestionError,
    UnusableError,
    find_role,
    read_flag,
    read_messages,
    read_tools,
    read_turn,
)
from shoestring.tables.rows import read_held_out, read_splits, reader
from shoestring.tables.splitting import held_apart
from shoestring.tokenizer.chat import Message, Turn
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_QUESTIONS = ("instruction", "prompt", "question", "query", "input", "text")
_CONTEXTS = ("input", "context")
_ANSWERS = ("output", "response", "completion", "answer")
_HEADERS = (*TURNS, *_QUESTIONS, *_CONTEXTS, *_ANSWERS)


def load_conversations(settings: Settings, _: Tokenizer) -> TaskData:
    train, valid, test = read_splits(settings, reader(settings, _HEADERS))
    fields = _find_fields(train, settings)
    train = _keep_answered(train, fields, settings)
    if valid:
        valid = _keep_answered(valid, _find_fields(valid, settings), settings)
    train, valid = held_apart(train, valid, Fields("$questions", None, None), settings)
    data = TaskData(fields, _list_examples(train), {"dev": _list_examples(valid)})
    if test:
        found = _read_prompts(test, _find_fields(test, settings), settings)
        data.tests["test"] = [each or Example("", None, (Message("user", ""),)) for each in found]
    return data


def load_held_out(settings: Settings, _: Tokenizer, __: Architecture) -> TaskData:
    rows = read_held_out(settings, reader(settings, _HEADERS))
    fields = _find_fields(rows, settings)
    return TaskData(fields, [], {"dev": _list_examples(_keep_answered(rows, fields, settings))})


def read_unanswered(settings: Settings, _: Architecture) -> Inputs:
    rows = reader(settings, _HEADERS, must_match=True)(find_files(settings.corpus))
    fields = _find_fields(rows, settings)
    return rows, fields._replace(pair=None), _read_prompts(rows, fields, settings)


def as_questions(rows: list[Row], settings: Settings) -> list[Row]:
    """For `seq2seq`, turn any conversations into their last answer and the text before it."""
    column = rows and Columns(rows).first_of(TURNS)
    if not column or not isinstance(next(iter(list_of(rows[0][1].get(column)) or [None])), dict):
        return rows
    log.warning(
        f"Taking the last turn of each of {counted(len(rows), 'conversation')} for the target, and "
        "those before it for the text. --task chat would learn every answer, and who says what."
    )
    return [(place, _split_at_answer(cells, column, settings)) for place, cells in rows]


def _split_at_answer(row: Cells, column: str, settings: Settings) -> Cells:
    """A row that is left without input or output here is skipped and counted later."""
    turns = [turn for turn in list_of(row.get(column)) or () if isinstance(turn, dict)]
    last = []
    if turns and find_role(turns[-1]) == "assistant":
        last = [turns.pop()]
    cells = {"input": _join_turns(turns), "output": _join_turns(last)}
    if settings.data.rules == 1:
        return cells
    try:
        questions = [read_turn(turn) for turn in turns if find_role(turn) == "user"]
        answers = [read_turn(turn) for turn in last]
    except UnusableError:
        return {"input": "", "output": ""}
    if not all(question.content for question in questions):
        cells["input"] = ""
    if _is_rejected(row, Fields(column, None, None)):
        answers = []
    return cells | {"output": "".join(answer.content for answer in answers if answer.is_taught)}


def _join_turns(turns: list[Cells]) -> str:
    text = joined(turns)
    return text if isinstance(text, str) else ""


def _find_fields(rows: Sequence[Row], settings: Settings) -> Fields:
    """Find a column of turns alone, or those of the question, its context and the answer."""
    columns, task = Columns(rows), settings.task
    if settings.data.rules > 1:  # `Columns` looks at a sample of the rows
        columns.values |= {key: [] for _, row in rows for key in row if key not in columns.values}

    def find(given: str | None, setting: str, usual: Sequence[str]) -> str | None:
        return columns.named(given, setting) if given else columns.first_of(usual)

    text = find(settings.data.text_field, "data.text_field", (*TURNS, *_QUESTIONS))
    if text is None:
        problem = "no column holds turns, as `messages` does, or an `instruction`. It has"
        raise columns.unclear(problem, columns.values, "data.text_field")
    contexts = [name for name in _CONTEXTS if columns.first_of([name]) != text]
    pair = None if task.pair_field == "none" else find(task.pair_field, "task.pair_field", contexts)
    return Fields(text, pair, find(task.label_field, "task.label_field", _ANSWERS))


def _keep_answered(rows: Sequence[Row], fields: Fields, settings: Settings) -> list[Row]:
    """Return the rows that teach an answer, each with its example, and count the others."""
    follows_marks = settings.data.rules > 1
    if follows_marks:
        _require_clear_labels(rows, fields)
        _require_whole_answers(rows, fields, settings)
        _report_unused(rows, fields, settings)
    usable, skipped = [], defaultdict[str, list[str]](list)
    for place, row in rows:
        try:
            if follows_marks and _is_rejected(row, fields):
                raise UnusableError("marked as not to be learnt")
            messages, tools = _read_conversation(row, fields, settings)
            messages = _cut_after_last_answer(messages)
        except UnusableError as reason:
            skipped[str(reason)].append(place)
            continue
        questions = "\n".join(message.content for message in messages if message.role == "user")
        example = Example(questions, tools, tuple(messages))
        usable.append((place, row | {"$example": example, "$questions": questions}))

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
    turns = (message for example in _list_examples(usable) for message in example.target)
    if untaught := sum(each.role == "assistant" and not each.is_taught for each in turns):
        log.info(f"Marked as not to be learnt, and so only context: {counted(untaught, 'answer')}.")
    return usable


def _read_conversation(
    row: Cells, fields: Fields, settings: Settings
) -> tuple[list[Turn], str | None]:
    if settings.data.rules == 1:
        return messages_by_first_rules.read_messages(row, fields), None
    return read_messages(row, fields), read_tools(row)


def _cut_after_last_answer(messages: list[Turn]) -> list[Turn]:
    """Nothing after the last taught answer can be learnt from."""
    roles = [message.role for message in messages]
    answers = [n for n in range(roles.index("user"), len(roles)) if roles[n] == "assistant"]
    if not answers:
        raise UnusableError("with no assistant turn")
    if not (taught := [number for number in answers if messages[number].is_taught]):
        raise UnusableError("marked as not to be learnt")
    return messages[: taught[-1] + 1]


def _is_rejected(row: Cells, fields: Fields) -> bool:
    """Tell whether a row is marked as a bad example, as in the data of preference training."""
    marks = {plain(name): cell for name, cell in row.items() if name not in fields}
    return plain(marks.get("label")) == "false" or read_flag(marks.get("weight")) is False


def _require_clear_labels(rows: Sequence[Row], fields: Fields) -> None:
    column = Columns(rows).first_of(["label"])
    if column is None or column in fields:
        return
    labels = {plain(row[column]) for _, row in rows if row.get(column) not in (None, "")}
    if labels in ({"0", "1"}, {"0.0", "1.0"}):
        raise InputError(
            f"In {Columns(rows).file} the column '{column}' holds 0 and 1, which may be classes or "
            "may mark bad answers. Write false for the rows to leave out, or rename the column."
        )


def _require_whole_answers(rows: Sequence[Row], fields: Fields, settings: Settings) -> None:
    """An object in a row is read as a column for each of its keys, and so is no answer."""
    if settings.task.label_field or plain(fields.text) in TURNS:
        return
    for place, row in rows:
        if row.get(fields.label or "") is not None:
            continue
        for name in row:
            outer, dot, _ = name.partition(".")
            if dot and plain(outer) in _ANSWERS:
                raise InputError(
                    f"{place}: '{outer}' holds an object. Write it as a string of JSON, or name "
                    f"one part of it: --set task.label_field={name}."
                )


def _report_unused(rows: Sequence[Row], fields: Fields, settings: Settings) -> None:
    used = [fields.text, fields.label, settings.task.group_field, *SYSTEMS, *TOOLS]
    if plain(fields.text) not in TURNS:
        used += [fields.pair, "history"]
    if any(_is_rejected(row, fields) for _, row in rows):
        used += ["label", "weight"]
    known = {plain(name) for name in used if name}
    names = dict.fromkeys(name for _, row in rows for name in row)
    if unused := ", ".join(name for name in names if plain(name) not in known):
        log.info(f"Taking the conversations from '{fields.text}'. Not used: {unused[:300]}.")


def _list_examples(rows: Sequence[Row]) -> list[Example]:
    return [row["$example"] for _, row in rows]


def _read_prompts(rows: Sequence[Row], fields: Fields, settings: Settings) -> list[Example | None]:
    """Return each conversation up to the user's last turn, or None if it has no question."""

    def read(place: str, row: Cells) -> Example | None:
        try:
            messages, tools = _read_conversation(row, fields, settings)
        except NoQuestionError:
            return None
        except UnusableError as reason:
            raise InputError(f"{place} is a conversation {reason}. Repair it.") from None
        while messages[-1].role != "user":
            messages.pop()
        return Example(messages[-1].content, tools, tuple(messages))

    return [read(*row) for row in rows]
