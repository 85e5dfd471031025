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


class CustomModule(TrainModule):
    """Here an example, to the loop, is one of the user's batches."""

    def __init__(self, model: Any, loss: LossFunction) -> None:
        super().__init__(model)
        self._loss = loss
        self._weights = sum(parameter.numel() for parameter in model.parameters())

    def blocks(self) -> Sequence[nn.Module]:
        return ()

    def active_layers(self) -> None:
        return None

    def use_sparse_gradients(self) -> None:
        """That is the user's to choose."""

    def collate(self, examples: Sequence[Any], plan: UpdatePlan) -> MicroBatches:
        tokens = sum(map(_tokens, examples))
        # Only the loss function knows the true count; the update corrects this guess.
        counts = {"loss": sum(map(_rows, examples))}
        return MicroBatches(examples, counts, tokens, 6.0 * self._weights * tokens)

    def forward(self, batch: Any) -> dict[str, Term]:
        """A stranger's labels cannot be replaced, so curvature comes from the true ones."""
        results = self._loss(self.model, batch)
        if not isinstance(results, Mapping):
            results = {"loss": results}
        if not isinstance(results.get("loss"), Tensor | tuple):
            raise InputError(
                "The loss function must return a tensor, or a dict with one as 'loss'."
            )
        return {name: _as_term(value, _rows(batch)) for name, value in results.items()}


class RepeatedBatches:
    """Any iterable of batches, gone through again each time that it ends.

    What it draws from torch's generator, a DataLoader's shuffle say, is seeded by the position,
    so a resumed run can read forward to the very batches that it would have got.
    """

    def __init__(self, batches: Iterable[Any], seed: int) -> None:
        self._batches, self._seed = batches, seed
        self._iterator: Iterator[Any] = iter(())
        self._position = 0

    def per_epoch(self) -> int | None:
        try:
            return len(self._batches) if isinstance(self._batches, Sized) else None
        except TypeError:  # a DataLoader over a stream claims a length, then refuses
            return None

    def read(self, start: int, count: int) -> list[Any]:
        if start != self._position:
            size = self.per_epoch()
            self._position, self._iterator = start - start % size if size else 0, iter(())
            while self._position < start:
                self._next()
        return [self._next() for _ in range(count)]

    def _next(self) -> Any:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(hash((self._seed, self._position)))
            self._position += 1
            for batch in self._iterator:
                return batch
            torch.default_generator.manual_seed(hash((self._seed, self._position)))
            self._iterator = iter(self._batches)
            for batch in self._iterator:
                return batch
        raise InputError(
            "The batches are empty, or ran out before the budget did. Pass a filled list, a "
            "DataLoader or a generator that never ends."
        )


def sized_batches(
    batches: Iterable[Any], limit: int | None, part: Part = "all"
) -> Iterator[tuple[Any, int]]:
    """Whole batches with their sizes, until `limit` examples are reached."""
    seen = 0
    for batch in islice(batches, PARTS[part].start, None, PARTS[part].step):
        yield batch, _rows(batch)
        seen += _rows(batch)
        if limit and seen >= limit:
            return


def _as_term(value: Any, rows: int) -> Term:
    if isinstance(value, tuple):
        total, items = value
        return Term(torch.as_tensor(total).float(), items)
    value = torch.as_tensor(value)
    if value.ndim == 0:
        return Term(value.float() * rows, rows)
    return Term(value.float().sum(), value.numel(), value.detach())


def _first_tensor(batch: Any) -> Tensor | None:
    if isinstance(batch, Tensor):
        return batch
    parts = batch.values() if isinstance(batch, Mapping) else batch
    if not isinstance(batch, Mapping | tuple | list):
        return None
    return next((found for found in map(_first_tensor, parts) if found is not None), None)


def _rows(batch: Any) -> int:
    tensor = _first_tensor(batch)
    return len(tensor) if tensor is not None and tensor.ndim else 1


def _tokens(batch: Any) -> int:
    """Ids count one each; a row of anything else counts as one."""
    tensor = _first_tensor(batch)
    return _rows(batch) if tensor is None or tensor.is_floating_point() else tensor.numel()
