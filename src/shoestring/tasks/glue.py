"""The GLUE tasks (Wang et al., 2018), in their own layout or through `datasets`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shoestring.errors import InputError
from shoestring.readers.hub_datasets import parse_name, using_datasets
from shoestring.readers.places import Place, Row
from shoestring.readers.sources import HUB, find_files, find_split
from shoestring.readers.splits import Split
from shoestring.scoring.baselines import BINARY_CLASSIFICATION, CLASSIFICATION, REGRESSION
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables.cells import as_label, read_number, read_text
from shoestring.tables.examples import Cells, Example, Fields, TaskData
from shoestring.tables.roles import COMMON_HEADERS, PAIR, TEXT
from shoestring.tables.rows import reader
from shoestring.tables.schema import ColumnMatch, Role, Schema, find_usual, match_columns
from shoestring.tasks.base import FinetuneTask, TaskSpec
from shoestring.tasks.classification import PACKAGES, Classification, Regression
from shoestring.tasks.tabular import (
    TableLoader,
    list_examples,
    read_labelled,
    read_test,
)
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.files import write_text


class Glue(NamedTuple):
    """How one task of the benchmark is published and scored."""

    folder: str
    metric: str  # that counts towards the average
    texts: tuple[str, ...]  # each column's names, joined by |. A model's card records the first
    labels: tuple[str, ...] = ("0", "1")  # none for regression
    parts: tuple[tuple[str, str], ...] = (("", ""),)  # endings of held-out splits and their files


_SENTENCES = ("sentence1", "sentence2")
_ENTAILED = ("entailment", "not_entailment")
_LABEL_COLUMNS = ("gold_label", "label", "quality", "is_duplicate", "score", "2")
_HEADERS = (*COMMON_HEADERS, "quality", "#1 string")
_HIGHEST_SIMILARITY = 5
GLUE = {
    "cola": Glue("CoLA", "matthews", ("sentence|4",)),
    "sst2": Glue("SST-2", "accuracy", ("sentence",)),
    "mrpc": Glue("MRPC", "f1", ("sentence1|#1 string", "sentence2|#2 string")),
    "stsb": Glue("STS-B", "pearson", _SENTENCES, ()),
    "qqp": Glue("QQP", "f1", ("question1", "question2")),
    "mnli": Glue(
        "MNLI",
        "accuracy",
        ("sentence1|premise", "sentence2|hypothesis"),
        ("entailment", "neutral", "contradiction"),
        (("_matched", "-m"), ("_mismatched", "-mm")),
    ),
    "qnli": Glue("QNLI", "accuracy", ("question", "sentence"), _ENTAILED),
    "rte": Glue("RTE", "accuracy", _SENTENCES, _ENTAILED),
}


def find_glue_tasks(data: str) -> list[str]:
    """Return the tasks that --data holds: all of them, if it is a dataset of the Hub."""
    found = [name for name in GLUE if data.startswith(HUB) or _find_subfolder(data, name)]
    if not found:
        folders = ", ".join(task.folder for task in GLUE.values())
        raise InputError(f"--data {data} should be a folder with some of these in it: {folders}.")
    return found


def load_glue(settings: Settings, name: str, with_training: bool = True) -> TaskData:
    """Read the splits of one task."""
    task = GLUE[name]
    schema = _make_schema(task)

    def read_examples(split: Split, ending: str = "") -> list[Example]:
        rows = _read_split(settings, name, split, ending)
        if not rows:
            stem = "train" if split == "train" else "dev"
            raise InputError(
                f"--data {settings.corpus[0]} has no {stem}{ending} file for {name}. Name the "
                f"folder {task.folder}, or the one above it."
            )
        return list_examples(read_labelled(rows, match_columns(rows, schema, settings)))

    columns = {role.name: role.usual[0] for role in schema.roles}
    data = TaskData(Fields(columns["text"], columns.get("pair"), "label"), [], {}, {}, task.labels)
    if with_training:
        data.train = read_examples("train")
    for ending, file_ending in task.parts:
        data.valid[ending.removeprefix("_") or "dev"] = read_examples("valid", ending)
        if rows := _read_split(settings, name, "test", ending):
            match = match_columns(rows, schema.without_targets(), settings)
            data.tests[task.folder + file_ending] = read_test(rows, match)
    return data


def _make_schema(task: Glue) -> Schema:
    """Return the task's published columns, which no setting changes."""

    def find_published(match: ColumnMatch, role: Role) -> list[str]:
        if columns := find_usual(match, role):
            return columns
        raise InputError(
            f"{match.table.file} has no column '{role.usual[0]}', as {task.folder} does. For "
            "data of your own, use --task classify or regress."
        )

    roles = [
        Role(role, read_text, tuple(names.split("|")), find=find_published)
        for role, names in zip(("text", "pair"), task.texts, strict=False)
    ]
    kind = partial(_read_label, task.labels) if task.labels else read_number
    roles.append(Role("label", kind, _LABEL_COLUMNS, is_target=True, find=find_published))
    return Schema(tuple(roles), layout=f"that of {task.folder}")


def _read_label(labels: tuple[str, ...], cell: Any, place: Place) -> str | None:
    """Return the name of a cell's label. `datasets` gives numbers where the files have names."""
    label = as_label(cell).lower()
    if label in ("", "-"):  # MNLI's mark for no agreement
        return None
    by_number = {str(number): name for number, name in enumerate(labels)}
    label = by_number.get(label, label)
    if label not in labels:
        raise InputError(f"{place}: the label is '{label[:40]}'. Write {' or '.join(labels)}.")
    return label


def _read_split(settings: Settings, name: str, split: Split, ending: str) -> list[Row]:
    """Return the rows of a split, or none if the data lacks it."""
    data = settings.corpus[0]
    read = reader(settings, _HEADERS, bare_quotes=True, class_names=False)
    if split == "valid" and settings.valid:
        return read(find_files(settings.valid))
    if data.startswith(HUB):
        return _read_hub_split(data, name, {"valid": "validation"}.get(split, split) + ending)
    folder = _find_subfolder(data, name) or Path(data).expanduser()
    if folder.is_dir():
        return read(find_split(folder, split, ending))
    if split == "train":
        return read(find_files([data]))
    return []


def _read_hub_split(data: str, name: str, split: str) -> list[Row]:
    with using_datasets(data) as datasets:
        path, config, _ = parse_name(data)
        rows = datasets.load_dataset(path, config or name).get(split, [])
        return [Row(Place(data, number, f"{split} row"), row) for number, row in enumerate(rows, 1)]


def _find_subfolder(data: str, name: str) -> Path | None:
    """Return the folder of a task inside --data, such as SST-2 for sst2."""
    folder = Path(data).expanduser()
    if not folder.is_dir():
        return None
    for path in sorted(folder.iterdir()):
        if path.is_dir() and path.name.lower().replace("-", "") == name:
            return path
    return None


def _write_tsv(stem: Path, rows: list[Cells]) -> None:
    """Write predictions as the leaderboard wants them."""
    lines = ["index\tprediction\n"]
    for index, row in enumerate(rows):
        value = row["prediction"]
        if isinstance(value, float):
            value = f"{min(max(value, 0), _HIGHEST_SIMILARITY):.3f}"
        lines.append(f"{index}\t{value}\n")
    write_text(stem.with_name(f"{stem.name}.tsv"), "".join(lines))


class BinaryClassification(Classification):
    """Classification that also reports the F1 of the second label, as the benchmark does."""

    f1_of_second = True


def _make_spec(name: str) -> TaskSpec:
    task = GLUE[name]
    module: type[FinetuneTask] = Classification
    baselines = CLASSIFICATION
    if not task.labels:
        module = Regression
        baselines = REGRESSION
    elif len(task.labels) == 2:
        module = BinaryClassification
        baselines = BINARY_CLASSIFICATION

    def load(settings: Settings, _: Tokenizer) -> TaskData:
        return load_glue(settings, name)

    def load_held_out(settings: Settings, _: Tokenizer, __: Architecture) -> TaskData:
        if Path(settings.corpus[0]).is_file():  # it is the one to score, whatever its name
            settings = settings.model_copy(update={"valid": settings.corpus})
        return load_glue(settings, name, with_training=False)

    inputs = Schema((TEXT, PAIR), f"that of {task.folder}", _HEADERS)
    return TaskSpec(
        module,
        task.metric,
        load,
        load_held_out,
        read_inputs=TableLoader(inputs).read_inputs,
        baselines=baselines,
        packages=PACKAGES,
        length=128,
        bare_quotes=True,
        write_predictions=_write_tsv,
    )


COLA = _make_spec("cola")
SST2 = _make_spec("sst2")
MRPC = _make_spec("mrpc")
STSB = _make_spec("stsb")
QQP = _make_spec("qqp")
MNLI = _make_spec("mnli")
QNLI = _make_spec("qnli")
RTE = _make_spec("rte")
SUITE = replace(SST2, subtasks=find_glue_tasks)
