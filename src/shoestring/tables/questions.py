"""The files of the zero-shot tasks, as questions with candidate continuations."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from shoestring.errors import InputError
from shoestring.readers.context import Reading
from shoestring.readers.files import read_rows
from shoestring.readers.places import Row
from shoestring.readers.sources import find_files, find_split
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.tables.cells import as_label, read_raw, read_text
from shoestring.tables.choices import require_cell
from shoestring.tables.multiple_choice import (
    MULTIPLE_CHOICE,
    find_labels_file,
    looks_like_multiple_choice,
    read_labels_beside,
    read_multiple_choice,
)
from shoestring.tables.rows import reader
from shoestring.tables.schema import ColumnMatch, Role, Schema, match_columns
from shoestring.tables.table import Table

log = logging.getLogger(__name__)

_BLIMP = Schema(
    (
        Role("good sentence", read_raw, ("sentence_good",)),
        Role("bad sentence", read_raw, ("sentence_bad",)),
        Role("field", read_text, ("field",), is_optional=True),
    ),
    layout='{"sentence_good": "Dogs bark.", "sentence_bad": "Dogs barks."}',
)
_LAMBADA = Schema(
    (Role("passage", read_raw, ("text",), "data.text_field"),),
    layout='{"text": "He thanked her and pocketed the key"}',
)
_PIQA = Schema(
    (
        Role("goal", read_raw, ("goal",)),
        Role("first solution", read_raw, ("sol1",)),
        Role("second solution", read_raw, ("sol2",)),
        Role("label", read_raw, ("label",), "task.label_field", is_optional=True),
    ),
    layout='{"goal": "To cut paper", "sol1": "use scissors", "sol2": "use a spoon", "label": 0}',
)


class Question(NamedTuple):
    """A context, the texts that may follow it, and the index of the right one."""

    file: Path
    context: str
    choices: list[str]
    answer: int
    place: str
    field: str = ""  # of linguistics, in BLiMP

    def texts(self) -> list[str]:
        """Return the context followed by each choice, with a space unless there is one already."""
        needs_space = self.context and not self.context[-1].isspace()
        texts = []
        for choice in self.choices:
            if needs_space and not choice[0].isspace():
                choice = f" {choice}"
            texts.append(self.context + choice)
        return texts


def read_questions(task: str, request: Request) -> list[Question]:
    """Read the questions of a zero-shot task: at most task.max_instances of each file."""
    settings = request.settings
    schema, read_file = _TASKS[task]
    read = reader(settings, schema.header_names(settings), class_names=False)
    most = settings.task.max_instances
    questions = []
    total = 0
    for file in _list_scored_files(settings.corpus):
        found = read_file(file, read([file]), settings)
        questions += found[:most]
        total += len(found)
    if len(questions) < total:
        log.info(f"Taking {len(questions):,} of {total:,} rows, as task.max_instances={most}.")
    return questions


def hint_at_task(settings: Settings) -> None:
    """Warn if what is about to be scored as plain text looks like questions with choices."""
    file = Path(settings.corpus[0]).expanduser()
    if file.is_dir():
        file = next(iter(find_split(file, "valid")), file)
    if settings.data.text_field or not file.is_file():
        return
    headers = (*MULTIPLE_CHOICE.header_names(settings), *_BLIMP.header_names(settings))
    reading = Reading(settings.data, wants_rows=True, columns=headers)
    with suppress(InputError):  # reading it as text will say what is wrong
        first_row = list(islice(read_rows(file, reading), 1))  # the rest may be a whole corpus
        if first_row and (task := _guess_task(Table(first_row))):
            log.warning(
                f"{file} looks like multiple-choice questions, but is taken for plain text. To "
                f"score the answers, add --task {task}."
            )


def _guess_task(table: Table) -> str | None:
    """Return the zero-shot task whose columns a table has, if there is one."""
    for task, schema in (("blimp", _BLIMP), ("piqa", _PIQA)):
        if all(role.is_optional or table.find(role.usual) for role in schema.roles):
            return task
    if looks_like_multiple_choice(table):
        return "choice"
    return None


def _list_scored_files(names: Sequence[str]) -> list[Path]:
    """Return the files to score. Of a folder with splits, that is only the development split."""
    files: list[Path] = []
    for name in names:
        folder = Path(name).expanduser()
        if folder.is_dir() and (held_out := find_split(folder, "valid")):
            log.info(f"Of {name}, scoring {', '.join(file.name for file in held_out)}.")
            files += held_out
        else:
            files += find_files([name])
    return list(dict.fromkeys(files))


def _require_text(match: ColumnMatch, role: str, row: Row) -> str:
    """Return a row's text for a role as it is written, or refuse if it has none."""
    return require_cell(match.table, row, str(match.column(role)))


def _read_blimp(file: Path, rows: list[Row], settings: Settings) -> list[Question]:
    """Return each pair of sentences as two choices without a context, the good one first."""
    match = match_columns(rows, _BLIMP, settings)
    questions = []
    for row in rows:
        sentences = [_require_text(match, role, row) for role in ("good sentence", "bad sentence")]
        field = match.read("field", row) or ""
        questions.append(Question(file, "", sentences, 0, str(row.place), field))
    return questions


def _read_lambada(file: Path, rows: list[Row], settings: Settings) -> list[Question]:
    """Return each passage as a context, with its last word as the only choice."""
    match = match_columns(rows, _LAMBADA, settings)
    questions = []
    for row in rows:
        context, space, word = _require_text(match, "passage", row).rstrip().rpartition(" ")
        if not context.strip():
            raise InputError(f"{row.place} has no words before its last. Give each row a passage.")
        questions.append(Question(file, context, [space + word], 0, str(row.place)))
    return questions


def _read_piqa(file: Path, rows: list[Row], settings: Settings) -> list[Question]:
    """Return each goal as a question, with its two solutions as the choices."""
    match = match_columns(rows, _PIQA, settings)
    if match.column("label"):
        labels = [(row.place, as_label(match.read("label", row))) for row in rows]
    else:
        labels = read_labels_beside(file, len(rows)) or []
    if not labels:
        beside = find_labels_file(file).name
        raise InputError(f"{file} has no labels. Add a column `label`, or put {beside} beside it.")

    questions = []
    for row, (label_place, label) in zip(rows, labels, strict=True):
        if label not in ("0", "1"):
            raise InputError(f"{label_place}: the label is '{label[:40]}'. It must be 0 or 1.")
        context = f"Question: {_require_text(match, 'goal', row)}\nAnswer:"
        choices = [_require_text(match, f"{which} solution", row) for which in ("first", "second")]
        questions.append(Question(file, context, choices, int(label), str(row.place)))
    return questions


def _read_choice(file: Path, rows: list[Row], settings: Settings) -> list[Question]:
    """Return the questions of a table in any of the layouts of multiple choice."""
    wordings, answers = read_multiple_choice(file, rows, settings)
    return [
        Question(file, wording.context, wording.continuations, answer, str(row.place))
        for row, wording, answer in zip(rows, wordings, answers, strict=True)
    ]


_TASKS: dict[str, tuple[Schema, Callable[[Path, list[Row], Settings], list[Question]]]] = {
    "blimp": (_BLIMP, _read_blimp),
    "lambada": (_LAMBADA, _read_lambada),
    "piqa": (_PIQA, _read_piqa),
    "choice": (MULTIPLE_CHOICE, _read_choice),
}
