"""Text that can be read only once, kept as a file in the cache so that a run can resume on it."""

import glob
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from shoestring.errors import InputError
from shoestring.readers.python_data import write_rows, write_splits
from shoestring.readers.remote import is_address, mirror_address
from shoestring.readers.sources import HUB, SAMPLE, matches
from shoestring.utils.cache_folder import MOVE_THE_CACHE, cache_root, make_cache_folder
from shoestring.utils.files import NO_ROOM, PARTIAL, PathLike, writing
from shoestring.utils.hashing import KEY_LENGTH, file_sha256

STANDARD_INPUT = "-"
_JUDGED_ITEMS = 100  # that tell names from texts
_LONGEST_NAME = 1000  # characters
_LONGEST_PIPE_NAME = 255  # characters: the system refuses to look up a longer file name
_PATH_OR_FILE_NAME = re.compile(r"\S*([/\\*]\S*|\.[A-Za-z]\w{0,8})")


class Texts:
    """Marks strings as documents, where they might be taken for the names of files."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = texts


Corpus = PathLike | Iterable[Any] | Texts  # names, or else texts, rows or a table


def names_or_texts(corpus: Corpus) -> tuple[str, ...] | Texts:
    """Return the names that a corpus consists of or, if it is the data itself, that as `Texts`."""
    if isinstance(corpus, Texts):
        return corpus
    if isinstance(corpus, Mapping) or hasattr(corpus, "columns") or hasattr(corpus, "features"):
        return Texts(corpus)  # type: ignore[arg-type]
    items = iter([corpus] if isinstance(corpus, str | os.PathLike) else corpus)
    first = list(islice(items, _JUDGED_ITEMS))
    has_paths = isinstance(corpus, str) or any(isinstance(item, os.PathLike) for item in first)
    if not has_paths and not all(_could_be_a_name(item) for item in first):
        return Texts(chain(first, items))
    names = tuple(os.path.expanduser(item) for item in chain(first, items))  # noqa: PTH111
    if "" in names:
        raise InputError("A corpus has an empty name. Name a file, a folder or a glob.")
    return names


def spooled(corpus: tuple[str, ...] | Texts, cache: str | None) -> tuple[str, ...]:
    """Return names that can be read many times, having copied all else into the cache."""
    if isinstance(corpus, Texts):
        return (_spool_python_data(corpus.texts, cache_root(cache)),)
    return tuple(_make_local(name, cache_root(cache)) for name in corpus)


def is_read_once(corpus: tuple[str, ...] | Texts) -> bool:
    """Tell whether any of a corpus may be gone after one reading, as a pipe or a generator is."""
    if isinstance(corpus, Texts):
        return True
    return any(name == STANDARD_INPUT or _is_pipe(name) for name in corpus)


def _could_be_a_name(item: object) -> bool:
    """Tell whether an item is the name of something that exists, or has the shape of a name."""
    if not isinstance(item, str) or len(item) > _LONGEST_NAME or "\n" in item or "\0" in item:
        return False
    if item in (SAMPLE, STANDARD_INPUT) or item.startswith(HUB):
        return True
    path = os.path.expanduser(item)  # noqa: PTH111
    if _PATH_OR_FILE_NAME.fullmatch(item) or os.access(path, os.F_OK):
        return True
    return glob.has_magic(path) and "/" in path and bool(matches(path))


def _is_pipe(name: str) -> bool:
    return len(name) <= _LONGEST_PIPE_NAME and Path(name).is_fifo()


def _spool_python_data(data: Any, cache: Path) -> str:
    """Keep texts, rows, a table or a dict of splits as a file, and return its name."""
    if isinstance(data, Mapping) and "train" in data:
        return _spool(partial(write_splits, data), cache, "texts.zip")
    return _spool(partial(write_rows, data), cache, "texts.jsonl")


def _make_local(name: str, cache: Path) -> str:
    """Return the name of a copy of an address, standard input or a pipe, and any other as it is."""
    if is_address(name):
        return mirror_address(name, cache)
    if name == STANDARD_INPUT:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("`-` reads standard input, and nothing is piped into it.")
        return _spool(lambda file: shutil.copyfileobj(sys.stdin.buffer, file), cache, "stdin")
    if _is_pipe(name):
        with Path(name).open("rb") as pipe:
            return _spool(lambda file: shutil.copyfileobj(pipe, file), cache, "pipe")
    return name


def _spool(write: Callable[[IO[bytes]], None], cache: Path, name: str) -> str:
    """Keep what `write` writes in a folder that is named after its hash, and return its path."""
    inputs = cache / "inputs"
    if inputs.is_dir() and not os.access(inputs, os.W_OK):
        # A read-only cache serves if it holds this text already, which takes a copy to find out.
        place = Path(tempfile.gettempdir())
    else:
        place = make_cache_folder(inputs)
    with tempfile.TemporaryDirectory(suffix=PARTIAL, prefix=".", dir=place) as scratch:
        fresh = Path(scratch, name)
        with _explaining_a_full_disk(place), fresh.open("wb") as file:
            write(file)
        digest = file_sha256(fresh)
        kept = inputs / digest[:KEY_LENGTH] / name
        if not kept.is_file() or file_sha256(kept) != digest:
            make_cache_folder(kept.parent)
            fresh.replace(kept)
        return str(kept)


@contextmanager
def _explaining_a_full_disk(place: Path) -> Iterator[None]:
    """Word a lack of room for the user. Any other error may come from their own iterable."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        with writing(place, MOVE_THE_CACHE):
            raise
