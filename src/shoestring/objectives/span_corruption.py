"""T5's span corruption: sentinels replace spans of the input, and the decoder spells them out."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoestring.budget.flops import row_flops
from shoestring.budget.plans import sample_plans
from shoestring.data.token_store import Stream
from shoestring.errors import InputError
from shoestring.events import UpdatePlan
from shoestring.objectives.base import (
    NO_TARGET,
    Objective,
    ObjectiveSpec,
    Sizing,
    noise_rate,
    text_tokens,
)
from shoestring.objectives.loss import Candidates, token_terms
from shoestring.objectives.randomness import folded, lowest, uniforms
from shoestring.objectives.validation import Window, Windows
from shoestring.protocols import MicroBatches, Term, Validation
from shoestring.settings.schema import Settings
from shoestring.tokenizer.special_tokens import Vocabulary, decoder_start
from shoestring.tokenizer.tokenizer import Tokenizer

_HELD_OUT_SPAN = 3.0


class Spans(NamedTuple):
    """The sizes of a corrupted row."""

    raw: int
    noise: int
    number: int

    @classmethod
    def of(cls, raw: int, rate: float, mean: float) -> "Spans":
        noise = max(1, min(round(raw * rate), raw - 1))
        return cls(raw, noise, max(1, min(round(noise / mean), raw - noise)))

    @property
    def input_length(self) -> int:
        return self.raw - self.noise + self.number + 1

    @property
    def target_length(self) -> int:
        return self.noise + self.number + 1


@cache
def fitted_spans(length: int, rate: float, mean: float) -> Spans:
    """For the most text whose input fits `length`."""
    rows = (Spans.of(raw, rate, mean) for raw in range(int(length / (1 - rate)) + 2, 0, -1))
    return next(spans for spans in rows if spans.input_length <= length)


def training_spans(settings: Settings, length: int) -> Spans:
    return fitted_spans(length, noise_rate(settings, length), settings.objective.span)


class SpanBatch(NamedTuple):
    inputs: Tensor
    attention_mask: Tensor | None
    decoder_inputs: Tensor
    targets: Tensor
    candidates: Sequence[Candidates] = ()


class SpanCorruption(Objective):
    @property
    def start(self) -> int:
        return decoder_start(self.vocab, self.model.config)

    def added_targets(self) -> Sequence[int]:
        return [self.vocab.end, *self.vocab.sentinels]

    def corrupt(
        self, text: np.ndarray, keys: np.ndarray, spans: Spans
    ) -> tuple[np.ndarray, np.ndarray]:
        return corrupt(text, keys, spans, self.vocab)

    def held_out_tokens(self) -> int:
        """In each window."""
        return held_out_spans(self.settings).raw

    def collate(self, examples: np.ndarray, plan: UpdatePlan) -> MicroBatches:
        settings, length = self.settings, plan.length
        pieces = settings.data.length // length
        text, keys = folded(examples, pieces, text_tokens(settings, length))
        spans = Spans.of(text.shape[1], noise_rate(settings, length), settings.objective.span)
        inputs, outputs = self.corrupt(text, keys, spans)
        shifted, targets = shift_right(outputs, self.start), self.targets(outputs, plan)
        batches = [
            SpanBatch(
                torch.tensor(inputs[rows]),
                None,
                torch.tensor(shifted[rows]),
                torch.tensor(targets.places[rows]),
                targets.candidates(rows),
            )
            for rows in self.micro_batches(len(text), plan)
        ]
        flops = len(text) * row_flops(self.model.active_config, inputs.shape[1], outputs.shape[1])
        return MicroBatches(
            batches, {"loss": targets.total}, len(text) * length, flops + targets.flops
        )

    def validation(self, stream: Stream, tokenizer: Tokenizer) -> Validation:
        """The spans are the same for every recipe and seed. Only text tokens are scored."""
        settings, vocab, rate = self.settings, self.vocab, self.settings.eval.rate

        def to_batch(window: Window) -> SpanBatch:
            pairs = [
                self.corrupt(row[None, 1 : 1 + n], key[:1], Spans.of(n, rate, _HELD_OUT_SPAN))
                for row, [n], key in zip(
                    window.tokens, window.sizes.tolist(), window.places, strict=True
                )
            ]
            inputs, outputs = (_padded(rows) for rows in zip(*pairs, strict=True))
            is_scored = (outputs != NO_TARGET) & vocab.is_text[outputs]
            return SpanBatch(
                torch.tensor(inputs.clip(min=0)),
                torch.tensor(inputs != NO_TARGET),
                torch.tensor(shift_right(outputs.clip(min=0), self.start)),
                torch.tensor(np.where(is_scored, outputs, NO_TARGET)),
            )

        return Windows(stream, self.held_out_tokens(), settings.eval, to_batch)

    def forward(self, batch: SpanBatch) -> dict[str, Term]:
        targets, places = batch.targets.flatten(), None
        if batch.attention_mask is not None:
            places = (targets != NO_TARGET).nonzero()[:, 0]
            targets = targets[places]
        outputs = self.model.token_states(
            batch.inputs, batch.attention_mask, None, batch.decoder_inputs, places
        )
        return token_terms(self, outputs, targets, batch.candidates)


def corrupt(
    text: np.ndarray, keys: np.ndarray, spans: Spans, vocab: Vocabulary
) -> tuple[np.ndarray, np.ndarray]:
    """The inputs and the targets. Kept parts and noise alternate, from a kept one."""
    require_sentinels(spans, vocab)
    kept, noise, is_noise = random_spans(keys, spans)
    tokens, sentinels = text.ravel(), np.tile(vocab.sentinels[: spans.number], len(text))
    inputs = np.insert(tokens[~is_noise], kept.cumsum(), sentinels)  # after each kept part
    targets = np.insert(tokens[is_noise], noise.cumsum() - noise.ravel(), sentinels)
    end = np.full((len(text), 1), vocab.end)
    inputs, targets = (np.hstack([ids.reshape(len(text), -1), end]) for ids in (inputs, targets))
    return inputs, targets


def random_spans(keys: np.ndarray, spans: Spans) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sizes of each row's kept parts and of its noise, and whether each token is noise."""
    kept = _random_parts(spans.raw - spans.noise, spans.number, keys, purpose=7)
    noise = _random_parts(spans.noise, spans.number, keys, purpose=8)
    parts = np.stack([kept, noise], axis=2).ravel()
    return kept, noise, (np.arange(len(parts)) % 2 == 1).repeat(parts)


def held_out_spans(settings: Settings) -> Spans:
    return fitted_spans(settings.data.length, settings.eval.rate, _HELD_OUT_SPAN)


def shift_right(rows: np.ndarray, first: int) -> np.ndarray:
    return np.pad(rows[:, :-1], [(0, 0), (1, 0)], constant_values=first)


def require_sentinels(spans: Spans, vocab: Vocabulary) -> None:
    if spans.number > len(vocab.sentinels):
        raise InputError(
            f"A row of {spans.input_length} tokens needs {spans.number} sentinels; the tokenizer "
            f"has {len(vocab.sentinels)}. Lower data.length or objective.rate. A tokenizer that "
            "is trained here has one for every 64 of data.vocab_size, up to 100."
        )


def _random_parts(total: int, count: int, keys: np.ndarray, purpose: int) -> np.ndarray:
    """For each key, `count` positive sizes that add up to `total`."""
    is_cut = lowest(uniforms(keys, max(0, total - 1), purpose), np.full((len(keys), 1), count - 1))
    cuts = is_cut[0].nonzero()[1].reshape(len(keys), count - 1) + 1
    return np.diff(cuts, prepend=0, append=total)


def _padded(rows: tuple[np.ndarray, ...]) -> np.ndarray:
    width = max(row.size for row in rows)
    return np.array([np.pad(r[0], (0, width - r.size), constant_values=NO_TARGET) for r in rows])


def _require_tokens(settings: Settings, vocab: Vocabulary) -> None:
    for length in {plan.length for plan in sample_plans(settings)}:
        require_sentinels(training_spans(settings, length), vocab)
    if settings.eval.enabled:
        require_sentinels(held_out_spans(settings), vocab)


SPAN_CORRUPTION = ObjectiveSpec(
    SpanCorruption,
    "seq2seq",
    Sizing(3, length=128, longest=512, shortest=32, target_share=0.3),
    text_tokens=lambda settings, length: training_spans(settings, length).raw,
    targets_per_row=lambda settings, length: training_spans(settings, length).target_length,
    require_tokens=_require_tokens,
    is_random=True,
    score_depends_on=("eval.rate", "data.length"),
)
