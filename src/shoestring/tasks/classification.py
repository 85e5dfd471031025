"""Sequence classification and regression, of a text or a pair of texts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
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
from shoestring.tables.examples import Cells, Encoded, Example, TaskData
from shoestring.tables.labels import label_numbers
from shoestring.tables.roles import CLASS, NUMBER
from shoestring.tasks.base import FinetuneTask, padded
from shoestring.tasks.chunks import chunk_shares, reads_in_chunks, split_into_chunks
from shoestring.tasks.probe import (
    balance_classes,
    classifier_input,
    fit_balanced_classes,
    fit_classes,
    fit_numbers,
    linear_transform,
)
from shoestring.tasks.tabular import tabular_task
from shoestring.tokenizer.tokenizer import Tokenizer

_HEAD_LR = 0.16  # a fresh head has far to go
_LEAST_PROBE_EXAMPLES = 128
_MOST_PROBE_EXAMPLES = 4096
_PROBE_FLOPS = 3e12  # a few seconds' worth
PASSES_IN_TRAINING = 3  # a backward pass costs two forward ones


class LabelledBatch(NamedTuple):
    """Examples with one target each. A long one may take several rows."""

    inputs: Tensor
    attention_mask: Tensor
    segments: Tensor | None
    decoder_inputs: Tensor | None
    targets: Tensor
    shared: Tensor | None  # of a pair: whether the other text has this token too
    shares: Tensor | None = None  # [examples, rows]: the weight of each row in its example

    @property
    def model_inputs(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """The arguments of a model's `classify` and `features`."""
        return self.inputs, self.attention_mask, self.segments, self.decoder_inputs


class SequenceTask(FinetuneTask):
    """A task with a new head on one vector for the whole row."""

    needs_every_example = True
    can_probe = True

    def __init__(self, model: Model, settings: Settings, tokenizer: Tokenizer) -> None:
        super().__init__(model, settings, tokenizer)
        self._overlap = 0.0  # the weight of the loss for tokens that a pair's texts share
        card = model.config.head.task or {}
        if card.get("pair") and not model.config.family_spec.generates:
            self._overlap = settings.task.overlap
        if settings.task.probe:  # now, since the probe is on the clock and the import takes seconds
            import_module("sklearn.linear_model")

    @classmethod
    def with_head(cls, config: Architecture, data: TaskData) -> Architecture:
        """Return the architecture with an output for each label, or one for a number."""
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
        return _HEAD_LR

    @classmethod
    def encode(
        cls,
        examples: Sequence[Example],
        tokenizer: Tokenizer,
        config: Architecture,
        settings: Settings,
    ) -> list[Encoded]:
        """Encode each example as one row, or as several if the model reads long texts whole."""
        length = settings.data.length
        has_pairs = any(example.pair is not None for example in examples)
        if reads_in_chunks(config, length) and not has_pairs:
            return split_into_chunks(examples, tokenizer, config, length)
        return super().encode(examples, tokenizer, config, settings)

    def targets(self, examples: Sequence[Encoded]) -> Tensor:
        """Return what each example is taught, as `judge` takes it."""
        return torch.tensor([float(example.target or 0) for example in examples])

    def batch(self, examples: Sequence[Encoded]) -> LabelledBatch:
        config = self.model.config
        rows = [(example, ids) for example in examples for ids in example.chunks]
        inputs, attention_mask = padded([ids for _, ids in rows], self.vocab.pad)
        second_sizes = torch.tensor([[len(each.ids) - each.second] for each, _ in rows])
        starts = attention_mask.sum(dim=1, keepdim=True) - second_sizes
        is_second = torch.arange(inputs.shape[1]) >= starts
        segments = None
        if config.segments > 1:
            segments = is_second.long()
        decoder_inputs = None
        if config.decoder_layers:
            decoder_inputs = F.pad(inputs[:, :-1], (1, 0), value=self.vocab.pad)
        shared = None
        if self._overlap and self.training:
            shared = _find_shared_tokens(inputs, is_second)
        model_inputs = inputs, attention_mask, segments, decoder_inputs
        return LabelledBatch(*model_inputs, self.targets(examples), shared, chunk_shares(examples))

    def collate(self, examples: Sequence[Encoded], plan: UpdatePlan) -> MicroBatches:
        batches = super().collate(examples, plan)
        if not self._overlap:
            return batches
        return replace(batches, counts=batches.counts | {"overlap_loss": batches.tokens})

    def forward(self, batch: LabelledBatch) -> dict[str, Term]:
        logits, further_terms = self.logits(batch)
        return self.judge(logits, batch.targets) | further_terms

    def judge(self, logits: Tensor, targets: Tensor) -> dict[str, Term]:
        """Return the loss of the head's outputs, and the terms that the scores are made from."""
        raise NotImplementedError

    def classify(self, batch: LabelledBatch) -> Tensor:
        """Return the head's outputs for each example."""
        return self._average_chunks(self.model.classify, batch)

    def vectors(self, batch: LabelledBatch) -> Tensor:
        """Return each example's vector: what a probed head reads, or else the mean state."""
        if self.model.config.head.is_probed:
            return self._average_chunks(partial(classifier_input, self.model), batch)

        def mean_state(ids: Tensor, mask: Tensor, segments: Tensor | None, _: object) -> Tensor:
            return pool(self.model.hidden(ids, mask, segments).float(), mask)

        return self._average_chunks(mean_state, batch)

    def _average_chunks(self, run: Callable[..., Tensor], batch: LabelledBatch) -> Tensor:
        """Return for each example the mean of what `run` gives for its rows."""
        if batch.shares is None:
            return run(*batch.model_inputs)
        size = len(batch.shares)  # no pass is larger than a batch of short texts
        outputs = []
        for start in range(0, len(batch.inputs), size):
            rows = slice(start, start + size)
            outputs.append(run(*(x if x is None else x[rows] for x in batch.model_inputs)))
        with torch.autocast(batch.shares.device.type, enabled=False):
            return batch.shares @ torch.cat(outputs).float()

    def logits(self, batch: LabelledBatch) -> tuple[Tensor, dict[str, Term]]:
        """Return the head's outputs, and any further terms to minimise."""
        model = self.model
        if batch.shared is None:
            masked = batch._replace(inputs=self.masked(batch.inputs))
            return self.classify(masked), {}
        assert isinstance(model, Transformer)
        hidden = model.hidden(batch.inputs, batch.attention_mask, batch.segments)
        # One channel learns to flag shared tokens, so its mean is the overlap of the two texts.
        losses = F.binary_cross_entropy_with_logits(
            2 * hidden[..., 0].float(),
            batch.shared.float(),
            self.is_text[batch.inputs].float(),
            reduction="sum",
        )
        pooled = pool(hidden, batch.attention_mask, model.config.head.pooling)
        logits = model.logits(model.summarise(pooled))
        return logits, {"overlap_loss": Term(self._overlap * losses, batch.attention_mask.sum())}

    def fit_probe(self, examples: Examples, to_device: Callable[[Any], Any]) -> Probe:
        """Fit the head to the frozen model's features, and return its weights and their cost."""
        model = self.model
        assert isinstance(model, Transformer)
        chosen = _choose_probe_examples(examples, self.flops)
        summaries = []
        targets = []
        for batch, _ in self.by_length(chosen):
            summaries.append(model.features(*to_device(batch).model_inputs))
            targets.append(batch.targets)
        pooled = torch.cat(summaries)
        weights = {}
        if model.config.head.has_transform:
            weights = linear_transform(pooled.cpu())
            model.load_state_dict(weights, strict=False)
        features = model.summarise(pooled).cpu()
        weight, bias = self.fit_head(features.numpy(), torch.cat(targets).numpy())
        weights["classifier.weight"] = weight
        if not model.config.causal:
            weights["classifier.bias"] = bias
        tokens = sum(len(example.ids) for example in chosen)
        flops = sum(map(self.flops, chosen)) / PASSES_IN_TRAINING
        return Probe({f"model.{name}": value for name, value in weights.items()}, tokens, flops)

    def fit_head(self, features: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of a linear model from features to targets."""
        raise NotImplementedError

    def fit_frozen_head(self, features: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
        """Do what `fit_head` does, with the care that a head needs if no training may follow."""
        return self.fit_head(features, targets)

    def terms(self, losses: Tensor, guesses: Tensor, targets: Tensor) -> dict[str, Term]:
        """Return each row's loss and, outside training, its "guess" and "truth" for `summarise`."""
        terms = {"loss": _per_row(losses)}
        if not self.training:
            terms |= {"guess": _per_row(guesses), "truth": _per_row(targets)}
        return terms


class Classification(SequenceTask):
    """Gives each row one of several labels."""

    head = "classes"
    f1_of_second = False  # whether the second label is the positive one, whose F1 is reported
    class_weights: Tensor | None

    def __init__(self, model: Model, settings: Settings, tokenizer: Tokenizer) -> None:
        super().__init__(model, settings, tokenizer)
        self.register_buffer("class_weights", None, persistent=False)

    @classmethod
    def encode(
        cls,
        examples: Sequence[Example],
        tokenizer: Tokenizer,
        config: Architecture,
        settings: Settings,
    ) -> list[Encoded]:
        """Encode the examples, each with its label's number as the target."""
        number_of = label_numbers(config.head.labels)
        numbers = {each.target: number_of(each.target) for each in examples if each.target}
        if strange := [label for label, number in numbers.items() if number is None]:
            raise InputError(
                f"The model has no label '{min(strange)[:40]}'. "
                f"It has {', '.join(config.head.labels[:20])}. Write the labels as it does."
            )
        numbered = [each._replace(target=numbers.get(each.target)) for each in examples]
        return super().encode(numbered, tokenizer, config, settings)

    def init_head(self, train: Sequence[Encoded]) -> None:
        """Weigh the classes as a probed head did, so that tuning does not undo their balance."""
        head = self.model.config.head
        if head.is_probed:
            weights = balance_classes(self.targets(train).long().numpy(), len(head.labels))
            self.class_weights = torch.tensor(weights, dtype=torch.float32)

    def judge(self, logits: Tensor, targets: Tensor) -> dict[str, Term]:
        targets = targets.long()
        if self.sample_labels:
            targets = logits.softmax(dim=1).multinomial(1)[:, 0]
        weights = self.class_weights if self.training else None
        losses = F.cross_entropy(logits, targets, weights, reduction="none")
        guesses = logits.argmax(dim=1)
        accuracy = {"accuracy": _per_row(guesses == targets)}
        return self.terms(losses, guesses, targets) | accuracy

    def fit_head(self, features: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
        config = self.model.config
        classes = len(config.head.labels)
        return fit_classes(features, targets.astype(int), classes, has_bias=not config.causal)

    def fit_frozen_head(self, features: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
        classes = len(self.model.config.head.labels)
        return fit_balanced_classes(features, targets.astype(int), classes)

    def summarise(self, scores: Scores) -> Scores:
        """Return the loss, the accuracy, the figures over classes and the confusion table."""
        guesses = scores.per_example["guess"].numpy()
        truths = scores.per_example["truth"].numpy()
        metrics = {name: scores.metrics[name] for name in ("loss", "accuracy")}
        metrics |= class_figures(truths, guesses, self.f1_of_second)
        tables = confusion_table(truths, guesses, self.model.config.head.labels)
        return Scores(scores.examples, metrics, tables=tables)

    def predictions(self, batch: LabelledBatch) -> list[Cells]:
        chances, best = self.classify(batch).softmax(dim=1).max(dim=1)
        labels = self.model.config.head.labels
        return [
            {"prediction": labels[number], "confidence": chance}
            for number, chance in zip(best.tolist(), chances.tolist(), strict=True)
        ]


class Regression(SequenceTask):
    """Gives each row a number."""

    head = "number"

    @classmethod
    def head_lr(cls, config: Architecture, data: TaskData) -> float:
        """Return a rate in the unit of the targets."""
        numbers = np.array([example.target for example in data.train])
        spread = numbers.std()
        if config.causal:  # its head has no bias, so the weights must also reach the mean
            spread = np.sqrt(np.mean(numbers**2))
        return super().head_lr(config, data) * (float(spread) or 1.0)

    def init_head(self, train: Sequence[Encoded]) -> None:
        """Start the bias at the targets' mean, whatever their unit."""
        bias = self.model.classifier_bias
        if train and bias is not None:
            nn.init.constant_(bias, fmean(each.target for each in train))

    def judge(self, logits: Tensor, targets: Tensor) -> dict[str, Term]:
        guesses = logits[:, 0]
        if self.sample_labels:
            targets = guesses.detach() + torch.randn_like(guesses)
        return self.terms((guesses - targets).square(), guesses, targets)

    def fit_head(self, features: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
        return fit_numbers(features, targets, has_bias=not self.model.config.causal)

    def summarise(self, scores: Scores) -> Scores:
        """Return the loss, and how well the guesses follow the targets."""
        guesses = scores.per_example["guess"].numpy()
        truths = scores.per_example["truth"].numpy()
        metrics = {"loss": scores.metrics["loss"]} | number_metrics(truths, guesses)
        return Scores(scores.examples, metrics)

    def predictions(self, batch: LabelledBatch) -> list[Cells]:
        numbers = self.classify(batch)[:, 0]
        return [{"prediction": number} for number in numbers.tolist()]


def _find_shared_tokens(inputs: Tensor, is_second: Tensor) -> Tensor:
    """Return a mask of the tokens that the other text of their pair has too."""
    is_same = inputs[:, :, None] == inputs[:, None]
    is_across = is_second[:, :, None] != is_second[:, None]
    return (is_same & is_across).any(dim=2)


def _choose_probe_examples(examples: Examples, flops: Callable[[Encoded], float]) -> list[Encoded]:
    """Return the first examples: as many as a probe needs, and a few seconds can pay for."""
    first: list[Encoded] = examples.read(0, min(examples.per_epoch() or 1, _MOST_PROBE_EXAMPLES))
    costs = np.cumsum([flops(example) for example in first])
    return first[: max(_LEAST_PROBE_EXAMPLES, int(costs.searchsorted(_PROBE_FLOPS)))]


def _per_row(values: Tensor) -> Term:
    return Term(values.sum(), len(values), values.detach())


PACKAGES = ("sklearn", "scipy")
CLASSIFY = tabular_task(
    Classification,
    CLASS,
    "macro_f1",
    layout='{"text": "A fine film.", "label": "good"}',
    baselines=CLASSIFICATION,
    examples=(
        {"text": "A fine film.", "label": "good"},
        {"text": "Dull and long.", "label": "bad"},
    ),
    packages=PACKAGES,
)
REGRESS = tabular_task(
    Regression,
    NUMBER,
    "spearman",
    layout='{"text": "A fine film.", "score": 4.5}',
    baselines=REGRESSION,
    examples=({"text": "A fine film.", "score": "4.5"}, {"text": "Dull and long.", "score": "1"}),
    packages=PACKAGES,
)
