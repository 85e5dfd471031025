"""The one reader: from a file to its documents or rows, through any compression and archives."""

import io
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from shoestring.errors import InputError, ShoestringError
from shoestring.readers import context, fields, unpacking
from shoestring.readers.conll import looks_like_conll, read_conll
from shoestring.readers.context import Damage, Reading, Record, UnreadableError
from shoestring.readers.delimited import read_csv, read_sheet
from shoestring.readers.headers import looks_like_a_table, under_header
from shoestring.readers.json_files import looks_like_json, read_json
from shoestring.readers.kinds import kind_by_content, kind_by_name, suffix_of
from shoestring.readers.selection import is_wanted_member, require_one_split
from shoestring.readers.text import convert, decode, lines, read_plain
from shoestring.utils.files import NO_ROOM


def read_file(path: Path, reading: Reading) -> Iterator[Any]:
    """Its documents or, if the reading `wants_rows`, its rows with their places."""
    try:
        with path.open("rb", unpacking.BLOCK) as file:
            reader, counted = _Reader(path, file, reading), 0
            for number, found in enumerate(reader.read(file, str(path), 0)):  # type: ignore[arg-type]
                if (number % 256 == 0 or len(found) > 10_000) and not file.closed:
                    reading.meter.advance(file.tell() - counted)
                    counted = file.tell()
                yield found
        reading.meter.advance(path.stat().st_size - counted)
    except (OSError, NotImplementedError, UnicodeError, zlib.error, *unpacking.ERRORS) as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            raise ShoestringError(
                f"Cannot unpack {path} in {tempfile.gettempdir()}: {error.strerror}. Make room, or "
                "set TMPDIR to another folder."
            ) from error
        raise UnreadableError(f"Cannot read {path}: {error}. Repair it or leave it out.") from error


class _Reader:
    def __init__(self, path: Path, file: IO[bytes], reading: Reading) -> None:
        self._reading, self._stored = reading, path.stat().st_size
        self._expansion = unpacking.Expansion(str(path), file)

    def read(self, file: io.BufferedReader, name: str, depth: int) -> Iterator[Any]:
        reading, damage = self._reading, Damage(name, self._reading)
        if depth > context.DEEPEST_ARCHIVE:
            raise InputError(
                f"{name} is packed past the limit of {context.DEEPEST_ARCHIVE} layers. Unpack it."
            )
        content, kind = kind_by_content(file.peek()[:512]), kind_by_name(name)
        if content in unpacking.DECOMPRESSORS:
            inner = self._expansion.watch(unpacking.DECOMPRESSORS[content](file))
            yield from self.read(inner, name, depth + 1)
        elif content == "lfs":
            raise InputError(f"{name} is a Git LFS pointer. Fetch the file itself: git lfs pull.")
        elif "tar" in (content, kind):
            yield from self._members(unpacking.tar_members(file), name, depth)
        elif kind == "sheet" or (kind == "document" and "htm" not in suffix_of(name)):
            whole = file.read()
            if content == "zip":  # for its limits
                unpacking.open_zip(io.BytesIO(whole), name, self._stored)
            if kind == "sheet":
                yield from self._found(
                    under_header(read_sheet(io.BytesIO(whole), name, reading), damage, reading),
                    damage,
                )
            else:
                yield from fields.in_prose([convert(whole, name)], name, reading, is_whole=True)
        elif "columnar" in (content, kind):
            from shoestring.readers.columnar import read_columnar  # pyarrow is slow to load

            with ExitStack() as stack:
                records = read_columnar(_seekable(file, stack), name, self._stored, reading)
                yield from self._found(records, damage)
        elif kind == "zip" or (content == "zip" and not suffix_of(name)):
            with ExitStack() as stack:
                archive = unpacking.open_zip(_seekable(file, stack), name, self._stored)
                yield from self._members(
                    unpacking.zip_members(archive, self._expansion), name, depth
                )
        elif content:
            raise UnreadableError(
                f"{name} is not text. Convert it to one of these: {context.READ}."
            )
        else:
            yield from self._text(*decode(file, name, reading), kind, damage)

    def _members(self, members: unpacking.Members, name: str, depth: int) -> Iterator[Any]:
        taken = []
        for inside, member in members:
            if not self._reading.wants_member(f"{name}/{inside}"):
                continue
            if is_wanted_member(inside, name, member.peek(), self._reading):
                taken.append(inside)
                with self._reading.skipping(UnreadableError):
                    yield from self.read(member, f"{name}/{inside}", depth + 1)
        if self._reading.is_training and self._reading.settings.rules > 1:
            require_one_split(taken, name)

    def _text(self, text: IO[str], start: str, kind: str | None, damage: Damage) -> Iterator[Any]:
        reading, name = self._reading, damage.name
        if kind == "json" or (looks_like_json(start) and kind is None):
            records = fields.unwrapped(read_json(text, start, damage), name, reading)
        elif reading.words and looks_like_conll(name, start, reading):
            records = read_conll(lines(text, name), name)
        elif kind == "table" or looks_like_a_table(start, kind, name, reading):
            records = under_header(read_csv(text, start, damage, reading), damage, reading)
        else:
            parts = read_plain(text, name, reading)
            if is_page := kind == "document" and reading.settings.discovery == "full":
                parts = iter([convert("".join(parts).encode(), name)])
            return fields.in_prose(parts, name, reading, is_whole=is_page)
        return self._found(records, damage)

    def _found(self, records: Iterator[Record], damage: Damage) -> Iterator[Any]:
        take = fields.rows_in if self._reading.wants_rows else fields.documents_in
        return take(records, damage, self._reading)


def _seekable(file: IO[bytes], stack: ExitStack) -> IO[bytes]:
    if not file.seekable():
        shutil.copyfileobj(file, file := stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
        file.seek(0)
    return file
