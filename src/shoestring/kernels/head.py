"""The head with its softmax: the bindings of head.c."""

import torch
from torch import Tensor, float32, int64

from shoestring.kernels.build import Field, call, per_thread, require_among, summed


def cross_entropy(
    hidden: Tensor,
    head: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    copied: Tensor | None,
    dtype: torch.dtype,
    learns_bias: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Each target's loss, and the gradients of their sum for `hidden`, `head` and `bias`."""
    tokens, threads = len(hidden), torch.get_num_threads()
    losses, dhidden = (hidden.new_empty(shape, dtype=float32) for shape in (tokens, hidden.shape))
    dheads, dbiases = per_thread(head, False), per_thread(bias if learns_bias else None)
    call(
        "cross_entropy",
        dtype,
        *_logits(hidden, head, bias, targets),
        (None if copied is None else copied.contiguous(), float32, (tokens,)),
        (losses, float32, (tokens,)),
        (dhidden, float32, hidden.shape),
        (dheads, float32, (threads, *head.shape)),
        (dbiases, float32, (threads, len(head))),
    )
    return losses, dhidden, summed(dheads), summed(dbiases)


def softmax_sums(
    hidden: Tensor, head: Tensor, bias: Tensor | None, targets: Tensor, dtype: torch.dtype = float32
) -> Tensor:
    """[3, tokens]: the target's logit, the largest logit, and the sum of e^(logit − largest)."""
    sums = hidden.new_empty(3, len(hidden), dtype=float32)
    outputs = ((each, float32, (len(hidden),)) for each in sums)
    call("softmax_sums", dtype, *_logits(hidden, head, bias, targets), *outputs)
    return sums


def _logits(hidden: Tensor, head: Tensor, bias: Tensor | None, targets: Tensor) -> list[Field]:
    (tokens, width), ids = hidden.shape, len(head)
    require_among(targets, ids)
    bias = head.new_zeros(ids) if bias is None else bias
    return [
        *(tokens, width, ids),
        (hidden.float().contiguous(), float32, (tokens, width)),
        (head.float().contiguous(), float32, (ids, width)),
        (bias.float().contiguous(), float32, (ids,)),
        (targets.long().contiguous(), int64, (tokens,)),
    ]
