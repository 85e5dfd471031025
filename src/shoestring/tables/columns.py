"""Which columns hold the text and the target, and what their cells mean."""

import ast
import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from shoestring.errors import InputError
from shoestring.readers.fields import LIKELY, is_prose, joined, plain, with_examples
from shoestring.settings.schema import Settings
from shoestring.tables.examples import Cells, Example, Fields, Row, keep_found
from shoestring.tables.verbatim import as_written
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_PAIRS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2")),
    *(("text", "text_pair"), ("text", "pair"), ("text_a", "text_b"), ("text1", "text2")),
    *(("question", "sentence"), ("instruction", "input")),
)
_INPUTS = ("input", "source", "prompt", "question")
_WRITINGS = ("review", "review_text", "comment", "message", "tweet", "post", "description")
_TITLES = ("title", "subject", "headline", "heading", "summary")
_REMARKS = re.compile(r"(.*[ _.-])?(notes?|remarks?|reasons?|rationale|explanation)")
_IDS = ("id", "idx", "index")
_LABELS = ("label", "labels", "gold_label", "class", "category", "target", "sentiment", "y")
_NUMBERS = ("label", "score", "target", "rating", "value", "y")
_ANSWERS = ("target", "output", "summary", "answer", "response", "completion", "label")
HEADERS = (
    *_INPUTS,
    *_WRITINGS,
    *(name for names in (*_PAIRS, _LABELS, _NUMBERS, _ANSWERS) for name in names),
)

_NO_LABEL = ("", "nan", "n/a", "#n/a", "null")  # but NA may be a region, and - a sentiment
_ZERO_DECIMALS = re.compile(r"^(-?\d+)[.,]0+$")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]000")


class Target(NamedTuple):
    """What a task's target column is usually called, and what a cell of it means."""

    columns: tuple[str, ...]
    parse: Callable[[str, str], Any]  # a cell's text, and its place for an error
    missing: tuple[str, ...] = _NO_LABEL
    is_prose: bool = False
    is_class: bool = False
    is_verbatim: bool = False  # an answer is taught as it was written


def header_names(settings: Settings, target: Target | None = None) -> tuple[str, ...]:
    named = (settings.task.pair_field, settings.task.label_field, settings.task.group_field)
    return (*HEADERS, *(target.columns if target else ()), *(plain(name) for name in named if name))


class Columns:
    def __init__(self, rows: Sequence[Row]) -> None:
        self.file = rows[0][0].file
        self.values: dict[str, list[Any]] = {}
        for _, row in rows[:: len(rows) // 1000 + 1]:
            for name, value in row.items():
                self.values.setdefault(name, []).append(value)

    def first_of(self, names: Iterable[str]) -> str | None:
        spelt = {plain(name): name for name in self.values}
        return next((spelt[plain(name)] for name in names if plain(name) in spelt), None)

    def named(self, name: str, setting: str) -> str:
        if (found := self.first_of([name])) is None:
            raise self.unclear(f"there is no column '{name}'. It has", self.values, setting)
        return found

    def unclear(self, problem: str, names: Iterable[str], setting: str) -> InputError:
        listed = with_examples({name: self.values[name] for name in names})
        return InputError(f"In {self.file} {problem}: {listed}. Name one: --set {setting}=NAME.")


def find_fields(rows: Sequence[Row], settings: Settings, target: Target | None) -> Fields:
    """Without a `target`, no label is looked for."""
    columns, task = Columns(rows), settings.task
    named = {
        "data.text_field": settings.data.text_field,
        "task.pair_field": None if task.pair_field == "none" else task.pair_field,
        "task.label_field": task.label_field if target else None,
        "task.group_field": task.group_field,
    }
    text, pair, label, group = (name and columns.named(name, key) for key, name in named.items())
    if target and not label:
        label = _label(columns, target, taken=(text, pair, group))
    if not text:
        text, found = _texts(columns, target, (pair, label, group), not task.pair_field)
        pair = pair or found
    elif not task.pair_field:
        pair = columns.first_of(second for first, second in _PAIRS if first == plain(text))
        pair = None if pair == label else pair
    if label in (text, pair) and label:
        raise InputError(
            f"In {columns.file}, '{label}' cannot be both text and target. Give each a column."
        )
    fields = Fields(text, pair, label)
    if len(columns.values) > 1:
        roles = (f"{role} from '{name}'" for role, name in fields._asdict().items() if name)
        unused = ", ".join(name for name in columns.values if name not in (*fields, group))
        log.info(
            f"Taking the {', the '.join(roles)}.{f' Not used: {unused[:300]}.' * bool(unused)}"
        )
    return fields


def _label(columns: Columns, target: Target, taken: Sequence[str | None]) -> str:
    free = [name for name in columns.values if name not in taken]
    if len(columns.values) == 1:
        raise InputError(f"{columns.file} has one column, and so no labels. Add a column `label`.")
    if (usual := columns.first_of(target.columns)) in free:
        return str(usual)
    prose = [name for name in free if is_prose(columns.values[name])]
    if target.is_prose:
        likely = prose[1:] if len(prose) == 2 and not taken[0] else prose
    else:
        likely = [name for name in free if name not in prose and plain(name) not in LIKELY]
        likely = [name for name in likely if plain(name) not in _IDS]
    if target.is_class:
        counts = {name: len({*map(str, columns.values[name])}) for name in likely}
        likely = [name for name in likely if 1 < counts[name] < len(columns.values[name])]
    if len(likely) != 1:
        problem = "it is unclear which column holds the labels"
        raise columns.unclear(problem, likely or columns.values, "task.label_field")
    return likely[0]


def _texts(
    columns: Columns, target: Target | None, taken: Sequence[str | None], may_pair: bool
) -> tuple[str, str | None]:
    """What the cells hold counts for more than a usual name: `source` may be a web site."""
    free = [name for name in columns.values if name not in taken]

    def first_free(names: Iterable[str], among: Sequence[str] = free) -> str | None:
        return columns.first_of(name for name in names if columns.first_of([name]) in among)

    for names in _PAIRS:
        first, second = (first_free([name]) for name in names)
        if first and second:
            return first, second if may_pair else None
    prose = [name for name in free if is_prose(columns.values[name])]
    prose = [name for name in prose if not _REMARKS.fullmatch(plain(name))] or prose
    if text := first_free(["text"]):
        return text, None
    if len(prose) < 2 and (text := first_free((*LIKELY, *_INPUTS, *_WRITINGS), prose or free)):
        return text, None
    main = [name for name in prose if plain(name) in (*LIKELY, *_WRITINGS)]
    if len(main) == 1 and not first_free((*_TITLES, *_INPUTS), prose):
        if others := [name for name in prose if name != main[0] and may_pair]:
            log.warning(f"'{others[0]}' is not used. To add it: --set task.pair_field={others[0]}.")
        return main[0], None
    likely = prose or [name for name in free if _has_words(columns.values[name], name)]
    if len(prose) == 2 and not (target and target.is_prose):
        if may_pair:
            log.warning(
                f"Guessing that '{prose[0]}' and '{prose[1]}' are a pair of texts. To use only "
                "one, name it with --set data.text_field=NAME."
            )
        return prose[0], prose[1] if may_pair else None
    if len(likely) == 1:
        return likely[0], None
    problem = "it is unclear which column holds the text" if likely else "no column holds text"
    raise columns.unclear(problem, likely or columns.values, "data.text_field")


def _has_words(cells: Sequence[Any], name: str) -> bool:
    worded = sum(any(map(str.isalpha, text_of(cell)[:100])) for cell in cells)
    return 2 * worded > len(cells) and plain(name) not in _IDS


def text_of(cell: Any) -> str:
    return "" if cell is None or cell != cell else str(joined(cell)).strip()


def list_of(cell: Any) -> list[Any] | None:
    """The cell as a list, if it is one or spells one as JSON or Python does."""
    if isinstance(cell, str) and re.fullmatch(r"(?s)\s*\[.*\]\s*", cell):
        for parse in (json.loads, ast.literal_eval):
            # Python would join the strings of NumPy's ['a' 'b'].
            if parse is json.loads or not re.search(r"\w['\"]\s+['\"]\w", cell):
                with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                    return list_of(parse(cell.strip()))
    return cell if isinstance(cell, list) else None


def label_of(cell: Any) -> str:
    """Return the label in a cell. A spreadsheet turns 1 into 1.0, but 1,000 is another label."""
    label = " ".join(text_of(cell).split())
    if _THOUSANDS.fullmatch(label):
        return label
    return _ZERO_DECIMALS.sub(r"\1", label)


def label_by_first_rules(cell: Any) -> str:
    """Return the label as `data.rules=1` reads it, which takes 1,000 for 1."""
    return _ZERO_DECIMALS.sub(r"\1", label_of(cell))


def label_numbers(labels: Sequence[str]) -> Callable[[str], int | None]:
    """Return a function that gives a label's place among `labels`, in any letter case.

    A number is never taken for a place: nothing says that a file counts in the model's order.
    The exception is LABEL_3, the name that transformers gives to a class known only as 3.
    """
    exact = {label: place for place, label in enumerate(labels)}
    loose = {str(place): place for label, place in exact.items() if label == f"LABEL_{place}"}
    loose |= {label.casefold(): place for label, place in exact.items()}
    return lambda label: exact.get(label, loose.get(label.casefold()))


def number_of(cell: Any, place: str) -> float:
    text = text_of(cell).replace("−", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise InputError(
            f"{place}: {text} is ambiguous. "
            f"Write {text.replace(',', '')} or {text.replace(',', '.')}."
        )
    grouped = re.fullmatch(
        r"[-+]?\d{1,3}(([,.' \xa0\u202f’])\d{3})(\2\d{3})*((?!\2)[.,]\d+)?", text
    )
    if grouped and (grouped[3] or grouped[4] or grouped[2] != "."):  # 1.234 is a decimal
        text = text.replace(grouped[2], "")
    try:
        if math.isfinite(number := float(text.replace(",", "."))):
            return number
    except ValueError:
        pass
    raise InputError(f"{place}: '{text[:40]}' is not a number. Repair it, or use --task classify.")


def to_examples(rows: Sequence[Row], fields: Fields, target: Target | None) -> list[Example | None]:
    """One for each row: None where the text or, given a `target`, the target is missing."""
    if not rows:
        return []
    columns, keys = Columns(rows), ("data.text_field", "task.pair_field", "task.label_field")
    names = fields if target else fields._replace(label=None)
    text, pair, label = (n and columns.named(n, key) for n, key in zip(names, keys, strict=True))

    def example(place: str, row: Cells) -> Example | None:
        found = Example(text_of(row.get(str(text))), text_of(row.get(pair)) if pair else None)
        cell = text_of(_single(row.get(label), place, target)) if label else ""
        if label and target and target.is_verbatim:
            cell = as_written(row.get(label))
        if not found.text or (target and cell.lower() in target.missing):
            return None
        return found._replace(target=target.parse(cell, place)) if target else found

    return [example(*row) for row in rows]


def usable(rows: Sequence[Row], examples: Sequence[Example | None]) -> list[Example]:
    places = [place for (place, _), found in zip(rows, examples, strict=True) if found is None]
    if rows and len(places) == len(rows):
        raise InputError(f"No row has both a text and a label, from {places[0]} on. Fill them in.")
    if places:
        log.warning(
            f"Skipped {counted(len(places), 'row')} without text or label, "
            f"the first at {places[0]}."
        )
    return keep_found([Row(*row) for row in rows], examples)


def _single(cell: Any, place: str, target: Target | None) -> Any:
    """A list of one class is that class."""
    if not (target and target.is_class) or (items := list_of(cell)) is None:
        return cell
    if items[1:]:
        raise InputError(f"{place} has several labels. Give it one, or use --task multilabel.")
    return items[0] if items else None


CLASS = Target(_LABELS, lambda cell, _: label_of(cell), is_class=True)
CLASS_BY_FIRST_RULES = CLASS._replace(parse=lambda cell, _: label_by_first_rules(cell))
NUMBER = Target(_NUMBERS, number_of, (*_NO_LABEL, "na", "-"))
ANSWER = Target(_ANSWERS, lambda cell, _: [cell], ("",), is_prose=True, is_verbatim=True)
ANSWER_BY_FIRST_RULES = ANSWER._replace(is_verbatim=False)
