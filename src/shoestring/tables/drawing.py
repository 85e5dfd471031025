"""Drawing whole groups of rows to hold out: a share of them, or folds.

No seed and no order of the rows changes a draw.
"""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from shoestring.errors import InputError
from shoestring.readers.places import Row
from shoestring.tables.cells import NO_LABEL
from shoestring.tables.examples import GROUP, group_of

log = logging.getLogger(__name__)

_LEAST_TO_SHARE = 4  # rows of a class, from which one is always held out
_TOLERATED_ROWS = 3  # held out, however small the share
_TOLERATED_EXCESS = 3  # times the share


def shuffle_names(names: Iterable[str]) -> list[str]:
    """Return the distinct names in the order of their hashes."""
    return sorted(set(names), key=lambda name: hashlib.sha256(name.encode()).digest())


def require_two_groups(rows: Sequence[Row], groups: Sequence[str], noun: str) -> None:
    """Refuse rows that cannot be split. The `noun` says what they share, such as "text"."""
    if len(set(groups)) < 2:
        raise InputError(
            f"{rows[0].place.file} has one {noun} only, so none can be held out. Add rows, or "
            "name --valid."
        )


def hold_out_groups(
    rows: Sequence[Row], groups: list[str], order: list[str], labels: list[str] | None, share: float
) -> tuple[list[Row], list[Row]]:
    """Return the training and the held-out rows, each marked with its group.

    `groups` and `labels` have an item for each row. Groups are drawn in that `order` until they
    hold a `share` of the rows: of each class, if there are labels.
    """
    held = _draw_groups(groups, order, labels, share)
    marked = [
        Row(row.place, row.cells | {GROUP: group}) for row, group in zip(rows, groups, strict=True)
    ]
    train = [row for row in marked if group_of(row) not in held]
    valid = [row for row in marked if group_of(row) in held]
    if len(valid) > max(_TOLERATED_ROWS, _TOLERATED_EXCESS * share * len(rows)):
        log.warning(
            f"Holding out {len(valid) / len(rows):.0%} of the rows, to keep large groups whole."
        )
    return train, valid


def _draw_groups(
    groups: list[str], order: list[str], labels: list[str] | None, share: float
) -> set[str]:
    sizes = Counter(groups)
    held: set[str] = set()
    if labels:
        for names in _stratify(order, groups, labels):
            rows = sum(sizes[name] for name in names)
            wanted = round(share * rows)
            if rows >= _LEAST_TO_SHARE:
                wanted = max(wanted, 1)
            held |= _take_first(names, sizes, wanted)
    return held or _take_first(order, sizes, share * len(groups))


def _stratify(order: list[str], groups: list[str], labels: list[str]) -> list[list[str]]:
    """Return the groups of each class, in that order. A mixed one counts for its rarest."""
    counts = Counter(labels)

    def rarity(label: str) -> tuple[int, str]:
        return counts[label], label

    rarest: dict[str, str] = {}
    for group, label in zip(groups, labels, strict=True):
        rarest[group] = min(rarest.get(group, label), label, key=rarity)
    strata = defaultdict[str, list[str]](list)
    for name in order:
        strata[rarest[name]].append(name)
    return [names for label, names in strata.items() if label not in NO_LABEL]


def _take_first(names: list[str], sizes: Counter[str], rows: float) -> set[str]:
    """Return as many of the groups as hold that many rows, but never all."""
    chosen = set()
    for name in names[:-1]:
        if rows <= 0:
            break
        chosen.add(name)
        rows -= sizes[name]
    return chosen


def assign_folds(groups: list[str], labels: list[str], folds: int) -> dict[str, int]:
    """Return the fold of each group, so that each class's rows are spread evenly."""
    sizes = Counter(groups)
    largest_first = sorted(shuffle_names(sizes), key=lambda name: -sizes[name])
    fold_of: dict[str, int] = {}
    all_rows = Counter[int]()
    for names in _stratify(largest_first, groups, labels):
        class_rows = Counter[int]()
        for name in names:
            fold = min(range(folds), key=lambda fold: (class_rows[fold], all_rows[fold]))
            fold_of[name] = fold
            class_rows[fold] += sizes[name]
            all_rows[fold] += sizes[name]
    return fold_of
