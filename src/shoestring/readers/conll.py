"""Sentences with a word on each line: CoNLL-U, and the columns of the CoNLL shared tasks."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

from shoestring.errors import InputError
from shoestring.readers.context import Reading
from shoestring.readers.fields import plain
from shoestring.readers.kinds import kind_by_name, suffix_of
from shoestring.readers.places import Place, Record
from shoestring.readers.text import find_undecoded

WORD_LINES = "line of each word"  # a cell of every row
WORD_NUMBERS = "id"  # the name of a first column that counts the words

_SUFFIXES = re.compile(r"conll\w*|iob\d?|bio|bioes")
_CONLLU = (WORD_NUMBERS, "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_WORD_ID = re.compile(r"\d+([-.]\d+)?")  # 3; or 3-4 for a contraction, and 3.1 for an elided word
_NAMED_COMMENT = re.compile(r"# +(id|sent_id|text|newdoc)\s+\S")  # as MultiCoNER has them
_DOCUMENT_START = "-DOCSTART-"
_TAB_OR_ENTITY_TAG = re.compile(r"\t| (O|[BI]-\S+)$")
_CAPITAL_TAG = re.compile(r"[A-Z][A-Z\d$]*([-_:|+.]\S+)?")  # NOUN, PRP$, M-person
_SNIFFED_LINES = 200
_SNIFFED_IDS = 50


def is_named_conll(name: str) -> bool:
    """Tell whether a file has a suffix such as .conll, .conllu or .iob2."""
    return bool(_SUFFIXES.fullmatch(suffix_of(name)))


def looks_like_conll(name: str, start: str, reading: Reading) -> bool:
    """Tell whether a file has a word on each line, and is not a table or lines of running text."""
    if is_named_conll(name):
        return True
    lines = start.split("\n", _SNIFFED_LINES)[:_SNIFFED_LINES]
    lines = [line for line in lines if not line.startswith("#")]
    filled = [line for line in lines if line.strip()]
    if not filled or suffix_of(name) == "csv":
        return False
    header_names = [cell for cell in filled[0].split("\t") if plain(cell) in reading.columns]
    if len(header_names) > 1:
        return False
    if reading.words == "tagged" or all(_TAB_OR_ENTITY_TAG.search(line) for line in filled):
        return True
    if kind_by_name(name) != "table" and start.startswith(_DOCUMENT_START):
        return True
    return reading.rules.knows_all_conll_layouts and _are_words_in_columns(lines)


def _are_words_in_columns(lines: list[str]) -> bool:
    """Tell whether lines are a word each, bare or with tags of any kind, and not a text each."""
    blocks = [list(block) for is_filled, block in groupby(lines, _is_filled) if is_filled]
    rows = [line.split() for block in blocks for line in block]
    if len({len(row) for row in rows}) > 1 or len(rows) < 2 * len(blocks):
        return False
    width = len(rows[0])
    last_cells = [row[-1] for row in rows]
    capital_tags = [cell for cell in last_cells if _CAPITAL_TAG.fullmatch(cell)]
    if width > 1 and len(capital_tags) > len(rows) / 2:
        return True
    if len(blocks) == 1:
        return False
    if width == 1:  # but in a script without spaces, a whole sentence is one cell too
        return not any(re.search(r"\w\w[。！？]", cell) for cell in last_cells)
    if _count_up([row[0] for row in rows]):
        return True
    # Other tags are told by how they recur. The full stops of sentences do too.
    has_few_tags = len(set(last_cells)) <= len(rows) / 2
    endings = [cell for cell in last_cells if cell.endswith((".", "!", "?"))]
    return has_few_tags and len(endings) < len(rows) / 2


def _is_filled(line: str) -> bool:
    return bool(line.strip())


@dataclass(frozen=True)
class _Layout:
    """How the lines of one file are laid out."""

    separator: re.Pattern[str]
    columns: tuple[str, ...]
    marks_non_words: bool = False  # by ids such as 3-4 among the plain numbers
    has_named_comments: bool = False  # which may have as many cells as a word has

    def is_comment(self, line: str, opens_sentence: bool) -> bool:
        """Tell whether a line is a comment, as opposed to the word `#` with its tags."""
        if not line.startswith("#"):
            return False
        if self.columns[0] == WORD_NUMBERS:
            return True
        if not opens_sentence:
            return False
        if self.has_named_comments and _NAMED_COMMENT.match(line):
            return True
        return len(self.separator.split(line)) != len(self.columns) or " = " in line


def read_conll(lines: Iterable[str], name: str, reading: Reading) -> Iterator[Record]:
    """Yield a row for each sentence, with a list for each column and for `WORD_LINES`."""
    stripped = [line.strip(" \t\n") for line in lines]
    layout = _find_layout(stripped, name, reading)
    for is_filled, block in groupby(enumerate(stripped, 1), key=lambda each: bool(each[1])):
        if not is_filled:
            continue
        words = _read_words(block, layout, name)
        if words:
            columns = [list(cells) for cells in zip(*words.values(), strict=True)]
            row = dict(zip(layout.columns, columns, strict=True))
            yield Place(name, min(words)), {**row, WORD_LINES: list(words)}


def _find_layout(lines: list[str], name: str, reading: Reading) -> _Layout:
    """Find the separator and name the columns: `tokens`, then `tags` or their numbers."""
    word_lines = [line for line in lines if line and not line.startswith(("#", _DOCUMENT_START))]
    separator = re.compile("[ \t]+")
    if sum(1 for line in word_lines if "\t" in line) > len(word_lines) / 2:
        separator = re.compile(" *\t *")
    widths = Counter(len(separator.split(line)) for line in word_lines)
    width = max(widths, key=lambda width: (widths[width], width), default=1)
    first_cells = [separator.split(line, 1)[0] for line in word_lines]
    has_ids = all(_WORD_ID.fullmatch(cell) for cell in first_cells[:_SNIFFED_IDS])
    if suffix_of(name) == "conllu" or (width == len(_CONLLU) and has_ids):
        return _Layout(separator, _CONLLU, marks_non_words=True)
    numbers = [str(number) for number in range(2, width + 1)]
    if reading.rules.knows_all_conll_layouts and width > 1 and _count_up(first_cells):
        # WebAnno gives every word an id such as 3-4, for its sentence and its place there.
        has_plain_ids = any(cell.isdigit() for cell in first_cells)
        return _Layout(separator, (WORD_NUMBERS, *numbers), marks_non_words=has_plain_ids)
    columns = ("tokens", *numbers)
    if width == 2:
        columns = ("tokens", "tags")
    return _Layout(separator, columns, has_named_comments=reading.rules.knows_all_conll_layouts)


def _count_up(cells: list[str]) -> bool:
    """Tell whether the cells are ids of words, of which most are one more than the one before."""
    if not all(_WORD_ID.fullmatch(cell) for cell in cells):
        return False
    numbers = [int(re.split("[-.]", cell)[-1][:18]) for cell in cells]
    steps = [later - earlier for earlier, later in pairwise(numbers)]
    return bool(steps) and steps.count(1) >= len(steps) / 2


def _read_words(
    lines: Iterable[tuple[int, str]], layout: _Layout, name: str
) -> dict[int, list[str]]:
    """Return the cells of each word of one sentence, by the number of its line."""
    words: dict[int, list[str]] = {}
    for number, line in lines:
        if line.startswith(_DOCUMENT_START) or layout.is_comment(line, opens_sentence=not words):
            continue
        cells = layout.separator.split(line)
        if find_undecoded(line) is not None:
            raise InputError(
                f"{Place(name, number)} cannot be decoded. Repair it, or set data.encoding."
            )
        if len(cells) != len(layout.columns):
            raise InputError(
                f"{Place(name, number)} has {len(cells)} of {len(layout.columns)} columns: "
                f"'{line[:60]}'. Give each line a word and its tags, with an empty line between "
                "sentences."
            )
        if cells[0].isdigit() or not layout.marks_non_words:
            words[number] = cells
    return words
