"""Renaming tokens within a row, so that a model must copy what it would otherwise memorize.

A short text has few names, and a model soon knows them by heart. New text has others. So in each
row, some of the tokens that repeat are swapped for others of their kind, the same one each time.
"""

from typing import NamedTuple

import numpy as np

from shoestring.data.sampler import scramble
from shoestring.objectives.randomness import as_uniform
from shoestring.tokenizer.special_tokens import Vocabulary

_COMMON = 0.002  # share of the text from which a token is renamed less, in proportion


class Renamed(NamedTuple):
    """These are the rows after renaming."""

    inputs: np.ndarray
    targets: np.ndarray


class Renaming:
    """Calling this swaps some repeated tokens of each row for others of the same kind."""

    def __init__(self, vocab: Vocabulary, counts: np.ndarray, rate: float, seed: int) -> None:
        kinds = np.zeros(len(counts), dtype=np.int64)
        token_kinds = [_classify_token(token) for token in vocab.token_strings]
        kinds[: vocab.size] = np.where(vocab.is_text, token_kinds, 0)
        kinds[counts == 0] = 0
        shares = np.maximum(counts, 1) / max(1, counts.sum())
        self._chances = np.where(kinds > 0, rate * np.minimum(1, _COMMON / shares), 0)
        self._by_kind = np.argsort(kinds, kind="stable")
        self._first_of_kind = np.searchsorted(kinds[self._by_kind], kinds)
        self._size_of_kind = np.bincount(kinds)[kinds].astype(np.uint64)
        self._seed = np.uint64(seed)

    def __call__(self, inputs: np.ndarray, targets: np.ndarray) -> Renamed:
        """Rename within each row, by draws that follow from its ids and the seed alone.

        Nothing foretells a new name, so where one first stands the target is still the old one.
        """
        read = np.column_stack([inputs, targets[:, -1]])
        predicted = np.column_stack([inputs[:, 0], targets])
        draws = self._draw(read)
        places = np.flatnonzero(as_uniform(draws) < self._chances[read])
        old = read.flat[places]
        row_numbers = places // read.shape[1]
        row_and_id = row_numbers * len(self._chances) + old
        _, firsts, owners, uses = np.unique(
            row_and_id, return_index=True, return_inverse=True, return_counts=True
        )
        offsets = (scramble(draws.flat[places]) % self._size_of_kind[old]).astype(np.int64)
        new = self._by_kind[self._first_of_kind[old] + offsets]
        repeats = uses[owners] > 1
        read.flat[places[repeats]] = new[repeats]
        repeats[firsts] = False
        predicted.flat[places[repeats]] = new[repeats]
        return Renamed(read[:, :-1], predicted[:, 1:])

    def _draw(self, rows: np.ndarray) -> np.ndarray:
        """Return random bits that are equal for equal ids of one row."""
        ids = rows.astype(np.uint64)
        weights = scramble(np.arange(rows.shape[1], dtype=np.uint64))
        keys = scramble((ids * weights).sum(axis=1, keepdims=True) + self._seed)
        return scramble(keys + ids)


def _classify_token(token: str) -> int:
    """Number a token by its space, its case and its letters. Mere punctuation gets 0."""
    word = token.strip()
    if not any(character.isalnum() for character in word):
        return 0
    traits = (token[0].isspace(), word[0].isupper(), word.isupper(), word.isalpha())
    return 1 + sum(2**place for place, trait in enumerate(traits) if trait)
