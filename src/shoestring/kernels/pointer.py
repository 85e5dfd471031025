"""The sums of a pointer's weights: the binding of pointer.c."""

from typing import Any

import torch
from torch import Tensor, float32, int64

from shoestring.kernels.build import call, product_dtype

OFFSET = 6.0  # taken off each score, so that a new pointer copies little
LIMIT = 30.0  # of a score, on either side of 0


class PointerSums(torch.autograd.Function):
    """For each position, the sum of its weights on its target's id, and the sum of them all."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Take [rows, length, channels] queries and keys, then [rows, length] ids and targets."""
        queries, keys, ids, targets = (each.contiguous() for each in inputs)
        copied = torch.empty_like(ids, dtype=float32)
        totals = torch.empty_like(ids, dtype=float32)
        ctx.dtype = product_dtype(queries)
        _call_kernel(ctx.dtype, (queries, keys, ids, targets), copied, totals)
        ctx.save_for_backward(queries, keys, ids, targets)
        return copied, totals

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, _, _ = ctx.saved_tensors
        dcopied, dtotals = (each.contiguous() for each in outer)
        dqueries = torch.empty_like(queries)
        dkeys = torch.empty_like(keys)
        _call_kernel(ctx.dtype, ctx.saved_tensors, dcopied, dtotals, dqueries, dkeys)
        return dqueries, dkeys, None, None


def _call_kernel(
    dtype: torch.dtype,
    inputs: tuple[Tensor, ...],
    copied: Tensor,
    totals: Tensor,
    dqueries: Tensor | None = None,
    dkeys: Tensor | None = None,
) -> None:
    """Fill in the job of pointer.c, and run it: backward if there are gradients to fill."""
    queries, keys, ids, targets = inputs
    positions = queries.shape[:2]
    call(
        "point",
        dtype,
        *queries.shape,
        OFFSET,
        LIMIT,
        (queries, float32, queries.shape),
        (keys, float32, queries.shape),
        (ids, int64, positions),
        (targets, int64, positions),
        (copied, float32, positions),
        (totals, float32, positions),
        (dqueries, float32, queries.shape),
        (dkeys, float32, queries.shape),
    )
