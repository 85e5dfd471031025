"""Fused attention: the binding of attention.c."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, float32

from shoestring.kernels.build import Field, call, per_thread, serve, summed

_LONGEST = 1024  # a head's keys and values then still fit the cache


class Heads(NamedTuple):
    number: int
    width: int
    causal: bool = False
    angles: tuple[Tensor, Tensor] | None = None
    eps: float = 0.0  # of the norms


def suits(x: Tensor) -> bool:
    return x.shape[1] <= _LONGEST and serve(x)


def fused_attention(
    heads: Heads,
    x: Tensor,
    source: Tensor | None = None,
    bias: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
) -> Tensor:
    """`x` holds queries, keys and values side by side, unless `source` holds the last two.

    `bias` broadcasts to [rows, heads, queries, keys]. The norms are the weights of RMS norms.
    """
    if bias is not None:
        bias = bias[(None,) * (4 - bias.ndim)].expand(-1, -1, x.shape[1], -1).mT
    floats = (None if each is None else each.float() for each in (bias, query_norm, key_norm))
    tensors = (None if each is None else each.contiguous() for each in (x, source, *floats))
    return _Attention.apply(heads, *tensors)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Heads, x: Tensor, *others: Tensor | None) -> Tensor:
        mixed = x.new_empty(*x.shape[:2], heads.number * heads.width)
        _run("attend", heads, mixed, [x, *others], [None] * 5)
        ctx.heads = heads
        ctx.save_for_backward(x, *others)
        return mixed

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        x, source, bias, *norms = inputs = ctx.saved_tensors
        own = [torch.empty_like(x), None if source is None else torch.empty_like(source)]
        shared = [per_thread(each) for each in (bias if ctx.needs_input_grad[3] else None, *norms)]
        _run("attend_back", ctx.heads, outer[0].contiguous(), inputs, own + shared)
        return None, *own, *map(summed, shared)


def _run(name: str, heads: Heads, mixed: Tensor, inputs: list[Any], gradients: list[Any]) -> None:
    (x, source, bias, *norms), (dx, dsource, dbias, *dnorms) = inputs, gradients
    (rows, length, _), width, threads = x.shape, heads.width, torch.get_num_threads()
    others, dothers, first = (x, dx, 1) if source is None else (source, dsource, 0)
    channels, keys = heads.number * width, others.shape[1]
    pairs = heads.angles[0].shape[1] if heads.angles else 0
    if 2 * pairs > width:
        raise ValueError(f"There is no kernel for heads of width {width} that turn {pairs} pairs.")
    if keys != length and (heads.causal or heads.angles):
        raise ValueError(f"Causal or rotary attention needs {length} keys, not {keys}.")

    def part(
        data: Tensor, gradient: Tensor | None, place: int, parts: int, norm: int | None = None
    ) -> list[Field]:
        shape = rows, data.shape[1], parts * channels
        weight, dweights = (None, None) if norm is None else (norms[norm], dnorms[norm])
        return [
            *((data, x.dtype, shape), (gradient, x.dtype, shape), *shape[1:], place * channels),
            *((weight, float32, (width,)), float(heads.eps), False),
            (dweights, float32, (threads, width)),
            0 if norm is None else pairs,
        ]

    bias_shape, strides = (0,), (0, 0, 0)
    if bias is not None:
        bias_shape = *bias.shape[:2], keys, length
        strides = *bias.expand(rows, heads.number, -1, -1).stride()[:2], bias.numel()
    call(
        name,
        x.dtype,
        *(rows, heads.number, width, heads.causal),
        *part(x, dx, 0, 2 * first + 1, norm=0),
        *part(others, dothers, first, first + 2, norm=1),
        *part(others, dothers, first + 1, first + 2),
        *part(mixed, None, 0, 1),
        *((each, float32, (length, pairs)) for each in heads.angles or (None, None)),
        *((bias, float32, bias_shape), (dbias, float32, (threads, *bias_shape)), *strides),
    )
