"""Tokenizing text into a token store, on every core, resumably."""

import logging
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shoestring.data.cache import crc32, mark_verified
from shoestring.data.journal import Journal
from shoestring.data.text_store import Passages, Split, Tokenized, split_bytes
from shoestring.data.token_store import ARRAYS, MANIFEST, VERSION, Manifest, Provenance, StreamInfo
from shoestring.data.word_cache import WordCache
from shoestring.data.workers import Workers
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.console import Meter
from shoestring.utils.files import write_json
from shoestring.utils.hashing import file_sha256
from shoestring.utils.text import pieces
from shoestring.utils.units import format_count

log = logging.getLogger(__name__)

_STREAM_FILES = ("train.bin", "train-offsets.bin", "valid.bin", "valid-offsets.bin")
_PIECE = 16_384  # characters that one of the tokenizer's threads is given at a time
_BATCH = 1_000_000  # characters in one call of the tokenizer
_MOST_PIECES = 8192  # in one call
_TASK_BYTES = 2**19  # that a worker is given to encode at a time
_COUNTED_IDS = 2**22  # that a worker is given to count at a time


class Encoded(NamedTuple):
    """Whole documents, each after an end-of-text token."""

    ids: np.ndarray
    starts: np.ndarray  # in `ids`
    characters: np.ndarray  # of each
    bytes: int


class _Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    opens_document: bool
    ids: Sequence[int]  # if it came with them


def write_token_store(
    folder: Path,
    tokenizer: Tokenizer,
    train: Split,
    valid: Split,
    workers: Workers,
    provenance: Callable[[], Provenance] = Provenance,
) -> None:
    """Tokenize the two splits into `folder`, going on from any earlier attempt.

    `provenance` is called last, so that workers can find it out meanwhile.
    """
    tokenizer.save(folder / "tokenizer.json")
    with Journal(folder, _STREAM_FILES) as journal:
        lengths = _write_streams(journal, {"train": train, "valid": valid}, tokenizer, workers)
    counts = _count_training_ids(folder, train, tokenizer, workers)
    (folder / "counts.bin").write_bytes(counts.tobytes())
    manifest: Manifest = {
        "version": VERSION,
        "dtype": _choose_dtype(tokenizer).str,
        "tokenizer_sha256": file_sha256(folder / "tokenizer.json"),
        "checksums": {name: crc32(folder / name) for name in ARRAYS},
        "end_token": tokenizer.end_token,
        "train": _describe_stream(train, lengths["train"]),
        "valid": _describe_stream(valid, lengths["valid"]),
    }
    write_json(folder / MANIFEST, {**manifest, **provenance()})
    mark_verified([folder / name for name in (MANIFEST, *ARRAYS)])


def encode_documents(
    texts: Iterable[Passages], tokenizer: Tokenizer, workers: Workers
) -> Iterator[Encoded]:
    """Yield the ids of the documents, in order and in batches."""
    tasks = (task for text in texts for task in text.batches(_TASK_BYTES))
    return workers.map(_Encoder(tokenizer), tasks)


def _write_streams(
    journal: Journal, splits: Mapping[str, Split], tokenizer: Tokenizer, workers: Workers
) -> dict[str, int]:
    """Append the ids and offsets that the journal's files lack, and return each stream's length."""
    id_bytes = _choose_dtype(tokenizer).itemsize
    done = dict.fromkeys(splits, 0) | journal.state  # documents
    rest = [(name, text) for name in splits for text in _skip_documents(splits[name], done[name])]
    total_bytes = sum(split_bytes(split) for split in splits.values())
    bytes_left = sum(text.size for _, text in rest)
    amount = format_count(total_bytes)
    if journal.state:
        amount = f"the last {format_count(bytes_left)} of {amount}"
    log.info(f"Tokenizing {amount} bytes of text.")
    meter = Meter("Tokenizing", total_bytes, total_bytes - bytes_left)
    workers.start(bytes_left)
    stream_of_batch = [name for name, text in rest for _ in text.batches(_TASK_BYTES)]
    batches = encode_documents([text for _, text in rest], tokenizer, workers)
    for name, batch in zip(stream_of_batch, batches, strict=True):
        tokens = journal.files[f"{name}.bin"]
        starts = batch.starts + tokens.tell() // id_bytes
        tokens.write(batch.ids.tobytes())
        journal.files[f"{name}-offsets.bin"].write(starts.astype("<i8").tobytes())
        done[name] += len(starts)
        journal.note(done)
        meter.advance(batch.bytes)
    lengths = {name: journal.files[f"{name}.bin"].tell() // id_bytes for name in splits}
    for name, length in lengths.items():
        journal.files[f"{name}-offsets.bin"].write(np.array(length, "<i8").tobytes())
    return lengths


def _choose_dtype(tokenizer: Tokenizer) -> np.dtype:
    """Return the narrowest type that holds the tokenizer's ids."""
    if tokenizer.size <= 2**16:
        return np.dtype("<u2")
    return np.dtype("<u4")


def _skip_documents(split: Split, count: int) -> list[Passages]:
    """Return what is left of each source after the first `count` documents of them all."""
    rest = []
    for text in split.values():
        rest.append(text.with_spans(text.spans[count:]))
        count = max(0, count - len(text))
    return rest


def _count_training_ids(
    folder: Path, train: Split, tokenizer: Tokenizer, workers: Workers
) -> np.ndarray:
    """Return how often each id occurs in each source's part of train.bin, as [sources, ids]."""
    counts = np.zeros((len(train) or 1, tokenizer.size), dtype="<i8")
    offsets = np.memmap(folder / "train-offsets.bin", "<i8", mode="r")
    first_documents = np.cumsum([0] + [len(text) for text in train.values()])
    count_span = partial(_count_ids, folder / "train.bin", _choose_dtype(tokenizer), tokenizer.size)
    for source, (start, end) in enumerate(pairwise(offsets[first_documents].tolist())):
        spans = pairwise([*range(start, end, _COUNTED_IDS), end])
        counts[source] = sum(workers.map(count_span, spans))
    return counts


def _count_ids(file: Path, dtype: np.dtype, vocab_size: int, span: tuple[int, int]) -> np.ndarray:
    """Return how often each id occurs in a span of a stream's file."""
    start, end = span
    ids = np.fromfile(file, dtype, end - start, offset=start * dtype.itemsize)
    return np.bincount(ids, minlength=vocab_size)


def _describe_stream(split: Split, ids: int) -> StreamInfo:
    """Return a stream's entry in the manifest."""
    info = StreamInfo(documents=sum(map(len, split.values())), ids=ids, bytes=split_bytes(split))
    if len(split) > 1:
        info["sources"] = [
            {"name": name, "documents": len(text), "bytes": text.size}
            for name, text in split.items()
        ]
    return info


class _Encoder:
    """A function from documents to their ids, which remembers words from one call to the next."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._word_cache = WordCache(tokenizer)

    def __call__(self, documents: Passages) -> Encoded:
        tokenizer = self._tokenizer
        ids = array("I")
        starts = []
        characters = []
        longest = _PIECE if tokenizer.cuts_cleanly else _BATCH
        for batch in _batch_pieces(documents, longest):
            texts = [piece.text for piece in batch if not piece.ids]
            fresh = iter(self._word_cache.encode_all(texts))
            for piece in batch:
                if piece.opens_document:
                    starts.append(len(ids))
                    characters.append(0)
                    ids.append(tokenizer.end_id)
                ids.extend(piece.ids or next(fresh))
                characters[-1] += len(piece.text)
        stored = np.asarray(ids).astype(_choose_dtype(tokenizer))
        return Encoded(stored, np.array(starts, np.int64), np.array(characters), documents.size)


def _batch_pieces(texts: Iterable[str], longest: int) -> Iterator[list[_Piece]]:
    """Yield batches of even size, with long texts cut up, so that none of them fills memory."""
    batch: list[_Piece] = []
    size = 0
    for text in texts:
        given_ids: Sequence[int] = ()
        if isinstance(text, Tokenized):
            given_ids = text.ids
        parts: Iterable[str] = (text,)
        if len(text) > longest and not given_ids:
            parts = pieces(text, longest)
        for number, part in enumerate(parts):
            batch.append(_Piece(part, number == 0, given_ids))
            size += len(part)
            if size >= _BATCH or len(batch) >= _MOST_PIECES:
                yield batch
                batch = []
                size = 0
    if batch:
        yield batch
