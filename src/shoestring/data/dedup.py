"""Deduplication in bounded memory: of whole documents, and of long passages.

Winnowing (Schleimer et al.) picks anchors by content, so that two copies of a long enough passage
share one. Anchors are matched on disk, and each match is checked and widened on the text itself.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from shoestring.data.sampler import scramble
from shoestring.data.text_store import Passages
from shoestring.utils.console import Meter

WORD = 8  # bytes
_FACTORS = scramble(np.arange(16, dtype=np.uint64)) | np.uint64(1)
_CHUNK = 2**16  # bytes: their hashes fit the processor's cache
_BUCKET_BYTES, _MOST_BUCKETS = 2**24, 2**16  # of text
_HELD_RECORDS = 2**21


def first_copies(documents: Passages) -> np.ndarray:
    first = np.zeros(len(documents), dtype=bool)
    first[np.unique(document_hashes(documents), return_index=True)[1]] = True
    return first


def document_hashes(documents: Passages) -> np.ndarray:
    hashes = bytearray()
    for text in documents.encoded():
        hashes += hashlib.sha256(text).digest()[:8]
    return np.frombuffer(hashes, dtype=np.uint64)


def find_repeats(documents: Passages, shortest: int, scratch: Path) -> Iterator[tuple[int, int]]:
    """Where, in order, later copies of `shortest` bytes or more stand. They may overlap."""
    size = documents.file.stat().st_size
    count = min(size // _BUCKET_BYTES + 1, _MOST_BUCKETS)
    by_hash, by_place = Buckets(scratch / "hashes"), Buckets(scratch / "places")
    for hashes, places in _anchors(documents, shortest):
        by_hash.add((hashes >> np.uint64(8)) % np.uint64(count), hashes.view(np.int64), places)
    for anchors in by_hash.drain():
        later, earlier = _matches(anchors)
        by_place.add(later // (size // count + 1), later, earlier)
    with documents.file.open("rb", buffering=0) as file:
        yield from _widened(file, documents, by_place.drain(), shortest)


def _anchors(documents: Passages, shortest: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The stretches whose hash is the least in some passage of `shortest` bytes."""
    words = min(8, (shortest + 5) // (2 * WORD))
    window, size = shortest - words * WORD + 1, documents.file.stat().st_size
    starts, ends = documents.spans.T.copy()
    meter = Meter("Looking for repeats", size)
    with documents.file.open("rb") as file:
        for first in range(0, size - shortest + 1, _CHUNK):
            file.seek(first)
            hashes = stretch_hashes(file.read(_CHUNK + shortest - 1), words)
            ranks = (hashes >> np.uint64(32)).astype(np.uint32)
            least = np.pad(_sliding(np.minimum, ranks, window), window - 1)
            offsets = np.flatnonzero(ranks == _sliding(np.maximum, least, window))
            hashes, places = hashes[offsets], offsets + first
            owners = starts.searchsorted(places, side="right") - 1
            wanted = (owners >= 0) & (places + words * WORD <= ends[owners])
            # In a run of one character every stretch ties, and two are enough to find it.
            wanted[2:] &= (
                (hashes[2:] != hashes[:-2])
                | (places[2:] - places[:-2] > 2)
                | (owners[2:] != owners[:-2])
            )
            yield hashes[wanted], places[wanted]
            meter.reach(first)


def _sliding(pick: np.ufunc, values: np.ndarray, window: int) -> np.ndarray:
    covered = 1
    while covered < window:
        shift = min(covered, window - covered)
        values, covered = pick(values[:-shift], values[shift:]), covered + shift
    return values


def _matches(anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each anchor that came before, paired with its first place and with its previous one."""
    hashes, places = anchors[np.argsort(anchors[:, 0], kind="stable")].T
    is_new = np.append(True, hashes[1:] != hashes[:-1])
    again = np.flatnonzero(~is_new)
    first = np.flatnonzero(is_new)[is_new.cumsum()[again] - 1]
    third = first < again - 1
    later = places[np.concatenate([again, again[third]])]
    earlier = places[np.concatenate([first, again[third] - 1])]
    return later[earlier < later], earlier[earlier < later]


def _widened(
    file: IO[bytes], documents: Passages, groups: Iterator[np.ndarray], shortest: int
) -> Iterator[tuple[int, int]]:
    starts = documents.spans[:, 0].copy()
    cut_start = cut_end = 0
    for pairs in groups:
        pairs = pairs[np.argsort(pairs[:, 0], kind="stable")]
        for block in np.array_split(pairs, len(pairs) // 4096 + 1):
            bounds = documents.spans[starts.searchsorted(block, side="right") - 1]
            room = np.abs(bounds - block[:, :, None]).min(axis=1)  # before and after, in both
            for later, earlier, before, after in np.hstack([block, room]).tolist():
                if cut_start + shortest <= later <= cut_end - shortest:
                    continue
                before = min(before, max(shortest, later - cut_end))
                start = later - _agreeing(file, later, earlier, before, backwards=True)
                end = later + _agreeing(file, later, earlier, after, backwards=False)
                if end - start < shortest:
                    continue
                if start > cut_end:
                    yield cut_start, cut_end
                    cut_start = start
                cut_start, cut_end = min(cut_start, start), max(cut_end, end)
    yield cut_start, cut_end


def _agreeing(file: IO[bytes], one: int, other: int, most: int, backwards: bool) -> int:
    """For how many bytes the text is the same, going out from two places."""
    agreed = 0
    while size := min(most - agreed, 128 + agreed, 2**20):
        numbers = []
        for place in (one, other):
            file.seek(place - agreed - size if backwards else place + agreed)
            numbers.append(int.from_bytes(file.read(size), "little" if backwards else "big"))
        differing = ((numbers[0] ^ numbers[1]).bit_length() + 7) // 8
        agreed += size - differing
        if differing:
            break
    return agreed


def whole_characters(text: bytes, start: int, end: int) -> tuple[int, int]:
    """Return the range, with each end moved on to the start of a character."""
    while start < len(text) and text[start] & 0xC0 == 0x80:
        start += 1
    while end < len(text) and text[end] & 0xC0 == 0x80:
        end -= 1
    return start, end


def stretch_hashes(text: bytes, words: int, aligned: bool = False) -> np.ndarray:
    """Of the `words` × 8 bytes from each offset, or from each eighth if `aligned`."""
    step = WORD if aligned else 1
    count = (len(text) - words * WORD) // step + 1
    if count <= 0:
        return np.empty(0, dtype=np.uint64)
    apart = WORD // step
    values = np.ndarray(count + (words - 1) * apart, "<u8", text, strides=(step,)) * _FACTORS[-1]
    values ^= values >> np.uint64(32)  # or a word's last bytes would reach only the top bits
    hashes = values[:count] * _FACTORS[0]
    for word in range(1, words):
        hashes += values[word * apart : word * apart + count] * _FACTORS[word]
    return hashes


class Buckets:
    """An external bucket sort of pairs of 64-bit numbers. Within a bucket they keep their order."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder, self._count = folder, 0
        self._held: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, buckets: np.ndarray, firsts: np.ndarray, seconds: np.ndarray) -> None:
        self._held.append((buckets.astype(np.uint16), np.stack([firsts, seconds], axis=1)))
        self._count += len(buckets)
        if self._count >= _HELD_RECORDS:
            self._flush()

    def drain(self) -> Iterator[np.ndarray]:
        """Each bucket's [records, 2], from the lowest bucket up."""
        self._flush()
        for path in sorted(self._folder.iterdir()):
            yield np.fromfile(path, dtype=np.int64).reshape(-1, 2)
            path.unlink()

    def _flush(self) -> None:
        if self._count:
            buckets, records = map(np.concatenate, zip(*self._held, strict=True))
            order = np.argsort(buckets, kind="stable")
            names, firsts = np.unique(buckets[order], return_index=True)
            for name, group in zip(names, np.split(records[order], firsts[1:]), strict=True):
                with (self._folder / f"{name:05}").open("ab") as file:
                    file.write(group.data)
        self._held, self._count = [], 0
