"""The roles that most tasks share: a text, perhaps a second text, and a label."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

from shoestring.errors import InputError
from shoestring.readers.fields import LIKELY, plain
from shoestring.tables.cells import as_text, read_answer, read_class, read_number, read_text
from shoestring.tables.schema import ColumnMatch, Role, find_usual

log = logging.getLogger(__name__)

_PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("text", "text_pair"),
    ("text", "pair"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("question", "sentence"),
    ("instruction", "input"),
)
_INPUTS = ("input", "source", "prompt", "question")
_WRITINGS = ("review", "review_text", "comment", "message", "tweet", "post", "description")
_TITLES = ("title", "subject", "headline", "heading", "summary")
_REMARKS = re.compile(r"(.*[ _.-])?(notes?|remarks?|reasons?|rationale|explanation)")
_IDS = ("id", "idx", "index")
_CLASSES = ("label", "labels", "gold_label", "class", "category", "target", "sentiment", "y")
_NUMBERS = ("label", "score", "target", "rating", "value", "y")
_ANSWERS = ("target", "output", "summary", "answer", "response", "completion", "label")
_FIRSTS = tuple(first for first, _ in _PAIRS)
_SECONDS = tuple(second for _, second in _PAIRS)

# Any of these marks a first row as a header, whichever task reads the table.
COMMON_HEADERS = (*_INPUTS, *_WRITINGS, *_FIRSTS, *_SECONDS, *_CLASSES, *_NUMBERS, *_ANSWERS)


def find_text(match: ColumnMatch, role: Role) -> list[str]:
    """Return the column of the text, or all that may be it.

    What the cells hold counts for more than a usual name: `source` may be a web site.
    """
    for first, second in _PAIRS:
        if len(pair := match.find_free([first, second])) == 2:
            return pair[:1]
    if text := match.find_free(["text"]):
        return text
    prose = _find_prose(match)
    if len(prose) < 2:
        usual = match.find_free((*LIKELY, *_INPUTS, *_WRITINGS))
        if usual := [column for column in usual if column in prose or not prose]:
            return usual[:1]
    if main := _find_main_text(prose):
        return [main]
    if len(prose) == 2 and not _has_written_target(match):
        return prose[:1]  # and `find_pair` takes the other
    likely = prose or [column for column in match.free if _has_words(match, column)]
    if not likely:
        raise match.refusal("no column holds text", role)
    return likely


def find_pair(match: ColumnMatch, role: Role) -> list[str]:
    """Return the column of the second text: the text's usual partner, or the other of two."""
    text = str(match.column("text"))
    partners = [second for first, second in _PAIRS if first == plain(text)]
    if partner := match.find_free(partners):
        return partner[:1]
    if "text" not in match.found or plain(text) == "text":
        return []
    prose = _find_prose(match, also=[text])
    others = [column for column in prose if column != text]
    if text not in prose or not others:
        return []
    if _find_main_text(prose):
        log.warning(f"'{others[0]}' is not used. To add it: --set task.pair_field={others[0]}.")
        return []
    log.warning(
        f"Guessing that '{text}' and '{others[0]}' are a pair of texts. To use only one, name it "
        "with --set data.text_field=NAME."
    )
    return others


def _find_prose(match: ColumnMatch, also: Sequence[str] = ()) -> list[str]:
    """Return the free columns of running text, less notes and remarks if there are others."""
    prose = [column for column in (*also, *match.free) if match.table.holds_prose(column)]
    return [column for column in prose if not _REMARKS.fullmatch(plain(column))] or prose


def _find_main_text(prose: Sequence[str]) -> str | None:
    """Return the one column named like `review`, unless a title or a question goes with it."""
    main = [column for column in prose if plain(column) in (*LIKELY, *_WRITINGS)]
    has_companion = any(plain(column) in (*_TITLES, *_INPUTS) for column in prose)
    if len(main) == 1 and not has_companion:
        return main[0]
    return None


def _has_written_target(match: ColumnMatch) -> bool:
    return any(role.kind is read_answer for role in match.schema.roles)


def _has_words(match: ColumnMatch, column: str) -> bool:
    """Tell whether most cells of a column have letters, and it is no column of ids."""
    cells = match.table.cells(column)
    worded = sum(any(map(str.isalpha, as_text(cell)[:100])) for cell in cells)
    return 2 * worded > len(cells) and plain(column) not in _IDS


def find_number(match: ColumnMatch, role: Role) -> list[str]:
    """Return the column with a usual name, or else all that hold neither text nor ids."""
    _require_second_column(match)
    return find_usual(match, role) or [
        column
        for column in match.free
        if not match.table.holds_prose(column) and plain(column) not in (*LIKELY, *_IDS)
    ]


def find_class(match: ColumnMatch, role: Role) -> list[str]:
    """Return the column with a usual name, or else all whose short values vary and repeat."""
    _require_second_column(match)

    def has_classes(column: str) -> bool:
        cells = match.table.cells(column)
        return 1 < len(set(map(str, cells))) < len(cells)

    return find_usual(match, role) or list(filter(has_classes, find_number(match, role)))


def find_answer(match: ColumnMatch, role: Role) -> list[str]:
    """Return the column with a usual name, or else those of running text: of two, the second."""
    _require_second_column(match)
    if usual := find_usual(match, role):
        return usual
    prose = [column for column in match.free if match.table.holds_prose(column)]
    if len(prose) == 2 and not match.column("text"):
        return prose[1:]
    return prose


def _require_second_column(match: ColumnMatch) -> None:
    if len(match.table.names) == 1:
        raise InputError(
            f"{match.table.file} has one column, and so no labels. Add a column `label`."
        )


TEXT = Role("text", read_text, (*_INPUTS, *_WRITINGS, *_FIRSTS), "data.text_field", find=find_text)
PAIR = Role("pair", read_text, _SECONDS, "task.pair_field", is_optional=True, find=find_pair)
CLASS = Role("label", read_class, _CLASSES, "task.label_field", is_target=True, find=find_class)
NUMBER = replace(CLASS, kind=read_number, usual=_NUMBERS, find=find_number)
ANSWER = replace(CLASS, kind=read_answer, usual=_ANSWERS, find=find_answer)
