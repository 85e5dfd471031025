"""Scaling laws from runs over sizes and budgets, by iso-FLOP curves (Hoffmann et al., 2022).

The intervals come from a parametric bootstrap. So each quantity here is an array: first its value
as fitted, and then its value in each draw.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shoestring.study.records import BestSize, Estimate, Scaling

_LEAST = 3  # sizes for a parabola, and budgets for a power law with a floor
_DRAWS = 2000
_COVERAGE = 0.95
_FORECAST = 10  # times the largest budget
_POWERS = np.geomspace(0.01, 1.5, 300)  # that the fall of the loss may have
_FARTHEST_DRAW = 5  # in the logarithm of the size, from the sizes that were tried


class Point(NamedTuple):
    """One finished run."""

    budget: float
    parameters: float
    tokens: float
    loss: float


class _Minimum(NamedTuple):
    """The lowest point of one budget's parabola."""

    log_size: np.ndarray
    log_tokens: np.ndarray
    loss: np.ndarray
    skew: np.ndarray  # how far a cubic would move `log_size`


class _UnsupportedError(Exception):
    """The runs cannot support a fit. The message says why."""


def fit_scaling(points: Sequence[Point], seed: int = 0, unit: str = "flops") -> Scaling:
    """Fit how the best size and loss follow the budget, or say why that cannot be done."""
    table = np.array(points, dtype=float).reshape(-1, len(Point._fields))
    try:
        return _fit_laws(table, unit, np.random.default_rng(seed))
    except _UnsupportedError as error:
        return {"problem": str(error)}


def _fit_laws(points: np.ndarray, unit: str, random: np.random.Generator) -> Scaling:
    budgets = np.unique(points[:, 0])
    if len(budgets) < _LEAST:
        raise _UnsupportedError(f"A fit needs {_LEAST} budgets, and there are {len(budgets)}.")
    curves = [_Parabola(points[points[:, 0] == budget], unit) for budget in budgets]
    noise = _draw_noise(curves, len(points), random)
    minima = [curve.find_minimum(noise, random) for curve in curves]
    log_sizes, log_tokens, losses, skews = np.stack(minima, axis=1)
    if not (np.diff(losses[:, 0]) < 0).all():
        raise _UnsupportedError("The best loss does not fall with every rise in the budget.")
    log_budgets = np.log(budgets / budgets[-1])
    ahead = np.log(_FORECAST)
    size_power, last_log_size = np.polyfit(log_budgets, log_sizes, 1)
    token_power, _ = np.polyfit(log_budgets, log_tokens, 1)
    loss_power, loss_ahead = _fit_power_law(log_budgets, losses, ahead)
    size_ahead = np.exp(last_log_size + size_power * ahead + skews.mean(axis=0))
    best = [
        BestSize(budget=float(budget), parameters=float(np.exp(size)), loss=float(loss))
        for budget, size, loss in zip(budgets, log_sizes[:, 0], losses[:, 0], strict=True)
    ]
    return {
        "best": best,
        "exponents": {
            "parameters": _with_interval(size_power),
            "tokens": _with_interval(token_power),
            "loss": _with_interval(-loss_power),
        },
        "forecast_budget": float(_FORECAST * budgets[-1]),
        "forecast": {"parameters": _with_interval(size_ahead), "loss": _with_interval(loss_ahead)},
    }


def _draw_noise(curves: list["_Parabola"], runs: int, random: np.random.Generator) -> np.ndarray:
    """Draw a standard deviation of the loss for each draw, since that is itself uncertain."""
    freedom = runs - 3 * len(curves)
    if freedom < 3:
        raise _UnsupportedError("Too few runs are left over to tell the noise. Add seeds or sizes.")
    squares = sum(curve.squared_error for curve in curves)
    return np.sqrt(squares / random.chisquare(freedom, _DRAWS))


class _Parabola:
    """The loss at one budget, as a parabola in the logarithm of the model's size."""

    def __init__(self, points: np.ndarray, unit: str) -> None:
        budgets, parameters, tokens, self._losses = points.T
        self._unit = unit
        self._budget = f"{budgets[0]:g} {unit}"
        self._sizes = np.log(parameters)
        if len(np.unique(self._sizes)) < _LEAST:
            raise _UnsupportedError(f"The budget {self._budget} has fewer than {_LEAST} sizes.")
        self._token_line = np.polyfit(self._sizes, np.log(tokens), 1)
        self._fitted = np.polyval(np.polyfit(self._sizes, self._losses, 2), self._sizes)
        self.squared_error = float(np.square(self._losses - self._fitted).sum())

    def find_minimum(self, noise: np.ndarray, random: np.random.Generator) -> _Minimum:
        """Return the lowest point as fitted, and after adding errors of each size in `noise`."""
        errors = np.r_[0, noise] * random.standard_normal((len(self._sizes), len(noise) + 1))
        a, b, c = np.polyfit(self._sizes, self._fitted[:, None] + errors, 2)
        size = -b / (2 * np.maximum(a, 1e-12))
        self._require_inside(size[0])
        if (a <= 0).mean() > (1 - _COVERAGE) / 2:
            raise _UnsupportedError(
                f"At {self._budget} the sizes differ by no more than the noise. Add "
                "seeds, or sizes that are further apart."
            )
        size = size.clip(self._sizes.min() - _FARTHEST_DRAW, self._sizes.max() + _FARTHEST_DRAW)
        return _Minimum(
            log_size=size,
            log_tokens=np.polyval(self._token_line, size),
            loss=(a * size + b) * size + c,
            skew=self._slope_of_cubic(size, errors) / (-2 * np.maximum(a, a[0] / 4)),  # Newton
        )

    def _require_inside(self, best_size: float) -> None:
        """Refuse a best size that lies beyond those that were tried."""
        if self._sizes.min() < best_size < self._sizes.max():
            return
        side = "larger" if best_size > self._sizes.mean() else "smaller"
        if side == "larger" and self._unit not in ("flops", "seconds"):
            raise _UnsupportedError(
                f"In equal {self._unit} the largest model wins. Give budgets of time or FLOPs."
            )
        raise _UnsupportedError(
            f"At {self._budget} the best size is outside those tried. Add {side} "
            "ones, in a new folder."
        )

    def _slope_of_cubic(self, size: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Return a cubic's slope at `size`: a curve's two sides differ, unlike a parabola's."""
        if len(np.unique(self._sizes)) == _LEAST:
            return np.zeros_like(size)
        middle = self._sizes.mean()
        a, b, c, _ = np.polyfit(self._sizes - middle, self._losses[:, None] + errors, 3)
        return (3 * a * (size - middle) + 2 * b) * (size - middle) + c


def _fit_power_law(
    log_budgets: np.ndarray, losses: np.ndarray, ahead: float
) -> tuple[np.ndarray, np.ndarray]:
    """Fit L = E + A·budget^−α with E ≥ 0. Return α, and the loss at the log budget `ahead`."""
    errors = []
    forecasts = []
    for power in _POWERS:
        shape = np.exp(-power * log_budgets)
        height, floor = np.polyfit(shape, losses, 1)
        height_without_floor = shape @ losses / (shape @ shape)
        height = np.where(floor < 0, height_without_floor, height)
        floor = floor.clip(0)
        errors.append(np.square(floor + height * shape[:, None] - losses).sum(axis=0))
        forecasts.append(floor + height * np.exp(-power * ahead))
    best = np.argmin(errors, axis=0)
    return _POWERS[best], np.take_along_axis(np.array(forecasts), best[None], axis=0)[0]


def _with_interval(values: np.ndarray) -> Estimate:
    """Return a quantity's fitted value, with the central interval of its draws."""
    ends = np.quantile(values[1:], [(1 - _COVERAGE) / 2, (1 + _COVERAGE) / 2])
    return {"value": float(values[0]), "interval": ends.tolist()}
