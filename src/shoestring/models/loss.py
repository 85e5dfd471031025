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
_MULTIPLE = 64  # of head rows. Tensor cores are several times slower on an odd vocabulary

Kernel = Callable[[Tensor, Tensor | None, Tensor], tuple[Tensor, Tensor]]


def losses_and_errors(
    logits: Tensor, bias: Tensor | None, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """The errors are the gradient of the logits: p − one-hot. Nothing is rounded before them."""
    if serve(logits):
        return softmax_errors(logits, bias, targets)
    biased, wanted = logits if bias is None else logits + bias, targets[:, None]
    log_chances = biased.log_softmax(dim=1, dtype=torch.float32)
    losses = -log_chances.gather(1, wanted)
    errors = log_chances.exp_().to(logits.dtype)
    return losses[:, 0], errors.scatter_(1, wanted, (-losses).expm1().to(logits.dtype))


def summed_cross_entropy(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    copied: Tensor | None = None,
    kernel: Kernel = losses_and_errors,
) -> Tensor:
    """The summed loss of logits = hidden·headᵀ + bias, for [tokens, width] states.

    `copied` is added to each target's probability. Each chunk's gradients are worked out at once,
    so no logits wait for the backward pass.
    """
    dtype, is_fused = product_dtype(hidden), serve_product(hidden, head)
    if not head.is_cpu and (padding := -len(head) % _MULTIPLE):
        bias = F.pad(head.new_zeros(len(head)) if bias is None else bias, (0, padding), value=-1e4)
        head = F.pad(head, (0, 0, 0, padding))
    work = cross_entropy if is_fused else partial(_in_chunks, kernel)
    with torch.autocast(hidden.device.type, enabled=False):
        return _CrossEntropy.apply(hidden, head, bias, copied, targets, dtype, work)


@torch.no_grad()
def drawn_targets(hidden: Tensor, head: Tensor, bias: Tensor | None = None) -> Tensor:
    """One draw for each token from the model's own softmax."""
    drawn = []
    for states in hidden.split(_chunk_size(head)):
        totals = F.linear(states, head, bias).float().softmax(dim=1).cumsum(dim=1)
        drawn.append(torch.searchsorted(totals, torch.rand_like(totals[:, :1]) * totals[:, -1:]))
    return torch.cat(drawn)[:, 0].clamp(max=len(head) - 1)


def _chunk_size(head: Tensor) -> int:
    return max(256, backend_of(head.device).logits_per_chunk // len(head) // 64 * 64)


def _in_chunks(
    kernel: Kernel,
    hidden: Tensor,
    head: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    copied: Tensor | None,
    dtype: torch.dtype,
    learns_bias: bool,
) -> tuple[Tensor | None, ...]:
    """As `kernels.head.cross_entropy`, with torch's products."""
    all_losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    hidden_gradient, head_gradient = torch.empty_like(hidden), torch.zeros_like(head)
    bias_gradient = head.new_zeros(len(head)) if learns_bias else None
    hidden, head, size = hidden.to(dtype), head.to(dtype), _chunk_size(head)
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        logits, wanted = F.linear(hidden[chunk], head), targets[chunk]
        for each in () if logits.is_cpu else (logits, wanted):
            torch._dynamo.maybe_mark_dynamic(
                each, 0
            )  # so that one compiled kernel serves any chunk
        losses, errors = kernel(logits, bias, wanted)
        if copied is not None:
            own = (-losses).exp() + _TINY
            losses = -(own + copied[chunk]).log()
            errors *= (own * losses.exp())[:, None]
        all_losses[chunk], hidden_gradient[chunk] = losses, errors @ head
        if dtype == head_gradient.dtype:
            head_gradient.addmm_(errors.T, hidden[chunk])
        else:
            head_gradient += errors.T @ hidden[chunk]
        if bias_gradient is not None:
            bias_gradient += errors.sum(dim=0)
    return all_losses, hidden_gradient, head_gradient, bias_gradient


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        bias: Tensor | None,
        copied: Tensor | None,
        targets: Tensor,
        dtype: torch.dtype,
        work: Callable[..., Any],
    ) -> Tensor:
        learns_bias = ctx.needs_input_grad[2]
        losses, *gradients = work(hidden, head, bias, targets, copied, dtype, learns_bias)
        ctx.save_for_backward(*gradients, None if copied is None else -losses.exp())
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if g is None else g * outer[0] for g in ctx.saved_tensors), None, None, None


@torch.no_grad()
def token_scores(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    copies: PointerWeights | None = None,
    rare_come_last: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether it was the likeliest."""
    sums = softmax_sums if serve(hidden) else _softmax_sums
    if rare_come_last and bias is None and len(head) > 4 * _COMMON and _is_quick_in_bf16(hidden):
        wanted, most, total = _sums_with_a_rough_tail(hidden, head, targets)
    else:
        wanted, most, total = sums(hidden, head, bias, targets)
    log_total = most + total.log()
    if copies is None:  # a flat row, where all ids tie, predicts nothing
        return log_total - wanted, (wanted == most) & (total < len(head))
    ids, weights = copies.by_id()
    rivals = (
        F.linear(hidden, head[ids], None if bias is None else bias[ids]) - log_total[:, None]
    ).exp() + weights
    best = torch.cat([rivals, 1 / total[:, None]], dim=1).amax(dim=1)
    copied, log_weights = copies.sums(targets)
    own = (wanted - log_total).logaddexp(copied.log())
    return log_weights - own, own.exp() > 0.9999 * best


def _is_quick_in_bf16(hidden: Tensor) -> bool:
    is_native = backend_of(hidden.device).best_precision() == "bf16"
    return is_native and serve(hidden) and available(torch.bfloat16)


def _sums_with_a_rough_tail(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """The rare ids are most of the work, and in their sum the errors of bf16 average out."""
    is_rare, own = targets >= _COMMON, (hidden * head[targets]).sum(dim=1)
    common = softmax_sums(hidden, head[:_COMMON], None, targets.clamp(max=_COMMON - 1))
    rare = softmax_sums(
        hidden, head[_COMMON:], None, (targets - _COMMON).clamp(min=0), torch.bfloat16
    )
    wanted, is_first = own.where(is_rare, common[0]), is_rare & (rare[0] == rare[1])
    most = common[1].maximum(wanted.where(is_first, rare[1]))
    total = common[2] * (common[1] - most).exp() + rare[2] * (rare[1] - most).exp()
    total += is_rare * ((own - most).exp() - (rare[0] - most).exp())  # the target's is exact
    return torch.stack([wanted, most, total])


def _softmax_sums(hidden: Tensor, head: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """As `kernels.head.softmax_sums`, with torch's products."""
    size = max(256, (2**19 if head.is_cpu else 2**26) // max(1, len(hidden)) // 64 * 64)
    wanted, most, total = torch.zeros(3, len(hidden), device=hidden.device)
    most = most - torch.inf
    for start in range(0, len(head), size):
        logits = F.linear(hidden, head[start : start + size]).float()
        logits = logits if bias is None else logits + bias[start : start + size]
        places = (targets - start).clamp(0, logits.shape[1] - 1)
        wanted = wanted.where(targets < start, logits.gather(1, places[:, None])[:, 0])
        before, most = most, most.maximum(logits.amax(dim=1))
        total = total * (before - most).exp() + (logits - most[:, None]).exp().sum(dim=1)
    return torch.stack([wanted, most, total])
