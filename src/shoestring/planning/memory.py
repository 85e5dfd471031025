"""The memory that a run needs: at the least, to refuse a hopeless one, and at its peak."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from shoestring.budget.flops import block_weights
from shoestring.devices import BACKENDS, CUDA, host_memory
from shoestring.distributed.device import DTYPES, Hardware
from shoestring.errors import InputError
from shoestring.objectives.base import objective_spec, text_tokens
from shoestring.optim.build import optimizer_spec
from shoestring.settings.architecture import Architecture
from shoestring.settings.keys import as_flat
from shoestring.settings.schema import Settings

_USABLE_SHARE = 0.85  # of free memory. The rest is for fragmentation, and for the estimate's error
_FLOAT_BYTES = 4  # of a weight, a gradient or a moment
_ADAM_MOMENTS = 2
_BYTES_PER_ID = 32  # int64, in two prefetched blocks, the update's rows and its targets
_FULL_PASS = 2**16  # tokens. More would not make any GPU faster
_PROCESS_BYTES = 1e9  # for Python, torch and a large tokenizer
_BLOCK_KEYS = "model.width model.layers model.feed_forward model.heads model.head_width"


class _Need(NamedTuple):
    """A part of the least memory that a run needs."""

    size: float  # in bytes
    purpose: str
    keys: str  # of the settings that decide it, with spaces between
    on_host: bool = False


def count_bytes_per_weight(moments: float, has_lora: bool = False) -> float:
    """Return the bytes of a weight, its gradient and its moments. A frozen one has neither."""
    if has_lora:
        return _FLOAT_BYTES
    return _FLOAT_BYTES * (2 + moments)


def count_shards(settings: Settings, processes: int) -> int:
    """Return the number of processes among which the weights are split."""
    if settings.parallel.strategy == "fsdp":
        return processes
    return 1


def count_block_weights(config: Architecture) -> int:
    """Return the weights of all blocks, with those of experts that a token does not visit."""
    blocks = config.layers + config.decoder_layers
    if config.shared_blocks:
        blocks = 1
    weights = blocks * block_weights(config)
    if config.origin.stock:
        weights += config.origin.stock["idle_weights"]
    return weights


def _count_table_weights(config: Architecture) -> int:
    """Return the weights of the embedding and, where it is a table of its own, of the head."""
    one_table = config.vocab_size * config.table_width
    if config.head.predicts_tokens and not config.tied:
        return 2 * one_table
    return one_table


def require_memory(settings: Settings, config: Architecture, hardware: Hardware) -> None:
    """Refuse a run that cannot fit, even one row at a time."""
    if shortage := describe_shortage(settings, config, hardware):
        raise InputError(shortage)


def describe_shortage(settings: Settings, config: Architecture, hardware: Hardware) -> str | None:
    """Say why the run cannot fit, even one row at a time. None does not promise that it will."""
    needs = [
        *_list_weight_needs(settings, config, hardware.group.world_size),
        *_list_row_needs(settings, config, hardware),
    ]
    if hardware.backend.shares_host_memory:
        return _compare_with_capacity(settings, needs, "this machine", host_memory())
    on_host = [need for need in needs if need.on_host]
    if shortage := _compare_with_capacity(settings, on_host, "this machine", host_memory()):
        return shortage
    on_gpu = [need for need in needs if not need.on_host]
    capacity = hardware.backend.total_memory(hardware.device)
    return _compare_with_capacity(settings, on_gpu, "the GPU", capacity)


def _compare_with_capacity(
    settings: Settings, needs: list[_Need], place: str, capacity: float
) -> str | None:
    """Return a message that names the largest need, if together they exceed the capacity."""
    total = sum(need.size for need in needs)
    if total <= capacity:
        return None
    largest = max(needs)
    values = as_flat(settings)
    named = ", ".join(f"{key}={values[key]}" for key in largest.keys.split() if values[key])
    return (
        f"Training needs at least {total / 1e9:,.1f} GB of memory, most of all "
        f"for {largest.purpose}, and {place} allows {capacity / 1e9:,.1f} GB. "
        f"Lower one of {named}."
    )


def _list_weight_needs(settings: Settings, config: Architecture, processes: int) -> Iterator[_Need]:
    shards = count_shards(settings, processes)
    # The optimizer's state is split among all processes, even where the weights are not.
    moments = optimizer_spec(settings.optimizer).moments * shards / processes
    per_weight = count_bytes_per_weight(moments, bool(config.origin.lora)) / shards
    per_block_weight = per_weight / 2 if config.origin.is_narrow else per_weight
    yield _Need(per_block_weight * count_block_weights(config), "the blocks", _BLOCK_KEYS)

    per_entry = per_weight
    if settings.optimizer.tables == "rows":  # only the rows in use have gradients and state
        per_entry = _FLOAT_BYTES / shards
    entries = _count_table_weights(config) + config.width * (config.embedding_width or 0)
    keys = "data.vocab_size model.width model.embedding_width"
    yield _Need(per_entry * entries, "the token tables", keys)
    pairs = config.pair_rows * config.table_width
    yield _Need(per_entry * pairs, "the table of pairs", "model.pair_rows model.width")
    if config.positions == "learned":
        keys = "model.positions data.length model.width"
        yield _Need(per_entry * config.length * config.table_width, "the table of positions", keys)


def _list_row_needs(
    settings: Settings, config: Architecture, hardware: Hardware
) -> Iterator[_Need]:
    rows: float = settings.batch.size
    if settings.selection.policy == "rho":
        rows *= settings.selection.pool
    if settings.batch.accumulation:
        parts = [count for _, count in settings.batch.accumulation]
        rows *= max(parts) / parts[-1]
    if settings.task.name:  # an example may be far shorter than data.length
        yield _Need(rows * 2 * _BYTES_PER_ID, "an update's rows", "batch.size", on_host=True)
        return
    ids = rows * text_tokens(settings)
    keys = "batch.size data.length batch.accumulation"
    yield _Need(ids * _BYTES_PER_ID, "an update's rows", keys, on_host=True)
    channels = 4 * config.width + sum(config.attention_sizes) + 2 * config.feed_forward
    kept_layers = 1 if settings.parallel.recompute else config.layers
    activations = hardware.dtype.itemsize * settings.data.length * channels * kept_layers
    yield _Need(activations, "one row's activations", f"data.length {_BLOCK_KEYS}")


def count_fitting_rows(
    settings: Settings,
    config: Architecture,
    free_bytes: float,
    *,
    precision: str,
    compiled: bool,
    processes: int = 1,
) -> int:
    """Return the rows of equal passes that fit on an accelerator, or 0 if not even one row does."""
    own_rows = math.ceil(settings.batch.size / processes)
    passes = math.ceil(own_rows / max(1, _FULL_PASS // settings.data.length))
    while True:
        rows = math.ceil(own_rows / passes)
        peak = peak_memory(
            settings, config, rows, precision=precision, compiled=compiled, processes=processes
        )
        if peak <= _USABLE_SHARE * free_bytes:
            return rows
        if rows == 1:
            return 0
        if own_rows % 2 == 0:
            passes *= 2
        else:
            passes = max(passes + 1, math.ceil(passes * 1.25))


def peak_memory(
    settings: Settings,
    config: Architecture,
    rows: int,
    *,
    precision: str,
    compiled: bool,
    processes: int = 1,
) -> float:
    """Return the bytes of tensors on one accelerator, when a pass of `rows` reaches its loss."""
    item_size = DTYPES[precision].itemsize
    targets = objective_spec(settings).targets_per_row(settings, settings.data.length)
    kept_layers = 2 if settings.parallel.recompute else config.layers
    tokens = rows * (settings.data.length * kept_layers + targets * config.decoder_layers)
    return (
        _count_state_bytes(settings, config, item_size, count_shards(settings, processes))
        + _count_activation_bytes(config, item_size, compiled) * tokens
        + _count_score_bytes(settings, config, rows, kept_layers, item_size)
        + _count_logit_bytes(config, rows * targets, item_size, compiled)
    )


def _count_state_bytes(
    settings: Settings, config: Architecture, item_size: int, shards: int
) -> float:
    """Return the bytes of one process's weights, gradients, optimizer state and further copies."""
    matrices = count_block_weights(config)
    tables: float = _count_table_weights(config)
    if config.spelling:  # with their subwords' rows
        tables *= 1.5
    if lora := config.origin.lora:
        per_weight = _FLOAT_BYTES / shards
        if item_size < _FLOAT_BYTES:  # each pass keeps a copy of the frozen weights in its own type
            per_weight += item_size
        state = per_weight * (matrices + tables)
        if lora.get("tokens"):  # peft copies a table for them, and takes its gradient
            state += count_bytes_per_weight(moments=0) * tables
        return state
    moments = optimizer_spec(settings.optimizer).moments
    trained = count_bytes_per_weight(moments) * matrices
    trained += count_bytes_per_weight(_ADAM_MOMENTS) * tables
    copies: float = settings.schedule.teachers
    if settings.schedule.average:
        copies += 1 / shards
    return trained / shards + _FLOAT_BYTES * (matrices + tables) * copies


def _count_activation_bytes(config: Architecture, item_size: int, compiled: bool) -> int:
    """Return the bytes that one block keeps of one token for the backward pass."""
    if compiled:
        return (12 + 5 * item_size) * config.width + 3 * item_size * config.feed_forward
    return (16 + 8 * item_size) * config.width + 4 * item_size * config.feed_forward


def _count_score_bytes(
    settings: Settings, config: Architecture, rows: int, layers: int, item_size: int
) -> int:
    """Return the bytes of attention's scores, on a device that stores them."""
    backend = BACKENDS.get(settings.device)
    if backend is None or not backend.stores_scores:
        return 0
    copies = layers
    if config.dropout and config.drops_attention:  # its mask, and what that leaves
        copies *= 3
    return copies * item_size * rows * config.heads * settings.data.length**2


def _count_logit_bytes(
    config: Architecture, targets: float, item_size: int, compiled: bool
) -> float:
    """Return the bytes of the logits, and of the loss's copies of them, for that many targets."""
    if not config.head.predicts_tokens:
        return 0
    logits = targets * config.vocab_size
    if config.origin.holds_logits:
        return logits * (item_size + 3 * _FLOAT_BYTES)
    logits = min(logits, CUDA.logits_per_chunk)
    if compiled:
        return logits * 2 * item_size
    return logits * (item_size + 2 * _FLOAT_BYTES)


def estimate_device_memory(
    settings: Settings, config: Architecture, precision: str, processes: int
) -> float:
    """Return `peak_memory` at the run's own micro-batch and compile setting."""
    rows = min(settings.batch.micro, math.ceil(settings.batch.size / processes))
    compiled = settings.compile == "true"
    return peak_memory(
        settings, config, rows, precision=precision, compiled=compiled, processes=processes
    )


def estimate_run_memory(settings: Settings, config: Architecture, hardware: Hardware) -> float:
    """Return the bytes that a run takes on this hardware: on a CPU, with the process's own."""
    processes = hardware.group.world_size
    tensors = estimate_device_memory(settings, config, hardware.precision, processes)
    if hardware.is_accelerator:
        return tensors
    return tensors + _PROCESS_BYTES
