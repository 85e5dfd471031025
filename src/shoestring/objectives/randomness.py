"""Chance in objectives. Each example carries a key, and all its draws follow from that alone."""

from enum import IntEnum

import numpy as np

from shoestring.data.sampler import scramble
from shoestring.protocols import Examples

_FLOAT_BITS = 53  # of a double's significand


class Purpose(IntEnum):
    """Draws from one key are independent if their purposes differ. Any other number will do too."""

    PIECES = 0
    MASK_ORDER = 1
    WORDS_PER_MASK = 2
    REPLACEMENT_KIND = 3
    REPLACEMENT_ID = 4
    HELD_OUT_MASK = 5
    SENTENCE_PAIR = 6
    KEPT_SPANS = 7
    NOISE_SPANS = 8
    PASSAGE_CUT = 9


class SeededRows:
    """These rows have a key in place of their last token, which only a decoder needs."""

    def __init__(self, rows: Examples, seed: int) -> None:
        self._rows = rows
        self._seed = scramble(np.array([seed], dtype=np.uint64))

    def per_epoch(self) -> int | None:
        """Return the number of rows in an epoch."""
        return self._rows.per_epoch()

    def read(self, start: int, count: int) -> np.ndarray:
        """Return `count` rows from `start` on. A row's key follows from the seed and its index."""
        rows = self._rows.read(start, count)
        rows[:, -1] = (self._seed + np.arange(start, start + count, dtype=np.uint64)).view(np.int64)
        return rows


def split_keys(keys: np.ndarray, count: int, purpose: int) -> np.ndarray:
    """Return `count` new keys from each key, along a new last axis."""
    steps = np.arange(count, dtype=np.uint64) + np.uint64(purpose << 32)
    return scramble(scramble(keys.astype(np.uint64))[..., None] + steps)


def uniforms(keys: np.ndarray, count: int, purpose: int) -> np.ndarray:
    """Return `count` numbers in [0, 1) from each key, along a new last axis."""
    return as_uniform(split_keys(keys, count, purpose))


def uniforms_at(keys: np.ndarray, where: np.ndarray, purpose: int) -> np.ndarray:
    """Return `uniforms(...)[where]` for a key per row, without drawing the others."""
    rows, columns = np.divmod(np.flatnonzero(where), where.shape[1])
    steps = columns.astype(np.uint64) + np.uint64(purpose << 32)
    return as_uniform(scramble(scramble(keys.astype(np.uint64))[rows] + steps))


def as_uniform(bits: np.ndarray) -> np.ndarray:
    """Turn 64 random bits into a number in [0, 1)."""
    return (bits >> np.uint64(64 - _FLOAT_BITS)).view(np.int64) * 2.0**-_FLOAT_BITS


def mark_lowest(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return a mask for each column of `counts`, of that many lowest finite values of each row."""
    ranked = np.pad(np.sort(values, axis=1), [(0, 0), (0, 1)], constant_values=np.inf)
    thresholds = np.take_along_axis(ranked, counts, axis=1)
    return values < thresholds.T[..., None]


def fold_rows(examples: np.ndarray, pieces: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return evenly spaced pieces of each example's text as rows, and a key for each."""
    text = examples[:, :-1]
    size = min(size, text.shape[1])
    starts = np.linspace(0, text.shape[1] - size, pieces).astype(np.int64)
    rows = np.stack([text[:, start : start + size] for start in starts], axis=1).reshape(-1, size)
    return rows, split_keys(examples[:, -1], pieces, Purpose.PIECES).ravel()
