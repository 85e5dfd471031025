"""The files of the zero-shot tasks, as questions with candidate continuations."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from string import ascii_lowercase
from typing import NamedTuple

from shoestring.errors import InputError
from shoestring.readers.context import Reading
from shoestring.readers.fields import is_prose, plain
from shoestring.readers.files import read_file
from shoestring.readers.sources import find_files, find_split
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.tables.columns import Columns, label_of, text_of
from shoestring.tables.examples import Cells, Row
from shoestring.tables.rows import reader
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_PASSAGES = ("context", "passage", "premise", "ctx")
_QUESTIONS = ("question", "question.stem", "query", "prompt", "goal", "input", "stem", "text")
_LISTS = ("choices", "options", "endings", "candidates", "choices.text", "question.choices")
_BY_INDEX = ("answer_index", "answer_idx")
_BY_TEXT = ("answer_text",)
_ANSWERS = ("answer", "label", "gold", "correct", "correct_answer", "answerkey", "answer_key")
_ANSWERS_ALL = (*_ANSWERS, "target", *_BY_INDEX, *_BY_TEXT)
_ONE_CHOICE = re.compile(r"((?:choice|option|ending|answer|sol)s?[ _.-]?|)([a-z]|\d\d?)")
_HEADERS = (*_PASSAGES, *_QUESTIONS, *_LISTS, *_ANSWERS_ALL, "sentence_good", "sentence_bad")


class Question(NamedTuple):
    file: Path
    context: str
    choices: list[str]
    answer: int
    place: str
    field: str = ""  # of linguistics, in BLiMP

    def texts(self) -> list[str]:
        """The context followed by each choice, with a space unless there is one already."""
        is_open = self.context and not self.context[-1].isspace()
        return [
            f"{self.context} {choice}"
            if is_open and not choice[0].isspace()
            else self.context + choice
            for choice in self.choices
        ]


def read_questions(task: str, request: Request) -> list[Question]:
    settings, questions = request.settings, list[Question]()
    most = settings.task.max_instances
    total, headers = 0, (*_HEADERS, plain(settings.task.label_field or "label"))
    for file in _files(settings.corpus):
        rows = reader(settings, headers, class_names=False)([file])
        found = _READERS[task](file, rows, settings)
        questions += found[:most]
        total += len(found)
    if len(questions) < total:
        log.info(f"Taking {len(questions):,} of {total:,} rows, as task.max_instances={most}.")
    return questions


def hint_at_task(settings: Settings) -> None:
    """Say so if what is about to be scored as plain text looks like questions with choices."""
    path = Path(settings.corpus[0]).expanduser()
    file = next(iter(find_split(path, "valid")), path) if path.is_dir() else path
    if settings.data.text_field or not file.is_file():
        return
    with suppress(InputError):  # reading it as text will say what is wrong
        if (rows := _first_row(file, settings)) and (task := _likely_task(Columns(rows))):
            log.warning(
                f"{file} looks like multiple-choice questions, but is taken for plain text. To "
                f"score the answers, add --task {task}."
            )


def _likely_task(columns: Columns) -> str | None:
    names = {*map(plain, columns.values)}
    if names >= {"sentence_good", "sentence_bad"}:
        return "blimp"
    if names >= {"goal", "sol1", "sol2"}:
        return "piqa"
    answer = columns.first_of(_ANSWERS_ALL)
    return "choice" if answer and _choice_columns(columns, answer) else None


def _first_row(file: Path, settings: Settings) -> list[Row]:
    """Without reading the rest, which may be a whole corpus."""
    return [*islice(read_file(file, Reading(settings.data, wants_rows=True, columns=_HEADERS)), 1)]


def _files(names: Sequence[str]) -> list[Path]:
    """Of a folder with splits, only the development split."""
    files: list[Path] = []
    for name in names:
        folder = Path(name).expanduser()
        if folder.is_dir() and (held_out := find_split(folder, "valid")):
            log.info(f"Of {name}, scoring {', '.join(file.name for file in held_out)}.")
            files += held_out
        else:
            files += find_files([name])
    return [*dict.fromkeys(files)]


def _blimp(file: Path, rows: list[Row], _: Settings) -> list[Question]:
    pair = _required(rows, "blimp", "sentence_good", "sentence_bad")
    return [
        Question(file, "", _cells(place, row, pair), 0, place, text_of(row.get("field")))
        for place, row in rows
    ]


def _lambada(file: Path, rows: list[Row], settings: Settings) -> list[Question]:
    column = _required(rows, "lambada", settings.data.text_field or "text")
    questions = []
    for place, row in rows:
        context, space, word = _cells(place, row, column)[0].rstrip().rpartition(" ")
        if not context.strip():
            raise InputError(f"{place} has no words before its last. Give each row a passage.")
        questions.append(Question(file, context, [space + word], 0, place))
    return questions


def _piqa(file: Path, rows: list[Row], settings: Settings) -> list[Question]:
    names = _required(rows, "piqa", "goal", "sol1", "sol2")
    questions = []
    for (place, row), (origin, label) in zip(rows, _piqa_labels(file, rows, settings), strict=True):
        if label not in ("0", "1"):
            raise InputError(f"{origin}: the label is '{label[:40]}'. It must be 0 or 1.")
        goal, *solutions = _cells(place, row, names)
        questions.append(Question(file, f"Question: {goal}\nAnswer:", solutions, int(label), place))
    return questions


def _piqa_labels(file: Path, rows: list[Row], settings: Settings) -> list[tuple[str, str]]:
    """Each with its place. As PIQA is published, they are in a file of their own."""
    if column := Columns(rows).first_of([settings.task.label_field or "label"]):
        return [(place, label_of(row.get(column))) for place, row in rows]
    beside = file.with_name(f"{file.name.partition('.')[0]}-labels.lst")
    if not beside.is_file():
        raise InputError(
            f"{file} has no labels. Add a column `label`, or put {beside.name} beside it."
        )
    labels = beside.read_text(encoding="utf-8-sig", errors="replace").rstrip().splitlines()
    if len(labels) != len(rows):
        raise InputError(
            f"{beside} has {counted(len(labels), 'label')} for the {counted(len(rows), 'row')} of "
            f"{file.name}. Give each row one."
        )
    return [(f"{beside}, line {n}", label.strip()) for n, label in enumerate(labels, 1)]


def _required(rows: list[Row], task: str, *names: str) -> list[str]:
    columns = Columns(rows)
    if missing := [name for name in names if not columns.first_of([name])]:
        raise InputError(
            f"{columns.file} has no column '{missing[0]}', only {_listed(columns.values)}. For "
            f"--task {task}, give each row {', '.join(names)}."
        )
    return [str(columns.first_of([name])) for name in names]


def _cells(place: str, row: Cells, names: Sequence[str]) -> list[str]:
    if empty := [name for name in names if not text_of(row.get(name))]:
        raise InputError(f"{place}: '{empty[0]}' is empty. Fill it in, or remove the row.")
    if lists := [name for name in names if isinstance(row[name], list)]:
        raise InputError(f"{place}: '{lists[0]}' holds a list. Give it a single value.")
    return [str(row[name]) for name in names]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(name[:40] for name in [*names][:30])


class _Item(NamedTuple):
    """A row of a multiple-choice file, before it is known how its answer is meant."""

    place: str
    choices: list[str]
    keys: list[str]  # what the file calls each choice, if anything
    answer: str


def _choice(file: Path, rows: list[Row], settings: Settings) -> list[Question]:
    columns = Columns(rows)
    columns.values |= {name: [] for _, row in rows for name in row if name not in columns.values}
    answer = _one_of(columns, _ANSWERS_ALL, settings.task.label_field, "task.label_field")
    if not answer:
        problem = "no column is known to hold the answer"
        raise columns.unclear(problem, columns.values, "task.label_field")
    options = _choice_columns(columns, answer)
    context = _context_columns(columns, settings, taken=[answer, *options])
    log.info(
        f"Taking the question from {_listed(context) or 'no column'}; the choices from "
        f"{_listed(options)}; the answer from {answer}."
    )
    items = [_item(place, row, options, answer) for place, row in rows]
    questions = []
    for (place, row), item, index in zip(rows, items, _answers(items, answer), strict=True):
        # A row may do without a passage, but not without its question, which comes last.
        passages = [name for name in context[:-1] if text_of(row.get(name))]
        parts = _cells(place, row, [*passages, *context[-1:]])
        questions.append(Question(file, "\n".join(parts), item.choices, index, place))
    return questions


def _one_of(columns: Columns, usual: Sequence[str], named: str | None, setting: str) -> str | None:
    if named:
        return columns.named(named, setting)
    found = [name for name in columns.values if plain(name) in usual]
    if found[1:]:
        raise columns.unclear("it is unclear which of these columns is meant", found, setting)
    return found[0] if found else None


def _choice_columns(columns: Columns, answer: str) -> list[str]:
    """One that holds a list, or one for each choice."""
    sets = {name: [name] for name in columns.values if plain(name) in _LISTS}
    series: dict[str, dict[str, str]] = {}
    for name in columns.values:
        if name != answer and (match := _ONE_CHOICE.fullmatch(plain(name))):
            series.setdefault(match[1], {})[match[2]] = name
    for stem, named in series.items():
        keys = sorted(named, key=lambda key: (len(key), key))
        if keys[1:] and keys[0] in ("a", "0", "1"):
            sets[stem] = [named[key] for key in keys]
    if len(sets) != 1:
        raise InputError(
            f"In {columns.file} it is unclear which columns hold the choices: "
            f"{_listed(columns.values)}. Give each row one list `choices`, or columns A, B, C."
        )
    return next(iter(sets.values()))


def _context_columns(columns: Columns, settings: Settings, taken: Sequence[str]) -> list[str]:
    question = _one_of(columns, _QUESTIONS, settings.data.text_field, "data.text_field")
    passages = [name for name in columns.values if plain(name) in _PASSAGES and name != question]
    found = [name for name in (*passages, question) if name and name not in taken]
    prose = [n for n, cells in columns.values.items() if n not in taken and is_prose(cells)]
    if prose and not found:
        raise columns.unclear("no column is known to hold the question", prose, "data.text_field")
    return found


def _item(place: str, row: Cells, options: Sequence[str], answer: str) -> _Item:
    if options[1:]:
        cells = [row.get(name) for name in options]
        while cells and not text_of(cells[-1]):  # a question may have fewer choices than others
            cells.pop()
        keys = [re.sub(_ONE_CHOICE, r"\2", plain(name)) for name in options[: len(cells)]]
    else:
        listed = _as_list(row.get(options[0]))
        cells = [each.get("text") if isinstance(each, dict) else each for each in listed]
        labels = [each.get("label") for each in listed if isinstance(each, dict)]
        keys = [*map(plain, labels or _as_list(row.get("choices.label")))][: len(cells)]
    if len(cells) < 2 or any(isinstance(cell, dict | list) or not text_of(cell) for cell in cells):
        raise InputError(
            f"{place} needs two or more choices, each a text that is not empty. In one cell of a "
            'table, write them as ["this", "that"].'
        )
    return _Item(place, [*map(str, cells)], keys, label_of(_cells(place, row, [answer])[0]))


def _as_list(cell: object) -> list[object]:
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    return [*cell] if isinstance(cell, list) else []


def _find(wanted: str, names: Iterable[str]) -> int | None:
    return next((index for index, name in enumerate(names) if name == wanted), None)


def _by_index(item: _Item, first: int = 0) -> int | None:
    return _find(item.answer, (str(first + index) for index in range(len(item.choices))))


def _by_letter(item: _Item) -> int | None:
    return _find(plain(item.answer).strip("()."), ascii_lowercase[: len(item.choices)])


def _by_text(item: _Item) -> int | None:
    texts = [*map(label_of, item.choices)]
    exact = _find(item.answer, texts)
    return _find(plain(item.answer), map(plain, texts)) if exact is None else exact


_FORMS: dict[str, Callable[[_Item], int | None]] = {
    "an index from 0": _by_index,
    "a letter": _by_letter,
    "the text of a choice": _by_text,
    "the name of a choice": lambda item: _find(plain(item.answer), item.keys),
}


def _answers(items: Sequence[_Item], column: str) -> list[int]:
    """A form that fits the whole file decides. Failing that, each row must be clear by itself."""
    only = {**dict.fromkeys(_BY_INDEX, _by_index), **dict.fromkeys(_BY_TEXT, _by_text)}
    forms = {
        name: [*map(read, items)]
        for name, read in _FORMS.items()
        if only.get(plain(column), read) is read
    }
    whole = {name: found for name, found in forms.items() if None not in found}
    from_one = [_by_index(item, first=1) for item in items]
    if None not in from_one and plain(column) not in _BY_TEXT:
        file = items[0].place.rpartition(", ")[0]
        if not whole:
            log.warning(f"The answers in {file} fit only if they count from 1, so they do.")
            whole = {"an index from 1": from_one}
        elif [*whole] == ["an index from 0"]:
            log.warning(
                f"No answer in {file} is 0, but they are taken to count from 0. If they count "
                "from 1, write letters instead."
            )
    return [
        _agreed(item, {name: found[n] for name, found in (whole or forms).items()})
        for n, item in enumerate(items)
    ]


def _agreed(item: _Item, readings: dict[str, int | None]) -> int:
    meanings = {index: name for name, index in readings.items() if index is not None}
    start = f"{item.place}: the answer '{item.answer[:40]}'"
    if not meanings:
        raise InputError(
            f"{start} is none of the {len(item.choices)} choices. Give an index from 0, a letter "
            "or the text of one."
        )
    if len(meanings) > 1:
        raise InputError(
            f"{start} could be {' or '.join(meanings.values())}. Write the answers in another "
            "form, or call their column answer_index or answer_text."
        )
    return next(iter(meanings))


_READERS = {"blimp": _blimp, "lambada": _lambada, "piqa": _piqa, "choice": _choice}
