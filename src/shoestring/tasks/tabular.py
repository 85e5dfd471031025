"""A user's own task, from rows with a text, perhaps a second text, and a target."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from shoestring.errors import InputError
from shoestring.readers.fields import plain
from shoestring.readers.selection import listed
from shoestring.readers.sources import find_files
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables.columns import (
    ANSWER,
    ANSWER_BY_FIRST_RULES,
    CLASS,
    CLASS_BY_FIRST_RULES,
    Columns,
    Target,
    find_fields,
    header_names,
    label_numbers,
    to_examples,
    usable,
)
from shoestring.tables.conversations import as_questions
from shoestring.tables.examples import Example, Fields, Inputs, Row, TaskData
from shoestring.tables.rows import by_class_folder, read_held_out, read_splits, reader
from shoestring.tables.splitting import held_apart
from shoestring.tasks.base import FinetuneTask, TaskSpec, task_of, task_spec
from shoestring.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MOST_LABELS = 10_000
_NO_CLASS = ("-1", "?", "-", "none", "unlabeled", "unlabelled", "unsup", "unknown")


def tabular_task(module: type[FinetuneTask], target: Target, metric: str, **more: Any) -> TaskSpec:
    def load_held_out(settings: Settings, _: Tokenizer, config: Architecture) -> TaskData:
        rows = rows_as_trained(settings, config, target, to_score=True)
        rows = _shaped(rows, target, settings)
        fields = fields_as_trained(rows, settings, config, target)
        if target.is_class and config.head.labels:
            require_known(_label_places(rows, fields, target), config.head.labels)
        return TaskData(fields, [], {"dev": labelled(rows, fields, target)})

    more.setdefault("follows_data", True)
    return TaskSpec(module, metric, lambda s, _: load_table(s, target), load_held_out, **more)


def load_table(settings: Settings, target: Target) -> TaskData:
    if settings.data.rules == 1:
        target = {CLASS: CLASS_BY_FIRST_RULES, ANSWER: ANSWER_BY_FIRST_RULES}.get(target, target)
    splits = read_splits(settings, reader(settings, header_names(settings, target)))
    train, valid, test = (_shaped(rows, target, settings) for rows in splits)
    fields = find_fields(train, settings, target)
    train, valid = held_apart(train, valid, fields, settings, target.is_class)
    data = TaskData(
        fields, labelled(train, fields, target), {"dev": labelled(valid, fields, target)}
    )
    if test:
        data.tests["test"] = [found or Example("") for found in to_examples(test, fields, None)]
    if target.is_class:
        _settle_labels(data, _label_places(valid, fields, target))
        _warn_of_odd_labels(data)
    return data


def _shaped(rows: list[Row], target: Target | None, settings: Settings) -> list[Row]:
    """Where they are not a table as they stand."""
    is_answer = target and target.is_prose
    if is_answer and not settings.data.text_field and settings.data.discovery == "full":
        return as_questions(rows, settings)
    return by_class_folder(rows) if target and target.is_class else rows


def _label_places(rows: list[Row], fields: Fields, target: Target) -> dict[str, str]:
    """Where each label first stands."""
    places: dict[str, str] = {}
    for (place, _), example in zip(rows, to_examples(rows, fields, target), strict=True):
        if example:
            places.setdefault(example.target, place)
    return places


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


def read_table_inputs(settings: Settings, config: Architecture) -> Inputs:
    """Read the rows to predict for, each with its own cells, and find the text of each."""
    rows = rows_as_trained(settings, config, None, to_score=False)
    shaped = _shaped(rows, ANSWER if task_of(config) == "seq2seq" else None, settings)
    fields = fields_as_trained(shaped, settings, config, None)
    return rows, fields, to_examples(shaped, fields, None)


def _trained_fields(config: Architecture) -> Fields:
    card = config.head.task or {}
    return Fields(*(card.get(role) for role in Fields._fields))  # type: ignore[arg-type]


def rows_as_trained(
    settings: Settings, config: Architecture, target: Target | None, to_score: bool
) -> list[Row]:
    usual = map(plain, filter(None, _trained_fields(config)))
    read = reader(
        settings,
        (*header_names(settings, target), "#1 string", *usual),
        bare_quotes=task_spec(task_of(config)).bare_quotes,
        class_names=not all(re.fullmatch(r"(LABEL_)?-?\d+", label) for label in config.head.labels),
        must_match=not to_score,
    )
    return read_held_out(settings, read) if to_score else read(find_files(settings.corpus))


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


def _warn_of_odd_labels(data: TaskData) -> None:
    taught, held = (Counter(e.target for e in split) for split in (data.train, data.valid["dev"]))
    counts, usual = taught + held, len(data.train) / len(data.labels)

    def named(labels: Iterable[str]) -> str:
        return listed(f"'{label[:40]}' ({counts[label]:,})" for label in labels)

    is_scale = {*counts} <= {"-1", "0", "1"} and counts["-1"] > usual / 3
    odd = [x for x in counts if counts[x] <= min(3, usual / 4) or plain(x) in _NO_CLASS[is_scale:]]
    if odd:
        log.warning(
            "Each of these is taken for a class, but may be a slip or a mark for no label, which "
            f"an empty cell would be: {named(odd)}."
        )
    parts = {label: {*map(str.strip, re.split("[,;|]", label))} for label in counts}
    if joint := [
        label for label in counts if len(parts[label]) > 1 and parts[label] & counts.keys()
    ]:
        log.warning(f"Each of these is one class: {named(joint)}. Did you mean --task multilabel?")
    if unscored := [label for label in data.labels if not held[label]]:
        log.warning(f"No held-out row has these labels, so they are not scored: {named(unscored)}.")
