"""metrics.csv: the numbers of metrics.jsonl, a row for each event."""

import csv
import os
from pathlib import Path

from shoestring.events import Event, Started
from shoestring.files import PARTIAL, sync, write_text
from shoestring.observers.metrics_file import line_of, scalars_of
from shoestring.tables import to_csv


class CsvFile:
    def __init__(self, path: Path) -> None:
        self._path, self._names = path, ["step", "event"]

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
        """Work since the checkpoint is about to be done again. A torn line is dropped too."""
        self._path.touch()
        with self._path.open("rb") as file:
            length = len(header := file.readline())
            for row in file:
                if not row.endswith(b"\n") or int(row.partition(b",")[0].strip() or 0) > step:
                    break
                length += len(row)
        if header.endswith(b"\n"):
            self._names = next(csv.reader([header.decode("utf-8-sig")]))
            os.truncate(self._path, length)
        else:
            write_text(self._path, to_csv(self._names, []))

    def _add_columns(self, added: list[str]) -> None:
        self._names += added
        partial = self._path.with_name(f".{self._path.name}{PARTIAL}")
        ending = b"," * len(added) + b"\n"
        with self._path.open("rb") as old, partial.open("wb") as new:
            old.readline()
            new.write(to_csv(self._names, []).encode())
            new.writelines(row + ending for row in map(bytes.rstrip, old) if row)
        sync(partial)
        partial.replace(self._path)
