"""The rows of labelled data, and the split that each belongs to."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from shoestring.errors import InputError
from shoestring.readers.context import Reading, UnreadableError
from shoestring.readers.files import read_file
from shoestring.readers.selection import Split, by_split, is_worth_opening, listed
from shoestring.readers.sources import find_files
from shoestring.settings.schema import Settings
from shoestring.tables.columns import label_of
from shoestring.tables.examples import Row
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_BASIC_SPLITS = ("train(?:ing)?", "(?:dev|val|valid|validation)", "test")

Read = Callable[..., list[Row]]  # takes files, and any further options of a `Reading`


class Splits(NamedTuple):
    train: list[Row]
    valid: list[Row]
    test: list[Row]


def reader(settings: Settings, columns: tuple[str, ...], **options: Any) -> Read:
    """`columns` are names that mark a header, and `options` those of a `Reading`."""
    options.setdefault("class_names", settings.data.discovery == "full")

    def read(files: Iterable[Path], **more: Any) -> list[Row]:
        reading = Reading(settings.data, wants_rows=True, columns=columns, **options | more)
        return [*stream_rows([*files], reading)]

    return read


def stream_rows(files: Sequence[Path], reading: Reading) -> Iterator[Row]:
    """Yield the rows of the files, in order. Each line of plain text is a row."""
    count, is_one_of_many = 0, len(files) > 2 and not reading.must_match
    for file in files:
        before = count
        with reading.skipping(UnreadableError if is_one_of_many else ()):
            for row in read_file(file, reading):
                count += 1
                yield row
            if count == before:
                raise UnreadableError(f"{file} has no rows. Fill it, or leave it out.")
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
    groups = by_split(files, settings.data.rules)
    if not (groups["train"] or groups[None]) and Path(settings.corpus[0]).is_file():
        log.warning(f"Training on {listed(files)}, although it is named as held-out data.")
        groups = by_split(dict.fromkeys(files, ""))
    train = _training(groups, settings.corpus[0])
    inside = _in_archives(read(train), train, settings.data.rules)
    if given and (unused := groups["valid"] or _sources(inside.valid)):
        log.info(f"--valid takes the place of {listed(unused)}.")
    valid = read(given) if given else read(groups["valid"]) + inside.valid
    read_test = read_test or read
    if settings.data.rules == 1:
        test = read_test(groups["test"]) + inside.test
    else:  # its predictions are numbered, so no row may be passed over
        members = tuple(_sources(inside.test))
        archives = [file for file in train if any(m.startswith(f"{file}/") for m in members)]
        test = read_test(groups["test"], must_match=True)
        test += read_test(archives, must_match=True, only=members)
    if test:
        log.info(f"Kept out of training, as the test split: {listed(_sources(test))}.")
    return Splits(inside.train, valid, test)


def read_held_out(settings: Settings, read: Read) -> list[Row]:
    """Read the rows to score. Where there are splits, that is the test split if it has labels."""
    files = find_files(settings.corpus)
    groups = by_split(files)
    if len(settings.corpus) == 1 and groups["train"] and (groups["valid"] or groups["test"]):
        found = _prefer_test(read(groups["valid"]), read(groups["test"]))
        log.info(f"Scoring {listed(_sources(found))}.")
        return found
    rows = read(files)
    inside = _in_archives(rows, [*files], settings.data.rules, to_train=False)
    found = _prefer_test(inside.valid, inside.test) or rows
    if len(found) < len(rows):
        log.info(f"Scoring {listed(_sources(found))}.")
    return found


def _prefer_test(valid: list[Row], test: list[Row]) -> list[Row]:
    """Return the test split, unless its labels are absent, empty or all alike."""
    if not valid or not test:
        return valid or test
    if _varying_columns(valid) <= _varying_columns(test):
        return test
    log.info("The test split lacks some of the validation split's columns, such as its labels.")
    return valid


def _varying_columns(rows: list[Row]) -> set[str]:
    names = {name for _, cells in rows for name in cells}
    return {
        name.casefold()
        for name in names
        if len({label_of(cells.get(name)) for _, cells in rows}) > 1
    }


def _training(groups: dict[Split | None, list[Any]], name: object) -> list[Any]:
    if groups["train"] and groups[None]:
        log.warning(f"Not used, since they are of no split: {listed(groups[None])}.")
    if not (chosen := groups["train"] or groups[None]):
        raise InputError(f"{name} has only test and validation splits. Name the training data.")
    return chosen


def _in_archives(
    rows: list[Row], files: Sequence[Path], rules: int, to_train: bool = True
) -> Splits:
    paths, splits = {*map(str, files)}, Splits([], [], [])
    members = {
        source: source.removeprefix(f"{file}/")
        for source in _sources(rows)
        if source not in paths
        for file in files
        if source.startswith(f"{file}/")
    }
    groups = by_split(members, rules)
    train = _training(groups, files[0]) if members and to_train else []
    sides = enumerate(([*paths, *train], groups["valid"], groups["test"]))
    side_of = {source: side for side, sources in sides for source in sources}
    for row in rows:
        if (side := side_of.get(_source(row))) is not None:
            splits[side].append(row)
    return splits


def _as_released(settings: Settings, spared: set[Path]) -> list[list[Path]]:
    folder = Path(settings.corpus[0]).expanduser()
    if len(settings.corpus) == 1 and folder.is_dir() and _split_files(folder, _BASIC_SPLITS[0]):
        return [_split_files(folder, split) for split in _BASIC_SPLITS]
    return [[f for f in find_files(settings.corpus, "basic") if f.resolve() not in spared], [], []]


def _split_files(folder: Path, split: str) -> list[Path]:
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
