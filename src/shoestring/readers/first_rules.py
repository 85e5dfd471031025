"""How release 0.1.0 read files, so that its paused runs read the same text again.

Its runs have `data.rules=1`, and the earliest of them also `data.discovery=basic`.
"""

import re
from dataclasses import dataclass, replace
from typing import Literal

from shoestring.readers.kinds import kind_by_name, suffix_of

_SPLIT_WORDS: dict[Literal["train", "valid", "test"], str] = {
    "train": "train|training",
    "valid": "dev|val|valid|validation",
    "test": "test|testing",
}


@dataclass(frozen=True)
class ReadingRules:
    """The things that readers do now, and that the release did not."""

    # Not under `data.rules=1`.
    knows_all_split_names: bool = True  # wnut17train.conll, and imdbtest.csv beside imdbtrain.csv
    detects_separators: bool = True
    keeps_quoted_lines_together: bool = True  # in a table of one column
    skips_code_fences: bool = True  # around a table
    numbers_repeated_columns: bool = True
    names_index_column: bool = True  # as pandas does, in place of its number
    finds_late_fields: bool = True
    reads_notebooks: bool = True
    joins_lines: bool = True  # of a list, with nothing between them
    reads_lists_as_rows: bool = True  # such as a conversation on each line
    knows_all_conll_layouts: bool = True  # numbered words, and files with other tags or none
    # Not under `data.discovery=basic`.
    opens_unknown_suffixes: bool = True
    skips_ignored_files: bool = True
    keeps_splits_apart: bool = True
    converts_html: bool = True


def choose_rules(rules: int = 2, discovery: str = "full") -> ReadingRules:
    """Return the rules that the settings `data.rules` and `data.discovery` stand for."""
    chosen = ReadingRules()
    if rules == 1:
        chosen = replace(
            chosen,
            knows_all_split_names=False,
            detects_separators=False,
            keeps_quoted_lines_together=False,
            skips_code_fences=False,
            numbers_repeated_columns=False,
            names_index_column=False,
            finds_late_fields=False,
            reads_notebooks=False,
            joins_lines=False,
            reads_lists_as_rows=False,
            knows_all_conll_layouts=False,
        )
    if discovery == "basic":
        chosen = replace(
            chosen,
            opens_unknown_suffixes=False,
            skips_ignored_files=False,
            keeps_splits_apart=False,
            converts_html=False,
        )
    return chosen


def has_known_suffix(name: str) -> bool:
    """Tell whether `data.discovery=basic` opens a file that it finds under this name."""
    return kind_by_name(name) not in (None, "sheet", "document") or not suffix_of(name)


def split_of(name: str, is_strict: bool = False) -> Literal["train", "valid", "test"] | None:
    """Return the split that the release found in a path.

    If it `is_strict`, the file's name must say nothing else, and folders do not count.
    """
    *folders, file = name.lower().split("/")
    if kind_by_name(name) != "code":
        for split, words in _SPLIT_WORDS.items():
            if re.fullmatch(rf"({words})([-_]?\d[^.]*)?(\.\w+){{0,2}}", file):
                return split
            if not is_strict and re.search(rf"(^|[-_. ])({words})\d*($|[-_. ])", file):
                return split
    if is_strict:
        return None
    for folder in reversed(folders):
        for split, words in _SPLIT_WORDS.items():
            if re.fullmatch(words, folder):
                return split
    return None
