"""Charts as SVG. Names stay out of them: the page has one legend for all."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8c564b")
_MOST_POINTS = 160


class Curve(NamedTuple):
    colour: str
    x: np.ndarray
    y: np.ndarray


class Thinned:
    """Any number of rows, held as a few means of neighbours, which also smooths. None is NaN."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._rows, self._rows_per_point = names, 0, 1
        self._sums = np.zeros((_MOST_POINTS, len(names)))

    def add(self, row: Mapping[str, float | None]) -> None:
        if self._rows == _MOST_POINTS * self._rows_per_point:
            merged = self._sums[::2] + self._sums[1::2]
            self._sums = np.concatenate([merged, np.zeros_like(merged)])
            self._rows_per_point *= 2
        values = np.array([row.get(name) for name in self._names], dtype=float)
        self._sums[self._rows // self._rows_per_point] += values
        self._rows += 1

    def __getitem__(self, name: str) -> np.ndarray:
        counts = np.diff(np.arange(0, self._rows, self._rows_per_point), append=self._rows)
        return self._sums[: len(counts), self._names.index(name)] / counts


def line_chart(curves: Sequence[Curve], across: str, up: str, log: bool = False) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((4.6, 3.0), layout="constrained")
    axes: Any = figure.subplots()
    for colour, x, y in curves:
        axes.plot(
            x, y, color=colour, linewidth=1.1, marker="o" if len(x) < 12 else None, markersize=3
        )
    axes.set(xlabel=across, ylabel=up)
    if log and any((curve.y > 0).any() for curve in curves):
        axes.set_yscale("log")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "shoestring"}):
        figure.savefig(
            text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None}
        )
    return text.getvalue()
