"""Append-only files whose writing can resume after a kill."""

import json
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from shoestring.errors import InputError
from shoestring.utils.files import read_json, write_json

_VERSION = 1
_NOTE_SECONDS = 2.0  # between two notes that go to disk


class Journal:
    """Some open `files` in a folder, and a note of how far the work on them has come.

    `state` is what the last note of an earlier attempt said, or empty. The files are truncated to
    match it.
    """

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._path = folder / "journal.json"
        self._stack = ExitStack()
        self._last_saved = time.monotonic()
        self._latest: dict[str, Any] = {}
        self.files = {name: self._stack.enter_context((folder / name).open("ab")) for name in names}
        self.state: dict[str, Any] = {}
        sizes = dict.fromkeys(names, 0)
        with suppress(InputError, KeyError):
            note = read_json(self._path, _VERSION)
            if all(file.tell() >= note["sizes"][name] for name, file in self.files.items()):
                self.state = note["state"]
                sizes = note["sizes"]
        if not self.state:
            self._path.unlink(missing_ok=True)
        for name, file in self.files.items():
            file.truncate(sizes[name])
            file.seek(sizes[name])

    def note(self, state: dict[str, Any]) -> None:
        """Record that the work could resume here, from `state`.

        The latest note goes to disk every few seconds, and when an error ends the work.
        """
        self._latest = {
            "version": _VERSION,
            "sizes": {name: file.tell() for name, file in self.files.items()},
            "state": json.loads(json.dumps(state)),  # a copy, since the caller goes on changing it
        }
        if time.monotonic() - self._last_saved >= _NOTE_SECONDS:
            self._save()

    def _save(self) -> None:
        """Bring the files to disk, and then the note that vouches for them."""
        for file in self.files.values():
            file.flush()
            os.fsync(file.fileno())
        write_json(self._path, self._latest)
        self._last_saved = time.monotonic()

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
