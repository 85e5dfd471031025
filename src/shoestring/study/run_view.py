"""What a report shows of one run, in memory that does not grow with the run's length."""

from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shoestring.errors import InputError
from shoestring.observers.files import read_metrics
from shoestring.records import Line
from shoestring.settings.keys import shareable
from shoestring.store.run_folder import RunFolder

_MOST_POINTS = 160
_MOST_RECOVERIES = 50
_MOST_SAMPLES = 5
_UPDATE_COLUMNS = (
    *("progress", "tokens", "seconds", "loss", "lr"),
    *("rows", "layers", "gradient_norm", "tokens_per_second"),
)


class ThinnedRows:
    """Any number of rows, held as a few means of neighbours, which also smooths them."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = columns
        self._rows = 0
        self._rows_per_point = 1
        self._sums = np.zeros((_MOST_POINTS, len(columns)))

    def add(self, row: Mapping[str, float | None]) -> None:
        """Add a row, in which a missing value counts as NaN."""
        if self._rows == _MOST_POINTS * self._rows_per_point:
            merged = self._sums[::2] + self._sums[1::2]
            self._sums = np.concatenate([merged, np.zeros_like(merged)])
            self._rows_per_point *= 2
        values = np.array([row.get(name) for name in self._columns], dtype=float)
        self._sums[self._rows // self._rows_per_point] += values
        self._rows += 1

    def __getitem__(self, column: str) -> np.ndarray:
        """Return the means of one column."""
        counts = np.diff(np.arange(0, self._rows, self._rows_per_point), append=self._rows)
        return self._sums[: len(counts), self._columns.index(column)] / counts


class RunView:
    """A run's settings, summary and curves, as far as it has got."""

    def __init__(self, name: str, folder: RunFolder, colour: str) -> None:
        if not folder.has_begun() or not folder.metrics.exists():
            raise InputError(f"{folder.path} holds no run or comparison. Name the folder of one.")
        self.name = name
        self.colour = colour
        settings = folder.read_settings()
        self.settings = shareable(settings)
        self.settings["prices"] = settings.prices and Path(settings.prices).name
        self.shares_samples = settings.log.share_samples  # they can quote the training text
        self.summary: Mapping[str, Any] = {"status": "unfinished"}
        if folder.summary.exists():
            self.summary = folder.read_summary()
        self.updates = ThinnedRows(_UPDATE_COLUMNS)
        self.scores = ThinnedRows(["progress", "loss"])
        self.seconds: float | None = None
        self.samples: deque[str] = deque(maxlen=_MOST_SAMPLES)
        self.recoveries: list[tuple[int, str]] = []  # a step, and what happened at it
        self.later_recoveries = 0
        for line in read_metrics(folder.metrics, "update", "evaluation", "rollback", "sample"):
            self._note_line(line)

    def _note_line(self, line: Line) -> None:
        match line["event"]:
            case "update":
                self.updates.add(line | {"rows": line["plan"]["rows"]})
                self.seconds = line["seconds"]
                if line["skipped"]:
                    self._note_recovery(line["step"], f"skipped: {line['skipped']}")
            case "evaluation":
                self.scores.add(line | {"loss": line["valid"]["loss"]})
            case "rollback":
                self._note_recovery(line["step"], f"went back to step {line['to_step']}")
            case "sample":
                self.samples.append(line["text"])

    def _note_recovery(self, step: int, what: str) -> None:
        if len(self.recoveries) < _MOST_RECOVERIES:
            self.recoveries.append((step, what))
        else:
            self.later_recoveries += 1
