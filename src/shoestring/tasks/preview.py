"""Showing an example as the model reads it, with the taught part marked «like this»."""

from collections.abc import Container, Sequence
from itertools import groupby
from typing import NamedTuple

from shoestring.tokenizer.tokenizer import Tokenizer

_LONGEST_PIECE = 160  # characters
_LONGEST_PREVIEW = 400


class Piece(NamedTuple):
    """A stretch of an example: one that the model only reads, or one that it is taught."""

    text: str
    is_taught: bool = False


def decode_all(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """Decode ids with their special tokens."""
    return tokenizer.backend.decode(list(ids), skip_special_tokens=False)


def split_at_taught(
    tokenizer: Tokenizer, ids: Sequence[int], taught: Container[int]
) -> list[Piece]:
    """Decode ids into pieces, of which those at the `taught` positions are marked."""
    pieces = []
    for is_taught, positions in groupby(range(len(ids)), lambda position: position in taught):
        pieces.append(Piece(decode_all(tokenizer, [ids[at] for at in positions]), is_taught))
    return pieces


def format_preview(pieces: Sequence[Piece]) -> str:
    """Join pieces into a short line that a terminal can show safely."""
    line = ""
    for piece in pieces:
        if len(line) > _LONGEST_PREVIEW and "«" in line:
            return f"{line} …"
        text = _escape(_shorten(piece.text))
        if piece.is_taught:
            text = f"«{text}»"
        line += text
    return line


def _shorten(text: str) -> str:
    """Cut out the middle of a long text, since special tokens stand at its ends."""
    if len(text) <= _LONGEST_PIECE:
        return text
    half = _LONGEST_PIECE // 2
    return f"{text[:half]} … {text[-half:]}"


def _escape(text: str) -> str:
    """Spell out what a terminal would obey or hide, and keep « and » for the marks alone."""
    visible = text.translate(str.maketrans("\n\t«»", "⏎⇥‹›"))
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in visible)
