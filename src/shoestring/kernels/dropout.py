"""Dropout with its residual sum: the binding of dropout.c. Torch's own draws are far slower."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, float32

from shoestring.kernels.build import call, serve


def hashed_dropout(x: Tensor, rate: float, residual: Tensor | None = None) -> Tensor:
    """Return residual + dropout(x), for a mask that follows from one draw of torch's generator."""
    key = int(torch.randint(2**32, (), device="cpu"))
    if serve(x) and x.dtype == float32:
        return _Dropout.apply(x, residual, rate, key)
    dropped = x * (_hash_places(x.numel(), key) >= int(rate * 2**32)).view_as(x) / (1 - rate)
    return dropped if residual is None else residual + dropped


def _hash_places(count: int, key: int) -> Tensor:
    """Return what the kernel draws for each element, so that a run is the same without it."""
    bits = (np.arange(count, dtype=np.uint64) + np.uint64(key)).astype(np.uint32)
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        bits = (bits ^ bits >> shift) * np.uint32(factor)
    return torch.from_numpy((bits ^ bits >> 16).astype(np.int64))


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, rate: float, key: int) -> Tensor:
        ctx.rate, ctx.key = rate, key
        return _run(x, residual, rate, key)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        to_residual = outer[0] if ctx.needs_input_grad[1] else None
        return _run(outer[0], None, ctx.rate, ctx.key), to_residual, None, None


def _run(x: Tensor, residual: Tensor | None, rate: float, key: int) -> Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    if residual is not None:
        residual = residual.contiguous()
    arrays = ((each, float32, x.shape) for each in (x, residual, y))
    call("dropout", float32, x.numel(), key, float(rate), *arrays)
    return y
