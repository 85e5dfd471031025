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
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.files import file_sha256, read_json

VERSION = 1
MANIFEST = "corpus.json"
ARRAYS = ("train.bin", "train-offsets.bin", "valid.bin", "valid-offsets.bin", "counts.bin")
FILES = ("tokenizer.json", *ARRAYS, MANIFEST)
_BLOCK = 2**20  # ids
_UNREADABLE = (OSError, ValueError, KeyError, TypeError)


class SourceInfo(TypedDict):
    name: str
    documents: int
    bytes: int


class StreamInfo(TypedDict):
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
    """corpus.json."""

    version: int
    dtype: str
    tokenizer_sha256: str
    checksums: NotRequired[dict[str, str]]  # by file; older stores have none
    end_token: str
    train: StreamInfo
    valid: StreamInfo


class DamagedCorpusError(InputError):
    pass


@dataclass(frozen=True)
class Stream:
    tokens: np.ndarray
    offsets: np.ndarray  # where each document's end-of-text token stands, then the last one's end
    bytes: int
    sources: dict[str, "Stream"] = field(default_factory=dict)  # if there are several
    file: Path | None = None  # that `tokens` are mapped from

    def documents(self) -> Iterator[np.ndarray]:
        return (self.tokens[start + 1 : end] for start, end in pairwise(self.offsets))

    def own_tokens(self) -> np.ndarray:
        """A source's offsets are into the whole stream."""
        return self.tokens[self.offsets[0] : self.offsets[-1]]

    def text_tokens(self) -> int:
        return len(self.own_tokens()) - (len(self.offsets) - 1)


class TokenStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        try:
            if file_sha256(folder / "tokenizer.json") != self.manifest["tokenizer_sha256"]:
                raise ValueError("its tokenizer is not the one that made its tokens")
            self.tokenizer = Tokenizer.load(folder / "tokenizer.json", self.manifest["end_token"])
            self.train, self.valid = self._open("train"), self._open("valid")
            sources, size = len(self.train.sources) or 1, self.tokenizer.size
            # How often each id occurs in each source's training text.
            self.counts = self._map("counts.bin", "<i8", sources * size).reshape(sources, size)
            verify([folder / name for name in (MANIFEST, *ARRAYS)], self._check)
        except _UNREADABLE as error:
            raise _damaged(folder, str(error)) from error

    def with_valid(self, valid: Stream, unscored_bytes: int = 0) -> "TokenStore":
        store = copy.copy(self)
        store.valid = valid
        store.manifest = self.manifest.copy()
        store.manifest["unscored_bytes"] = unscored_bytes
        store.manifest["valid_overlap"] = unscored_bytes / max(1, unscored_bytes + valid.bytes)
        return store

    def texts(self) -> Iterator[str]:
        for stream in (self.train, self.valid):
            yield from (self.tokenizer.decode(ids.tolist()) for ids in stream.documents())

    def _check(self) -> None:
        if "checksums" not in self.manifest:
            self._check_consistency()
            return
        for name in ARRAYS:
            if crc32(self.folder / name) != self.manifest["checksums"][name]:
                raise ValueError(f"{name} does not match its checksum")

    def _check_consistency(self) -> None:
        """Without checksums, compare the tokens with the offsets, the counts and the sizes."""
        size, end = self.tokenizer.size, self.tokenizer.end_id
        for name, stream in (("train", self.train), ("valid", self.valid)):
            offsets = stream.offsets
            if offsets[0] or offsets[-1] != len(stream.tokens) or (np.diff(offsets) < 1).any():
                raise ValueError(f"{name}-offsets.bin is out of order")
            if any(ids.max() >= size for ids in _blocks(stream.tokens)):
                raise ValueError(f"{name}.bin holds ids that its tokenizer does not have")
            if (stream.tokens[offsets[:-1]] != end).any():
                raise ValueError(f"{name}.bin does not match {name}-offsets.bin")
        sources = self.train.sources.values() or [self.train]
        for source, counts in zip(sources, self.counts, strict=True):
            if (_count(source.own_tokens(), size) != counts).any():
                raise ValueError("train.bin does not match counts.bin")
        # Nothing counts the held-out ids. Their text has a known length, if ids spell it exactly.
        if self.manifest.get("tokenizer_kind") and self.tokenizer.is_exact:
            lengths, counts = self.tokenizer.byte_lengths, _count(self.valid.tokens, size)
            counts[end] -= len(self.valid.offsets) - 1
            if counts @ lengths != self.valid.bytes:
                raise ValueError("valid.bin does not spell as many bytes as it should")

    def _open(self, name: Literal["train", "valid"]) -> Stream:
        info = self.manifest[name]
        tokens = self._map(f"{name}.bin", self.manifest["dtype"], info["ids"])
        offsets = self._map(f"{name}-offsets.bin", "<i8", info["documents"] + 1)
        sources, first, file = {}, 0, self.folder / f"{name}.bin"
        for source in info.get("sources", []):
            last = first + source["documents"]
            own = offsets[first : last + 1]
            sources[source["name"]] = Stream(tokens, own, source["bytes"], file=file)
            first = last
        return Stream(tokens, offsets, info["bytes"], sources, file)

    def _map(self, name: str, dtype: str, count: int) -> np.ndarray:
        path = self.folder / name
        if path.stat().st_size != count * np.dtype(dtype).itemsize:
            raise ValueError(f"{name} has the wrong size")
        return np.memmap(path, dtype, mode="r") if count else np.empty(0, dtype)


def is_token_store(path: Path) -> bool:
    """Also one that has lost files, as long as the rest tell it from a folder of text."""
    missing = {name for name in FILES if not os.access(path / name, os.F_OK)}
    return len(missing) <= 1 or missing.isdisjoint((MANIFEST, "train-offsets.bin"))


def read_manifest(folder: Path) -> Manifest:
    """One from a newer release is refused as such, and is not damaged."""
    path = folder / MANIFEST
    try:
        json.loads(path.read_bytes())["version"]
    except _UNREADABLE as error:
        raise _damaged(folder, f"{MANIFEST} is missing or unreadable") from error
    return cast(Manifest, read_json(path, VERSION))


def _damaged(folder: Path, problem: str) -> DamagedCorpusError:
    return DamagedCorpusError(
        f"The prepared corpus {folder} is damaged: {problem}. Prepare it again."
    )


def _blocks(tokens: np.ndarray) -> Iterator[np.ndarray]:
    return (tokens[first : first + _BLOCK] for first in range(0, len(tokens), _BLOCK))


def _count(tokens: np.ndarray, size: int) -> np.ndarray:
    each = (np.bincount(ids, minlength=size) for ids in _blocks(tokens))
    return sum(each, np.zeros(size, np.int64))
