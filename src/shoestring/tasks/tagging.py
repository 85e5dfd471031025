"""Token classification: a tag for each word, read at its first token."""

import logging
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shoestring.errors import InputError
from shoestring.events import Scores, UpdatePlan
from shoestring.hub.formats.registry import FORMATS
from shoestring.models.base import Model
from shoestring.protocols import MicroBatches, Term
from shoestring.scoring.tag_baselines import TAGGERS
from shoestring.scoring.tag_scores import count_tags, tag_metrics
from shoestring.settings.architecture import Architecture
from shoestring.settings.designs import DESIGNS
from shoestring.settings.schema import Settings
from shoestring.tables.entity_tags import OUTSIDE
from shoestring.tables.examples import Cells, Encoded, Example, TaskData
from shoestring.tables.labels import label_numbers
from shoestring.tables.sentences import load_held_out, load_sentences, read_inputs
from shoestring.tasks.base import FinetuneTask, TaskSpec, padded
from shoestring.tasks.preview import Piece, decode_all
from shoestring.tokenizer.special_tokens import Vocabulary, around_text
from shoestring.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_HEAD_LR = 0.16  # a fresh head has far to go


class Window(NamedTuple):
    """A window is as much of a sentence as fits in a row. An encoded one's target lists them."""

    ids: list[int]
    firsts: list[int]  # the position of each word's first token
    tags: list[int]


class TaggedBatch(NamedTuple):
    """A batch has a row for each window, and a target for each word."""

    inputs: Tensor
    attention_mask: Tensor
    firsts: Tensor  # among the positions of all rows, end to end
    targets: Tensor
    sizes: Tensor  # words in each sentence


class Tagging(FinetuneTask):
    """This task classifies the first token of each word."""

    head = "tags"
    needs_every_example = True

    def __init__(self, model: Model, settings: Settings, tokenizer: Tokenizer) -> None:
        super().__init__(model, settings, tokenizer)
        self._space = tokenizer.encode(" ")
        self._tags_of_spaces = _choose_space_tags(model.config.head.labels)

    @classmethod
    def require_model(cls, config: Architecture, name: str, task: str) -> None:
        """Refuse a design that transformers has no token-classification class for."""
        if not DESIGNS[config.design].tags_tokens:
            able = ", ".join(key for key in FORMATS if DESIGNS[key].tags_tokens)
            raise InputError(
                f"{name} has the design {config.design}, which no token-classification class "
                f"holds whole. For the task {task}, start from one of these: {able}."
            )

    @classmethod
    def with_head(cls, config: Architecture, data: TaskData) -> Architecture:
        """Return the architecture with a classifier for each token."""
        transforms = DESIGNS[config.design].transform_classifier
        return config.replace_head(
            labels=data.labels,
            label_kind="per_token",
            predicts_tokens=False,
            has_transform=transforms,
            pooler=False,
        )

    @classmethod
    def head_lr(cls, config: Architecture, data: TaskData) -> float:
        """Return the new head's rate, relative to how far the other weights move."""
        return _HEAD_LR

    @classmethod
    def encode(
        cls,
        examples: Sequence[Example],
        tokenizer: Tokenizer,
        config: Architecture,
        settings: Settings,
    ) -> list[Encoded]:
        """Return each sentence as ids, with a list of its windows as its target."""
        before, after = around_text(Vocabulary.of(tokenizer), config)
        number_of = label_numbers(config.head.labels)
        room = max(1, settings.data.length - len(before) - len(after))
        tokenized = tokenizer.encode_with_ends([example.text for example in examples])
        encoded = []
        for example, (ids, ends) in zip(examples, tokenized, strict=True):
            words = example.target.words
            ids = ids or [tokenizer.end_id]
            tags = [number_of(tag) or 0 for tag in example.target.tags] or [0] * len(words)
            whole = Window(ids, _find_first_tokens(words, ends, len(ids)), tags)
            encoded.append(_join_windows(_split_window(whole, room, before, after)))
        _report_windows(encoded, settings.data.length)
        return encoded

    @classmethod
    def show_example(
        cls, example: Encoded, tokenizer: Tokenizer, config: Architecture
    ) -> list[Piece]:
        """Return the words as the model reads them, each followed by the tag that it is taught."""
        _, after = around_text(Vocabulary.of(tokenizer), config)
        pieces = []
        for ids, firsts, tags in example.target:
            bounds = [*firsts, len(ids) - len(after)]
            pieces.append(Piece(decode_all(tokenizer, ids[: bounds[0]]).strip()))
            for (start, end), tag in zip(pairwise(bounds), tags, strict=True):
                pieces.append(Piece(f" {decode_all(tokenizer, ids[start:end]).strip()}"))
                pieces.append(Piece(config.head.labels[tag], is_taught=True))
            pieces.append(Piece(f" {decode_all(tokenizer, after)}"))
        return pieces

    def target_count(self, example: Encoded) -> int:
        """Count the tags in a sentence."""
        return sum(len(window.tags) for window in example.target)

    def collate(self, examples: Sequence[Encoded], plan: UpdatePlan) -> MicroBatches:
        """Batch window by window, so that a long sentence needs no more memory than a short one."""
        windows = [window for example in examples for window in example.target if window.tags]
        return super().collate([_join_windows([self._tag_spaces(each)]) for each in windows], plan)

    def _tag_spaces(self, window: Window) -> Window:
        """Return the window with a tag for each space that is a token of its own.

        The stock pipeline takes such a space for a word.
        """
        if not self._space or not self._tags_of_spaces:
            return window
        firsts = list(window.firsts)
        tags = list(window.tags)
        for first, tag in zip(window.firsts, window.tags, strict=True):
            if window.ids[first - 1 : first] == self._space:
                firsts.append(first - 1)
                tags.append(self._tags_of_spaces[tag])
        return Window(window.ids, firsts, tags)

    def batch(self, examples: Sequence[Encoded]) -> TaggedBatch:
        """Pad the windows of these sentences into a batch."""
        windows: list[Window] = [window for example in examples for window in example.target]
        inputs, attention_mask = padded([window.ids for window in windows], self.vocab.pad)
        length = inputs.shape[1]
        firsts = [row * length + at for row, window in enumerate(windows) for at in window.firsts]
        return TaggedBatch(
            inputs=inputs,
            attention_mask=attention_mask,
            firsts=_as_longs(firsts),
            targets=_as_longs(tag for window in windows for tag in window.tags),
            sizes=_as_longs(self.target_count(example) for example in examples),
        )

    def _word_logits(self, batch: TaggedBatch) -> Tensor:
        """Return [words, tags] logits. Scoring runs `eval.batch` windows at a time."""
        inputs = self.masked(batch.inputs)
        if self.training:
            return self.model.tag(inputs, batch.attention_mask, batch.firsts)
        count, length = inputs.shape
        size = self.settings.eval.batch  # a long sentence has many windows
        parts = []
        for start in range(0, count, size):
            rows = slice(start, start + size)
            places = batch.firsts - start * length
            places = places[(places >= 0) & (places < size * length)]
            parts.append(self.model.tag(inputs[rows], batch.attention_mask[rows], places))
        return torch.cat(parts)

    def forward(self, batch: TaggedBatch) -> dict[str, Term]:
        """Return the words' loss and accuracy and, in scoring, the counts of each sentence."""
        logits = self._word_logits(batch)
        targets = batch.targets
        if self.sample_labels:
            targets = logits.softmax(dim=1).multinomial(1)[:, 0]
        guesses = logits.argmax(dim=1)
        terms = {
            "loss": Term(F.cross_entropy(logits, targets, reduction="sum"), len(targets)),
            "accuracy": Term((guesses == targets).sum(), len(targets)),
        }
        if self.training:
            return terms
        true_tags = _split_by_sentence(targets, batch)
        guessed_tags = _split_by_sentence(guesses, batch)
        labels = self.model.config.head.labels
        counts = torch.from_numpy(count_tags(true_tags, guessed_tags, labels))
        return terms | {"counts": Term(counts.sum(), len(counts), counts)}

    def summarise(self, scores: Scores) -> Scores:
        """Return the loss, the accuracy and any entity scores over all held-out sentences."""
        metrics = tag_metrics(scores.per_example["counts"].numpy())
        return Scores(scores.examples, {"loss": scores.metrics["loss"]} | metrics)

    def predictions(self, batch: TaggedBatch) -> list[Cells]:
        """Return, for each sentence, the likeliest tag of each word and its probability."""
        chances, best = self._word_logits(batch).softmax(dim=1).max(dim=1)
        labels = self.model.config.head.labels
        tags = [[labels[tag] for tag in sentence] for sentence in _split_by_sentence(best, batch)]
        return [
            {"prediction": prediction, "confidence": confidence}
            for prediction, confidence in zip(tags, _split_by_sentence(chances, batch), strict=True)
        ]


def _choose_space_tags(labels: Sequence[str]) -> list[int]:
    """Return the tag of a space for each tag of the next word: the same I- tag, or else O."""
    if OUTSIDE not in labels:
        return []
    tags = [labels.index(OUTSIDE)] * len(labels)
    for tag, label in enumerate(labels):
        if label.startswith("I-"):
            tags[tag] = tag
    return tags


def _find_first_tokens(words: Sequence[str], ends: Sequence[int], tokens: int) -> list[int]:
    """Return the position of each word's first token, from the character where each token ends.

    A word that the tokenizer deletes is read at its neighbour.
    """
    starts = list(accumulate((len(word) + 1 for word in words), initial=0))[:-1]
    return [min(bisect_right(ends, start), tokens - 1) for start in starts]


def _split_window(whole: Window, room: int, before: list[int], after: list[int]) -> list[Window]:
    """Split a sentence into windows of at most `room` tokens, each between the special tokens."""
    windows = []
    for begin, end in _find_runs(whole.firsts, len(whole.ids), room):
        words = slice(bisect_left(whole.firsts, begin), bisect_left(whole.firsts, end))
        firsts = [first - begin + len(before) for first in whole.firsts[words]]
        windows.append(Window([*before, *whole.ids[begin:end], *after], firsts, whole.tags[words]))
    return windows


def _find_runs(firsts: Sequence[int], total: int, room: int) -> Iterator[tuple[int, int]]:
    """Yield the bounds of runs of like length, which end between words unless one fills a run."""
    begin = 0
    while total - begin > room:
        left = total - begin
        runs = math.ceil(left / room)
        end = begin + math.ceil(left / runs)
        words_begun = bisect_right(firsts, end)
        if words_begun and firsts[words_begun - 1] > begin:
            end = firsts[words_begun - 1]
        yield begin, end
        begin = end
    yield begin, total


def _join_windows(windows: list[Window]) -> Encoded:
    """Return the encoded sentence that these windows make up."""
    ids = [token for window in windows for token in window.ids]
    return Encoded(ids, len(ids), False, windows)


def _report_windows(encoded: Sequence[Encoded], length: int) -> None:
    """Say how many sentences were split, and how many words have no token of their own."""
    split = sum(1 for example in encoded if len(example.target) > 1)
    if split:
        log.info(f"Split to fit data.length={length}: {split:,} sentences.")
    windows = [window for example in encoded for window in example.target]
    shared = sum(len(window.firsts) - len(set(window.firsts)) for window in windows)
    if shared:
        log.warning(f"Read at a neighbour, having no token of their own: {shared:,} words.")


def _split_by_sentence(values: Tensor, batch: TaggedBatch) -> list[list[Any]]:
    """Split a value for each of a batch's words into a list for each sentence."""
    return [part.tolist() for part in values.cpu().split(batch.sizes.tolist())]


def _as_longs(numbers: Iterable[int]) -> Tensor:
    return torch.tensor(list(numbers), dtype=torch.long)


TAG = TaskSpec(
    Tagging,
    "accuracy",
    load_sentences,
    load_held_out,
    examples=(
        {"tokens": ["Ada", "Byron", "left", "."], "tags": ["B-PER", "I-PER", "O", "O"]},
        {"tokens": ["We", "saw", "Rome"], "tags": ["O", "O", "B-LOC"]},
    ),
    packages=("sklearn", "scipy", "seqscore"),
    baselines=TAGGERS,
    read_inputs=read_inputs,
)
