"""The data of sentence vectors: pairs of texts that match, or that have a score or an NLI class."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shoestring.errors import InputError
from shoestring.readers.fields import plain
from shoestring.readers.places import Place, Row
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables.cells import NO_LABEL, as_label, as_text, read_number
from shoestring.tables.examples import Example, TaskData, group_of
from shoestring.tables.roles import COMMON_HEADERS, PAIR, TEXT, find_pair, find_text
from shoestring.tables.rows import read_held_out, read_splits, reader
from shoestring.tables.schema import ColumnMatch, Role, Schema, find_usual, match_columns
from shoestring.tables.skipping import SkipRowError, build_examples
from shoestring.tables.splitting import held_apart
from shoestring.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_FIRSTS = ("anchor", "query", "question")
_SECONDS = ("positive", "document", "passage", "answer")
_SCORES = ("score", "similarity", "relatedness", "label")
_SCORE_NAME = re.compile(r"score|similar|related|relevan|rating|grade|^sim$")
_CLASS_NAME = re.compile(r"label|gold|relation|judg|entail|nli|^class$")
_MOST_CLASSES = 4  # of NLI, with one for no class
_ID_NAME = re.compile(r".*id\d*|idx|index")
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_HIGHEST_SCORE = 10  # of the usual scales

# The classes of natural language inference, in lower case and without spaces or marks.
_ENTAILMENT = ("entailment", "entails", "entail", "entailed", "supports", "e")
_NEUTRAL = ("neutral", "notentailment", "nonentailment", "notentailed", "notenoughinfo", "n")
_CONTRADICTION = ("contradiction", "contradicts", "contradict", "contradictory", "refutes", "c")
_NLI_SCORES = (
    dict.fromkeys(_ENTAILMENT, 1.0)
    | dict.fromkeys(_NEUTRAL, 0.5)
    | dict.fromkeys(_CONTRADICTION, 0.0)
)
_NLI_NUMBERINGS = ({"0", "1", "2"}, {"-1", "0", "1", "2"}, {"1", "2", "3"})  # -1 is no class


def _score_nli_class(cell: Any) -> float | None:
    """Return 1 for an entailment, 0.5 for neutral, 0 for a contradiction, and otherwise None."""
    return _NLI_SCORES.get(re.sub(r"[\W_]", "", as_text(cell).casefold()))


def read_score(cell: Any, place: Place) -> float | None:
    """Return how alike a cell says that two texts are, by a number or by an NLI class."""
    score = _score_nli_class(cell)
    if score is not None:
        return score
    text = as_text(cell)
    if re.fullmatch(r"[^\W\d]\D*", text) and text.lower() not in (*NO_LABEL, "na"):
        raise InputError(
            f"{place}: '{text[:40]}' is no score. Write a number that is higher for texts that are "
            "more alike, or an NLI class: entailment, neutral or contradiction."
        )
    return read_number(cell, place)


def _find_first(match: ColumnMatch, role: Role) -> list[str]:
    """Return a column such as `query` if one such as `document` goes with it, or else any text."""
    firsts = match.find_free(_FIRSTS)
    if firsts and match.find_free(_SECONDS):
        return firsts[:1]
    return find_text(match, role)


def _find_second(match: ColumnMatch, role: Role) -> list[str]:
    """Return the column of the second text, or refuse a table that has none."""
    seconds = []
    if plain(match.column("text")) in _FIRSTS:
        seconds = match.find_free(_SECONDS)[:1]
    seconds = seconds or find_pair(match, role)
    if not seconds:
        raise match.refusal("each row needs a second text. The columns are", role)
    return seconds


def _find_score(match: ColumnMatch, role: Role) -> list[str]:
    """Return the column with a usual name or with NLI classes, or [] if every pair matches.

    A column of small numbers may say that some pairs do not match, so it is never passed over.
    """
    usual = find_usual(match, role)
    if usual:
        return usual
    texts = match.find_free([*_FIRSTS, *_SECONDS])
    others = [column for column in match.free if column not in texts]
    classes = [column for column in others if _may_hold_classes(match, column)]
    if classes:
        return classes
    numbers = [column for column in others if _holds_small_numbers(match, column)]
    for column in numbers:
        _refuse_numbered_classes(match, column)
    if numbers:
        problem = (
            "it is unclear whether every pair matches (then set task.label_field=none), or one of "
            "these is a score that is higher for texts that are more alike"
        )
        raise match.refusal(problem, role, numbers)
    return []


def _list_values(match: ColumnMatch, column: str) -> set[str]:
    """Return the distinct values in a column, less empty cells and the `-` of no class."""
    return {as_label(cell) for cell in match.table.cells(column)} - {"", "-"}


def _holds_nli_names(match: ColumnMatch, column: str) -> bool:
    """Tell whether a column names at least two classes of NLI."""
    return len({_score_nli_class(value) for value in _list_values(match, column)} - {None}) > 1


def _may_hold_classes(match: ColumnMatch, column: str) -> bool:
    """Tell whether a column has NLI classes, or has a few values and is named as theirs are."""
    has_few_values = 1 < len(_list_values(match, column)) <= _MOST_CLASSES
    is_so_named = bool(_CLASS_NAME.search(plain(column)))
    return _holds_nli_names(match, column) or (is_so_named and has_few_values)


def _holds_small_numbers(match: ColumnMatch, column: str) -> bool:
    """Tell whether a column that is no id varies over a range that scores might have."""
    values = {value.casefold() for value in _list_values(match, column)}
    if len(values) < 2 or _ID_NAME.fullmatch(plain(column)):
        return False
    if values in ({"true", "false"}, {"yes", "no"}):
        return True
    if not all(_NUMBER.fullmatch(value) for value in values):
        return False
    return all(abs(float(value.replace(",", "."))) <= _HIGHEST_SCORE for value in values)


def _refuse_numbered_classes(match: ColumnMatch, column: str) -> None:
    """Refuse NLI classes that go by number, since data sets do not agree on their order."""
    values = _list_values(match, column)
    numbers = {value for value in values if _NUMBER.fullmatch(value)}
    if _SCORE_NAME.search(plain(column)) or len(numbers) < 2:
        return
    is_nli = bool(match.table.find(["premise", "hypothesis"]))
    has_few_classes = any(numbers <= numbering for numbering in _NLI_NUMBERINGS)
    has_three_classes = numbers in _NLI_NUMBERINGS and not match.table.find(["query"])
    if (is_nli and has_few_classes) or has_three_classes:
        raise InputError(
            f"In {match.table.file}, '{column}' seems to number the classes of natural language "
            "inference (NLI), and data sets differ on which number is which. Write entailment, "
            "neutral and contradiction instead. Only if a higher number means that the texts are "
            "more alike, rename the column to `score`."
        )


_FIRST_TEXT = replace(TEXT, usual=(*_FIRSTS, *TEXT.usual), find=_find_first)
_SECOND_TEXT = replace(PAIR, usual=(*_SECONDS, *PAIR.usual), is_optional=False, find=_find_second)
_SCORE = Role(
    "label",
    read_score,
    _SCORES,
    "task.label_field",
    is_target=True,
    is_optional=True,
    find=_find_score,
)
SCHEMA = Schema(
    (_FIRST_TEXT, _SECOND_TEXT, _SCORE),
    '{"query": "Who is late?", "document": "The Rabbit."}, with a "score" unless all pairs match',
    COMMON_HEADERS,
)
_FIRST_SCORE = replace(_SCORE, kind=read_number, find=find_usual)
_FIRST_RULES_SCHEMA = replace(SCHEMA, roles=(_FIRST_TEXT, _SECOND_TEXT, _FIRST_SCORE))


def load_pairs(settings: Settings, _: Tokenizer) -> TaskData:
    """Read the training, held-out and test pairs of an embedding run."""
    if settings.batch.size < 2:
        raise InputError(
            "Setting batch.size: embed compares the pairs of a batch. Make it 2 or more."
        )
    train, valid, test = read_splits(settings, reader(settings, SCHEMA.header_names(settings)))
    match = _match_pairs(train, settings, {})
    fields = match.fields
    train, valid = held_apart(train, valid, fields, settings, by_either_text=not fields.label)
    taught = _read_pairs(match, train)
    held = _read_pairs(match.carry_to(valid), valid)
    data = TaskData(fields, taught, {"dev": held})
    if fields.label and len({example.target for example in data.train}) < 2:
        raise InputError(
            f"Every training pair has the same '{fields.label}'. If they all match, say so: "
            "--set task.label_field=none."
        )
    if test:
        texts = match.carry_to(test, with_targets=False)
        data.tests["test"] = [
            Example(texts.read("text", row) or "", texts.read("pair", row) or "") for row in test
        ]
    return data


def load_held_out(settings: Settings, _: Tokenizer, config: Architecture) -> TaskData:
    """Read the pairs on which `evaluate` scores a model. Either kind will do for any model."""
    trained = {role: name for role, name in SCHEMA.trained_columns(config).items() if name}
    headers = SCHEMA.header_names(settings, trained.values())
    rows = read_held_out(settings, reader(settings, headers))
    match = _match_pairs(rows, settings, trained)
    return TaskData(match.fields, [], {"dev": _read_pairs(match, rows)})


def _match_pairs(rows: Sequence[Row], settings: Settings, trained: dict[str, str]) -> ColumnMatch:
    """Find the columns of the two texts and of any score, and say what they are taken to mean."""
    schema = SCHEMA
    if settings.data.rules == 1:
        schema = _FIRST_RULES_SCHEMA
    match = match_columns(rows, schema, settings, trained)
    match.report()
    score = match.column("label")
    if score and _holds_nli_names(match, score):
        log.info(
            f"'{score}' has the classes of NLI. Entailments are drawn closest, then neutral "
            "pairs, and contradictions are pushed furthest apart."
        )
    if not score and match.free and not settings.task.label_field:
        log.warning(
            f"Every pair in {match.table.file} is taken to match. These columns are not used: "
            f"{', '.join(match.free[:10])}. If one holds scores, name it: "
            "--set task.label_field=NAME."
        )
    return match


def _read_pairs(match: ColumnMatch, rows: Sequence[Row]) -> list[Example]:
    """Return an example for each row that has both texts and, if pairs are scored, a score."""
    column = match.column("label")
    has_nli_names = False
    if column and match.schema is SCHEMA:
        _refuse_numbered_classes(match, column)
        has_nli_names = _holds_nli_names(match, column)

    def build(row: Row) -> Example:
        first = match.read("text", row)
        second = match.read("pair", row)
        if not first or not second:
            raise SkipRowError("without two texts")
        if not column:
            return Example(first, second, None, group_of(row))
        score = match.read("label", row)
        if has_nli_names:  # among which a number, such as -1, is no score
            score = _score_nli_class(match.table.cell(row, column))
        if score is None:
            raise SkipRowError("without a score")
        return Example(first, second, score, group_of(row))

    return [example for _, example in build_examples(rows, build)]
