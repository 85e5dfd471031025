"""Sequence classification and regression, of a text or a pair of texts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.errors import InputError
from shoestring.events import Scores, UpdatePlan
from shoestring.models.base import Model
from shoestring.models.transformer import Transformer, pool
from shoestring.protocols import Examples, MicroBatches, Probe, Term
from shoestring.scoring.baselines import CLASSIFICATION, REGRESSION
from shoestring.scoring.metrics import class_figures, confusion_table, number_metrics
from shoestring.settings.architecture import Architecture
from shoestring.settings.designs import DESIGNS
from shoestring.settings.schema import Settings
from shoestring.tables.columns import CLASS, NUMBER, label_numbers
from shoestring.tables.examples import Cells, Encoded, Example, TaskData
from shoestring.tasks.base import FinetuneTask, padded
from shoestring.tasks.probe import fit_classes, fit_numbers, linear_transform
from shoestring.tasks.tabular import tabular_task
from shoestring.tokenizer.tokenizer import Tokenizer

_LEAST_PROBE_EXAMPLES, _PROBE_EXAMPLES, _PROBE_FLOPS = 128, 4096, 3e12


class LabelledBatch(NamedTuple):
    inputs: Tensor
    attention_mask: Tensor
    segments: Tensor | None
    decoder_inputs: Tensor | None
    targets: Tensor
    shared: Tensor | None  # of a pair: whether the other text has this token too


class SequenceTask(FinetuneTask):
    """A new head on one vector for the whole row."""

    needs_every_example = True

    def __init__(self, model: Model, settings: Settings, tokenizer: Tokenizer) -> None:
        super().__init__(model, settings, tokenizer)
        has_pairs = (model.config.head.task or {}).get(
            "pair"
        ) and not model.config.family_spec.generates
        self._overlap = settings.task.overlap if has_pairs else 0
        if settings.task.probe:  # now, since the probe is on the clock and the import takes seconds
            import_module("sklearn.linear_model")

    @classmethod
    def with_head(cls, config: Architecture, data: TaskData) -> Architecture:
        transforms = DESIGNS[config.design].transform_classifier
        return config.replace_head(
            labels=data.labels or (str(data.fields.label),),
            predicts_tokens=False,
            has_transform=transforms,
            transform_bias=transforms or config.head.transform_bias,
            pooler=not config.causal and not transforms,
        )

    @classmethod
    def head_lr(cls, config: Architecture, data: TaskData) -> float:
        return 0.16  # a fresh one has far to go

    def batch(self, examples: Sequence[Encoded]) -> LabelledBatch:
        config, pad = self.model.config, self.vocab.pad
        inputs, attention_mask = padded([example.ids for example in examples], pad)
        seconds = torch.tensor([[example.second] for example in examples])
        is_second, shared = torch.arange(inputs.shape[1]) >= seconds, None
        if self._overlap and self.training:
            is_same = inputs[:, :, None] == inputs[:, None]
            shared = (is_same & (is_second[:, :, None] != is_second[:, None])).any(dim=2)
        return LabelledBatch(
            inputs,
            attention_mask,
            is_second.long() if config.segments > 1 else None,
            F.pad(inputs[:, :-1], (1, 0), value=pad) if config.decoder_layers else None,
            torch.tensor([float(example.target or 0) for example in examples]),
            shared,
        )

    def collate(self, examples: Sequence[Encoded], plan: UpdatePlan) -> MicroBatches:
        batches = super().collate(examples, plan)
        overlap = {"overlap_loss": batches.tokens} if self._overlap else {}
        return replace(batches, counts=batches.counts | overlap)

    def logits(self, batch: LabelledBatch) -> tuple[Tensor, dict[str, Term]]:
        """With any further terms to minimise."""
        if batch.shared is None:
            return self.model.classify(self.masked(batch.inputs), *batch[1:4]), {}
        model = self.model
        assert isinstance(model, Transformer)
        hidden = model.hidden(batch.inputs, batch.attention_mask, batch.segments)
        # One channel learns to flag shared tokens, so its mean is the overlap of the two texts.
        losses = F.binary_cross_entropy_with_logits(
            2 * hidden[..., 0].float(),
            batch.shared.float(),
            self.is_text[batch.inputs].float(),
            reduction="sum",
        )
        logits = model.logits(
            model.summarise(pool(hidden, batch.attention_mask, model.config.head.pooling))
        )
        return logits, {"overlap_loss": Term(self._overlap * losses, batch.attention_mask.sum())}

    def fit_probe(self, examples: Examples, to_device: Callable[[Any], Any]) -> Probe:
        model, chosen = self.model, _within_reach(examples, self.flops)
        assert isinstance(model, Transformer)
        summaries, targets = [], []
        for batch, _ in self.by_length(chosen):
            summaries.append(model.features(*to_device(batch)[:4]))
            targets.append(batch.targets)
        pooled, weights = torch.cat(summaries), {}
        if model.config.head.has_transform:
            weights = linear_transform(pooled.cpu())
            model.load_state_dict(weights, strict=False)
        features = model.summarise(pooled).cpu()
        weight, bias = self.fit_head(features.numpy(), torch.cat(targets).numpy())
        weights |= {"classifier.weight": weight} | (
            {} if model.config.causal else {"classifier.bias": bias}
        )
        tokens, flops = sum(len(e.ids) for e in chosen), sum(map(self.flops, chosen)) / 3
        return Probe({f"model.{name}": w for name, w in weights.items()}, tokens, flops)

    def fit_head(self, features: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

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
        number_of = label_numbers(config.head.labels)
        if strange := {e.target for e in examples if e.target and number_of(e.target) is None}:
            raise InputError(
                f"The model has no label '{min(strange)[:40]}'. "
                f"It has {', '.join(config.head.labels[:20])}. Write the labels as it does."
            )
        numbered = [e._replace(target=e.target and number_of(e.target)) for e in examples]
        return super().encode(numbered, tokenizer, config, settings)

    def forward(self, batch: LabelledBatch) -> dict[str, Term]:
        (logits, more), targets = self.logits(batch), batch.targets.long()
        if self.sample_labels:
            targets = logits.softmax(dim=1).multinomial(1)[:, 0]
        losses, guesses = F.cross_entropy(logits, targets, reduction="none"), logits.argmax(dim=1)
        return self.terms(losses, guesses, targets) | {"accuracy": _each(guesses == targets)} | more

    def fit_head(self, features: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
        config = self.model.config
        return fit_classes(
            features, targets.astype(int), len(config.head.labels), not config.causal
        )

    def summarise(self, scores: Scores) -> Scores:
        guesses, truths = (scores.per_example[name].numpy() for name in ("guess", "truth"))
        labels = self.model.config.head.labels
        metrics = {name: scores.metrics[name] for name in ("loss", "accuracy")}
        metrics |= class_figures(truths, guesses, self.f1_of_second)
        return Scores(scores.examples, metrics, tables=confusion_table(truths, guesses, labels))

    def predictions(self, batch: LabelledBatch) -> list[Cells]:
        chances, best = self.model.classify(*batch[:4]).softmax(dim=1).max(dim=1)
        labels, pairs = (
            self.model.config.head.labels,
            zip(best.tolist(), chances.tolist(), strict=True),
        )
        return [{"prediction": labels[number], "confidence": chance} for number, chance in pairs]


class Regression(SequenceTask):
    head = "number"

    @classmethod
    def head_lr(cls, config: Architecture, data: TaskData) -> float:
        numbers = np.array([example.target for example in data.train])
        spread = np.sqrt(np.mean(numbers**2)) if config.causal else numbers.std()  # it has no bias
        return super().head_lr(config, data) * (float(spread) or 1.0)

    def init_head(self, train: Sequence[Encoded]) -> None:
        if train and (bias := self.model.classifier_bias) is not None:
            nn.init.constant_(bias, fmean(each.target for each in train))  # whatever the unit

    def forward(self, batch: LabelledBatch) -> dict[str, Term]:
        logits, more = self.logits(batch)
        guesses, targets = logits[:, 0], batch.targets
        if self.sample_labels:
            targets = guesses.detach() + torch.randn_like(guesses)
        return self.terms((guesses - targets).square(), guesses, targets) | more

    def fit_head(self, features: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
        return fit_numbers(features, targets, not self.model.config.causal)

    def summarise(self, scores: Scores) -> Scores:
        guesses, truths = (scores.per_example[name].numpy() for name in ("guess", "truth"))
        return Scores(
            scores.examples, {"loss": scores.metrics["loss"]} | number_metrics(truths, guesses)
        )

    def predictions(self, batch: LabelledBatch) -> list[Cells]:
        return [{"prediction": number} for number in self.model.classify(*batch[:4])[:, 0].tolist()]


def _within_reach(examples: Examples, flops: Callable[[Encoded], float]) -> list[Encoded]:
    """The first of an epoch, as many as a probe needs and a few seconds can pay for."""
    some: list[Encoded] = examples.read(0, min(examples.per_epoch() or 1, _PROBE_EXAMPLES))
    costs = np.cumsum([*map(flops, some)])
    return some[: max(_LEAST_PROBE_EXAMPLES, int(costs.searchsorted(_PROBE_FLOPS)))]


def _each(values: Tensor) -> Term:
    return Term(values.sum(), len(values), values.detach())


PACKAGES = ("sklearn", "scipy")
_PRAISE, _BLAME = {"text": "A fine film."}, {"text": "Dull and long."}
CLASSIFY = tabular_task(
    Classification,
    CLASS,
    "macro_f1",
    baselines=CLASSIFICATION,
    examples=(_PRAISE | {"label": "good"}, _BLAME | {"label": "bad"}),
    packages=PACKAGES,
)
REGRESS = tabular_task(
    Regression,
    NUMBER,
    "spearman",
    baselines=REGRESSION,
    examples=(_PRAISE | {"score": "4.5"}, _BLAME | {"score": "1"}),
    packages=PACKAGES,
)
