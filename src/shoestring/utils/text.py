"""Cutting long text at places where a reader, or a tokenizer, would have cut it anyway."""

import re
from collections.abc import Iterator, Sequence

# Each matches up to the last boundary of its kind.
_PARAGRAPH = re.compile(r"(?s:.*)\n\n(?=\S)")
_LINE = re.compile(r"(?s:.*)\n(?=\S)")
_WORD = re.compile(r"(?s:.*)\S(?= )")
_CLAUSE = re.compile(r"(?s:.*)[^\W\d_](?=[，。、！？])")  # for scripts without spaces


def last_boundary(text: str, kinds: Sequence[re.Pattern[str]] = (_PARAGRAPH, _LINE, _WORD)) -> int:
    """Return the best place to cut in the second half of `text`, or its end if there is none."""
    matches = (boundary.match(text, len(text) // 2) for boundary in kinds)
    return next((match.end() for match in matches if match), len(text))


def pieces(text: str, longest: int) -> Iterator[str]:
    """Cut a text into pieces of at most `longest` characters, before a space if possible.

    Tokenizers differ about line ends, but nearly all start afresh before a space.
    """
    start = 0
    while len(text) - start > longest:
        end = start + last_boundary(text[start : start + longest], (_WORD, _LINE, _CLAUSE))
        yield text[start:end]
        start = end
    yield text[start:]
