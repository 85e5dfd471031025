"""Masked language modelling and, if asked, sentence order prediction."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shoestring.budget.flops import row_flops
from shoestring.data.token_store import Stream
from shoestring.events import UpdatePlan
from shoestring.models.base import TokenStates, at_places
from shoestring.models.transformer import Transformer
from shoestring.objectives.base import (
    NO_TARGET,
    Objective,
    ObjectiveSpec,
    Sizing,
    noise_rate,
    text_tokens,
)
from shoestring.objectives.framing import SINGLE_FRAMING, Framed, frame_pairs, frame_texts
from shoestring.objectives.loss import Candidates, token_terms
from shoestring.objectives.masking import choose_tokens, hide_by_place, hide_tokens
from shoestring.objectives.randomness import fold_rows
from shoestring.objectives.validation import Window, Windows
from shoestring.protocols import MicroBatches, Part, Term, Validation
from shoestring.settings.schema import Settings
from shoestring.tokenizer.tokenizer import Tokenizer


class MaskedBatch(NamedTuple):
    """A batch has rows in which some tokens are hidden, and the ids of those tokens."""

    inputs: Tensor  # [rows, length]
    attention_mask: Tensor | None
    segments: Tensor | None
    places: Tensor  # of the targets, in the flattened rows
    targets: Tensor
    candidates: Sequence[Candidates]
    swapped: Tensor | None


def _make_batch(
    rows: Framed, targets: np.ndarray, candidates: Sequence[Candidates] = ()
) -> MaskedBatch:
    """Return the rows as tensors. Single texts that fill their rows need no attention mask."""
    columns = np.arange(rows.ids.shape[1])
    is_filled = columns < rows.sizes
    places = np.flatnonzero(targets != NO_TARGET)
    batch = MaskedBatch(
        inputs=torch.tensor(rows.ids),
        attention_mask=None,
        segments=None,
        places=torch.tensor(places),
        targets=torch.tensor(targets.ravel()[places]),
        candidates=candidates,
        swapped=None,
    )
    if rows.first_sizes is not None:
        return batch._replace(
            attention_mask=torch.tensor(is_filled),
            segments=torch.tensor(columns >= rows.first_sizes).long(),
            swapped=torch.tensor(rows.swapped),
        )
    if is_filled.all():
        return batch
    return batch._replace(attention_mask=torch.tensor(is_filled))


class MaskedLM(Objective):
    """This objective teaches an encoder to predict hidden tokens from both sides."""

    def collate(self, examples: np.ndarray, plan: UpdatePlan) -> MicroBatches:
        """Frame and mask the rows of one update, and split them into micro-batches."""
        settings = self.settings
        pieces = settings.data.length // plan.length
        text, keys = fold_rows(examples, pieces, text_tokens(settings, plan.length))
        if settings.objective.sentence_order:
            rows = frame_pairs(text, keys, plan.length, self.vocab)
        else:
            rows = frame_texts(text, np.full((len(text), 1), text.shape[1]), self.vocab)
        rate = noise_rate(settings, plan.length)
        counts = np.maximum(1, np.round(rate * rows.sizes[:, 0])).astype(int)
        chosen = choose_tokens(rows.ids, keys, counts, settings.objective.masking, self.vocab)
        targets = self.targets(np.where(chosen, rows.ids, NO_TARGET), plan)
        always_rounds = settings.data.rules == 1  # as such a run began
        rows = rows._replace(ids=hide_tokens(rows.ids, chosen, keys, self.vocab, always_rounds))
        batches = [
            _make_batch(rows.select(some), targets.places[some], targets.candidates(some))
            for some in self.micro_batches(len(text), plan)
        ]
        totals = {"loss": targets.total}
        if rows.swapped is not None:
            totals["order_loss"] = int((rows.swapped != NO_TARGET).sum())
        flops = len(text) * row_flops(self.model.active_config, plan.length) + targets.flops
        return MicroBatches(batches, totals, rows.ids.size, flops)

    def owners(self, batch: MaskedBatch) -> Tensor:
        """Return the row of each target in a training batch."""
        return batch.places // batch.inputs.shape[1]

    def validation(self, stream: Stream, tokenizer: Tokenizer) -> Validation:
        """Return held-out batches, whose masks are the same for every recipe, seed and length."""
        settings = self.settings
        room = settings.data.length - SINGLE_FRAMING
        mask_some = partial(self._mask_window, settings.eval.rate)
        masked = Windows(stream, room, settings.eval, mask_some)
        all_masked = Windows(stream, room, settings.eval, partial(self._mask_window, 1.0))
        paired = Windows(stream, text_tokens(settings), settings.eval, self._pair_window)

        def batches(limit: int | None, part: Part = "all") -> Iterator[tuple[MaskedBatch, int]]:
            targets = 0
            for batch, windows in masked(limit, part):
                targets += len(batch.targets)
                yield batch, windows
            if not targets:  # a few words may all escape the masks, and there must be a score
                yield from ((batch, 0) for batch, _ in all_masked(1, part))
            if not settings.objective.sentence_order:
                return
            for batch, _ in paired(limit, part):
                if (batch.swapped != NO_TARGET).any():
                    yield batch, 0  # its text has been counted already

        return batches

    def _mask_window(self, rate: float, window: Window) -> MaskedBatch:
        """Return held-out windows as a batch that scores masked tokens."""
        rows = frame_texts(window.tokens[:, 1:], window.sizes, self.vocab)
        places = np.pad(window.places, [(0, 0), (0, 1)])
        hidden, chosen = hide_by_place(rows.ids, places, rate, self.vocab)
        return _make_batch(rows._replace(ids=hidden), np.where(chosen, rows.ids, NO_TARGET))

    def _pair_window(self, window: Window) -> MaskedBatch:
        """Return held-out windows as a batch that scores sentence order alone."""
        text = np.where(window.mask, window.tokens[:, 1:], self.vocab.end)
        rows = frame_pairs(text, window.places[:, 0], self.settings.data.length, self.vocab)
        return _make_batch(rows, np.full_like(rows.ids, NO_TARGET))

    def forward(self, batch: MaskedBatch) -> dict[str, Term]:
        """Return the loss of the hidden tokens and, for pairs, that of their order."""
        model = self.model
        inputs = (batch.inputs, batch.attention_mask, batch.segments)
        if batch.swapped is None:
            outputs = model.token_states(*inputs, places=batch.places)
            return token_terms(self, outputs, batch.targets, batch.candidates)
        assert isinstance(model, Transformer) and model.order is not None
        hidden = model.hidden(*inputs)
        outputs = TokenStates(at_places(hidden, batch.places))
        terms = token_terms(self, outputs, batch.targets, batch.candidates)
        return terms | self._order_terms(model.order(model.pooled(hidden)).float(), batch.swapped)

    def _order_terms(self, logits: Tensor, labels: Tensor) -> dict[str, Term]:
        """Return the loss and accuracy of telling whether each pair was swapped."""
        count = (labels != NO_TARGET).sum()
        if self.sample_labels:
            drawn = (torch.rand_like(logits[:, 1]) < logits.softmax(dim=1)[:, 1]).long()
            labels = torch.where(labels == NO_TARGET, labels, drawn)
        loss = F.cross_entropy(logits, labels, ignore_index=NO_TARGET, reduction="sum")
        hits = (logits.argmax(dim=1) == labels).sum()
        return {"order_loss": Term(loss, count), "order_accuracy": Term(hits, count)}


def _count_text_tokens(settings: Settings, length: int) -> int:
    """Return the tokens of text that a row of this length is made from."""
    if settings.objective.sentence_order:  # the broken sentences at either end are left out
        return length + length // 8
    return length - SINGLE_FRAMING


MASKED_LM = ObjectiveSpec(
    MaskedLM,
    "encoder",
    Sizing(1.5, least_layers=2, length=128, longest=512, shortest=32, target_share=0.3),
    text_tokens=_count_text_tokens,
    targets_per_row=lambda settings, length: length * noise_rate(settings, length),
    require_tokens=lambda _, vocab: vocab.mask,
    is_random=True,
    score_depends_on=("eval.rate",),
)
