"""Fused attention: the binding of attention.c."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, float32

from shoestring.kernels.build import (
    Field,
    allocate_per_part,
    call,
    count_parts,
    make_contiguous,
    serve,
    sum_over_parts,
)

_LONGEST = 1024  # a head's keys and values then still fit the cache


class Heads(NamedTuple):
    """The shape of an attention layer's heads, and how they see positions."""

    number: int
    width: int
    causal: bool = False
    angles: tuple[Tensor, Tensor] | None = None
    eps: float = 0.0  # of the norms


class _Tensors(NamedTuple):
    """The inputs of fused attention, or the places for their gradients."""

    x: Tensor | None = None
    source: Tensor | None = None
    bias: Tensor | None = None
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None


def has_attention_kernel(x: Tensor) -> bool:
    """Tell whether a kernel can attend over these [rows, length, channels] states."""
    return x.shape[1] <= _LONGEST and serve(x)


def fused_attention(
    heads: Heads,
    x: Tensor,
    source: Tensor | None = None,
    bias: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
) -> Tensor:
    """Return the [rows, length, channels] result of attention, with any norms and rotation.

    `x` holds queries, keys and values side by side, unless `source` holds the last two. `bias`
    broadcasts to [rows, heads, queries, keys]. The norms are the weights of RMS norms.
    """
    if bias is not None:
        missing_dimensions = (None,) * (4 - bias.ndim)
        bias = bias[missing_dimensions].expand(-1, -1, x.shape[1], -1).mT
    return _Attention.apply(
        heads,
        x.contiguous(),
        make_contiguous(source),
        make_contiguous(bias, float32),
        make_contiguous(query_norm, float32),
        make_contiguous(key_norm, float32),
    )


class _Attention(torch.autograd.Function):
    """Attention that keeps only its inputs for the backward pass."""

    @staticmethod
    def forward(ctx: Any, heads: Heads, x: Tensor, *others: Tensor | None) -> Tensor:
        mixed = x.new_empty(*x.shape[:2], heads.number * heads.width)
        _call_kernel("attend", heads, mixed, _Tensors(x, *others), gradients=_Tensors())
        ctx.heads = heads
        ctx.save_for_backward(x, *others)
        return mixed

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        x, source, bias, query_norm, key_norm = ctx.saved_tensors
        inputs = _Tensors(x, source, bias, query_norm, key_norm)
        learns_bias = ctx.needs_input_grad[3]
        gradients = _Tensors(
            x=torch.empty_like(x),
            source=None if source is None else torch.empty_like(source),
            bias=allocate_per_part(bias) if learns_bias else None,
            query_norm=allocate_per_part(query_norm),
            key_norm=allocate_per_part(key_norm),
        )
        _call_kernel("attend_back", ctx.heads, outer[0].contiguous(), inputs, gradients)
        return (
            None,
            gradients.x,
            gradients.source,
            sum_over_parts(gradients.bias),
            sum_over_parts(gradients.query_norm),
            sum_over_parts(gradients.key_norm),
        )


def _call_kernel(
    name: str, heads: Heads, mixed: Tensor, inputs: _Tensors, gradients: _Tensors
) -> None:
    """Fill in the `Job` of attention.c, and run it. `mixed` is the result, or its gradient."""
    x = inputs.x
    assert x is not None
    rows, length, _ = x.shape
    channels = heads.number * heads.width
    work_parts = count_parts()
    if inputs.source is None:  # x holds queries, keys and values
        parts_in_x = 3
        key_values = x
        key_value_gradient = gradients.x
        key_place = 1
    else:
        parts_in_x = 1
        key_values = inputs.source
        key_value_gradient = gradients.source
        key_place = 0
    value_place = key_place + 1
    keys = key_values.shape[1]
    cos, sin = heads.angles or (None, None)
    pairs = 0 if cos is None else cos.shape[1]
    if 2 * pairs > heads.width:
        raise ValueError(
            f"There is no kernel for heads of width {heads.width} that turn {pairs} pairs."
        )
    if keys != length and (heads.causal or heads.angles):
        raise ValueError(f"Causal or rotary attention needs {length} keys, not {keys}.")

    def locate(data: Tensor, gradient: Tensor | None, place: int, parts: int) -> list[Field]:
        """Return the fields that begin a `Part`: which of the tensor's `parts` it is."""
        stride = parts * channels
        shape = (rows, data.shape[1], stride)
        arrays = [(data, x.dtype, shape), (gradient, x.dtype, shape)]
        return [*arrays, data.shape[1], stride, place * channels]

    def transform(norm: Tensor | None, gradient: Tensor | None, turned: int) -> list[Field]:
        """Return the fields that end a `Part`: its norm, and how many pairs of channels turn."""
        is_centred = False
        norm_fields: list[Field] = [(norm, float32, (heads.width,)), float(heads.eps), is_centred]
        return [*norm_fields, (gradient, float32, (work_parts, heads.width)), turned]

    untransformed = transform(None, None, 0)
    job: list[Field] = [rows, heads.number, heads.width, heads.causal]
    job += locate(x, gradients.x, 0, parts_in_x)
    job += transform(inputs.query_norm, gradients.query_norm, pairs)
    job += locate(key_values, key_value_gradient, key_place, value_place + 1)
    job += transform(inputs.key_norm, gradients.key_norm, pairs)
    job += locate(key_values, key_value_gradient, value_place, value_place + 1) + untransformed
    job += locate(mixed, None, 0, 1) + untransformed
    job += [(cos, float32, (length, pairs)), (sin, float32, (length, pairs))]
    job += _describe_bias(inputs.bias, gradients.bias, (rows, heads.number, keys, length))
    call(name, x.dtype, *job)


def _describe_bias(
    bias: Tensor | None, gradient: Tensor | None, full_shape: tuple[int, int, int, int]
) -> list[Field]:
    """Return the job's last fields, for a bias that broadcasts to [rows, heads, keys, queries]."""
    if bias is None:
        return [(None, float32, ()), (None, float32, ()), 0, 0, 0]
    rows, heads, keys, queries = full_shape
    shape = (*bias.shape[:2], keys, queries)
    row_stride, head_stride, _, _ = bias.expand(rows, heads, -1, -1).stride()
    return [
        (bias, float32, shape),
        (gradient, float32, (count_parts(), *shape)),
        row_stride,
        head_stride,
        bias.numel(),
    ]
