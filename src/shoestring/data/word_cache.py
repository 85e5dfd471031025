"""Faster tokenizing, by encoding each distinct word only once."""

import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, count, islice, pairwise

import numpy as np

from shoestring.tokenizer.tokenizer import Tokenizer

_MOST_WORDS = 500_000  # that are kept
_WORDS_IN_LINE = 256  # that are encoded together
_SPACE_BYTE = "Ġ"  # as byte-level tokens spell it
_LONGEST_MEAN = 16  # characters. Text with longer words seldom repeats them
# A space starts a new token, unless it follows other white space.
_SPACE_AFTER_SPACE = re.compile(r" (?<=\s )")


class WordCache:
    """Encodes each distinct word once. Text where that could change the ids is encoded whole."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._forget_words()

    def encode_all(self, texts: Sequence[str]) -> list[Sequence[int]]:
        """Return the ids of each text, exactly as the tokenizer would."""
        if len(self._numbers) > _MOST_WORDS:
            self._forget_words()
        split = [self._split_words(text) for text in texts]
        known = len(self._numbers)
        number_of = self._numbers.__getitem__  # which gives a new word the next number
        numbers = [np.fromiter(map(number_of, words), np.int64, len(words)) for _, words in split]
        newest_first = list(islice(reversed(self._numbers), len(self._numbers) - known))
        self._learn_words(newest_first[::-1])
        openings = self._tokenizer.encode_all([opening for opening, _ in split])
        encoded: list[Sequence[int]] = []
        for opening, word_numbers in zip(openings, numbers, strict=True):
            ids = array("I", opening)
            if len(word_numbers):
                ids.frombytes(self._look_up_ids(word_numbers).tobytes())
            encoded.append(ids)
        return encoded

    def _forget_words(self) -> None:
        self._numbers = defaultdict[str, int](count().__next__)  # in order of appearance
        # The ids of a space and word number n are _ids[_bounds[n] : _bounds[n + 1]].
        self._ids = array("I")
        self._bounds = array("q", [0])

    def _learn_words(self, words: Sequence[str]) -> None:
        """Encode new words, each after a space, and keep their ids under the next numbers."""
        found = self._encode_together([word for word in words if word and not word[-1].isspace()])
        left = [word for word in words if word not in found]
        alone = self._tokenizer.encode_all([f" {word}" for word in left])
        for word, ids in zip(left, alone, strict=True):
            found[word] = array("I", ids).tobytes()
        for word in words:
            self._ids.frombytes(found[word])
            self._bounds.append(len(self._ids))

    def _look_up_ids(self, numbers: np.ndarray) -> np.ndarray:
        """Return the ids of the words with these numbers, end to end."""
        bounds = np.asarray(self._bounds)
        ends = bounds[numbers + 1]
        sizes = ends - bounds[numbers]
        shifts = np.repeat(ends - sizes.cumsum(), sizes)  # from the result to the stored ids
        return np.asarray(self._ids)[shifts + np.arange(len(shifts))]

    def _encode_together(self, words: Sequence[str]) -> dict[str, bytes]:
        """Return the packed ids of each word, or nothing if the ids do not show every space.

        Encoding lines of words is twice as fast as encoding them one by one.
        """
        if not words or not self._tokenizer.is_exact:
            return {}
        firsts = range(0, len(words), _WORDS_IN_LINE)
        lines = [" " + " ".join(words[first : first + _WORDS_IN_LINE]) for first in firsts]
        ids = np.array(list(chain.from_iterable(self._tokenizer.encode_all(lines))), np.uint32)
        starts = np.flatnonzero(self._begins_with_space[ids]) * ids.itemsize
        if len(starts) != len(words):
            return {}
        packed = ids.tobytes()
        spans = pairwise([*starts.tolist(), len(packed)])
        return {word: packed[start:end] for word, (start, end) in zip(words, spans, strict=True)}

    @cached_property
    def _begins_with_space(self) -> np.ndarray:
        """Tell for each id whether its token begins with a space."""
        tokens = map(self._tokenizer.backend.id_to_token, range(self._tokenizer.size))
        return np.array([(token or "").startswith(_SPACE_BYTE) for token in tokens])

    def _split_words(self, text: str) -> tuple[str, list[str]]:
        """Return what must be encoded whole, which is at least the first word, and the others."""
        is_wordy = self._tokenizer.splits_at_spaces and len(text) < _LONGEST_MEAN * text.count(" ")
        if not is_wordy or _SPACE_AFTER_SPACE.search(text):
            return text, []
        first, *words = text.split(" ")
        return first, words
