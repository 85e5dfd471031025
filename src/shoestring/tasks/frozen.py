"""A linear model on the vectors of a frozen encoder: a baseline, and where fine-tuning starts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shoestring.distributed.device import Hardware
from shoestring.events import Scores, Usage
from shoestring.models.train_module import TrainModule, eval_mode
from shoestring.protocols import Term
from shoestring.tables.examples import Encoded
from shoestring.tasks.classification import PASSES_IN_TRAINING, SequenceTask

_MOST_ROWS = 50_000  # beyond which a linear model has little left to learn
_CPU_TOKENS = 1024  # in a batch
_ACCELERATOR_TOKENS = 16_384


class LinearHead(NamedTuple):
    """A linear map from a text's vector to its logits."""

    weight: Tensor
    bias: Tensor


class FrozenEncoder:
    """A task's model before any training. Each example goes through it only once."""

    def __init__(self, module: SequenceTask, hardware: Hardware) -> None:
        self.module = module.to(hardware.device)
        self._hardware = hardware
        self._vectors: dict[int, Tensor] = {}  # by the identity of an example, which folds share

    def embed(self, examples: Sequence[Encoded]) -> Iterator[tuple[int, Usage]]:
        """Embed the examples that are new, and yield each batch's rows, tokens and FLOPs.

        The batches come in a random order, so a caller that stops early has a fair sample.
        """
        new = [example for example in examples if id(example) not in self._vectors]
        batches = self._batch_by_length(new)
        for number in np.random.default_rng(0).permutation(len(batches)):
            batch = batches[number]
            inputs = self._hardware.move(self.module.batch(batch))
            with torch.no_grad(), eval_mode(self.module), self._hardware.autocast():
                vectors = self.module.vectors(inputs).float().cpu()
            self._vectors.update(zip(map(id, batch), vectors, strict=True))
            chunks = [each._replace(ids=ids) for each in batch for ids in each.chunks]
            tokens = sum(len(chunk.ids) for chunk in chunks)
            flops = sum(map(self.module.flops, chunks)) / PASSES_IN_TRAINING
            yield len(batch), Usage(tokens=tokens, flops=flops)

    def _batch_by_length(self, examples: Sequence[Encoded]) -> list[list[Encoded]]:
        """Return batches of like lengths, each with about the same number of tokens."""
        tokens = _CPU_TOKENS
        if self._hardware.is_accelerator:
            tokens = _ACCELERATOR_TOKENS
        shortest_last = sorted(examples, key=lambda example: -len(example.ids))
        batches = []
        start = 0
        while start < len(shortest_last):
            size = max(1, tokens // len(shortest_last[start].ids))
            batches.append(shortest_last[start : start + size])
            start += size
        return batches

    def count_embedded(self, examples: Sequence[Encoded]) -> int:
        """Count those of the examples that have a vector."""
        return sum(id(example) in self._vectors for example in examples)

    def fit_head(self, examples: Sequence[Encoded]) -> LinearHead:
        """Fit the task's linear model to those of the examples that have been embedded."""
        known = [example for example in examples if id(example) in self._vectors]
        known = known or list(examples[:1])  # the little that was embedded is all held out
        vectors, targets = self._look_up(known)
        return LinearHead(*self.module.fit_frozen_head(vectors.numpy(), targets.numpy()))

    def logits(self, head: LinearHead, examples: Sequence[Encoded]) -> tuple[Tensor, Tensor]:
        """Return the head's outputs for the examples, and their targets."""
        vectors, targets = self._look_up(examples)
        return F.linear(vectors, head.weight, head.bias), targets

    def _look_up(self, examples: Sequence[Encoded]) -> tuple[Tensor, Tensor]:
        """Return the examples' vectors and targets, after embedding any that are new."""
        for _ in self.embed(examples):
            pass
        vectors = torch.stack([self._vectors[id(example)] for example in examples])
        return vectors, self.module.targets(examples)


def sample_rows(examples: Sequence[Encoded]) -> list[Encoded]:
    """Return the examples, or a random sample if a linear model has no use for so many."""
    order = np.random.default_rng(0).permutation(len(examples))
    return [examples[place] for place in sorted(order[:_MOST_ROWS])]


class GivenLogits(TrainModule):
    """Scores logits that are known already, just as the task scores its model's."""

    needs_every_example = True

    def __init__(self, task: SequenceTask) -> None:
        super().__init__(task.model)
        self._task = task

    def forward(self, batch: tuple[Tensor, Tensor]) -> dict[str, Term]:
        return self._task.judge(*batch)

    def finish(self, scores: Scores) -> Scores:
        return self._task.finish(scores)
