"""Compressed files and archives, opened as streams. Nothing is extracted under its own name."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from typing import IO, Any

from shoestring.data.reading.context import MOST_EXPANSION, require_sane_expansion
from shoestring.errors import InputError

_BLOCK = 2**20
Members = Iterator[tuple[str, IO[bytes]]]


def _open_zstd(file: IO[bytes]) -> Any:
    import zstandard

    reader = zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj

    def blocks() -> Iterator[bytes]:
        # Frame by frame, since the library's own stream takes a cut-off file for a whole one.
        frame, unread = None, b""
        while packed := unread or file.read(2048):
            frame = frame or reader()
            try:
                yield frame.decompress(packed)
            except zstandard.ZstdError as error:
                raise OSError(str(error)) from error
            frame, unread = (None, frame.unused_data) if frame.eof else (frame, b"")
        if frame:
            raise EOFError("the compressed data ends too soon")

    return stream_of(blocks())


_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2File,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
}


def decompressed(file: IO[bytes], head: bytes) -> IO[bytes] | None:
    """Goes by the first bytes, since browsers and tools leave names that mislead."""
    return next((open_(file) for magic, open_ in _OPENERS.items() if re.match(magic, head)), None)


def zip_members(file: IO[bytes], name: str, stored: int) -> Members:
    with zipfile.ZipFile(file) as archive:
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
        require_sane_expansion(name, sum(entry.file_size for entry in entries), stored)
        for entry in sorted(entries, key=lambda entry: entry.filename.casefold().split("/")):
            if entry.flag_bits & 1:
                raise InputError(f"{name} is encrypted. Unpack it yourself.")
            with archive.open(entry) as member:
                yield entry.filename, member


def tar_members(file: IO[bytes]) -> Members:
    with tarfile.open(fileobj=file, mode="r|") as archive:
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # or it remembers every one
            if entry.isfile() and (member := archive.extractfile(entry)):
                yield entry.name, member
    while file.read(_BLOCK):  # to reach the checksum of any compression around it
        pass


class Expansion:
    """Counts what comes out of one stored file, through all its layers."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._name, self._file = name, file
        self._expanded = self._stored = 0

    def watch(self, inner: IO[bytes]) -> IO[bytes]:
        return stream_of(self._blocks(inner))

    def _blocks(self, inner: IO[bytes]) -> Iterator[bytes]:
        ahead: deque[bytes] = deque()
        while block := inner.read(_BLOCK):
            self._expanded += len(block)
            self._stored = max(self._stored, self._file.tell())
            require_sane_expansion(self._name, self._expanded, self._stored)
            ahead.append(block)
            # While the ratio looks wrong, read on without parsing, so that a refusal is quick.
            while ahead and self._expanded <= MOST_EXPANSION * self._stored:
                yield ahead.popleft()
        yield from ahead


def peeked(file: IO[bytes]) -> tuple[bytes, IO[bytes]]:
    """The first bytes, and a stream that still begins with them."""
    head = file.read(4096)
    if isinstance(file, io.BufferedReader) and isinstance(file.raw, io.FileIO):
        file.seek(0)
        return head, file

    def blocks() -> Iterator[bytes]:
        yield head
        yield from iter(lambda: file.read(_BLOCK), b"")

    return head, stream_of(blocks())


def stream_of(blocks: Iterator[bytes]) -> IO[bytes]:
    return io.BufferedReader(_Blocks(blocks))


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
