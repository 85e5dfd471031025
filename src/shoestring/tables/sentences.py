"""The data of tagging: sentences with a tag for each word, from CoNLL files, JSON or tables."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from shoestring.errors import InputError
from shoestring.readers.conll import WORD_LINES, WORD_NUMBERS, is_named_conll
from shoestring.readers.fields import plain
from shoestring.readers.places import Place, Row
from shoestring.readers.sources import find_files
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables.cells import as_label, as_text
from shoestring.tables.entity_tags import OUTSIDE, list_plain_tags, parse_entity_tags
from shoestring.tables.examples import Example, Fields, Inputs, TaskData, free_name, group_of
from shoestring.tables.labels import in_order, require_known, warn_of_untaught
from shoestring.tables.lists import as_list
from shoestring.tables.rows import Read, read_held_out, read_splits, reader
from shoestring.tables.schema import ColumnMatch, Schema, match_columns
from shoestring.tables.skipping import SkipRowError, build_examples
from shoestring.tables.spans import SPAN_SCHEMA, holds_spans, read_spanned
from shoestring.tables.splitting import held_apart
from shoestring.tables.table import Table
from shoestring.tables.word_columns import (
    FIRST_RULES_SCHEMA,
    LAYOUT,
    TAG_NAMES,
    TEXT_NAMES,
    TOKEN_NAMES,
    WORD_SCHEMA,
)
from shoestring.tables.word_rows import arrange_sentences
from shoestring.tables.words import Sentence, split_words
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import counted, listed

log = logging.getLogger(__name__)

_MOST_TAGS = 10_000
_NO_COLUMNS = Fields("", None, None)


def load_sentences(settings: Settings, _: Tokenizer) -> TaskData:
    """Read the training, held-out and test sentences of a tagging run."""
    splits = read_splits(settings, _make_reader(settings), _make_reader(settings, "any"))
    train, valid, test = (_arrange(rows, settings) for rows in splits)
    match = _match_tagged(train, settings, _NO_COLUMNS)
    train, valid = held_apart(train, valid, match.fields, settings)
    taught, taught_at = _read_tagged(match, train)
    held, held_at = _read_tagged(match.carry_to(valid), valid)
    if not 1 < len(taught_at) <= _MOST_TAGS:
        tags = counted(len(taught_at), "distinct tag")
        problem = f"'{match.fields.label}' has {tags}. The columns are"
        raise match.refusal(problem, match.schema.roles[-1])
    _require_sentences(taught, match)
    warn_of_untaught({tag: place for tag, place in held_at.items() if tag not in taught_at})
    data = TaskData(match.fields, taught, {"dev": held}, labels=in_order(taught_at | held_at))
    _explain_missing_entity_scores(data.labels)
    if test:
        examples = _read_untagged(_match_untagged(test, settings, match.fields), test)
        data.tests["test"] = [each or _make_example(Sentence([], [])) for each in examples]
    return data


def load_held_out(settings: Settings, _: Tokenizer, config: Architecture) -> TaskData:
    """Read the tagged sentences on which `evaluate` scores a model."""
    rows = _arrange(read_held_out(settings, _make_reader(settings)), settings)
    match = _match_tagged(rows, settings, _trained_fields(config))
    examples, places = _read_tagged(match, rows)
    require_known(places, config.head.labels)
    if len(examples) > 1:
        _require_sentences(examples, match)
    return TaskData(match.fields, [], {"dev": examples})


def read_inputs(settings: Settings, config: Architecture, given: list[Row] | None = None) -> Inputs:
    """Read the sentences to predict for. A row of running text gains the `tokens` that it has."""
    read = _make_reader(settings, "any")
    rows = _arrange(given or read(find_files(settings.corpus), must_match=True), settings)
    match = _match_untagged(rows, settings, _trained_fields(config))
    examples = _read_untagged(match, rows)
    column = match.fields.text
    spare_name = free_name("tokens", match.table.names)
    for row, example in zip(rows, examples, strict=True):
        row.cells.pop(WORD_LINES, None)
        if isinstance(match.table.cell(row, column), list):
            continue
        if "tokens" in row.cells and column != "tokens":
            row.cells[spare_name] = row.cells.pop("tokens")
        row.cells["tokens"] = []
        if example:
            row.cells["tokens"] = example.target.words
    return rows, match.fields, examples


def _make_reader(settings: Settings, words: str = "tagged") -> Read:
    """Return a reader of sentences. With `words="any"`, their files need not have tags."""
    read = reader(settings, _word_schema(settings).header_names(settings), words=words)

    def read_without_raw_text(files: Iterable[Path], **options: Any) -> list[Row]:
        """Read the files, less the raw text that a treebank has beside its sentences."""
        every = list(files)
        chosen = [file for file in every if is_named_conll(file.name)] or every
        others = [file.name for file in every if file not in chosen]
        if others:
            log.info(f"Reading the CoNLL files only, and not {listed(others)}.")
        return read(chosen, **options)

    return read_without_raw_text


def _word_schema(settings: Settings) -> Schema:
    """Return the schema of words and tags under the run's `data.rules`."""
    if settings.data.rules == 1:
        return FIRST_RULES_SCHEMA
    return WORD_SCHEMA


def _arrange(rows: list[Row], settings: Settings) -> list[Row]:
    """Return a row for each sentence. The first rules take the rows as they are."""
    if _word_schema(settings) is FIRST_RULES_SCHEMA:
        return rows
    return arrange_sentences(rows, settings)


def _trained_fields(config: Architecture) -> Fields:
    """Return the columns of the words and the tags in the model's training."""
    card = config.head.task or {}
    return Fields(card.get("text") or "", None, card.get("label"))


def _match_tagged(rows: Sequence[Row], settings: Settings, trained: Fields) -> ColumnMatch:
    """Find the columns of words and tags, or else of a text and its spans, and say which."""
    table = Table(rows)
    if _has_spans(table, settings):
        match = match_columns(rows, SPAN_SCHEMA, settings, _usable_span_columns(table, trained))
    else:
        match = match_columns(rows, _word_schema(settings), settings, _usable(table, trained))
    match.report(also_used=_list_structure(table))
    return match


def _list_structure(table: Table) -> list[str]:
    """Return the columns that only number the words, or that joined them into sentences."""
    if WORD_LINES not in table.names:
        return []
    ids = [column for column in table.names if not isinstance(table.cells(column)[0], list)]
    return [WORD_LINES, WORD_NUMBERS, *ids]


def _match_untagged(rows: Sequence[Row], settings: Settings, trained: Fields) -> ColumnMatch:
    """Find the column of words or of running text in rows to predict for."""
    schema = _word_schema(settings).without_targets()
    return match_columns(rows, schema, settings, _usable(Table(rows), trained))


def _has_spans(table: Table, settings: Settings) -> bool:
    """Tell whether entities are given as spans. A usual column of tags comes before them."""
    if WORD_LINES in table.names:
        return False
    named = table.find([settings.task.label_field])
    if named:
        return holds_spans(table, named)
    spans = [column for column in table.names if holds_spans(table, column)]
    has_tags = any(column not in spans for column in table.find_all(TAG_NAMES))
    return bool(spans) and not (has_tags and table.find(TOKEN_NAMES))


def _usable_span_columns(table: Table, trained: Fields) -> dict[str, str | None]:
    """Return the trained columns by role, if the table has spans in the trained one."""
    column = table.find([trained.label])
    if column and holds_spans(table, column):
        return {"text": trained.text, "spans": column}
    return {}


def _usable(table: Table, trained: Fields) -> dict[str, str | None]:
    """Return, by role, the trained columns that mean the same in this table.

    Words that are split already come before running text. A column's number holds only in a file
    whose words stand where they stood in training.
    """
    is_vague = trained.text.isdigit() or plain(trained.text) in TEXT_NAMES
    if table.find([trained.text]) and not (is_vague and table.find(TOKEN_NAMES)):
        return {"words": trained.text, "tags": trained.label}
    if trained.label and not trained.label.isdigit():
        return {"tags": trained.label}
    return {}


def _read_tagged(match: ColumnMatch, rows: Sequence[Row]) -> tuple[list[Example], dict[str, Place]]:
    """Return the rows' examples, and the place where each tag first stands."""
    if match.schema is SPAN_SCHEMA:
        sentences = read_spanned(match, rows)
    else:
        sentences = build_examples(rows, lambda row: _read_sentence(match, row))
    places: dict[str, Place] = {}
    for row, sentence in sentences:
        for position, tag in enumerate(sentence.tags):
            if tag not in places:
                places[tag] = _locate_word(row, position)
    return [_make_example(sentence, group_of(row)) for row, sentence in sentences], places


def _locate_word(row: Row, position: int) -> Place:
    """Return the line of a word if it has one of its own, or else the place of its sentence."""
    if WORD_LINES in row.cells:
        return row.place._replace(number=row.cells[WORD_LINES][position])
    return row.place


def _read_sentence(match: ColumnMatch, row: Row) -> Sentence:
    """Return a row's words and tags, and refuse it unless each word has one tag."""
    words = _read_words(match, row)
    tags = [as_label(item) for item in _read_flat(match, "tags", row)]
    if len(words) != len(tags) or not all(tags):
        given = counted(sum(1 for tag in tags if tag), "tag")
        raise InputError(
            f"{row.place} has {counted(len(words), 'token')} and {given}. Give each token one "
            f"tag. An accepted layout: {LAYOUT}"
        )
    if not words:
        raise SkipRowError("without words")
    return Sentence(words, tags)


def _read_words(match: ColumnMatch, row: Row) -> list[str]:
    """Return a row's words, and refuse an empty one."""
    words = [as_text(item) for item in _read_flat(match, "words", row)]
    if not all(words):
        position = words.index("")
        raise InputError(
            f"{_locate_word(row, position)}: word {position + 1} is empty. Fill it in or remove it."
        )
    return words


def _read_flat(match: ColumnMatch, role: str, row: Row) -> list[Any]:
    """Return the items of a row's words or tags, and refuse lists or objects among them."""
    items = match.read(role, row)
    for item in items:
        if isinstance(item, list | dict):
            raise InputError(
                f"{row.place}: the {role} in '{match.column(role)}' hold {str(item)[:60]}, which "
                f"is no string. An accepted layout: {LAYOUT}"
            )
    return items


def _read_untagged(match: ColumnMatch, rows: Sequence[Row]) -> list[Example | None]:
    """Return an example for each row, or None where it has no words."""
    column = match.fields.text
    examples: list[Example | None] = []
    for row in rows:
        cell = match.table.cell(row, column)
        if as_list(cell) is None and plain(column) not in TOKEN_NAMES:
            words = split_words(as_text(cell))
        else:
            words = _read_words(match, row)
        if words:
            examples.append(_make_example(Sentence(words, [])))
        else:
            examples.append(None)
    return examples


def _make_example(sentence: Sentence, group: str | None = None) -> Example:
    """Return the example whose text is the sentence's words, joined by spaces."""
    return Example(" ".join(sentence.words), None, sentence, group)


def _require_sentences(examples: Sequence[Example], match: ColumnMatch) -> None:
    """Refuse data in which nothing showed where a sentence ends, so that each word is one."""
    if match.schema is FIRST_RULES_SCHEMA:
        return
    if all(len(example.target.words) == 1 for example in examples):
        raise InputError(
            f"In {match.table.file} every sentence has one word. Add a column `sentence_id` that "
            "the consecutive rows of a sentence share, or leave an empty line between sentences. "
            "To label single words, use --task classify."
        )


def _explain_missing_entity_scores(labels: Sequence[str]) -> None:
    """Warn if the tags seem to mark entities, but some have no prefix to show where they begin."""
    if parse_entity_tags(labels):
        return
    unprefixed = list_plain_tags(labels)
    has_prefixes = any(label.startswith(("B-", "I-")) for label in labels)
    if unprefixed and (has_prefixes or OUTSIDE in labels):
        log.warning(
            "Scoring accuracy alone. For entity scores, each tag must be O or have a prefix, as "
            f"B-PER does. These have none: {listed(unprefixed)}."
        )
