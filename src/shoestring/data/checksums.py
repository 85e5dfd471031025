"""Noticing damage to stored text and tokens, without reading a huge store at every start."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from shoestring.utils.files import cache_root, fingerprint

_ALWAYS_VERIFIED = 2**28  # bytes


def crc32(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            value = zlib.crc32(block, value)
    return f"crc32:{value:08x}"


def verify(files: Sequence[Path], check: Callable[[], None]) -> None:
    """Run `check`, unless the files are large, have passed it, and were not touched since."""
    stats = [file.stat() for file in files]
    if sum(stat.st_size for stat in stats) <= _ALWAYS_VERIFIED:
        check()
        return
    state = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    passed = cache_root() / "verified" / fingerprint(state)
    with suppress(OSError):
        if passed.exists():
            return
    check()
    with suppress(OSError):  # without a place for the note, they are read again next time
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()
