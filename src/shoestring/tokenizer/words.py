"""What a short text's words say of text that is yet to come."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator

from shoestring.utils.text import pieces as cut_at_breaks

# Close to the tokenizer's own rule, for which Python's `re` has no classes.
_PIECE = re.compile(r"[^\r\n\w]?[^\W\d_]+|\d| ?[^\s\w]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+|.")
# From Thai on, most scripts leave no spaces, so each of their letters counts as a word.
_WORD = re.compile(r"[^\W\d_\u0e00-\u1dff\u2e80-\uabff]+|[^\W\d_]")
_PARTS = 32  # of the text, over which a word's spread is measured
_LONGEST_STRETCH = 2**16  # characters


def measure_novelty(texts: Iterable[str]) -> float:
    """Return the chance that the next word is a new one: the share of words that occur once.

    That is Good and Turing's estimate.
    """
    counts = Counter[str]()
    for text in _cut_up(texts):
        counts.update(_WORD.findall(text))
    singles = sum(1 for count in counts.values() if count == 1)
    return singles / max(1, counts.total())


def weigh_by_spread(texts: Iterable[str]) -> Iterator[str]:
    """Yield each word as often as it would occur elsewhere: less, if it stands in few parts.

    So a name from one chapter gets no token of its own, and is spelt as a new name will be. The
    count is Rosengren's adjusted frequency, (Σ√nᵢ)²/parts, for as many parts as it could fill.
    """
    pieces = [sys.intern(piece) for text in _cut_up(texts) for piece in _PIECE.findall(text)]
    size = len(pieces) // _PARTS + 1
    roots: dict[str, float] = {}
    for start in range(0, len(pieces), size):
        for piece, count in Counter(pieces[start : start + size]).items():
            roots[piece] = roots.get(piece, 0) + count**0.5
    for piece, total in Counter(pieces).items():
        yield from [piece] * round(roots[piece] ** 2 / min(_PARTS, total))


def _cut_up(texts: Iterable[str]) -> Iterator[str]:
    """Yield stretches so short that a list of one's words takes little memory."""
    for text in texts:
        yield from cut_at_breaks(text, _LONGEST_STRETCH)
