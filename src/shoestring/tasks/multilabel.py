"""Multi-label classification: a yes or no for each label, of a text or a pair of texts."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shoestring.events import Scores, ScoresJSON
from shoestring.protocols import Term
from shoestring.scoring.baselines import (
    SECONDS,
    Candidate,
    Matrix,
    affordable,
    feature_sets,
    held_out,
    scored,
    tuned_guesses,
)
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables.columns import label_numbers
from shoestring.tables.examples import Cells, Encoded, Example, TaskData
from shoestring.tables.label_sets import load_held_out, load_label_sets
from shoestring.tasks.base import TaskSpec
from shoestring.tasks.classification import LabelledBatch, SequenceTask
from shoestring.tasks.probe import fit_label_sets
from shoestring.tokenizer.tokenizer import Tokenizer


class Multilabel(SequenceTask):
    head = "label sets"

    @classmethod
    def with_head(cls, config: Architecture, data: TaskData) -> Architecture:
        return super().with_head(config, data).replace_head(label_kind="set")

    @classmethod
    def encode(
        cls,
        examples: Sequence[Example],
        tokenizer: Tokenizer,
        config: Architecture,
        settings: Settings,
    ) -> list[Encoded]:
        number_of = label_numbers(config.head.labels)
        numbered = [e._replace(target=[*map(number_of, e.target or ())]) for e in examples]
        return super().encode(numbered, tokenizer, config, settings)

    def init_head(self, train: Sequence[Encoded]) -> None:
        """At each label's log-odds, so that no updates go on learning that most are rare."""
        if train and (bias := self.model.classifier_bias) is not None:
            numbers = torch.tensor([number for each in train for number in each.target])
            shares = (numbers.bincount(minlength=len(bias)) + 0.5) / (len(train) + 1)
            bias.detach().copy_(shares.logit())

    def batch(self, examples: Sequence[Encoded]) -> LabelledBatch:
        targets = torch.zeros(len(examples), len(self.model.config.head.labels))
        for row, example in zip(targets, examples, strict=True):
            row[example.target] = 1
        texts = super().batch([example._replace(target=None) for example in examples])
        return texts._replace(targets=targets)

    def forward(self, batch: LabelledBatch) -> dict[str, Term]:
        (logits, more), targets = self.logits(batch), batch.targets
        if self.sample_labels:
            targets = logits.detach().sigmoid().bernoulli()
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return self.terms(losses.mean(dim=1), logits > 0, targets.bool()) | more

    def fit_head(self, features: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
        return fit_label_sets(features, targets.astype(int), not self.model.config.causal)

    def summarise(self, scores: Scores) -> Scores:
        truths, guesses = (scores.per_example[name].numpy() for name in ("truth", "guess"))
        metrics = {"loss": scores.metrics["loss"]} | set_metrics(truths, guesses)
        return Scores(scores.examples, metrics)

    def predictions(self, batch: LabelledBatch) -> list[Cells]:
        rows = self.model.classify(*batch[:4]).sigmoid().tolist()
        return [
            {"prediction": [label for label in each if each[label] > 0.5], "confidence": each}
            for each in (dict(zip(self.model.config.head.labels, row, strict=True)) for row in rows)
        ]


def set_metrics(truths: np.ndarray, guesses: np.ndarray) -> dict[str, float]:
    """Of [rows, labels] booleans. As scikit-learn has them, which is too slow for a bootstrap."""
    right, true, guessed = (
        np.count_nonzero(x, axis=0) for x in (truths & guesses, truths, guesses)
    )
    marked = true + guessed
    macro = float(np.mean(2 * right[marked > 0] / marked[marked > 0])) if marked.any() else 0.0
    return {
        "accuracy": float(np.mean((truths == guesses).all(axis=1))),
        "macro_f1": macro,
        "micro_f1": float(2 * right.sum() / max(1, marked.sum())),
    }


def _flags(data: TaskData, examples: Sequence[Example]) -> np.ndarray:
    from sklearn.preprocessing import MultiLabelBinarizer

    sets = [example.target for example in examples]
    return MultiLabelBinarizer(classes=data.labels).fit_transform(sets).astype(bool)


def _commonest_set(data: TaskData) -> np.ndarray:
    sets, counts = np.unique(_flags(data, data.train), axis=0, return_counts=True)
    return np.tile(sets[counts.argmax()], (len(held_out(data)), 1))


def _one_vs_rest(known: Matrix, flags: np.ndarray, asked: Matrix, *, c: float) -> np.ndarray:
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.svm import LinearSVC

    svm = LinearSVC(C=c, class_weight="balanced", dual=True, tol=0.05, max_iter=200, random_state=0)
    return OneVsRestClassifier(svm).fit(known, flags.astype(int)).predict(asked).astype(bool)


def _linear_sets(data: TaskData) -> np.ndarray:
    def merit(truths: np.ndarray, guesses: np.ndarray) -> float:
        return set_metrics(truths, guesses)["micro_f1"]

    until, train = time.monotonic() + 0.9 * SECONDS, affordable(data.train, len(data.labels))
    candidates = [
        Candidate(features, partial(_one_vs_rest, c=c))
        for features in feature_sets(train, held_out(data))
        for c in (1, 0.3, 3, 0.1)
    ]
    return tuned_guesses(candidates, _flags(data, train), merit, until)


def _baseline(guess: Callable[[TaskData], np.ndarray], data: TaskData) -> ScoresJSON:
    return scored(data, guess(data), set_metrics, _flags(data, held_out(data)))


MULTILABEL = TaskSpec(
    Multilabel,
    "micro_f1",
    load_label_sets,
    load_held_out,
    examples=(
        {"text": "A fine and funny film.", "labels": ["good", "comedy"]},
        {"text": "Dull jokes.", "labels": ["comedy"]},
        {"text": "It is on at eight.", "labels": []},
    ),
    packages=("sklearn", "scipy"),
    baselines={
        "majority": partial(_baseline, _commonest_set),
        "tfidf": partial(_baseline, _linear_sets),
    },
)
