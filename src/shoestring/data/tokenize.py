"""Tokenizing text into a token store, on every core, resumably."""

import logging
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, count, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shoestring.data.cache import Journal, crc32, vouch_for
from shoestring.data.text_store import Passages, Tokenized
from shoestring.data.token_store import ARRAYS, MANIFEST, VERSION, Manifest, Provenance, StreamInfo
from shoestring.data.workers import Workers
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.console import Meter
from shoestring.utils.files import file_sha256, write_json
from shoestring.utils.text import pieces
from shoestring.utils.units import format_count

log = logging.getLogger(__name__)

Split = Mapping[str, Passages]  # by source
_STREAMS = ("train", "valid")

_PIECE, _BATCH = 16_384, 1_000_000  # characters per call of a thread, and of the tokenizer
_MOST_PIECES = 8192
_TASK_BYTES, _COUNTED_IDS = 2**19, 2**22  # that a worker is given at a time

_MOST_WORDS, _LINE = 500_000, 256  # words kept, and encoded together
_SPACE_BYTE = "Ġ"  # as byte-level tokens spell it
_LONGEST_MEAN = 16  # characters. Text with longer words seldom repeats them
# A space starts a new token, unless it follows other white space.
_SPACE_AFTER_SPACE = re.compile(r" (?<=\s )")


def write_token_store(
    folder: Path,
    tokenizer: Tokenizer,
    train: Split,
    valid: Split,
    workers: Workers,
    provenance: Callable[[], Provenance] = Provenance,
) -> None:
    """`provenance` is called last, so that workers can find it out meanwhile."""
    tokenizer.save(folder / "tokenizer.json")
    dtype = _dtype(tokenizer)
    splits = dict(zip(_STREAMS, (train, valid), strict=True))
    files = [f"{name}{kind}.bin" for name in _STREAMS for kind in ("", "-offsets")]
    with Journal(folder, files) as journal:
        done = dict.fromkeys(_STREAMS, 0) | journal.state  # documents
        rest = {name: _after(splits[name], done[name]) for name in _STREAMS}
        total = sum(map(split_bytes, splits.values()))
        left = sum(map(split_bytes, rest.values()))
        resumed = f"the last {format_count(left)} of " if journal.state else ""
        log.info(f"Tokenizing {resumed}{format_count(total)} bytes of text.")
        meter = Meter("Tokenizing", total, total - left)
        workers.start(left)
        streams = [name for name in _STREAMS for part in rest[name].values() for _ in _tasks(part)]
        parts = [part for name in _STREAMS for part in rest[name].values()]
        for name, batch in zip(streams, encoded(parts, tokenizer, workers), strict=True):
            tokens = journal.files[f"{name}.bin"]
            starts = batch.starts + tokens.tell() // dtype.itemsize
            tokens.write(batch.ids.tobytes())
            journal.files[f"{name}-offsets.bin"].write(starts.astype("<i8").tobytes())
            done[name] += len(starts)
            journal.note(done)
            meter.advance(batch.bytes)
        lengths = {name: journal.files[f"{name}.bin"].tell() // dtype.itemsize for name in _STREAMS}
        for name in _STREAMS:
            journal.files[f"{name}-offsets.bin"].write(np.array(lengths[name], "<i8").tobytes())
    (folder / "counts.bin").write_bytes(_counts(folder, train, tokenizer, workers).tobytes())
    manifest: Manifest = {
        "version": VERSION,
        "dtype": dtype.str,
        "tokenizer_sha256": file_sha256(folder / "tokenizer.json"),
        "checksums": {name: crc32(folder / name) for name in ARRAYS},
        "end_token": tokenizer.end_token,
        "train": _describe(train, lengths["train"]),
        "valid": _describe(valid, lengths["valid"]),
    }
    write_json(folder / MANIFEST, {**manifest, **provenance()})
    vouch_for([folder / name for name in (MANIFEST, *ARRAYS)])


def _dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")


def _after(split: Split, documents: int) -> Split:
    rest = {}
    for name, part in split.items():
        rest[name] = part.with_spans(part.spans[documents:])
        documents = max(0, documents - len(part))
    return rest


def _counts(folder: Path, train: Split, tokenizer: Tokenizer, workers: Workers) -> np.ndarray:
    counts = np.zeros((len(train) or 1, tokenizer.size), dtype="<i8")
    offsets = np.memmap(folder / "train-offsets.bin", "<i8", mode="r")
    bounds = offsets[np.cumsum([0, *map(len, train.values())])].tolist()
    counted = partial(_count, folder / "train.bin", _dtype(tokenizer), tokenizer.size)
    for source, (first, last) in enumerate(pairwise(bounds)):
        counts[source] = sum(
            workers.map(counted, pairwise([*range(first, last, _COUNTED_IDS), last]))
        )
    return counts


def _count(file: Path, dtype: np.dtype, size: int, span: tuple[int, int]) -> np.ndarray:
    first, last = span
    ids = np.fromfile(file, dtype, last - first, offset=first * dtype.itemsize)
    return np.bincount(ids, minlength=size)


def _describe(split: Split, ids: int) -> StreamInfo:
    info = StreamInfo(documents=sum(map(len, split.values())), ids=ids, bytes=split_bytes(split))
    if len(split) > 1:
        info["sources"] = [
            {"name": name, "documents": len(part), "bytes": part.size}
            for name, part in split.items()
        ]
    return info


def split_bytes(split: Split) -> int:
    return sum(part.size for part in split.values())


class Encoded(NamedTuple):
    """Whole documents, each after an end-of-text token."""

    ids: np.ndarray
    starts: np.ndarray  # in `ids`
    characters: np.ndarray  # of each
    bytes: int


def encoded(parts: Iterable[Passages], tokenizer: Tokenizer, workers: Workers) -> Iterator[Encoded]:
    return workers.map(_Encoder(tokenizer), (task for part in parts for task in _tasks(part)))


def _tasks(documents: Passages) -> Iterator[Passages]:
    return documents.batches(_TASK_BYTES)


class _Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._word_cache = tokenizer, WordCache(tokenizer)

    def __call__(self, documents: Passages) -> Encoded:
        tokenizer, ids, starts, characters = self._tokenizer, array("I"), [], []
        for batch in _batches(documents, _PIECE if tokenizer.cuts_cleanly else _BATCH):
            fresh = iter(self._word_cache.encode_all([p.text for p in batch if not p.ids]))
            for piece in batch:
                if piece.opens:
                    starts.append(len(ids))
                    characters.append(0)
                    ids.append(tokenizer.end_id)
                ids.extend(piece.ids or next(fresh))
                characters[-1] += len(piece.text)
        stored = np.asarray(ids).astype(_dtype(tokenizer))
        return Encoded(stored, np.array(starts, np.int64), np.array(characters), documents.size)


class Piece(NamedTuple):
    text: str
    opens: bool  # a document
    ids: Sequence[int]  # if it came with them


def _batches(texts: Iterable[str], longest: int) -> Iterator[list[Piece]]:
    """Pieces of even size, so that one long document does not fill memory."""
    batch: list[Piece] = []
    size = 0
    for text in texts:
        given, done = text.ids if isinstance(text, Tokenized) else (), 0
        for part in [text] if given or len(text) <= longest else pieces(text, longest):
            batch.append(Piece(part, done == 0, given))
            done += len(part)
            size += len(part)
            if size >= _BATCH or len(batch) >= _MOST_PIECES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


class WordCache:
    """Encodes each distinct word once. Text where that could change the ids is encoded whole."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._forget()

    def encode_all(self, texts: Sequence[str]) -> list[Sequence[int]]:
        if len(self._numbers) > _MOST_WORDS:
            self._forget()
        split, known = [self._words(text) for text in texts], len(self._numbers)
        number_of = self._numbers.__getitem__
        numbers = [np.fromiter(map(number_of, words), np.int64, len(words)) for _, words in split]
        self._learn([*islice(reversed(self._numbers), len(self._numbers) - known)][::-1])
        firsts = self._tokenizer.encode_all([first for first, _ in split])
        return [
            array("I", first) + array("I", self._ids_of(some).tobytes() if len(some) else b"")
            for first, some in zip(firsts, numbers, strict=True)
        ]

    def _forget(self) -> None:
        self._numbers = defaultdict[str, int](count().__next__)  # in order of appearance
        # Between its bounds are the ids of a space and the word after it.
        self._ids, self._bounds = array("I"), array("q", [0])

    def _learn(self, words: Sequence[str]) -> None:
        found = dict(self._in_one_go([word for word in words if word and not word[-1].isspace()]))
        left = [word for word in words if word not in found]
        alone = self._tokenizer.encode_all([f" {word}" for word in left])
        found.update(zip(left, (array("I", ids).tobytes() for ids in alone), strict=True))
        for word in words:
            self._ids.frombytes(found[word])
            self._bounds.append(len(self._ids))

    def _ids_of(self, numbers: np.ndarray) -> np.ndarray:
        bounds = np.asarray(self._bounds)
        ends = bounds[numbers + 1]
        sizes = ends - bounds[numbers]
        places = np.repeat(ends - sizes.cumsum(), sizes)
        return np.asarray(self._ids)[places + np.arange(len(places))]

    def _in_one_go(self, words: Sequence[str]) -> Iterable[tuple[str, bytes]]:
        """Twice as fast as one by one. It gives nothing if the ids do not show every space."""
        if not words or not self._tokenizer.is_exact:
            return ()
        lines = (" " + " ".join(words[n : n + _LINE]) for n in range(0, len(words), _LINE))
        ids = np.array([*chain(*self._tokenizer.encode_all([*lines]))], np.uint32)
        starts = np.flatnonzero(self._follows_space[ids]) * ids.itemsize
        if len(starts) != len(words):
            return ()
        whole = ids.tobytes()
        each = (whole[start:end] for start, end in pairwise([*starts.tolist(), len(whole)]))
        return zip(words, each, strict=True)

    @cached_property
    def _follows_space(self) -> np.ndarray:
        tokens = map(self._tokenizer.backend.id_to_token, range(self._tokenizer.size))
        return np.array([(token or "").startswith(_SPACE_BYTE) for token in tokens])

    def _words(self, text: str) -> tuple[str, list[str]]:
        """What comes before the first space, and the words after it."""
        is_wordy = self._tokenizer.splits_at_spaces and len(text) < _LONGEST_MEAN * text.count(" ")
        if not is_wordy or _SPACE_AFTER_SPACE.search(text):
            return text, []
        first, *words = text.split(" ")
        return first, words
