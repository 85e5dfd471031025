"""Floating-point operations of training: two per multiply-add, and three passes' worth."""

from shoestring.settings.architecture import Architecture

_PER_WEIGHT = 6.0  # for each token
_PER_FROZEN_WEIGHT = 4.0  # which gets no gradient; its adapter is too small to count


def _flops_per_weight(config: Architecture) -> float:
    if config.origin.lora:
        return _PER_FROZEN_WEIGHT
    return _PER_WEIGHT


def block_weights(config: Architecture) -> int:
    """Return the number of matrix weights in one block, without cross-attention."""
    queries, keys, values = config.attention_sizes
    matrices = 3 if config.gated else 2
    return config.width * (2 * queries + keys + values + matrices * config.feed_forward)


def stack_flops(config: Architecture, layers: int, length: int) -> float:
    """Return the FLOPs per token of that many blocks: 6M + 12·N·d·L, for M matrix weights."""
    widening = config.width * (config.embedding_width or 0)
    attention = 12.0 * layers * config.attention_sizes[0] * length
    return _flops_per_weight(config) * (layers * block_weights(config) + widening) + attention


def length_terms(length: int, target_length: int) -> tuple[int, ...]:
    """Return the terms of the polynomial in its lengths that a row's cost is fitted to."""
    return length, length**2, target_length, target_length**2, length * target_length


def row_flops(config: Architecture, length: int, target_length: int = 0) -> float:
    """Return the FLOPs of one row, without the head. `target_length` is an encoder-decoder's."""
    if counted := config.origin.counted_flops:
        terms = zip(counted, length_terms(length, target_length), strict=False)
        return sum(factor * term for factor, term in terms)
    flops = length * stack_flops(config, config.layers, length)
    flops += _PER_WEIGHT * length * config.pointer_width * (3 * config.width + length)
    if layers := config.decoder_layers:
        queries, keys, values = config.attention_sizes
        cross_weights = config.width * (2 * queries * target_length + (keys + values) * length)
        flops += target_length * stack_flops(config, layers, target_length)
        attention = 12.0 * queries * length * target_length
        flops += layers * (_flops_per_weight(config) * cross_weights + attention)
    return flops


def head_flops(config: Architecture, rows: float) -> float:
    """Return the FLOPs per target of the head, when that many of its rows are scored."""
    if config.head.has_transform or config.embedding_width is not None:
        rows += config.width  # the map from the model's width to the table's
    return _flops_per_weight(config) * config.table_width * rows
