"""Compressed files and archives, opened as streams. Nothing is extracted under its own name."""

import bz2
import gzip
import io
import lzma
import sys
import tarfile
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from shoestring.readers.context import UnreadableError
from shoestring.readers.limits import MOST_EXPANSION, require_sane_expansion

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK = 2**20  # bytes that are read at a time
DECOMPRESSORS: dict[str | None, Callable[[IO[bytes]], Any]] = {
    "gzip": gzip.open,
    "bz2": bz2.open,
    "lzma": lzma.open,
    "zstd": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),
}
ERRORS = (EOFError, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile, tarfile.TarError)
Members = Iterator[tuple[str, io.BufferedReader]]  # each with its name inside the archive
_ENCRYPTED = 0x1  # a bit in the flags of a zip file's entry


def open_zip(file: IO[bytes], name: str, stored_bytes: int) -> zipfile.ZipFile:
    """Open a zip file, unless it is encrypted or would expand past the limit."""
    archive = zipfile.ZipFile(file)
    entries = archive.infolist()
    require_sane_expansion(name, sum(entry.file_size for entry in entries), stored_bytes)
    if any(entry.flag_bits & _ENCRYPTED for entry in entries):
        raise UnreadableError(f"{name} is encrypted. Unpack it yourself.")
    return archive


def open_zip_members(archive: zipfile.ZipFile, guard: "ExpansionGuard") -> Members:
    """Yield the files in a zip archive, in the order that they would have in a folder."""
    for entry in sorted(archive.infolist(), key=lambda entry: entry.filename.casefold().split("/")):
        if not entry.is_dir():
            yield entry.filename, guard.watch(archive.open(entry))


def open_tar_members(file: IO[bytes]) -> Members:
    """Yield the files in a tar archive, in the order in which they are stored."""
    with tarfile.open(fileobj=file, mode="r|") as archive:
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # or it remembers every one
            member = entry.isfile() and archive.extractfile(entry)
            if member:
                yield entry.name, _open_blocks(iter(partial(member.read, BLOCK), b""))
    while file.read(BLOCK):  # to reach the checksum of any compression
        pass


class ExpansionGuard:
    """Counts what comes out of one stored file, through all its layers, and refuses too much."""

    def __init__(self, name: str, stored_file: IO[bytes]) -> None:
        self._name = name
        self._stored_file = stored_file
        self._expanded_bytes = 0
        self._stored_bytes = 0

    def watch(self, inner: IO[bytes]) -> io.BufferedReader:
        """Return a stream of the same bytes as `inner`, which are counted as they are read."""
        return _open_blocks(self._read_blocks(inner))

    def _read_blocks(self, inner: IO[bytes]) -> Iterator[bytes]:
        ahead: deque[bytes] = deque()
        while block := inner.read(BLOCK):
            self._expanded_bytes += len(block)
            self._stored_bytes = max(self._stored_bytes, self._stored_file.tell())
            require_sane_expansion(self._name, self._expanded_bytes, self._stored_bytes)
            ahead.append(block)
            # While the ratio looks wrong, read on without parsing, so that a refusal is quick.
            while ahead and self._expanded_bytes <= MOST_EXPANSION * self._stored_bytes:
                yield ahead.popleft()
        yield from ahead


def _open_blocks(blocks: Iterator[bytes]) -> io.BufferedReader:
    """Return a file that holds the blocks, end to end."""
    return io.BufferedReader(_BlockStream(blocks), BLOCK)


class _BlockStream(io.RawIOBase):
    """An iterator of bytes, as a raw stream."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        return count
