"""The dropout kernel, against what dropout is."""

import pytest
import torch

from shoestring.kernels.dropout import hashed_dropout


def test_it_drops_its_share_independently_and_scales_the_rest():
    torch.manual_seed(0)
    first, second = (hashed_dropout(torch.ones(301, 333), 0.25) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.005)
    for one, other in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert (one + other == 0).float().mean() == pytest.approx(1 / 16, abs=0.003)


def test_its_gradients_use_the_same_mask_and_a_seed_repeats_it():
    x, residual, outer = (torch.randn(7, 19, requires_grad=True) for _ in range(3))
    torch.manual_seed(1)
    mask = hashed_dropout(torch.ones(7, 19), 0.4)
    torch.manual_seed(1)
    y = hashed_dropout(x, 0.4, residual)
    y.backward(outer)
    torch.testing.assert_close(y, residual + x * mask)
    torch.testing.assert_close((x.grad, residual.grad), (outer * mask, outer))


def test_the_mask_is_the_same_without_the_kernel(monkeypatch):
    def drop():
        torch.manual_seed(2)
        return hashed_dropout(torch.ones(5, 7, 37), 0.3, torch.ones(5, 7, 37))

    expected = drop()
    monkeypatch.setenv("SHOESTRING_KERNELS", "0")
    torch.testing.assert_close(drop(), expected)
