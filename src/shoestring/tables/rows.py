"""The rows of labelled data, and the split that each belongs to."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeVar

from shoestring.errors import InputError
from shoestring.readers.context import Reading, UnreadableError
from shoestring.readers.files import read_rows
from shoestring.readers.places import Place, Row
from shoestring.readers.sources import find_files
from shoestring.readers.splits import Split, by_split
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables import first_rules
from shoestring.tables.cells import as_label
from shoestring.tables.schema import Schema
from shoestring.tables.table import Table
from shoestring.utils.units import counted, listed

log = logging.getLogger(__name__)
File = TypeVar("File", Path, str)

Read = Callable[..., list[Row]]  # takes files, and any further options of a `Reading`

_NUMBERED_LABEL = re.compile(r"(LABEL_)?-?\d+")


class Splits(NamedTuple):
    """The rows to learn, to score while training, and to predict for afterwards."""

    train: list[Row]
    valid: list[Row]
    test: list[Row]


def reader(settings: Settings, columns: tuple[str, ...], **options: Any) -> Read:
    """Return a function that reads the rows of files.

    `columns` are names that mark a header, and `options` are those of a `Reading`.
    """
    options.setdefault("class_names", settings.data.discovery == "full")

    def read(files: Iterable[Path], **more: Any) -> list[Row]:
        reading = Reading(settings.data, wants_rows=True, columns=columns, **options | more)
        return list(stream_rows(list(files), reading))

    return read


def make_model_reader(
    schema: Schema, settings: Settings, config: Architecture, **options: Any
) -> Read:
    """Return a `reader` that knows a fine-tuned model's columns, and spells classes as it does."""
    card = config.head.task or {}
    trained = [card.get("text"), card.get("pair"), card.get("label")]
    has_names = not all(map(_NUMBERED_LABEL.fullmatch, config.head.labels))
    return reader(
        settings, schema.header_names(settings, trained), class_names=has_names, **options
    )


def stream_rows(files: Sequence[Path], reading: Reading) -> Iterator[Row]:
    """Yield the rows of the files, in order. Each line of plain text is a row."""
    skippable: tuple[type[InputError], ...] = ()
    if reading.may_skip_files or (len(files) > 2 and not reading.must_match):
        skippable = (UnreadableError,)
    count = 0
    for file in files:
        before = count
        with reading.skipping(skippable):
            for row in read_rows(file, reading):
                count += 1
                yield row
            if count == before:
                raise UnreadableError(f"{file} has no rows. Fill it, or leave it out.")
    if files:
        _report_reading(files, count, reading)


def _report_reading(files: Sequence[Path], rows: int, reading: Reading) -> None:
    if not rows:
        raise InputError(f"There are no rows. {' '.join(reading.notices())}")
    names = listed(file.name for file in files)
    if len(files) > 1:
        names = f"{len(files):,} files: {names}"
    log.info(f"Read {counted(rows, 'row')} from {names}.")
    for notice in reading.notices():
        if not (reading.bare_quotes and "no header row" in notice):  # as CoLA is published
            log.warning(notice)


def read_splits(settings: Settings, read: Read, read_test: Read | None = None) -> Splits:
    """Read each split, going by the names of the files in a folder or an archive.

    The files of `settings.valid` take the place of any validation split that is found.
    """
    given = list(find_files(settings.valid, settings.data.discovery))
    if settings.data.discovery == "basic":
        train, valid, test = first_rules.find_split_files(settings, given)
        return Splits(read(train), read(given or valid), read(test))

    groups = _group_files(settings, given)
    train = _choose_training(groups, settings.corpus[0])
    inside = _split_archives(read(train), train, settings.data.rules)
    if given:
        if replaced := groups["valid"] or _list_files(inside.valid):
            log.info(f"--valid takes the place of {listed(replaced)}.")
        valid_rows = read(given)
    else:
        valid_rows = read(groups["valid"]) + inside.valid

    read_test = read_test or read
    if settings.data.rules == 1:
        test_rows = read_test(groups["test"]) + inside.test
    else:
        test_rows = _read_whole_test(read_test, groups["test"], train, _list_files(inside.test))
    if test_rows:
        log.info(f"Kept out of training, as the test split: {listed(_list_files(test_rows))}.")
    return Splits(inside.train, valid_rows, test_rows)


def _group_files(settings: Settings, held_out: Sequence[Path]) -> dict[Split | None, list[Path]]:
    """Return the files of --data by their split, less those that --valid names."""
    spared = {file.resolve() for file in held_out}
    found = find_files(settings.corpus)
    files = {file: name for file, name in found.items() if file.resolve() not in spared}
    if not files:
        raise InputError("--valid takes in all of --data. Name other files.")
    groups = by_split(files, settings.data.rules)
    if not (groups["train"] or groups[None]) and Path(settings.corpus[0]).is_file():
        log.warning(f"Training on {listed(files)}, although it is named as held-out data.")
        return by_split(dict.fromkeys(files, ""))
    return groups


def _choose_training(groups: dict[Split | None, list[File]], source: object) -> list[File]:
    """Return the files of the training split, or else those of no split."""
    if groups["train"] and groups[None]:
        log.warning(f"Not used, since they are of no split: {listed(groups[None])}.")
    chosen = groups["train"] or groups[None]
    if not chosen:
        raise InputError(f"{source} has only test and validation splits. Name the training data.")
    return chosen


def _read_whole_test(
    read: Read, files: Sequence[Path], archives: Sequence[Path], members: Sequence[str]
) -> list[Row]:
    """Read test files and members of archives, passing over no row: predictions are numbered."""
    holders = [file for file in archives if any(_is_member(name, file) for name in members)]
    return read(files, must_match=True) + read(holders, must_match=True, only=tuple(members))


def _is_member(name: str, archive: Path) -> bool:
    return name.startswith(f"{archive}/")


def _split_archives(
    rows: list[Row], files: Sequence[Path], rules: int, to_train: bool = True
) -> Splits:
    """Split rows by the names of the archives' members. Those of plain files are for training."""
    plain_files = set(map(str, files))
    members = {
        name: name.removeprefix(f"{file}/")
        for name in _list_files(rows)
        if name not in plain_files
        for file in files
        if _is_member(name, file)
    }
    groups = by_split(members, rules)
    train = list(plain_files)
    if members and to_train:
        train += _choose_training(groups, files[0])

    def rows_of(names: Iterable[str]) -> list[Row]:
        wanted = set(names)
        return [row for row in rows if row.place.file in wanted]

    return Splits(rows_of(train), rows_of(groups["valid"]), rows_of(groups["test"]))


def read_held_out(settings: Settings, read: Read) -> list[Row]:
    """Read the rows to score. Where there are splits, that is the test split if it has labels."""
    files = find_files(settings.corpus)
    groups = by_split(files)
    if len(settings.corpus) == 1 and groups["train"] and (groups["valid"] or groups["test"]):
        chosen = _prefer_test(read(groups["valid"]), read(groups["test"]))
    else:
        rows = read(files)
        inside = _split_archives(rows, list(files), settings.data.rules, to_train=False)
        chosen = _prefer_test(inside.valid, inside.test) or rows
        if len(chosen) == len(rows):
            return rows
    log.info(f"Scoring {listed(_list_files(chosen))}.")
    return chosen


def _prefer_test(valid: list[Row], test: list[Row]) -> list[Row]:
    """Return the test split, unless its labels are absent, empty or all alike."""
    if not valid or not test:
        return valid or test
    if _find_varying_columns(valid) <= _find_varying_columns(test):
        return test
    log.info("The test split lacks some of the validation split's columns, such as its labels.")
    return valid


def _find_varying_columns(rows: list[Row]) -> set[str]:
    table = Table(rows)
    return {
        column.casefold()
        for column in table.names
        if len({as_label(table.cell(row, column)) for row in rows}) > 1
    }


def _list_files(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(row.place.file for row in rows))


def join_class_folders(rows: list[Row]) -> list[Row]:
    """Return a labelled row for each text file, if the files lie in a folder for each class.

    Any other rows are returned as they are.
    """
    folders = {file: PurePath(file).parent for file in _list_files(rows)}
    outer = {above for folder in set(folders.values()) for above in folder.parents}
    classes = set(folders.values()) - outer
    if len(classes) < 2 or any(row.cells.keys() != {"text"} for row in rows):
        return rows
    lines = defaultdict[str, list[str]](list)
    for row in rows:
        lines[row.place.file].append(row.cells["text"])
    if loose := [file for file, folder in folders.items() if folder not in classes]:
        log.warning(f"Not used, since they are in no class's folder: {listed(loose)}.")
    log.info(
        f"Each of {len(folders) - len(loose):,} files is one example, of its folder's class. To "
        "predict for whole files too, set data.example=file."
    )
    return [
        Row(Place(file, 1), {"text": "\n".join(lines[file]), "label": folder.name})
        for file, folder in folders.items()
        if folder in classes
    ]
