"""Floating-point operations of training: two per multiply-add, and three passes' worth."""

from shoestring.settings.architecture import Architecture


def _per_weight(config: Architecture) -> float:
    """Frozen weights get no gradient, and their adapters are too small to count."""
    return 4.0 if config.origin.lora else 6.0


def block_weights(config: Architecture) -> int:
    """Matrix weights in one block, without cross-attention."""
    queries, keys, values = config.attention_sizes
    feed_forward = (3 if config.gated else 2) * config.feed_forward
    return config.width * (2 * queries + keys + values + feed_forward)


def stack_flops(config: Architecture, layers: int, length: int) -> float:
    """Per token: 6M + 12·N·d·L, where M counts the weights in matrix products."""
    widening = config.width * (config.embedding_width or 0)
    attention = 12.0 * layers * config.attention_sizes[0] * length
    return _per_weight(config) * (layers * block_weights(config) + widening) + attention


def length_terms(length: int, target_length: int) -> tuple[int, ...]:
    """What a row's cost can be in proportion to."""
    return length, length**2, target_length, target_length**2, length * target_length


def row_flops(config: Architecture, length: int, target_length: int = 0) -> float:
    """Of one row, without the head. `target_length` is an encoder-decoder's."""
    if counted := config.origin.counted_flops:
        terms = zip(counted, length_terms(length, target_length), strict=False)
        return sum(factor * term for factor, term in terms)
    flops = length * stack_flops(config, config.layers, length)
    flops += 6.0 * length * config.pointer_width * (3 * config.width + length)
    if layers := config.decoder_layers:
        queries, keys, values = config.attention_sizes
        cross_weights = config.width * (2 * queries * target_length + (keys + values) * length)
        flops += target_length * stack_flops(config, layers, target_length)
        attention = 12.0 * queries * length * target_length
        flops += layers * (_per_weight(config) * cross_weights + attention)
    return flops


def head_flops(config: Architecture, rows: float) -> float:
    """Per target, when that many rows of the head are scored."""
    has_map = config.head.has_transform or config.embedding_width is not None
    return _per_weight(config) * config.table_width * (rows + (config.width if has_map else 0))
