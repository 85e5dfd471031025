"""Labelled examples: as they are read, and as ids."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from shoestring.readers.places import Row
from shoestring.settings.architecture import Architecture
from shoestring.tokenizer.special_tokens import (
    Vocabulary,
    find_second_segment,
    special_ids,
    template,
)
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.hashing import fingerprint

Cells = dict[str, Any]  # by column

GROUP = "$group"  # the cell in which a row is given its group


class Example(NamedTuple):
    """What a task makes of one row."""

    text: str
    pair: str | None = None
    target: Any = None  # a label, a number, a list of right answers, or None in a test set
    group: str | None = None  # of rows that a split keeps together; None if files set the split


class Fields(NamedTuple):
    """The columns that a task's examples come from."""

    text: str
    pair: str | None
    label: str | None

    @property
    def texts(self) -> list[str]:
        """The column of the text, and that of the pair if there is one."""
        return [column for column in (self.text, self.pair) if column]


Inputs = tuple[list[Row], Fields, list[Example | None]]  # to predict for: None where there is none


@dataclass
class TaskData:
    """The examples of a task, by split."""

    fields: Fields
    train: list[Example]
    valid: dict[str, list[Example]]  # by source, each of which is also scored alone
    tests: dict[str, list[Example]] = field(default_factory=dict)  # by prediction file
    labels: tuple[str, ...] = ()

    @property
    def labelled(self) -> list[Example]:
        """The training examples, and then the held-out ones."""
        return [example for part in (self.train, *self.valid.values()) for example in part]

    @property
    def identity(self) -> str:
        """A fingerprint of the labelled examples, by which a resumed run knows its data."""

        def contents(examples: list[Example]) -> list[tuple[Any, ...]]:
            return [(example.text, example.pair, example.target) for example in examples]

        valid = {name: contents(part) for name, part in self.valid.items()}
        return fingerprint(contents(self.train), valid)

    def as_learnt(self, folds: int) -> "TaskData":
        """Return the data of the exported model, which learns every row after cross-validation."""
        if folds == 1:
            return self
        return replace(self, train=self.labelled, valid={})


class Encoded(NamedTuple):
    """An example as the ids that a model reads."""

    ids: list[int]
    second: int  # where the second segment starts
    is_cut: bool
    target: Any  # a label's number, a number, or the right answers
    answers: Sequence[list[int]] = ()  # their ids
    later_chunks: Sequence[list[int]] = ()  # of a text that is longer than one row

    @property
    def chunks(self) -> list[list[int]]:
        """Every row that the text is read in."""
        return [self.ids, *self.later_chunks]


def free_name(name: str, taken: Container[str]) -> str:
    """Return a new name for a column of the user's, whose own name one of ours needs."""
    while name in taken:
        name = f"old_{name}"
    return name


def group_of(row: Row) -> str | None:
    """Return the group that a draw put a row in, or None if the user's files set its split."""
    return row.cells.get(GROUP)


def frame(
    examples: Sequence[Example],
    tokenizer: Tokenizer,
    config: Architecture,
    length: int,
    keep_end: bool = False,
) -> list[Encoded]:
    """Encode each text or pair between the model's special tokens, in `length` ids at most.

    One that is too long loses its end or, with `keep_end`, its beginning.
    """
    specials = special_ids(Vocabulary.of(tokenizer), config)
    firsts = tokenizer.encode_enough([example.text for example in examples], length, keep_end)
    seconds = tokenizer.encode_enough([example.pair or "" for example in examples], length)
    encoded = []
    for example, first, second in zip(examples, firsts, seconds, strict=True):
        is_pair = example.pair is not None
        slots = template(config, is_pair)
        room = max(1, length - sum(slot in specials for slot in slots))
        is_cut = len(first) + len(second) > room
        if keep_end:
            texts = {"$A": first[-room:], "$B": []}
        else:
            texts = dict(zip(("$A", "$B"), _cut_longest(first, second, room), strict=True))
        parts = [texts.get(slot, [specials.get(slot, 0)]) for slot in slots]
        ids = [token for part in parts for token in part] or [specials["eos"]]
        boundary = len(ids)
        if is_pair:
            boundary = sum(map(len, parts[: find_second_segment(config)]))
        encoded.append(Encoded(ids, boundary, is_cut, example.target))
    return encoded


def _cut_longest(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    """Cut two texts to fit as stock tokenizers do: the shorter keeps up to half of the room."""
    if len(first) > len(second):
        return _cut_longest(second, first, room)[::-1]
    if len(first) + len(second) > room:
        first = first[: room // 2]
    return first, second[: room - len(first)]
