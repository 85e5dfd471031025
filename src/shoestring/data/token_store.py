"""The token store, or prepared corpus: a tokenizer and two memory-mapped streams of ids.

In a stream every document follows one end-of-text token, and there is no other filler.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from shoestring.data.checksums import crc32, verify
from shoestring.errors import InputError
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.files import file_sha256, read_json

VERSION = 1
MANIFEST = "corpus.json"
ARRAYS = ("train.bin", "train-offsets.bin", "valid.bin", "valid-offsets.bin", "counts.bin")
_BLOCK = 2**20  # ids


@dataclass(frozen=True)
class Stream:
    tokens: np.ndarray
    offsets: np.ndarray  # where each document's end-of-text token stands, then the last one's end
    bytes: int
    sources: dict[str, "Stream"] = field(default_factory=dict)  # if there are several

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
        self.manifest = read_json(folder / MANIFEST, VERSION)
        try:
            if file_sha256(folder / "tokenizer.json") != self.manifest["tokenizer_sha256"]:
                raise ValueError("its tokenizer is not the one that made its tokens")
            self.tokenizer = Tokenizer.load(folder / "tokenizer.json", self.manifest["end_token"])
            self.train, self.valid = self._open("train"), self._open("valid")
            sources, size = len(self.train.sources) or 1, self.tokenizer.size
            # How often each id occurs in each source's training text.
            self.counts = self._map("counts.bin", "<i8", sources * size).reshape(sources, size)
            verify([folder / name for name in (MANIFEST, *ARRAYS)], self._check)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"The prepared corpus {folder} is damaged: {error}. Prepare it again."
            ) from error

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
        """A store without checksums still says some things twice."""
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

    def _open(self, name: str) -> Stream:
        facts = self.manifest[name]
        tokens = self._map(f"{name}.bin", self.manifest["dtype"], facts["ids"])
        offsets = self._map(f"{name}-offsets.bin", "<i8", facts["documents"] + 1)
        sources, first = {}, 0
        for source in facts.get("sources", []):
            last = first + source["documents"]
            sources[source["name"]] = Stream(tokens, offsets[first : last + 1], source["bytes"])
            first = last
        return Stream(tokens, offsets, facts["bytes"], sources)

    def _map(self, name: str, dtype: str, count: int) -> np.ndarray:
        path = self.folder / name
        if path.stat().st_size != count * np.dtype(dtype).itemsize:
            raise ValueError(f"{name} has the wrong size")
        return np.memmap(path, dtype, mode="r") if count else np.empty(0, dtype)


def _blocks(tokens: np.ndarray) -> Iterator[np.ndarray]:
    return (tokens[first : first + _BLOCK] for first in range(0, len(tokens), _BLOCK))


def _count(tokens: np.ndarray, size: int) -> np.ndarray:
    each = (np.bincount(ids, minlength=size) for ids in _blocks(tokens))
    return sum(each, np.zeros(size, np.int64))


def is_token_store(path: Path) -> bool:
    return os.access(path / MANIFEST, os.F_OK) and (path / "train-offsets.bin").is_file()
