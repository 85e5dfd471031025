"""Folders that are built once and named after everything that decides their content."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from shoestring.errors import InputError
from shoestring.files import building, cache_root, fingerprint, writing
from shoestring.settings.schema import DataSettings

log = logging.getLogger(__name__)
PIPELINE = 2  # part of every key: raise it when the same input gives other text or ids
Entry = TypeVar("Entry")
ELSEWHERE = "keep the cache in another place: --set data.cache=FOLDER"
_DAMAGE = (OSError, ValueError, KeyError, TypeError)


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

    `write` may find the files of an attempt that was killed. A `Journal` goes on from them.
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
        with building(folder, resumable=True) as fresh:
            write(fresh)
        return load(folder)
