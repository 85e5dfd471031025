"""Sentences with a word on each line: CoNLL-U, and the columns of the CoNLL shared tasks."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby

from shoestring.errors import InputError
from shoestring.readers.context import Reading, Record, first_undecoded
from shoestring.readers.fields import plain
from shoestring.readers.kinds import kind_by_name, suffix_of

WORD_LINES = "line of each word"  # a cell of every row
_SUFFIXES = re.compile(r"conll\w*|iob\d?|bio|bioes")
_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_WORD_ID = re.compile(r"\d+([-.]\d+)?")


def is_named_conll(name: str) -> bool:
    return bool(_SUFFIXES.fullmatch(suffix_of(name)))


def looks_like_conll(name: str, start: str, reading: Reading) -> bool:
    """As opposed to a table with a header or, where tags are not needed, lines of text."""
    if is_named_conll(name):
        return True
    sample = [line for line in start.split("\n", 200)[:200] if line.strip() and line[0] != "#"]
    if not sample or suffix_of(name) == "csv":
        return False
    if sum(plain(cell) in reading.columns for cell in sample[0].split("\t")) > 1:
        return False
    if reading.words == "tagged":
        return True
    has_tags = all(re.search(r"\t| (O|[BI]-\S+)$", line) for line in sample)
    return has_tags or (kind_by_name(name) != "table" and start.startswith("-DOCSTART-"))


def read_conll(lines: Iterable[str], name: str) -> Iterator[Record]:
    """A row for each sentence, with a list for each column."""
    numbered = [(n, line.strip(" \t\n")) for n, line in enumerate(lines, 1)]
    sure = [line for _, line in numbered if line and not line.startswith(("#", "-DOCSTART-"))]
    separator = re.compile(" *\t *" if 2 * sum("\t" in x for x in sure) > len(sure) else "[ \t]+")
    widths = Counter(len(separator.split(line)) for line in sure)
    width = max(widths, key=lambda width: (widths[width], width), default=1)
    is_conllu = suffix_of(name) == "conllu" or (
        width == len(_CONLLU) and all(_WORD_ID.fullmatch(line.split()[0]) for line in sure[:50])
    )
    further = ["tags"] if width == 2 else map(str, range(2, width + 1))
    columns = _CONLLU if is_conllu else ("tokens", *further)
    for _, sentence in groupby(numbered, key=lambda each: bool(each[1])):
        words: dict[int, list[str]] = {}
        for number, line in sentence:
            cells = separator.split(line)
            is_comment = line.startswith("#") and (
                is_conllu or (not words and (len(cells) != width or " = " in line))
            )
            if not line or is_comment or line.startswith("-DOCSTART-"):
                continue
            _require_sound(line, len(cells), len(columns), f"{name}, line {number}")
            # The other ids are of contractions, whose words follow, and of elided words.
            if not is_conllu or cells[0].isdigit():
                words[number] = cells
        if words:
            row = dict(zip(columns, map(list, zip(*words.values(), strict=True)), strict=True))
            yield f"line {min(words)}", row | {WORD_LINES: [*words]}


def _require_sound(line: str, found: int, expected: int, place: str) -> None:
    if first_undecoded(line) is not None:
        raise InputError(f"{place} cannot be decoded. Repair it, or set data.encoding.")
    if found != expected:
        raise InputError(
            f"{place} has {found} of {expected} columns: '{line[:60]}'. Give each line a word and "
            "its tags, with an empty line between sentences."
        )
