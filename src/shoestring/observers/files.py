"""metrics.jsonl, with a line for each event worth keeping, and its numbers as metrics.csv."""

import csv
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

from shoestring.errors import ShoestringError
from shoestring.events import (
    EpochEnded,
    Evaluated,
    Event,
    Inspected,
    RolledBack,
    Sampled,
    Saved,
    Started,
    Updated,
)
from shoestring.records import Line
from shoestring.utils.csv_output import to_csv
from shoestring.utils.files import PARTIAL, sync, to_json, write_text

VERSION = 1


def line_of(event: Event) -> Line | None:
    """Return an event's line of metrics.jsonl, or None if it is not one to keep."""
    details = _describe(event)
    if details is None:
        return None
    usage = dict(vars(event.usage))
    head = {"version": VERSION, "event": details["event"], "step": usage.pop("steps")}
    return head | {"progress": event.progress} | usage | details


def _describe(event: Event) -> Line | None:
    """Return the part of a line that is particular to this kind of event."""
    match event:
        case Updated():
            return {
                "event": "update",
                **event.metrics,
                "lr": event.lr,
                "gradient_norm": event.gradient_norm,
                "tokens_per_second": event.cost.tokens / max(1e-9, event.cost.seconds),
                "loss_scale": event.loss_scale,
                "layers": event.layers,
                "skipped": event.skipped,
                "plan": {key: value for key, value in vars(event.plan).items() if key != "step"},
            }
        case Evaluated():
            return {
                "event": "evaluation",
                "valid": event.scores.as_json(),
                "final": event.final,
                "evaluation_seconds": event.seconds,
            }
        case RolledBack():
            return {"event": "rollback", "to_step": event.to_step}
        case Inspected():
            return _describe_inspection(event)
        case EpochEnded():
            return {"event": "epoch", "epoch": event.epoch, "mean": event.metrics}
        case Sampled():
            return {"event": "sample", "text": event.text}
    return None


def _describe_inspection(event: Inspected) -> Line:
    details: Line = {
        "event": "inspection",
        "weight_norm": event.weight_norm,
        "step_seconds": event.step_seconds,
    }
    if event.histograms:
        details["histograms"] = {name: asdict(each) for name, each in event.histograms.items()}
    return details


def scalars_of(event: Event) -> dict[str, float]:
    """Return the numbers of an event's line by flat names, such as valid/loss."""
    return dict(_flatten_numbers(line_of(event) or {}, prefix=""))


def _flatten_numbers(values: Line, prefix: str) -> Iterator[tuple[str, float]]:
    for key, value in values.items():
        if isinstance(value, dict) and key != "histograms":
            group = "epoch_mean" if key == "mean" else key
            yield from _flatten_numbers(value, f"{prefix}{group}/")
        elif type(value) in (int, float) and key not in ("version", "step"):
            yield prefix + key, value


class MetricsFile:
    """Appends each event's line to metrics.jsonl."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None

    def __call__(self, event: Event) -> None:
        try:
            if isinstance(event, Started):
                self._forget_after(event.step)
            elif isinstance(event, Saved):
                sync(self._path)  # a checkpoint must not outlive the lines before it
            elif line := line_of(event):
                self._file = self._file or self._path.open("ab")
                self._file.write(to_json(line).encode() + b"\n")
                self._file.flush()
        except OSError as error:
            raise ShoestringError(
                f"Cannot write {self._path}: {error.strerror}. Make room, then run the same "
                "command to go on."
            ) from error

    def close(self) -> None:
        with suppress(OSError):  # a line that could not be written has been reported
            if self._file:
                self._file.close()

    def _forget_after(self, step: int) -> None:
        """Drop the lines after that step, and any final evaluation, which will be done again."""
        self._path.touch()
        length = 0
        for line, end in _whole_lines(self._path):
            if line["step"] > step or line.get("final"):
                break
            length = end
        os.truncate(self._path, length)


class CsvFile:
    """Appends each event's numbers to metrics.csv, with more columns as new names turn up."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._names = ["step", "event"]

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started):
            self._forget_after(event.step)
        elif (line := line_of(event)) and line["event"] != "sample":
            row = {"step": event.step, "event": line["event"]} | scalars_of(event)
            if added := [name for name in row if name not in self._names]:
                self._add_columns(added)
            with self._path.open("a", encoding="utf-8", newline="") as file:
                file.write(to_csv(self._names, [row], header=False))

    def _forget_after(self, step: int) -> None:
        """Drop the rows after that step, which will be done again, and any torn one."""
        self._path.touch()
        with self._path.open("rb") as file:
            header = file.readline()
            length = len(header)
            for row in file:
                first_cell = row.partition(b",")[0].strip()
                if not row.endswith(b"\n") or int(first_cell or 0) > step:
                    break
                length += len(row)
        if header.endswith(b"\n"):
            self._names = next(csv.reader([header.decode("utf-8-sig")]))
            os.truncate(self._path, length)
        else:
            write_text(self._path, to_csv(self._names, []))

    def _add_columns(self, added: list[str]) -> None:
        """Write the file again with these further columns, which are empty in its rows so far."""
        self._names += added
        partial = self._path.with_name(f".{self._path.name}{PARTIAL}")
        ending = b"," * len(added) + b"\n"
        with self._path.open("rb") as old, partial.open("wb") as new:
            old.readline()
            new.write(to_csv(self._names, []).encode())
            new.writelines(row + ending for row in map(bytes.rstrip, old) if row)
        sync(partial)
        partial.replace(self._path)


def read_metrics(path: Path, *events: str) -> Iterable[Line]:
    """Return the lines of these events. Each pass reads the file anew, a line at a time."""
    return _Lines(path, events)


@dataclass(frozen=True)
class _Lines:
    path: Path
    events: tuple[str, ...]

    def __iter__(self) -> Iterator[Line]:
        return (line for line, _ in _whole_lines(self.path) if line["event"] in self.events)


def past_updates(path: Path, step: int) -> Iterator[tuple[float, dict[str, float]]]:
    """Yield the count of epochs and the task's metrics, for each update up to that step."""
    if not step or not path.exists():
        return
    for line in read_metrics(path, "update"):
        if line["step"] > step:
            break
        yield line["epochs"], _task_metrics(line)


def _task_metrics(update: Line) -> dict[str, float]:
    """Return the metrics in an update's line, which stand between its usage and its rate."""
    if update["skipped"]:
        return {}
    keys = list(update)
    names = keys[keys.index("epochs") + 1 : keys.index("lr")]
    return {name: update[name] for name in names}


def _whole_lines(path: Path) -> Iterator[tuple[Line, int]]:
    """Yield each line with the offset of its end. One that a crash tore is passed over."""
    end = 0
    with path.open("rb") as file:
        for text in file:
            end += len(text)
            try:
                if text.endswith(b"\n"):
                    yield json.loads(text), end
            except ValueError:
                continue
