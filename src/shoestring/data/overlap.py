"""How much of the validation text can be found in the training text."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shoestring.data.dedup import WORD, document_hashes, stretch_hashes
from shoestring.data.text_store import Passages

_WORDS = 8
_STRETCH = _WORDS * WORD
_SAMPLE_BYTES, _CHUNK, _SIEVE_SHIFT = 1_000_000, 2**18, np.uint64(40)


def shared_fraction(train: Sequence[Passages], valid: Sequence[Passages]) -> float:
    """Of validation bytes: those in a shared passage of 71 bytes or more, or a shared document.

    Training text is hashed at every eighth byte only, so a passage's ends count to within seven.
    """
    valid = [part.sample(_SAMPLE_BYTES // len(valid)) for part in valid if len(part)]
    if not valid:
        return 0.0
    text = b"\xfe".join(document for part in valid for document in part.encoded())
    wanted = stretch_hashes(text, _WORDS)
    found = np.flatnonzero(np.isin(wanted, _found(wanted, train)))
    edges = np.zeros(len(text) + 1, dtype=np.int64)
    edges[found] += 1
    edges[found + _STRETCH] -= 1
    shared = np.count_nonzero(edges.cumsum())
    seen = np.concatenate([document_hashes(_short(part)) for part in train])
    for short in map(_short, valid):
        shared += short.lengths[np.isin(document_hashes(short), seen)].sum()
    return min(1.0, float(shared) / sum(part.size for part in valid))


def _found(wanted: np.ndarray, train: Sequence[Passages]) -> np.ndarray:
    known = np.unique(wanted)
    sieve, seen = np.zeros(2**24, dtype=bool), np.zeros(len(known), dtype=bool)
    sieve[known >> _SIEVE_SHIFT] = True
    for chunk in _chunks(document for part in train for document in part.encoded()):
        hashes = stretch_hashes(chunk, _WORDS, aligned=True)
        hashes = np.sort(hashes[sieve[hashes >> _SIEVE_SHIFT]])
        places = known.searchsorted(hashes).clip(max=len(known) - 1)
        seen[places[known[places] == hashes]] = True
    return known[seen]


def _short(documents: Passages) -> Passages:
    return documents.with_spans(documents.spans[documents.lengths < _STRETCH + WORD])


def _chunks(documents: Iterable[bytes]) -> Iterator[bytes]:
    """Joined by a byte that is in no UTF-8 text, and is not the one that joins validation text."""
    held, size = [], 0
    for document in documents:
        if len(document) >= _STRETCH + WORD:
            held.append(document)
            size += len(document)
        if size >= _CHUNK:
            yield b"\xff".join(held)
            held, size = [], 0
    yield b"\xff".join(held)
