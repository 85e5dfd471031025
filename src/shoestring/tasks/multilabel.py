"""Multi-label classification: a yes or no for each label, of a text or a pair of texts."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shoestring.events import Scores
from shoestring.protocols import Term
from shoestring.scoring.label_sets import LABEL_SETS, label_set_metrics
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables.examples import Cells, Encoded, Example, TaskData
from shoestring.tables.label_sets import load_held_out, load_label_sets
from shoestring.tables.labels import label_numbers
from shoestring.tasks.base import TaskSpec
from shoestring.tasks.classification import LabelledBatch, SequenceTask
from shoestring.tasks.preview import Piece, decode_all
from shoestring.tasks.probe import fit_balanced_label_sets, fit_label_sets
from shoestring.tokenizer.tokenizer import Tokenizer

_THRESHOLD = 0.5  # the probability above which a label is predicted


class Multilabel(SequenceTask):
    """This task gives each label a logit of its own, under a binary cross-entropy."""

    head = "label sets"

    @classmethod
    def with_head(cls, config: Architecture, data: TaskData) -> Architecture:
        """Return the architecture with a classifier whose labels do not exclude one another."""
        return super().with_head(config, data).replace_head(label_kind="set")

    @classmethod
    def encode(
        cls,
        examples: Sequence[Example],
        tokenizer: Tokenizer,
        config: Architecture,
        settings: Settings,
    ) -> list[Encoded]:
        """Return the examples as ids, each with the numbers of its labels as its target."""
        number_of = label_numbers(config.head.labels)
        numbered = []
        for example in examples:
            numbers = [number_of(label) for label in example.target or ()]
            numbered.append(example._replace(target=numbers))
        return super().encode(numbered, tokenizer, config, settings)

    @classmethod
    def show_example(
        cls, example: Encoded, tokenizer: Tokenizer, config: Architecture
    ) -> list[Piece]:
        """Return the text as the model reads it, and then each label that it is taught."""
        labels = [config.head.labels[number] for number in example.target]
        pieces = [Piece(f"{decode_all(tokenizer, example.ids)} →")]
        for label in labels or ["no label"]:
            pieces += [Piece(" "), Piece(label, is_taught=True)]
        return pieces

    def init_head(self, train: Sequence[Encoded]) -> None:
        """Start each bias at its label's log-odds, so no updates go on learning that it is rare."""
        bias = self.model.classifier_bias
        if train and bias is not None:
            numbers = torch.tensor([number for example in train for number in example.target])
            shares = (numbers.bincount(minlength=len(bias)) + 0.5) / (len(train) + 1)
            bias.detach().copy_(shares.logit())

    def targets(self, examples: Sequence[Encoded]) -> Tensor:
        """Return [examples, labels] zeros and ones."""
        targets = torch.zeros(len(examples), len(self.model.config.head.labels))
        for row, example in zip(targets, examples, strict=True):
            row[example.target] = 1
        return targets

    def judge(self, logits: Tensor, targets: Tensor) -> dict[str, Term]:
        """Return each row's mean loss over the labels and, in scoring, its guesses."""
        if self.sample_labels:
            targets = logits.detach().sigmoid().bernoulli()
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return self.terms(losses.mean(dim=1), logits > 0, targets.bool())

    def fit_head(self, features: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of a linear probe for each label."""
        return fit_label_sets(features, targets.astype(int), not self.model.config.causal)

    def fit_frozen_head(self, features: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
        return fit_balanced_label_sets(features, targets.astype(int))

    def summarise(self, scores: Scores) -> Scores:
        """Return the loss, the exact-match accuracy and the F1 scores over all held-out rows."""
        truths = scores.per_example["truth"].numpy()
        guesses = scores.per_example["guess"].numpy()
        metrics = {"loss": scores.metrics["loss"]} | label_set_metrics(truths, guesses)
        return Scores(scores.examples, metrics)

    def predictions(self, batch: LabelledBatch) -> list[Cells]:
        """Return each row's likely labels as `prediction`, and all chances as `confidence`."""
        logits = self.classify(batch)
        rows = []
        for chances in logits.sigmoid().tolist():
            by_label = dict(zip(self.model.config.head.labels, chances, strict=True))
            likely = [label for label, chance in by_label.items() if chance > _THRESHOLD]
            rows.append({"prediction": likely, "confidence": by_label})
        return rows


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
    baselines=LABEL_SETS,
)
