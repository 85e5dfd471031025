"""The memory that a run needs: at the least, to refuse a hopeless one, and at its peak."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from shoestring.budget.flops import block_weights
from shoestring.devices import CUDA, host_memory
from shoestring.distributed.device import DTYPES, Hardware
from shoestring.errors import InputError
from shoestring.objectives.base import objective_spec, text_tokens
from shoestring.optim.build import optimizer_spec
from shoestring.settings.architecture import Architecture
from shoestring.settings.keys import as_flat
from shoestring.settings.schema import Settings
from shoestring.settings.usage import recording

_BYTES_PER_ID = 32  # int64, in two prefetched blocks, the update's rows and its targets
_FULL_PASS = 2**16  # tokens. More would not make any GPU faster
_USABLE = 0.85  # of free memory. The rest is for fragmentation, and for the estimate's error
_PROCESS_BYTES = 1e9  # for Python, torch and a large tokenizer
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
    places = [("this machine", host_memory(), needs)]
    if not hardware.backend.shares_host_memory:
        on_gpu = hardware.backend.total_memory(hardware.device)
        places = [
            ("this machine", host_memory(), [need for need in needs if need.on_host]),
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
    optimizer, batch = settings.optimizer, settings.batch
    shards = hardware.group.world_size if settings.parallel.strategy == "fsdp" else 1
    per_weight = 8 / shards + 4 * optimizer_spec(optimizer).moments / hardware.group.world_size
    per_weight = 4 / shards if config.origin.lora else per_weight
    yield _Need(per_weight * _weights_in_blocks(config), "the blocks", _BLOCKS)

    per_entry = 4 / shards if optimizer.tables == "rows" else per_weight
    tables = 2 if config.head.predicts_tokens and not config.tied else 1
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


def micro_batch_for(
    settings: Settings,
    config: Architecture,
    free_bytes: float,
    *,
    precision: str,
    compiled: bool,
    processes: int = 1,
) -> int:
    """The rows of equal passes that fit on an accelerator, or 0 if not even one row does."""
    share = math.ceil(settings.batch.size / processes)
    passes = math.ceil(share / max(1, _FULL_PASS // settings.data.length))
    while True:
        rows = math.ceil(share / passes)
        peak = peak_memory(
            settings, config, rows, precision=precision, compiled=compiled, processes=processes
        )
        if peak <= _USABLE * free_bytes:
            return rows
        if rows == 1:
            return 0
        passes = max(passes + 1, math.ceil(passes * 1.25)) if share % 2 else 2 * passes


def peak_memory(
    settings: Settings,
    config: Architecture,
    rows: int,
    *,
    precision: str,
    compiled: bool,
    processes: int = 1,
) -> float:
    """The bytes of tensors on one accelerator, when a pass of that many rows reaches its loss."""
    with recording(None):
        length, size = settings.data.length, DTYPES[precision].itemsize
        targets = objective_spec(settings).targets_per_row(settings, length)
        matrices, head = _weights_in_blocks(config), config.vocab_size * config.table_width
        tables = (
            head
            * (2 if config.head.predicts_tokens and not config.tied else 1)
            * (1.5 if config.spelling else 1)
        )
        shards = processes if settings.parallel.strategy == "fsdp" else 1
        moments = optimizer_spec(settings.optimizer).moments
        state = (8 * (matrices + tables) + 4 * moments * matrices + 8 * tables) / shards
        state += 4 * (matrices + tables) * _extra_copies(settings, shards)
        if config.origin.lora:  # each pass keeps a copy of the frozen weights in its own precision
            state = (4 / shards + size % 4) * (matrices + tables)
            if config.origin.lora.get(
                "tokens"
            ):  # peft copies a table for them, and takes its gradient
                state += 8 * tables
        per_token = (12 + 5 * size if compiled else 16 + 8 * size) * config.width
        per_token += (3 if compiled else 4) * size * config.feed_forward
        kept = 2 if settings.parallel.recompute else config.layers
        tokens = rows * (length * kept + targets * config.decoder_layers)
        logits = rows * targets * config.vocab_size * config.head.predicts_tokens
        if config.origin.holds_logits:
            return state + per_token * tokens + logits * (size + 12)
        logits = min(logits, CUDA.logits_per_chunk)
        return state + per_token * tokens + logits * (2 * size if compiled else size + 8)


def run_memory(settings: Settings, config: Architecture, hardware: Hardware) -> float:
    """Return `peak_memory` at the run's own micro-batch and, on a CPU, that of the process."""
    processes = hardware.group.world_size
    rows = min(settings.batch.micro, math.ceil(settings.batch.size / processes))
    compiled = settings.compile == "true"
    tensors = peak_memory(
        settings, config, rows, precision=hardware.precision, compiled=compiled, processes=processes
    )
    return tensors if hardware.is_accelerator else tensors + _PROCESS_BYTES


def _extra_copies(settings: Settings, shards: int) -> float:
    """Count the copies of the weights that one process holds for teachers and for a mean."""
    if settings.schedule.average:
        return settings.schedule.teachers + 1 / shards
    return settings.schedule.teachers


def _weights_in_blocks(config: Architecture) -> int:
    layers = 1 if config.shared_blocks else config.layers + config.decoder_layers
    return layers * block_weights(config) + (
        config.origin.stock["idle_weights"] if config.origin.stock else 0
    )
