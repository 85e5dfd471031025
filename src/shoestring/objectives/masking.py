"""Choosing the tokens that an encoder must predict, and hiding them as BERT does."""

import numpy as np

from shoestring.objectives.randomness import Purpose, mark_lowest, uniforms, uniforms_at
from shoestring.tokenizer.special_tokens import Vocabulary

# The chance that a masked run has up to 1, 2 or 3 words. That of n words is in proportion to 1/n.
_UP_TO_WORDS = {"words": [1.0], "ngrams": [6 / 11, 9 / 11, 1.0]}
_MASKED_SHARE = 0.8  # of the chosen tokens
_CHANGED_SHARE = 0.9  # masked, or replaced by a random token
_FEWEST_TO_ROUND = 8  # chosen tokens. Of fewer, none would ever be kept, or none random


def choose_tokens(
    rows: np.ndarray, keys: np.ndarray, counts: np.ndarray, masking: str, vocab: Vocabulary
) -> np.ndarray:
    """Return a mask of up to `counts` random tokens of each row, never special ones."""
    is_text = vocab.is_text[rows]
    order = uniforms(keys, rows.shape[1], Purpose.MASK_ORDER)
    if masking == "tokens":
        return mark_lowest(np.where(is_text, order, np.inf), counts[:, None])[0]
    draws = uniforms(keys, rows.shape[1], Purpose.WORDS_PER_MASK)
    run_sizes = 1 + np.searchsorted(_UP_TO_WORDS[masking], draws)
    each_row = zip(vocab.starts_word(rows), is_text, order, run_sizes, counts, strict=True)
    return np.array([_choose_words(*row) for row in each_row])


def hide_tokens(
    rows: np.ndarray,
    chosen: np.ndarray,
    keys: np.ndarray,
    vocab: Vocabulary,
    always_rounds: bool = False,
) -> np.ndarray:
    """Return the rows with 80% of each one's chosen tokens masked, 10% random and 10% kept.

    A row with too few to round these shares draws each token's fate, unless it `always_rounds`.
    """
    counts = chosen.sum(axis=1, keepdims=True)
    order = np.full(rows.shape, np.inf)
    order[chosen] = uniforms_at(keys, chosen, Purpose.REPLACEMENT_KIND)
    shares = np.round(counts * [_MASKED_SHARE, _CHANGED_SHARE]).astype(int)
    is_masked, is_changed = mark_lowest(order, shares)
    if not always_rounds:
        has_few = counts < _FEWEST_TO_ROUND
        is_masked = np.where(has_few, order < _MASKED_SHARE, is_masked)
        is_changed = np.where(has_few, order < _CHANGED_SHARE, is_changed)
    is_random = is_changed & ~is_masked
    hidden = rows.copy()
    hidden[is_random] = _pick_ids(uniforms_at(keys, is_random, Purpose.REPLACEMENT_ID), vocab)
    return np.where(is_masked, vocab.mask, hidden)


def hide_by_place(
    rows: np.ndarray, places: np.ndarray, rate: float, vocab: Vocabulary
) -> tuple[np.ndarray, np.ndarray]:
    """Return held-out rows with tokens hidden, and a mask of the chosen tokens.

    Each token's fate follows from its place in the text alone, so no setting changes it.
    """
    draws = uniforms(places, 2, Purpose.HELD_OUT_MASK)
    fates = np.where(places == 1, 0.0, draws[..., 0])  # the text's first token is always chosen
    fates = np.where(vocab.is_text[rows], fates, 1.0)
    changed = np.where(fates < _CHANGED_SHARE * rate, _pick_ids(draws[..., 1], vocab), rows)
    return np.where(fates < _MASKED_SHARE * rate, vocab.mask, changed), fates < rate


def _pick_ids(draws: np.ndarray, vocab: Vocabulary) -> np.ndarray:
    """Return the id of a text token for each draw in [0, 1)."""
    return vocab.text_ids[(draws * len(vocab.text_ids)).astype(np.int64)]


def _choose_words(
    starts_word: np.ndarray,
    is_text: np.ndarray,
    order: np.ndarray,
    run_sizes: np.ndarray,
    count: int,
) -> np.ndarray:
    """Return a mask of runs of whole words in one row, taken in `order`, up to `count` tokens."""
    bounds = [*np.flatnonzero(starts_word).tolist(), len(is_text)]
    is_free = is_text.tolist()
    left = count
    for word in order[: len(bounds) - 1].argsort().tolist():
        start = bounds[word]
        ends = bounds[word + 1 : word + 1 + run_sizes[word]]
        end = max((end for end in ends if end - start <= left), default=start)
        if all(is_free[start:end]):
            is_free[start:end] = [False] * (end - start)
            left -= end - start
        if not left:
            break
    return is_text & ~np.array(is_free)
