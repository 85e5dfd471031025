"""Dropout with its residual sum: the binding of dropout.c. Torch's own draws are far slower."""

from typing import Any

import torch
from torch import Tensor, float32

from shoestring.kernels.build import call


def hashed_dropout(x: Tensor, rate: float, residual: Tensor | None = None) -> Tensor:
    """Return residual + dropout(x), for a mask that follows from one draw of torch's generator."""
    key = int(torch.randint(2**32, (), device="cpu"))
    return _Dropout.apply(x, residual, rate, key)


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
