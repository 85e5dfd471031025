"""Finding the held-out text that also stands in the training text, so that it is not scored."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from shoestring.data.dedup import WORD, hash_documents, hash_stretches, shrink_to_characters
from shoestring.data.text_store import Passages
from shoestring.data.token_store import Stream
from shoestring.data.workers import Workers
from shoestring.tokenizer.tokenizer import Tokenizer

_WORDS = 8  # in a stretch that is looked for
_STRETCH = _WORDS * WORD
_SHORT = _STRETCH + WORD  # bytes: a shorter document may hold no stretch that is looked at
_HELD_OUT_BYTES = 2**22  # that are looked for in one pass over the training text
_CHUNK = 2**18  # bytes of training text that are hashed at a time
_TASK_CHUNKS = 16  # that a worker is given at a time
_SIEVE_BITS = 24  # the highest of a hash
_SIEVE_SHIFT = np.uint64(64 - _SIEVE_BITS)
# Neither byte is in any UTF-8 text, so no stretch across two documents can match.
_BETWEEN_HELD_OUT = b"\xfe"
_BETWEEN_TRAINING = b"\xff"


def remove_seen_text(valid: Passages, train: Passages, workers: Workers) -> Passages:
    """Return the held-out text, less what it shares with the training text."""
    spans = []
    for start, text, parts in _find_unseen(valid, train, workers):
        for part in parts:
            first, last = shrink_to_characters(text, *part)
            spans.append((start + first, start + last))
    return valid.with_spans(np.array(spans, np.int64).reshape(-1, 2))


def remove_seen_tokens(
    valid: Stream, train: Stream, tokenizer: Tokenizer, workers: Workers
) -> Stream:
    """Return the held-out ids, less those that they share with training text that is only ids."""
    if valid.sources:
        sources = {
            name: remove_seen_tokens(source, train, tokenizer, workers)
            for name, source in valid.sources.items()
        }
        return _join_streams(sources)
    id_bytes = valid.tokens.itemsize
    documents = []
    for start, _, parts in _find_unseen(_as_passages(valid), _as_passages(train), workers):
        for first, last in parts:
            documents.append(valid.tokens[(start + first) // id_bytes : (start + last) // id_bytes])
    if sum(len(ids) for ids in documents) == valid.text_tokens():
        return valid
    opened = [np.insert(ids, 0, tokenizer.end_id) for ids in documents]
    return Stream(
        tokens=np.concatenate([valid.tokens[:0], *opened]),
        offsets=np.cumsum([0] + [len(ids) for ids in opened]),
        bytes=sum(len(tokenizer.decode(ids.tolist()).encode()) for ids in documents),
    )


def _as_passages(stream: Stream) -> Passages:
    """Return where the ids of each document stand in the stream's file."""
    assert stream.file
    spans = np.stack([stream.offsets[:-1] + 1, stream.offsets[1:]], axis=1)
    return Passages(stream.file, spans * stream.tokens.itemsize)


def _join_streams(sources: dict[str, Stream]) -> Stream:
    tokens = np.concatenate([source.own_tokens() for source in sources.values()])
    lengths = [np.diff(source.offsets) for source in sources.values()]
    offsets = np.concatenate([[0], *lengths]).cumsum()
    return Stream(tokens, offsets, sum(source.bytes for source in sources.values()), sources)


def _find_unseen(
    valid: Passages, train: Passages, workers: Workers
) -> Iterator[tuple[int, bytes, list[tuple[int, int]]]]:
    """Yield each held-out document's offset, its bytes, and the parts that training lacks.

    What is shared is a whole document, or a passage of 71 bytes or more.
    """
    is_copy = _find_short_copies(valid, train, workers)
    for batch in valid.select(~is_copy).batches(_HELD_OUT_BYTES):
        documents = list(batch.encoded())
        hashes = hash_stretches(_BETWEEN_HELD_OUT.join(documents), _WORDS)
        is_seen = _find_seen_stretches(hashes, train, workers)
        offset = 0
        for (start, _), text in zip(batch.each_span(), documents, strict=True):
            seen = np.flatnonzero(is_seen[offset : offset + len(text)])
            yield start, text, _list_parts_between(seen, len(text))
            offset += len(text) + len(_BETWEEN_HELD_OUT)


def _list_parts_between(seen: np.ndarray, size: int) -> list[tuple[int, int]]:
    """Return the parts of a document outside the stretches that begin at the offsets `seen`.

    Training text is hashed at every eighth byte, so a copy may reach a word further either way.
    A part that is too short to have been looked for goes too.
    """
    if not len(seen):
        return [(0, size)]
    starts = np.append(0, seen + _STRETCH + WORD)
    ends = np.append(seen - WORD, size)
    is_long = ends - starts >= _SHORT
    return list(zip(starts[is_long].tolist(), ends[is_long].tolist(), strict=True))


def _find_short_copies(valid: Passages, train: Passages, workers: Workers) -> np.ndarray:
    """Tell for each held-out document whether it is short, and a training document too."""
    is_short = valid.lengths < _SHORT
    is_copy = np.zeros(len(valid), dtype=bool)
    if is_short.any():
        batches = train.select(train.lengths < _SHORT).batches(_CHUNK)
        seen = np.concatenate([np.empty(0, np.uint64), *workers.map(hash_documents, batches)])
        is_copy[is_short] = np.isin(hash_documents(valid.select(is_short)), seen)
    return is_copy


def _find_seen_stretches(hashes: np.ndarray, train: Passages, workers: Workers) -> np.ndarray:
    """Tell for each hash whether it is that of a stretch of the training text."""
    distinct, places = np.unique(hashes, return_inverse=True)
    is_seen = np.zeros(len(distinct), dtype=bool)
    if len(distinct):
        chunks = list(train.select(train.lengths >= _SHORT).batches(_CHUNK))
        firsts = range(0, len(chunks), _TASK_CHUNKS)
        tasks = (chunks[first : first + _TASK_CHUNKS] for first in firsts)
        for found in workers.map(_HashSearch(distinct), tasks):
            is_seen[found] = True
    return is_seen[places]


class _HashSearch:
    """A function from text to the positions in `wanted`, which is sorted, of its hashes."""

    def __init__(self, wanted: np.ndarray) -> None:
        self._wanted = wanted

    def __call__(self, chunks: Sequence[Passages]) -> np.ndarray:
        likely = []
        for chunk in chunks:
            hashes = hash_stretches(_BETWEEN_TRAINING.join(chunk.encoded()), _WORDS, aligned=True)
            likely.append(hashes[self._sieve[hashes >> _SIEVE_SHIFT]])
        hashes = np.sort(np.concatenate(likely))
        places = self._wanted.searchsorted(hashes).clip(max=len(self._wanted) - 1)
        return places[self._wanted[places] == hashes]

    @cached_property
    def _sieve(self) -> np.ndarray:
        """Tell for each value of the highest bits whether a wanted hash has it."""
        sieve = np.zeros(2**_SIEVE_BITS, dtype=bool)
        sieve[self._wanted >> _SIEVE_SHIFT] = True
        return sieve
