import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from shoestring.kernels.build import available
from shoestring.models.loss import losses_and_errors, summed_cross_entropy, token_scores
from shoestring.models.pointer import PointerWeights


def problem(tokens, vocab=5000, width=16):
    torch.manual_seed(0)
    hidden, head = torch.randn(tokens, width), torch.randn(vocab, width) / 4
    return hidden.requires_grad_(), head.requires_grad_(), torch.randint(vocab, (tokens,))


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_loss_and_gradients_match_torch(bf16, tolerance):
    hidden, head, targets = problem(700)
    bias = torch.rand(len(head))
    expected = F.cross_entropy(F.linear(hidden, head, bias), targets, reduction="sum")
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss = summed_cross_entropy(hidden, head, targets, bias)
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    gradients = (torch.autograd.grad(value * 0.3, [hidden, head]) for value in (loss, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


def copies_for(targets):
    """Each target is the last of a row of its own."""
    ids = torch.cat([targets[:, None].repeat(1, 2), torch.randint(5000, (len(targets), 3))], dim=1)
    queries, keys = torch.ones(*ids.shape, 1), 6 + 20 * torch.rand(*ids.shape, 1).log()
    return PointerWeights(queries, keys.requires_grad_(), ids, torch.arange(4, ids.numel(), 5))


def test_the_loss_with_a_pointer_matches_autograd():
    hidden, head, targets = problem(700)
    copies = copies_for(targets)
    expected = F.cross_entropy(copies.mixed_into(hidden @ head.T), targets, reduction="sum")
    copied, log_totals = replace(copies).sums(targets)
    loss = summed_cross_entropy(hidden, head, targets, None, copied) + log_totals.sum()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = (torch.autograd.grad(v, [hidden, head, copies.keys]) for v in (loss, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("kernels", ["0", "1"])
@pytest.mark.parametrize("can_copy", [False, True])
def test_token_scores_match_torch(monkeypatch, kernels, can_copy):
    monkeypatch.setenv("SHOESTRING_KERNELS", kernels)
    hidden, head, targets = (tensor.detach() for tensor in problem(700))
    bias, copies = torch.rand(len(head)), copies_for(targets) if can_copy else None
    logits = hidden @ head.T + bias
    logits = copies.mixed_into(logits).detach() if copies else logits
    targets[::3] = logits.argmax(dim=1)[::3]
    losses, hits = token_scores(hidden, head, targets, bias, copies)
    torch.testing.assert_close(losses, F.cross_entropy(logits, targets, reduction="none"))
    assert torch.equal(hits, logits.argmax(dim=1) == targets)


def test_an_untrained_head_is_not_always_right():
    hidden, head, targets = (tensor.detach() for tensor in problem(10))
    assert not token_scores(hidden, head * 0, targets)[1].any()


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_the_loss_never_holds_all_logits():
    hidden, head, targets = problem(4096)
    with LargestTensor() as largest:
        summed_cross_entropy(hidden, head, targets).backward()
    assert largest.elements <= 4096 * 5000 / 16


def test_probabilities_are_not_rounded_to_bf16(monkeypatch):
    monkeypatch.setenv("SHOESTRING_KERNELS", "0")
    logits, targets = torch.tensor([[8.0, 0.0]], dtype=torch.bfloat16), torch.tensor([0])
    losses, errors = losses_and_errors(logits, None, targets)
    missed = 1 / (1 + math.exp(8))  # in bf16, 1 - this is 1
    assert losses.item() == pytest.approx(missed, rel=1e-2)
    assert errors[0].tolist() == pytest.approx([-missed, missed], rel=1e-2)


def test_a_rough_tail_leaves_the_mean_loss_and_the_hits_as_they_are(monkeypatch):
    monkeypatch.setattr("shoestring.devices.Backend.best_precision", lambda _: "bf16")
    monkeypatch.setattr("shoestring.models.loss._COMMON", 500)
    torch.manual_seed(0)
    hidden, head, targets = (
        torch.randn(600, 32),
        torch.randn(2500, 32) / 3,
        torch.randint(2500, [600]),
    )
    logits = hidden @ head.T
    targets[::2] = logits.argmax(dim=1)[::2]
    expected = F.cross_entropy(logits, targets, reduction="none")
    losses, hits = token_scores(hidden, head, targets, rare_come_last=True)
    assert 1e-5 < (losses - expected).abs().max() < 0.02 or not available(torch.bfloat16)
    assert losses.mean().item() == pytest.approx(expected.mean().item(), abs=5e-4)
    assert (hits != (logits.argmax(dim=1) == targets)).sum() < 10
