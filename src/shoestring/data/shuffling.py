"""Random orders that are pure functions of a key, and that no library's update can change."""

import numpy as np

_FEISTEL_ROUNDS = 6
# The constants of SplitMix64.
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_SHIFTS_AND_FACTORS = (
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
)
_LAST_SHIFT = np.uint64(31)


def shuffled(places: np.ndarray, size: int, key: int | np.ndarray) -> np.ndarray:
    """Return where a permutation of range(size) sends `places`, without building the permutation.

    A Feistel network permutes a power of four; results past `size` go through it again.
    """
    half_bits = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    low_half = (np.uint64(1) << half_bits) - np.uint64(1)
    keys = [np.broadcast_to(np.asarray(key, dtype=np.uint64), places.shape)]
    for _ in range(_FEISTEL_ROUNDS):
        keys.append(scramble(keys[-1]))
    round_keys = np.stack(keys[1:])
    values = places.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left = values[pending] >> half_bits
        right = values[pending] & low_half
        for round_key in round_keys[:, pending]:
            mixed = left ^ (scramble(right + round_key) & low_half)
            left = right
            right = mixed
        values[pending] = left << half_bits | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def scramble(values: np.ndarray) -> np.ndarray:
    """Return a well mixed hash of each 64-bit number, by the mixing step of SplitMix64."""
    values = values + _INCREMENT
    for shift, factor in _SHIFTS_AND_FACTORS:
        values ^= values >> shift
        values *= factor
    values ^= values >> _LAST_SHIFT
    return values
