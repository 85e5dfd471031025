"""The cache: folders named after their inputs, written resumably, and verified when opened."""

import logging
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from shoestring.settings.schema import DataSettings
from shoestring.utils.cache_folder import MOVE_THE_CACHE, cache_root, make_cache_folder
from shoestring.utils.files import LOCK, atomic_directory, writing
from shoestring.utils.hashing import fingerprint

log = logging.getLogger(__name__)

PIPELINE = 3  # part of every key: raise it when the same text gives another split or other ids
Entry = TypeVar("Entry")
_DAMAGE = (OSError, ValueError, KeyError, TypeError)
_ALWAYS_VERIFIED = 2**28  # bytes


def locate_entry(data: DataSettings, kind: str, *decided_by: object) -> Path:
    """Return the folder for an entry of that `kind`, named after all that decides its content."""
    return cache_root(data.cache) / kind / fingerprint(PIPELINE, *decided_by)


def load_or_write(
    folder: Path, load: Callable[[Path], Entry], write: Callable[[Path], None]
) -> Entry:
    """Load the entry in a folder, first writing it if it is missing or damaged.

    `write` may find the files of an attempt that was killed. A `Journal` resumes from them.
    """
    with suppress(*_DAMAGE):  # with no lock, so that a read-only cache serves
        return load(folder)
    make_cache_folder(folder.parent)
    with writing(folder, MOVE_THE_CACHE), FileLock(f"{folder}{LOCK}"):
        if folder.exists():
            try:
                return load(folder)  # another process has just written it
            except _DAMAGE:
                log.warning(f"Rebuilding the damaged cache entry {folder}.")
        with atomic_directory(folder, resumable=True) as fresh:
            write(fresh)
        return load(folder)


def crc32(path: Path) -> str:
    """Return a file's checksum, as `crc32:` and eight hexadecimal digits."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            value = zlib.crc32(block, value)
    return f"crc32:{value:08x}"


def verify(files: Sequence[Path], check: Callable[[], None]) -> None:
    """Run `check`, unless the files are large, have passed it, and were not touched since."""
    mark = _locate_mark(files)
    with suppress(OSError):
        if mark and mark.exists():
            return
    check()
    _leave_mark(mark)


def mark_verified(files: Sequence[Path]) -> None:
    """Spare `verify` the reading of large files whose checksums have just been worked out."""
    _leave_mark(_locate_mark(files))


def _locate_mark(files: Sequence[Path]) -> Path | None:
    """Return the file that marks these files, as they are now, as sound. Small ones have none."""
    stats = [file.stat() for file in files]
    if sum(stat.st_size for stat in stats) <= _ALWAYS_VERIFIED:
        return None
    state = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return cache_root() / "verified" / fingerprint(state)


def _leave_mark(mark: Path | None) -> None:
    if mark:
        with suppress(OSError):  # without a place for the mark, the files are read again
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
