"""Chance in objectives. Each example carries a key, and all its draws follow from that alone."""

import numpy as np

from shoestring.data.sampler import scramble
from shoestring.protocols import Examples


class SeededRows:
    """Rows with a key in place of their last token, which only a decoder needs."""

    def __init__(self, rows: Examples, seed: int) -> None:
        self._rows, self._seed = rows, scramble(np.array([seed], dtype=np.uint64))

    def per_epoch(self) -> int | None:
        return self._rows.per_epoch()

    def read(self, start: int, count: int) -> np.ndarray:
        rows = self._rows.read(start, count)
        rows[:, -1] = (self._seed + np.arange(start, start + count, dtype=np.uint64)).view(np.int64)
        return rows


def branches(keys: np.ndarray, count: int, purpose: int) -> np.ndarray:
    """`count` new keys from each, along a new axis."""
    steps = np.arange(count, dtype=np.uint64) + np.uint64(purpose << 32)
    return scramble(scramble(keys.astype(np.uint64))[..., None] + steps)


def uniforms(keys: np.ndarray, count: int, purpose: int) -> np.ndarray:
    return as_uniform(branches(keys, count, purpose))


def uniforms_at(keys: np.ndarray, where: np.ndarray, purpose: int) -> np.ndarray:
    """`uniforms(...)[where]` for a key per row, without drawing the others."""
    rows, columns = np.divmod(np.flatnonzero(where), where.shape[1])
    steps = columns.astype(np.uint64) + np.uint64(purpose << 32)
    return as_uniform(scramble(scramble(keys.astype(np.uint64))[rows] + steps))


def as_uniform(bits: np.ndarray) -> np.ndarray:
    return (bits >> np.uint64(11)).view(np.int64) * 2.0**-53


def lowest(order: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each column of `counts`, where that many of each row's lowest finite values are."""
    ranked = np.pad(np.sort(order, axis=1), [(0, 0), (0, 1)], constant_values=np.inf)
    return order < np.take_along_axis(ranked, counts, axis=1).T[..., None]


def folded(examples: np.ndarray, pieces: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced pieces of each example's text, with a key for each."""
    text = examples[:, :-1]
    size = min(size, text.shape[1])
    starts = np.linspace(0, text.shape[1] - size, pieces).astype(np.int64)
    rows = np.stack([text[:, start : start + size] for start in starts], axis=1).reshape(-1, size)
    return rows, branches(examples[:, -1], pieces, purpose=0).ravel()
