"""Tensors that may be sharded. Plain ones pass through unchanged."""

from typing import Any

from torch import Tensor


def is_sharded(value: Any) -> bool:
    return hasattr(value, "full_tensor")  # importing its class takes a second


def local(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def whole(value: Any) -> Any:
    """Every process has to ask."""
    if not isinstance(value, Tensor):
        return value
    held: Any = value.detach()
    return held.full_tensor() if is_sharded(held) else held


def like(weight: Any, value: Any) -> Any:
    """A whole tensor of that weight's shape, as the weight is sharded."""
    if not is_sharded(weight) or not isinstance(value, Tensor) or value.shape != weight.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
