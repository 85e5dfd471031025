"""Cutting long text at places where a reader, or a tokenizer, would have cut it anyway."""

import re
from collections.abc import Iterator, Sequence

_PARAGRAPH, _LINE, _WORD = (
    re.compile(rf"(?s:.*){end}") for end in (r"\n\n(?=\S)", r"\n(?=\S)", r"\S(?= )")
)
_CLAUSE = re.compile(r"(?s:.*)[^\W\d_](?=[，。、！？])")  # for scripts without spaces


def last_boundary(text: str, kinds: Sequence[re.Pattern[str]] = (_PARAGRAPH, _LINE, _WORD)) -> int:
    """The best place to cut in the second half of `text`, or its end if there is none."""
    matches = (boundary.match(text, len(text) // 2) for boundary in kinds)
    return next((match.end() for match in matches if match), len(text))


def pieces(text: str, longest: int) -> Iterator[str]:
    """Tokenizers differ about line ends, but nearly all start afresh before a space."""
    start = 0
    while len(text) - start > longest:
        end = start + last_boundary(text[start : start + longest], (_WORD, _LINE, _CLAUSE))
        yield text[start:end]
        start = end
    yield text[start:]
