"""Linear probes: a head fitted to frozen features, where fine-tuning starts (Kumar et al. 2022)."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_STRENGTHS = (0.3, 1.0, 3.0, 10.0, 30.0, 100.0)  # 1/λ, for features of unit length
_LINEAR_GELU = 3.0  # from about here on, GELU(x) ≈ x


def linear_transform(pooled: Tensor) -> dict[str, Tensor]:
    """Weights under which a head's dense, GELU and norm only centre and normalize their input."""
    mean, width = pooled.mean(dim=0), pooled.shape[1]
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
    """Logistic regression, with the penalty that gives the least loss in cross-validation."""
    from sklearn.linear_model import LogisticRegression

    x, mean, scale = _standardised(features, has_bias)
    weight, bias = np.zeros((classes, x.shape[1])), np.zeros(classes)

    def fit(strength: float, rows: np.ndarray | slice) -> None:
        weight[:], bias[:] = 0, -5.0  # for a class that these rows lack
        if len(seen := np.unique(targets[rows])) < 2:
            bias[seen] = 0
            return
        model = LogisticRegression(C=strength, fit_intercept=has_bias, max_iter=60)
        with warnings.catch_warnings(action="ignore"):  # a start need not have converged
            model.fit(x[rows], targets[rows])
        sides = np.array([-0.5, 0.5]) if len(seen) == 2 else np.ones(len(seen))
        weight[seen], bias[seen] = sides[:, None] * model.coef_, sides * model.intercept_

    def loss(strength: float) -> float:
        total, folds = 0.0, np.arange(len(x)) % 4
        for fold in range(4 if len(x) <= 1000 else 1):
            fit(strength, folds != fold)
            logits = torch.tensor(x[folds == fold] @ weight.T + bias)
            total += float(
                F.cross_entropy(logits, torch.tensor(targets[folds == fold]), reduction="sum")
            )
        return total

    fit(min(strengths, key=loss) if strengths[1:] else strengths[0], slice(None))
    return _unstandardised(weight, bias, mean, scale)


def fit_label_sets(
    features: np.ndarray, targets: np.ndarray, has_bias: bool
) -> tuple[Tensor, Tensor]:
    """Each label against the rest, with a middling penalty."""
    fits = [fit_classes(features, column, 2, has_bias, [10.0]) for column in targets.T]
    weights, biases = (
        torch.stack([each[1] - each[0] for each in part]) for part in zip(*fits, strict=True)
    )
    return weights, biases


def fit_numbers(features: np.ndarray, targets: np.ndarray, has_bias: bool) -> tuple[Tensor, Tensor]:
    """Ridge regression, with the penalty that gives the least leave-one-out error."""
    from sklearn.linear_model import RidgeCV

    x, mean, scale = _standardised(features, has_bias)
    with warnings.catch_warnings(action="ignore"):  # of a single row
        model = RidgeCV(np.logspace(-2, 3, 11), fit_intercept=has_bias).fit(x, targets)
    return _unstandardised(model.coef_[None], np.atleast_1d(model.intercept_), mean, scale)


def _standardised(features: np.ndarray, centred: bool) -> tuple[np.ndarray, np.ndarray, float]:
    """One scale for all channels, so that the penalty favours the directions that vary most."""
    mean = features.mean(axis=0) if centred else np.zeros(features.shape[1], features.dtype)
    scale = max(1e-3, float(np.sqrt(np.square(features - mean).sum(axis=1).mean())))
    return (features - mean) / scale, mean, scale


def _unstandardised(
    weight: np.ndarray, bias: np.ndarray, mean: np.ndarray, scale: float
) -> tuple[Tensor, Tensor]:
    return torch.tensor(weight / scale).float(), torch.tensor(bias - weight @ mean / scale).float()
