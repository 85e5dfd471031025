"""Sequence classification and regression, of a text or a pair of texts."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.errors import InputError
from shoestring.events import Scores
from shoestring.protocols import Term
from shoestring.settings.architecture import DESIGNS, Architecture
from shoestring.settings.schema import Settings
from shoestring.tasks.base import FinetuneTask, padded
from shoestring.tasks.columns import CLASS, NUMBER
from shoestring.tasks.examples import Cells, Encoded, Example, TaskData
from shoestring.tasks.tabular import tabular_task
from shoestring.tokenizer.tokenizer import Tokenizer


class LabelledBatch(NamedTuple):
    inputs: Tensor
    attention_mask: Tensor
    segments: Tensor | None
    decoder_inputs: Tensor | None
    targets: Tensor


class SequenceTask(FinetuneTask):
    """A new head on one vector for the whole row."""

    needs_every_example = True

    @classmethod
    def with_head(cls, config: Architecture, data: TaskData) -> Architecture:
        transforms = DESIGNS[config.design].transform_classifier
        return replace(
            config,
            labels=data.labels or (str(data.fields.label),),
            token_head=False,
            head_transform=transforms,
            pooler=not config.causal and not transforms,
        )

    @classmethod
    def head_lr(cls, config: Architecture, data: TaskData) -> float:
        return 0.16  # a fresh one has far to go

    def batch(self, examples: Sequence[Encoded]) -> LabelledBatch:
        config, pad = self.model.config, self.vocab.pad
        inputs, attention_mask = padded([example.ids for example in examples], pad)
        seconds = torch.tensor([[example.second] for example in examples])
        return LabelledBatch(
            inputs,
            attention_mask,
            (torch.arange(inputs.shape[1]) >= seconds).long() if config.segments > 1 else None,
            F.pad(inputs[:, :-1], (1, 0), value=pad) if config.decoder_layers else None,
            torch.tensor([float(example.target or 0) for example in examples]),
        )

    def terms(self, losses: Tensor, guesses: Tensor, targets: Tensor) -> dict[str, Term]:
        scoring = {} if self.training else {"guess": _each(guesses), "truth": _each(targets)}
        return {"loss": _each(losses)} | scoring


class Classification(SequenceTask):
    head, f1_of_second = "classes", False

    @classmethod
    def encode(
        cls,
        examples: Sequence[Example],
        tokenizer: Tokenizer,
        config: Architecture,
        settings: Settings,
    ) -> list[Encoded]:
        """Labels go in any letter case, and a number stands for the label in that place."""
        known = {str(n): n for n in range(len(config.labels))}
        known |= {label.casefold(): n for n, label in enumerate(config.labels)}
        if strange := {e.target for e in examples if e.target and e.target.casefold() not in known}:
            raise InputError(
                f"The model has no label '{min(strange)[:40]}'. "
                f"It has {', '.join(config.labels[:20])}."
            )
        numbered = [e._replace(target=e.target and known[e.target.casefold()]) for e in examples]
        return super().encode(numbered, tokenizer, config, settings)

    def forward(self, batch: LabelledBatch) -> dict[str, Term]:
        logits, targets = self.model.classify(*batch[:4]), batch.targets.long()
        if self.sample_labels:
            targets = logits.softmax(dim=1).multinomial(1)[:, 0]
        losses, guesses = F.cross_entropy(logits, targets, reduction="none"), logits.argmax(dim=1)
        return self.terms(losses, guesses, targets) | {"accuracy": _each(guesses == targets)}

    def summarise(self, scores: Scores) -> Scores:
        guesses, truths = (scores.per_example[name].numpy() for name in ("guess", "truth"))
        labels = self.model.config.labels
        metrics, counts = class_metrics(truths, guesses, len(labels), self.f1_of_second)
        means = {name: scores.metrics[name] for name in ("loss", "accuracy")}
        confusion = {"labels": [*labels], "counts": counts}
        return Scores(scores.examples, means | metrics, tables={"confusion": confusion})

    def predictions(self, batch: LabelledBatch) -> list[Cells]:
        chances, best = self.model.classify(*batch[:4]).softmax(dim=1).max(dim=1)
        labels, pairs = self.model.config.labels, zip(best.tolist(), chances.tolist(), strict=True)
        return [{"prediction": labels[number], "confidence": chance} for number, chance in pairs]


class Regression(SequenceTask):
    head = "number"

    @classmethod
    def head_lr(cls, config: Architecture, data: TaskData) -> float:
        numbers = np.array([example.target for example in data.train])
        spread = np.sqrt(np.mean(numbers**2)) if config.causal else numbers.std()  # it has no bias
        return super().head_lr(config, data) * (float(spread) or 1.0)

    def init_head(self, train: Sequence[Encoded]) -> None:
        if train and (bias := getattr(self.model.classifier, "bias", None)) is not None:
            nn.init.constant_(bias, fmean(each.target for each in train))  # whatever the unit

    def forward(self, batch: LabelledBatch) -> dict[str, Term]:
        guesses, targets = self.model.classify(*batch[:4])[:, 0], batch.targets
        if self.sample_labels:
            targets = guesses.detach() + torch.randn_like(guesses)
        return self.terms((guesses - targets).square(), guesses, targets)

    def summarise(self, scores: Scores) -> Scores:
        guesses, truths = (scores.per_example[name].numpy() for name in ("guess", "truth"))
        return Scores(
            scores.examples, {"loss": scores.metrics["loss"]} | number_metrics(truths, guesses)
        )

    def predictions(self, batch: LabelledBatch) -> list[Cells]:
        return [{"prediction": number} for number in self.model.classify(*batch[:4])[:, 0].tolist()]


def _each(values: Tensor) -> Term:
    return Term(values.sum(), len(values), values.detach())


def class_metrics(
    truths: np.ndarray, guesses: np.ndarray, classes: int, f1_of_second: bool
) -> tuple[dict[str, float], list[list[int]]]:
    """With the confusion counts: a row for each true label, and a column for each guess."""
    from sklearn import metrics

    with warnings.catch_warnings(action="ignore"):  # of labels that never occur
        macro = metrics.f1_score(truths, guesses, average="macro")
        figures = {
            "f1": metrics.f1_score(truths, guesses) if f1_of_second else macro,
            "macro_f1": macro,
            "matthews": metrics.matthews_corrcoef(truths, guesses),
        }
        counts = metrics.confusion_matrix(truths, guesses, labels=range(classes))
    return {name: float(value) for name, value in figures.items()}, counts.tolist()


def number_metrics(truths: np.ndarray, guesses: np.ndarray) -> dict[str, float]:
    """A correlation that is undefined counts as 0."""
    from scipy import stats

    if len(set(truths)) < 2 or len(set(guesses)) < 2:
        return {"pearson": 0.0, "spearman": 0.0}
    with warnings.catch_warnings(action="ignore"):
        return {
            "pearson": float(stats.pearsonr(truths, guesses).statistic),
            "spearman": float(stats.spearmanr(truths, guesses).statistic),
        }


PACKAGES = ("sklearn", "scipy")
_PRAISE, _BLAME = {"text": "A fine film."}, {"text": "Dull and long."}
CLASSIFY = tabular_task(
    Classification,
    CLASS,
    "macro_f1",
    examples=(_PRAISE | {"label": "good"}, _BLAME | {"label": "bad"}),
    packages=PACKAGES,
)
REGRESS = tabular_task(
    Regression,
    NUMBER,
    "spearman",
    examples=(_PRAISE | {"score": "4.5"}, _BLAME | {"score": "1"}),
    packages=PACKAGES,
)
