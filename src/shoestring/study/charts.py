"""Charts, as SVG."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shoestring.settings.keys import Flat
from shoestring.study.records import Scaling
from shoestring.study.scaling import Point

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8c564b")


class Curve(NamedTuple):
    colour: str
    x: np.ndarray
    y: np.ndarray


def line_chart(curves: Sequence[Curve], across: str, up: str, log: bool = False) -> str:
    axes = _axes(across, up)
    for colour, x, y in curves:
        axes.plot(
            x, y, color=colour, linewidth=1.1, marker="o" if len(x) < 12 else None, markersize=3
        )
    if log and any((curve.y > 0).any() for curve in curves):
        axes.set_yscale("log")
    return _svg(axes)


def grid_chart(cells: Sequence[tuple[Flat, float | None]], metric: str) -> str | None:
    """The last setting runs across, and the others down. None if the cells make no full grid."""
    keys = [key for key in cells[0][0] if len({str(own.get(key)) for own, _ in cells}) > 1]
    means = {
        (", ".join(str(own.get(key)) for key in keys[:-1]), str(own.get(keys[-1]))): mean
        for own, mean in (cells if keys else ())
    }
    rows, columns = ([*dict.fromkeys(place[side] for place in means)] for side in (0, 1))
    if not len(cells) == len(means) == len(rows) * len(columns):
        return None
    values = np.array([[means[row, column] for column in columns] for row in rows], dtype=float)
    axes = _axes(keys[-1], ", ".join(keys[:-1]))
    axes.imshow(values, cmap="viridis", alpha=0.5, aspect="auto")
    axes.set_xticks(range(len(columns)), columns), axes.set_yticks(range(len(rows)), rows)
    axes.set_title(metric), axes.grid(False)
    for (row, column), value in np.ndenumerate(values):
        axes.text(column, row, f"{value:.4g}", ha="center", va="center", fontsize=8)
    return _svg(axes)


def scaling_charts(
    points: Sequence[Point], fit: Scaling, metric: str, unit: str
) -> Mapping[str, str]:
    axes, table = _axes("parameters", metric), np.array(points)
    for number, budget in enumerate(np.unique(table[:, 0])):
        _, sizes, _, losses = table[table[:, 0] == budget].T
        colour = COLOURS[number % len(COLOURS)]
        axes.semilogx(sizes, losses, "o", color=colour, markersize=3, label=f"{budget:g} {unit}")
        if len(np.unique(sizes)) > 2:
            x = np.geomspace(sizes.min(), sizes.max())
            parabola = np.polyfit(np.log(sizes), losses, 2)
            axes.plot(x, np.polyval(parabola, np.log(x)), color=colour, linewidth=1.1)
    axes.legend(fontsize=8, frameon=False)
    charts = {"iso-FLOP curves" if unit == "flops" else "curves of equal budget": _svg(axes)}
    for key, title in (
        (("parameters", "best size"), ("loss", f"best {metric}")) if "best" in fit else ()
    ):
        axes, ahead = _axes(f"budget in {unit}", title), fit["forecast"][key]
        best: Sequence[Mapping[str, Any]] = fit["best"]
        axes.loglog([each["budget"] for each in best], [each[key] for each in best], "o-")
        axes.plot([fit["forecast_budget"]] * 2, ahead["interval"], color=COLOURS[1])
        axes.plot(fit["forecast_budget"], ahead["value"], "o", color=COLOURS[1], label="forecast")
        axes.legend(fontsize=8, frameon=False)
        charts[title] = _svg(axes)
    return charts


def _axes(across: str, up: str) -> Any:
    from matplotlib.figure import Figure

    axes = Figure((4.6, 3.0), layout="constrained").add_subplot(xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _svg(axes: Any) -> str:
    from matplotlib import rc_context

    text = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "shoestring"}):
        axes.figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    axes.figure.clear()  # its cycles would else keep every chart until a full collection
    return text.getvalue()
