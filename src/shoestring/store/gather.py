"""Bringing sharded state to the main process, through the hosts and with no device memory."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoestring.distributed.dtensor import is_sharded, local, row_shards
from shoestring.distributed.group import ProcessGroup
from shoestring.store.checkpoints import join, split


def gather(state: Any, group: ProcessGroup, everywhere: bool = False) -> list[Any]:
    """Each process's state. Unless `everywhere`, all but the main one get only their own."""
    own: dict[str, Tensor] = {}
    outline, states = split(state, own), []
    layouts = group.all_gather((outline, {name: (t.shape, t.dtype) for name, t in own.items()}))
    for rank, (outline, layout) in enumerate(layouts):
        if rank == group.rank:
            tensors = {name: tensor.cpu().contiguous() for name, tensor in own.items()}
        elif everywhere or group.is_main:
            tensors = {name: torch.empty(size, dtype=kind) for name, (size, kind) in layout.items()}
        else:
            continue
        for tensor in tensors.values():
            _send(tensor, rank, group, everywhere)
        states.append(join(outline, tensors))
    return states


def unshard(state: Any, group: ProcessGroup, everywhere: bool = False) -> Any:
    """With FSDP's tensors whole. Unless `everywhere`, all but the main process keep shards."""
    tensors: dict[str, Tensor] = {}
    outline = split(state, tensors)
    sharded = {name: tensor for name, tensor in tensors.items() if is_sharded(tensor)}
    for name, tensor in sharded.items():
        whole = torch.empty(tensor.shape, dtype=tensor.dtype)
        shards = row_shards(whole, group.world_size)
        shards[group.rank].copy_(local(tensor))
        for rank, shard in enumerate(shards):
            _send(shard, rank, group, everywhere)
        tensors[name] = whole if everywhere or group.is_main else shards[group.rank].clone()
    return join(outline, tensors) if sharded else state


def _send(tensor: Tensor, source: int, group: ProcessGroup, everywhere: bool) -> None:
    if not tensor.numel():
        return
    if everywhere:
        dist.broadcast(tensor, source)
    elif source and group.rank == source:
        dist.send(tensor, 0)
    elif source and group.is_main:
        dist.recv(tensor, source)
