"""Floating-point operations of training: two per multiply-add, and three passes' worth."""

from shoestring.objectives.span_corruption import fitted_spans, noise_rate
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings


def block_weights(shape: Architecture) -> int:
    """Matrix weights in one block, without cross-attention."""
    queries, keys, values = shape.attention_sizes
    return shape.width * (2 * queries + keys + values + (2 + shape.gated) * shape.feed_forward)


def stack_flops(shape: Architecture, layers: int, length: int) -> float:
    """Per token: 6M + 12·N·d·L, where M counts the weights in matrix products."""
    widening = shape.width * (shape.embedding_width or 0)
    attention = 12.0 * layers * shape.attention_sizes[0] * length
    return 6.0 * (layers * block_weights(shape) + widening) + attention


def row_flops(shape: Architecture, length: int, target_length: int = 0) -> float:
    """Of one row, without the head. `target_length` is an encoder-decoder's."""
    flops = length * stack_flops(shape, shape.layers, length)
    flops += 6.0 * length * shape.pointer_width * (3 * shape.width + length)
    if layers := shape.decoder_layers:
        queries, keys, values = shape.attention_sizes
        cross_weights = shape.width * (2 * queries * target_length + (keys + values) * length)
        flops += target_length * stack_flops(shape, layers, target_length)
        flops += layers * (6.0 * cross_weights + 12.0 * queries * length * target_length)
    return flops


def head_flops(shape: Architecture, rows: float) -> float:
    """Per target, when that many rows of the head are scored."""
    has_map = shape.head_transform or shape.embedding_width is not None
    return 6.0 * shape.table_width * (rows + has_map * shape.width)


def targets_per_row(settings: Settings, length: int) -> float:
    if settings.model.family == "decoder":
        return length
    rate = noise_rate(settings, length)
    if settings.model.family == "seq2seq":
        return fitted_spans(length, rate, settings.objective.span).target_length
    return length * rate
