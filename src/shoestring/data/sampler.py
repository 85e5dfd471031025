"""The order of training rows, as a pure function of the seed and a position."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shoestring.data.token_store import TokenStore
from shoestring.errors import InputError
from shoestring.protocols import Examples
from shoestring.settings.schema import Settings
from shoestring.tokenizer.tokenizer import Tokenizer

_PERIOD = 10_000  # rows, about
_CHUNK = 2**22  # tokens
_GOLDEN, _LAST_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(31)
_MIXING = [
    (*map(np.uint64, pair),) for pair in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
]


class Rows:
    """Rows of `length` + 1 tokens, epoch after epoch.

    Each epoch has its own order and cuts, unless a `ranking` of the rows fixes them.
    """

    def __init__(
        self,
        tokens: "np.ndarray | InterleavedSplit",
        length: int,
        seed: int,
        ranking: np.ndarray | None = None,
    ) -> None:
        require_one_row(len(tokens), length)
        self._tokens, self._length, self._ranking = tokens, length, ranking
        self._seed = scramble(np.array([seed], dtype=np.uint64))

    def per_epoch(self) -> int:
        return (len(self._tokens) - 1) // self._length

    def read(self, start: int, count: int) -> np.ndarray:
        epochs, places = np.divmod(np.arange(start, start + count), self.per_epoch())
        keys = scramble(self._seed + epochs.astype(np.uint64))
        shifts = np.where(epochs > 0, (keys % np.uint64(self._length)).astype(np.int64), 0)
        firsts = shuffled(places, self.per_epoch(), keys) * self._length + shifts
        if self._ranking is not None:
            firsts = self._ranking[places] * self._length
        rows = np.empty((count, self._length + 1), dtype=np.int64)
        is_slice = (firsts < len(self._tokens) - self._length) & isinstance(
            self._tokens, np.ndarray
        )
        if is_slice.any():  # which is many times faster to copy
            windows = sliding_window_view(np.asarray(self._tokens), self._length + 1)
            rows[is_slice] = windows[firsts[is_slice]]
        # The stream opens with an end-of-text token, so wrapping round is a document break.
        positions = (firsts[~is_slice, None] + np.arange(self._length + 1)) % len(self._tokens)
        rows[~is_slice] = self._tokens[positions]
        return rows


def require_one_row(stream_tokens: int, length: int, text: str = "The training text") -> None:
    if stream_tokens <= length:
        raise InputError(
            f"{text} has {max(0, stream_tokens - 1)} tokens, and one row needs {length}. "
            "Add text, or lower data.length."
        )


def shuffled(places: np.ndarray, size: int, key: int | np.ndarray) -> np.ndarray:
    """Where a permutation of range(size) sends `places`, without building the permutation.

    A Feistel network permutes a power of four; results past `size` go through it again.
    """
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.broadcast_to(np.asarray(key, dtype=np.uint64), places.shape)]
    for _ in range(6):
        keys.append(scramble(keys[-1]))
    round_keys = np.stack(keys[1:])
    values = places.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for round_key in round_keys[:, pending]:
            left, right = right, left ^ (scramble(right + round_key) & mask)
        values[pending] = left << half | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's mixing step. Unlike a library's generator, it can never change under us."""
    values = values + _GOLDEN
    for shift, factor in _MIXING:
        values ^= values >> shift
        values *= factor
    values ^= values >> _LAST_SHIFT
    return values


class Mixture:
    """Sources take turns by a table that repeats. One that runs out starts its next epoch."""

    def __init__(self, sources: Sequence[Rows], weights: Sequence[float]) -> None:
        self._sources = sources
        self._turns = np.maximum(1, np.round(_shares(weights) * _PERIOD)).astype(np.int64)
        order = np.argsort(
            np.concatenate([(np.arange(n) + 0.5) / n for n in self._turns]), kind="stable"
        )
        table = np.repeat(np.arange(len(sources)), self._turns)[order]
        self._slots = [np.flatnonzero(table == source) for source in range(len(sources))]

    def per_epoch(self) -> int:
        return sum(source.per_epoch() for source in self._sources)

    def read(self, start: int, count: int) -> np.ndarray:
        period, rows, positions = int(self._turns.sum()), [], []
        for source, slots in zip(self._sources, self._slots, strict=True):
            first, last = (
                at // period * len(slots) + int(slots.searchsorted(at % period))
                for at in (start, start + count)
            )
            rounds, places = np.divmod(np.arange(first, last), len(slots))
            rows.append(source.read(first, last - first))
            positions.append(rounds * period + slots[places])
        return np.concatenate(rows)[np.concatenate(positions).argsort()]


class InterleavedSplit:
    """Every fifth block of a stream or, if not `fifth`, all the others."""

    def __init__(self, tokens: np.ndarray, length: int, fifth: bool) -> None:
        self._tokens, self._size = tokens, length * min(8, max(1, len(tokens) // (50 * length)))
        self._first, self._count = (4, 1) if fifth else (0, 4)

    def __len__(self) -> int:
        return len(self._tokens) // (5 * self._size) * self._count * self._size

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        rounds, within = np.divmod(places, self._count * self._size)
        return self._tokens[(5 * rounds + self._first) * self._size + within]


def training_rows(
    store: TokenStore, settings: Settings, length: int, reader: str = "model"
) -> Rows | Mixture:
    """With selection by RHO-loss, a fifth of the text is for its "proxy" alone."""
    data, sources = settings.data, []
    require_rows(store, length)
    costs = (
        None
        if data.order == "random"
        else token_costs(data.order, store.tokenizer, store.counts.sum(axis=0))
    )
    for number, stream in enumerate(store.train.sources.values() or [store.train]):
        tokens, seed = stream.own_tokens(), settings.seed + number * 2**48
        if settings.selection.policy == "rho":  # which the settings allow in random order only
            share = InterleavedSplit(tokens, length, fifth=reader == "proxy")
            sources.append(Rows(share, length, seed))
        else:
            ranking = None if costs is None else ranked_rows(tokens, length, costs)
            sources.append(Rows(tokens, length, seed, ranking))
    return Mixture(sources, data.weights) if len(sources) > 1 else sources[0]


def require_rows(store: TokenStore, length: int) -> None:
    require_one_row(len(store.train.tokens), length)
    for name, stream in store.train.sources.items():
        require_one_row(len(stream.own_tokens()), length, name)


def mixed_counts(store: TokenStore, weights: Sequence[float]) -> np.ndarray:
    """How often each id occurs in an epoch's worth of the mixture."""
    if len(store.counts) == 1:
        return store.counts[0]
    return (_shares(weights) / store.counts.sum(axis=1) * store.counts.sum()) @ store.counts


def repetition_factor(store: TokenStore, weights: Sequence[float]) -> float:
    """How many times as often the mixture repeats its text as the sources joined together would."""
    sizes = store.counts.sum(axis=1)
    return float((_shares(weights) ** 2 / sizes).sum() * sizes.sum()) if len(sizes) > 1 else 1.0


def _shares(weights: Sequence[float]) -> np.ndarray:
    return np.array(weights) / sum(weights)


def token_costs(order: str, tokenizer: Tokenizer, counts: np.ndarray) -> np.ndarray:
    """Rows with the lowest total come first."""
    if order == "sentences":
        strings = tokenizer.backend.decode_batch([[index] for index in range(tokenizer.size)])
        return -np.array([text.count(".") + text.count("。") for text in strings])
    if order == "separators":
        return -(np.arange(tokenizer.size) == tokenizer.end_id).astype(np.int64)
    if order == "length":
        return tokenizer.byte_lengths
    log_probs = np.log((counts + 1) / (counts + 1).sum())
    return log_probs if order == "rare" else -log_probs


def ranked_rows(tokens: np.ndarray, length: int, costs: np.ndarray) -> np.ndarray:
    rows = tokens[1 : 1 + (len(tokens) - 1) // length * length].reshape(-1, length)
    chunks = np.array_split(rows, len(tokens) // _CHUNK + 1)
    return np.argsort(np.concatenate([costs[chunk].sum(axis=1) for chunk in chunks]), kind="stable")


class Prefetched:
    """Reads in blocks, one ahead. Rows depend on their position alone, so there is no state."""

    def __init__(self, rows: Examples, block: int) -> None:
        self._rows, self._block = rows, block
        self._reader = ThreadPoolExecutor(1, "prefetch")
        self._blocks: dict[int, Future[np.ndarray]] = {}

    def per_epoch(self) -> int | None:
        return self._rows.per_epoch()

    def read(self, start: int, count: int) -> np.ndarray:
        first, last = start // self._block, (start + count - 1) // self._block
        self._blocks = {
            index: self._blocks.get(index)
            or self._reader.submit(self._rows.read, index * self._block, self._block)
            for index in range(first, last + 2)
        }
        return np.concatenate(
            [
                self._blocks[index].result()[
                    max(0, start - index * self._block) : start + count - index * self._block
                ]
                for index in range(first, last + 1)
            ]
        )
