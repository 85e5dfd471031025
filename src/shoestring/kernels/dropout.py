"""Dropout with its residual sum: the binding of dropout.c. Torch's own draws are far slower."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, float32

from shoestring.kernels.build import call, make_contiguous, serve


def draw_key() -> int:
    """Return the number from which a whole mask follows, by one draw of torch's generator."""
    return int(torch.randint(2**32, (), device="cpu"))


def hashed_dropout(x: Tensor, rate: float, residual: Tensor | None = None) -> Tensor:
    """Return residual + dropout(x), with a new mask."""
    key = draw_key()
    if serve(x) and x.dtype == float32:
        return _Dropout.apply(x, residual, rate, key)
    is_kept = _hash_places(x.numel(), key) >= int(rate * 2**32)
    dropped = x * is_kept.view_as(x) / (1 - rate)
    if residual is None:
        return dropped
    return residual + dropped


def _hash_places(count: int, key: int) -> Tensor:
    """Return what the kernel draws for each element, so that a run is the same without it."""
    bits = (np.arange(count, dtype=np.uint64) + np.uint64(key)).astype(np.uint32)
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):  # Wellons's lowbias32
        bits = (bits ^ bits >> shift) * np.uint32(factor)
    return torch.from_numpy((bits ^ bits >> 16).astype(np.int64))


class _Dropout(torch.autograd.Function):
    """Dropout that keeps no mask, since the backward pass can hash the same key again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, rate: float, key: int) -> Tensor:
        ctx.rate = rate
        ctx.key = key
        return _call_kernel(x, residual, rate, key)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        to_residual = outer[0] if ctx.needs_input_grad[1] else None
        return _call_kernel(outer[0], None, ctx.rate, ctx.key), to_residual, None, None


def _call_kernel(x: Tensor, residual: Tensor | None, rate: float, key: int) -> Tensor:
    """Return residual + dropout(x), for the mask that follows from `key`."""
    x = x.contiguous()
    y = torch.empty_like(x)
    arrays = [(each, float32, x.shape) for each in (x, make_contiguous(residual), y)]
    call("dropout", float32, x.numel(), float(rate), key, *arrays)
    return y
