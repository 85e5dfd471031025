"""The two ends of a residual branch: the bindings of branch.c."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, float32

from shoestring.kernels.build import (
    allocate_per_part,
    call,
    count_parts,
    make_contiguous,
    product_dtype,
    sum_over_parts,
)
from shoestring.kernels.dropout import draw_key
from shoestring.kernels.elementwise import GATES


class _End(NamedTuple):
    """Which end of a branch a kernel runs, and with what norm or gate."""

    dtype: torch.dtype  # within the branch
    is_leaving: bool
    eps: float = 0.0
    is_centred: bool = False
    gate: str | None = None
    dropout: float = 0.0
    key: int = 0  # of its mask


def enter_branch(
    x: Tensor, weight: Tensor, norm: Tensor | None, eps: float, is_centred: bool
) -> tuple[Tensor, Tensor]:
    """Return Norm(x)·weightᵀ, and `x` as the residual, so that one pass sums both gradients."""
    end = _End(product_dtype(x), is_leaving=False, eps=float(eps), is_centred=is_centred)
    return _Enter.apply(end, x.contiguous(), weight, norm)


def leave_branch(
    x: Tensor, weight: Tensor, gate: str | None, residual: Tensor | None, dropout: float = 0.0
) -> Tensor:
    """Return residual + hashed_dropout(Gate(x)·weightᵀ), in float32."""
    end = _End(x.dtype, is_leaving=True, gate=gate)
    if dropout:
        end = end._replace(dropout=float(dropout), key=draw_key())
    return _Leave.apply(end, x.contiguous(), weight, make_contiguous(residual))


class _Enter(torch.autograd.Function):
    """A branch's norm and its map in."""

    @staticmethod
    def forward(
        ctx: Any, end: _End, x: Tensor, weight: Tensor, norm: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        y = x.new_empty(*x.shape[:-1], len(weight), dtype=end.dtype)
        _call_kernel(end, x, weight, norm, y, None)
        ctx.end = end
        ctx.save_for_backward(x, weight, norm)
        return y, x

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, norm = ctx.saved_tensors
        dy, dresidual = (each.contiguous() for each in outer)
        dx = torch.empty_like(x)
        dweights = allocate_per_part(weight, zeroed=False)
        dnorms = allocate_per_part(norm)
        _call_kernel(ctx.end, x, weight, norm, dy, dresidual, dx, dweights, dnorms)
        return None, dx, sum_over_parts(dweights), sum_over_parts(dnorms)


class _Leave(torch.autograd.Function):
    """A branch's gate, its map out, its dropout and the sum with the residual."""

    @staticmethod
    def forward(ctx: Any, end: _End, x: Tensor, weight: Tensor, residual: Tensor | None) -> Tensor:
        y = x.new_empty(*x.shape[:-1], len(weight), dtype=float32)
        _call_kernel(end, x, weight, None, y, residual)
        ctx.end = end
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dy = outer[0].contiguous()
        dx = torch.empty_like(x)
        dweights = allocate_per_part(weight, zeroed=False)
        _call_kernel(ctx.end, x, weight, None, dy, None, dx, dweights)
        dresidual = dy if ctx.needs_input_grad[3] else None
        return None, dx, sum_over_parts(dweights), dresidual


def _call_kernel(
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
    """Fill in the `Job` of branch.c, and run it: backward if there is a `dx` to fill."""
    rows = x.shape[:-1]
    outputs, inputs = weight.shape
    parts = count_parts()
    x_shape = (*rows, inputs)
    y_shape = (*rows, outputs)
    activation = 0
    if end.gate:
        x_shape = (*rows, 2 * inputs)
        activation = GATES[end.gate]
    if end.is_leaving:
        x_dtype = end.dtype
        y_dtype = float32
        residual_shape = y_shape
    else:
        x_dtype = float32
        y_dtype = end.dtype
        residual_shape = x_shape
    call(
        "branch_end" if dx is None else "branch_end_back",
        end.dtype,
        rows.numel(),
        inputs,
        outputs,
        end.is_leaving,
        (norm, float32, (inputs,)),
        end.eps,
        end.is_centred,
        activation,
        end.dropout,
        end.key,
        (weight, float32, (outputs, inputs)),
        (x, x_dtype, x_shape),
        (y, y_dtype, y_shape),
        (residual, float32, residual_shape),
        (dx, x_dtype, x_shape),
        (dweights, float32, (parts, outputs, inputs)),
        (dnorms, float32, (parts, inputs)),
    )
