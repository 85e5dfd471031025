"""Results go to standard output; everything else goes to standard error."""

import logging
import sys
from collections.abc import Sequence
from typing import Any

from shoestring.files import to_json
from shoestring.settings.units import counted
from shoestring.streams import printable, say

_LOGGED_SECONDS, _MOST_COLUMNS = 10, 12
_FIGURES = {
    "bits_per_byte": "{:.3f} bits per byte",
    "accuracy": "accuracy {:.1%}",
    "rouge_l": "ROUGE-L {:.2f}",
    "order_accuracy": "order accuracy {:.1%}",
}


class Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._last_said, self._warnings = 0.0, set[str]()
        self._covered = 0  # columns of a terminal's line that a passing record stands on

    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        line, passing = label + printable(record.getMessage()), hasattr(record, "passing")
        if line in self._warnings:  # as each run of a comparison would repeat it
            return
        if label:
            self._warnings.add(line)
        if passing and sys.stderr.isatty():
            say(line.ljust(self._covered), sys.stderr, end="\r")
            self._covered = len(line)
        elif not passing or record.created - self._last_said >= _LOGGED_SECONDS:
            say(line.ljust(self._covered), sys.stderr)
            self._last_said, self._covered = record.created, 0


def show(result: dict[str, Any], text: str, as_json: bool) -> None:
    say(to_json(result) if as_json else printable(text), sys.stdout)


def describe_scores(scores: dict[str, Any], noun: str = "window") -> str:
    if None in scores.values():
        return "not a number"
    figures = [
        _FIGURES.get(name, name.replace("_", " ") + " {:.3f}").format(value)
        for name, value in sorted(scores.items(), key=lambda item: item[0] != "bits_per_byte")
        if isinstance(value, float)
    ]
    lines = [f"{', '.join(figures)}, over {counted(scores['examples'], noun)}"]
    for name, source in scores.get("sources", {}).items():
        lines.append(f"  {name}: {describe_scores(source | {'confusion': {}}, noun)}")
    return "\n".join(lines + _confusion(**scores.get("confusion", {})))


def _confusion(labels: Sequence[str] = (), counts: Sequence[list[int]] = ()) -> list[str]:
    if not 0 < len(labels) <= _MOST_COLUMNS:
        return []
    names = [label[:14] for label in labels]
    rows: list[list[Any]] = [
        ["true \\ predicted", *names],
        *([name, *row] for name, row in zip(names, counts, strict=True)),
    ]
    width = 2 + max(len(str(cell)) for row in rows for cell in row[1:])
    return [f"{row[0]:16}" + "".join(f"{cell:>{width}}" for cell in row[1:]) for row in rows]
