"""The head with its softmax: the bindings of head.c."""

import torch
from torch import Tensor, float32, int64

from shoestring.kernels.build import (
    Field,
    allocate_per_part,
    call,
    count_parts,
    make_contiguous,
    require_valid_ids,
    sum_over_parts,
)


def cross_entropy(
    hidden: Tensor,
    head: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    copied: Tensor | None,
    dtype: torch.dtype,
    learns_bias: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Return each target's loss, and the gradients of their sum for `hidden`, `head` and `bias`."""
    tokens = len(hidden)
    parts = count_parts()
    losses = hidden.new_empty(tokens, dtype=float32)
    dhidden = hidden.new_empty(hidden.shape, dtype=float32)
    dheads = allocate_per_part(head, zeroed=False)
    dbiases = allocate_per_part(bias) if learns_bias else None
    call(
        "cross_entropy",
        dtype,
        *_describe_logits(hidden, head, bias, targets),
        (make_contiguous(copied), float32, (tokens,)),
        (losses, float32, (tokens,)),
        (dhidden, float32, hidden.shape),
        (dheads, float32, (parts, *head.shape)),
        (dbiases, float32, (parts, len(head))),
    )
    return losses, dhidden, sum_over_parts(dheads), sum_over_parts(dbiases)


def softmax_sums(
    hidden: Tensor, head: Tensor, bias: Tensor | None, targets: Tensor, dtype: torch.dtype = float32
) -> Tensor:
    """Return [3, tokens]: the target's logit, the largest, and the sum of e^(logit − largest)."""
    sums = hidden.new_empty(3, len(hidden), dtype=float32)
    outputs = ((each, float32, (len(hidden),)) for each in sums)
    call("softmax_sums", dtype, *_describe_logits(hidden, head, bias, targets), *outputs)
    return sums


def _describe_logits(
    hidden: Tensor, head: Tensor, bias: Tensor | None, targets: Tensor
) -> list[Field]:
    """Return the fields that begin both kernels' jobs: what the logits are made of."""
    tokens, width = hidden.shape
    ids = len(head)
    require_valid_ids(targets, ids)
    if bias is None:
        bias = head.new_zeros(ids)
    return [
        tokens,
        width,
        ids,
        (hidden.float().contiguous(), float32, (tokens, width)),
        (head.float().contiguous(), float32, (ids, width)),
        (bias.float().contiguous(), float32, (ids,)),
        (targets.long().contiguous(), int64, (tokens,)),
    ]
