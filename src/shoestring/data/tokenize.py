"""Tokenizing text into a token store, on every core, resumably."""

import logging
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shoestring.data.cache import Journal, crc32
from shoestring.data.text_store import Passages, Tokenized
from shoestring.data.token_store import ARRAYS, MANIFEST, VERSION, Manifest, Provenance, StreamInfo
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

_MOST_WORDS = 500_000
_LONGEST_MEAN = 16  # characters. Text with longer words seldom repeats them
# A space starts a new token, unless it follows other white space.
_SPACE_AFTER_SPACE = re.compile(r" (?<=\s )")


def write_token_store(
    folder: Path, tokenizer: Tokenizer, train: Split, valid: Split, provenance: Provenance
) -> None:
    tokenizer.save(folder / "tokenizer.json")
    dtype = np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")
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
        for name in _STREAMS:
            _write_stream(journal, name, rest[name], done, tokenizer, dtype, meter)
        lengths = {name: journal.files[f"{name}.bin"].tell() // dtype.itemsize for name in _STREAMS}
        for name in _STREAMS:
            journal.files[f"{name}-offsets.bin"].write(np.array(lengths[name], "<i8").tobytes())
    (folder / "counts.bin").write_bytes(_counts(folder, train, dtype, tokenizer.size).tobytes())
    manifest: Manifest = {
        "version": VERSION,
        "dtype": dtype.str,
        "tokenizer_sha256": file_sha256(folder / "tokenizer.json"),
        "checksums": {name: crc32(folder / name) for name in ARRAYS},
        "end_token": tokenizer.end_token,
        "train": _describe(train, lengths["train"]),
        "valid": _describe(valid, lengths["valid"]),
    }
    write_json(folder / MANIFEST, {**manifest, **provenance})


def _write_stream(
    journal: Journal,
    name: str,
    split: Split,
    done: dict[str, int],
    tokenizer: Tokenizer,
    dtype: np.dtype,
    meter: Meter,
) -> None:
    tokens, offsets = journal.files[f"{name}.bin"], journal.files[f"{name}-offsets.bin"]
    for batch in encoded_pieces(chain.from_iterable(split.values()), tokenizer):
        whole = max((count for count, piece in enumerate(batch, 1) if piece.closes), default=0)
        for run in filter(None, (batch[:whole], batch[whole:])):
            ids = array("I")
            starts, written = [], tokens.tell() // dtype.itemsize
            for piece in run:
                if piece.opens:
                    starts.append(written + len(ids))
                    ids.append(tokenizer.end_id)
                ids.extend(piece.ids)
            tokens.write(np.asarray(ids).astype(dtype).tobytes())
            offsets.write(np.array(starts, "<i8").tobytes())
            done[name] += len(starts)
            if run[-1].closes:
                journal.note(done)
        meter.advance(sum(len(piece.text.encode()) for piece in batch))


def _after(split: Split, documents: int) -> Split:
    rest = {}
    for name, part in split.items():
        rest[name] = part.with_spans(part.spans[documents:])
        documents = max(0, documents - len(part))
    return rest


def _counts(folder: Path, train: Split, dtype: np.dtype, size: int) -> np.ndarray:
    counts = np.zeros((len(train) or 1, size), dtype="<i8")
    offsets = np.memmap(folder / "train-offsets.bin", "<i8", mode="r")
    bounds = offsets[np.cumsum([0, *map(len, train.values())])]
    with (folder / "train.bin").open("rb") as file:
        for source, left in enumerate(np.diff(bounds)):
            while len(ids := np.fromfile(file, dtype, min(left, 2**20))):
                counts[source] += np.bincount(ids, minlength=size)
                left -= len(ids)
    return counts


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


class Piece(NamedTuple):
    text: str
    opens: bool  # a document
    closes: bool
    ids: Sequence[int] = ()


def encoded_pieces(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[list[Piece]]:
    """Batch by batch. The tokenizer works on the next ones while Python deals with this."""
    word_cache = WordCache(tokenizer)

    def encode(batch: list[Piece]) -> list[Piece]:
        fresh = iter(word_cache.encode_all([p.text for p in batch if not p.ids]))
        return [Piece(*piece[:3], piece.ids or next(fresh)) for piece in batch]

    longest = _PIECE if tokenizer.cuts_cleanly else _BATCH
    with ThreadPoolExecutor(2, "tokenizing") as workers:
        pending = []
        for batch in _batches(texts, longest):
            pending.append(workers.submit(encode, batch))
            if len(pending) > 2:
                yield pending.pop(0).result()
        yield from (future.result() for future in pending)


def _batches(texts: Iterable[str], longest: int) -> Iterator[list[Piece]]:
    """Pieces of even size, so that one long document neither idles cores nor fills memory."""
    batch: list[Piece] = []
    size = 0
    for text in texts:
        given, done = text.ids if isinstance(text, Tokenized) else (), 0
        for part in [text] if given or len(text) <= longest else pieces(text, longest):
            batch.append(Piece(part, done == 0, done + len(part) == len(text), given))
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
        self._known: dict[str, bytes] = {}  # the ids of a space and the word after it

    def encode_all(self, texts: Sequence[str]) -> list[Sequence[int]]:
        known = self._known
        if len(known) > _MOST_WORDS:
            known = self._known = {}  # another thread may still be reading the old one
        split = [self._words(text) for text in texts]
        new = [*set().union(*(words for _, words in split)).difference(known)]
        encoded = self._tokenizer.encode_all([f" {word}" for word in new])
        known.update(zip(new, (array("I", ids).tobytes() for ids in encoded), strict=True))
        firsts = self._tokenizer.encode_all([first for first, _ in split])
        return [
            array("I", first) + array("I", b"".join(map(known.__getitem__, words)))
            for first, (_, words) in zip(firsts, split, strict=True)
        ]

    def _words(self, text: str) -> tuple[str, list[str]]:
        """What comes before the first space, and the words after it."""
        is_wordy = self._tokenizer.splits_at_spaces and len(text) < _LONGEST_MEAN * text.count(" ")
        if not is_wordy or _SPACE_AFTER_SPACE.search(text):
            return text, []
        first, *words = text.split(" ")
        return first, words
