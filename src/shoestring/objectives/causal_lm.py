"""Causal language modelling: predicting each next token."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoestring.budget.flops import row_flops
from shoestring.data.token_store import Stream
from shoestring.events import UpdatePlan
from shoestring.models.base import Model
from shoestring.models.transformer import Transformer
from shoestring.objectives.base import NO_TARGET, Objective, ObjectiveSpec
from shoestring.objectives.loss import Candidates, distillation_loss, token_terms
from shoestring.objectives.renaming import Renaming
from shoestring.objectives.validation import Window, Windows
from shoestring.protocols import MicroBatches, Term, Validation
from shoestring.settings.schema import Settings
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.tokenizer import Tokenizer


class CausalBatch(NamedTuple):
    inputs: Tensor  # [rows, length]
    targets: Tensor
    candidates: Sequence[Candidates] = ()
    target_bytes: float | None = None  # in validation


class CausalLM(Objective):
    def __init__(
        self, model: Model, settings: Settings, vocab: Vocabulary, counts: np.ndarray
    ) -> None:
        super().__init__(model, settings, vocab, counts)
        rate = settings.objective.rename
        self._rename = Renaming(vocab, counts, rate, settings.seed) if rate else None
        self._teach: Callable[[Tensor], Tensor] | None = None

    def collate(self, examples: np.ndarray, plan: UpdatePlan) -> MicroBatches:
        """`examples` are rows of length + 1 ids: all but the last in, all but the first out."""
        inputs = self._with_restarts(examples[:, :-1]).reshape(-1, plan.length)
        next_ids = examples[:, 1:].reshape(-1, plan.length)
        if self._rename:
            inputs, next_ids = self._rename(inputs, next_ids)
        targets = self.targets(next_ids, plan)
        batches = [
            CausalBatch(
                torch.tensor(inputs[rows]),
                torch.tensor(targets.places[rows]),
                targets.candidates(rows),
            )
            for rows in self.micro_batches(len(inputs), plan)
        ]
        flops = len(inputs) * row_flops(self.model.active_config, plan.length) + targets.flops
        return MicroBatches(batches, {"loss": targets.total}, inputs.size, flops)

    def _with_restarts(self, rows: np.ndarray) -> np.ndarray:
        """In long documents a model seldom sees a text begin, though every prompt does."""
        if not (every := self.settings.objective.restart_every):
            return rows
        is_chosen = self.vocab.ends_paragraph[rows] & (np.arange(rows.shape[1]) % every == 0)
        return np.where(is_chosen, self.vocab.end, rows)

    def validation(self, stream: Stream, tokenizer: Tokenizer) -> Validation:
        lengths = tokenizer.byte_lengths
        if not tokenizer.is_exact:  # share out the real bytes, so that the total is right
            guessed = np.bincount(stream.own_tokens(), minlength=tokenizer.size) @ lengths
            lengths = lengths * stream.bytes / max(1, guessed)

        def to_batch(window: Window) -> CausalBatch:
            inputs, targets = window.tokens[:, :-1], window.tokens[:, 1:]
            size = float(lengths[targets[window.mask]].sum())
            targets = np.where(window.mask, targets, NO_TARGET)
            return CausalBatch(torch.tensor(inputs), torch.tensor(targets), (), size)

        return Windows(stream, self.settings.data.length, self.settings.eval, to_batch)

    @contextmanager
    def taught_by(self, teacher: Transformer) -> Iterator[None]:
        """Inside, the model learns this teacher's predictions as well as the text."""
        self._teach = teacher.forward  # not the module, which would become a part of this one
        try:
            yield
        finally:
            self._teach = None

    def forward(self, batch: CausalBatch) -> dict[str, Term]:
        model, targets = self.model, batch.targets.flatten()
        if self._teach is not None:
            loss = distillation_loss(model(batch.inputs), self._teach(batch.inputs), targets)
            return {"loss": Term(loss, len(targets))}
        if batch.target_bytes is None:
            return token_terms(self, model.token_states(batch.inputs), targets, batch.candidates)
        places = (targets != NO_TARGET).nonzero()[:, 0]
        terms = token_terms(self, model.token_states(batch.inputs, places=places), targets[places])
        return terms | {
            "bits_per_byte": Term(terms["loss"].total / math.log(2), batch.target_bytes)
        }


CAUSAL_LM = ObjectiveSpec(CausalLM, "decoder", metric="bits_per_byte")
