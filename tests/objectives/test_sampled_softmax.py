import numpy as np
import pytest

from shoestring.objectives.loss import SampledSoftmax


def test_the_sampled_softmax_estimates_the_whole_sum():
    rng = np.random.default_rng(0)
    counts = 1e6 / np.arange(1, 2001)
    weights = np.exp(rng.normal(size=2000))
    softmax, estimates = SampledSoftmax(counts, negatives=100, seed=0), []
    for step in range(300):
        targets = rng.choice(2000, 200, p=counts / counts.sum())
        (ids, bias, _), places = softmax.draw(targets, step)
        assert (ids.numpy()[places] == targets).all()
        assert len(ids) < 400
        estimates.append((weights[ids.numpy()] * bias.exp().numpy()).sum())
    assert np.mean(estimates) == pytest.approx(weights.sum(), rel=0.03)


def test_targets_from_outside_the_text_get_no_correction():
    softmax = SampledSoftmax(np.arange(2000.0), negatives=100, seed=0, always=[0, 1])
    (ids, bias, _), _ = softmax.draw(np.array([0, 1999]), step=0)
    assert (ids[:2].tolist(), bias[:2].tolist()) == ([0, 1], [0, 0])
