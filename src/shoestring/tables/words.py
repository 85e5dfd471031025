"""Sentences as words with a tag each, and the splitting of running text into words."""

import re
from typing import NamedTuple

_OPENING = '"([{“‘«¿¡'
_CLOSING = '")]}”’».,;:!?…'
_INITIALS = re.compile(r"([^\W\d]\.){2,}")  # such as U.S.


class Sentence(NamedTuple):
    """A sentence is the target of a tagging example."""

    words: list[str]
    tags: list[str]  # empty if they are to be predicted


def split_words(text: str) -> list[str]:
    """Split a text at its spaces, and around the punctuation at either end of a word."""
    words: list[str] = []
    for chunk in text.split():
        opened = chunk.lstrip(_OPENING)
        word = opened.rstrip(_CLOSING)
        initials = _INITIALS.match(opened)
        if initials:
            word = max(word, initials[0], key=len)
        if re.search(r"\w", word):
            opening_marks = list(chunk.removesuffix(opened))
            closing_marks = re.findall(r"\.+|.", opened.removeprefix(word))
            words += [*opening_marks, word, *closing_marks]
        else:
            words.append(chunk)
    return words
