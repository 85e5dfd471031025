"""The one reader: from a file to its documents or rows, through any compression and archives."""

import io
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from shoestring.errors import InputError, ShoestringError
from shoestring.readers import limits, unpacking
from shoestring.readers.conll import looks_like_conll, read_conll
from shoestring.readers.context import Damage, Reading, UnreadableError
from shoestring.readers.delimited import read_csv, read_sheet
from shoestring.readers.headers import looks_like_a_table, name_cells
from shoestring.readers.json_files import looks_like_json, read_json
from shoestring.readers.kinds import READABLE_KINDS, kind_by_content, kind_by_name, suffix_of
from shoestring.readers.places import Record, Row
from shoestring.readers.prose import split_into_documents, split_into_rows
from shoestring.readers.records import Document, extract_documents, extract_rows
from shoestring.readers.selection import is_wanted_member
from shoestring.readers.splits import require_no_held_out
from shoestring.readers.text import convert_to_markdown, open_as_text, read_lines, read_plain
from shoestring.readers.text_field import find_text_field
from shoestring.utils.files import NO_ROOM

_MAGIC_BYTES = 512  # that show a binary format
_METERED_EVERY = 256  # documents or rows
_LONG_DOCUMENT = 10_000  # characters, after which progress is reported at once
_READ_ERRORS = (OSError, NotImplementedError, UnicodeError, zlib.error, *unpacking.ERRORS)


def read_documents(path: Path, reading: Reading) -> Iterator[Document]:
    """Yield the documents of a file: its texts, or their ids if it holds those."""
    assert not reading.wants_rows
    return _read_path(path, reading)


def read_rows(path: Path, reading: Reading) -> Iterator[Row]:
    """Yield the rows of a file, each with its place. Each line of plain text is a row."""
    assert reading.wants_rows
    return _read_path(path, reading)


def _read_path(path: Path, reading: Reading) -> Iterator[Any]:
    """Yield a file's documents or rows, report progress, and word any failure for the user."""
    try:
        stored_bytes = path.stat().st_size
        metered_bytes = 0
        with path.open("rb", unpacking.BLOCK) as file:
            reader = _Reader(reading, stored_bytes, unpacking.ExpansionGuard(str(path), file))
            found = reader.read(cast(io.BufferedReader, file), str(path), depth=0)
            for number, item in enumerate(found):
                is_due = number % _METERED_EVERY == 0 or len(item) > _LONG_DOCUMENT
                if is_due and not file.closed:
                    reading.meter.advance(file.tell() - metered_bytes)
                    metered_bytes = file.tell()
                yield item
        reading.meter.advance(stored_bytes - metered_bytes)
    except _READ_ERRORS as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            raise ShoestringError(
                f"Cannot unpack {path} in {tempfile.gettempdir()}: {error.strerror}. Make room, or "
                "set TMPDIR to another folder."
            ) from error
        raise UnreadableError(f"Cannot read {path}: {error}. Repair it or leave it out.") from error


class _Reader:
    """Hands one stored file, and each file that is packed in it, to the reader of its format."""

    def __init__(
        self, reading: Reading, stored_bytes: int, guard: unpacking.ExpansionGuard
    ) -> None:
        self._reading = reading
        self._stored_bytes = stored_bytes
        self._guard = guard

    def read(self, file: io.BufferedReader, name: str, depth: int) -> Iterator[Any]:
        """Return the documents or rows of a file that lies under `depth` layers of packing."""
        if depth > limits.DEEPEST_ARCHIVE:
            raise InputError(
                f"{name} is packed past the limit of {limits.DEEPEST_ARCHIVE} layers. Unpack it."
            )
        content = kind_by_content(file.peek()[:_MAGIC_BYTES])
        kind = kind_by_name(name)
        if content in unpacking.DECOMPRESSORS:
            inner = self._guard.watch(unpacking.DECOMPRESSORS[content](file))
            return self.read(inner, name, depth + 1)
        if content == "lfs":
            raise InputError(f"{name} is a Git LFS pointer. Fetch the file itself: git lfs pull.")
        if "tar" in (content, kind):
            return self._read_members(unpacking.open_tar_members(file), name, depth)
        if kind == "sheet" or (kind == "document" and "htm" not in suffix_of(name)):
            return self._read_office_file(file.read(), name, is_zip=content == "zip")
        if "columnar" in (content, kind):
            return self._read_columnar(file, name)
        if kind == "zip" or (content == "zip" and not suffix_of(name)):
            return self._read_zip(file, name, depth)
        if content:
            raise UnreadableError(
                f"{name} is not text. Convert it to one of these: {READABLE_KINDS}."
            )
        return self._read_text(file, name)

    def _read_zip(self, file: IO[bytes], name: str, depth: int) -> Iterator[Any]:
        with _make_seekable(file) as seekable:
            archive = unpacking.open_zip(seekable, name, self._stored_bytes)
            members = unpacking.open_zip_members(archive, self._guard)
            yield from self._read_members(members, name, depth)

    def _read_members(self, members: unpacking.Members, archive: str, depth: int) -> Iterator[Any]:
        """Yield what the wanted members of an archive hold, and skip those that are damaged."""
        reading = self._reading
        taken = []
        for inside, member in members:
            name = f"{archive}/{inside}"
            if not reading.wants_member(name):
                continue
            if is_wanted_member(inside, archive, member.peek(), reading):
                taken.append(inside)
                with reading.skipping(UnreadableError):
                    yield from self.read(member, name, depth + 1)
        if reading.is_training and reading.rules.knows_all_split_names:
            require_no_held_out(taken, archive)

    def _read_office_file(self, content: bytes, name: str, is_zip: bool) -> Iterator[Any]:
        """Read a spreadsheet or a document, whose libraries need all of the file at once."""
        if is_zip:  # only for its limits
            unpacking.open_zip(io.BytesIO(content), name, self._stored_bytes)
        if kind_by_name(name) == "document":
            return self._split_prose([convert_to_markdown(content, name)], name, is_whole=True)
        damage = Damage(name, self._reading)
        rows = read_sheet(io.BytesIO(content), name, self._reading)
        return self._extract(name_cells(rows, damage, self._reading), damage)

    def _read_columnar(self, file: IO[bytes], name: str) -> Iterator[Any]:
        from shoestring.readers.columnar import read_columnar  # pyarrow is slow to load

        with _make_seekable(file) as seekable:
            records = read_columnar(seekable, name, self._stored_bytes, self._reading)
            yield from self._extract(records, Damage(name, self._reading))

    def _read_text(self, file: io.BufferedReader, name: str) -> Iterator[Any]:
        """Read JSON, CoNLL, a table, HTML or plain text, as the name and the start suggest."""
        reading = self._reading
        kind = kind_by_name(name)
        damage = Damage(name, reading)
        text, start = open_as_text(file, name, reading)
        if kind == "json" or (kind is None and looks_like_json(start)):
            return self._extract(read_json(text, start, damage, reading), damage)
        if reading.words and looks_like_conll(name, start, reading):
            return self._extract(read_conll(read_lines(text, name), name, reading), damage)
        if kind == "table" or looks_like_a_table(start, kind, name, reading):
            rows = read_csv(text, start, damage, reading)
            return self._extract(name_cells(rows, damage, reading), damage)
        parts = read_plain(text, name, reading)
        if kind == "document" and reading.rules.converts_html:
            page = convert_to_markdown("".join(parts).encode(), name)
            return self._split_prose([page], name, is_whole=True)
        return self._split_prose(parts, name, is_whole=False)

    def _extract(self, records: Iterator[Record], damage: Damage) -> Iterator[Any]:
        """Return the rows or the documents in a file's records, whichever are wanted."""
        if self._reading.wants_rows:
            return extract_rows(records, damage)
        field, records = find_text_field(records, damage.name, self._reading)
        return extract_documents(records, field, damage, self._reading)

    def _split_prose(self, parts: Iterable[str], name: str, is_whole: bool) -> Iterator[Any]:
        """Return the rows or the documents in plain text, whichever are wanted."""
        if self._reading.wants_rows:
            return split_into_rows(parts, name, self._reading, is_whole)
        return split_into_documents(parts, name, self._reading, is_whole)


@contextmanager
def _make_seekable(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """Yield the file itself, or a temporary copy if it can only be read from start to end."""
    if file.seekable():
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        yield copy
