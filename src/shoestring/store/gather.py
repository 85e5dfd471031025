"""Bringing sharded state to the main process, through the hosts and with no device memory."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoestring.distributed.dtensor import is_sharded, local, row_shards
from shoestring.distributed.group import ProcessGroup
from shoestring.store.checkpoints import extract_tensors, insert_tensors


def gather(state: Any, group: ProcessGroup, everywhere: bool = False) -> list[Any]:
    """Return each process's state. Unless `everywhere`, all but the main one get only their own."""
    own: dict[str, Tensor] = {}
    own_outline = extract_tensors(state, own)
    own_layout = {name: (tensor.shape, tensor.dtype) for name, tensor in own.items()}
    states = []
    for rank, (outline, layout) in enumerate(group.all_gather((own_outline, own_layout))):
        if rank == group.rank:
            tensors = {name: tensor.cpu().contiguous() for name, tensor in own.items()}
        elif everywhere or group.is_main:
            tensors = {name: torch.empty(size, dtype=kind) for name, (size, kind) in layout.items()}
        else:
            continue
        for tensor in tensors.values():
            _send(tensor, rank, group, everywhere)
        states.append(insert_tensors(outline, tensors))
    return states


def unshard(state: Any, group: ProcessGroup, everywhere: bool = False) -> Any:
    """Return the state with FSDP's tensors whole: in the main process only, unless `everywhere`."""
    tensors: dict[str, Tensor] = {}
    outline = extract_tensors(state, tensors)
    sharded = {name: tensor for name, tensor in tensors.items() if is_sharded(tensor)}
    if not sharded:
        return state
    for name, tensor in sharded.items():
        whole = torch.empty(tensor.shape, dtype=tensor.dtype)
        shards = row_shards(whole, group.world_size)
        shards[group.rank].copy_(local(tensor))
        for rank, shard in enumerate(shards):
            _send(shard, rank, group, everywhere)
        if everywhere or group.is_main:
            tensors[name] = whole
        else:
            tensors[name] = shards[group.rank].clone()
    return insert_tensors(outline, tensors)


def _send(tensor: Tensor, source: int, group: ProcessGroup, everywhere: bool) -> None:
    """Copy a tensor in place from the process `source` to the main one, or to all."""
    if not tensor.numel():
        return
    if everywhere:
        dist.broadcast(tensor, source)
    elif source and group.rank == source:
        dist.send(tensor, 0)
    elif source and group.is_main:
        dist.recv(tensor, source)
