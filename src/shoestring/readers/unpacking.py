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

from shoestring.readers.context import MOST_EXPANSION, UnreadableError, require_sane_expansion

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK = 2**20
DECOMPRESSORS: dict[str | None, Callable[[IO[bytes]], Any]] = {
    "gzip": gzip.open,
    "bz2": bz2.open,
    "lzma": lzma.open,
    "zstd": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),
}
ERRORS = (EOFError, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile, tarfile.TarError)
Members = Iterator[tuple[str, io.BufferedReader]]


def open_zip(file: IO[bytes], name: str, stored: int) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file)
    require_sane_expansion(name, sum(entry.file_size for entry in archive.infolist()), stored)
    if any(entry.flag_bits & 1 for entry in archive.infolist()):
        raise UnreadableError(f"{name} is encrypted. Unpack it yourself.")
    return archive


def zip_members(archive: zipfile.ZipFile, expansion: "Expansion") -> Members:
    for entry in sorted(archive.infolist(), key=lambda entry: entry.filename.casefold().split("/")):
        if not entry.is_dir():
            yield entry.filename, expansion.watch(archive.open(entry))


def tar_members(file: IO[bytes]) -> Members:
    with tarfile.open(fileobj=file, mode="r|") as archive:
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # or it remembers every one
            if entry.isfile() and (member := archive.extractfile(entry)):
                yield entry.name, _stream(iter(partial(member.read, BLOCK), b""))
    deque(iter(partial(file.read, BLOCK), b""), 0)  # to reach the checksum of any compression


class Expansion:
    """Counts what comes out of one stored file, through all its layers."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._name, self._file, self._expanded, self._stored = name, file, 0, 0

    def watch(self, inner: IO[bytes]) -> io.BufferedReader:
        return _stream(self._blocks(inner))

    def _blocks(self, inner: IO[bytes]) -> Iterator[bytes]:
        ahead: deque[bytes] = deque()
        while block := inner.read(BLOCK):
            self._expanded += len(block)
            self._stored = max(self._stored, self._file.tell())
            require_sane_expansion(self._name, self._expanded, self._stored)
            ahead.append(block)
            # While the ratio looks wrong, read on without parsing, so that a refusal is quick.
            while ahead and self._expanded <= MOST_EXPANSION * self._stored:
                yield ahead.popleft()
        yield from ahead


def _stream(blocks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Blocks(blocks), BLOCK)


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
