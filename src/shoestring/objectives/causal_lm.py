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
    """A batch has rows of ids, and the id that follows each."""

    inputs: Tensor  # [rows, length]
    targets: Tensor
    candidates: Sequence[Candidates] = ()
    target_bytes: float | None = None  # in validation


class CausalLM(Objective):
    """This objective teaches a decoder to predict each next token."""

    def __init__(
        self, model: Model, settings: Settings, vocab: Vocabulary, counts: np.ndarray
    ) -> None:
        super().__init__(model, settings, vocab, counts)
        self._rename: Renaming | None = None
        if settings.objective.rename:
            self._rename = Renaming(vocab, counts, settings.objective.rename, settings.seed)
        self._teacher_logits: Callable[[Tensor], Tensor] | None = None

    def collate(self, examples: np.ndarray, plan: UpdatePlan) -> MicroBatches:
        """Batch rows of length + 1 ids: all but the last go in, and all but the first come out."""
        inputs = self._insert_restarts(examples[:, :-1]).reshape(-1, plan.length)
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

    def _insert_restarts(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows with some paragraph breaks replaced by the end-of-text token.

        In long documents a model seldom sees a text begin, though every prompt does.
        """
        every = self.settings.objective.restart_every
        if not every:
            return rows
        is_chosen = self.vocab.ends_paragraph[rows] & (np.arange(rows.shape[1]) % every == 0)
        return np.where(is_chosen, self.vocab.end, rows)

    def validation(self, stream: Stream, tokenizer: Tokenizer) -> Validation:
        """Return batches of held-out windows, each with the bytes that its targets spell."""
        lengths = tokenizer.byte_lengths
        if not tokenizer.is_exact:  # share out the real bytes, so that the total is right
            guessed = np.bincount(stream.own_tokens(), minlength=tokenizer.size) @ lengths
            lengths = lengths * stream.bytes / max(1, guessed)

        def to_batch(window: Window) -> CausalBatch:
            inputs = window.tokens[:, :-1]
            targets = window.tokens[:, 1:]
            target_bytes = float(lengths[targets[window.mask]].sum())
            targets = np.where(window.mask, targets, NO_TARGET)
            return CausalBatch(torch.tensor(inputs), torch.tensor(targets), (), target_bytes)

        return Windows(stream, self.settings.data.length, self.settings.eval, to_batch)

    @contextmanager
    def taught_by(self, teacher: Transformer) -> Iterator[None]:
        """Make the model learn this teacher's predictions too, while inside the context."""
        self._teacher_logits = teacher.forward  # the module itself would become a part of this one
        try:
            yield
        finally:
            self._teacher_logits = None

    def forward(self, batch: CausalBatch) -> dict[str, Term]:
        """Return the loss and, for a held-out batch, the accuracy and the bits per byte."""
        model = self.model
        targets = batch.targets.flatten()
        if self._teacher_logits is not None:
            logits = model(batch.inputs)
            loss = distillation_loss(logits, self._teacher_logits(batch.inputs), targets)
            return {"loss": Term(loss, len(targets))}
        if batch.target_bytes is None:
            return token_terms(self, model.token_states(batch.inputs), targets, batch.candidates)
        places = (targets != NO_TARGET).nonzero()[:, 0]
        terms = token_terms(self, model.token_states(batch.inputs, places=places), targets[places])
        bits = terms["loss"].total / math.log(2)
        return terms | {"bits_per_byte": Term(bits, batch.target_bytes)}


CAUSAL_LM = ObjectiveSpec(CausalLM, "decoder", metric="bits_per_byte")
