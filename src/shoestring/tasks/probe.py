"""Linear probes: a head fitted to frozen features, where fine-tuning starts (Kumar et al. 2022)."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shoestring.models.base import Model
from shoestring.models.transformer import Transformer

_STRENGTHS = (0.3, 1.0, 3.0, 10.0, 30.0, 100.0)  # 1/λ, for features of unit length
_MIDDLING_STRENGTH = 10.0
_STRENGTH_FACTOR = 3.0  # from one try of a search to the next
_FARTHEST_TRY = 4  # in such factors, from the middling strength
_LINEAR_GELU = 3.0  # from about here on, GELU(x) ≈ x
_ABSENT_CLASS_BIAS = -5.0
_MOST_ITERATIONS = 60
_FOLDS = 4
_MOST_ROWS_FOR_ALL_FOLDS = 1000  # with more, one fold tells enough
_MOST_LOGITS_FOR_ALL_FOLDS = 5000  # rows times classes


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


def straighten_head(model: Model) -> None:
    """Make the transform before our classifier, if there is one, pass its input on as it is."""
    if isinstance(model, Transformer) and model.config.head.has_transform:
        of_unit_size = torch.tensor([[1.0], [-1.0]]).expand(2, model.config.width)
        model.load_state_dict(linear_transform(of_unit_size), strict=False)


def classifier_input(model: Model, *inputs: Any) -> Tensor:
    """Run a classifier on the arguments of `classify`, and return what its last layer reads."""
    seen: list[Tensor] = []
    with model.output_layer.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        model.classify(*inputs)
    return seen[0]


def head_weights(model: Model, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    """Return by name the weights above the blocks, with these for the last layer."""
    last = {id(model.output_layer.weight): weight, id(model.output_layer.bias): bias}
    weights = {}
    for name, own in model.named_parameters():
        if id(own) in last or name.startswith(("transform.", "pooler.")):
            weights[name] = last.get(id(own), own).detach().cpu().contiguous()
    return weights


def balance_classes(targets: np.ndarray, classes: int) -> np.ndarray:
    """Return a weight for each class, under which all count alike and the mean row counts 1."""
    sizes = np.bincount(targets, minlength=classes)
    return len(targets) / np.count_nonzero(sizes) / sizes.clip(min=1)


def fit_balanced_classes(
    features: np.ndarray, targets: np.ndarray, classes: int
) -> tuple[Tensor, Tensor]:
    """Return a logistic regression in which all classes count alike, cross-validated for that."""
    inputs, mean, scale = _standardise(features, centre=True)
    weights = balance_classes(targets, classes)[targets]
    shuffled = np.random.default_rng(0).permutation(len(targets))
    by_class = shuffled[np.argsort(targets[shuffled], kind="stable")]
    folds = [by_class[fold::_FOLDS] for fold in range(_FOLDS)]
    if len(inputs) * classes > _MOST_LOGITS_FOR_ALL_FOLDS:
        folds = folds[:1]

    def fit(rows: np.ndarray, strength: float) -> tuple[np.ndarray, np.ndarray]:
        return _fit_logistic(inputs[rows], targets[rows], classes, True, strength, "balanced")

    def held_out_loss(strength: float) -> float:
        total = 0.0
        for held in folds:
            rest = np.setdiff1d(shuffled, held)
            held = held[np.isin(targets[held], targets[rest])]  # no penalty helps an unseen class
            weight, bias = fit(rest, strength)
            logits = torch.tensor(inputs[held] @ weight.T + bias)
            losses = F.cross_entropy(logits, torch.tensor(targets[held]), reduction="none")
            total += float(losses.numpy() @ weights[held])
        return total

    return _undo_standardising(*fit(shuffled, _search_strength(held_out_loss)), mean, scale)


def _search_strength(loss_at: Callable[[float], float]) -> float:
    """Walk from the middling strength in the direction in which the loss falls, while it does."""

    @cache
    def loss_after(steps: int) -> float:
        return loss_at(_MIDDLING_STRENGTH * _STRENGTH_FACTOR**steps)

    best = 0
    for step in (1, -1):
        while abs(best + step) <= _FARTHEST_TRY and loss_after(best + step) < loss_after(best):
            best += step
    return _MIDDLING_STRENGTH * _STRENGTH_FACTOR**best


def fit_balanced_label_sets(features: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of `fit_balanced_classes` for each label against the rest."""
    return _join_labels([fit_balanced_classes(features, column, 2) for column in targets.T])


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
    inputs: np.ndarray,
    targets: np.ndarray,
    classes: int,
    has_bias: bool,
    strength: float,
    class_weight: str | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a row of weights and a bias for each class, even for one that these rows lack."""
    from sklearn.linear_model import LogisticRegression

    weight = np.zeros((classes, inputs.shape[1]))
    bias = np.full(classes, _ABSENT_CLASS_BIAS)
    seen = np.unique(targets)
    if len(seen) < 2:
        bias[seen] = 0
        return weight, bias
    model = LogisticRegression(
        C=strength, fit_intercept=has_bias, class_weight=class_weight, max_iter=_MOST_ITERATIONS
    )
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
    strengths = [_MIDDLING_STRENGTH]
    return _join_labels([fit_classes(features, each, 2, has_bias, strengths) for each in targets.T])


def _join_labels(models: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Return one row of weights and one bias for each model of two classes: yes less no."""
    weights = [weight[1] - weight[0] for weight, _ in models]
    biases = [bias[1] - bias[0] for _, bias in models]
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
