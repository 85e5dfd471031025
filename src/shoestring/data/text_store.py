"""The text store: a corpus as one file of UTF-8, with the offset of each document.

Reading the user's files once into this form lets every later step pick documents at random.
"""

import hashlib
import shutil
import struct
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, cast

import numpy as np

from shoestring.data.cache import mark_verified, verify
from shoestring.data.journal import Journal
from shoestring.utils.files import read_json, write_json
from shoestring.utils.hashing import file_sha256, fingerprint

VERSION = 1
_TEXT = "text.bin"
_ENDS = "ends.bin"  # the offset of each document's end
_IDS = "ids.bin"  # of the documents that came as ids
_ID_PLACES = "id-places.bin"  # for each of those: its start and end, and its ids' offset and size
FILES = (_TEXT, _ENDS, _IDS, _ID_PLACES)
_MANIFEST = "texts.json"
_SPANS_AT_A_TIME = 4096  # that are turned into Python's numbers
_HASHED_BYTES = 2**20  # at a time
_TOKENIZER_SAMPLE_BYTES = 2**18
_TOKENIZER_SAMPLE_STRETCH = 1024  # bytes


class TextManifest(TypedDict):
    """The content of texts.json."""

    version: int
    identity: str  # a hash of the files and of `sources`
    sizes: list[int]  # of `FILES`, in bytes
    sources: list[int]  # how many of the documents came from each
    dropped: dict[str, int]  # by reason
    notices: list[str]  # warnings from reading, repeated whenever the store is used


class Tokenized(str):
    """A document that came as ids. For as long as it stays whole, it keeps them."""

    ids: Sequence[int]

    def __new__(cls, text: str, ids: Sequence[int]) -> "Tokenized":
        document = super().__new__(cls, text)
        document.ids = ids
        return document


@dataclass(frozen=True)
class Passages:
    """Stretches of a text store, in the order in which they stand there."""

    file: Path
    spans: np.ndarray  # [passages, 2], start and end in bytes

    def __len__(self) -> int:
        return len(self.spans)

    def __iter__(self) -> Iterator[str]:
        places = self._read_id_places()
        starts = places[:, 0].copy()
        with self.file.with_name(_IDS).open("rb") as ids:
            for (start, end), encoded in zip(self.each_span(), self.encoded(), strict=True):
                # Only a sample's spans can begin or end inside a character.
                text = encoded.decode(errors="ignore")
                if len(places):
                    nearest = min(int(starts.searchsorted(start)), len(places) - 1)
                    text_start, text_end, ids_offset, ids_size = places[nearest].tolist()
                    if (text_start, text_end) == (start, end):
                        ids.seek(ids_offset)
                        text = Tokenized(text, np.frombuffer(ids.read(ids_size), "<u4").tolist())
                yield text

    def _read_id_places(self) -> np.ndarray:
        """Return the rows of id-places.bin that lie within the range of these passages."""
        path = self.file.with_name(_ID_PLACES)
        if not len(self) or not path.stat().st_size:
            return np.empty((0, 4), "<i8")
        places = np.memmap(path, "<i8", mode="r").reshape(-1, 4)
        first = bisect_left(places, self.spans.min(), key=lambda place: place[0])
        last = bisect_left(places, self.spans.max(), key=lambda place: place[0])
        return np.array(places[first:last])

    def encoded(self) -> Iterator[bytes]:
        """Yield the bytes of each passage."""
        with self.file.open("rb", buffering=2**16) as file:
            for start, end in self.each_span():
                file.seek(start)
                yield file.read(end - start)

    def each_span(self) -> Iterator[list[int]]:
        """Yield the start and the end of each passage."""
        for first in range(0, len(self), _SPANS_AT_A_TIME):
            yield from self.spans[first : first + _SPANS_AT_A_TIME].tolist()

    @property
    def lengths(self) -> np.ndarray:
        """Return the length of each passage, in bytes."""
        return self.spans[:, 1] - self.spans[:, 0]

    @property
    def size(self) -> int:
        """Return the length of all passages together, in bytes."""
        return int(self.lengths.sum())

    def with_spans(self, spans: np.ndarray) -> "Passages":
        """Return other passages of the same store."""
        return Passages(self.file, spans)

    def select(self, is_wanted: np.ndarray) -> "Passages":
        """Return the passages for which the mask is true."""
        return self.with_spans(self.spans[is_wanted])

    def batches(self, size: int) -> Iterator["Passages"]:
        """Yield runs of passages. Each ends with the passage that brings it to `size` bytes."""
        ends = self.lengths.cumsum()
        first = 0
        reached = 0
        while first < len(self):
            last = min(int(ends.searchsorted(reached + size)) + 1, len(self))
            yield self.with_spans(self.spans[first:last])
            first = last
            reached = ends[last - 1]

    def sample(self, size: int, stretch: int = 16_384) -> "Passages":
        """Return about `size` bytes, in pieces of up to `stretch` bytes at even distances."""
        if self.size <= size:
            return self
        ends = self.lengths.cumsum()
        stretch = min(stretch, max(1, int(np.median(self.lengths))))
        points = np.linspace(0, self.size, size // stretch + 1, endpoint=False, dtype=np.int64)
        index = np.searchsorted(ends, points, side="right")
        first, last = self.spans[index].T
        offsets = last - (ends[index] - points)  # of the points, in the file
        starts = np.maximum(first, np.minimum(offsets, last - stretch))
        return self.with_spans(np.stack([starts, np.minimum(starts + stretch, last)], axis=1))

    def sample_for_tokenizer(self) -> "Passages":
        """Return a small sample, which is enough to show how well a tokenizer suits the text."""
        return self.sample(_TOKENIZER_SAMPLE_BYTES, _TOKENIZER_SAMPLE_STRETCH)


Split = Mapping[str, Passages]  # the training or the held-out text, by the name of its source


def split_bytes(split: Split) -> int:
    """Return the bytes of text in all sources of a split."""
    return sum(text.size for text in split.values())


def hash_text(texts: Sequence[Passages]) -> str:
    """Return the SHA-256 of all the passages, joined end to end."""
    digest = hashlib.sha256()
    for text in texts:
        for batch in text.batches(_HASHED_BYTES):
            # Passages that meet are read as one.
            starts, ends = batch.spans.T
            gaps = starts[1:] != ends[:-1]
            runs = np.stack([starts[np.append(True, gaps)], ends[np.append(gaps, True)]], axis=1)
            for run in batch.with_spans(runs).encoded():
                digest.update(run)
    return digest.hexdigest()


class TextStore:
    """A finished text store, verified when it is opened: its `documents`, also by `sources`."""

    def __init__(self, folder: Path) -> None:
        manifest = cast(TextManifest, read_json(folder / _MANIFEST, VERSION))

        def check() -> None:
            if _hash_store(folder, manifest["sources"]) != manifest["identity"]:
                raise ValueError(f"{folder} does not match its checksum")

        verify([folder / name for name in (_MANIFEST, *FILES)], check)
        self.identity = manifest["identity"]
        self.dropped = manifest["dropped"]
        self.notices = manifest["notices"]
        ends = np.fromfile(folder / _ENDS, dtype="<i8")
        spans = np.stack([np.concatenate([[0], ends])[:-1], ends], axis=1)
        self.documents = Passages(folder / _TEXT, spans)
        firsts = np.cumsum(manifest["sources"])[:-1]
        self.sources = [self.documents.with_spans(own) for own in np.split(spans, firsts)]


def append_document(journal: Journal, document: str) -> None:
    """Append a document, with its ids if it has them, to a journal of `FILES`."""
    text = journal.files[_TEXT]
    size = text.write(document.encode())
    end = text.tell()
    journal.files[_ENDS].write(struct.pack("<q", end))
    if isinstance(document, Tokenized):
        ids = np.asarray(document.ids, "<u4").tobytes()
        place = (end - size, end, journal.files[_IDS].tell(), len(ids))
        journal.files[_ID_PLACES].write(struct.pack("<4q", *place))
        journal.files[_IDS].write(ids)


def append_store(journal: Journal, folder: Path) -> None:
    """Append the documents that another journal of `FILES` left in `folder`."""
    text_offset = journal.files[_TEXT].tell()
    ids_offset = journal.files[_IDS].tell()
    shifts = {_ENDS: [text_offset], _ID_PLACES: [text_offset, text_offset, ids_offset, 0]}
    for name, shift in shifts.items():
        numbers = np.fromfile(folder / name, "<i8").reshape(-1, len(shift)) + shift
        journal.files[name].write(numbers.astype("<i8").tobytes())
    for name in (_TEXT, _IDS):
        with (folder / name).open("rb") as file:
            shutil.copyfileobj(file, journal.files[name], 2**20)


def seal_text_store(
    folder: Path, sources: list[int], dropped: dict[str, int], notices: list[str]
) -> None:
    """Write the manifest, once every document is appended."""
    manifest: TextManifest = {
        "version": VERSION,
        "identity": _hash_store(folder, sources),
        "sizes": [(folder / name).stat().st_size for name in FILES],
        "sources": sources,
        "dropped": {reason: count for reason, count in dropped.items() if count},
        "notices": notices,
    }
    write_json(folder / _MANIFEST, manifest)
    mark_verified([folder / name for name in (_MANIFEST, *FILES)])


def _hash_store(folder: Path, sources: Sequence[int]) -> str:
    """Return a name that is equal for stores with equal documents from equal sources."""
    return fingerprint([file_sha256(folder / name) for name in FILES], sources)
