"""Cross-entropy over a large vocabulary: fused for training, and exact for evaluation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shoestring.devices import backend_of
from shoestring.kernels.build import available, product_dtype, serve, serve_product
from shoestring.kernels.elementwise import softmax_errors
from shoestring.kernels.head import cross_entropy, softmax_sums
from shoestring.models.pointer import PointerWeights

_TINY = 1e-30
_COMMON = 4096  # ids, which in a tokenizer of ours make up most of any text
_MULTIPLE = 64  # of rows. Tensor cores are several times slower on an odd vocabulary
_SMALLEST_CHUNK = 256  # rows
_PADDING_LOGIT = -1e4
_SCORED_ON_CPU = 2**19  # logits at a time, which fit the cache
_SCORED_ON_ACCELERATOR = 2**26
_NEARLY_ALL = 0.9999  # of the best probability, which allows for rounding

Kernel = Callable[[Tensor, Tensor | None, Tensor], tuple[Tensor, Tensor]]


def losses_and_errors(
    logits: Tensor, bias: Tensor | None, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each target's loss, and its gradient for the logits, which is p − one-hot.

    The arithmetic is in float32, and only the gradient is rounded to the type of `logits`.
    """
    if serve(logits):
        return softmax_errors(logits, bias, targets)
    dtype = logits.dtype
    if bias is not None:
        logits = logits + bias
    wanted = targets[:, None]
    log_chances = logits.log_softmax(dim=1, dtype=torch.float32)
    losses = -log_chances.gather(1, wanted)
    errors = log_chances.exp_().to(dtype)
    return losses[:, 0], errors.scatter_(1, wanted, (-losses).expm1().to(dtype))


def summed_cross_entropy(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    copied: Tensor | None = None,
    kernel: Kernel = losses_and_errors,
) -> Tensor:
    """Return the summed loss of logits = hidden·headᵀ + bias, for [tokens, width] states.

    `copied` is added to each target's probability. Each chunk's gradients are worked out at once,
    so no logits wait for the backward pass.
    """
    dtype = product_dtype(hidden)
    compute: Callable[..., Any] = partial(_cross_entropy_in_chunks, kernel)
    if serve_product(hidden, head):
        compute = cross_entropy
    padding = -len(head) % _MULTIPLE
    if padding and not head.is_cpu:
        if bias is None:
            bias = head.new_zeros(len(head))
        bias = F.pad(bias, (0, padding), value=_PADDING_LOGIT)
        head = F.pad(head, (0, 0, 0, padding))
    with torch.autocast(hidden.device.type, enabled=False):
        return _CrossEntropy.apply(hidden, head, bias, copied, targets, dtype, compute)


@torch.no_grad()
def drawn_targets(hidden: Tensor, head: Tensor, bias: Tensor | None = None) -> Tensor:
    """Draw one id for each token from the model's own softmax."""
    drawn = []
    for states in hidden.split(_count_tokens_per_chunk(head)):
        totals = F.linear(states, head, bias).float().softmax(dim=1).cumsum(dim=1)
        drawn.append(torch.searchsorted(totals, torch.rand_like(totals[:, :1]) * totals[:, -1:]))
    return torch.cat(drawn)[:, 0].clamp(max=len(head) - 1)


def _count_tokens_per_chunk(head: Tensor) -> int:
    """Return how many tokens' logits are held at a time in training."""
    return _round_chunk(backend_of(head.device).logits_per_chunk // len(head))


def _round_chunk(rows: int) -> int:
    """Round a chunk's size down to one that matrix products are quick at."""
    return max(_SMALLEST_CHUNK, rows // _MULTIPLE * _MULTIPLE)


def _cross_entropy_in_chunks(
    kernel: Kernel,
    hidden: Tensor,
    head: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    copied: Tensor | None,
    dtype: torch.dtype,
    learns_bias: bool,
) -> tuple[Tensor | None, ...]:
    """Return each target's loss, and the gradients of their sum for `hidden`, `head` and `bias`.

    This is `kernels.head.cross_entropy`, with torch's products in `dtype`.
    """
    all_losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    hidden_gradient = torch.empty_like(hidden)
    head_gradient = torch.zeros_like(head)
    bias_gradient = head.new_zeros(len(head)) if learns_bias else None
    hidden = hidden.to(dtype)
    head = head.to(dtype)
    size = _count_tokens_per_chunk(head)
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        logits = F.linear(hidden[chunk], head)
        wanted = targets[chunk]
        if not logits.is_cpu:  # so that one compiled kernel serves any chunk
            torch._dynamo.maybe_mark_dynamic(logits, 0)
            torch._dynamo.maybe_mark_dynamic(wanted, 0)
        losses, errors = kernel(logits, bias, wanted)
        if copied is not None:
            softmax_chance = (-losses).exp() + _TINY
            losses = -(softmax_chance + copied[chunk]).log()
            errors *= (softmax_chance * losses.exp())[:, None]
        all_losses[chunk] = losses
        hidden_gradient[chunk] = errors @ head
        if dtype == head_gradient.dtype:
            head_gradient.addmm_(errors.T, hidden[chunk])
        else:
            head_gradient += errors.T @ hidden[chunk]
        if bias_gradient is not None:
            bias_gradient += errors.sum(dim=0)
    return all_losses, hidden_gradient, head_gradient, bias_gradient


class _CrossEntropy(torch.autograd.Function):
    """A summed loss whose forward pass already works out the gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        bias: Tensor | None,
        copied: Tensor | None,
        targets: Tensor,
        dtype: torch.dtype,
        compute: Callable[..., Any],
    ) -> Tensor:
        learns_bias = ctx.needs_input_grad[2]
        losses, *gradients = compute(hidden, head, bias, targets, copied, dtype, learns_bias)
        copied_gradient = None
        if copied is not None:
            copied_gradient = -losses.exp()
        ctx.save_for_backward(*gradients, copied_gradient)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if saved is None else saved * outer[0] for saved in ctx.saved_tensors]
        return *gradients, None, None, None


@torch.no_grad()
def token_scores(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    copies: PointerWeights | None = None,
    rare_come_last: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return each target's loss, and whether it was the likeliest token.

    `rare_come_last` says that the ids are in order of frequency, which allows a quicker sum.
    """
    has_long_tail = rare_come_last and len(head) > 4 * _COMMON
    if has_long_tail and bias is None and _is_quick_in_bf16(hidden):
        wanted, most, total = _softmax_sums_with_bf16_tail(hidden, head, targets)
    elif serve(hidden):
        wanted, most, total = softmax_sums(hidden, head, bias, targets)
    else:
        wanted, most, total = _softmax_sums_in_chunks(hidden, head, bias, targets)
    log_total = most + total.log()
    if copies is None:  # a flat row, where all ids tie, predicts nothing
        return log_total - wanted, (wanted == most) & (total < len(head))

    # The likeliest token is the softmax's own, or one of those that can be copied.
    ids, weights = copies.sum_by_id()
    if bias is not None:
        bias = bias[ids]
    rivals = (F.linear(hidden, head[ids], bias) - log_total[:, None]).exp() + weights
    best = torch.cat([rivals, 1 / total[:, None]], dim=1).amax(dim=1)
    copied, log_weights = copies.sums(targets)
    log_chance = (wanted - log_total).logaddexp(copied.log())
    return log_weights - log_chance, log_chance.exp() > _NEARLY_ALL * best


def _is_quick_in_bf16(hidden: Tensor) -> bool:
    """Tell whether the processor computes in bfloat16 natively, and there are kernels for that."""
    is_native = backend_of(hidden.device).best_precision() == "bf16"
    return is_native and serve(hidden) and available(torch.bfloat16)


def _softmax_sums_with_bf16_tail(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """Return what `softmax_sums` does, with the logits of rare ids other than the target in bf16.

    The rare ids are most of the work, and in their sum the rounding errors average out.
    """
    is_rare = targets >= _COMMON
    exact = (hidden * head[targets]).sum(dim=1)
    common_wanted, common_most, common_total = softmax_sums(
        hidden, head[:_COMMON], None, targets.clamp(max=_COMMON - 1)
    )
    rare_wanted, rare_most, rare_total = softmax_sums(
        hidden, head[_COMMON:], None, (targets - _COMMON).clamp(min=0), torch.bfloat16
    )
    wanted = exact.where(is_rare, common_wanted)
    leads_the_rare = is_rare & (rare_wanted == rare_most)
    most = common_most.maximum(wanted.where(leads_the_rare, rare_most))
    total = common_total * (common_most - most).exp() + rare_total * (rare_most - most).exp()
    correction = (exact - most).exp() - (rare_wanted - most).exp()  # of a rare target's own term
    total += correction.where(is_rare, 0)
    return torch.stack([wanted, most, total])


def _softmax_sums_in_chunks(
    hidden: Tensor, head: Tensor, bias: Tensor | None, targets: Tensor
) -> Tensor:
    """Return [3, tokens]: the target's logit, the largest, and the sum of e^(logit − largest).

    This is `kernels.head.softmax_sums`, with torch's products over some ids at a time.
    """
    logits_at_once = _SCORED_ON_CPU if head.is_cpu else _SCORED_ON_ACCELERATOR
    size = _round_chunk(logits_at_once // max(1, len(hidden)))
    wanted, most, total = torch.zeros(3, len(hidden), device=hidden.device)
    most = most - torch.inf
    for start in range(0, len(head), size):
        logits = F.linear(hidden, head[start : start + size]).float()
        if bias is not None:
            logits = logits + bias[start : start + size]
        places = (targets - start).clamp(0, logits.shape[1] - 1)
        wanted = wanted.where(targets < start, logits.gather(1, places[:, None])[:, 0])
        most_before = most
        most = most.maximum(logits.amax(dim=1))
        total = total * (most_before - most).exp() + (logits - most[:, None]).exp().sum(dim=1)
    return torch.stack([wanted, most, total])
