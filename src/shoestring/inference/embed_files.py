"""Embedding files and folders, which may hold more texts and vectors than memory does."""

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

import numpy as np

from shoestring.inference.embed import Embedder, Losses
from shoestring.readers.sources import SAMPLE, find_files
from shoestring.settings.request import Request
from shoestring.tables.texts import Text, stream_texts
from shoestring.utils.console import Meter
from shoestring.utils.csv_output import to_csv
from shoestring.utils.files import new_file, writing

Item = TypeVar("Item")

# The most that is sorted by length together.
_WINDOW_ROWS = 8192
_WINDOW_BYTES = 2_000_000
_DTYPE = np.dtype("<f4")
_INDEX_COLUMNS = ("file", "row", "id")


class Outputs(NamedTuple):
    """The new files for the vectors, and for the index that says which row each is of."""

    vectors: Path
    index_file: Path


class Embedded(NamedTuple):
    """The vectors, and the numbers of rows that were cut short, empty or not wholly spelt."""

    vectors: np.ndarray
    cut: int
    empty: int
    unspelt: int


def embed_files(embedder: Embedder, request: Request, out: Outputs | None) -> Embedded:
    """Embed each row of the request's files, into `out` if it is given.

    All rows are encoded first, into a scratch file, so that a bad one costs no model time.
    """
    folder = out.vectors.parent if out else Path(tempfile.gettempdir())
    with (
        writing(out.vectors if out else folder),
        tempfile.TemporaryFile(dir=folder) as ids,
        tempfile.TemporaryFile(dir=folder) as index,
    ):
        with embedder.counting_losses() as losses:
            count = _spool(_read_corpus(request), embedder, losses, ids, index)
        blocks = _embed_spooled(embedder, ids)
        vectors = _save(out, blocks, count, index) if out else np.concatenate(list(blocks))
    return Embedded(vectors, losses.cut.count, losses.empty.count, losses.spelling.unspelt.count)


def _read_corpus(request: Request) -> Iterator[Text]:
    """Yield the texts. In a folder, as in training, each file of plain text is one."""
    names = request.settings.corpus
    is_folder = any(name == SAMPLE or Path(name).is_dir() for name in names)
    if is_folder:
        request = request.suggest({"data.example": "file"}, "data")
    files = list(find_files(names))
    return stream_texts(files, request.settings, may_skip_files=is_folder)


def _spool(
    texts: Iterable[Text], embedder: Embedder, losses: Losses, ids: IO[bytes], index: IO[bytes]
) -> int:
    """Write a line of ids and a line of the index for each text, and return their number."""
    rows = Counter[str]()  # so far, in each file
    index.write(to_csv(_INDEX_COLUMNS, []).encode("utf-8-sig"))
    for window in _split_into_windows(texts, lambda each: len(each.text)):
        for row in embedder.encode(window, losses):
            ids.write(json.dumps(row, separators=(",", ":")).encode() + b"\n")
        for text in window:
            file = text.place.file
            rows[file] += 1
            entry = {"file": file, "row": rows[file], "id": text.id}
            index.write(to_csv(_INDEX_COLUMNS, [entry], header=False).encode(errors="replace"))
    return rows.total()


def _embed_spooled(embedder: Embedder, scratch: IO[bytes]) -> Iterator[np.ndarray]:
    """Yield blocks of vectors for the lines of ids that `_spool` has just written."""
    meter = Meter("Embedding", scratch.tell())
    scratch.seek(0)
    for lines in _split_into_windows(scratch, len):
        yield embedder([json.loads(line) for line in lines])
        meter.advance(sum(map(len, lines)))


def _split_into_windows(
    items: Iterable[Item], size_of: Callable[[Item], int]
) -> Iterator[list[Item]]:
    """Yield the items in lists of a bounded number and size."""
    window: list[Item] = []
    size = 0
    for item in items:
        if len(window) == _WINDOW_ROWS or size > _WINDOW_BYTES:
            yield window
            window = []
            size = 0
        window.append(item)
        size += size_of(item)
    yield window


def _save(out: Outputs, blocks: Iterator[np.ndarray], count: int, index: IO[bytes]) -> np.ndarray:
    """Write `count` vectors block by block, and their index. Return them mapped into memory."""
    first = next(blocks)
    header = {"descr": _DTYPE.str, "fortran_order": False, "shape": (count, first.shape[1])}
    with new_file(out.index_file) as index_file, new_file(out.vectors) as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(block.astype(_DTYPE).tobytes() for block in chain([first], blocks))
        index.seek(0)
        shutil.copyfileobj(index, index_file)
    return np.load(out.vectors, mmap_mode="r")
