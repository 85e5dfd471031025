"""Where the cache is kept, and making folders in it."""

import os
from pathlib import Path

from shoestring.errors import InputError
from shoestring.utils.files import writing

MOVE_THE_CACHE = "keep the cache in another place: --set data.cache=FOLDER"


def cache_root(setting: str | None = None) -> Path:
    """Return the cache's folder: `setting`, which is `data.cache`, or else the usual place."""
    if setting:
        return Path(setting).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shoestring"


def make_cache_folder(folder: Path) -> Path:
    """Make a folder of the cache and return it, or say how to move the cache."""
    paths = [folder, *folder.absolute().parents]
    nearest = next(path for path in paths if os.access(path, os.F_OK))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(
            f"Cannot keep a cache in {folder}: {nearest} is not a writable folder. "
            "Choose another place: --set data.cache=FOLDER."
        )
    with writing(folder, MOVE_THE_CACHE):
        folder.mkdir(parents=True, exist_ok=True)
    return folder
