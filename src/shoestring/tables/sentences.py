"""Sentences as lists of words with their tags, from CoNLL files, JSON or tables."""

import logging
import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from shoestring.errors import InputError
from shoestring.readers.conll import WORD_LINES, is_named_conll
from shoestring.readers.fields import plain
from shoestring.readers.selection import listed
from shoestring.readers.sources import find_files
from shoestring.settings.architecture import Architecture
from shoestring.settings.head import TaskCard
from shoestring.settings.schema import Settings
from shoestring.tables.columns import Columns, label_of, list_of, text_of, usable
from shoestring.tables.examples import Example, Fields, Row, TaskData, free_name
from shoestring.tables.rows import Read, read_held_out, read_splits, reader
from shoestring.tables.splitting import held_apart
from shoestring.tasks.tabular import in_order, require_known, warn_of_untaught
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_WORDS = ("tokens", "words", "form", "text", "sentence")
_TAGS = ("tags", "labels", "ner_tags", "ner", "upos", "pos_tags", "pos", "tag", "label")
_MOST_TAGS = 10_000
_OPENING, _CLOSING = '"([{“‘«¿¡', '")]}”’».,;:!?…'


class Sentence(NamedTuple):
    """The target of an example."""

    words: list[str]
    tags: list[str]  # empty if they are to be predicted


def load_sentences(settings: Settings, _: Tokenizer) -> TaskData:
    train, valid, test = read_splits(settings, _reader(settings), _reader(settings, "any"))
    fields = _fields(train, settings, {})
    train, valid = held_apart(train, valid, fields, settings)
    (taught, taught_at), (held, held_at) = _tagged(train, fields), _tagged(valid, fields)
    if not 1 < len(taught_at) <= _MOST_TAGS:
        problem = f"'{fields.label}' has {counted(len(taught_at), 'distinct tag')}. The columns are"
        raise _columns(train).unclear(problem, _columns(train).values, "task.label_field")
    if settings.data.rules > 1 and all(len(example.target.words) == 1 for example in taught):
        raise InputError(
            f"In {_columns(train).file} every sentence has one word. Give a table a sentence in "
            "each row, or write a word and its tag on each line of a .conll file, with an empty "
            "line between sentences. To label single words, use --task classify."
        )
    warn_of_untaught({tag: place for tag, place in held_at.items() if tag not in taught_at})
    data = TaskData(fields, taught, {"dev": held}, labels=in_order(taught_at | held_at))
    if test:
        found = _untagged(test, _fields(test, settings, {"text": fields.text}, needs_tags=False))
        data.tests["test"] = [each or _example([], []) for each in found]
    return data


def load_held_out(settings: Settings, _: Tokenizer, config: Architecture) -> TaskData:
    rows = read_held_out(settings, _reader(settings))
    fields = _fields(rows, settings, config.head.task or {})
    examples, places = _tagged(rows, fields)
    require_known(places, config.head.labels)
    return TaskData(fields, [], {"dev": examples})


def read_untagged(
    settings: Settings, config: Architecture
) -> tuple[list[Row], Fields, list[Example | None]]:
    """Rows of running text gain the `tokens` that it was split into."""
    rows = _reader(settings, "any")(find_files(settings.corpus), must_match=True)
    fields = _fields(rows, settings, config.head.task or {}, needs_tags=False)
    examples = _untagged(rows, fields)
    own_tokens = free_name("tokens", {name for _, row in rows for name in row})
    for (_, row), example in zip(rows, examples, strict=True):
        row.pop(WORD_LINES, None)
        if isinstance(row.get(fields.text), list):
            continue
        if "tokens" in row and fields.text != "tokens":
            row[own_tokens] = row.pop("tokens")
        row["tokens"] = example.target.words if example else []
    return rows, fields, examples


def split_words(text: str) -> list[str]:
    """At spaces, and around the punctuation at either end of a word."""
    words: list[str] = []
    for chunk in text.split():
        opened = chunk.lstrip(_OPENING)
        word = opened.rstrip(_CLOSING)
        if initials := re.match(r"([^\W\d]\.){2,}", opened):
            word = max(word, initials[0], key=len)
        if re.search(r"\w", word):
            closing = re.findall(r"\.+|.", opened.removeprefix(word))
            words += [*chunk.removesuffix(opened), word, *closing]
        else:
            words.append(chunk)
    return words


def _reader(settings: Settings, words: str = "tagged") -> Read:
    named = filter(None, (settings.data.text_field, settings.task.label_field))
    read = reader(settings, (*_WORDS, *_TAGS, *map(plain, named)), words=words)

    def without_raw_text(files: Iterable[Path], **options: Any) -> list[Row]:
        """Read the files, less the raw text that a treebank has beside its sentences."""
        chosen = [file for file in files if is_named_conll(file.name)] or [*files]
        if others := [file.name for file in files if file not in chosen]:
            log.info(f"Reading the CoNLL files only, and not {listed(others)}.")
        return read(chosen, **options)

    return without_raw_text


def _columns(rows: Sequence[Row]) -> Columns:
    columns = Columns(rows)
    columns.values.pop(WORD_LINES, None)
    return columns


def _fields(
    rows: Sequence[Row], settings: Settings, card: TaskCard, needs_tags: bool = True
) -> Fields:
    columns, asked = _columns(rows), settings.data.text_field
    words = columns.first_of(filter(None, (*_WORDS[:3], card.get("text"), *_WORDS[3:])))
    if asked:
        words = columns.named(asked, "data.text_field")
    if words is None:
        problem = "it is unclear which column holds the words"
        raise columns.unclear(problem, columns.values, "data.text_field")
    if not needs_tags:
        return Fields(words, None, None)
    if asked := settings.task.label_field:
        return Fields(words, None, columns.named(asked, "task.label_field"))
    others = [name for name in columns.values if name != words]
    if not others:
        raise InputError(f"{columns.file} has words and no tags. Add a column `tags`.")
    trained = columns.first_of(filter(None, [card.get("label")]))
    last = others[-1:] if WORD_LINES in rows[0][1] or len(others) == 1 else []
    likely = [trained] if trained else [name for name in others if plain(name) in _TAGS] or last
    if len(likely) != 1:
        problem = "it is unclear which column holds the tags"
        raise columns.unclear(problem, likely or others, "task.label_field")
    if others[1:] and not trained:
        log.info(f"Taking the tags from column '{likely[0]}'. Set task.label_field to change it.")
    return Fields(words, None, likely[0])


def _items(cell: Any) -> list[Any]:
    return text_of(cell).split() if (items := list_of(cell)) is None else items


def _example(words: list[str], tags: list[str]) -> Example:
    return Example(" ".join(words), None, Sentence(words, tags))


def _words(items: Sequence[Any], place: str) -> list[str]:
    words = [*map(text_of, items)]
    if not all(words):
        raise InputError(f"{place}: word {words.index('') + 1} is empty. Fill it in or remove it.")
    return words


def _tagged(rows: Sequence[Row], fields: Fields) -> tuple[list[Example], dict[str, str]]:
    """With the place where each tag first stands."""
    if not rows:
        return [], {}
    columns, places = _columns(rows), dict[str, str]()
    text = columns.named(fields.text, "data.text_field")
    label = columns.named(str(fields.label), "task.label_field")
    examples: list[Example | None] = []
    for place, row in rows:
        words, tags = _words(_items(row.get(text)), place), [*map(label_of, _items(row.get(label)))]
        if len(words) != len(tags) or not all(tags):
            raise InputError(
                f"{place} has {counted(len(words), 'token')} and "
                f"{counted(len([*filter(None, tags)]), 'tag')}. Give each token one tag."
            )
        for tag, line in zip_longest(tags, row.get(WORD_LINES, ())):
            if tag not in places:
                places[tag] = f"{place.rpartition(', ')[0]}, line {line}" if line else place
        examples.append(_example(words, tags) if words else None)
    return usable(rows, examples), places


def _untagged(rows: Sequence[Row], fields: Fields) -> list[Example | None]:
    def example(place: str, cell: Any) -> Example | None:
        is_prose = list_of(cell) is None and plain(fields.text) not in _WORDS[:3]
        words = split_words(text_of(cell)) if is_prose else _words(_items(cell), place)
        return _example(words, []) if words else None

    return [example(place, row.get(fields.text)) for place, row in rows]
