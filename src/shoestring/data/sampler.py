"""The order of training rows, as a pure function of the seed and a position."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shoestring.data.shuffling import scramble, shuffled
from shoestring.data.token_store import TokenStore
from shoestring.errors import InputError
from shoestring.protocols import Examples
from shoestring.settings.schema import Settings
from shoestring.tokenizer.tokenizer import Tokenizer

_PERIOD = 10_000  # rows, about, after which the turns of a mixture's sources repeat
_CHUNK = 2**22  # tokens that are ranked at a time
_SEEDS_APART = 2**48  # of the sources of a mixture
_BLOCKS_IN_ROUND = 5  # of an interleaved split
_MOST_BLOCK_ROWS = 8
_FEWEST_BLOCKS = 50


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
        self._tokens = tokens
        self._length = length
        self._ranking = ranking
        self._seed = scramble(np.array([seed], dtype=np.uint64))

    def per_epoch(self) -> int:
        """Return how many rows make one pass over the text."""
        return (len(self._tokens) - 1) // self._length

    def read(self, start: int, count: int) -> np.ndarray:
        """Return `count` rows, from row number `start` of the endless order."""
        firsts = self._locate_rows(start, count)
        rows = np.empty((count, self._length + 1), dtype=np.int64)
        is_slice = np.zeros(count, dtype=bool)  # which is many times faster to copy
        if isinstance(self._tokens, np.ndarray):
            is_slice = firsts < len(self._tokens) - self._length
            windows = sliding_window_view(np.asarray(self._tokens), self._length + 1)
            rows[is_slice] = windows[firsts[is_slice]]
        # The stream opens with an end-of-text token, so wrapping round is a document break.
        positions = (firsts[~is_slice, None] + np.arange(self._length + 1)) % len(self._tokens)
        rows[~is_slice] = self._tokens[positions]
        return rows

    def _locate_rows(self, start: int, count: int) -> np.ndarray:
        """Return where in the stream each of those rows begins."""
        epochs, places = np.divmod(np.arange(start, start + count), self.per_epoch())
        if self._ranking is not None:
            return self._ranking[places] * self._length
        keys = scramble(self._seed + epochs.astype(np.uint64))
        shifts = np.where(epochs > 0, (keys % np.uint64(self._length)).astype(np.int64), 0)
        return shuffled(places, self.per_epoch(), keys) * self._length + shifts


def require_one_row(stream_tokens: int, length: int, text: str = "The training text") -> None:
    """Refuse a stream that is too short for one row. `text` names it in the message."""
    if stream_tokens <= length:
        raise InputError(
            f"{text} has {max(0, stream_tokens - 1)} tokens, and one row needs {length}. "
            "Add text, or lower data.length."
        )


class Mixture:
    """Rows of several sources, which take turns by a table that repeats.

    A source that runs out starts its next epoch.
    """

    def __init__(self, sources: Sequence[Rows], weights: Sequence[float]) -> None:
        self._sources = sources
        turns = np.maximum(1, np.round(_to_shares(weights) * _PERIOD)).astype(np.int64)
        self._period = int(turns.sum())
        # Each source's turns are evenly spaced over the period.
        times = np.concatenate([(np.arange(count) + 0.5) / count for count in turns])
        table = np.repeat(np.arange(len(sources)), turns)[np.argsort(times, kind="stable")]
        self._slots = [np.flatnonzero(table == source) for source in range(len(sources))]

    def per_epoch(self) -> int:
        """Return how many rows the sources hold together."""
        return sum(source.per_epoch() for source in self._sources)

    def read(self, start: int, count: int) -> np.ndarray:
        """Return `count` rows, from row number `start` of the endless order."""
        rows = []
        positions = []
        for source, slots in zip(self._sources, self._slots, strict=True):
            first = self._count_turns_before(start, slots)
            end = self._count_turns_before(start + count, slots)
            rounds, places = np.divmod(np.arange(first, end), len(slots))
            rows.append(source.read(first, end - first))
            positions.append(rounds * self._period + slots[places])
        return np.concatenate(rows)[np.concatenate(positions).argsort()]

    def _count_turns_before(self, position: int, slots: np.ndarray) -> int:
        """Count the rows before `position` that come from the source with these slots."""
        rounds, within = divmod(position, self._period)
        return rounds * len(slots) + int(slots.searchsorted(within))


class InterleavedSplit:
    """Every fifth block of a stream or, if not `fifth`, all the others, indexed as an array."""

    def __init__(self, tokens: np.ndarray, length: int, fifth: bool) -> None:
        self._tokens = tokens
        block_rows = min(_MOST_BLOCK_ROWS, max(1, len(tokens) // (_FEWEST_BLOCKS * length)))
        block_size = length * block_rows
        # In tokens: a round of blocks, and where this split's part of it starts and how long it is.
        self._round_size = _BLOCKS_IN_ROUND * block_size
        if fifth:
            self._own_start = self._round_size - block_size
            self._own_size = block_size
        else:
            self._own_start = 0
            self._own_size = self._round_size - block_size

    def __len__(self) -> int:
        return len(self._tokens) // self._round_size * self._own_size

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        rounds, within = np.divmod(places, self._own_size)
        return self._tokens[rounds * self._round_size + self._own_start + within]


def training_rows(
    store: TokenStore, settings: Settings, length: int, reader: str = "model"
) -> Rows | Mixture:
    """Return the rows of `length` to train on, in the order that the settings ask for.

    With selection by RHO-loss, a fifth of the text is for the `reader` "proxy" alone.
    """
    data = settings.data
    require_rows(store, length)
    costs = None
    if data.order != "random":
        costs = _compute_token_costs(data.order, store.tokenizer, store.counts.sum(axis=0))
    sources = []
    for number, stream in enumerate(store.train.sources.values() or [store.train]):
        tokens = stream.own_tokens()
        seed = settings.seed + number * _SEEDS_APART
        if settings.selection.policy == "rho":  # which the settings allow in random order only
            share = InterleavedSplit(tokens, length, fifth=reader == "proxy")
            sources.append(Rows(share, length, seed))
        elif costs is None:
            sources.append(Rows(tokens, length, seed))
        else:
            sources.append(Rows(tokens, length, seed, _rank_rows(tokens, length, costs)))
    if len(sources) == 1:
        return sources[0]
    return Mixture(sources, data.weights)


def require_rows(store: TokenStore, length: int) -> None:
    """Refuse a corpus if it, or one of its sources, is too short for a row of `length`."""
    require_one_row(len(store.train.tokens), length)
    for name, stream in store.train.sources.items():
        require_one_row(len(stream.own_tokens()), length, name)


def mixed_counts(store: TokenStore, weights: Sequence[float]) -> np.ndarray:
    """Return how often each id occurs in an epoch's worth of the mixture."""
    if len(store.counts) == 1:
        return store.counts[0]
    epochs_of_sources = _to_shares(weights) / store.counts.sum(axis=1) * store.counts.sum()
    return epochs_of_sources @ store.counts


def repetition_factor(store: TokenStore, weights: Sequence[float]) -> float:
    """Return how many times as often the mixture repeats its text as its sources joined would."""
    sizes = store.counts.sum(axis=1)
    if len(sizes) == 1:
        return 1.0
    return float((_to_shares(weights) ** 2 / sizes).sum() * sizes.sum())


def _to_shares(weights: Sequence[float]) -> np.ndarray:
    """Scale the weights so that they add up to 1."""
    return np.array(weights) / sum(weights)


def _compute_token_costs(order: str, tokenizer: Tokenizer, counts: np.ndarray) -> np.ndarray:
    """Return a cost for each id, under which the cheapest rows come first in that `data.order`."""
    if order == "sentences":
        strings = tokenizer.backend.decode_batch([[index] for index in range(tokenizer.size)])
        return -np.array([text.count(".") + text.count("。") for text in strings])
    if order == "separators":
        costs = np.zeros(tokenizer.size, dtype=np.int64)
        costs[tokenizer.end_id] = -1
        return costs
    if order == "length":
        return tokenizer.byte_lengths
    log_probs = np.log((counts + 1) / (counts + 1).sum())
    if order == "rare":
        return log_probs
    return -log_probs


def _rank_rows(tokens: np.ndarray, length: int, costs: np.ndarray) -> np.ndarray:
    """Return the numbers of a stream's rows, from the lowest total cost to the highest."""
    row_count = (len(tokens) - 1) // length
    rows = tokens[1 : 1 + row_count * length].reshape(-1, length)
    chunks = np.array_split(rows, len(tokens) // _CHUNK + 1)
    totals = np.concatenate([costs[chunk].sum(axis=1) for chunk in chunks])
    return np.argsort(totals, kind="stable")


class Prefetched:
    """The same rows, read by a thread in blocks, one ahead of those asked for.

    Rows depend on their position alone, so there is no state to save.
    """

    def __init__(self, rows: Examples, block: int) -> None:
        self._rows = rows
        self._block_rows = block
        self._reader = ThreadPoolExecutor(1, "prefetch")
        self._blocks: dict[int, Future[np.ndarray]] = {}

    def per_epoch(self) -> int | None:
        """Return how many rows make one pass over the text."""
        return self._rows.per_epoch()

    def read(self, start: int, count: int) -> np.ndarray:
        """Return `count` rows from row number `start`, and begin to read the block after them."""
        needed = range(start // self._block_rows, (start + count - 1) // self._block_rows + 1)
        self._blocks = {index: self._fetch(index) for index in [*needed, needed.stop]}
        parts = []
        for index in needed:
            offset = start - index * self._block_rows
            parts.append(self._blocks[index].result()[max(0, offset) : offset + count])
        return np.concatenate(parts)

    def _fetch(self, index: int) -> Future[np.ndarray]:
        """Return the reading of a block, and start it if it is new."""
        if index in self._blocks:
            return self._blocks[index]
        return self._reader.submit(self._rows.read, index * self._block_rows, self._block_rows)
