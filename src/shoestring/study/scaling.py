"""Scaling laws from runs over sizes and budgets, by iso-FLOP curves (Hoffmann et al., 2022)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shoestring.study.records import BestSize, Estimate, Scaling

_LEAST = 3  # sizes for a parabola, and budgets for a power law with a floor
_DRAWS, _COVERAGE, _FORECAST = 2000, 0.95, 10
_POWERS = np.geomspace(0.01, 1.5, 300)  # that the fall of the loss may have


class Point(NamedTuple):
    budget: float
    parameters: float
    tokens: float
    loss: float


class _UnsupportedError(Exception):
    pass


def fit_scaling(points: Sequence[Point], seed: int = 0, unit: str = "flops") -> Scaling:
    """Each budget's loss is a parabola in the log of the size, whose lowest point is the best."""
    try:
        return _fit(np.array(points, dtype=float).reshape(-1, 4), np.random.default_rng(seed))
    except _UnsupportedError as error:
        problem = str(error).format(unit=unit)
        if "Add larger" in problem and unit not in ("flops", "seconds"):
            problem = f"In equal {unit} the largest model wins. Give budgets of time or FLOPs."
        return {"problem": problem}


def _fit(points: np.ndarray, random: np.random.Generator) -> Scaling:
    budgets = np.unique(points[:, 0])
    if len(budgets) < _LEAST:
        raise _UnsupportedError(f"A fit needs {_LEAST} budgets, and there are {len(budgets)}.")
    curves = [_Curve(points[points[:, 0] == budget]) for budget in budgets]
    freedom = len(points) - 3 * len(curves)
    if freedom < 3:
        raise _UnsupportedError("Too few runs are left over to tell the noise. Add seeds or sizes.")
    # A parametric bootstrap. The noise is itself uncertain, so each draw has its own.
    squares = sum(curve.squares for curve in curves)
    noise = np.sqrt(squares / random.chisquare(freedom, _DRAWS))
    sizes, tokens, losses, skews = np.stack([c.lowest(noise, random) for c in curves], axis=1)
    x, ahead = np.log(budgets / budgets[-1]), np.log(_FORECAST)
    (size_power, size_at_last), (token_power, _) = (np.polyfit(x, y, 1) for y in (sizes, tokens))
    if not (np.diff(losses[:, 0]) < 0).all():
        raise _UnsupportedError("The best loss does not fall with every rise in the budget.")
    loss_power, forecast = _power_law(x, losses, ahead)
    best = [
        BestSize(budget=float(budget), parameters=float(np.exp(size)), loss=float(loss))
        for budget, size, loss in zip(budgets, sizes[:, 0], losses[:, 0], strict=True)
    ]
    return {
        "best": best,
        "exponents": {
            "parameters": _estimate(size_power),
            "tokens": _estimate(token_power),
            "loss": _estimate(-loss_power),
        },
        "forecast_budget": float(_FORECAST * budgets[-1]),
        "forecast": {
            "parameters": _estimate(np.exp(size_at_last + size_power * ahead + skews.mean(axis=0))),
            "loss": _estimate(forecast),
        },
    }


class _Curve:
    """Of one budget."""

    def __init__(self, points: np.ndarray) -> None:
        self._budget, self._sizes, self._losses = points[0, 0], np.log(points[:, 1]), points[:, 3]
        if len(np.unique(self._sizes)) < _LEAST:
            raise _UnsupportedError(
                f"The budget {self._budget:g} {{unit}} has fewer than {_LEAST} sizes."
            )
        self._tokens = np.polyfit(self._sizes, np.log(points[:, 2]), 1)
        self._fitted = np.polyval(np.polyfit(self._sizes, points[:, 3], 2), self._sizes)
        self.squares = float(np.square(points[:, 3] - self._fitted).sum())

    def lowest(self, noise: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The log of the best size, of its tokens, its loss, and how far a cubic would move it.

        Each is as fitted, then for each draw.
        """
        errors = np.r_[0, noise] * random.standard_normal((len(self._sizes), len(noise) + 1))
        a, b, c = np.polyfit(self._sizes, self._fitted[:, None] + errors, 2)
        size = -b / (2 * np.maximum(a, 1e-12))
        if not self._sizes.min() < size[0] < self._sizes.max():
            side = "larger" if size[0] > self._sizes.mean() else "smaller"
            raise _UnsupportedError(
                f"At {self._budget:g} {{unit}} the best size is outside those tried. Add {side} "
                "ones, in a new folder."
            )
        if (a <= 0).mean() > (1 - _COVERAGE) / 2:
            raise _UnsupportedError(
                f"At {self._budget:g} {{unit}} the sizes differ by no more than the noise. Add "
                "seeds, or sizes that are further apart."
            )
        size = size.clip(self._sizes.min() - 5, self._sizes.max() + 5)
        skew = self._slope(size, errors) / (-2 * np.maximum(a, a[0] / 4))  # a step of Newton's
        return np.stack([size, np.polyval(self._tokens, size), (a * size + b) * size + c, skew])

    def _slope(self, size: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Of a cubic. A curve's two sides differ, which moves every parabola's lowest point."""
        if len(np.unique(self._sizes)) == _LEAST:
            return np.zeros_like(size)
        middle = self._sizes.mean()
        a, b, c, _ = np.polyfit(self._sizes - middle, self._losses[:, None] + errors, 3)
        return (3 * a * (size - middle) + 2 * b) * (size - middle) + c


def _power_law(x: np.ndarray, losses: np.ndarray, ahead: float) -> tuple[np.ndarray, np.ndarray]:
    """For each draw, the α of L = E + A·budget^−α with E ≥ 0, and the loss further `ahead`."""
    errors, forecasts = [], []
    for power in _POWERS:
        shape = np.exp(-power * x)
        height, floor = np.polyfit(shape, losses, 1)
        height, floor = np.where(floor < 0, shape @ losses / (shape @ shape), height), floor.clip(0)
        errors.append(np.square(floor + height * shape[:, None] - losses).sum(axis=0))
        forecasts.append(floor + height * np.exp(-power * ahead))
    best = np.argmin(errors, axis=0)
    return _POWERS[best], np.take_along_axis(np.array(forecasts), best[None], axis=0)[0]


def _estimate(values: np.ndarray) -> Estimate:
    ends = np.quantile(values[1:], [(1 - _COVERAGE) / 2, (1 + _COVERAGE) / 2])
    return {"value": float(values[0]), "interval": ends.tolist()}
