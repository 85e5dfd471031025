"""Fused RMSNorm, gated activations and softmax: the bindings of elementwise.c."""

from typing import Any

import torch
from torch import Tensor, float32, int64

from shoestring.kernels.build import call, per_thread, require_among, summed

GATES = {"silu": 1, "gelu": 2, "gelu_new": 3, "gelu_pytorch_tanh": 3}


class Norm(torch.autograd.Function):
    """weight·x/RMS(x), in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, weight = x.contiguous(), weight.contiguous()
        y, ctx.eps = torch.empty_like(x), float(eps)
        _norm("norm", x, weight, ctx.eps, y)
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx, dweights = torch.empty_like(x), per_thread(weight)
        _norm("norm_back", x, weight, ctx.eps, outer[0].contiguous(), dx, dweights)
        return dx, summed(dweights), None


def _norm(
    name: str,
    x: Tensor,
    weight: Tensor,
    eps: float,
    y: Tensor,
    dx: Tensor | None = None,
    dweights: Tensor | None = None,
) -> None:
    width = x.shape[-1]
    call(
        name,
        float32,
        *(x.shape[:-1].numel(), width),
        *((weight, float32, (width,)), eps, False),
        *((each, float32, x.shape) for each in (x, y, dx)),
        (dweights, float32, (torch.get_num_threads(), width)),
    )


class Gate(torch.autograd.Function):
    """activation(first half) ⊙ second half"""

    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: str) -> Tensor:
        x, rows, width = x.contiguous(), x.shape[:-1], x.shape[-1] // 2
        y = x.new_empty(*rows, width)
        ctx.sizes = rows.numel(), width, GATES[activation]
        ctx.wide, ctx.narrow = (*rows, 2 * width), (*rows, width)
        call("gate", x.dtype, *ctx.sizes, (x, x.dtype, ctx.wide), (y, x.dtype, ctx.narrow), 0)
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        dy, dx = outer[0].contiguous(), torch.empty_like(x)
        arrays = (x, x.dtype, ctx.wide), (dy, x.dtype, ctx.narrow), (dx, x.dtype, ctx.wide)
        call("gate_back", x.dtype, *ctx.sizes, *arrays)
        return dx, None


def softmax_errors(logits: Tensor, bias: Tensor | None, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's loss, and its gradient, which takes the place of `logits`."""
    rows, width = logits.shape
    require_among(targets, width)
    bias = logits.new_zeros(width, dtype=float32) if bias is None else bias.float()
    losses = logits.new_empty(rows, dtype=float32)
    call(
        "softmax_errors",
        logits.dtype,
        *(rows, width),
        (logits, logits.dtype, (rows, width)),
        (bias.contiguous(), float32, (width,)),
        (targets.long().contiguous(), int64, (rows,)),
        (losses, float32, (rows,)),
    )
    return losses, logits
