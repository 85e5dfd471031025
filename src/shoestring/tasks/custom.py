"""A user's own module, loss function and batches, in the shape that the loop expects."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from shoestring.errors import InputError
from shoestring.events import UpdatePlan
from shoestring.models.train_module import TrainModule
from shoestring.protocols import PARTS, MicroBatches, Part, Term

LossFunction = Callable[[Any, Any], Tensor | Mapping[str, Any]]

_FLOPS_PER_WEIGHT = 6.0  # for each token, forward and backward
_ENDED = object()


class CustomModule(TrainModule):
    """Wraps a user's module and loss function. To the loop, each of their batches is an example."""

    def __init__(self, model: Any, loss: LossFunction) -> None:
        super().__init__(model)
        self._loss = loss
        self._weights = sum(parameter.numel() for parameter in model.parameters())

    def blocks(self) -> Sequence[nn.Module]:
        return ()

    def active_layers(self) -> None:
        return None

    def use_sparse_gradients(self) -> None:
        """Do nothing: sparse gradients are the user's to choose."""

    def collate(self, examples: Sequence[Any], plan: UpdatePlan) -> MicroBatches:
        tokens = sum(map(_count_tokens, examples))
        # Only the loss function knows the true count; the update corrects this guess.
        counts = {"loss": sum(map(_count_rows, examples))}
        return MicroBatches(examples, counts, tokens, _FLOPS_PER_WEIGHT * self._weights * tokens)

    def forward(self, batch: Any) -> dict[str, Term]:
        """Return the terms of the user's loss function.

        Its labels cannot be replaced by samples, so curvature comes from the true ones.
        """
        results = self._loss(self.model, batch)
        if not isinstance(results, Mapping):
            results = {"loss": results}
        if not isinstance(results.get("loss"), Tensor | tuple):
            raise InputError(
                "The loss function must return a tensor, or a dict with one as 'loss'."
            )
        return {name: _as_term(value, _count_rows(batch)) for name, value in results.items()}


class RepeatedBatches:
    """Any iterable of batches, gone through again each time that it ends.

    What it draws from torch's generator, a DataLoader's shuffle say, is seeded by the position,
    so a resumed run can read forward to the very batches that it would have got.
    """

    def __init__(self, batches: Iterable[Any], seed: int) -> None:
        self._batches = batches
        self._seed = seed
        self._iterator: Iterator[Any] = iter(())
        self._position = 0

    def per_epoch(self) -> int | None:
        """Return the number of batches, or None if they are a stream."""
        if not isinstance(self._batches, Sized):
            return None
        try:
            return len(self._batches)
        except TypeError:  # a DataLoader over a stream claims a length, then refuses
            return None

    def read(self, start: int, count: int) -> list[Any]:
        """Return `count` batches from position `start` of the endless series of epochs."""
        if start != self._position:
            self._seek(start)
        return [self._take_next() for _ in range(count)]

    def _seek(self, position: int) -> None:
        """Read forward to a position, from the start of its epoch or else of the stream."""
        self._iterator = iter(())
        self._position = 0
        if size := self.per_epoch():
            self._position = position - position % size
        while self._position < position:
            self._take_next()

    def _take_next(self) -> Any:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(hash((self._seed, self._position)))
            self._position += 1
            batch = next(self._iterator, _ENDED)
            if batch is _ENDED:
                torch.default_generator.manual_seed(hash((self._seed, self._position)))
                self._iterator = iter(self._batches)
                batch = next(self._iterator, _ENDED)
        if batch is _ENDED:
            raise InputError(
                "The batches are empty, or ran out before the budget did. Pass a filled list, a "
                "DataLoader or a generator that never ends."
            )
        return batch


def sized_batches(
    batches: Iterable[Any], limit: int | None, part: Part = "all"
) -> Iterator[tuple[Any, int]]:
    """Yield whole batches with their sizes, until `limit` examples are reached."""
    seen = 0
    for batch in islice(batches, PARTS[part].start, None, PARTS[part].step):
        yield batch, _count_rows(batch)
        seen += _count_rows(batch)
        if limit and seen >= limit:
            return


def _as_term(value: Any, rows: int) -> Term:
    """Return a term for a (total, count) pair, a mean over the rows, or a value for each item."""
    if isinstance(value, tuple):
        total, items = value
        return Term(torch.as_tensor(total).float(), items)
    value = torch.as_tensor(value)
    if value.ndim == 0:
        return Term(value.float() * rows, rows)
    return Term(value.float().sum(), value.numel(), value.detach())


def _first_tensor(batch: Any) -> Tensor | None:
    """Return the first tensor in a batch, however deep in dicts, tuples and lists."""
    if isinstance(batch, Tensor):
        return batch
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, tuple | list):
        for part in batch:
            if (tensor := _first_tensor(part)) is not None:
                return tensor
    return None


def _count_rows(batch: Any) -> int:
    tensor = _first_tensor(batch)
    if tensor is None or tensor.ndim == 0:
        return 1
    return len(tensor)


def _count_tokens(batch: Any) -> int:
    """Count the ids in a batch. A row of anything else counts as one token."""
    tensor = _first_tensor(batch)
    if tensor is None or tensor.is_floating_point():
        return _count_rows(batch)
    return tensor.numel()
