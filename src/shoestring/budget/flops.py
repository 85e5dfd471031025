"""Floating-point operations of training: two per multiply-add, and three passes' worth."""

import math

from shoestring.budget.plans import sample_plans
from shoestring.budget.rows import fitted_spans, noise_rate
from shoestring.events import UpdatePlan
from shoestring.settings.designs import Architecture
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


def mean_flops_per_token(settings: Settings) -> float:
    """The average over a whole run, whose rows and head change with progress."""
    shape, plans = settings.architecture(), sample_plans(settings, 20)
    return sum(_flops_per_token(settings, shape, plan) for plan in plans) / len(plans)


def targets_per_row(settings: Settings, length: int) -> float:
    if settings.model.family == "decoder":
        return length
    rate = noise_rate(settings, length)
    if settings.model.family == "seq2seq":
        return fitted_spans(length, rate, settings.objective.span).target_length
    return length * rate


def _flops_per_token(settings: Settings, shape: Architecture, plan: UpdatePlan) -> float:
    targets, rows = targets_per_row(settings, plan.length), float(shape.vocab_size)
    if plan.progress < settings.softmax.sampled_until:
        in_update = targets * plan.rows * settings.data.length / plan.length
        in_group = in_update / math.ceil(in_update / (settings.softmax.group or in_update))
        distinct = 1 / (1 / (3 * in_group**0.75) + 1 / rows)  # Heaps' law, as measured on prose
        rows = min(rows, distinct + settings.softmax.negatives * (1 - distinct / rows))
    flops = row_flops(shape, plan.length, round(targets)) + targets * head_flops(shape, rows)
    optimizer = settings.optimizer
    extra_passes = 1 / optimizer.curvature_every if optimizer.name == "sophia" else 0
    return flops / plan.length * (1 + extra_passes)
