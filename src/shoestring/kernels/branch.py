"""The two ends of a residual branch: the bindings of branch.c."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, float32

from shoestring.kernels.build import call, per_thread, product_dtype, summed
from shoestring.kernels.elementwise import GATES


class _End(NamedTuple):
    dtype: torch.dtype  # within the branch
    is_leaving: bool
    eps: float = 0.0
    is_centred: bool = False
    gate: str | None = None


def enter_branch(
    x: Tensor, weight: Tensor, norm: Tensor | None, eps: float, is_centred: bool
) -> tuple[Tensor, Tensor]:
    """Norm(x)·weightᵀ, and `x` as the residual, so that one pass adds up both its gradients."""
    end = _End(product_dtype(x), False, float(eps), is_centred)
    return _Enter.apply(end, x.contiguous(), weight, norm)


def leave_branch(x: Tensor, weight: Tensor, gate: str | None, residual: Tensor | None) -> Tensor:
    """residual + Gate(x)·weightᵀ, in float32."""
    residual = None if residual is None else residual.contiguous()
    return _Leave.apply(_End(x.dtype, True, gate=gate), x.contiguous(), weight, residual)


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, end: _End, x: Tensor, weight: Tensor, norm: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        y = x.new_empty(*x.shape[:-1], len(weight), dtype=end.dtype)
        _run(end, x, weight, norm, y, None)
        ctx.end = end
        ctx.save_for_backward(x, weight, norm)
        return y, x

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, norm = ctx.saved_tensors
        dy, dresidual = (each.contiguous() for each in outer)
        dx, dweights, dnorms = torch.empty_like(x), per_thread(weight, False), per_thread(norm)
        _run(ctx.end, x, weight, norm, dy, dresidual, dx, dweights, dnorms)
        return None, dx, summed(dweights), summed(dnorms)


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, end: _End, x: Tensor, weight: Tensor, residual: Tensor | None) -> Tensor:
        y = x.new_empty(*x.shape[:-1], len(weight), dtype=float32)
        _run(end, x, weight, None, y, residual)
        ctx.end = end
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), dy = ctx.saved_tensors, outer[0].contiguous()
        dx, dweights = torch.empty_like(x), per_thread(weight, False)
        _run(ctx.end, x, weight, None, dy, None, dx, dweights)
        return None, dx, summed(dweights), dy if ctx.needs_input_grad[3] else None


def _run(
    end: _End,
    x: Tensor,
    weight: Tensor,
    norm: Tensor | None,
    y: Tensor,
    residual: Tensor | None,
    dx: Tensor | None = None,
    dweights: Tensor | None = None,
    dnorms: Tensor | None = None,
) -> None:
    rows, (outputs, inputs), threads = x.shape[:-1], weight.shape, torch.get_num_threads()
    x_dtype, y_dtype = (end.dtype, float32) if end.is_leaving else (float32, end.dtype)
    x_shape, y_shape = (*rows, 2 * inputs if end.gate else inputs), (*rows, outputs)
    call(
        "branch_end" if dx is None else "branch_end_back",
        end.dtype,
        *(rows.numel(), inputs, outputs, end.is_leaving),
        *((norm, float32, (inputs,)), end.eps, end.is_centred),
        GATES[end.gate] if end.gate else 0,
        (weight, float32, (outputs, inputs)),
        (x, x_dtype, x_shape),
        (y, y_dtype, y_shape),
        (residual, float32, y_shape if end.is_leaving else x_shape),
        (dx, x_dtype, x_shape),
        (dweights, float32, (threads, outputs, inputs)),
        (dnorms, float32, (threads, inputs)),
    )
