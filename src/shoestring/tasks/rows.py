"""The rows of labelled data, and the split that each belongs to."""

import hashlib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from shoestring.data.reading.context import Reading, UnreadableError
from shoestring.data.reading.files import read_file
from shoestring.data.reading.selection import Split, by_split, is_worth_opening, listed
from shoestring.data.reading.sources import find_files
from shoestring.errors import InputError
from shoestring.settings.schema import Settings
from shoestring.tasks.columns import CLASS, Columns, label_of
from shoestring.tasks.examples import Fields, Row
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

TRAIN, DEV, TEST = "train(?:ing)?", "(?:dev|val|valid|validation)", "test"
_LEAST_TO_SHARE = 4  # rows of a class, from which one is always held out

Read = Callable[[Iterable[Path]], list[Row]]


class Splits(NamedTuple):
    train: list[Row]
    valid: list[Row]
    test: list[Row]


def reader(settings: Settings, columns: tuple[str, ...], **options: Any) -> Read:
    """`columns` are names that mark a header, and `options` those of a `Reading`."""
    options.setdefault("class_names", settings.data.discovery == "full")

    def read(files: Iterable[Path]) -> list[Row]:
        reading = Reading(settings.data, wants_rows=True, columns=columns, **options)
        return [*stream_rows([*files], reading)]

    return read


def stream_rows(files: Sequence[Path], reading: Reading, must_match: bool = False) -> Iterator[Row]:
    """Each line of plain text is a row. If results `must_match` them in order, none is skipped."""
    count, is_one_of_many = 0, len(files) > 2 and not must_match
    for file in files:
        before = count
        with reading.skipping(UnreadableError if is_one_of_many else ()):
            for row in read_file(file, reading):
                count += 1
                yield row
            if count == before:
                raise UnreadableError(f"{file} has no rows. Fill it, or leave it out.")
        if must_match and reading.dropped["broken"]:
            _, [place, *_] = next(note for key, note in reading.notes.items() if "broken" in key)
            raise InputError(f"{place}. Repair it, or results and rows would not match in order.")
    if files and not count:
        raise InputError(f"There are no rows. {' '.join(reading.notices())}")
    if files:
        many = f"{len(files):,} files: " if files[1:] else ""
        log.info(f"Read {counted(count, 'row')} from {many}{listed(file.name for file in files)}.")
    for notice in reading.notices():
        if not (reading.bare_quotes and "no header row" in notice):  # as CoLA is published
            log.warning(notice)


def read_splits(settings: Settings, read: Read, read_test: Read | None = None) -> Splits:
    """By the names of files, in a folder or an archive. `valid` takes the place of any found."""
    given = find_files(settings.valid, settings.data.discovery)
    spared = {file.resolve() for file in given}
    if settings.data.discovery == "basic":
        found = _as_released(settings, spared)
        return Splits(read(found[0]), read(given or found[1]), read(found[2]))
    files = {
        f: name for f, name in find_files(settings.corpus).items() if f.resolve() not in spared
    }
    if not files:
        raise InputError("--valid takes in all of --data. Name other files.")
    groups = by_split(files)
    if not (groups["train"] or groups[None]) and Path(settings.corpus[0]).is_file():
        log.warning(f"Training on {listed(files)}, although it is named as held-out data.")
        groups = by_split(dict.fromkeys(files, ""))
    train = _training(groups, settings.corpus[0])
    inside = _in_archives(read(train), train)
    if given and (unused := groups["valid"] or _sources(inside.valid)):
        log.info(f"--valid takes the place of {listed(unused)}.")
    valid = read(given) if given else read(groups["valid"]) + inside.valid
    if test := (read_test or read)(groups["test"]) + inside.test:
        log.info(f"Kept out of training, as the test split: {listed(_sources(test))}.")
    return Splits(inside.train, valid, test)


def read_held_out(settings: Settings, read: Read) -> list[Row]:
    """To score: of a folder or an archive with splits, the validation or else the test split."""
    groups = by_split(files := find_files(settings.corpus))
    has_splits = len(settings.corpus) == 1 and groups["train"]
    rows = read(chosen := (has_splits and (groups["valid"] or groups["test"])) or [*files])
    inside = _in_archives(rows, chosen, to_train=False)
    found = inside.valid or inside.test or rows
    if len(found) < len(rows) or len(chosen) < len(files):
        log.info(f"Scoring {listed(_sources(found))}.")
    return found


def _training(groups: dict[Split | None, list[Any]], name: object) -> list[Any]:
    if groups["train"] and groups[None]:
        log.warning(f"Not used, since they are of no split: {listed(groups[None])}.")
    if not (chosen := groups["train"] or groups[None]):
        raise InputError(f"{name} has only test and validation splits. Name the training data.")
    return chosen


def _in_archives(rows: list[Row], files: Sequence[Path], to_train: bool = True) -> Splits:
    paths, splits = {*map(str, files)}, Splits([], [], [])
    members = {
        source: source.removeprefix(f"{file}/")
        for source in _sources(rows)
        if source not in paths
        for file in files
        if source.startswith(f"{file}/")
    }
    groups = by_split(members)
    train = _training(groups, files[0]) if members and to_train else []
    sides = enumerate(([*paths, *train], groups["valid"], groups["test"]))
    side_of = {source: side for side, sources in sides for source in sources}
    for row in rows:
        if (side := side_of.get(_source(row))) is not None:
            splits[side].append(row)
    return splits


def _as_released(settings: Settings, spared: set[Path]) -> list[list[Path]]:
    folder = Path(settings.corpus[0]).expanduser()
    if len(settings.corpus) == 1 and folder.is_dir() and split_files(folder, TRAIN):
        return [split_files(folder, split) for split in (TRAIN, DEV, TEST)]
    return [[f for f in find_files(settings.corpus, "basic") if f.resolve() not in spared], [], []]


def split_files(folder: Path, split: str) -> list[Path]:
    """Those named after a split, such as dev.csv, DEV-00.parquet or dev/part.jsonl."""
    found = []
    for path in sorted(folder.iterdir()):
        if re.fullmatch(rf"{split}([-_]?\d.*|\..*)?", path.name, re.IGNORECASE):
            found += sorted(path.iterdir()) if path.is_dir() else [path]
    return [file for file in found if file.is_file() and is_worth_opening(file.name, is_basic=True)]


def _source(row: Row) -> str:
    return row[0].rpartition(", ")[0]


def _sources(rows: Iterable[Row]) -> list[str]:
    return [*dict.fromkeys(map(_source, rows))]


def by_class_folder(rows: list[Row]) -> list[Row]:
    """If they are lines of text in a folder for each class, then a row for each file."""
    folders = {source: PurePath(source).parent for source in _sources(rows)}
    outer = {above for folder in {*folders.values()} for above in folder.parents}
    if len({*folders.values()} - outer) < 2 or any(row.keys() != {"text"} for _, row in rows):
        return rows
    lines = defaultdict[str, list[str]](list)
    for row in rows:
        lines[_source(row)].append(row[1]["text"])
    if loose := [source for source, folder in folders.items() if folder in outer]:
        log.warning(f"Not used, since they are in no class's folder: {listed(loose)}.")
    log.info(
        f"Each of {len(folders) - len(loose):,} files is one example, of its folder's class. To "
        "predict for whole files too, set data.example=file."
    )
    return [
        (f"{source}, line 1", {"text": "\n".join(lines[source]), "label": folder.name})
        for source, folder in folders.items()
        if folder not in outer
    ]


def held_apart(
    train: list[Row], valid: list[Row], fields: Fields, settings: Settings, by_class: bool = False
) -> tuple[list[Row], list[Row]]:
    """Training and held-out rows. Without `valid`, they are drawn from `train`."""
    if not valid:
        return _split(train, fields, settings, by_class and settings.task.stratify)
    column = settings.task.group_field
    if column and (shared := set(_groups(train, column)) & set(_groups(valid, column))):
        log.warning(
            f"{len(shared):,} values of '{column}' are on both sides, which flatters scores."
        )
    return train, valid


def _split(
    rows: list[Row], fields: Fields, settings: Settings, by_class: bool
) -> tuple[list[Row], list[Row]]:
    """By group, or else by text so that copies stay together. No seed or row order changes it."""
    group, share = settings.task.group_field, settings.task.holdout
    columns = [group] if group else filter(None, fields[:2])
    groups = [*map("\n".join, zip(*(_groups(rows, column) for column in columns), strict=True))]
    sizes = Counter(groups)
    if len(sizes) < 2:
        raise InputError(
            f"{_source(rows[0])} has one {'group' if group else 'text'} only, so none can be held "
            "out. Add rows, or name --valid."
        )
    order = sorted(sizes, key=lambda name: hashlib.sha256(name.encode()).digest())
    held: set[str] = set()
    for names in _strata(order, groups, _groups(rows, str(fields.label))) if by_class else ():
        count = sum(map(sizes.__getitem__, names))
        held |= _first(names, sizes, max(round(share * count), count >= _LEAST_TO_SHARE))
    held = held or _first(order, sizes, share * len(rows))
    if (size := sum(map(sizes.__getitem__, held))) > max(3, 3 * share * len(rows)):
        log.warning(f"Holding out {size / len(rows):.0%} of the rows, to keep large groups whole.")
    sides = [name in held for name in groups]
    train, valid = ([r for r, s in zip(rows, sides, strict=True) if s == side] for side in (0, 1))
    return train, valid


def _strata(order: list[str], groups: list[str], labels: list[str]) -> Iterable[list[str]]:
    """The groups of each class. A mixed one counts for its rarest."""
    counts, strata = Counter(labels), defaultdict[str, list[str]](list)
    pairs = sorted(zip(groups, labels, strict=True), key=lambda x: (counts[x[1]], x[1]))
    label_for = dict(pairs[::-1])
    for name in order:
        strata[label_for[name]].append(name)
    return [names for label, names in strata.items() if label not in CLASS.missing]


def _first(names: list[str], sizes: Counter[str], rows: float) -> set[str]:
    """As many groups as hold that many rows, but never all."""
    chosen = set()
    for name in names[:-1]:
        if rows > 0:
            chosen.add(name)
            rows -= sizes[name]
    return chosen


def _groups(rows: list[Row], column: str) -> list[str]:
    column = Columns(rows).named(column, "task.group_field")
    return [label_of(row.get(column)).casefold() for _, row in rows]
