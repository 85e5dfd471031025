"""Linear probes: a head fitted to frozen features, where fine-tuning starts (Kumar et al. 2022)."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_STRENGTHS = (0.3, 1.0, 3.0, 10.0, 30.0, 100.0)  # 1/λ, for features of unit length
_MIDDLING_STRENGTH = 10.0
_LINEAR_GELU = 3.0  # from about here on, GELU(x) ≈ x
_ABSENT_CLASS_BIAS = -5.0
_MOST_ITERATIONS = 60
_FOLDS = 4
_MOST_ROWS_FOR_ALL_FOLDS = 1000  # with more, one fold tells enough


def linear_transform(pooled: Tensor) -> dict[str, Tensor]:
    """Return weights under which a head's dense, GELU and norm only centre and normalize."""
    mean = pooled.mean(dim=0)
    width = pooled.shape[1]
    scale = 1 / (pooled - mean).std().clamp(min=1e-6)
    return {
        "transform.dense.weight": scale * torch.eye(width),
        "transform.dense.bias": _LINEAR_GELU - scale * mean,
        "transform.norm.weight": torch.ones(width),
    }


def fit_classes(
    features: np.ndarray,
    targets: np.ndarray,
    classes: int,
    has_bias: bool,
    strengths: Sequence[float] = _STRENGTHS,
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a logistic regression, its penalty cross-validated."""
    inputs, mean, scale = _standardise(features, has_bias)
    fold_of = np.arange(len(inputs)) % _FOLDS
    folds = _FOLDS if len(inputs) <= _MOST_ROWS_FOR_ALL_FOLDS else 1

    def held_out_loss(strength: float) -> float:
        total = 0.0
        for fold in range(folds):
            held = fold_of == fold
            weight, bias = _fit_logistic(inputs[~held], targets[~held], classes, has_bias, strength)
            logits = torch.tensor(inputs[held] @ weight.T + bias)
            total += float(F.cross_entropy(logits, torch.tensor(targets[held]), reduction="sum"))
        return total

    best = strengths[0]
    if len(strengths) > 1:
        best = min(strengths, key=held_out_loss)
    weight, bias = _fit_logistic(inputs, targets, classes, has_bias, best)
    return _undo_standardising(weight, bias, mean, scale)


def _fit_logistic(
    inputs: np.ndarray, targets: np.ndarray, classes: int, has_bias: bool, strength: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return a row of weights and a bias for each class, even for one that these rows lack."""
    from sklearn.linear_model import LogisticRegression

    weight = np.zeros((classes, inputs.shape[1]))
    bias = np.full(classes, _ABSENT_CLASS_BIAS)
    seen = np.unique(targets)
    if len(seen) < 2:
        bias[seen] = 0
        return weight, bias
    model = LogisticRegression(C=strength, fit_intercept=has_bias, max_iter=_MOST_ITERATIONS)
    with warnings.catch_warnings(action="ignore"):  # a start need not have converged
        model.fit(inputs, targets)
    shares = np.ones(len(seen))
    if len(seen) == 2:  # scikit-learn then gives one row: the second class less the first
        shares = np.array([-0.5, 0.5])
    weight[seen] = shares[:, None] * model.coef_
    bias[seen] = shares * model.intercept_
    return weight, bias


def fit_label_sets(
    features: np.ndarray, targets: np.ndarray, has_bias: bool
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a logistic regression for each label against the rest."""
    weights = []
    biases = []
    for column in targets.T:
        weight, bias = fit_classes(features, column, 2, has_bias, [_MIDDLING_STRENGTH])
        weights.append(weight[1] - weight[0])
        biases.append(bias[1] - bias[0])
    return torch.stack(weights), torch.stack(biases)


def fit_numbers(features: np.ndarray, targets: np.ndarray, has_bias: bool) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a ridge regression, with the least leave-one-out error."""
    from sklearn.linear_model import RidgeCV

    inputs, mean, scale = _standardise(features, has_bias)
    with warnings.catch_warnings(action="ignore"):  # of a single row
        model = RidgeCV(np.logspace(-2, 3, 11), fit_intercept=has_bias).fit(inputs, targets)
    return _undo_standardising(model.coef_[None], np.atleast_1d(model.intercept_), mean, scale)


def _standardise(features: np.ndarray, centre: bool) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the features at about unit length, with the mean and the scale that were taken out.

    One scale serves all channels, so that the penalty favours the directions that vary most.
    """
    mean = np.zeros(features.shape[1], features.dtype)
    if centre:
        mean = features.mean(axis=0)
    scale = max(1e-3, float(np.sqrt(np.square(features - mean).sum(axis=1).mean())))
    return (features - mean) / scale, mean, scale


def _undo_standardising(
    weight: np.ndarray, bias: np.ndarray, mean: np.ndarray, scale: float
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias that give the same outputs from the raw features."""
    return torch.tensor(weight / scale).float(), torch.tensor(bias - weight @ mean / scale).float()
