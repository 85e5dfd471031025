"""Deduplication in bounded memory: of whole documents, and of long passages.

Winnowing (Schleimer et al.) picks anchors by content, so that two copies of a long enough passage
share one. Anchors are matched on disk, and each match is checked and widened on the text itself.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from shoestring.data.shuffling import scramble
from shoestring.data.text_store import Passages
from shoestring.utils.console import Meter

WORD = 8  # bytes
_MOST_ANCHOR_WORDS = 8
_FACTORS = scramble(np.arange(16, dtype=np.uint64)) | np.uint64(1)  # odd, one for each word
_CHUNK = 2**16  # bytes: their hashes fit the processor's cache
_BUCKET_BYTES = 2**24  # of text, whose anchors are sorted in memory together
_MOST_BUCKETS = 2**16
_HELD_RECORDS = 2**21
_MATCHES_AT_A_TIME = 4096
_FIRST_COMPARED = 128  # bytes, which double for as long as two places agree
_MOST_COMPARED = 2**20  # bytes at a time


def find_first_copies(documents: Passages) -> np.ndarray:
    """Tell for each document whether no equal one comes before it."""
    _, firsts = np.unique(hash_documents(documents), return_index=True)
    is_first = np.zeros(len(documents), dtype=bool)
    is_first[firsts] = True
    return is_first


def hash_documents(documents: Passages) -> np.ndarray:
    """Return a 64-bit hash of each document."""
    hashes = bytearray()
    for text in documents.encoded():
        hashes += hashlib.sha256(text).digest()[:WORD]
    return np.frombuffer(hashes, dtype=np.uint64)


def find_repeats(documents: Passages, shortest: int, scratch: Path) -> Iterator[tuple[int, int]]:
    """Yield, in order, the spans of later copies of `shortest` bytes or more. They may overlap."""
    size = documents.file.stat().st_size
    bucket_count = min(size // _BUCKET_BYTES + 1, _MOST_BUCKETS)
    by_hash = _Buckets(scratch / "hashes")
    by_place = _Buckets(scratch / "places")
    for hashes, places in _find_anchors(documents, shortest):
        buckets = (hashes >> np.uint64(8)) % np.uint64(bucket_count)
        by_hash.add(buckets, hashes.view(np.int64), places)
    for anchors in by_hash.drain():
        later, earlier = _match_anchors(anchors)
        by_place.add(later // (size // bucket_count + 1), later, earlier)
    with documents.file.open("rb", buffering=0) as file:
        matches = _measure_room(documents, by_place.drain())
        yield from _widen_matches(file, matches, shortest)


def _find_anchors(documents: Passages, shortest: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the hashes and offsets of the stretches whose hash is the least in some passage.

    A passage has `shortest` bytes, and a stretch about half as many.
    """
    words = min(_MOST_ANCHOR_WORDS, (shortest + 5) // (2 * WORD))
    window = shortest - words * WORD + 1  # the stretches in a passage
    size = documents.file.stat().st_size
    starts, ends = documents.spans.T.copy()
    meter = Meter("Looking for repeats", size)
    with documents.file.open("rb") as file:
        for first in range(0, size - shortest + 1, _CHUNK):
            file.seek(first)
            hashes = hash_stretches(file.read(_CHUNK + shortest - 1), words)
            ranks = (hashes >> np.uint64(32)).astype(np.uint32)
            least = np.pad(_slide_window(np.minimum, ranks, window), window - 1)
            offsets = np.flatnonzero(ranks == _slide_window(np.maximum, least, window))
            hashes = hashes[offsets]
            places = offsets + first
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


def _slide_window(pick: np.ufunc, values: np.ndarray, window: int) -> np.ndarray:
    """Return the minimum or the maximum, as `pick` says, of every `window` neighbouring values."""
    covered = 1
    while covered < window:
        shift = min(covered, window - covered)
        values = pick(values[:-shift], values[shift:])
        covered += shift
    return values


def _match_anchors(anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair each repeated anchor with its first place and with its previous one.

    `anchors` are rows of a hash and a place. The result is the later places and the earlier ones.
    """
    hashes, places = anchors[np.argsort(anchors[:, 0], kind="stable")].T
    is_new = np.append(True, hashes[1:] != hashes[:-1])
    repeats = np.flatnonzero(~is_new)
    firsts = np.flatnonzero(is_new)[is_new.cumsum()[repeats] - 1]
    after_a_repeat = repeats[firsts < repeats - 1]
    later = places[np.concatenate([repeats, after_a_repeat])]
    earlier = places[np.concatenate([firsts, after_a_repeat - 1])]
    in_order = earlier < later
    return later[in_order], earlier[in_order]


def _measure_room(documents: Passages, groups: Iterator[np.ndarray]) -> Iterator[list[int]]:
    """Yield each match's later and earlier place, and the bytes that both have before and after.

    The room ends with the documents. The matches come in the order of their later places.
    """
    starts = documents.spans[:, 0].copy()
    for pairs in groups:
        pairs = pairs[np.argsort(pairs[:, 0], kind="stable")]
        for block in np.array_split(pairs, len(pairs) // _MATCHES_AT_A_TIME + 1):
            bounds = documents.spans[starts.searchsorted(block, side="right") - 1]
            room = np.abs(bounds - block[:, :, None]).min(axis=1)
            yield from np.hstack([block, room]).tolist()


def _widen_matches(
    file: IO[bytes], matches: Iterator[list[int]], shortest: int
) -> Iterator[tuple[int, int]]:
    """Widen each match as far as the text agrees, and yield the long ones, joined if they meet."""
    cut_start = 0
    cut_end = 0
    for later, earlier, room_before, room_after in matches:
        if cut_start + shortest <= later <= cut_end - shortest:
            continue
        room_before = min(room_before, max(shortest, later - cut_end))
        start = later - _count_agreeing(file, later, earlier, room_before, backwards=True)
        end = later + _count_agreeing(file, later, earlier, room_after, backwards=False)
        if end - start < shortest:
            continue
        if start > cut_end:
            yield cut_start, cut_end
            cut_start = start
        cut_start = min(cut_start, start)
        cut_end = max(cut_end, end)
    yield cut_start, cut_end


def _count_agreeing(file: IO[bytes], one: int, other: int, most: int, backwards: bool) -> int:
    """Count the bytes, up to `most`, for which the text is the same going out from two places."""
    agreed = 0
    while size := min(most - agreed, _FIRST_COMPARED + agreed, _MOST_COMPARED):
        # As numbers whose highest bytes are the nearest, so that XOR shows the first difference.
        numbers = []
        for place in (one, other):
            if backwards:
                file.seek(place - agreed - size)
                numbers.append(int.from_bytes(file.read(size), "little"))
            else:
                file.seek(place + agreed)
                numbers.append(int.from_bytes(file.read(size), "big"))
        differing = ((numbers[0] ^ numbers[1]).bit_length() + 7) // 8
        agreed += size - differing
        if differing:
            break
    return agreed


def shrink_to_characters(text: bytes, start: int, end: int) -> tuple[int, int]:
    """Return a range of UTF-8, with each end moved inwards to the start of a character."""
    while start < len(text) and _continues_character(text[start]):
        start += 1
    while end < len(text) and _continues_character(text[end]):
        end -= 1
    return start, end


def _continues_character(byte: int) -> bool:
    """Tell whether a byte of UTF-8 is not the first of its character."""
    return byte & 0xC0 == 0x80


def hash_stretches(text: bytes, words: int, aligned: bool = False) -> np.ndarray:
    """Return a hash of the `words` × 8 bytes from each offset, or from each eighth if `aligned`."""
    step = WORD if aligned else 1
    count = (len(text) - words * WORD) // step + 1
    if count <= 0:
        return np.empty(0, dtype=np.uint64)
    apart = WORD // step  # in `values`, from one word of a stretch to the next
    values = np.ndarray(count + (words - 1) * apart, "<u8", text, strides=(step,)) * _FACTORS[-1]
    values ^= values >> np.uint64(32)  # or a word's last bytes would reach only the top bits
    hashes = values[:count] * _FACTORS[0]
    for word in range(1, words):
        hashes += values[word * apart : word * apart + count] * _FACTORS[word]
    return hashes


class _Buckets:
    """An external bucket sort of pairs of 64-bit numbers. Within a bucket they keep their order."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._held: list[tuple[np.ndarray, np.ndarray]] = []  # bucket numbers, and their records
        self._held_count = 0

    def add(self, buckets: np.ndarray, firsts: np.ndarray, seconds: np.ndarray) -> None:
        """Put the pair of firsts[n] and seconds[n] into the bucket buckets[n]."""
        self._held.append((buckets.astype(np.uint16), np.stack([firsts, seconds], axis=1)))
        self._held_count += len(buckets)
        if self._held_count >= _HELD_RECORDS:
            self._flush()

    def drain(self) -> Iterator[np.ndarray]:
        """Yield each bucket as [records, 2], from the lowest up, and delete it."""
        self._flush()
        for path in sorted(self._folder.iterdir()):
            yield np.fromfile(path, dtype=np.int64).reshape(-1, 2)
            path.unlink()

    def _flush(self) -> None:
        """Append the records that are held in memory to the files of their buckets."""
        if self._held_count:
            buckets = np.concatenate([buckets for buckets, _ in self._held])
            records = np.concatenate([records for _, records in self._held])
            order = np.argsort(buckets, kind="stable")
            names, firsts = np.unique(buckets[order], return_index=True)
            for name, group in zip(names, np.split(records[order], firsts[1:]), strict=True):
                with (self._folder / f"{name:05}").open("ab") as file:
                    file.write(group.data)
        self._held = []
        self._held_count = 0
