"""Drawing charts as SVG."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shoestring.settings.keys import Flat
from shoestring.study.records import Scaling
from shoestring.study.scaling import Point

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8c564b")
_FEW_POINTS = 12  # a curve of fewer marks each of them


class Curve(NamedTuple):
    colour: str
    x: np.ndarray
    y: np.ndarray


def nth_colour(number: int) -> str:
    """Return a colour of the palette, which starts over once it has run out."""
    return _COLOURS[number % len(_COLOURS)]


def line_chart(curves: Sequence[Curve], across: str, up: str, log: bool = False) -> str | None:
    """Draw the curves on axes with these names, or return None if none of them rises or falls.

    With `log`, the axis up is logarithmic.
    """
    if not any(len(np.unique(curve.y[np.isfinite(curve.y)].round(9))) > 1 for curve in curves):
        return None
    axes = new_axes(across, up)
    for colour, x, y in curves:
        marker = "o" if len(x) < _FEW_POINTS else None
        axes.plot(x, y, color=colour, linewidth=1.1, marker=marker, markersize=3)
    if log and any((curve.y > 0).any() for curve in curves):
        axes.set_yscale("log")
    return to_svg(axes)


def grid_chart(cells: Sequence[tuple[Flat, float | None]], title: str) -> str | None:
    """Draw each variant's mean score in a heat map, or return None if they make no full grid.

    The last setting that varies runs across, and the others down.
    """
    keys = [key for key in cells[0][0] if len({str(own.get(key)) for own, _ in cells}) > 1]
    if not keys:
        return None
    *down, across = keys
    means = {}
    for settings, mean in cells:
        row = ", ".join(str(settings.get(key)) for key in down)
        means[row, str(settings.get(across))] = mean
    rows = list(dict.fromkeys(row for row, _ in means))
    columns = list(dict.fromkeys(column for _, column in means))
    if not len(cells) == len(means) == len(rows) * len(columns):
        return None
    values = np.array([[means[row, column] for column in columns] for row in rows], dtype=float)
    axes = new_axes(across, ", ".join(down))
    axes.imshow(values, cmap="viridis", alpha=0.5, aspect="auto")
    axes.set_xticks(range(len(columns)), columns)
    axes.set_yticks(range(len(rows)), rows)
    axes.set_title(title)
    axes.grid(False)
    for (y, x), value in np.ndenumerate(values):
        axes.text(x, y, f"{value:.4g}", ha="center", va="center", fontsize=8)
    return to_svg(axes)


def scaling_charts(points: Sequence[Point], fit: Scaling, metric: str, unit: str) -> dict[str, str]:
    """Draw loss against size for each budget and, if a law was fitted, its forecasts."""
    name = "iso-FLOP curves" if unit == "flops" else "curves of equal budget"
    charts = {name: _draw_equal_budgets(np.array(points), metric, unit)}
    if "best" in fit:
        for key, title in (("parameters", "best size"), ("loss", f"best {metric}")):
            charts[title] = _draw_forecast(fit, key, title, unit)
    return charts


def _draw_equal_budgets(points: np.ndarray, metric: str, unit: str) -> str:
    axes = new_axes("parameters", metric)
    for number, budget in enumerate(np.unique(points[:, 0])):
        _, sizes, _, losses = points[points[:, 0] == budget].T
        colour = nth_colour(number)
        axes.semilogx(sizes, losses, "o", color=colour, markersize=3, label=f"{budget:g} {unit}")
        if len(np.unique(sizes)) > 2:
            x = np.geomspace(sizes.min(), sizes.max())
            parabola = np.polyfit(np.log(sizes), losses, 2)
            axes.plot(x, np.polyval(parabola, np.log(x)), color=colour, linewidth=1.1)
    axes.legend(fontsize=8, frameon=False)
    return to_svg(axes)


def _draw_forecast(fit: Scaling, key: str, title: str, unit: str) -> str:
    axes = new_axes(f"budget in {unit}", title)
    best: Sequence[Mapping[str, Any]] = fit["best"]
    axes.loglog([each["budget"] for each in best], [each[key] for each in best], "o-")
    budget = fit["forecast_budget"]
    forecast = fit["forecast"][key]
    axes.plot([budget, budget], forecast["interval"], color=nth_colour(1))
    axes.plot(budget, forecast["value"], "o", color=nth_colour(1), label="forecast")
    axes.legend(fontsize=8, frameon=False)
    return to_svg(axes)


def new_axes(across: str, up: str) -> Any:
    """Return the axes of a new chart, with these names."""
    from matplotlib.figure import Figure

    axes = Figure((4.6, 3.0), layout="constrained").add_subplot(xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def to_svg(axes: Any) -> str:
    """Return a finished chart as SVG, the same bytes each time."""
    from matplotlib import rc_context

    text = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "shoestring"}):
        axes.figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    axes.figure.clear()  # its cycles would else keep every chart until a full collection
    return text.getvalue()
