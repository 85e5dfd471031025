"""A text file: one document, or several where it is very long."""

from collections.abc import Iterable, Iterator

from shoestring.data.reading.context import Reading
from shoestring.data.reading.decoding import first_undecoded, replace_undecoded
from shoestring.errors import InputError
from shoestring.utils.text import last_boundary

LONGEST_DOCUMENT = 4_000_000  # characters


def read_plain(chunks: Iterable[str], name: str, reading: Reading) -> Iterator[str]:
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
