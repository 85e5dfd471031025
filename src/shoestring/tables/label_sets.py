"""Rows with any number of labels: in a list, in a delimited cell, or in columns of 0 and 1."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any

from shoestring.errors import InputError
from shoestring.readers.fields import LIKELY, is_prose, joined, plain
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables.columns import (
    Columns,
    find_fields,
    header_names,
    label_of,
    list_of,
    text_of,
    to_examples,
    usable,
)
from shoestring.tables.examples import Example, Fields, Row, TaskData
from shoestring.tables.rows import read_splits, reader
from shoestring.tables.splitting import held_apart
from shoestring.tasks.tabular import (
    fields_as_trained,
    in_order,
    require_known,
    rows_as_trained,
    warn_of_untaught,
)
from shoestring.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_USUAL = ("labels", "label", "tags", "categories", "classes", "topics", "genres", "category")
_FLAGS = {"0": False, "1": True, "false": False, "true": True}
_DELIMITERS = ",;|"
_MOST_LABELS = 10_000

LabelSet = list[str] | None  # None if the row does not say


def load_label_sets(settings: Settings, _: Tokenizer) -> TaskData:
    named = map(plain, (settings.task.label_field or "").split(","))
    headers = (*header_names(settings), *_USUAL, *filter(None, named))
    train, valid, test = read_splits(settings, reader(settings, headers))
    names = _label_columns(train, settings)
    fields = find_fields(_without(train, names), settings, None)._replace(label=",".join(names))
    train, valid = held_apart(train, valid, fields, settings)
    sets = _in_one_spelling(_label_sets([*train, *valid], names))
    taught, taught_at = _labelled(train, fields, sets[: len(train)])
    held, held_at = _labelled(valid, fields, sets[len(train) :])
    if not 1 < len(taught_at) <= _MOST_LABELS:
        raise InputError(
            f"{Columns(train).file} has {len(taught_at):,} different labels in '{fields.label}'. "
            "Name other columns with --set task.label_field=NAME,NAME, or use --task classify."
        )
    if all(len(example.target) < 2 for example in taught):
        log.warning(
            "No training row has more than one label. Separate labels by , or ; or |, or use "
            "--task classify."
        )
    warn_of_untaught({label: place for label, place in held_at.items() if label not in taught_at})
    data = TaskData(fields, taught, {"dev": held}, labels=in_order(taught_at | held_at))
    if test:
        data.tests["test"] = [found or Example("") for found in to_examples(test, fields, None)]
    return data


def load_held_out(settings: Settings, _: Tokenizer, config: Architecture) -> TaskData:
    rows = rows_as_trained(settings, config, None, to_score=True)
    names = _label_columns(rows, settings, (config.head.task or {}).get("label"))
    fields = fields_as_trained(_without(rows, names), settings, config, None)
    examples, places = _labelled(rows, fields, _label_sets(rows, names, config.head.labels))
    require_known(places, config.head.labels)
    return TaskData(fields._replace(label=",".join(names)), [], {"dev": examples})


def _without(rows: Sequence[Row], names: Collection[str]) -> list[Row]:
    rest = [(at, {k: joined(v) for k, v in row.items() if k not in names}) for at, row in rows]
    if not any(row for _, row in rest):
        raise InputError(f"{Columns(rows).file} needs a column `text` and a column `labels`.")
    return rest


def _flag(cell: Any) -> bool | None:
    return _FLAGS.get(label_of(cell).casefold())


def _label_columns(
    rows: Sequence[Row], settings: Settings, trained: str | None = None
) -> list[str]:
    """One column that names labels, or several of 0 and 1."""
    columns, task = Columns(rows), settings.task

    def parts(names: str) -> list[str]:
        return [names] if columns.first_of([names]) else names.split(",")

    if asked := task.label_field:
        return [columns.named(name, "task.label_field") for name in parts(asked)]
    if trained and all(columns.first_of([name]) for name in parts(trained)):
        return [columns.named(name, "task.label_field") for name in parts(trained)]
    taken = (settings.data.text_field, task.pair_field, task.group_field, "id", "idx", "index")
    unfit = {*map(plain, filter(None, taken)), *LIKELY}
    free = {name: cells for name, cells in columns.values.items() if plain(name) not in unfit}
    given = {name: [*filter(text_of, cells)] for name, cells in free.items()}
    flags = [name for name, cells in given.items() if {*map(_flag, cells)} - {None}]
    flags = [name for name in flags if None not in map(_flag, given[name])]
    named = [name for name in free if plain(name) in _USUAL and name not in flags]
    named = named or [name for name in free if any(map(list_of, free[name]))]
    if not named and not flags[1:]:
        named = [name for name in free if not is_prose(free[name])]
    choices = [[name] for name in named] + ([flags] if flags[1:] else [])
    if len(choices) != 1:
        listed = " or ".join(",".join(names) for names in choices) or ", ".join(columns.values)
        raise InputError(
            f"In {columns.file} it is unclear which columns hold the labels: {listed[:600]}. Name "
            "one that lists them, or several of 0 and 1: --set task.label_field=NAME,NAME."
        )
    if choices[0] != ["labels"]:
        log.info(f"Taking the labels from {', '.join(choices[0])} (see task.label_field).")
    return choices[0]


def _label_sets(
    rows: Sequence[Row], names: Sequence[str], known: Collection[str] = ()
) -> list[LabelSet]:
    cells = [(place, {plain(name): cell for name, cell in row.items()}) for place, row in rows]
    if names[1:]:
        return [
            [name for name in names if _required_flag(row.get(plain(name)), name, place)]
            for place, row in cells
        ]
    column = [(place, row.get(plain(names[0]))) for place, row in cells]
    lists = [list_of(cell) for _, cell in column]
    sizes = {len(items) for items in lists if items is not None}
    is_flags = all(_flag(item) is not None for items in lists for item in items or ())
    if is_flags and len(sizes) == 1 and min(sizes) > 1:
        log.info(f"Reading '{names[0]}' as a 0 or 1 for each label, and naming labels by position.")
        return [items and [str(n) for n, x in enumerate(items) if _flag(x)] for items in lists]
    texts = [(at, text_of(cell)) for (at, cell), x in zip(column, lists, strict=True) if x is None]
    delimiter = _delimiter([(place, text) for place, text in texts if text not in known])

    def labels(cell: Any, items: list[Any] | None) -> LabelSet:
        if cell is None:
            return None
        if items is None:
            text = text_of(cell)
            items = text.split(delimiter) if delimiter and text not in known else [text]
        return [*dict.fromkeys(filter(None, map(label_of, items)))]

    return [labels(cell, items) for (_, cell), items in zip(column, lists, strict=True)]


def _required_flag(cell: Any, name: str, place: str) -> bool:
    if (flag := _flag(cell)) is None:
        raise InputError(f"{place}: '{name}' is '{text_of(cell)[:40]}'. Write 0 or 1.")
    return flag


def _delimiter(cells: Sequence[tuple[str, str]]) -> str | None:
    remedy = 'Use one of , ; | throughout, or write each cell as a list: ["a", "b"].'
    used: dict[str, str] = {}
    for place, text in cells:
        if text.startswith("[") and text.endswith("]"):
            raise InputError(f"{place}: cannot read {text[:60]} as a list. {remedy}")
        used |= {mark: place for mark in _DELIMITERS if mark in text and mark not in used}
    if len(used) > 1:
        marks = " or ".join(f"'{mark}' ({place})" for mark, place in used.items())
        raise InputError(f"It is unclear what separates the labels: {marks}. {remedy}")
    whole = {text for _, text in cells}
    for place, text in () if used else cells:
        if " " in text and whole.issuperset(text.split()):
            raise InputError(f"{place}: '{text[:60]}' may be one label or several. {remedy}")
    return next(iter(used), None)


def _in_one_spelling(sets: Sequence[LabelSet]) -> list[LabelSet]:
    """Labels that differ only in letter case are one, spelt the most common way."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label in chain.from_iterable(filter(None, sets)):
        spellings[label.casefold()][label] += 1
    if merged := [" = ".join(counts) for counts in spellings.values() if len(counts) > 1]:
        log.warning(f"Taking these as one label: {'; '.join(merged[:5])}.")
    usual = {key: counts.most_common(1)[0][0] for key, counts in spellings.items()}
    return [each and [*dict.fromkeys(usual[x.casefold()] for x in each)] for each in sets]


def _labelled(
    rows: Sequence[Row], fields: Fields, sets: Sequence[LabelSet]
) -> tuple[list[Example], dict[str, str]]:
    """With the place where each label first stands."""
    examples, places = to_examples(rows, fields, None), dict[str, str]()
    for number, (found, labels) in enumerate(zip(examples, sets, strict=True)):
        examples[number] = found._replace(target=labels) if found and labels is not None else None
        for label in (labels or ()) if found else ():
            places.setdefault(label, rows[number][0])
    kept = usable(rows, examples)
    if bare := sum(not example.target for example in kept):
        log.info(f"Rows to which no label applies: {bare:,} of {len(kept):,}.")
    return kept, places
