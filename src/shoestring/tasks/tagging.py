"""Token classification: a tag for each word, read at its first token."""

import logging
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shoestring.errors import InputError
from shoestring.events import Scores, UpdatePlan
from shoestring.hub.formats.registry import FORMATS
from shoestring.models.base import Model
from shoestring.protocols import MicroBatches, Term
from shoestring.scoring.tag_baselines import TAGGERS
from shoestring.scoring.tag_scores import tag_counts, tag_metrics
from shoestring.settings.architecture import Architecture
from shoestring.settings.designs import DESIGNS
from shoestring.settings.schema import Settings
from shoestring.tables.columns import label_numbers
from shoestring.tables.examples import Cells, Encoded, Example, TaskData
from shoestring.tables.sentences import load_held_out, load_sentences, read_untagged
from shoestring.tasks.base import FinetuneTask, TaskSpec, padded
from shoestring.tokenizer.special_tokens import Vocabulary, around_text
from shoestring.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Window(NamedTuple):
    """As much of a sentence as fits in a row. An encoded sentence's target is a list of them."""

    ids: list[int]
    firsts: list[int]  # the position of each word's first token
    tags: list[int]


class TaggedBatch(NamedTuple):
    inputs: Tensor
    attention_mask: Tensor
    firsts: Tensor  # among the positions of all rows, end to end
    targets: Tensor
    sizes: Tensor  # words in each sentence


class Tagging(FinetuneTask):
    head, needs_every_example = "tags", True

    def __init__(self, model: Model, settings: Settings, tokenizer: Tokenizer) -> None:
        super().__init__(model, settings, tokenizer)
        self._space = tokenizer.encode(" ")
        labels = model.config.head.labels
        outside = labels.index("O") if "O" in labels else None
        self._tags_of_spaces = (  # by the tag of the next word
            []
            if outside is None
            else [tag if label.startswith("I-") else outside for tag, label in enumerate(labels)]
        )

    @classmethod
    def require_model(cls, config: Architecture, name: str, task: str) -> None:
        if not DESIGNS[config.design].tags_tokens:
            able = ", ".join(key for key in FORMATS if DESIGNS[key].tags_tokens)
            raise InputError(
                f"{name} has the design {config.design}, which no token-classification class "
                f"holds whole. For the task {task}, start from one of these: {able}."
            )

    @classmethod
    def with_head(cls, config: Architecture, data: TaskData) -> Architecture:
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
        return 0.16

    @classmethod
    def encode(
        cls,
        examples: Sequence[Example],
        tokenizer: Tokenizer,
        config: Architecture,
        settings: Settings,
    ) -> list[Encoded]:
        before, after = around_text(Vocabulary.of(tokenizer), config)
        number_of = label_numbers(config.head.labels)
        room = max(1, settings.data.length - len(before) - len(after))
        spelt = tokenizer.encode_with_ends([example.text for example in examples])
        encoded = []
        for example, (ids, ends) in zip(examples, spelt, strict=True):
            words, ids = example.target.words, ids or [tokenizer.end_id]
            tags = [number_of(tag) or 0 for tag in example.target.tags] or [0] * len(words)
            starts = [*accumulate((len(word) + 1 for word in words), initial=0)][:-1]
            # A word that the tokenizer deletes is read at its neighbour.
            firsts = [min(bisect_right(ends, start), len(ids) - 1) for start in starts]
            windows = []
            for begin, end in _spans(firsts, len(ids), room):
                inside = slice(bisect_left(firsts, begin), bisect_left(firsts, end))
                positions = [first - begin + len(before) for first in firsts[inside]]
                windows.append(Window([*before, *ids[begin:end], *after], positions, tags[inside]))
            encoded.append(_joined(windows))
        if split := sum(len(each.target) > 1 for each in encoded):
            log.info(f"Split to fit data.length={settings.data.length}: {split:,} sentences.")
        windows = [window for each in encoded for window in each.target]
        if shared := sum(len(window.firsts) - len({*window.firsts}) for window in windows):
            log.warning(f"Read at a neighbour, having no token of their own: {shared:,} words.")
        return encoded

    def target_count(self, example: Encoded) -> int:
        return sum(len(window.tags) for window in example.target)

    def collate(self, examples: Sequence[Encoded], plan: UpdatePlan) -> MicroBatches:
        """Window by window, so that a long sentence needs no more memory than a short one."""
        windows = [window for example in examples for window in example.target if window.tags]
        return super().collate([_joined([self._with_spaces(each)]) for each in windows], plan)

    def _with_spaces(self, window: Window) -> Window:
        """The stock pipeline takes a space that is a token for a word, so it needs a tag too."""
        if not (self._space and self._tags_of_spaces):
            return window
        firsts, tags = [*window.firsts], [*window.tags]
        for first, tag in zip(window.firsts, window.tags, strict=True):
            if window.ids[first - 1 : first] == self._space:
                firsts.append(first - 1)
                tags.append(self._tags_of_spaces[tag])
        return Window(window.ids, firsts, tags)

    def batch(self, examples: Sequence[Encoded]) -> TaggedBatch:
        windows: list[Window] = [window for example in examples for window in example.target]
        inputs, attention_mask = padded([window.ids for window in windows], self.vocab.pad)
        length = inputs.shape[1]
        return TaggedBatch(
            inputs,
            attention_mask,
            _longs(row * length + at for row, each in enumerate(windows) for at in each.firsts),
            _longs(chain.from_iterable(window.tags for window in windows)),
            _longs(map(self.target_count, examples)),
        )

    def _logits(self, batch: TaggedBatch) -> Tensor:
        inputs, (count, length) = self.masked(batch.inputs), batch.inputs.shape
        if self.training:
            return self.model.tag(inputs, batch.attention_mask, batch.firsts)
        rows, parts = self.settings.eval.batch, []  # a long sentence has many windows
        for start in range(0, count, rows):
            places = batch.firsts - start * length
            places, some = (
                places[(places >= 0) & (places < rows * length)],
                slice(start, start + rows),
            )
            parts.append(self.model.tag(inputs[some], batch.attention_mask[some], places))
        return torch.cat(parts)

    def forward(self, batch: TaggedBatch) -> dict[str, Term]:
        logits, targets = self._logits(batch), batch.targets
        if self.sample_labels:
            targets = logits.softmax(dim=1).multinomial(1)[:, 0]
        guesses, count = logits.argmax(dim=1), len(targets)
        terms = {
            "loss": Term(F.cross_entropy(logits, targets, reduction="sum"), count),
            "accuracy": Term((guesses == targets).sum(), count),
        }
        if self.training:
            return terms
        sizes = batch.sizes.tolist()
        truth, guess = (
            [x.tolist() for x in tags.cpu().split(sizes)] for tags in (targets, guesses)
        )
        counts = torch.from_numpy(tag_counts(truth, guess, self.model.config.head.labels))
        return terms | {"counts": Term(counts.sum(), len(counts), counts)}

    def summarise(self, scores: Scores) -> Scores:
        metrics = tag_metrics(scores.per_example["counts"].numpy())
        return Scores(scores.examples, {"loss": scores.metrics["loss"]} | metrics)

    def predictions(self, batch: TaggedBatch) -> list[Cells]:
        chances, best = (each.cpu() for each in self._logits(batch).softmax(dim=1).max(dim=1))
        labels, sizes = self.model.config.head.labels, batch.sizes.tolist()
        return [
            {"prediction": [labels[n] for n in tags.tolist()], "confidence": chance.tolist()}
            for tags, chance in zip(best.split(sizes), chances.split(sizes), strict=True)
        ]


def _spans(firsts: Sequence[int], total: int, room: int) -> Iterator[tuple[int, int]]:
    """Runs of tokens of like length, which end between words unless one word fills a run."""
    begin = 0
    while (left := total - begin) > room:
        end = begin + math.ceil(left / math.ceil(left / room))
        last = firsts[at - 1] if (at := bisect_right(firsts, end)) else 0
        end = last if last > begin else end
        yield begin, end
        begin = end
    yield begin, total


def _joined(windows: list[Window]) -> Encoded:
    ids = [token for window in windows for token in window.ids]
    return Encoded(ids, len(ids), False, windows)


def _longs(numbers: Iterable[int]) -> Tensor:
    return torch.tensor([*numbers], dtype=torch.long)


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
    read_inputs=read_untagged,
)
