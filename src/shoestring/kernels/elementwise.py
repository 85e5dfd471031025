"""Fused RMSNorm, gated activations and softmax: the bindings of elementwise.c."""

from typing import Any

import torch
from torch import Tensor, float32, int64

from shoestring.kernels.build import (
    allocate_per_part,
    call,
    count_parts,
    require_valid_ids,
    sum_over_parts,
)

# The activations that have a kernel, by their numbers in the C code.
GATES = {"silu": 1, "gelu": 2, "gelu_new": 3, "gelu_pytorch_tanh": 3}


class Norm(torch.autograd.Function):
    """The RMS norm weight·x/RMS(x), in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        weight = weight.contiguous()
        y = torch.empty_like(x)
        ctx.eps = float(eps)
        _call_norm_kernel("norm", x, weight, ctx.eps, y)
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx = torch.empty_like(x)
        dweights = allocate_per_part(weight)
        _call_norm_kernel("norm_back", x, weight, ctx.eps, outer[0].contiguous(), dx, dweights)
        return dx, sum_over_parts(dweights), None


def _call_norm_kernel(
    name: str,
    x: Tensor,
    weight: Tensor,
    eps: float,
    y: Tensor,
    dx: Tensor | None = None,
    dweights: Tensor | None = None,
) -> None:
    """Fill in the `NormJob` of elementwise.c, and run it. `y` is the result, or its gradient."""
    width = x.shape[-1]
    is_centred = False
    call(
        name,
        float32,
        x.shape[:-1].numel(),
        width,
        (weight, float32, (width,)),
        eps,
        is_centred,
        (x, float32, x.shape),
        (y, float32, x.shape),
        (dx, float32, x.shape),
        (dweights, float32, (count_parts(), width)),
    )


class Gate(torch.autograd.Function):
    """The gate activation(first half) ⊙ second half, of the last dimension."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: str) -> Tensor:
        x = x.contiguous()
        y = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
        _call_gate_kernel("gate", activation, x, y)
        ctx.activation = activation
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        dx = torch.empty_like(x)
        _call_gate_kernel("gate_back", ctx.activation, x, outer[0].contiguous(), dx)
        return dx, None


def _call_gate_kernel(
    name: str, activation: str, x: Tensor, y: Tensor, dx: Tensor | None = None
) -> None:
    """Fill in the `GateJob` of elementwise.c, and run it. `y` is the result, or its gradient."""
    rows = x.shape[:-1]
    width = x.shape[-1] // 2
    call(
        name,
        x.dtype,
        rows.numel(),
        width,
        GATES[activation],
        (x, x.dtype, (*rows, 2 * width)),
        (y, x.dtype, (*rows, width)),
        (dx, x.dtype, (*rows, 2 * width)),
    )


def softmax_errors(logits: Tensor, bias: Tensor | None, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each target's loss and its gradient for the logits, which overwrites `logits`."""
    rows, width = logits.shape
    require_valid_ids(targets, width)
    if bias is None:
        bias = logits.new_zeros(width, dtype=float32)
    losses = logits.new_empty(rows, dtype=float32)
    call(
        "softmax_errors",
        logits.dtype,
        rows,
        width,
        (logits, logits.dtype, (rows, width)),
        (bias.float().contiguous(), float32, (width,)),
        (targets.long().contiguous(), int64, (rows,)),
        (losses, float32, (rows,)),
    )
    return losses, logits
