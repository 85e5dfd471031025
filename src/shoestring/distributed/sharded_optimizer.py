"""ZeRO-1: each weight goes to one process, which keeps its state and steps it whole.

So any optimizer, however it uses norms or products, does on shards what it does alone.
"""

from collections.abc import Iterator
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
    """It takes all but this process's weights out of the optimizer."""

    def __init__(self, optimizer: Optimizer, group: ProcessGroup) -> None:
        self._group = group
        self._broadcasts: list[Any] = []
        self._owned: list[list[Any]] = [[] for _ in range(group.world_size)]
        weights = [weight for each in optimizer.param_groups for weight in each["params"]]
        for weight in sorted(weights, key=Tensor.numel, reverse=True):
            min(self._owned, key=lambda owned: sum(map(Tensor.numel, owned))).append(weight)
        # What the optimizer steps for each weight. Under FSDP it is filled only during a step.
        self.owned_params: dict[Tensor, Tensor] = {
            weight: nn.Parameter(local(weight).new_empty(0)) if is_sharded(weight) else weight
            for weight in self._owned[group.rank]
        }
        for each in optimizer.param_groups:
            each["params"] = [
                self.owned_params[w] for w in each["params"] if w in self.owned_params
            ]

    @contextmanager
    def stepping(self, every_weight: bool = False) -> Iterator[None]:
        """Inside, the optimizer has whole weights and gradients. After `wait`, all have them."""
        owned = [[w for w in each if every_weight or w.grad is not None] for each in self._owned]
        if any(is_sharded(weight) for each in owned for weight in each):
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
        while self._broadcasts:
            self._broadcasts.pop().wait()

    @contextmanager
    def _gathered(self, owned: list[list[Any]], with_gradients: bool) -> Iterator[None]:
        """Under FSDP: from everyone's shards to this process's whole weights, and back."""
        shards, mine = [[*map(local, each)] for each in owned], owned[self._group.rank]
        sizes = [sum(map(Tensor.numel, tensors)) for tensors in (chain(*shards), mine)]
        with sharing_shortage(self._group):
            buffers = next(chain(*shards)).new_empty(2, max(sizes))
            weights = [local(each).new_empty(each.shape) for each in mine]
            gradients = [torch.empty_like(each) for each in weights if with_gradients]
        _exchange(shards, self._as_shards(weights), buffers)
        if with_gradients:
            theirs = [[local(weight.grad) for weight in each] for each in owned]
            _exchange(theirs, self._as_shards(gradients), buffers)
        params = [self.owned_params[weight] for weight in mine]
        for param, weight, gradient in zip_longest(params, weights, gradients):
            param.data, param.grad = weight, gradient
        yield
        _exchange(self._as_shards([*map(local, params)]), shards, buffers)
        for param in params:
            param.grad, param.data = None, param.new_empty(0)

    def _as_shards(self, full: list[Tensor]) -> list[list[Tensor]]:
        """For each process, its rows of each."""
        size = self._group.world_size
        shards = [row_shards(each, size) for each in full]
        return [[each[rank] for each in shards] for rank in range(size)]


def _exchange(outgoing: list[list[Tensor]], incoming: list[list[Tensor]], buffers: Tensor) -> None:
    """Send each process its list, and fill in the lists from each, in one call."""
    sent, received = (
        [sum(map(Tensor.numel, each)) for each in side] for side in (outgoing, incoming)
    )
    flat, result = buffers[0, : sum(sent)], buffers[1, : sum(received)]
    for tensor, place in _places(outgoing, flat):
        place.copy_(tensor)
    dist.all_to_all_single(result, flat, received, sent)
    for tensor, place in _places(incoming, result):
        tensor.copy_(place)


def _places(lists: list[list[Tensor]], flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor, and the part of `flat` that stands for it."""
    start = 0
    for tensor in chain(*lists):
        yield tensor, flat[start : start + tensor.numel()].view_as(tensor)
        start += tensor.numel()
