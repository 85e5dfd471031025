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
from shoestring.objectives.randomness import Purpose, fold_rows, mark_lowest, uniforms
from shoestring.objectives.validation import Window, Windows
from shoestring.protocols import MicroBatches, Term, Validation
from shoestring.settings.schema import Settings
from shoestring.tokenizer.special_tokens import Vocabulary, decoder_start
from shoestring.tokenizer.tokenizer import Tokenizer

_HELD_OUT_SPAN = 3.0


class Spans(NamedTuple):
    """These are the sizes of a corrupted row."""

    raw: int  # tokens of text
    noise: int  # of those, the hidden ones
    number: int  # of spans

    @classmethod
    def of(cls, raw: int, rate: float, mean: float) -> "Spans":
        """Return the sizes that hide `rate` of `raw` tokens, in spans of about `mean` tokens."""
        noise = max(1, min(round(raw * rate), raw - 1))
        return cls(raw, noise, max(1, min(round(noise / mean), raw - noise)))

    @property
    def input_length(self) -> int:
        """Count the kept tokens, the sentinels and the end token."""
        return self.raw - self.noise + self.number + 1

    @property
    def target_length(self) -> int:
        """Count the hidden tokens, the sentinels and the end token."""
        return self.noise + self.number + 1


@cache
def fitted_spans(length: int, rate: float, mean: float) -> Spans:
    """Return the sizes for the most text whose corrupted input fits `length`."""
    rows = (Spans.of(raw, rate, mean) for raw in range(int(length / (1 - rate)) + 2, 0, -1))
    return next(spans for spans in rows if spans.input_length <= length)


def training_spans(settings: Settings, length: int) -> Spans:
    """Return the sizes of a training row of this length."""
    return fitted_spans(length, noise_rate(settings, length), settings.objective.span)


class SpanBatch(NamedTuple):
    """A batch has corrupted rows for the encoder, and what the decoder reads and must write."""

    inputs: Tensor
    attention_mask: Tensor | None
    decoder_inputs: Tensor
    targets: Tensor
    candidates: Sequence[Candidates] = ()


class SpanCorruption(Objective):
    """This objective teaches an encoder-decoder to write out the spans that its input lacks."""

    @property
    def start(self) -> int:
        """Return the id with which the decoder's input begins."""
        return decoder_start(self.vocab, self.model.config)

    def added_targets(self) -> Sequence[int]:
        """Return the end token and the sentinels, which the decoder writes."""
        return [self.vocab.end, *self.vocab.sentinels]

    def corrupt(
        self, text: np.ndarray, keys: np.ndarray, spans: Spans
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the encoder's inputs and the decoder's targets for rows of text."""
        return corrupt(text, keys, spans, self.vocab)

    def held_out_tokens(self) -> int:
        """Return how many tokens of text a held-out window has."""
        return held_out_spans(self.settings).raw

    def collate(self, examples: np.ndarray, plan: UpdatePlan) -> MicroBatches:
        """Corrupt the rows of one update, and split them into micro-batches."""
        settings = self.settings
        pieces = settings.data.length // plan.length
        text, keys = fold_rows(examples, pieces, text_tokens(settings, plan.length))
        spans = Spans.of(text.shape[1], noise_rate(settings, plan.length), settings.objective.span)
        inputs, outputs = self.corrupt(text, keys, spans)
        decoder_inputs = shift_right(outputs, self.start)
        targets = self.targets(outputs, plan)
        batches = [
            SpanBatch(
                inputs=torch.tensor(inputs[rows]),
                attention_mask=None,
                decoder_inputs=torch.tensor(decoder_inputs[rows]),
                targets=torch.tensor(targets.places[rows]),
                candidates=targets.candidates(rows),
            )
            for rows in self.micro_batches(len(text), plan)
        ]
        flops = len(text) * row_flops(self.model.active_config, inputs.shape[1], outputs.shape[1])
        tokens = len(text) * plan.length
        return MicroBatches(batches, {"loss": targets.total}, tokens, flops + targets.flops)

    def validation(self, stream: Stream, tokenizer: Tokenizer) -> Validation:
        """Return held-out batches, whose spans are the same for every recipe and seed."""
        return Windows(stream, self.held_out_tokens(), self.settings.eval, self._corrupt_window)

    def _corrupt_window(self, window: Window) -> SpanBatch:
        """Return held-out windows as a padded batch, in which only text tokens are scored."""
        input_rows = []
        output_rows = []
        for row, size in enumerate(window.sizes[:, 0].tolist()):
            text = window.tokens[row, None, 1 : 1 + size]
            spans = Spans.of(size, self.settings.eval.rate, _HELD_OUT_SPAN)
            inputs, outputs = self.corrupt(text, window.places[row, :1], spans)
            input_rows.append(inputs[0])
            output_rows.append(outputs[0])
        inputs = _pad_rows(input_rows)
        outputs = _pad_rows(output_rows)
        is_scored = (outputs != NO_TARGET) & self.vocab.is_text[outputs]
        return SpanBatch(
            inputs=torch.tensor(inputs.clip(min=0)),
            attention_mask=torch.tensor(inputs != NO_TARGET),
            decoder_inputs=torch.tensor(shift_right(outputs.clip(min=0), self.start)),
            targets=torch.tensor(np.where(is_scored, outputs, NO_TARGET)),
        )

    def forward(self, batch: SpanBatch) -> dict[str, Term]:
        """Return the loss of the decoder's targets."""
        targets = batch.targets.flatten()
        places = None
        if batch.attention_mask is not None:  # a held-out batch, which is padded
            places = (targets != NO_TARGET).nonzero()[:, 0]
            targets = targets[places]
        outputs = self.model.token_states(
            batch.inputs, batch.attention_mask, None, batch.decoder_inputs, places
        )
        return token_terms(self, outputs, targets, batch.candidates)


def corrupt(
    text: np.ndarray, keys: np.ndarray, spans: Spans, vocab: Vocabulary
) -> tuple[np.ndarray, np.ndarray]:
    """Return inputs in which a sentinel replaces each span, and targets that spell the spans."""
    require_sentinels(spans, vocab)
    kept, noise, is_noise = draw_spans(keys, spans)
    tokens = text.ravel()
    sentinels = np.tile(vocab.sentinels[: spans.number], len(text))
    inputs = np.insert(tokens[~is_noise], kept.cumsum(), sentinels)  # after each kept part
    targets = np.insert(tokens[is_noise], noise.cumsum() - noise.ravel(), sentinels)
    end = np.full((len(text), 1), vocab.end)
    inputs = np.hstack([inputs.reshape(len(text), -1), end])
    targets = np.hstack([targets.reshape(len(text), -1), end])
    return inputs, targets


def draw_spans(keys: np.ndarray, spans: Spans) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sizes of each row's kept parts and of its noise, and whether each token is noise.

    Kept parts and noise alternate, from a kept one.
    """
    kept = _draw_sizes(spans.raw - spans.noise, spans.number, keys, Purpose.KEPT_SPANS)
    noise = _draw_sizes(spans.noise, spans.number, keys, Purpose.NOISE_SPANS)
    parts = np.stack([kept, noise], axis=2).ravel()
    return kept, noise, (np.arange(len(parts)) % 2 == 1).repeat(parts)


def held_out_spans(settings: Settings) -> Spans:
    """Return the sizes of a full held-out window."""
    return fitted_spans(settings.data.length, settings.eval.rate, _HELD_OUT_SPAN)


def shift_right(rows: np.ndarray, first: int) -> np.ndarray:
    """Return the rows with `first` put before them, and their last id dropped."""
    return np.pad(rows[:, :-1], [(0, 0), (1, 0)], constant_values=first)


def require_sentinels(spans: Spans, vocab: Vocabulary) -> None:
    """Refuse a tokenizer that has fewer sentinels than a row has spans."""
    if spans.number > len(vocab.sentinels):
        raise InputError(
            f"A row of {spans.input_length} tokens needs {spans.number} sentinels; the tokenizer "
            f"has {len(vocab.sentinels)}. Lower data.length or objective.rate. A tokenizer that "
            "is trained here has one for every 64 of data.vocab_size, up to 100."
        )


def _draw_sizes(total: int, count: int, keys: np.ndarray, purpose: int) -> np.ndarray:
    """Return, for each key, `count` random positive sizes that add up to `total`."""
    draws = uniforms(keys, max(0, total - 1), purpose)
    is_cut = mark_lowest(draws, np.full((len(keys), 1), count - 1))[0]
    cuts = is_cut.nonzero()[1].reshape(len(keys), count - 1) + 1
    return np.diff(cuts, prepend=0, append=total)


def _pad_rows(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Stack rows of different lengths, filling their ends with NO_TARGET."""
    width = max(len(row) for row in rows)
    return np.array([np.pad(row, (0, width - len(row)), constant_values=NO_TARGET) for row in rows])


def _require_tokens(settings: Settings, vocab: Vocabulary) -> None:
    """Refuse a tokenizer with too few sentinels for any row that the run will make."""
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
