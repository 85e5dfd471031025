"""The order in which fine-tuning takes its examples."""

from collections.abc import Sequence

import numpy as np

from shoestring.data.sampler import scramble, shuffled
from shoestring.tables.examples import Encoded

_MOST_POOLED_BATCHES = 50  # whose examples are sorted by length together
_LEAST_POOLS = 4  # in an epoch, so that few batches are still mixed


class LengthGroupedSampler:
    """Shuffles examples into batches of like lengths.

    Each epoch has every example once, and any position follows from the seed alone.
    """

    def __init__(self, examples: Sequence[Encoded], batch_size: int, seed: int) -> None:
        self._examples = examples
        self._batch_size = batch_size
        self._seed = scramble(np.array([seed], dtype=np.uint64))
        self._lengths = np.array([len(example.ids) for example in examples])
        self._epoch: int | None = None
        self._order = np.arange(len(examples))  # of that epoch

    def per_epoch(self) -> int:
        """Return the number of examples in an epoch."""
        return len(self._examples)

    def read(self, start: int, count: int) -> list[Encoded]:
        """Return `count` examples from position `start` of the endless series of epochs."""
        return [self._example_at(position) for position in range(start, start + count)]

    def _example_at(self, position: int) -> Encoded:
        epoch, place = divmod(position, self.per_epoch())
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = self._arrange_epoch(epoch)
        example = self._examples[self._order[place]]
        if len(example.answers) > 1:  # one right answer to learn, and another in the next epoch
            return example._replace(answers=[example.answers[place % len(example.answers)]])
        if example.later_chunks:  # one chunk to learn from, so that memory stays bounded
            ids = example.chunks[epoch % len(example.chunks)]
            return example._replace(ids=ids, second=len(ids), later_chunks=())
        return example

    def _arrange_epoch(self, epoch: int) -> np.ndarray:
        """Shuffle the examples, sort pools of them by length, and shuffle the batches."""
        total = self.per_epoch()
        size = self._batch_size
        key = int(scramble(self._seed + epoch)[0])
        order = shuffled(np.arange(total), total, key)
        start = -epoch * total % size  # those before it finish the last epoch's batch
        count = (total - start) // size
        if count <= 0:
            return order
        whole_batches = slice(start, start + count * size)
        chosen = order[whole_batches]
        pool_size = min(_MOST_POOLED_BATCHES, max(1, count // _LEAST_POOLS)) * size
        pools = np.arange(len(chosen)) // pool_size
        batches = chosen[np.lexsort((self._lengths[chosen], pools))].reshape(count, size)
        order[whole_batches] = batches[shuffled(np.arange(count), count, key ^ 1)].ravel()
        return order
