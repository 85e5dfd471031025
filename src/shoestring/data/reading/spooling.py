"""Text that can be read only once, kept as a file in the cache so that a run can resume on it."""

import glob
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO

from shoestring.data.cache import ELSEWHERE, make_folder
from shoestring.data.reading.sources import HUB, SAMPLE, matches
from shoestring.errors import InputError
from shoestring.utils.files import NO_ROOM, PARTIAL, PathLike, cache_root, file_sha256, writing

STANDARD_INPUT = "-"


class Texts:
    """Marks strings as documents, where they might be taken for the names of files."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = texts


Corpus = PathLike | Iterable[PathLike] | Texts


def names_or_texts(corpus: Corpus) -> tuple[str, ...] | Texts:
    if isinstance(corpus, Texts):
        return corpus
    items = iter([corpus] if isinstance(corpus, str | os.PathLike) else corpus)
    first = list(islice(items, 100))
    has_paths = isinstance(corpus, str) or any(isinstance(item, os.PathLike) for item in first)
    if not has_paths and not all(map(_could_be_a_name, first)):
        return Texts(chain(first, items))  # type: ignore[arg-type]
    names = tuple(os.path.expanduser(item) for item in chain(first, items))  # noqa: PTH111
    if "" in names:
        raise InputError("A corpus has an empty name. Name a file, a folder or a glob.")
    return names


def spooled(corpus: tuple[str, ...] | Texts, cache: str | None) -> tuple[str, ...]:
    """Names that can all be read more than once."""
    if isinstance(corpus, Texts):
        return (_spool_texts(corpus, cache_root(cache)),)
    return tuple(_spool_if_a_pipe(name, cache_root(cache)) for name in corpus)


def _spool_texts(texts: Texts, cache: Path) -> str:
    def write(file: IO[bytes]) -> None:
        for number, text in enumerate(texts.texts, 1):
            if not isinstance(text, str | dict | None):
                raise InputError(
                    f"Item {number} of the corpus is a {type(text).__name__}, not a string."
                )
            record = text if isinstance(text, dict) else {"text": text}
            file.write(json.dumps(record, default=str).encode() + b"\n")

    return _spool(write, cache, "texts.jsonl")


def _spool_if_a_pipe(name: str, cache: Path) -> str:
    if name == STANDARD_INPUT:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("`-` reads standard input, and nothing is piped into it.")
        return _spool(lambda file: shutil.copyfileobj(sys.stdin.buffer, file), cache, "stdin")
    if len(name) < 256 and Path(name).is_fifo():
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
