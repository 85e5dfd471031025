"""The sums of a pointer's weights: the binding of pointer.c."""

from typing import Any

import torch
from torch import Tensor, float32, int64

from shoestring.kernels.build import call, product_dtype

OFFSET, LIMIT = 6.0, 30.0  # of scores: where they start, and how far they can go


class PointerSums(torch.autograd.Function):
    """Of the weights on each position's target, and of all its weights."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, length, channels] queries and keys, then [rows, length] ids and targets."""
        inputs, ctx.dtype = (*map(Tensor.contiguous, inputs),), product_dtype(inputs[0])
        copied, totals = (torch.empty_like(inputs[2], dtype=float32) for _ in range(2))
        _run(ctx.dtype, *inputs, copied, totals, None, None)
        ctx.save_for_backward(*inputs)
        return copied, totals

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [torch.empty_like(each) for each in ctx.saved_tensors[:2]]
        _run(ctx.dtype, *ctx.saved_tensors, *map(Tensor.contiguous, outer), *gradients)
        return *gradients, None, None


def _run(dtype: torch.dtype, queries: Tensor, *others: Tensor | None) -> None:
    vectors, ids, sums = (
        (float32, queries.shape),
        *((t, queries.shape[:2]) for t in (int64, float32)),
    )
    kinds = vectors, vectors, ids, ids, sums, sums, vectors, vectors
    arrays = ((each, *kind) for each, kind in zip((queries, *others), kinds, strict=True))
    call("point", dtype, *queries.shape, OFFSET, LIMIT, *arrays)
