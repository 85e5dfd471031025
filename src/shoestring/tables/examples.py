"""Labelled examples: as read, as ids, and in the order of training."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from shoestring.data.sampler import scramble, shuffled
from shoestring.settings.architecture import Architecture
from shoestring.tokenizer.special_tokens import (
    Vocabulary,
    find_second_segment,
    special_ids,
    template,
)
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.files import fingerprint

Cells = dict[str, Any]  # by column
Row = tuple[str, Cells]  # where it stands, and its cells

GROUP = "$group"  # the cell in which a row is given its group
_POOL = 50  # batches whose examples are sorted together


class Example(NamedTuple):
    text: str
    pair: str | None = None
    target: Any = None  # a label, a number, a list of right answers, or None in a test set
    group: str | None = None  # of rows that a split keeps together; None if files set the split


class Fields(NamedTuple):
    text: str
    pair: str | None
    label: str | None


Inputs = tuple[list[Row], Fields, list[Example | None]]  # to predict for: None where there is none


@dataclass
class TaskData:
    fields: Fields
    train: list[Example]
    valid: dict[str, list[Example]]
    tests: dict[str, list[Example]] = field(default_factory=dict)  # by prediction file
    labels: tuple[str, ...] = ()

    @property
    def labelled(self) -> list[Example]:
        return [example for part in (self.train, *self.valid.values()) for example in part]

    @property
    def identity(self) -> str:
        valid = {name: [example[:3] for example in part] for name, part in self.valid.items()}
        return fingerprint([example[:3] for example in self.train], valid)

    def as_learnt(self, folds: int) -> "TaskData":
        """Return the data of the exported model, which learns every row after cross-validation."""
        if folds == 1:
            return self
        return replace(self, train=self.labelled, valid={})


class Encoded(NamedTuple):
    ids: list[int]
    second: int  # where the second segment starts
    is_cut: bool
    target: Any  # a label's number, a number, or the right answers
    answers: Sequence[list[int]] = ()  # their ids


def free_name(name: str, taken: Container[str]) -> str:
    """Rename a column of the user's whose name one of ours needs."""
    while name in taken:
        name = f"old_{name}"
    return name


def keep_found(rows: Sequence[Row], examples: Sequence[Example | None]) -> list[Example]:
    """Return the examples that are not None, each with the group of its row."""
    pairs = zip(rows, examples, strict=True)
    return [found._replace(group=cells.get(GROUP)) for (_, cells), found in pairs if found]


def frame(
    examples: Sequence[Example],
    tokenizer: Tokenizer,
    config: Architecture,
    length: int,
    keep_end: bool = False,
) -> list[Encoded]:
    """Each text or pair between the model's special tokens. One that is too long loses its end or,
    with `keep_end`, its beginning.
    """
    specials = special_ids(Vocabulary.of(tokenizer), config)
    firsts = tokenizer.encode_enough([example.text for example in examples], length, keep_end)
    seconds = tokenizer.encode_enough([example.pair or "" for example in examples], length)
    encoded = []
    for example, first, second in zip(examples, firsts, seconds, strict=True):
        words = template(config, example.pair is not None)
        room = max(1, length - sum(word in specials for word in words))
        is_cut = len(first) + len(second) > room
        first, second = (first[-room:], []) if keep_end else _cut_longest(first, second, room)
        parts = [{"$A": first, "$B": second}.get(word, [specials.get(word, 0)]) for word in words]
        ids = [token for part in parts for token in part] or [specials["eos"]]
        boundary = len(ids)
        if example.pair is not None:
            boundary = sum(map(len, parts[: find_second_segment(config)]))
        encoded.append(Encoded(ids, boundary, is_cut, example.target))
    return encoded


def _cut_longest(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    """As stock tokenizers do: the shorter keeps up to half of the room."""
    if len(first) > len(second):
        return _cut_longest(second, first, room)[::-1]
    first = first[: room // 2] if len(first) + len(second) > room else first
    return first, second[: room - len(first)]


class LengthGroupedSampler:
    """Each epoch has every example once, and any position follows from the seed alone."""

    def __init__(self, examples: Sequence[Encoded], batch_size: int, seed: int) -> None:
        self._examples, self._batch_size = examples, batch_size
        self._seed = scramble(np.array([seed], dtype=np.uint64))
        self._lengths = np.array([len(example.ids) for example in examples])
        self._epoch, self._order = -1, self._lengths

    def per_epoch(self) -> int:
        return len(self._examples)

    def read(self, start: int, count: int) -> list[Encoded]:
        return [self._at(*divmod(at, self.per_epoch())) for at in range(start, start + count)]

    def _at(self, epoch: int, place: int) -> Encoded:
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._arranged(epoch)
        example = self._examples[self._order[place]]
        if len(example.answers) > 1:  # one right answer to learn, and another in the next epoch
            return example._replace(answers=[example.answers[place % len(example.answers)]])
        return example

    def _arranged(self, epoch: int) -> np.ndarray:
        total, size, key = self.per_epoch(), self._batch_size, int(scramble(self._seed + epoch)[0])
        order = shuffled(np.arange(total), total, key)
        first = -epoch * total % size  # those before it finish the last epoch's batch
        if (count := (total - first) // size) > 0:
            whole = order[first : first + count * size]
            pool = min(_POOL, max(1, count // 4)) * size  # few batches must still be mixed
            whole = whole[np.lexsort((self._lengths[whole], np.arange(len(whole)) // pool))]
            batches = whole.reshape(count, size)[shuffled(np.arange(count), count, key ^ 1)]
            order[first : first + count * size] = batches.ravel()
        return order
