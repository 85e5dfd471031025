"""The GLUE tasks (Wang et al., 2018), in their own layout or through `datasets`."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from shoestring.errors import InputError
from shoestring.readers.hub_datasets import parse_name, using_datasets
from shoestring.readers.selection import Split
from shoestring.readers.sources import HUB, find_files, find_split
from shoestring.scoring.baselines import BINARY_CLASSIFICATION, CLASSIFICATION, REGRESSION
from shoestring.settings.schema import Settings
from shoestring.tables.columns import CLASS, HEADERS, NUMBER, Columns, label_of, to_examples
from shoestring.tables.examples import Cells, Example, Fields, Row, TaskData
from shoestring.tables.rows import reader
from shoestring.tasks.base import TaskSpec
from shoestring.tasks.classification import PACKAGES, Classification, Regression
from shoestring.tasks.tabular import as_held_out, labelled
from shoestring.utils.files import write_text


class Glue(NamedTuple):
    folder: str
    metric: str  # that counts towards the average
    texts: tuple[str, ...]  # each column's names, joined by |
    labels: tuple[str, ...] = ("0", "1")
    parts: tuple[tuple[str, str], ...] = (("", ""),)  # endings of held-out splits and their files


_PAIR, _ENTAILED = ("sentence1", "sentence2"), ("entailment", "not_entailment")
_LABEL = "gold_label|label|quality|is_duplicate|score|2"
GLUE = {
    "cola": Glue("CoLA", "matthews", ("sentence|4",)),
    "sst2": Glue("SST-2", "accuracy", ("sentence",)),
    "mrpc": Glue("MRPC", "f1", ("#1 string|sentence1", "#2 string|sentence2")),
    "stsb": Glue("STS-B", "pearson", _PAIR, ()),
    "qqp": Glue("QQP", "f1", ("question1", "question2")),
    "mnli": Glue(
        "MNLI",
        "accuracy",
        ("sentence1|premise", "sentence2|hypothesis"),
        ("entailment", "neutral", "contradiction"),
        (("_matched", "-m"), ("_mismatched", "-mm")),
    ),
    "qnli": Glue("QNLI", "accuracy", ("question", "sentence"), _ENTAILED),
    "rte": Glue("RTE", "accuracy", _PAIR, _ENTAILED),
}


def tasks_in(data: str) -> list[str]:
    found = [name for name in GLUE if data.startswith(HUB) or _subfolder(data, name)]
    if not found:
        folders = ", ".join(task.folder for task in GLUE.values())
        raise InputError(f"--data {data} should be a folder with some of these in it: {folders}.")
    return found


def load_glue(settings: Settings, name: str, with_training: bool = True) -> TaskData:
    task = GLUE[name]
    target = CLASS if task.labels else NUMBER

    def examples(split: Split, ending: str = "") -> list[Example]:
        rows = _rows(settings, name, split, ending)
        if not rows and split != "test":
            raise InputError(
                f"--data {settings.corpus[0]} has no {'train' if split == 'train' else 'dev'}"
                f"{ending} file for {name}. Name the folder {task.folder}, or the one above it."
            )
        if split == "test":
            found = to_examples(rows, _fields(rows, task, False), None) if rows else []
            return [example or Example("") for example in found]
        fields = _fields(rows, task, True)
        return labelled(
            [_named_label(row, str(fields.label), task) for row in rows], fields, target
        )

    first, *second = (names.split("|")[-1 if name == "mrpc" else 0] for names in task.texts)
    train = examples("train") if with_training else []
    valid = {ending[1:] or "dev": examples("valid", ending) for ending, _ in task.parts}
    tests = {task.folder + file: examples("test", ending) for ending, file in task.parts}
    fields = Fields(first, second[0] if second else None, "label")
    return TaskData(fields, train, valid, {k: v for k, v in tests.items() if v}, task.labels)


def _rows(settings: Settings, name: str, split: Split, ending: str) -> list[Row]:
    data = settings.corpus[0]
    if data.startswith(HUB) and not (split == "valid" and settings.valid):
        key = {"valid": "validation"}.get(split, split) + ending
        with using_datasets(data) as datasets:
            path, config, _ = parse_name(data)
            rows = datasets.load_dataset(path, config or name).get(key, [])
            return [(f"{data}, {key} row {n}", row) for n, row in enumerate(rows, 1)]
    folder = _subfolder(data, name) or Path(data).expanduser()
    files = find_split(folder, split, ending) if folder.is_dir() else []
    if split == "valid" and settings.valid:
        files = [*find_files(settings.valid)]
    elif split == "train" and not folder.is_dir():
        files = [*find_files([data])]
    columns = (*HEADERS, "quality", "#1 string")
    return reader(settings, columns, bare_quotes=True, class_names=False)(files)


def _subfolder(data: str, name: str) -> Path | None:
    folder = Path(data).expanduser()
    inside = sorted(filter(Path.is_dir, folder.iterdir())) if folder.is_dir() else []
    return next((path for path in inside if path.name.lower().replace("-", "") == name), None)


def _fields(rows: list[Row], task: Glue, with_label: bool) -> Fields:
    columns, found = Columns(rows), []
    for names in (*task.texts, _LABEL) if with_label else task.texts:
        if (name := columns.first_of(names.split("|"))) is None:
            raise InputError(
                f"{columns.file} has no column '{names.split('|')[0]}', as {task.folder} does. For "
                "data of your own, use --task classify or regress."
            )
        found.append(name)
    return Fields(found[0], found[1] if task.texts[1:] else None, found[-1] if with_label else None)


def _named_label(row: Row, column: str, task: Glue) -> Row:
    """`datasets` gives numbers where the files have names."""
    place, cells = row
    label = label_of(cells.get(column)).lower()
    if not task.labels:
        return row
    if label in ("", "-"):  # MNLI's mark for no agreement
        return place, cells | {column: None}
    by_number = {str(number): name for number, name in enumerate(task.labels)}
    if (label := by_number.get(label, label)) not in task.labels:
        raise InputError(f"{place}: the label is '{label[:40]}'. Write {' or '.join(task.labels)}.")
    return place, cells | {column: label}


def _write_tsv(stem: Path, rows: list[Cells]) -> None:
    """As the leaderboard wants them."""
    values = (row["prediction"] for row in rows)
    values = (f"{min(max(v, 0), 5):.3f}" if isinstance(v, float) else v for v in values)
    lines = "".join(f"{index}\t{value}\n" for index, value in enumerate(values))
    write_text(stem.with_name(f"{stem.name}.tsv"), f"index\tprediction\n{lines}")


class BinaryClassification(Classification):
    f1_of_second = True


def _spec(name: str) -> TaskSpec:
    task = GLUE[name]
    return TaskSpec(
        {0: Regression, 2: BinaryClassification}.get(len(task.labels), Classification),
        task.metric,
        load=lambda settings, _: load_glue(settings, name),
        load_held_out=lambda settings, *_: load_glue(as_held_out(settings), name, False),
        baselines={0: REGRESSION, 2: BINARY_CLASSIFICATION}.get(len(task.labels), CLASSIFICATION),
        packages=PACKAGES,
        length=128,
        bare_quotes=True,
        write_predictions=_write_tsv,
    )


COLA, SST2, MRPC, STSB, QQP, MNLI, QNLI, RTE = map(_spec, GLUE)
SUITE = replace(SST2, subtasks=tasks_in)
