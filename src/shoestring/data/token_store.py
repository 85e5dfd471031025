"""The token store, or prepared corpus: a tokenizer and two memory-mapped streams of ids.

In a stream every document follows one end-of-text token, and there is no other filler.
"""

import copy
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Literal, NotRequired, TypedDict, cast

import numpy as np

from shoestring.data.cache import crc32, verify
from shoestring.errors import InputError
from shoestring.store.migrations import upgrade_corpus_manifest
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.files import read_json
from shoestring.utils.hashing import file_sha256

VERSION = 1
MANIFEST = "corpus.json"
ARRAYS = ("train.bin", "train-offsets.bin", "valid.bin", "valid-offsets.bin", "counts.bin")
FILES = ("tokenizer.json", *ARRAYS, MANIFEST)
_BLOCK = 2**20  # ids
_UNREADABLE = (OSError, ValueError, KeyError, TypeError)


class SourceInfo(TypedDict):
    """The size of one source's part of a stream."""

    name: str
    documents: int
    bytes: int


class StreamInfo(TypedDict):
    """The size of the training or the held-out stream."""

    documents: int
    ids: int
    bytes: int
    sources: NotRequired[list[SourceInfo]]  # if there are several


class Provenance(TypedDict, total=False):
    """The text and settings behind a corpus. Text that is tokenized only for scoring has none."""

    identity: str  # equal for equal text, split alike
    documents: int
    text_sha256: str
    dropped: dict[str, int]  # by reason
    valid_overlap: float  # the share of the held-out bytes that the training text has too
    unscored_bytes: int  # those, which `valid` lacks. Without this key, it still has them
    vocab_size: int  # as asked for: the tokenizer may be smaller
    weights: Sequence[float]
    clean: dict[str, object]
    tokenizer_kind: str | None  # None for a tokenizer that the user brought


class Manifest(Provenance):
    """The content of corpus.json."""

    version: int
    dtype: str
    tokenizer_sha256: str
    checksums: dict[str, str]  # by file; empty in older stores
    end_token: str
    train: StreamInfo
    valid: StreamInfo


class DamagedCorpusError(InputError):
    """The files of a prepared corpus are missing, or do not agree with its manifest."""


@dataclass(frozen=True)
class Stream:
    """The ids of many documents, end to end, each after an end-of-text token."""

    tokens: np.ndarray
    offsets: np.ndarray  # where each document's end-of-text token stands, then the last one's end
    bytes: int
    sources: dict[str, "Stream"] = field(default_factory=dict)  # if there are several
    file: Path | None = None  # that `tokens` are mapped from

    def documents(self) -> Iterator[np.ndarray]:
        """Yield the ids of each document, without its end-of-text token."""
        return (self.tokens[start + 1 : end] for start, end in pairwise(self.offsets))

    def own_tokens(self) -> np.ndarray:
        """Return the ids of its documents. A source's `tokens` are those of the whole stream."""
        return self.tokens[self.offsets[0] : self.offsets[-1]]

    def text_tokens(self) -> int:
        """Count the ids that stand for text, which are all but the end-of-text tokens."""
        return len(self.own_tokens()) - (len(self.offsets) - 1)


class TokenStore:
    """A prepared corpus, verified when it is opened: its tokenizer, `train` and `valid`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        try:
            if file_sha256(folder / "tokenizer.json") != self.manifest["tokenizer_sha256"]:
                raise ValueError("its tokenizer is not the one that made its tokens")
            self.tokenizer = Tokenizer.load(folder / "tokenizer.json", self.manifest["end_token"])
            self.train = self._open_stream("train")
            self.valid = self._open_stream("valid")
            sources = len(self.train.sources) or 1
            size = self.tokenizer.size
            # How often each id occurs in each source's training text.
            self.counts = self._map("counts.bin", "<i8", sources * size).reshape(-1, size)
            verify([folder / name for name in (MANIFEST, *ARRAYS)], self._check)
        except _UNREADABLE as error:
            raise _explain_damage(folder, str(error)) from error

    def with_valid(self, valid: Stream, unscored_bytes: int = 0) -> "TokenStore":
        """Return the store with other held-out text, which lacks `unscored_bytes` of seen text."""
        store = copy.copy(self)
        store.valid = valid
        store.manifest = self.manifest.copy()
        store.manifest["unscored_bytes"] = unscored_bytes
        store.manifest["valid_overlap"] = unscored_bytes / max(1, unscored_bytes + valid.bytes)
        return store

    def texts(self) -> Iterator[str]:
        """Yield the decoded text of every document, held-out ones included."""
        for stream in (self.train, self.valid):
            yield from (self.tokenizer.decode(ids.tolist()) for ids in stream.documents())

    def _check(self) -> None:
        """Raise `ValueError` if any file is not as it was written."""
        if not self.manifest["checksums"]:
            self._check_consistency()
            return
        for name in ARRAYS:
            if crc32(self.folder / name) != self.manifest["checksums"][name]:
                raise ValueError(f"{name} does not match its checksum")

    def _check_consistency(self) -> None:
        """Without checksums, compare the tokens with the offsets, the counts and the sizes."""
        size = self.tokenizer.size
        end = self.tokenizer.end_id
        for name, stream in (("train", self.train), ("valid", self.valid)):
            offsets = stream.offsets
            if offsets[0] or offsets[-1] != len(stream.tokens) or (np.diff(offsets) < 1).any():
                raise ValueError(f"{name}-offsets.bin is out of order")
            if any(ids.max() >= size for ids in _split_into_blocks(stream.tokens)):
                raise ValueError(f"{name}.bin holds ids that its tokenizer does not have")
            if (stream.tokens[offsets[:-1]] != end).any():
                raise ValueError(f"{name}.bin does not match {name}-offsets.bin")
        sources = self.train.sources.values() or [self.train]
        for source, counts in zip(sources, self.counts, strict=True):
            if (_count_ids(source.own_tokens(), size) != counts).any():
                raise ValueError("train.bin does not match counts.bin")
        # Nothing counts the held-out ids. Their text has a known length, if ids spell it exactly.
        if self.manifest.get("tokenizer_kind") and self.tokenizer.is_exact:
            counts = _count_ids(self.valid.tokens, size)
            counts[end] -= len(self.valid.offsets) - 1
            if counts @ self.tokenizer.byte_lengths != self.valid.bytes:
                raise ValueError("valid.bin does not spell as many bytes as it should")

    def _open_stream(self, name: Literal["train", "valid"]) -> Stream:
        info = self.manifest[name]
        tokens = self._map(f"{name}.bin", self.manifest["dtype"], info["ids"])
        offsets = self._map(f"{name}-offsets.bin", "<i8", info["documents"] + 1)
        file = self.folder / f"{name}.bin"
        sources = {}
        first = 0
        for source in info.get("sources", []):
            last = first + source["documents"]
            own = offsets[first : last + 1]
            sources[source["name"]] = Stream(tokens, own, source["bytes"], file=file)
            first = last
        return Stream(tokens, offsets, info["bytes"], sources, file)

    def _map(self, name: str, dtype: str, count: int) -> np.ndarray:
        """Map a file of the store into memory, as an array that must have `count` numbers."""
        path = self.folder / name
        if path.stat().st_size != count * np.dtype(dtype).itemsize:
            raise ValueError(f"{name} has the wrong size")
        if not count:  # an empty file cannot be mapped
            return np.empty(0, dtype)
        return np.memmap(path, dtype, mode="r")


def is_token_store(path: Path) -> bool:
    """Tell whether a path is a prepared corpus, even one that has lost some of its files."""
    missing = {name for name in FILES if not os.access(path / name, os.F_OK)}
    return len(missing) <= 1 or missing.isdisjoint((MANIFEST, "train-offsets.bin"))


def read_manifest(folder: Path) -> Manifest:
    """Return a store's manifest. One from a newer release is refused as such, not as damaged."""
    path = folder / MANIFEST
    try:
        json.loads(path.read_bytes())["version"]
    except _UNREADABLE as error:
        raise _explain_damage(folder, f"{MANIFEST} is missing or unreadable") from error
    return cast(Manifest, upgrade_corpus_manifest(read_json(path, VERSION)))


def _explain_damage(folder: Path, problem: str) -> DamagedCorpusError:
    return DamagedCorpusError(
        f"The prepared corpus {folder} is damaged: {problem}. Prepare it again."
    )


def _split_into_blocks(tokens: np.ndarray) -> Iterator[np.ndarray]:
    return (tokens[first : first + _BLOCK] for first in range(0, len(tokens), _BLOCK))


def _count_ids(tokens: np.ndarray, size: int) -> np.ndarray:
    """Return how often each of `size` ids occurs."""
    counts = np.zeros(size, np.int64)
    for ids in _split_into_blocks(tokens):
        counts += np.bincount(ids, minlength=size)
    return counts
