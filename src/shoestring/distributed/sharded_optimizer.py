"""ZeRO-1: each weight goes to one process, which keeps its state and steps it whole.

So any optimizer, however it uses norms or products, does on shards what it does alone.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from shoestring.distributed.dtensor import is_sharded, local, row_shards
from shoestring.distributed.group import ProcessGroup
from shoestring.distributed.out_of_memory import sharing_shortage


class ShardedOptimizer:
    """Leaves an optimizer only this process's weights, and exchanges them around each step."""

    def __init__(self, optimizer: Optimizer, group: ProcessGroup) -> None:
        self._group = group
        self._broadcasts: list[Any] = []
        self._owned: list[list[Any]] = [[] for _ in range(group.world_size)]  # by rank
        weights = [weight for each in optimizer.param_groups for weight in each["params"]]
        for weight in sorted(weights, key=Tensor.numel, reverse=True):
            lightest = min(self._owned, key=_count_elements)
            lightest.append(weight)
        # What the optimizer steps for each weight. Under FSDP it is filled only during a step.
        self.owned_params: dict[Tensor, Tensor] = {}
        for weight in self._owned[group.rank]:
            if is_sharded(weight):
                self.owned_params[weight] = nn.Parameter(local(weight).new_empty(0))
            else:
                self.owned_params[weight] = weight
        for each in optimizer.param_groups:
            each["params"] = [
                self.owned_params[w] for w in each["params"] if w in self.owned_params
            ]

    @contextmanager
    def stepping(self, every_weight: bool = False) -> Iterator[None]:
        """Give the optimizer whole weights and gradients. After `wait`, all have its results."""
        owned = [[w for w in each if every_weight or w.grad is not None] for each in self._owned]
        if any(is_sharded(weight) for weight in chain(*owned)):
            with self._gathered(owned, with_gradients=not every_weight):
                yield
            return
        yield
        # In place, so they take no memory, and beside the steps of the other optimizers.
        self._broadcasts += [
            dist.broadcast(local(weight), rank, async_op=True)
            for rank, weights in enumerate(owned)
            for weight in weights
        ]

    def wait(self) -> None:
        """Wait until every process has the weights that the others stepped."""
        while self._broadcasts:
            self._broadcasts.pop().wait()

    @contextmanager
    def _gathered(self, owned: list[list[Any]], with_gradients: bool) -> Iterator[None]:
        """Gather this process's weights from FSDP's shards, and scatter them back afterwards."""
        shards = [[local(weight) for weight in each] for each in owned]
        mine = owned[self._group.rank]
        size = max(_count_elements(chain(*shards)), _count_elements(mine))
        with sharing_shortage(self._group):
            buffers = next(chain(*shards)).new_empty(2, size)  # to send from, and to receive in
            weights = [local(each).new_empty(each.shape) for each in mine]
            gradients = [torch.empty_like(each) for each in weights if with_gradients]
        _exchange(shards, self._split_by_process(weights), buffers)
        if with_gradients:
            gradient_shards = [[local(weight.grad) for weight in each] for each in owned]
            _exchange(gradient_shards, self._split_by_process(gradients), buffers)
        params = [self.owned_params[weight] for weight in mine]
        for param, weight, gradient in zip_longest(params, weights, gradients):
            param.data = weight
            param.grad = gradient
        yield
        _exchange(self._split_by_process([local(param) for param in params]), shards, buffers)
        for param in params:
            param.grad = None
            param.data = param.new_empty(0)

    def _split_by_process(self, tensors: list[Tensor]) -> list[list[Tensor]]:
        """Return, for each process, views of its rows of every tensor."""
        size = self._group.world_size
        shards = [row_shards(each, size) for each in tensors]
        return [[each[rank] for each in shards] for rank in range(size)]


def _count_elements(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _exchange(outgoing: list[list[Tensor]], incoming: list[list[Tensor]], buffers: Tensor) -> None:
    """Send each process its list, and fill in the lists from each, in one call."""
    sent = [_count_elements(each) for each in outgoing]
    received = [_count_elements(each) for each in incoming]
    flat = buffers[0, : sum(sent)]
    result = buffers[1, : sum(received)]
    for tensor, place in _places(outgoing, flat):
        place.copy_(tensor)
    dist.all_to_all_single(result, flat, received, sent)
    for tensor, place in _places(incoming, result):
        tensor.copy_(place)


def _places(lists: list[list[Tensor]], flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each tensor with the part of `flat` that stands for it."""
    start = 0
    for tensor in chain(*lists):
        yield tensor, flat[start : start + tensor.numel()].view_as(tensor)
        start += tensor.numel()
