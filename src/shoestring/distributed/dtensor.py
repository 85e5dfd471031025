"""Tensors that FSDP may have sharded into DTensors. Plain ones pass through unchanged."""

from typing import TYPE_CHECKING, Any, TypeGuard

from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_sharded(value: object) -> TypeGuard["DTensor"]:
    return hasattr(value, "full_tensor")  # importing DTensor takes a second


def local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if is_sharded(tensor) else tensor


def full_tensor(value: Any) -> Any:
    """A collective. What is not a tensor passes through."""
    if not isinstance(value, Tensor):
        return value
    value = value.detach()
    return value.full_tensor() if is_sharded(value) else value


def row_shards(full: Tensor, processes: int) -> list[Tensor]:
    """For each process, a view of the rows that FSDP gives it. The last ones may be empty."""
    rows = -(-len(full) // processes)
    return [full[rank * rows : (rank + 1) * rows] for rank in range(processes)]


def shard_like(weight: Tensor | None, value: Any) -> Any:
    """Shard a full tensor of that weight's shape as the weight is."""
    if not is_sharded(weight) or not isinstance(value, Tensor) or value.shape != weight.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
