"""Fused attention: the binding of attention.c."""

import ctypes
from typing import Any, NamedTuple

import torch
from torch import Tensor, float32

from shoestring.kernels.build import address, call, serve

_BLOCK, _LANES = 32, 16
_LONGEST = 1024  # a head's keys and values then still fit the cache


def _fields(kind: type, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Part(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_void_p, "data gradient"),
        *_fields(ctypes.c_int64, "length stride"),
        *_fields(ctypes.c_void_p, "norm norm_gradients"),
    )


class _Job(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_int64, "rows heads width causal pairs"),
        *_fields(_Part, "queries keys values"),
        *_fields(ctypes.c_void_p, "mixed cos sin bias bias_gradients"),
        *_fields(ctypes.c_int64, "bias_row bias_head bias_size"),
        ("scratch", ctypes.c_void_p),
        ("scratch_size", ctypes.c_int64),
        ("eps", ctypes.c_float),
    )


class Heads(NamedTuple):
    number: int
    width: int
    causal: bool = False
    angles: tuple[Tensor, Tensor] | None = None
    eps: float = 0.0  # of the norms


def suits(x: Tensor, head_width: int) -> bool:
    return head_width % _LANES == 0 and x.shape[1] <= _LONGEST and serve(x)


def fused_attention(
    heads: Heads,
    x: Tensor,
    source: Tensor | None = None,
    bias: Tensor | None = None,
    norms: Tensor | None = None,
) -> Tensor:
    """`x` holds queries, keys and values side by side, unless `source` holds the last two.

    `bias` broadcasts to [rows, heads, queries, keys]. `norms` are the weights of the queries' RMS
    norm and of the keys', one above the other.
    """
    if bias is not None:
        bias = bias.float()[(None,) * (4 - bias.ndim)].expand(-1, -1, x.shape[1], -1).mT
    norms = None if norms is None else norms.float()
    tensors = (None if each is None else each.contiguous() for each in (x, source, bias, norms))
    return _Attention.apply(heads, *tensors)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Heads, x: Tensor, *others: Tensor | None) -> Tensor:
        mixed = x.new_empty(*x.shape[:2], heads.number * heads.width)
        _run(heads, mixed, [x, *others], [None] * 4)
        ctx.heads = heads
        ctx.save_for_backward(x, *others)
        return mixed

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        x, source, *shared = inputs = ctx.saved_tensors
        gradients = [torch.empty_like(x), None if source is None else torch.empty_like(source)]
        bias, norms = shared
        by_thread = [
            None if each is None else each.new_zeros(torch.get_num_threads(), *each.shape)
            for each in (bias if ctx.needs_input_grad[3] else None, norms)
        ]
        _run(ctx.heads, outer[0].contiguous(), inputs, gradients + by_thread)
        return None, *gradients, *(None if each is None else each.sum(dim=0) for each in by_thread)


def _run(heads: Heads, mixed: Tensor, inputs: list[Any], gradients: list[Any]) -> None:
    (x, source, bias, norms), (dx, dsource, dbias, dnorms) = inputs, gradients
    (rows, length, _), width, threads = x.shape, heads.width, torch.get_num_threads()
    others, dothers, first = (x, dx, 1) if source is None else (source, dsource, 0)
    channels, keys = heads.number * width, others.shape[1]
    pairs = heads.angles[0].shape[1] if heads.angles else 0
    if width % _LANES or 2 * pairs > width:
        raise ValueError(f"There is no kernel for heads of width {width} that turn {pairs} pairs.")
    if keys != length and (heads.causal or heads.angles):
        raise ValueError(f"Causal or rotary attention needs {length} keys, not {keys}.")
    weights = _address(norms, float32, 2, width), _address(dnorms, float32, threads, 2, width)

    def part(tensor: Tensor, gradient: Tensor | None, place: int, norm: int | None) -> _Part:
        parts = 3 if source is None else 1 if norm == 0 else 2
        shape, offset = (rows, tensor.shape[1], parts * channels), place * channels
        pointers = (_address(each, x.dtype, *shape) for each in (tensor, gradient))
        own = () if norm is None else (_moved(each, norm * width, float32) for each in weights)
        return _Part(*(_moved(each, offset, x.dtype) for each in pointers), *shape[1:], *own)

    size = (max(length, keys) + _BLOCK) * (10 * width + 2 * _BLOCK + 4) // _LANES * _LANES
    scratch = x.new_empty(threads, size, dtype=float32)
    job = _Job(rows, heads.number, width, heads.causal, pairs, eps=heads.eps, scratch_size=size)
    job.queries, job.keys = part(x, dx, 0, 0), part(others, dothers, first, 1)
    job.values = part(others, dothers, first + 1, None)
    job.mixed = _address(mixed, x.dtype, rows, length, channels)
    job.scratch = _address(scratch, float32, threads, size)
    if heads.angles:
        job.cos, job.sin = (_address(each, float32, length, pairs) for each in heads.angles)
    if bias is not None:
        job.bias = _address(bias, float32, *bias.shape[:2], keys, length)
        job.bias_size = bias.numel()
        job.bias_gradients = _address(dbias, float32, threads, *bias.shape)
        job.bias_row, job.bias_head = bias.expand(rows, heads.number, -1, -1).stride()[:2]
    call("attend", x.dtype, job)


def _address(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int | None:
    return None if tensor is None else address(tensor, dtype, shape)


def _moved(pointer: int | None, elements: int, dtype: torch.dtype) -> int | None:
    return None if pointer is None else pointer + elements * dtype.itemsize
