"""Cross-entropy over a large vocabulary: fused for training, and exact for evaluation."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shoestring.devices import backend_of
from shoestring.kernels.build import serve
from shoestring.kernels.elementwise import softmax_errors, softmax_sums
from shoestring.models.pointer import PointerWeights

_TINY = 1e-30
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
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    if not head.is_cpu and (padding := -len(head) % _MULTIPLE):
        bias = F.pad(head.new_zeros(len(head)) if bias is None else bias, (0, padding), value=-1e4)
        head = F.pad(head, (0, 0, 0, padding))
    with torch.autocast(device, enabled=False):
        return _CrossEntropy.apply(hidden, head, targets, bias, copied, dtype, kernel)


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


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        bias: Tensor | None,
        copied: Tensor | None,
        dtype: torch.dtype,
        kernel: Kernel,
    ) -> Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient, head_gradient = torch.empty_like(hidden), torch.zeros_like(head)
        bias_gradient = head.new_zeros(len(head)) if ctx.needs_input_grad[3] else None
        copied_gradient = None if copied is None else torch.empty_like(copied)
        hidden, head = hidden.to(dtype), head.to(dtype)
        size = _chunk_size(head)
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            logits, wanted = F.linear(hidden[chunk], head), targets[chunk]
            for each in (logits, wanted):  # so that one compiled kernel serves any chunk
                torch._dynamo.maybe_mark_dynamic(each, 0)
            losses, errors = kernel(logits, bias, wanted)
            if copied is not None and copied_gradient is not None:
                own = (-losses).exp() + _TINY
                either = own + copied[chunk]
                losses, copied_gradient[chunk] = -either.log(), -1 / either
                errors *= (own / either)[:, None]
            loss += losses.sum()
            hidden_gradient[chunk] = errors @ head
            if dtype == head_gradient.dtype:
                head_gradient.addmm_(errors.T, hidden[chunk])
            else:
                head_gradient += errors.T @ hidden[chunk]
            if bias_gradient is not None:
                bias_gradient += errors.sum(dim=0)
        ctx.save_for_backward(hidden_gradient, head_gradient, bias_gradient, copied_gradient)
        return loss

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, *others = (None if g is None else g * outer[0] for g in ctx.saved_tensors)
        return hidden, head, None, *others, None, None


@torch.no_grad()
def token_scores(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    copies: PointerWeights | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether it was the likeliest."""
    bias = torch.zeros(len(head), device=head.device) if bias is None else bias.float()
    size = max(256, (2**19 if head.is_cpu else 2**26) // max(1, len(hidden)) // 64 * 64)
    wanted, most, total = torch.zeros(3, len(hidden), device=hidden.device)
    most = most - torch.inf
    for start in range(0, len(head), size):
        logits, shift = F.linear(hidden, head[start : start + size]), bias[start : start + size]
        places = (targets - start).clamp(0, len(shift) - 1)
        wanted = wanted.where(targets < start, logits.gather(1, places[:, None])[:, 0])
        top, part = _sums(logits, shift)
        before, most = most, most.maximum(top)
        total = total * (before - most).exp() + part * (top - most).exp()
    wanted, log_total = wanted + bias[targets], most + total.log()
    if copies is None:  # a flat row, where all ids tie, predicts nothing
        return log_total - wanted, (wanted == most) & (total < len(head))
    ids, weights = copies.by_id()
    rivals = (F.linear(hidden, head[ids]) + bias[ids] - log_total[:, None]).exp() + weights
    best = torch.cat([rivals, 1 / total[:, None]], dim=1).amax(dim=1)
    own = (wanted - log_total).logaddexp(copies.weight_of(targets).log())
    return copies.log_total() - own, own.exp() > 0.9999 * best


def _sums(logits: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    if serve(logits):
        return softmax_sums(logits, bias)
    logits = logits + bias
    most = logits.amax(dim=1)
    return most, (logits - most[:, None]).exp().sum(dim=1)
