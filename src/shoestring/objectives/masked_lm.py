"""Masked language modelling and, if asked, sentence order prediction."""

from collections.abc import Iterator, Sequence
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
from shoestring.objectives.loss import Candidates, token_terms
from shoestring.objectives.randomness import folded, lowest, uniforms, uniforms_at
from shoestring.objectives.validation import Window, Windows
from shoestring.protocols import MicroBatches, Part, Term, Validation
from shoestring.settings.schema import Settings
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.tokenizer import Tokenizer

_UP_TO_WORDS = {"words": [1.0], "ngrams": [6 / 11, 9 / 11, 1.0]}  # n words with chance ∝ 1/n


class Framed(NamedTuple):
    ids: np.ndarray  # [rows, length]
    sizes: np.ndarray  # [rows, 1], without padding
    first_sizes: np.ndarray | None = None  # of the first segment, if there are two
    swapped: np.ndarray | None = None  # 0, 1, or NO_TARGET for a single sentence


def framed(text: np.ndarray, sizes: np.ndarray, vocab: Vocabulary) -> Framed:
    """CLS text SEP"""
    ids = np.pad(text, [(0, 0), (1, 1)])
    ids[np.arange(ids.shape[1]) > sizes] = vocab.pad
    np.put_along_axis(ids, sizes + 1, vocab.separator, axis=1)
    ids[:, 0] = vocab.start
    return Framed(ids, sizes + 2)


def framed_pairs(text: np.ndarray, keys: np.ndarray, length: int, vocab: Vocabulary) -> Framed:
    """CLS A SEP B SEP, where A and B are consecutive runs of whole sentences, swapped or not."""
    ids = np.full((len(text), length), vocab.pad)
    facts = np.zeros((3, len(text), 1), dtype=np.int64)
    for index, (row, draws) in enumerate(zip(text, uniforms(keys, 4, purpose=6), strict=True)):
        is_short, size, split, swap = draws
        room = length - 3
        aim = 2 + int(size * (room - 1)) if is_short < 0.1 else room
        first, second = _two_parts(row, room, aim, split, vocab)
        label = int(swap < 0.5) if len(second) else NO_TARGET
        first, second = (second, first) if label == 1 else (first, second)
        tail = (second, [vocab.separator]) if len(second) else ()
        tokens = np.concatenate(([vocab.start], first, [vocab.separator], *tail))
        ids[index, : len(tokens)] = tokens
        facts[:, index, 0] = len(tokens), len(first) + 2, label
    return Framed(ids, facts[0], facts[1], facts[2, :, 0])


def _two_parts(
    row: np.ndarray, room: int, aim: int, split: float, vocab: Vocabulary
) -> tuple[np.ndarray, np.ndarray]:
    """Only whole sentences, since a broken one would give the order away."""
    breaks = np.flatnonzero(row == vocab.end)
    edges = np.array([-1, *breaks, len(row)])
    longest = int(np.diff(edges).argmax())
    document = row[edges[longest] + 1 : edges[longest + 1]]
    ends = vocab.ends_sentence[document]
    bounds = np.flatnonzero(ends & ~np.append(ends[1:], False)) + 1
    if longest > 0:
        bounds = np.append(0, bounds)
    if len(bounds):
        bounds = bounds[bounds - bounds[0] <= room]
        bounds = bounds[: max(3, np.searchsorted(bounds, bounds[0] + aim) + 1)]
    if len(bounds) < 3:
        return row[:room], row[:0]
    middle = bounds[1 + int(split * (len(bounds) - 2))]
    return document[bounds[0] : middle], document[middle : bounds[-1]]


class MaskedBatch(NamedTuple):
    inputs: Tensor  # [rows, length]
    attention_mask: Tensor | None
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
        attention_mask, has_pairs = columns < rows.sizes, rows.first_sizes is not None
        return cls(
            torch.tensor(rows.ids),
            torch.tensor(attention_mask) if has_pairs or not attention_mask.all() else None,
            None if rows.first_sizes is None else torch.tensor(columns >= rows.first_sizes).long(),
            torch.tensor(places),
            torch.tensor(targets.ravel()[places]),
            candidates,
            torch.tensor(rows.swapped) if has_pairs else None,
        )


class MaskedLM(Objective):
    def collate(self, examples: np.ndarray, plan: UpdatePlan) -> MicroBatches:
        settings, vocab, length = self.settings, self.vocab, plan.length
        text, keys = folded(examples, settings.data.length // length, text_tokens(settings, length))
        if settings.objective.sentence_order:
            rows = framed_pairs(text, keys, length, vocab)
        else:
            rows = framed(text, np.full((len(text), 1), text.shape[1]), vocab)
        counts = np.maximum(1, np.round(noise_rate(settings, length) * rows.sizes[:, 0]))
        chosen = choose(rows.ids, keys, counts.astype(int), settings.objective.masking, vocab)
        targets = self.targets(np.where(chosen, rows.ids, NO_TARGET), plan)
        rows = rows._replace(ids=hide(rows.ids, chosen, keys, vocab))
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
        flops = len(text) * row_flops(self.model.active_config, length) + targets.flops
        return MicroBatches(batches, totals, rows.ids.size, flops)

    def owners(self, batch: MaskedBatch) -> Tensor:
        return batch.places // batch.inputs.shape[1]

    def validation(self, stream: Stream, tokenizer: Tokenizer) -> Validation:
        """The masks are the same for every recipe, seed and length."""
        settings, vocab, length = self.settings, self.vocab, self.settings.data.length
        rate = settings.eval.rate

        def masked(window: Window) -> MaskedBatch:
            rows = framed(window.tokens[:, 1:], window.sizes, vocab)
            places = np.pad(window.places, [(0, 0), (0, 1)])
            hidden, chosen = hide_by_place(rows.ids, places, rate, vocab)
            targets = np.where(chosen, rows.ids, NO_TARGET)
            return MaskedBatch.of(rows._replace(ids=hidden), targets, ())

        def paired(window: Window) -> MaskedBatch:
            text = np.where(window.mask, window.tokens[:, 1:], vocab.end)
            rows = framed_pairs(text, window.places[:, 0], length, vocab)
            return MaskedBatch.of(rows, np.full_like(rows.ids, NO_TARGET), ())

        windows = Windows(stream, length - 2, settings.eval, masked)
        pairs = Windows(stream, text_tokens(settings), settings.eval, paired)

        def batches(limit: int | None, part: Part = "all") -> Iterator[tuple[MaskedBatch, int]]:
            yield from windows(limit, part)
            if settings.objective.sentence_order:
                ordered = (batch for batch, _ in pairs(limit, part))
                yield from ((each, 0) for each in ordered if (each.swapped != NO_TARGET).any())

        return batches

    def forward(self, batch: MaskedBatch) -> dict[str, Term]:
        model, inputs = self.model, (batch.inputs, batch.attention_mask, batch.segments)
        if batch.swapped is None:
            outputs = model.token_states(*inputs, places=batch.places)
            return token_terms(self, outputs, batch.targets, batch.candidates)
        assert isinstance(model, Transformer) and model.order is not None
        hidden = model.hidden(*inputs)
        outputs = TokenStates(at_places(hidden, batch.places))
        terms = token_terms(self, outputs, batch.targets, batch.candidates)
        logits, labels = model.order(model.pooled(hidden)).float(), batch.swapped
        count = (labels != NO_TARGET).sum()
        if self.sample_labels:
            drawn = (torch.rand_like(logits[:, 1]) < logits.softmax(dim=1)[:, 1]).long()
            labels = torch.where(labels == NO_TARGET, labels, drawn)
        loss = F.cross_entropy(logits, labels, ignore_index=NO_TARGET, reduction="sum")
        hits = (logits.argmax(dim=1) == labels).sum()
        return terms | {"order_loss": Term(loss, count), "order_accuracy": Term(hits, count)}


def choose(
    rows: np.ndarray, keys: np.ndarray, counts: np.ndarray, masking: str, vocab: Vocabulary
) -> np.ndarray:
    """Up to `counts` tokens of each row. Special tokens are never chosen."""
    is_text, order = vocab.is_text[rows], uniforms(keys, rows.shape[1], purpose=1)
    if masking == "tokens":
        return lowest(np.where(is_text, order, np.inf), counts[:, None])[0]
    sizes = 1 + np.searchsorted(_UP_TO_WORDS[masking], uniforms(keys, rows.shape[1], purpose=2))
    each_row = zip(vocab.starts_word(rows), is_text, order, sizes, counts, strict=True)
    return np.array([_runs_of_words(*row) for row in each_row])


def hide(rows: np.ndarray, chosen: np.ndarray, keys: np.ndarray, vocab: Vocabulary) -> np.ndarray:
    """Of k chosen, round(.8k) become the mask, up to round(.9k) random, and the rest stay."""
    counts = chosen.sum(axis=1, keepdims=True)
    order, hidden = np.full(rows.shape, np.inf), rows.copy()
    order[chosen] = uniforms_at(keys, chosen, purpose=3)
    masked, changed = lowest(order, np.round(counts * [0.8, 0.9]).astype(int))
    swapped = changed & ~masked
    hidden[swapped] = _random_ids(uniforms_at(keys, swapped, purpose=4), vocab)
    return np.where(masked, vocab.mask, hidden)


def hide_by_place(
    rows: np.ndarray, places: np.ndarray, rate: float, vocab: Vocabulary
) -> tuple[np.ndarray, np.ndarray]:
    """For validation: each token's fate follows from where it stands in the text, and no more."""
    fate, pick = np.moveaxis(uniforms(places, 2, purpose=5), -1, 0)
    fate = np.where(vocab.is_text[rows], fate * (places != 1), 1.0)  # the first always counts
    changed = np.where(fate < 0.9 * rate, _random_ids(pick, vocab), rows)
    return np.where(fate < 0.8 * rate, vocab.mask, changed), fate < rate


def _random_ids(draws: np.ndarray, vocab: Vocabulary) -> np.ndarray:
    return vocab.text_ids[(draws * len(vocab.text_ids)).astype(np.int64)]


def _runs_of_words(
    starts_word: np.ndarray, is_text: np.ndarray, order: np.ndarray, sizes: np.ndarray, left: int
) -> np.ndarray:
    bounds = [*np.flatnonzero(starts_word).tolist(), len(is_text)]
    free = is_text.tolist()
    for word in order[: len(bounds) - 1].argsort().tolist():
        ends = bounds[word + 1 : word + 1 + sizes[word]]
        start = bounds[word]
        end = max((end for end in ends if end - start <= left), default=start)
        if all(free[start:end]):
            free[start:end] = [False] * (end - start)
            left -= end - start
        if not left:
            break
    return is_text & ~np.array(free)


def _text_tokens(settings: Settings, length: int) -> int:
    """With sentence order, the broken sentences at either end are left out."""
    return length + length // 8 if settings.objective.sentence_order else length - 2


MASKED_LM = ObjectiveSpec(
    MaskedLM,
    "encoder",
    Sizing(1.5, least_layers=2, length=128, longest=512, shortest=32, target_share=0.3),
    text_tokens=_text_tokens,
    targets_per_row=lambda settings, length: length * noise_rate(settings, length),
    require_tokens=lambda _, vocab: vocab.mask,
    is_random=True,
    score_depends_on=("eval.rate",),
)
