"""Text files: decoding them, and reading those that are prose or markup."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from typing import IO

from shoestring.readers import limits
from shoestring.readers.context import Reading, UnreadableError
from shoestring.readers.kinds import suffix_of
from shoestring.readers.places import Place
from shoestring.readers.unpacking import BLOCK
from shoestring.utils.global_state import register_surrogate_handler
from shoestring.utils.plugins import require
from shoestring.utils.text import last_boundary

LONGEST_DOCUMENT = 4_000_000  # characters
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_CONVERTERS = {"pdf": "PdfConverter", "docx": "DocxConverter", "epub": "EpubConverter"}


def open_as_text(file: io.BufferedReader, name: str, reading: Reading) -> tuple[IO[str], str]:
    """Return a file as text, with every line end a newline, and a copy of its start."""
    head = file.peek()
    encoding = reading.settings.encoding
    if encoding is None or head.startswith(_BYTE_ORDER_MARKS):
        encoding = _detect_encoding(head, name, reading)
    wrap = partial(io.TextIOWrapper, encoding=encoding, errors=register_surrogate_handler())
    return wrap(file), wrap(io.BytesIO(head)).read()


def _detect_encoding(head: bytes, name: str, reading: Reading) -> str:
    """Return the encoding of a file's first bytes, and say so if it is a guess."""
    if _is_mostly_utf8(head):
        return "utf-8-sig"
    from chardet import EncodingEra, detect

    guess = detect(head, encoding_era=EncodingEra.MODERN_WEB, max_bytes=2**20, prefer_superset=True)
    encoding = guess["encoding"]
    if not encoding:
        raise UnreadableError(f"{name} is not text. Leave it out, or name its data.encoding.")
    assumed = codecs.lookup(encoding).name
    if not head.startswith(_BYTE_ORDER_MARKS) and assumed not in ("utf-8", "ascii"):
        reading.note(f"Assumed the encoding {assumed} (set data.encoding to change it) for", name)
    return encoding


def _is_mostly_utf8(head: bytes) -> bool:
    """Tell whether bytes are UTF-8. A stray byte is damage, which the readers report by line."""
    if head[:4096].count(0) > 2:  # as in UTF-16
        return False
    if head.isascii():
        return True
    # A full block may end inside a character.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    foreign = re.sub("[\0-\x7f]+", "", decoder.decode(head, final=len(head) < BLOCK))
    undecoded = foreign.count("\ufffd") - head.count("\ufffd".encode())
    return undecoded <= len(foreign) / 2


def find_undecoded(text: str) -> int | None:
    """Return the offset of the first bytes that could not be decoded, if there are any.

    They were left as lone surrogates, which no real text holds.
    """
    try:
        text.encode()  # much the quickest way to look
    except UnicodeEncodeError as error:
        return error.start
    return None


def read_lines(text: IO[str], name: str) -> Iterator[str]:
    """Yield the lines of a file with their ends, and refuse one that is past the limit."""
    read_line = partial(text.readline, limits.LONGEST_RECORD + 1)
    for number, line in enumerate(iter(read_line, ""), 1):
        if len(line) > limits.LONGEST_RECORD:
            raise limits.too_long(Place(name, number))
        yield line


def read_plain(text: IO[str], name: str, reading: Reading) -> Iterator[str]:
    """Yield the text of a file: whole, or cut at natural breaks if it is very long."""
    rest = ""
    line = 1
    while chunk := text.read(LONGEST_DOCUMENT):
        rest += _replace_undecoded(chunk, Place(name, line), reading)
        line += chunk.count("\n")
        while len(rest) > LONGEST_DOCUMENT:
            cut = last_boundary(rest[:LONGEST_DOCUMENT])
            yield rest[:cut]
            rest = rest[cut:]
    yield rest


def _replace_undecoded(chunk: str, start: Place, reading: Reading) -> str:
    """Replace undecodable bytes if the user named the encoding, and refuse them otherwise."""
    offset = find_undecoded(chunk)
    if offset is None:
        return chunk
    place = Place(start.file, start.number + chunk.count("\n", 0, offset))
    if reading.settings.encoding is None:
        raise UnreadableError(
            f"{place} is not in the encoding of the text before it. Name the right one, or "
            "have such bytes replaced: --set data.encoding=utf-8."
        )
    reading.note("Replaced bytes that could not be decoded, from", place)
    return re.sub("[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", chunk)


def convert_to_markdown(content: bytes, name: str) -> str:
    """Return the text of an EPUB, DOCX or PDF file, or of HTML in UTF-8."""
    require(name, "markitdown", error=UnreadableError)
    from markitdown import StreamInfo, converters

    try:
        converter = getattr(converters, _CONVERTERS.get(suffix_of(name), "HtmlConverter"))()
        text = converter.convert(io.BytesIO(content), StreamInfo(charset="utf-8")).markdown
    except Exception as error:  # each format's library fails in its own way
        raise UnreadableError(f"Cannot read {name}: {error!r:.200}. Repair it.") from error
    if not text.strip():
        raise UnreadableError(f"{name} has no text. If it is a scan, run it through OCR first.")
    return text
