"""Files that only grow, with notes of how far they are sound, so that work outlives a kill."""

import json
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from shoestring.errors import InputError
from shoestring.files import read_json, write_json

_VERSION = 1
_NOTE_SECONDS = 2.0


class Journal:
    """`state` is what the last note said, or empty. The files are cut back to match it."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._path, self._stack = folder / "journal.json", ExitStack()
        self._noted = time.monotonic()
        self._latest: dict[str, Any] = {}
        self.files = {name: self._stack.enter_context((folder / name).open("ab")) for name in names}
        self.state: dict[str, Any] = {}
        sizes = dict.fromkeys(names, 0)
        with suppress(InputError, KeyError):
            note = read_json(self._path, _VERSION)
            if all(file.tell() >= note["sizes"][name] for name, file in self.files.items()):
                self.state, sizes = note["state"], note["sizes"]
        if not self.state:
            self._path.unlink(missing_ok=True)
        for name, file in self.files.items():
            file.truncate(sizes[name])
            file.seek(sizes[name])

    def note(self, state: dict[str, Any]) -> None:
        """Call it wherever work could be taken up again.

        The latest note goes to disk every few seconds, and when an error ends the work.
        """
        sizes = {name: file.tell() for name, file in self.files.items()}
        self._latest = {"version": _VERSION, "sizes": sizes, "state": json.loads(json.dumps(state))}
        if time.monotonic() - self._noted >= _NOTE_SECONDS:
            self._save()

    def _save(self) -> None:
        for file in self.files.values():
            file.flush()
            os.fsync(file.fileno())
        write_json(self._path, self._latest)
        self._noted = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            self._stack.close()
            self._path.unlink(missing_ok=True)
            return
        with suppress(OSError), self._stack:  # the error on its way is the one to report
            if self._latest:
                self._save()
