"""Keeping the rows that are scored apart from those that are learnt: a held-out share, or folds."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from shoestring.errors import InputError
from shoestring.settings.schema import Settings
from shoestring.tables.columns import CLASS, Columns, label_by_first_rules, label_of, text_of
from shoestring.tables.examples import GROUP, Fields, Row, TaskData
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_LEAST_TO_REDRAW = 20  # distinct texts, of which a tenth can be spared
_LEAST_TO_SHARE = 4  # rows of a class, from which one is always held out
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

    Without `valid`, they are drawn from `train`. Two pairs are copies if both their texts are
    equal or, in a draw `by_either_text`, if one is.
    """
    was_given = bool(valid)
    if was_given and settings.data.rules > 1:
        valid = _drop_copies(train, valid, fields, settings)
    if valid:
        return train, valid
    groups = _find_groups(train, fields, settings, by_either_text)
    if was_given and len(set(groups)) < _LEAST_TO_REDRAW:
        log.warning("That leaves none, so the run gets no score.")
        return train, []
    if was_given:
        log.warning("That leaves none, so some of the training rows are held out instead.")
    if len(set(groups)) < 2:
        kind = "group" if settings.task.group_field or by_either_text else "text"
        source = train[0][0].rpartition(", ")[0]
        raise InputError(
            f"{source} has one {kind} only, so none can be held out. Add rows, or name --valid."
        )
    labels = None
    if by_class and settings.task.stratify:
        labels = _read_keys(train, [str(fields.label)], settings)
    held = _draw_groups(groups, labels, settings)
    rows = [(at, cells | {GROUP: group}) for (at, cells), group in zip(train, groups, strict=True)]
    return (
        [row for row in rows if row[1][GROUP] not in held],
        [row for row in rows if row[1][GROUP] in held],
    )


def _drop_copies(
    train: list[Row], valid: list[Row], fields: Fields, settings: Settings
) -> list[Row]:
    """Return the held-out rows whose text and group no training row has."""
    kinds = {"text": _text_columns(fields)}
    if column := settings.task.group_field:
        kinds[f"'{column}'"] = [column]
    for kind, columns in kinds.items():
        known = {key for key in _read_keys(train, columns, settings) if key.strip()}
        keyed = [*zip(valid, _read_keys(valid, columns, settings), strict=True)]
        copies = [row for row, key in keyed if key in known]
        valid = [row for row, key in keyed if key not in known]
        if copies:
            log.warning(
                f"Not scored, since a training row has the same {kind}: "
                f"{counted(len(copies), 'held-out row')}, the first at {copies[0][0]}."
            )
        if not valid:
            break
    return valid


def _find_groups(
    rows: list[Row], fields: Fields, settings: Settings, by_either_text: bool
) -> list[str]:
    """Return a name for each row, which it shares with all that must stay on its side."""
    kinds = []
    if settings.task.group_field:
        kinds.append(_read_keys(rows, [settings.task.group_field], settings))
    kinds.append(_read_keys(rows, _text_columns(fields), settings))
    if settings.data.rules == 1:
        return kinds[0]
    if by_either_text:
        kinds += [_read_keys(rows, [column], settings) for column in _text_columns(fields)]
    return _join_linked(kinds)


def _join_linked(kinds: Sequence[list[str]]) -> list[str]:
    """Name the sets of rows that a chain of equal keys links, by union-find.

    Each kind has a key for every row. An empty key links nothing.
    """
    parents = [*range(len(kinds[0]))]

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


def _text_columns(fields: Fields) -> list[str]:
    return [column for column in (fields.text, fields.pair) if column]


def _read_keys(rows: list[Row], columns: Sequence[str], settings: Settings) -> list[str]:
    """Return each row's cells in those columns, without regard to letter case or spacing."""
    known = Columns(rows)
    names = [known.named(column, "task.group_field") for column in columns]

    def read(cell: object) -> str:
        if settings.data.rules == 1:
            return label_by_first_rules(cell)
        return label_of(text_of(cell)[:_LONGEST_KEY])

    return ["\n".join(read(cells.get(name)).casefold() for name in names) for _, cells in rows]


def _draw_groups(groups: list[str], labels: list[str] | None, settings: Settings) -> set[str]:
    """Choose the groups to hold out, of each class if given. No seed or row order changes them."""
    sizes, share = Counter(groups), settings.task.holdout
    order = _shuffle(sizes)
    if settings.data.rules > 1:  # the last is never drawn
        order.sort(key=lambda name: sizes[name] > len(groups) / 2)
    held: set[str] = set()
    for names in _stratify(order, groups, labels) if labels else ():
        rows = sum(sizes[name] for name in names)
        least = 1 if rows >= _LEAST_TO_SHARE else 0
        held |= _take_first(names, sizes, max(round(share * rows), least))
    held = held or _take_first(order, sizes, share * len(groups))
    held_rows = sum(sizes[name] for name in held)
    if held_rows > max(3, 3 * share * len(groups)):
        log.warning(
            f"Holding out {held_rows / len(groups):.0%} of the rows, to keep large groups whole."
        )
    return held


def _shuffle(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())


def _stratify(order: list[str], groups: list[str], labels: list[str]) -> list[list[str]]:
    """Return the groups of each class, in that order. A mixed one counts for its rarest."""
    counts = Counter(labels)
    pairs = sorted(zip(groups, labels, strict=True), key=lambda pair: (counts[pair[1]], pair[1]))
    rarest = dict(reversed(pairs))
    strata = defaultdict[str, list[str]](list)
    for name in order:
        strata[rarest[name]].append(name)
    return [names for label, names in strata.items() if label not in CLASS.missing]


def _take_first(names: list[str], sizes: Counter[str], rows: float) -> set[str]:
    """Return as many of the groups as hold that many rows, but never all."""
    chosen = set()
    for name in names[:-1]:
        if rows > 0:
            chosen.add(name)
            rows -= sizes[name]
    return chosen


def count_groups(data: TaskData) -> int:
    """Count the groups that folds can be made of: none if the user's files set the split."""
    groups = {example.group for example in data.labelled}
    return 0 if None in groups else len(groups)


def split_into_folds(data: TaskData, folds: int) -> list[TaskData]:
    """Return the data once for each fold, with that fold held out. Classes are spread evenly."""
    examples = data.labelled
    groups = [str(example.group) for example in examples]
    sizes = Counter(groups)
    has_classes = all(isinstance(example.target, str) for example in examples)
    labels = [f"class {example.target}" if has_classes else "one" for example in examples]
    largest_first = sorted(_shuffle(sizes), key=lambda name: -sizes[name])
    fold_of: dict[str, int] = {}
    rows = Counter[int]()
    for names in _stratify(largest_first, groups, labels):
        of_class = Counter[int]()
        for name in names:
            fold = min(range(folds), key=lambda fold: (of_class[fold], rows[fold]))
            fold_of[name] = fold
            of_class[fold] += sizes[name]
            rows[fold] += sizes[name]
    return [
        replace(
            data,
            train=[each for each in examples if fold_of[str(each.group)] != fold],
            valid={"dev": [each for each in examples if fold_of[str(each.group)] == fold]},
            tests={},
        )
        for fold in range(folds)
    ]
