"""The schema of sentences that have a list of words and a list of tags."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from shoestring.errors import InputError
from shoestring.readers.conll import WORD_LINES, WORD_NUMBERS
from shoestring.readers.fields import plain
from shoestring.tables.cells import read_items
from shoestring.tables.entity_tags import parse_entity_tags
from shoestring.tables.schema import ColumnMatch, Role, Schema, find_usual
from shoestring.tables.spans import SPAN_LAYOUT
from shoestring.tables.table import Table

TOKEN_NAMES = ("tokens", "words", "form")  # whose cells are split into words already
WORD_NAMES = ("word", "token")  # in a table with a word to a row
TEXT_NAMES = ("text", "sentence")
TAG_NAMES = ("tags", "labels", "ner_tags", "ner", "upos", "pos_tags", "pos", "tag", "label")
LAYOUT = (
    f'{{"tokens": ["Ada", "left"], "tags": ["B-PER", "O"]}}, or character spans: {SPAN_LAYOUT}, '
    "or a word to a row under the header sentence_id,word,tag"
)
_LEAST_TO_JUDGE = 3  # sentences of several words


def list_data_columns(match: ColumnMatch) -> list[str]:
    """Return the free columns, less the line numbers that a reader adds."""
    return [column for column in match.free if column != WORD_LINES]


def _find_words(match: ColumnMatch, role: Role) -> list[str]:
    """Return the column with a usual name or, where the lines are numbered, the second one."""
    table = match.table
    if WORD_LINES not in table.names:
        return find_usual(match, role)
    words = find_usual(match, role)
    if not words and WORD_NUMBERS in table.names:
        words = match.find_free(["2"])
    has_alternatives = "3" in table.names
    if words and has_alternatives and _holds_no_words(table.cells(words[0])):
        problem = f"the column '{words[0]}' does not seem to hold the words. The columns are"
        raise match.refusal(problem, role, list_data_columns(match))
    return words


def _holds_no_words(sentences: Sequence[list[str]]) -> bool:
    """Tell whether a CoNLL column holds only numbers, only entity tags, or one id a sentence."""
    long = [items for items in sentences if len(items) > 1]
    if len(long) < _LEAST_TO_JUDGE:
        return False
    if all(len(set(items)) == 1 for items in long):
        return True
    return all(item.isdigit() for items in long for item in items) or bool(list_kinds(long))


def list_kinds(sentences: Sequence[list[str]]) -> set[str] | None:
    """Return the kinds of entity in a CoNLL column, such as PER, or None if it has other tags."""
    tags = parse_entity_tags(list({item for items in sentences for item in items}))
    if tags is None:
        return None
    return {tag.kind for tag in tags if tag.kind}


def _find_tags(match: ColumnMatch, role: Role) -> list[str]:
    """Return the columns with a usual name, or else the only other one, or the likeliest."""
    others = list_other_columns(match, WORDS)
    usual = [column for column in others if plain(column) in role.usual]
    if usual:
        return usual
    numbered = [column for column in others if column.isdigit()]
    if WORD_LINES in match.table.names and numbered:
        return [_choose_numbered(match.table, numbered)]
    return others


def list_other_columns(match: ColumnMatch, words_role: Role) -> list[str]:
    """Return the columns that may hold the tags. Refuse a table that has only words."""
    words = match.chosen.get("words") or words_role.find(match, words_role)
    if not words:
        problem = "it is unclear which column holds the words"
        raise match.refusal(problem, words_role, list_data_columns(match))
    others = [column for column in list_data_columns(match) if column not in words]
    if not others:
        raise InputError(
            f"{match.table.file} has words and no tags. Add a column `tags`. An accepted layout: "
            f"{LAYOUT}"
        )
    return others


def _choose_numbered(table: Table, columns: Sequence[str]) -> str:
    """Return the last of a CoNLL file's columns that marks entities, or else the last of all.

    Of nested entities it is the outer layer: a later one with the same kinds is an inner one.
    """
    kinds = {column: list_kinds(table.cells(column)) or set() for column in columns}
    marking = [column for column in columns if kinds[column]]
    if not marking:
        return columns[-1]
    for later, earlier in pairwise(reversed(marking)):
        if kinds[later].isdisjoint(kinds[earlier]):  # as entities are of the chunks before them
            return later
    return marking[0]


WORDS = Role(
    "words",
    read_items,
    (*TOKEN_NAMES, *WORD_NAMES, *TEXT_NAMES),
    "data.text_field",
    find=_find_words,
)
TAGS = Role("tags", read_items, TAG_NAMES, "task.label_field", is_target=True, find=_find_tags)
WORD_SCHEMA = Schema((WORDS, TAGS), LAYOUT, ("sentence_id", "sentence #", "entities", "spans"))


def _find_tags_by_first_rules(match: ColumnMatch, role: Role) -> list[str]:
    """Return the tags as `data.rules=1` finds them: by name, or else a CoNLL file's last column."""
    others = list_other_columns(match, _FIRST_WORDS)
    usual = [column for column in others if plain(column) in role.usual]
    if not usual and WORD_LINES in match.table.names:
        return others[-1:]
    return usual or others


_FIRST_WORDS = replace(WORDS, usual=(*TOKEN_NAMES, *TEXT_NAMES), find=find_usual)
FIRST_RULES_SCHEMA = Schema((_FIRST_WORDS, replace(TAGS, find=_find_tags_by_first_rules)), LAYOUT)
