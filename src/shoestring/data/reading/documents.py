"""From a file to its documents, through any layers of compression and archives."""

import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO

from shoestring.data.reading import kinds, unpacking
from shoestring.data.reading.conll import looks_like_conll, read_conll
from shoestring.data.reading.context import DEEPEST_ARCHIVE, Reading
from shoestring.data.reading.decoding import (
    NotTextError,
    decode,
    first_undecoded,
    replace_undecoded,
)
from shoestring.data.reading.fields import Document
from shoestring.data.reading.json_files import looks_like_json, read_json
from shoestring.data.reading.tables import looks_like_a_table, read_table
from shoestring.errors import InputError, ShoestringError
from shoestring.utils.files import NO_ROOM
from shoestring.utils.text import last_boundary

LONGEST_DOCUMENT = 4_000_000  # characters
_UNREADABLE = (OSError, EOFError, NotImplementedError, UnicodeError, zlib.error, lzma.LZMAError)


def read_documents(path: Path, reading: Reading, alone: bool = True) -> Iterator[Document]:
    """A file that is not `alone` is skipped, rather than refused, if it is of an unknown kind."""
    try:
        with path.open("rb") as file:
            counted = 0
            for number, document in enumerate(
                _File(path, file, reading).documents(file, str(path), 0, alone)
            ):
                if number % 256 == 0 or len(document) > 10_000:
                    reading.meter.advance(file.tell() - counted)
                    counted = file.tell()
                yield document
            reading.meter.advance(path.stat().st_size - counted)
    except (*_UNREADABLE, zipfile.BadZipFile, tarfile.TarError) as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            raise ShoestringError(
                f"Cannot unpack {path} in {tempfile.gettempdir()}: {error.strerror}. Make room, or "
                "set TMPDIR to another folder."
            ) from error
        raise InputError(f"Cannot read {path}: {error}. Repair it or leave it out.") from error


class _File:
    def __init__(self, path: Path, file: IO[bytes], reading: Reading) -> None:
        self._reading, self._stored = reading, path.stat().st_size
        self._expansion = unpacking.Expansion(str(path), file)

    def documents(self, file: IO[bytes], name: str, depth: int, alone: bool) -> Iterator[Document]:
        if depth > DEEPEST_ARCHIVE:
            raise InputError(
                f"{name} is packed past the limit of {DEEPEST_ARCHIVE} layers. Unpack it."
            )
        head, file = unpacking.peeked(file)
        kind = kinds.kind_by_content(name, head) or kinds.kind_by_name(name)
        if head.startswith(b"version https://git-lfs."):
            raise InputError(f"{name} is a Git LFS pointer. Fetch the file itself: git lfs pull.")
        if inner := unpacking.decompressed(file, head):
            yield from self.documents(self._expansion.watch(inner), name, depth + 1, alone)
        elif kind == "tar":
            yield from self._members(unpacking.tar_members(file), name, depth)
        elif kind == "zip":
            with _seekable(file) as whole:
                members = unpacking.zip_members(whole, name, self._stored)
                watched = ((inside, self._expansion.watch(member)) for inside, member in members)
                yield from self._members(watched, name, depth)
        elif kind in ("parquet", "arrow"):
            from shoestring.data.reading.columnar import read_columnar  # pyarrow is slow to load

            with _seekable(file) as whole:
                yield from read_columnar(whole, name, self._stored, self._reading)
        else:
            try:
                yield from self._text(file, name, kind, head)
            except NotTextError:
                if alone or kind:
                    raise
                self._reading.note("Skipped files of other kinds", name)

    def _members(self, members: unpacking.Members, name: str, depth: int) -> Iterator[Document]:
        for inside, member in members:
            if any(map(kinds.is_hidden, inside.split("/"))):
                continue
            if kinds.is_worth_opening(inside):
                yield from self.documents(member, f"{name}/{inside}", depth + 1, alone=False)
            else:
                self._reading.note("Skipped files of other kinds", f"{name}/{inside}")

    def _text(
        self, file: IO[bytes], name: str, kind: str | None, head: bytes
    ) -> Iterator[Document]:
        if kinds.is_foreign(head):
            raise NotTextError(f"{name} is not text. Convert it to one of these: {kinds.READ}.")
        chunks = decode(file, name, self._reading)
        start = next(filter(None, chunks), "")
        is_json = kind == "json" or (kind is None and looks_like_json(start))
        if self._reading.words and not is_json and looks_like_conll(name, start, self._reading):
            return read_conll(chain([start], chunks), name, self._reading)
        if kinds.suffix_of(name) == "txt" and looks_like_a_table(
            start, "\t", self._reading.columns
        ):
            kind = "table"  # a spreadsheet's "Unicode Text"
            self._reading.note("Read as a table", name)
        if kind is None:
            kind = (
                "json" if looks_like_json(start) else "table" if looks_like_a_table(start) else None
            )
            if kind != "json" and (kind or kinds.suffix_of(name)):
                self._reading.note(f"Read as {'a table' if kind else 'plain text'}", name)
        read = {"json": read_json, "table": read_table}.get(kind or "text", read_plain)
        return read(chain([start], chunks), name, self._reading)


def read_plain(chunks: Iterable[str], name: str, reading: Reading) -> Iterator[str]:
    """A text file is one document, or several where it is very long."""
    text, line, replaced = "", 1, False
    for chunk in chunks:
        if (position := first_undecoded(chunk)) is not None:
            place = f"{name}, line {line + chunk.count(chr(10), 0, position)}"
            if reading.settings.encoding is None:
                raise InputError(
                    f"{place} is not in the encoding of the text before it. Repair it, or have "
                    "such bytes replaced: --set data.encoding=utf-8."
                )
            if not replaced:
                reading.note("Replaced bytes that could not be decoded, the first at", place)
            chunk, replaced = replace_undecoded(chunk), True
        line += chunk.count("\n")
        text += chunk
        while len(text) > LONGEST_DOCUMENT:
            cut = last_boundary(text[:LONGEST_DOCUMENT])
            yield text[:cut]
            text = text[cut:]
    yield text


@contextmanager
def _seekable(file: IO[bytes]) -> Iterator[IO[bytes]]:
    if file.seekable():
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        yield copy
