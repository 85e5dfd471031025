"""Restoring masked tokens and, if asked, telling whether sentences were swapped."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shoestring.budget.flops import row_flops
from shoestring.budget.rows import noise_rate, text_tokens
from shoestring.data.tokenizer import Tokenizer
from shoestring.data.tokens import Stream
from shoestring.events import UpdatePlan
from shoestring.protocols import Term, Validation, Work
from shoestring.tasks.draws import folded
from shoestring.tasks.framing import Framed, framed, framed_pairs
from shoestring.tasks.masking import choose, hide, hide_by_place
from shoestring.tasks.pretraining import NO_TARGET, Pretraining
from shoestring.tasks.sampled_softmax import Candidates
from shoestring.tasks.token_terms import token_terms
from shoestring.tasks.windows import Window, Windows


class MaskedBatch(NamedTuple):
    inputs: Tensor  # [rows, length]
    real: Tensor | None
    segments: Tensor | None
    places: Tensor  # of the targets, in the flattened rows
    targets: Tensor
    candidates: Sequence[Candidates]
    swapped: Tensor | None

    @classmethod
    def of(
        cls, rows: Framed, targets: np.ndarray, candidates: Sequence[Candidates]
    ) -> "MaskedBatch":
        columns, places = np.arange(rows.ids.shape[1]), np.flatnonzero(targets != NO_TARGET)
        real, has_pairs = columns < rows.sizes, rows.first_sizes is not None
        return cls(
            torch.tensor(rows.ids),
            torch.tensor(real) if has_pairs or not real.all() else None,
            None if rows.first_sizes is None else torch.tensor(columns >= rows.first_sizes).long(),
            torch.tensor(places),
            torch.tensor(targets.ravel()[places]),
            candidates,
            torch.tensor(rows.swapped) if has_pairs else None,
        )


class MaskedTask(Pretraining):
    def work(self, examples: np.ndarray, plan: UpdatePlan) -> Work:
        settings, lexicon, length = self.settings, self.lexicon, plan.length
        text, keys = folded(examples, settings.data.length // length, text_tokens(settings, length))
        if settings.objective.sentence_order:
            rows = framed_pairs(text, keys, length, lexicon)
        else:
            rows = framed(text, np.full((len(text), 1), text.shape[1]), lexicon)
        counts = np.maximum(1, np.round(noise_rate(settings, length) * rows.sizes[:, 0]))
        chosen = choose(rows.ids, keys, counts.astype(int), settings.objective.masking, lexicon)
        targets = self.targets(np.where(chosen, rows.ids, NO_TARGET), plan)
        rows = rows._replace(ids=hide(rows.ids, chosen, keys, lexicon))
        batches = [
            MaskedBatch.of(
                Framed._make(None if part is None else part[some] for part in rows),
                targets.places[some],
                targets.candidates(some),
            )
            for some in self.micro_batches(len(text), plan)
        ]
        totals = {"loss": targets.total}
        if rows.swapped is not None:
            totals["order_loss"] = int((rows.swapped != NO_TARGET).sum())
        flops = len(text) * row_flops(self.model.active_shape, length) + targets.flops
        return Work(batches, totals, rows.ids.size, flops)

    def owners(self, batch: MaskedBatch) -> Tensor:
        return batch.places // batch.inputs.shape[1]

    def validation(self, stream: Stream, tokenizer: Tokenizer) -> Validation:
        """The masks are the same for every recipe, seed and length."""
        settings, lexicon, length = self.settings, self.lexicon, self.settings.data.length
        rate = settings.eval.rate

        def masked(window: Window) -> MaskedBatch:
            rows = framed(window.tokens[:, 1:], window.sizes, lexicon)
            places = np.pad(window.places, [(0, 0), (0, 1)])
            hidden, chosen = hide_by_place(rows.ids, places, rate, lexicon)
            targets = np.where(chosen, rows.ids, NO_TARGET)
            return MaskedBatch.of(rows._replace(ids=hidden), targets, ())

        def paired(window: Window) -> MaskedBatch:
            text = np.where(window.real, window.tokens[:, 1:], lexicon.end)
            rows = framed_pairs(text, window.places[:, 0], length, lexicon)
            return MaskedBatch.of(rows, np.full_like(rows.ids, NO_TARGET), ())

        windows = Windows(stream, length - 2, settings.eval, masked)
        pairs = Windows(stream, text_tokens(settings), settings.eval, paired)

        def batches(limit: int | None) -> Iterator[tuple[MaskedBatch, int]]:
            yield from windows(limit)
            if settings.objective.sentence_order:
                yield from ((b, 0) for b, _ in pairs(limit) if (b.swapped != NO_TARGET).any())

        return batches

    def forward(self, batch: MaskedBatch, own_labels: bool = False) -> dict[str, Term]:
        hidden = self.model.hidden(batch.inputs, batch.real, batch.segments)
        states = hidden.flatten(0, 1).index_select(0, batch.places)
        terms = token_terms(self.model, states, batch.targets, batch.candidates, own_labels)
        if batch.swapped is None or self.model.order is None:
            return terms
        logits, labels = self.model.order(self.model.pooled(hidden)).float(), batch.swapped
        count = (labels != NO_TARGET).sum()
        if own_labels:
            drawn = (torch.rand_like(logits[:, 1]) < logits.softmax(dim=1)[:, 1]).long()
            labels = torch.where(labels == NO_TARGET, labels, drawn)
        loss = F.cross_entropy(logits, labels, ignore_index=NO_TARGET, reduction="sum")
        hits = (logits.argmax(dim=1) == labels).sum()
        return terms | {"order_loss": Term(loss, count), "order_accuracy": Term(hits, count)}
