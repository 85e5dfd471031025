"""Tensors that FSDP may have sharded into DTensors. Plain ones pass through unchanged."""

import math
from typing import TYPE_CHECKING, Any, TypeGuard

from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_sharded(value: object) -> TypeGuard["DTensor"]:
    return hasattr(value, "full_tensor")  # importing DTensor takes a second


def local(tensor: Tensor) -> Tensor:
    """Return this process's shard of a tensor, detached."""
    tensor = tensor.detach()
    if is_sharded(tensor):
        return tensor.to_local()
    return tensor


def full_tensor(value: Any) -> Any:
    """Return a tensor whole and detached, or any other value as it is. All processes must call."""
    if not isinstance(value, Tensor):
        return value
    value = value.detach()
    if is_sharded(value):
        return value.full_tensor()
    return value


def row_shards(full: Tensor, processes: int) -> list[Tensor]:
    """Return a view of the rows that FSDP gives each process. The last ones may be empty."""
    rows = math.ceil(len(full) / processes)
    return [full[rank * rows : (rank + 1) * rows] for rank in range(processes)]


def shard_like(weight: Tensor | None, value: Any) -> Any:
    """Shard a full tensor of that weight's shape as the weight is."""
    if not is_sharded(weight) or not isinstance(value, Tensor) or value.shape != weight.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
