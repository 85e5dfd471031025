"""Telling a file of many separate texts from one continuous text.

An objective that learns what belongs to a document needs to know where each one ends.
"""

import re
from collections import Counter
from collections.abc import Sequence

from shoestring.readers.first_rules import choose_rules
from shoestring.readers.kinds import kind_by_name, suffix_of
from shoestring.settings.schema import DataSettings

DETECT = "detect"  # as `data.separator`, it has each file's own found
_MARKUP = ("md", "markdown", "mdx", "rst", "tex", "org", "adoc")
_SAMPLE_LINES = 1000
_FEWEST_LINES = 20
_FEWEST_AMONG_BLANKS = 200  # lines: a shorter file with blank ones is a letter or an article
_FEW_BLANK_LINES = 0.1  # of all lines
_WIDEST_WRAP = 100  # characters
_RARE = 5  # texts that hold a word
_RELATED = 1.5  # times as many rare words as distant texts share


def keep_texts_apart(data: DataSettings) -> DataSettings:
    """Return settings that make a document of each text in a file, unless the user says how."""
    if data.separator or data.example == "file" or not choose_rules(data.rules).detects_separators:
        return data
    return data.model_copy(update={"separator": DETECT})


def may_hold_texts(name: str) -> bool:
    """Tell whether a file is plain text, as opposed to code or markup."""
    return kind_by_name(name) in (None, "text") and suffix_of(name) not in _MARKUP


def find_separator(text: str) -> str | None:
    """Return what ends each of the texts in a file, or None if it is all one text.

    Each line is a text, unless lines are short or have blank ones between them. Then it may be
    prose, whose neighbouring lines and paragraphs keep to one subject.
    """
    every_line = text.strip().split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    lines = [line for line in every_line if line.strip()]
    has_blanks = len(every_line) - len(lines) >= _FEW_BLANK_LINES * len(every_line)
    if len(lines) < _FEWEST_LINES or (has_blanks and len(lines) < _FEWEST_AMONG_BLANKS):
        return None
    may_be_prose = has_blanks or max(map(len, lines)) <= _WIDEST_WRAP
    if not may_be_prose or not _are_related(lines):
        return "\n"
    paragraphs = [part for part in "\n".join(every_line).split("\n\n") if part.strip()]
    if len(paragraphs) >= _FEWEST_LINES and not _are_related(paragraphs):
        return "\n\n"
    return None


def _are_related(texts: Sequence[str]) -> bool:
    """Tell whether neighbouring texts share clearly more rare words than distant ones do."""
    words = [set(re.findall(r"\w+", text.lower())) for text in texts]
    counts = Counter(word for each in words for word in each)
    rare = [{word for word in each if counts[word] <= _RARE} for each in words]

    def count_shared(distance: int) -> int:
        """Count the rare words that texts share with those `distance` places further on."""
        others = rare[distance:] + rare[:distance]
        return sum(len(first & second) for first, second in zip(rare, others, strict=True))

    # About ten distances, from a quarter to a half of the way round.
    distances = range(len(texts) // 4, len(texts) // 2, max(1, len(texts) // 40))
    by_chance = sum(map(count_shared, distances)) / len(distances)
    return count_shared(1) > _RELATED * by_chance
