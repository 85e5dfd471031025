"""ZeRO-1: each weight goes to one process, which keeps its state and steps it whole.

So any optimizer, however it uses norms or products, does on shards what it does alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from shoestring.distributed.dtensor import is_sharded, local
from shoestring.distributed.group import ProcessGroup


class ShardedOptimizer:
    """It takes all but this process's weights out of the optimizer."""

    def __init__(self, optimizer: Optimizer, group: ProcessGroup) -> None:
        self._group = group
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
        """Inside, the optimizer has whole weights and gradients. Afterwards all have its result."""
        owned = [[w for w in each if every_weight or w.grad is not None] for each in self._owned]
        if not any(is_sharded(weight) for each in owned for weight in each):
            yield
            self._broadcast(owned)
            return
        mine = [self.owned_params[weight] for weight in owned[self._group.rank]]
        for param, weight in zip(mine, self._gather(owned), strict=True):
            param.data = weight
        if not every_weight:
            gradients = self._gather([[weight.grad for weight in each] for each in owned])
            for param, gradient in zip(mine, gradients, strict=True):
                param.grad = gradient
        yield
        self._scatter(owned, mine)
        for param in mine:
            param.grad, param.data = None, param.new_empty(0)

    def _broadcast(self, owned: list[list[Tensor]]) -> None:
        for rank, weights in enumerate(owned):
            if weights:
                flat = _flat([*map(local, weights)], weights[0])
                dist.broadcast(flat, rank)
                _fill([*map(local, weights)], flat)

    def _gather(self, owned: list[list[Tensor]]) -> list[Tensor]:
        """This process's tensors, whole, from everyone's shards of them."""
        full = [local(each).new_empty(each.shape) for each in owned[self._group.rank]]
        _exchange([[*map(local, each)] for each in owned], self._as_shards(full))
        return full

    def _scatter(self, owned: list[list[Tensor]], full: list[Tensor]) -> None:
        _exchange(self._as_shards([*map(local, full)]), [[*map(local, each)] for each in owned])

    def _as_shards(self, full: list[Tensor]) -> list[list[Tensor]]:
        """For each process, views of the rows that FSDP gives it."""
        rows = [-(-len(each) // self._group.world_size) for each in full]
        return [
            [each[rank * n : (rank + 1) * n] for each, n in zip(full, rows, strict=True)]
            for rank in range(self._group.world_size)
        ]


def _exchange(outgoing: list[list[Tensor]], incoming: list[list[Tensor]]) -> None:
    """Send each process its list, and fill in the lists from each, in one call."""
    sources, targets = ([t for each in side for t in each] for side in (outgoing, incoming))
    sent, received = (
        [sum(map(Tensor.numel, each)) for each in side] for side in (outgoing, incoming)
    )
    flat = _flat(sources, [*sources, *targets][0])
    result = flat.new_empty(sum(received))
    dist.all_to_all_single(result, flat, received, sent)
    _fill(targets, result)


def _flat(tensors: list[Tensor], like: Tensor) -> Tensor:
    return torch.cat([like.new_empty(0), *(tensor.flatten() for tensor in tensors)])


def _fill(tensors: list[Tensor], flat: Tensor) -> None:
    parts = flat.split([*map(Tensor.numel, tensors)]) if tensors else ()
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.view_as(tensor))
