"""Text files: decoding them, and reading those that are prose or markup."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from typing import IO

from shoestring.readers import context
from shoestring.readers.context import Reading, UnreadableError, first_undecoded, too_long
from shoestring.readers.kinds import suffix_of
from shoestring.readers.unpacking import BLOCK
from shoestring.utils.global_state import register_surrogate_handler
from shoestring.utils.plugins import require
from shoestring.utils.text import last_boundary

LONGEST_DOCUMENT = 4_000_000  # characters
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_CONVERTERS = {"pdf": "PdfConverter", "docx": "DocxConverter", "epub": "EpubConverter"}


def decode(file: io.BufferedReader, name: str, reading: Reading) -> tuple[IO[str], str]:
    """The text with its line ends as newlines, and a copy of its start."""
    head, encoding = file.peek(), reading.settings.encoding
    if encoding is None or head.startswith(_MARKS):
        encoding = "utf-8-sig" if _is_utf8(head) else _detected(head, name, reading)
    wrap = partial(io.TextIOWrapper, encoding=encoding, errors=register_surrogate_handler())
    return wrap(file), wrap(io.BytesIO(head)).read()


def _is_utf8(head: bytes) -> bool:
    """For the most part. A stray byte is damage, which the readers report by line."""
    if head[:4096].count(0) > 2:  # as in UTF-16
        return False
    if head.isascii():
        return True
    # A full block may end inside a character.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    foreign = re.sub("[\0-\x7f]+", "", decoder.decode(head, final=len(head) < BLOCK))
    undecoded = foreign.count("\ufffd") - head.count("\ufffd".encode())
    return 2 * undecoded <= len(foreign)


def _detected(head: bytes, name: str, reading: Reading) -> str:
    from chardet import EncodingEra, detect

    web = EncodingEra.MODERN_WEB
    if not (
        found := detect(head, encoding_era=web, max_bytes=2**20, prefer_superset=True)["encoding"]
    ):
        raise UnreadableError(f"{name} is not text. Leave it out, or name its data.encoding.")
    assumed = codecs.lookup(found).name
    if not head.startswith(_MARKS) and assumed not in ("utf-8", "ascii"):
        reading.note(f"Assumed the encoding {assumed} (set data.encoding to change it) for", name)
    return found


def lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, context.LONGEST_RECORD + 1), ""), 1):
        if len(line) > context.LONGEST_RECORD:
            raise too_long(f"{name}, line {number}")
        yield line


def read_plain(text: IO[str], name: str, reading: Reading) -> Iterator[str]:
    """A file is one document, or several where it is very long."""
    rest, line = "", 1
    while chunk := text.read(LONGEST_DOCUMENT):
        if (position := first_undecoded(chunk)) is not None:
            place = f"{name}, line {line + chunk.count(chr(10), 0, position)}"
            if reading.settings.encoding is None:
                raise UnreadableError(
                    f"{place} is not in the encoding of the text before it. Name the right one, or "
                    "have such bytes replaced: --set data.encoding=utf-8."
                )
            reading.note("Replaced bytes that could not be decoded, from", place)
            chunk = re.sub("[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", chunk)
        rest, line = rest + chunk, line + chunk.count("\n")
        while len(rest) > LONGEST_DOCUMENT:
            yield rest[: (cut := last_boundary(rest[:LONGEST_DOCUMENT]))]
            rest = rest[cut:]
    yield rest


def convert(content: bytes, name: str) -> str:
    """EPUB, DOCX, PDF, or HTML in UTF-8, as Markdown."""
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
