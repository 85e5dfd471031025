"""A user's own task, from a file or from a folder with `train` and `dev` files."""

import hashlib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from shoestring.data.reading.context import Reading
from shoestring.data.reading.documents import read_documents
from shoestring.data.reading.fields import plain
from shoestring.data.reading.kinds import is_worth_opening
from shoestring.data.reading.sources import find_files
from shoestring.errors import InputError
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import DataSettings, Settings
from shoestring.tasks.base import FinetuneTask, TaskSpec, task_of, task_spec
from shoestring.tasks.columns import (
    Columns,
    Target,
    find_fields,
    header_names,
    label_of,
    to_examples,
    usable,
)
from shoestring.tasks.examples import Example, Fields, Row, TaskData
from shoestring.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MOST_LABELS = 10_000

TRAIN, DEV, TEST = "train(?:ing)?", "(?:dev|val|valid|validation)", "test"


def tabular_task(module: type[FinetuneTask], target: Target, metric: str, **more: Any) -> TaskSpec:
    """One that reads rows with a text, perhaps a second text, and a target."""

    def load_held_out(settings: Settings, _: Tokenizer, config: Architecture) -> TaskData:
        rows, fields = read_as_trained(settings, config, target)
        if target.is_class and config.labels:
            require_known(_label_places(rows, fields, target), config.labels)
        return TaskData(fields, [], {"dev": labelled(rows, fields, target)})

    return TaskSpec(module, metric, lambda s, _: load_table(s, target), load_held_out, **more)


def load_table(settings: Settings, target: Target) -> TaskData:
    def read(files: list[Path]) -> list[Row]:
        return read_rows(files, settings.data, header_names(settings, target)) if files else []

    train, valid, test = map(read, table_files(settings))
    fields = find_fields(train, settings, target)
    train, valid = held_apart(train, valid, fields, settings)
    data = TaskData(
        fields, labelled(train, fields, target), {"dev": labelled(valid, fields, target)}
    )
    if test:
        data.tests["test"] = [found or Example("") for found in to_examples(test, fields, None)]
    if target.is_class:
        _settle_labels(data, _label_places(valid, fields, target))
    return data


def held_apart(
    train: list[Row], valid: list[Row], fields: Fields, settings: Settings
) -> tuple[list[Row], list[Row]]:
    """Training and held-out rows. Without `valid`, they are drawn from `train`."""
    if not valid:
        return _split(train, fields, settings)
    if settings.task.group_field:
        _warn_of_shared_groups(train, valid, settings.task.group_field)
    return train, valid


def _label_places(rows: list[Row], fields: Fields, target: Target) -> dict[str, str]:
    """Where each label first stands."""
    places: dict[str, str] = {}
    for (place, _), example in zip(rows, to_examples(rows, fields, target), strict=True):
        if example:
            places.setdefault(example.target, place)
    return places


def label_numbers(labels: Sequence[str]) -> Callable[[str], int | None]:
    """Failing its exact spelling, a label goes in any letter case, or as its number."""
    exact = {label: n for n, label in enumerate(labels)}
    loose = {str(n): n for n in range(len(labels))} | {x.casefold(): n for x, n in exact.items()}
    return lambda label: exact.get(label, loose.get(label.casefold()))


def require_known(places: Mapping[str, str], labels: Sequence[str]) -> None:
    number_of = label_numbers(labels)
    for label, place in places.items():
        if number_of(label) is None:
            raise InputError(
                f"{place}: The model has no label '{label[:40]}'. It has {', '.join(labels[:20])}."
            )


def warn_of_untaught(places: Mapping[str, str]) -> None:
    if places:
        label, place = next(iter(places.items()))
        log.warning(
            f"These labels are only in held-out rows: {', '.join(sorted(places)[:10])}. "
            f"The first is '{label[:40]}' at {place}."
        )


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Whole numbers by their value, and then the rest by the alphabet."""
    return tuple(sorted(labels, key=lambda x: (len(x) if x.isdigit() else 99, x.casefold(), x)))


def read_as_trained(
    settings: Settings, config: Architecture, target: Target | None
) -> tuple[list[Row], Fields]:
    rows = rows_as_trained(settings, config, target)
    return rows, fields_as_trained(rows, settings, config, target)


def _trained_fields(config: Architecture) -> Fields:
    card = config.task or {}
    return Fields(*(card.get(role) for role in Fields._fields))  # type: ignore[arg-type]


def rows_as_trained(settings: Settings, config: Architecture, target: Target | None) -> list[Row]:
    usual = map(plain, filter(None, _trained_fields(config)))
    reading = Reading(
        settings.data,
        columns=(*header_names(settings, target), "#1 string", *usual),
        bare_quotes=task_spec(task_of(config)).bare_quotes,
        keeps_lists=config.is_multilabel,
    )
    return rows_of(find_files(settings.corpus), reading)


def fields_as_trained(
    rows: list[Row], settings: Settings, config: Architecture, target: Target | None
) -> Fields:
    """The columns that the model was trained on or, failing those, whichever look right."""
    usual = _trained_fields(config)
    columns, task = Columns(rows), settings.task
    text, pair, label = (
        columns.first_of([name] if name and not name.isdigit() else []) for name in usual
    )
    data = settings.data.model_copy(update={"text_field": settings.data.text_field or text})
    named = {"pair_field": task.pair_field or pair, "label_field": task.label_field or label}
    named["pair_field"] = named["pair_field"] or ("none" if usual.text and not usual.pair else None)
    known = settings.model_copy(update={"data": data, "task": task.model_copy(update=named)})
    fields = find_fields(rows, known, target)
    if usual.pair and not fields.pair:
        problem = "the model needs a second text. The columns are"
        raise columns.unclear(problem, columns.values, "task.pair_field")
    return fields


def as_held_out(settings: Settings) -> Settings:
    """A single file is the one to score, whatever its name."""
    is_file = Path(settings.corpus[0]).is_file()
    return settings.model_copy(update={"valid": settings.corpus}) if is_file else settings


def labelled(rows: list[Row], fields: Fields, target: Target) -> list[Example]:
    return usable(rows, to_examples(rows, fields, target))


def table_files(settings: Settings) -> list[list[Path]]:
    folder, valid = Path(settings.corpus[0]).expanduser(), find_files(settings.valid)
    if len(settings.corpus) == 1 and folder.is_dir() and (train := split_files(folder, TRAIN)):
        return [train, valid or split_files(folder, DEV), split_files(folder, TEST)]
    spared = {file.resolve() for file in valid}
    train = [file for file in find_files(settings.corpus) if file.resolve() not in spared]
    if not train:
        raise InputError("--valid takes in all of --data. Name other files.")
    return [train, valid, []]


def _split(rows: list[Row], fields: Fields, settings: Settings) -> tuple[list[Row], list[Row]]:
    """By group, or else by text so that copies stay together. No seed or row order changes it."""
    group = settings.task.group_field
    columns = [group] if group else filter(None, fields[:2])
    groups = [*map("\n".join, zip(*(_groups(rows, column) for column in columns), strict=True))]
    sizes, held, size = Counter(groups), set(), 0
    if len(sizes) < 2:
        raise InputError(
            f"{rows[0][0].rpartition(', ')[0]} has one {'group' if group else 'text'} only, so "
            "none can be held out. Add rows, or name --valid."
        )
    for name in sorted(sizes, key=lambda name: hashlib.sha256(name.encode()).digest())[:-1]:
        if size < settings.task.holdout * len(rows):
            held.add(name)
            size += sizes[name]
    if size > max(3, 3 * settings.task.holdout * len(rows)):
        log.warning(f"Holding out {size / len(rows):.0%} of the rows, to keep large groups whole.")
    sides = [name in held for name in groups]
    train, valid = ([r for r, s in zip(rows, sides, strict=True) if s == side] for side in (0, 1))
    return train, valid


def _groups(rows: list[Row], column: str) -> list[str]:
    column = Columns(rows).named(column, "task.group_field")
    return [label_of(row.get(column)).casefold() for _, row in rows]


def _warn_of_shared_groups(train: list[Row], valid: list[Row], column: str) -> None:
    if shared := set(_groups(train, column)) & set(_groups(valid, column)):
        log.warning(
            f"{len(shared):,} values of '{column}' are on both sides, which flatters scores."
        )


def _settle_labels(data: TaskData, held_out: Mapping[str, str]) -> None:
    """Labels that differ only in letter case are one, spelt the most common way."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for example in (*data.train, *data.valid["dev"]):
        spellings[example.target.casefold()][example.target] += 1
    usual = {key: counts.most_common(1)[0][0] for key, counts in spellings.items()}
    if merged := [" = ".join(counts) for counts in spellings.values() if len(counts) > 1]:
        log.warning(f"Taking these as one label: {'; '.join(merged[:5])}.")
    for split in (data.train, data.valid["dev"]):
        split[:] = [example._replace(target=usual[example.target.casefold()]) for example in split]
    taught = {example.target for example in data.train}
    if len(taught) < 2 or len(usual) > min(_MOST_LABELS, max(20, len(data.train) // 2)):
        raise InputError(
            f"The column '{data.fields.label}' has {len(taught):,} different values in "
            f"{len(data.train):,} training rows. Name another with --set task.label_field=NAME, or "
            "use --task regress or seq2seq."
        )
    warn_of_untaught({x: at for x, at in held_out.items() if usual[x.casefold()] not in taught})
    data.labels = in_order(usual.values())


def read_rows(
    files: Iterable[Path], data: DataSettings, columns: tuple[str, ...], bare_quotes: bool = False
) -> list[Row]:
    return rows_of(files, Reading(data, columns=columns, bare_quotes=bare_quotes))


def rows_of(files: Iterable[Path], reading: Reading) -> list[Row]:
    """Each line of plain text is a row."""
    rows: list[Row] = []
    reading.rows = rows
    for file in files:
        before = len(rows)
        for document in read_documents(file, reading):
            lines = enumerate(str(document).removesuffix("\n").split("\n"), 1)
            rows += [(f"{file}, line {n}", {"text": line}) for n, line in lines if document]
        if len(rows) == before:
            raise InputError(f"{file} has no rows. Fill it, or leave it out.")
    for notice in reading.notices():
        if not (reading.bare_quotes and "no header row" in notice):  # as CoLA is published
            log.warning(notice)
    return rows


def split_files(folder: Path, split: str) -> list[Path]:
    """Those named after a split, such as dev.csv, DEV-00.parquet or dev/part.jsonl."""
    found = []
    for path in sorted(folder.iterdir()):
        if re.fullmatch(rf"{split}([-_]?\d.*|\..*)?", path.name, re.IGNORECASE):
            found += sorted(path.iterdir()) if path.is_dir() else [path]
    return [file for file in found if file.is_file() and is_worth_opening(file.name)]
