"""Fused RMSNorm, gated activations and softmax: the bindings of elementwise.c."""

from typing import Any

import torch
from torch import Tensor, float32, int64

from shoestring.kernels.build import call

GATES = {"silu": 0, "gelu": 1, "gelu_new": 2, "gelu_pytorch_tanh": 2}


class Norm(torch.autograd.Function):
    """weight·x/RMS(x), in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, weight = x.contiguous(), weight.contiguous()
        rows, width = x.shape[:-1].numel(), x.shape[-1]
        y, scales = torch.empty_like(x), x.new_empty(rows)
        call(
            "norm",
            x.dtype,
            *(rows, width, float(eps)),
            (x, float32, x.shape),
            (weight, float32, (width,)),
            (y, float32, x.shape),
            (scales, float32, (rows,)),
        )
        ctx.save_for_backward(x, weight, scales)
        return y

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scales = ctx.saved_tensors
        rows, width, threads = x.shape[:-1].numel(), x.shape[-1], torch.get_num_threads()
        dx, dweights = torch.empty_like(x), x.new_zeros(threads, width)
        call(
            "norm_back",
            x.dtype,
            *(rows, width),
            (x, float32, x.shape),
            (weight, float32, (width,)),
            (scales, float32, (rows,)),
            (outer[0].contiguous(), float32, x.shape),
            (dx, float32, x.shape),
            (dweights, float32, (threads, width)),
        )
        return dx, dweights.sum(dim=0), None


class Gate(torch.autograd.Function):
    """activation(first half) ⊙ second half"""

    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: str) -> Tensor:
        x, rows, width = x.contiguous(), x.shape[:-1], x.shape[-1] // 2
        y = x.new_empty(*rows, width)
        ctx.sizes = rows.numel(), width, GATES[activation]
        ctx.wide, ctx.narrow = (*rows, 2 * width), (*rows, width)
        call("gate", x.dtype, *ctx.sizes, (x, x.dtype, ctx.wide), (y, x.dtype, ctx.narrow))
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
    (rows, width), (lowest, highest) = logits.shape, targets.aminmax()
    if lowest < 0 or highest >= width:
        raise IndexError(f"A target is not among the {width} rows of the head.")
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


def softmax_sums(logits: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest of logits + bias, and its sum of exponentials relative to that."""
    rows, width = logits.shape
    most, total = logits.new_empty(2, rows, dtype=float32)
    call(
        "softmax_sums",
        logits.dtype,
        *(rows, width),
        (logits, logits.dtype, (rows, width)),
        (bias.contiguous(), float32, (width,)),
        (most, float32, (rows,)),
        (total, float32, (rows,)),
    )
    return most, total
