"""What a corpus is made of: sources, each with its files, prepared folders and Hub datasets."""

import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shoestring.data.token_store import MANIFEST, TokenStore, is_token_store, read_manifest
from shoestring.errors import InputError
from shoestring.readers.context import Reading, UnclearError, UnreadableError
from shoestring.readers.files import read_documents
from shoestring.readers.hub_datasets import SHARD_COUNTS, Cursor, Dataset
from shoestring.readers.kinds import is_packed, kind_by_name
from shoestring.readers.records import Document
from shoestring.readers.sources import HUB, absolute, find_files
from shoestring.readers.splits import by_split
from shoestring.settings.schema import DataSettings
from shoestring.utils.hashing import file_sha256, golden_ratio_sequence
from shoestring.utils.units import listed

log = logging.getLogger(__name__)

_DATASET_CARD = re.compile(r"(?i)(readme|licen[cs]e|citation)(\.\w+)?")
_TABLE_KINDS = ("json", "table", "columnar", "sheet")
_PACKING = 3  # the usual ratio of text to its compressed size
_FEWEST_FILES = 32  # that a part of a huge corpus is drawn from


@dataclass(frozen=True)
class Part:
    """A file, a prepared folder or a Hub dataset."""

    place: Path | Dataset
    is_named: bool  # by the user, rather than found in a folder
    share: float = 1.0  # of its documents to keep
    most_bytes: int | None = None  # of a dataset, whose size is not known
    inner: str = ""  # the part of its name that may tell its split
    is_training: bool = False
    is_among_tables: bool = False  # in a folder that is mostly tables, as opposed to a repository

    def stored_bytes(self) -> int:
        """Return its size on the disk, which is 0 for a dataset."""
        if isinstance(self.place, Dataset):
            return 0
        return self.place.stat().st_size

    def estimate_bytes(self) -> float:
        """Return how much text it may hold, which is infinite for a dataset."""
        if isinstance(self.place, Dataset):
            return math.inf
        if self.place.is_dir():
            return TokenStore(self.place).train.bytes
        if is_packed(self.place.name):
            return self.stored_bytes() * _PACKING
        return self.stored_bytes()

    def describe_content(self) -> object:
        """Return all that decides the text that it gives, for the cache's key."""
        if isinstance(self.place, Dataset):
            return self.place.describe_content(self.most_bytes)
        file = self.place / MANIFEST if self.place.is_dir() else self.place
        try:
            digest = file_sha256(file)
        except PermissionError:
            raise InputError(f"Cannot read {self.place}. Change its permissions.") from None
        name = str(self.place.absolute())
        return name, digest, self.share, self.is_named, self.is_training, self.is_among_tables

    def read_documents(
        self, reading: Reading, cursor: Cursor, checkpoint: Callable[[], None]
    ) -> Iterator[Document]:
        """Yield all its documents. Only a dataset, which can resume, uses the cursor."""
        if isinstance(self.place, Dataset):
            return self.place.read_documents(reading, self.most_bytes, cursor, checkpoint)
        if self.place.is_dir():
            return TokenStore(self.place).texts()
        return self._read_file(self.place, reading)

    def _read_file(self, file: Path, reading: Reading) -> Iterator[Document]:
        """Yield a file's documents. If the user did not name it, a bad file may be skipped."""
        tolerated: tuple[type[InputError], ...] = (UnreadableError, UnclearError)
        if self.is_named:
            tolerated = ()
        elif self.is_among_tables:
            tolerated = (UnreadableError,)
        reading.is_training = self.is_training
        with reading.skipping(tolerated):
            yield from read_documents(file, reading)


@dataclass(frozen=True)
class Source:
    """Text that has one weight in a mixture: what one name stands for, or all names together."""

    name: str
    parts: list[Part]
    files_left_out: int = 0  # since the budget does not need them

    def estimate_bytes(self) -> float:
        """Return how much text it may hold."""
        return sum(part.estimate_bytes() for part in self.parts)

    def has_unread_text(self, dropped: Mapping[str, int]) -> bool:
        """Tell whether it holds more text than was read, given what the reading `dropped`."""
        if self.files_left_out or any(part.share < 1 for part in self.parts):
            return True
        were_shards_left = any(reason in dropped for reason in SHARD_COUNTS)
        return were_shards_left and any(part.most_bytes for part in self.parts)

    def limit_to(self, size: int) -> "Source":
        """Return some of its files, and some of their documents, that hold about `size` bytes."""
        files = [part for part in self.parts if isinstance(part.place, Path)]
        datasets = [part for part in self.parts if isinstance(part.place, Dataset)]
        chosen: list[int] = []
        held = 0.0
        for index in sorted(range(len(files)), key=golden_ratio_sequence):
            if held >= size and len(chosen) >= _FEWEST_FILES:
                break
            chosen.append(index)
            held += files[index].estimate_bytes()
        share = min(1.0, size / max(1.0, held))
        parts = [replace(files[index], share=share) for index in sorted(chosen)]
        parts += [Part(part.place, is_named=True, most_bytes=size) for part in datasets]
        return Source(self.name, parts, len(files) - len(chosen))


def find_sources(
    names: Sequence[str],
    data: DataSettings,
    apart: bool,
    without: Sequence[Source] = (),
    sample_only: bool = False,
) -> list[Source]:
    """Return a source for each name if they are kept `apart`, and otherwise one for them all.

    No file comes twice in a source, and none that is in the held-out sources `without`.
    """
    if not names:
        return []
    taken = {_identify(part) for source in without for part in source.parts}
    groups = [[name] for name in names] if apart else [list(names)]
    sources = []
    for group in groups:
        found = [part for name in group for part in _find_parts(name, data, sample_only)]
        distinct = {_identify(part): part for part in found}
        parts = [part for identity, part in distinct.items() if identity not in taken]
        if not parts:
            raise InputError(
                f"--valid names all of {', '.join(group)}. Name other text, or leave --valid out "
                "to have some held out."
            )
        sources.append(Source(", ".join(group), parts))
    return sources


def set_splits_aside(source: Source, rules: int) -> tuple[Source, list[Part]]:
    """Return a source without the files named as a held-out split, and its validation files.

    `rules` is `data.rules`.
    """
    groups = by_split({part: part.inner for part in source.parts}, rules)
    cards = []
    if groups["train"]:
        found = [part for part in groups[None] if not part.is_named]
        cards = [part for part in found if _DATASET_CARD.fullmatch(part.inner)]
    if cards:
        log.info(f"Not reading what describes the splits: {listed(card.inner for card in cards)}.")
    held_out = {*groups["valid"], *groups["test"], *cards}
    kept = [replace(part, is_training=True) for part in source.parts if part not in held_out]
    if not kept and all(part.is_named for part in held_out):
        log.warning(f"Training on {source.name}, although it is named as held-out text.")
        return source, []
    if not kept:
        raise InputError(f"{source.name} has only test and validation splits. Name other text.")
    if groups["test"]:
        files = listed(part.inner for part in groups["test"])
        log.warning(f"Kept out of training, as the test split: {files}.")
    return replace(source, parts=kept), groups["valid"]


def shorten_names(sources: Sequence[Source]) -> list[str]:
    """Return as much of the end of each source's path as tells it from the others."""
    paths = [absolute(source.name).split(os.sep) for source in sources]  # noqa: PTH206
    for count in range(1, max(map(len, paths)) + 1):
        names = ["/".join(path[-count:]) for path in paths]
        if len(set(names)) == len(names) and not any(name.startswith("*") for name in names):
            return names
    return [f"{number}: {path[-1]}" for number, path in enumerate(paths, 1)]


def _find_parts(name: str, data: DataSettings, sample_only: bool) -> list[Part]:
    """Return the dataset, the prepared folder or the files that a name stands for."""
    if name.startswith(HUB):
        return [Part(Dataset.find(name, data.cache, sample_only), is_named=True)]
    if is_token_store(Path(name)):
        read_manifest(Path(name))  # refuses a damaged one, before anything hashes it
        return [Part(Path(name), is_named=True)]
    files = find_files([name], data.discovery)
    sizes = {file: file.stat().st_size for file in files}
    table_bytes = sum(sizes[file] for file in files if kind_by_name(file.name) in _TABLE_KINDS)
    is_mostly_tables = table_bytes > sum(sizes.values()) / 2
    return [
        Part(file, is_named=file == Path(name), inner=inner, is_among_tables=is_mostly_tables)
        for file, inner in files.items()
    ]


def _identify(part: Part) -> Path | str:
    """Return what is equal for two parts that are the same file or dataset."""
    if isinstance(part.place, Dataset):
        return part.place.name
    return part.place.resolve()
