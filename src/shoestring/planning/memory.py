"""The memory that a run needs at the least, so that a hopeless one is refused before it starts."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from shoestring.budget.flops import block_weights
from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.objectives.base import text_tokens
from shoestring.optim.build import optimizer_spec
from shoestring.settings.architecture import Architecture
from shoestring.settings.keys import as_flat
from shoestring.settings.schema import Settings
from shoestring.settings.usage import recording

# Float32 tensors kept for each weight. An optimizer that is not listed may keep none.
_BYTES_PER_ID = 32  # int64, in two prefetched blocks, the update's rows and its targets
_BLOCKS = "model.width model.layers model.feed_forward model.heads model.head_width"


class _Need(NamedTuple):
    size: float  # in bytes
    purpose: str
    keys: str  # of the settings that decide it
    on_host: bool = False


def require_memory(settings: Settings, config: Architecture, hardware: Hardware) -> None:
    if problem := memory_shortage(settings, config, hardware):
        raise InputError(problem)


def memory_shortage(settings: Settings, config: Architecture, hardware: Hardware) -> str | None:
    """Why the run cannot fit, even one row at a time. None does not promise that it will."""
    with recording(None):  # weighing a setting is not using it
        needs = [*_needs(settings, config, hardware)]
    places = [("this machine", _host_memory(), needs)]
    if hardware.device.type == "cuda":
        on_gpu = torch.cuda.get_device_properties(hardware.device).total_memory
        places = [
            ("this machine", _host_memory(), [need for need in needs if need.on_host]),
            ("the GPU", on_gpu, [need for need in needs if not need.on_host]),
        ]
    for place, capacity, held in places:
        if (total := sum(need.size for need in held)) > capacity:
            largest, flat = max(held), as_flat(settings)
            named = ", ".join(f"{key}={flat[key]}" for key in largest.keys.split() if flat[key])
            return (
                f"Training needs at least {total / 1e9:,.1f} GB of memory, most of all "
                f"for {largest.purpose}, and {place} allows {capacity / 1e9:,.1f} GB. "
                f"Lower one of {named}."
            )
    return None


def _needs(settings: Settings, config: Architecture, hardware: Hardware) -> Iterator[_Need]:
    optimizer, batch, layers = (
        settings.optimizer,
        settings.batch,
        config.layers + config.decoder_layers,
    )
    shards = hardware.group.world_size if settings.parallel.strategy == "fsdp" else 1
    per_weight = 8 / shards + 4 * optimizer_spec(optimizer).moments / hardware.group.world_size
    blocks = block_weights(config) * (1 if config.shared_blocks else layers)
    yield _Need(per_weight * blocks, "the blocks", _BLOCKS)

    per_entry = 4 / shards if optimizer.tables == "rows" else per_weight
    tables = 2 if config.token_head and not config.tied else 1
    entries = config.vocab_size * config.table_width * tables
    entries += config.width * (config.embedding_width or 0)
    keys = "data.vocab_size model.width model.embedding_width"
    yield _Need(per_entry * entries, "the token tables", keys)
    pairs = config.pair_rows * config.table_width
    yield _Need(per_entry * pairs, "the table of pairs", "model.pair_rows model.width")
    if config.positions == "learned":
        keys = "model.positions data.length model.width"
        yield _Need(per_entry * config.length * config.table_width, "the table of positions", keys)

    rows = batch.size * (settings.selection.pool if settings.selection.policy == "rho" else 1)
    if table := batch.accumulation:
        rows *= max(parts for _, parts in table) / table[-1][1]
    if settings.task.name:  # an example may be far shorter than data.length
        yield _Need(rows * 2 * _BYTES_PER_ID, "an update's rows", "batch.size", on_host=True)
        return
    keys = "batch.size data.length batch.accumulation"
    yield _Need(rows * text_tokens(settings) * _BYTES_PER_ID, "an update's rows", keys, True)
    channels = 4 * config.width + sum(config.attention_sizes) + 2 * config.feed_forward
    kept = 1 if settings.parallel.recompute else config.layers
    activations = hardware.dtype.itemsize * settings.data.length * channels * kept
    yield _Need(activations, "one row's activations", f"data.length {_BLOCKS}")


def _host_memory() -> float:
    """The machine's, or less under a container's limit or `ulimit -v`."""
    if sys.platform == "win32":
        return math.inf  # it does not overcommit, so an allocation fails at once
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(cap)
    with suppress(OSError, ValueError):  # no such file, or "max"
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text(encoding="ascii")))
    return min(limits)
