"""Sequence classification and regression, of a text or a pair of texts."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shoestring.events import Scores
from shoestring.protocols import Term
from shoestring.tasks.base import FinetuneTask, padded
from shoestring.tasks.examples import Encoded
from shoestring.tasks.glue import GLUE


class LabelledBatch(NamedTuple):
    inputs: Tensor
    attention_mask: Tensor
    segments: Tensor | None
    decoder_inputs: Tensor | None
    targets: Tensor


class Classification(FinetuneTask):
    def batch(self, examples: Sequence[Encoded]) -> LabelledBatch:
        config, pad = self.model.config, self.vocab.pad
        inputs, attention_mask = padded([example.ids for example in examples], pad)
        seconds = torch.tensor([[example.second] for example in examples])
        return LabelledBatch(
            inputs,
            attention_mask,
            (torch.arange(inputs.shape[1]) >= seconds).long() if config.segments > 1 else None,
            F.pad(inputs[:, :-1], (1, 0), value=pad) if config.family == "seq2seq" else None,
            torch.tensor([float(example.target or 0) for example in examples]),
        )

    def forward(self, batch: LabelledBatch, sample_labels: bool = False) -> dict[str, Term]:
        logits, targets = self.model.classify(*batch[:4]), batch.targets
        if logits.shape[1] == 1:
            guesses = logits[:, 0]
            targets = guesses.detach() + torch.randn_like(guesses) if sample_labels else targets
            terms = {"loss": _each((guesses - targets).square())}
        else:
            guesses, targets = logits.argmax(dim=1), targets.long()
            targets = logits.softmax(dim=1).multinomial(1)[:, 0] if sample_labels else targets
            losses = F.cross_entropy(logits, targets, reduction="none")
            terms = {"loss": _each(losses), "accuracy": _each(guesses == targets)}
        return (
            terms if self.training else terms | {"guess": _each(guesses), "truth": _each(targets)}
        )

    def summarise(self, scores: Scores) -> Scores:
        """Adds the metrics that are not means over the examples."""
        guesses, truths = (scores.per_example[name].numpy() for name in ("guess", "truth"))
        means = {
            name: scores.metrics[name] for name in ("loss", "accuracy") if name in scores.metrics
        }
        if len(labels := self.model.config.labels) == 1:
            return Scores(scores.examples, means | number_metrics(truths, guesses))
        is_binary_glue = self.settings.task.name in GLUE and len(labels) == 2
        metrics, counts = class_metrics(truths, guesses, len(labels), is_binary_glue)
        confusion = {"labels": [*labels], "counts": counts}
        return Scores(scores.examples, means | metrics, tables={"confusion": confusion})

    def predictions(self, batch: LabelledBatch) -> list[dict[str, Any]]:
        logits, labels = self.model.classify(*batch[:4]), self.model.config.labels
        if len(labels) == 1:
            return [{"prediction": number} for number in logits[:, 0].tolist()]
        chances, best = (part.tolist() for part in logits.softmax(dim=1).max(dim=1))
        return [
            {"prediction": labels[b], "confidence": c} for b, c in zip(best, chances, strict=True)
        ]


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
