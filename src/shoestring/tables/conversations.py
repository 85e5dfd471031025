"""Files of conversations as examples.

An example's text is its questions, its pair any tools in JSON, and its target the messages.
"""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shoestring.errors import InputError
from shoestring.readers.fields import plain
from shoestring.readers.places import Row
from shoestring.readers.sources import find_files
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables import messages_by_first_rules
from shoestring.tables.conversation_columns import CONVERSATIONS
from shoestring.tables.examples import Example, Fields, Inputs, TaskData
from shoestring.tables.messages import Conversation, NoQuestionError, is_rejected, read_conversation
from shoestring.tables.rows import Read, read_held_out, read_splits, reader
from shoestring.tables.schema import ColumnMatch, match_columns
from shoestring.tables.skipping import SkipRowError, build_examples
from shoestring.tables.splitting import held_apart
from shoestring.tables.turns import gather_turn_columns
from shoestring.tokenizer.chat import Message, Turn
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

# The cells that a row is given, to carry its example through the splitting.
_EXAMPLE = "$example"
_QUESTIONS = "$questions"
_NOT_TO_LEARN = "marked as not to be learnt"
_REMEDY = (
    "Give each turn one of the roles system, user and assistant, and each question an answer, or "
    "name the columns with data.text_field and task.label_field. An accepted layout: "
    f"{CONVERSATIONS.layout}"
)


class _Source(NamedTuple):
    """Some rows with their columns, and the way to read one as a conversation."""

    rows: Sequence[Row]
    match: ColumnMatch
    read: Callable[[ColumnMatch, Row], Conversation]
    marks: Sequence[str] = ()  # the columns that may mark a row as a bad example


def load_conversations(settings: Settings, _: Tokenizer) -> TaskData:
    """Read the conversations to learn from and to score, and any prompts of a test split."""
    train, valid, test = read_splits(settings, _make_reader(settings))
    source = _open_source(train, settings)
    train = _keep_answered(source)
    if valid:
        valid = _keep_answered(_open_source(valid, settings))
    train, valid = held_apart(train, valid, Fields(_QUESTIONS, None, None), settings)
    data = TaskData(source.match.fields, _list_examples(train), {"dev": _list_examples(valid)})
    if test:
        blank = Example("", None, (Message("user", ""),))
        prompts = _read_prompts(_open_source(test, settings))
        data.tests["test"] = [prompt or blank for prompt in prompts]
    return data


def load_held_out(settings: Settings, _: Tokenizer, __: Architecture) -> TaskData:
    """Read the conversations that `evaluate` scores."""
    source = _open_source(read_held_out(settings, _make_reader(settings)), settings)
    return TaskData(source.match.fields, [], {"dev": _list_examples(_keep_answered(source))})


def read_unanswered(settings: Settings, _: Architecture, given: list[Row] | None = None) -> Inputs:
    """Read the rows that `predict` answers, and the prompt of each."""
    rows = given or _make_reader(settings)(find_files(settings.corpus), must_match=True)
    source = _open_source(rows, settings)
    source.match.report()
    return rows, source.match.fields._replace(pair=None), _read_prompts(source)


def _make_reader(settings: Settings) -> Read:
    if settings.data.rules == 1:
        return reader(settings, messages_by_first_rules.HEADERS)
    return reader(settings, CONVERSATIONS.header_names(settings))


def _open_source(rows: Sequence[Row], settings: Settings) -> _Source:
    """Find the columns of some conversations, by the run's `data.rules`."""
    if settings.data.rules == 1:
        match = match_columns(rows, messages_by_first_rules.SCHEMA, settings)
        return _Source(rows, match, messages_by_first_rules.read_conversation)
    rows = gather_turn_columns(rows)
    match = match_columns(rows, CONVERSATIONS, settings)
    return _Source(rows, match, read_conversation, match.find_free(["label", "weight"]))


def _keep_answered(source: _Source) -> list[Row]:
    """Return the rows that teach an answer, each with its example, and count the others."""
    _require_clear_labels(source)
    if any(_is_marked_bad(source, row) for row in source.rows):
        source.match.report(also_used=source.marks)
    else:
        source.match.report()

    def build(row: Row) -> Example:
        if _is_marked_bad(source, row):
            raise SkipRowError(_NOT_TO_LEARN)
        messages, tools = source.read(source.match, row)
        messages = _cut_after_last_answer(messages)
        questions = [message.content for message in messages if message.role == "user"]
        return Example("\n".join(questions), tools, tuple(messages))

    built = build_examples(source.rows, build, "conversation", _REMEDY)
    turns = (message for _, example in built for message in example.target)
    if untaught := sum(turn.role == "assistant" and not turn.is_taught for turn in turns):
        log.info(f"Marked as not to be learnt, and so only context: {counted(untaught, 'answer')}.")
    return [
        Row(row.place, row.cells | {_EXAMPLE: example, _QUESTIONS: example.text})
        for row, example in built
    ]


def _list_examples(rows: Sequence[Row]) -> list[Example]:
    """Return the examples that `_keep_answered` put in the rows."""
    return [row.cells[_EXAMPLE] for row in rows]


def _cut_after_last_answer(messages: list[Turn]) -> list[Turn]:
    """Drop the turns after the last taught answer, or skip a conversation that has none."""
    roles = [message.role for message in messages]
    after_question = range(roles.index("user"), len(roles))
    answers = [number for number in after_question if roles[number] == "assistant"]
    if not answers:
        raise SkipRowError("with no assistant turn")
    taught = [number for number in answers if messages[number].is_taught]
    if not taught:
        raise SkipRowError(_NOT_TO_LEARN)
    return messages[: taught[-1] + 1]


def _is_marked_bad(source: _Source, row: Row) -> bool:
    """Tell whether one of the source's `marks` says not to learn the row."""
    return is_rejected({column: source.match.table.cell(row, column) for column in source.marks})


def _require_clear_labels(source: _Source) -> None:
    """Refuse a spare column `label` of 0 and 1, which may or may not mark bad answers."""
    table = source.match.table
    column = table.find(["label"])
    if column is None or column not in source.marks:
        return
    labels = {plain(cell) for cell in table.cells(column) if cell not in (None, "")}
    if labels in ({"0", "1"}, {"0.0", "1.0"}):
        raise InputError(
            f"In {table.file} the column '{column}' holds 0 and 1, which may be classes or "
            "may mark bad answers. Write false for the rows to leave out, or rename the column."
        )


def _read_prompts(source: _Source) -> list[Example | None]:
    """Return each conversation up to the user's last turn, or None if it has no question."""

    def read_prompt(row: Row) -> Example | None:
        try:
            messages, tools = source.read(source.match, row)
        except NoQuestionError:
            return None
        except SkipRowError as reason:
            raise InputError(f"{row.place} is a conversation {reason}. Repair it.") from None
        while messages[-1].role != "user":
            messages.pop()
        return Example(messages[-1].content, tools, tuple(messages))

    return [read_prompt(row) for row in source.rows]
