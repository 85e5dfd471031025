"""Keeping the rows that are scored apart from those that are learnt: a held-out share, or folds."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shoestring.readers.places import Row
from shoestring.settings.schema import Settings
from shoestring.tables import first_rules
from shoestring.tables.cells import as_label, as_text
from shoestring.tables.drawing import (
    assign_folds,
    hold_out_groups,
    require_two_groups,
    shuffle_names,
)
from shoestring.tables.examples import Example, Fields, TaskData
from shoestring.tables.table import Table
from shoestring.utils.tally import Tally

log = logging.getLogger(__name__)

_LEAST_TO_REDRAW = 20  # distinct texts, of which a tenth can be spared
_LONGEST_KEY = 100_000  # characters: texts that begin with as many alike are copies to a model


def held_apart(
    train: list[Row],
    valid: list[Row],
    fields: Fields,
    settings: Settings,
    by_class: bool = False,
    by_either_text: bool = False,
) -> tuple[list[Row], list[Row]]:
    """Return training and held-out rows that share no text and no group.

    Without `valid`, they are drawn from `train`, and from each class if `by_class`. Two pairs are
    copies if both their texts are equal or, in a draw `by_either_text`, if one is.
    """
    noun = "text"
    if settings.task.group_field or by_either_text:
        noun = "group"
    by_class = by_class and settings.task.stratify
    if settings.data.rules == 1:
        return first_rules.hold_out_rows(train, valid, fields, settings, by_class, noun)

    if settings.task.group_field:
        for rows in filter(None, (train, valid)):
            Table(rows).require(settings.task.group_field, "task.group_field")
    if valid and (unseen := _drop_copies(train, valid, fields, settings)):
        return train, unseen
    table = Table(train)
    groups = _find_groups(table, fields, settings, by_either_text)
    if valid:
        if len(set(groups)) < _LEAST_TO_REDRAW:
            log.warning("That leaves none, so the run gets no score.")
            return train, []
        log.warning("That leaves none, so some of the training rows are held out instead.")
    require_two_groups(train, groups, noun)
    labels = None
    if by_class:
        labels = _read_keys(table, [str(fields.label)])
    return hold_out_groups(train, groups, _order_groups(groups), labels, settings.task.holdout)


def _order_groups(groups: list[str]) -> list[str]:
    """Shuffle the groups, but put one with most of the rows last, where it is never drawn."""
    sizes = Counter(groups)
    return sorted(shuffle_names(sizes), key=lambda name: sizes[name] > len(groups) / 2)


def _drop_copies(
    train: list[Row], valid: list[Row], fields: Fields, settings: Settings
) -> list[Row]:
    """Return the held-out rows whose text and group no training row has."""
    unseen = _drop_shared(train, valid, fields.texts, "text")
    column = settings.task.group_field
    if unseen and column:
        return _drop_shared(train, unseen, [column], f"'{column}'")
    return unseen


def _drop_shared(
    train: list[Row], valid: list[Row], columns: Sequence[str], noun: str
) -> list[Row]:
    """Return the held-out rows that differ in those columns from every training row."""
    known = {key for key in _read_keys(Table(train), columns) if key.strip()}
    kept = []
    copies = Tally()
    for row, key in zip(valid, _read_keys(Table(valid), columns), strict=True):
        if key in known:
            copies.add(row.place)
        else:
            kept.append(row)
    if copies.count:
        log.warning(f"Held out but not scored, since a training row has the same {noun}: {copies}.")
    return kept


def drop_learnt(data: TaskData, learnt: Sequence[Example]) -> TaskData:
    """Return the data without the held-out examples whose texts are among the `learnt`."""

    def key_of(example: Example) -> tuple[str, str]:
        return _as_key(example.text), _as_key(example.pair)

    known = set(map(key_of, learnt))
    valid = {}
    for name, part in data.valid.items():
        if unseen := [example for example in part if key_of(example) not in known]:
            valid[name] = unseen
    return replace(data, valid=valid)


def _find_groups(
    table: Table, fields: Fields, settings: Settings, by_either_text: bool
) -> list[str]:
    """Return a name for each row, which it shares with all that must stay on its side."""
    kinds = []
    if settings.task.group_field:
        kinds.append(_read_keys(table, [settings.task.group_field]))
    kinds.append(_read_keys(table, fields.texts))
    if by_either_text:
        kinds += [_read_keys(table, [column]) for column in fields.texts]
    return _join_linked(kinds)


def _join_linked(kinds: Sequence[list[str]]) -> list[str]:
    """Name the sets of rows that a chain of equal keys links, by union-find.

    Each kind has a key for every row. An empty key links nothing.
    """
    parents = list(range(len(kinds[0])))

    def find_root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for keys in kinds:
        first_with: dict[str, int] = {}
        for row, key in enumerate(keys):
            if key.strip():
                parents[find_root(row)] = find_root(first_with.setdefault(key, row))
    names: dict[int, str] = {}
    for row, own_keys in enumerate(zip(*kinds, strict=True)):
        name = next(filter(str.strip, own_keys), "")
        root = find_root(row)
        names[root] = min(names.get(root, name), name)
    return [names[find_root(row)] for row in range(len(parents))]


def _read_keys(table: Table, names: Sequence[str]) -> list[str]:
    """Return a key for each row, which is equal for rows that are alike in those columns."""
    columns = [table.find_named(name) or name for name in names]
    return ["\n".join(_as_key(table.cell(row, column)) for column in columns) for row in table.rows]


def _as_key(cell: Any) -> str:
    """Return a cell's text without regard to letter case or spacing."""
    return as_label(as_text(cell)[:_LONGEST_KEY]).casefold()


def count_groups(data: TaskData) -> int:
    """Count the groups that folds can be made of: none if the user's files set the split."""
    groups = {example.group for example in data.labelled}
    if None in groups:
        return 0
    return len(groups)


def split_into_folds(data: TaskData, folds: int) -> list[TaskData]:
    """Return the data once for each fold, with that fold held out. Classes are spread evenly."""
    examples = data.labelled
    labels = ["one"] * len(examples)
    if all(isinstance(example.target, str) for example in examples):
        labels = [f"class {example.target}" for example in examples]
    fold_of = assign_folds([str(example.group) for example in examples], labels, folds)
    return [
        replace(
            data,
            train=[each for each in examples if fold_of[str(each.group)] != fold],
            valid={"dev": [each for each in examples if fold_of[str(each.group)] == fold]},
            tests={},
        )
        for fold in range(folds)
    ]
