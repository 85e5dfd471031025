"""Text that can be read only once, kept as a file in the cache so that a run can resume on it."""

import glob
import json
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import IO, Any

from shoestring.data.cache import ELSEWHERE, make_folder
from shoestring.errors import InputError
from shoestring.readers.fields import with_class_names
from shoestring.readers.remote import is_address, mirrored
from shoestring.readers.sources import HUB, SAMPLE, matches
from shoestring.utils.files import NO_ROOM, PARTIAL, PathLike, cache_root, file_sha256, writing

STANDARD_INPUT = "-"


class Texts:
    """Marks strings as documents, where they might be taken for the names of files."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = texts


Corpus = PathLike | Iterable[Any] | Texts  # names, or else texts, rows or a table


def names_or_texts(corpus: Corpus) -> tuple[str, ...] | Texts:
    if isinstance(corpus, Texts):
        return corpus
    if isinstance(corpus, Mapping) or any(
        hasattr(corpus, mark) for mark in ("columns", "features")
    ):
        return Texts(corpus)  # type: ignore[arg-type]
    items = iter([corpus] if isinstance(corpus, str | os.PathLike) else corpus)
    first = list(islice(items, 100))
    has_paths = isinstance(corpus, str) or any(isinstance(item, os.PathLike) for item in first)
    if not has_paths and not all(map(_could_be_a_name, first)):
        return Texts(chain(first, items))
    names = tuple(os.path.expanduser(item) for item in chain(first, items))  # noqa: PTH111
    if "" in names:
        raise InputError("A corpus has an empty name. Name a file, a folder or a glob.")
    return names


def spooled(corpus: tuple[str, ...] | Texts, cache: str | None) -> tuple[str, ...]:
    """Names that can all be read more than once."""
    if isinstance(corpus, Texts):
        return (_spool_texts(corpus.texts, cache_root(cache)),)
    return tuple(_local(name, cache_root(cache)) for name in corpus)


def is_read_once(corpus: tuple[str, ...] | Texts) -> bool:
    """Whether `spooled` would copy any of it."""
    if isinstance(corpus, Texts):
        return True
    return any(name == STANDARD_INPUT or _is_pipe(name) for name in corpus)


def _is_pipe(name: str) -> bool:
    return len(name) < 256 and Path(name).is_fifo()


def _spool_texts(texts: Any, cache: Path) -> str:
    def write_rows(rows: Any, file: IO[bytes]) -> None:
        for number, row in enumerate(_rows(rows), 1):
            if not isinstance(row, str | Mapping | tuple | list | None) and row == row:
                raise InputError(
                    f"Item {number} of the corpus is a {type(row).__name__}, not a string or a row."
                )
            row = dict(enumerate(row, 1)) if isinstance(row, tuple | list) else row
            cells = row.items() if isinstance(row, Mapping) else [("text", row)]
            record = {str(key): None if _is_nan(cell) else cell for key, cell in cells}
            file.write(json.dumps(record, default=_plain).encode() + b"\n")

    def write_splits(file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for split, rows in texts.items():  # without a date, so that the bytes repeat
                with archive.open(zipfile.ZipInfo(f"{split}.jsonl"), "w", force_zip64=True) as part:
                    write_rows(rows, part)

    if isinstance(texts, Mapping) and "train" in texts:
        return _spool(write_splits, cache, "texts.zip")
    return _spool(partial(write_rows, texts), cache, "texts.jsonl")


def _rows(table: Any) -> Iterable[Any]:
    """Of pandas, Polars, Arrow or `datasets`, or a dict of columns. Anything else is its rows."""
    if isinstance(table, Mapping):
        if not all(isinstance(column, list | tuple) for column in table.values()):
            raise InputError(f"There is no `train` among {', '.join(map(str, table))}. Pass one.")
        return (dict(zip(table, row, strict=True)) for row in zip_longest(*table.values()))
    if hasattr(features := getattr(table, "features", None), "to_dict") and hasattr(table, "split"):
        return map(partial(with_class_names, features=features.to_dict()), table)  # type: ignore[union-attr]
    for method in ("to_dicts", "to_pylist"):
        if hasattr(type(table), method):
            return getattr(table, method)()
    return table.to_dict("records") if hasattr(table, "columns") else table


def _is_nan(cell: Any) -> bool:
    return isinstance(cell, float) and cell != cell


def _plain(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else str(cell)


def _local(name: str, cache: Path) -> str:
    if is_address(name):
        return mirrored(name, cache)
    if name == STANDARD_INPUT:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("`-` reads standard input, and nothing is piped into it.")
        return _spool(lambda file: shutil.copyfileobj(sys.stdin.buffer, file), cache, "stdin")
    if _is_pipe(name):
        with Path(name).open("rb") as pipe:
            return _spool(lambda file: shutil.copyfileobj(pipe, file), cache, "pipe")
    return name


def _spool(write: Callable[[IO[bytes]], None], cache: Path, name: str) -> str:
    inputs = cache / "inputs"
    # A read-only cache serves if it holds this text already, which takes a copy to find out.
    is_read_only = inputs.is_dir() and not os.access(inputs, os.W_OK)
    place = Path(tempfile.gettempdir()) if is_read_only else make_folder(inputs)
    with tempfile.TemporaryDirectory(PARTIAL, ".", place) as scratch:
        fresh = Path(scratch, name)
        with _room_in(place), fresh.open("wb") as file:
            write(file)
        kept = inputs / (digest := file_sha256(fresh))[:24] / name
        if not kept.is_file() or file_sha256(kept) != digest:
            fresh.replace(make_folder(kept.parent) / name)
        return str(kept)


@contextmanager
def _room_in(place: Path) -> Iterator[None]:
    """Any other error may come from the user's own iterable, and stays as it is."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        with writing(place, ELSEWHERE):
            raise


def _could_be_a_name(item: object) -> bool:
    if not isinstance(item, str) or len(item) > 1000 or "\n" in item or "\0" in item:
        return isinstance(item, os.PathLike)
    path = os.path.expanduser(item)  # noqa: PTH111
    found = os.access(path, os.F_OK) or (glob.has_magic(path) and "/" in path and matches(path))
    shaped = re.fullmatch(r"\S*([/\\*]\S*|\.[A-Za-z]\w{0,8})", item)
    return bool(found or shaped or item in (SAMPLE, STANDARD_INPUT) or item.startswith(HUB))
