"""An encoder's rows: one text, or two runs of sentences, between its special tokens."""

from typing import NamedTuple

import numpy as np

from shoestring.objectives.base import NO_TARGET
from shoestring.objectives.randomness import Purpose, uniforms
from shoestring.tokenizer.special_tokens import Vocabulary

SINGLE_FRAMING = 2  # special tokens: CLS and SEP
_PAIR_FRAMING = 3
_SHORT_PAIRS = 0.1  # the share of pairs that aim at a random length, as in BERT


class Framed(NamedTuple):
    """These are padded rows of ids, with their special tokens in place."""

    ids: np.ndarray  # [rows, length]
    sizes: np.ndarray  # [rows, 1], without padding
    first_sizes: np.ndarray | None = None  # of the first segment, if there are two
    swapped: np.ndarray | None = None  # 0, 1, or NO_TARGET for a single sentence

    def select(self, rows: slice) -> "Framed":
        """Return only these rows."""
        if self.first_sizes is None or self.swapped is None:
            return Framed(self.ids[rows], self.sizes[rows])
        return Framed(self.ids[rows], self.sizes[rows], self.first_sizes[rows], self.swapped[rows])


def frame_texts(text: np.ndarray, sizes: np.ndarray, vocab: Vocabulary) -> Framed:
    """Return each row as CLS text SEP, padded after its `sizes` tokens of text."""
    ids = np.pad(text, [(0, 0), (1, 1)])
    ids[np.arange(ids.shape[1]) > sizes] = vocab.pad
    np.put_along_axis(ids, sizes + 1, vocab.separator, axis=1)
    ids[:, 0] = vocab.start
    return Framed(ids, sizes + SINGLE_FRAMING)


def frame_pairs(text: np.ndarray, keys: np.ndarray, length: int, vocab: Vocabulary) -> Framed:
    """Return each row as CLS A SEP B SEP: consecutive runs of whole sentences, swapped or not."""
    ids = np.full((len(text), length), vocab.pad)
    sizes = np.zeros((len(text), 1), dtype=np.int64)
    first_sizes = np.zeros_like(sizes)
    swapped = np.full(len(text), NO_TARGET, dtype=np.int64)
    room = length - _PAIR_FRAMING
    for index, draws in enumerate(uniforms(keys, 4, Purpose.SENTENCE_PAIR)):
        short_draw, size_draw, split_draw, swap_draw = draws
        aim = room
        if short_draw < _SHORT_PAIRS:
            aim = 2 + int(size_draw * (room - 1))
        segments = _split_sentences(text[index], room, aim, split_draw, vocab)
        if len(segments) == 2:
            swapped[index] = swap_draw < 0.5
            if swapped[index]:
                segments.reverse()
        closed = [np.append(segment, vocab.separator) for segment in segments]
        tokens = np.concatenate([[vocab.start], *closed])
        ids[index, : len(tokens)] = tokens
        sizes[index] = len(tokens)
        first_sizes[index] = len(segments[0]) + SINGLE_FRAMING
    return Framed(ids, sizes, first_sizes, swapped)


def _split_sentences(
    row: np.ndarray, room: int, aim: int, split_draw: float, vocab: Vocabulary
) -> list[np.ndarray]:
    """Return two runs of sentences from the row's longest document, or else the row's start alone.

    Together they have about `aim` tokens, and at most `room`. Only whole sentences are taken,
    since a broken one would give the order away.
    """
    edges = np.array([-1, *np.flatnonzero(row == vocab.end), len(row)])
    longest = int(np.diff(edges).argmax())
    document = row[edges[longest] + 1 : edges[longest + 1]]
    is_end = vocab.ends_sentence[document]
    bounds = np.flatnonzero(is_end & ~np.append(is_end[1:], False)) + 1
    if longest > 0:  # the document begins inside the row, so its first sentence is whole
        bounds = np.append(0, bounds)
    least_bounds = 3  # around and between two sentences
    if len(bounds):
        bounds = bounds[bounds - bounds[0] <= room]
        bounds = bounds[: max(least_bounds, np.searchsorted(bounds, bounds[0] + aim) + 1)]
    if len(bounds) < least_bounds:
        return [row[:room]]
    middle = bounds[1 + int(split_draw * (len(bounds) - 2))]
    return [document[bounds[0] : middle], document[middle : bounds[-1]]]
