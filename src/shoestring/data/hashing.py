"""Rolling hashes of text, and sorting more of them than fit in memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from shoestring.data.sampler import scramble

WORD = 8
_FACTORS = scramble(np.arange(16, dtype=np.uint64)) | np.uint64(1)

_HELD_RECORDS = 2**21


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
    """Each record is a pair of 64-bit numbers. Within a bucket they keep their order."""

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
