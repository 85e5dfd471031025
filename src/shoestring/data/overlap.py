"""How much of the validation text can be found in the training text."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from shoestring.data.dedup import WORD, document_hashes, stretch_hashes
from shoestring.data.text_store import Passages
from shoestring.data.workers import Workers

_WORDS = 8
_STRETCH = _WORDS * WORD
_SAMPLE_BYTES, _CHUNK, _SIEVE_SHIFT = 1_000_000, 2**18, np.uint64(40)
_TASK_CHUNKS = 16


def shared_fraction(
    train: Sequence[Passages], valid: Sequence[Passages], workers: Workers
) -> float:
    """Of validation bytes: those in a shared passage of 71 bytes or more, or a shared document.

    Training text is hashed at every eighth byte only, so a passage's ends count to within seven.
    """
    valid = [part.sample(_SAMPLE_BYTES // len(valid)) for part in valid if len(part)]
    if not valid:
        return 0.0
    text = b"\xfe".join(document for part in valid for document in part.encoded())
    wanted = stretch_hashes(text, _WORDS)
    whole = train[0].with_spans(np.concatenate([part.spans for part in train]))
    found = np.flatnonzero(_occur(wanted, whole, workers))
    edges = np.zeros(len(text) + 1, dtype=np.int64)
    edges[found] += 1
    edges[found + _STRETCH] -= 1
    shared = np.count_nonzero(edges.cumsum())
    if shorts := [short for short in map(_short, valid) if len(short)]:
        hashes = workers.map(document_hashes, _short(whole).batches(_CHUNK))
        seen = np.concatenate([np.empty(0, np.uint64), *hashes])
        for short in shorts:
            shared += short.lengths[np.isin(document_hashes(short), seen)].sum()
    return min(1.0, float(shared) / sum(part.size for part in valid))


def _occur(wanted: np.ndarray, train: Passages, workers: Workers) -> np.ndarray:
    known, places = np.unique(wanted, return_inverse=True)
    chunks = [*train.with_spans(train.spans[train.lengths >= _STRETCH + WORD]).batches(_CHUNK)]
    tasks = (chunks[first : first + _TASK_CHUNKS] for first in range(0, len(chunks), _TASK_CHUNKS))
    seen = np.zeros(len(known), dtype=bool)
    for found in workers.map(_Search(known), tasks if len(known) else ()):
        seen[found] = True
    return seen[places]


class _Search:
    """Gives the places in `known`, which is sorted, of the hashes that some text holds."""

    def __init__(self, known: np.ndarray) -> None:
        self._known = known

    def __call__(self, chunks: Sequence[Passages]) -> np.ndarray:
        known, likely = self._known, []
        for chunk in chunks:
            # This byte is in no UTF-8 text, and is not the one that joins validation text.
            hashes = stretch_hashes(b"\xff".join(chunk.encoded()), _WORDS, aligned=True)
            likely.append(hashes[self._sieve[hashes >> _SIEVE_SHIFT]])
        hashes = np.sort(np.concatenate(likely))
        places = known.searchsorted(hashes).clip(max=len(known) - 1)
        return places[known[places] == hashes]

    @cached_property
    def _sieve(self) -> np.ndarray:
        sieve = np.zeros(2**24, dtype=bool)
        sieve[self._known >> _SIEVE_SHIFT] = True
        return sieve


def _short(documents: Passages) -> Passages:
    return documents.with_spans(documents.spans[documents.lengths < _STRETCH + WORD])
