"""The cache: folders named after their inputs, written resumably, and verified when opened."""

import json
import logging
import os
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from filelock import FileLock

from shoestring.errors import InputError
from shoestring.settings.schema import DataSettings
from shoestring.utils.files import (
    atomic_directory,
    cache_root,
    fingerprint,
    read_json,
    write_json,
    writing,
)

log = logging.getLogger(__name__)
PIPELINE = 3  # part of every key: raise it when the same input gives other text or ids
Entry = TypeVar("Entry")
ELSEWHERE = "keep the cache in another place: --set data.cache=FOLDER"
_DAMAGE = (OSError, ValueError, KeyError, TypeError)
_JOURNAL_VERSION = 1
_NOTE_SECONDS = 2.0
_ALWAYS_VERIFIED = 2**28  # bytes


def entry(data: DataSettings, kind: str, *decided_by: object) -> Path:
    return cache_root(data.cache) / kind / fingerprint(PIPELINE, *decided_by)


def make_folder(folder: Path) -> Path:
    nearest = next(
        path for path in [folder, *folder.absolute().parents] if os.access(path, os.F_OK)
    )
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(
            f"Cannot keep a cache in {folder}: {nearest} is not a writable folder. "
            "Choose another place: --set data.cache=FOLDER."
        )
    with writing(folder, ELSEWHERE):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def cached(folder: Path, load: Callable[[Path], Entry], write: Callable[[Path], None]) -> Entry:
    """Load the entry, first writing it if it is missing or damaged.

    `write` may find the files of an attempt that was killed. A `Journal` resumes from them.
    """
    with suppress(*_DAMAGE):  # with no lock, so that a read-only cache serves
        return load(folder)
    make_folder(folder.parent)
    with writing(folder, ELSEWHERE), FileLock(f"{folder}.lock"):
        if folder.exists():
            try:
                return load(folder)  # another process has just written it
            except _DAMAGE:
                log.warning(f"Rebuilding the damaged cache entry {folder}.")
        with atomic_directory(folder, resumable=True) as fresh:
            write(fresh)
        return load(folder)


class Journal:
    """Append-only files whose writing can resume after a kill.

    `state` is what the last note said, or empty. The files are truncated to match it.
    """

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._path, self._stack = folder / "journal.json", ExitStack()
        self._noted = time.monotonic()
        self._latest: dict[str, Any] = {}
        self.files = {name: self._stack.enter_context((folder / name).open("ab")) for name in names}
        self.state: dict[str, Any] = {}
        sizes = dict.fromkeys(names, 0)
        with suppress(InputError, KeyError):
            note = read_json(self._path, _JOURNAL_VERSION)
            if all(file.tell() >= note["sizes"][name] for name, file in self.files.items()):
                self.state, sizes = note["state"], note["sizes"]
        if not self.state:
            self._path.unlink(missing_ok=True)
        for name, file in self.files.items():
            file.truncate(sizes[name])
            file.seek(sizes[name])

    def note(self, state: dict[str, Any]) -> None:
        """Call it wherever work could resume.

        The latest note goes to disk every few seconds, and when an error ends the work.
        """
        sizes = {name: file.tell() for name, file in self.files.items()}
        self._latest = {
            "version": _JOURNAL_VERSION,
            "sizes": sizes,
            "state": json.loads(json.dumps(state)),
        }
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


def crc32(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            value = zlib.crc32(block, value)
    return f"crc32:{value:08x}"


def verify(files: Sequence[Path], check: Callable[[], None]) -> None:
    """Run `check`, unless the files are large, have passed it, and were not touched since."""
    passed = _note_of(files)
    with suppress(OSError):
        if passed and passed.exists():
            return
    check()
    _leave(passed)


def vouch_for(files: Sequence[Path]) -> None:
    """Their checksums have just been worked out, so `verify` need not read large ones again."""
    _leave(_note_of(files))


def _note_of(files: Sequence[Path]) -> Path | None:
    stats = [file.stat() for file in files]
    if sum(stat.st_size for stat in stats) <= _ALWAYS_VERIFIED:
        return None
    state = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return cache_root() / "verified" / fingerprint(state)


def _leave(note: Path | None) -> None:
    if note:
        with suppress(OSError):  # without a place for the note, the files are read again
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
