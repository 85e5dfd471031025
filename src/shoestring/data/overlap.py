"""Finding the held-out text that also stands in the training text, so that it is not scored."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from shoestring.data.dedup import WORD, document_hashes, stretch_hashes, whole_characters
from shoestring.data.text_store import Passages
from shoestring.data.token_store import Stream
from shoestring.data.workers import Workers
from shoestring.tokenizer.tokenizer import Tokenizer

_WORDS = 8
_STRETCH = _WORDS * WORD
_SHORT = _STRETCH + WORD  # bytes: a shorter document may hold no stretch that is looked at
_HELD_OUT_BYTES = 2**22  # that are looked for in one pass over the training text
_CHUNK, _SIEVE_SHIFT = 2**18, np.uint64(40)
_TASK_CHUNKS = 16


def remove_seen_text(valid: Passages, train: Passages, workers: Workers) -> Passages:
    """Return the held-out text, less what it shares with the training text."""
    spans = []
    for start, text, parts in _find_unseen(valid, train, workers):
        for part in parts:
            first, last = whole_characters(text, *part)
            spans.append((start + first, start + last))
    return valid.with_spans(np.array(spans, np.int64).reshape(-1, 2))


def remove_seen_tokens(
    valid: Stream, train: Stream, tokenizer: Tokenizer, workers: Workers
) -> Stream:
    """Do the same where the training text exists only as ids, by comparing those."""
    if valid.sources:
        parts = valid.sources.items()
        return _join({name: remove_seen_tokens(s, train, tokenizer, workers) for name, s in parts})
    documents, size = [], valid.tokens.itemsize
    for start, _, spans in _find_unseen(_as_passages(valid), _as_passages(train), workers):
        documents += [valid.tokens[(start + a) // size : (start + b) // size] for a, b in spans]
    if sum(map(len, documents)) == valid.text_tokens():
        return valid
    tokens = [np.insert(ids, 0, tokenizer.end_id) for ids in documents]
    return Stream(
        np.concatenate([valid.tokens[:0], *tokens]),
        np.cumsum([0, *map(len, tokens)]),
        sum(len(tokenizer.decode(ids.tolist()).encode()) for ids in documents),
    )


def _as_passages(stream: Stream) -> Passages:
    """Return where the ids of each document stand in the stream's file."""
    assert stream.file
    spans = np.stack([stream.offsets[:-1] + 1, stream.offsets[1:]], axis=1)
    return Passages(stream.file, spans * stream.tokens.itemsize)


def _join(sources: dict[str, Stream]) -> Stream:
    tokens = np.concatenate([source.own_tokens() for source in sources.values()])
    lengths = np.concatenate([[0], *(np.diff(source.offsets) for source in sources.values())])
    size = sum(source.bytes for source in sources.values())
    return Stream(tokens, lengths.cumsum(), size, sources)


def _find_unseen(
    valid: Passages, train: Passages, workers: Workers
) -> Iterator[tuple[int, bytes, list[tuple[int, int]]]]:
    """Yield each held-out document's offset, its bytes, and the parts that training lacks.

    What is shared is a whole document, or a passage of 71 bytes or more.
    """
    copies = _find_short_copies(valid, train, workers)
    for batch in valid.with_spans(valid.spans[~copies]).batches(_HELD_OUT_BYTES):
        documents = [*batch.encoded()]
        is_seen = _occur(stretch_hashes(b"\xfe".join(documents), _WORDS), train, workers)
        place = 0
        for (start, _), text in zip(batch.each_span(), documents, strict=True):
            seen = np.flatnonzero(is_seen[place : place + len(text)])
            yield start, text, _parts_between(seen, len(text))
            place += len(text) + 1


def _parts_between(seen: np.ndarray, size: int) -> list[tuple[int, int]]:
    """Return the parts of a document outside the stretches that begin at the offsets `seen`.

    Training text is hashed at every eighth byte, so a copy may reach a word further either way.
    A part that is too short to have been looked for goes too.
    """
    if not len(seen):
        return [(0, size)]
    starts = np.append(0, seen + _STRETCH + WORD)
    ends = np.append(seen - WORD, size)
    is_long = ends - starts >= _SHORT
    return [*zip(starts[is_long].tolist(), ends[is_long].tolist(), strict=True)]


def _find_short_copies(valid: Passages, train: Passages, workers: Workers) -> np.ndarray:
    """Tell for each held-out document whether it is short, and a training document too."""
    copies = valid.lengths < _SHORT
    if copies.any():
        shorts = train.with_spans(train.spans[train.lengths < _SHORT])
        hashes = workers.map(document_hashes, shorts.batches(_CHUNK))
        seen = np.concatenate([np.empty(0, np.uint64), *hashes])
        copies[np.flatnonzero(copies)] = np.isin(
            document_hashes(valid.with_spans(valid.spans[copies])), seen
        )
    return copies


def _occur(wanted: np.ndarray, train: Passages, workers: Workers) -> np.ndarray:
    known, places = np.unique(wanted, return_inverse=True)
    chunks = [*train.with_spans(train.spans[train.lengths >= _SHORT]).batches(_CHUNK)]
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
