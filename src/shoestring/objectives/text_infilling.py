"""BART's text infilling: one mask replaces each span, and the decoder writes the whole text.

It needs no sentinels. If the tokenizer has no mask either, the spans are only deleted.
"""

import numpy as np

from shoestring.objectives.base import ObjectiveSpec, Sizing
from shoestring.objectives.span_corruption import SpanCorruption, Spans, draw_spans
from shoestring.tokenizer.special_tokens import around_text

_FRAMING = 2  # special tokens around a row, at most


class TextInfilling(SpanCorruption):
    """This objective teaches an encoder-decoder to restore a whole text from a masked one."""

    def held_out_tokens(self) -> int:
        """Return how many tokens of text a held-out window has."""
        return self.settings.data.length - _FRAMING

    def corrupt(
        self, text: np.ndarray, keys: np.ndarray, spans: Spans
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return rows in which one mask replaces each span, and the whole rows as targets."""
        kept, _, is_noise = draw_spans(keys, spans)
        inputs = text.ravel()[~is_noise]
        if self.vocab.has_mask:
            inputs = np.insert(inputs, kept.cumsum(), self.vocab.mask)
        opening, closing = around_text(self.vocab, self.model.config)
        before = np.tile(np.array(opening, text.dtype), (len(text), 1))
        after = np.tile(np.array(closing, text.dtype), (len(text), 1))
        inputs = inputs.reshape(len(text), -1)
        return np.hstack([before, inputs, after]), np.hstack([before, text, after])


TEXT_INFILLING = ObjectiveSpec(
    TextInfilling,
    "seq2seq",
    Sizing(3, length=128, longest=512, shortest=32, target_share=0.3),
    text_tokens=lambda _, length: length - _FRAMING,
    is_random=True,
    score_depends_on=("eval.rate", "data.length"),
)
