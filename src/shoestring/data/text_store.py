"""The text store: a corpus as one file of UTF-8, with the offset of each document.

Reading the user's files once into this form lets every later step pick documents at random.
"""

import shutil
import struct
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, cast

import numpy as np

from shoestring.data.cache import Journal, verify, vouch_for
from shoestring.utils.files import file_sha256, fingerprint, read_json, write_json

VERSION = 1
FILES = _TEXT, _ENDS, _IDS, _ID_PLACES = "text.bin", "ends.bin", "ids.bin", "id-places.bin"


class TextManifest(TypedDict):
    """texts.json."""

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
        places = self._id_places()
        starts = places[:, 0].copy()
        with self.file.with_name(_IDS).open("rb") as ids:
            for (start, end), encoded in zip(self.each_span(), self.encoded(), strict=True):
                # Only a sample's spans can begin or end inside a character.
                text = encoded.decode(errors="ignore")
                if len(places):
                    place = places[min(int(starts.searchsorted(start)), len(places) - 1)]
                    if (place[0], place[1]) == (start, end):
                        ids.seek(place[2])
                        text = Tokenized(text, np.frombuffer(ids.read(place[3]), "<u4").tolist())
                yield text

    def _id_places(self) -> np.ndarray:
        """Of the `Tokenized` documents here: start, end, and the offset and size of the ids."""
        path = self.file.with_name(_ID_PLACES)
        if not len(self) or not path.stat().st_size:
            return np.empty((0, 4), "<i8")
        places = np.memmap(path, "<i8", mode="r").reshape(-1, 4)
        bounds = self.spans.min(), self.spans.max()
        first, last = (bisect_left(places, bound, key=lambda place: place[0]) for bound in bounds)
        return np.array(places[first:last])

    def encoded(self) -> Iterator[bytes]:
        with self.file.open("rb", buffering=2**16) as file:
            for start, end in self.each_span():
                file.seek(start)
                yield file.read(end - start)

    def each_span(self) -> Iterator[list[int]]:
        for first in range(0, len(self), 4096):
            yield from self.spans[first : first + 4096].tolist()

    @property
    def lengths(self) -> np.ndarray:
        return self.spans[:, 1] - self.spans[:, 0]

    @property
    def size(self) -> int:
        return int(self.lengths.sum())

    def with_spans(self, spans: np.ndarray) -> "Passages":
        return Passages(self.file, spans)

    def batches(self, size: int) -> Iterator["Passages"]:
        """Each ends with the passage that brings it to `size` bytes."""
        ends, first, reached = self.lengths.cumsum(), 0, 0
        while first < len(self):
            last = min(int(ends.searchsorted(reached + size)) + 1, len(self))
            yield self.with_spans(self.spans[first:last])
            first, reached = last, ends[last - 1]

    def sample(self, size: int, stretch: int = 16_384) -> "Passages":
        """About `size` bytes, taken at even distances from all over."""
        if self.size <= size:
            return self
        ends = self.lengths.cumsum()
        stretch = min(stretch, max(1, int(np.median(self.lengths))))
        points = np.linspace(0, self.size, size // stretch + 1, endpoint=False, dtype=np.int64)
        index = np.searchsorted(ends, points, side="right")
        first, last = self.spans[index].T
        starts = np.maximum(first, np.minimum(last - (ends[index] - points), last - stretch))
        return self.with_spans(np.stack([starts, np.minimum(starts + stretch, last)], axis=1))


class TextStore:
    def __init__(self, folder: Path) -> None:
        manifest = cast(TextManifest, read_json(folder / "texts.json", VERSION))

        def check() -> None:
            if _identity(folder, manifest["sources"]) != manifest["identity"]:
                raise ValueError(f"{folder} does not match its checksum")

        verify([folder / name for name in ("texts.json", *FILES)], check)
        self.identity = manifest["identity"]
        self.dropped = manifest["dropped"]
        self.notices = manifest["notices"]
        ends = np.fromfile(folder / _ENDS, dtype="<i8")
        spans = np.stack([np.concatenate([[0], ends])[:-1], ends], axis=1)
        self.documents = Passages(folder / _TEXT, spans)
        firsts = np.cumsum(manifest["sources"])[:-1]
        self.sources = [*map(self.documents.with_spans, np.split(spans, firsts))]


def append_document(journal: Journal, document: str) -> None:
    """To a journal of `FILES`."""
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
    """The documents that another journal of `FILES` left in `folder`."""
    text, ids = journal.files[_TEXT].tell(), journal.files[_IDS].tell()
    for name, shift in ((_ENDS, [text]), (_ID_PLACES, [text, text, ids, 0])):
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
        "identity": _identity(folder, sources),
        "sizes": [(folder / name).stat().st_size for name in FILES],
        "sources": sources,
        "dropped": {reason: count for reason, count in dropped.items() if count},
        "notices": notices,
    }
    write_json(folder / "texts.json", manifest)
    vouch_for([folder / name for name in ("texts.json", *FILES)])


def _identity(folder: Path, sources: Sequence[int]) -> str:
    return fingerprint([file_sha256(folder / name) for name in FILES], sources)
