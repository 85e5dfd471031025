"""Reading everything that a user named into one cached text store."""

import logging
import math
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any

from shoestring.data.cache import Journal, cached, entry
from shoestring.data.split import turn
from shoestring.data.text_store import (
    FILES,
    TextStore,
    Tokenized,
    append_document,
    append_store,
    seal_text_store,
)
from shoestring.data.token_store import MANIFEST, TokenStore, is_token_store, read_manifest
from shoestring.data.workers import Workers, usable_cores
from shoestring.errors import InputError
from shoestring.readers.context import Reading, UnclearError, UnreadableError
from shoestring.readers.fields import Document
from shoestring.readers.files import read_file
from shoestring.readers.hub_datasets import SHARD_COUNTS, Dataset
from shoestring.readers.kinds import is_packed, kind_by_name
from shoestring.readers.selection import by_split, listed
from shoestring.readers.sources import HUB, absolute, find_files
from shoestring.settings.schema import DataSettings
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.console import Meter
from shoestring.utils.files import file_sha256
from shoestring.utils.units import counted, format_count

log = logging.getLogger(__name__)

_CARD = re.compile(r"(?i)(readme|licen[cs]e|citation)(\.\w+)?")
_PACKING = 3  # the usual ratio of text to its compressed size
_FEWEST_FILES = 32  # that a part of a huge corpus is drawn from
_GROUP_BYTES = 2**21  # small files go to a worker together


@dataclass(frozen=True)
class Part:
    """A file, a prepared folder or a Hub dataset."""

    place: Path | Dataset
    named: bool  # by the user, rather than found in a folder
    share: float = 1.0  # of its documents to keep
    most_bytes: int | None = None  # of a dataset, whose size is not known
    inner: str = ""  # the part of its name that may tell its split
    is_training: bool = False
    is_data: bool = False  # in a folder that is mostly tables, as opposed to a repository

    def stored_bytes(self) -> int:
        return self.place.stat().st_size if isinstance(self.place, Path) else 0

    def likely_bytes(self) -> float:
        if isinstance(self.place, Dataset):
            return math.inf
        if self.place.is_dir():
            return TokenStore(self.place).train.bytes
        return self.stored_bytes() * (_PACKING if is_packed(self.place.name) else 1)

    def content(self) -> object:
        if isinstance(self.place, Dataset):
            return self.place.content(self.most_bytes)
        try:
            digest = file_sha256(self.place / MANIFEST if self.place.is_dir() else self.place)
        except PermissionError:
            raise InputError(f"Cannot read {self.place}. Change its permissions.") from None
        return (
            str(self.place.absolute()),
            digest,
            self.share,
            self.named,
            self.is_training,
            self.is_data,
        )

    def documents(
        self, reading: Reading, cursor: dict[str, Any], checkpoint: Callable[[], None]
    ) -> Iterator[Document]:
        if isinstance(self.place, Dataset):
            return self.place.documents(reading, self.most_bytes, cursor, checkpoint)
        if self.place.is_dir():
            return TokenStore(self.place).texts()
        return self._of_file(self.place, reading)

    def _of_file(self, file: Path, reading: Reading) -> Iterator[Document]:
        tolerated = UnreadableError if self.is_data else (UnreadableError, UnclearError)
        reading.is_training = self.is_training
        with reading.skipping(() if self.named else tolerated):
            yield from read_file(file, reading)


@dataclass(frozen=True)
class Source:
    name: str
    parts: list[Part]
    left_out: int = 0  # files

    def likely_bytes(self) -> float:
        return sum(part.likely_bytes() for part in self.parts)

    def has_more(self, dropped: Mapping[str, int]) -> bool:
        """Than was read, given what reading it `dropped`."""
        is_cut = any(why in dropped for why in SHARD_COUNTS)
        return bool(self.left_out) or any(
            part.share < 1 or (part.most_bytes and is_cut) for part in self.parts
        )

    def limited(self, size: int) -> "Source":
        """Some of its files, and some of their documents, that hold about `size` bytes."""
        streams = [Part(p.place, True, 1, size) for p in self.parts if isinstance(p.place, Dataset)]
        files = [part for part in self.parts if isinstance(part.place, Path)]
        chosen: list[int] = []
        held = 0.0
        for index in sorted(range(len(files)), key=turn):
            if held >= size and len(chosen) >= _FEWEST_FILES:
                break
            chosen.append(index)
            held += files[index].likely_bytes()
        share = min(1.0, size / max(1.0, held))
        parts = [replace(files[index], share=share) for index in sorted(chosen)]
        return Source(self.name, parts + streams, len(files) - len(chosen))


def locate(
    names: Sequence[str],
    apart: bool,
    data: DataSettings,
    without: Sequence[Source] = (),
    sample_only: bool = False,
) -> list[Source]:
    """A source for each name if they are kept `apart`, else one for all. No file comes twice."""
    if not names:
        return []
    taken = {_key(part) for source in without for part in source.parts}
    groups = [[name] for name in names] if apart else [list(names)]
    sources = []
    for group in groups:
        found = {_key(part): part for name in group for part in _parts(name, data, sample_only)}
        parts = [part for key, part in found.items() if key not in taken]
        if not parts:
            raise InputError(
                f"--valid names all of {', '.join(group)}. Name other text, or leave --valid out "
                "to have some held out."
            )
        sources.append(Source(", ".join(group), parts))
    return sources


def for_training(source: Source, rules: int) -> tuple[Source, list[Part]]:
    """Without the files that are named as a test or a validation split. Also returns the second."""
    groups = by_split({part: part.inner for part in source.parts}, rules)
    cards = [part for part in groups[None] if groups["train"] and _CARD.fullmatch(part.inner)]
    if cards := [part for part in cards if not part.named]:
        log.info(f"Not reading what describes the splits: {listed(p.inner for p in cards)}.")
    held_out = {*groups["valid"], *groups["test"], *cards}
    kept = [replace(part, is_training=True) for part in source.parts if part not in held_out]
    if not kept and all(part.named for part in held_out):
        log.warning(f"Training on {source.name}, although it is named as held-out text.")
        return source, []
    if not kept:
        raise InputError(f"{source.name} has only test and validation splits. Name other text.")
    if groups["test"]:
        files = listed(part.inner for part in groups["test"])
        log.warning(f"Kept out of training, as the test split: {files}.")
    return replace(source, parts=kept), groups["valid"]


def say_what_was_read(sources: Sequence[Source], store: TextStore, purpose: str = "") -> None:
    parts, texts = sum(len(source.parts) for source in sources), store.documents
    size = f"{counted(len(texts), 'document')}, {format_count(texts.size)} bytes"
    log.info(f"Read {counted(parts, 'file')}{purpose}: {size}.")
    for notice in store.notices:
        log.warning(notice)
    if losses := [f"{n:,} {why}" for why, n in store.dropped.items() if "budget" not in why]:
        log.warning(f"Dropped: {', '.join(losses)}.")


def short_names(sources: Sequence[Source]) -> list[str]:
    """As much of the end of each path as tells it from the others."""
    paths = [absolute(source.name).split(os.sep) for source in sources]  # noqa: PTH206
    for count in range(1, max(map(len, paths)) + 1):
        names = ["/".join(path[-count:]) for path in paths]
        if len(set(names)) == len(names) and not any(name.startswith("*") for name in names):
            return names
    return [f"{number}: {path[-1]}" for number, path in enumerate(paths, 1)]


def gather(
    sources: Sequence[Source], data: DataSettings, tokenizer: Tokenizer | None, workers: Workers
) -> TextStore:
    """`tokenizer` is the one that made any rows of ids."""
    with ThreadPoolExecutor(usable_cores(), "hashing") as threads:
        contents = [([*threads.map(Part.content, s.parts)], s.left_out) for s in sources]
    how = data.text_field, data.encoding, data.header, data.separator, data.discovery, data.rules
    tools = tokenizer and tokenizer.identity, find_spec("markitdown") is not None
    folder = entry(data, "texts", contents, how, tools)
    return cached(folder, TextStore, lambda fresh: _read(fresh, sources, data, tokenizer, workers))


Parts = Sequence[tuple[int, Part]]  # each with the number of its source


@dataclass
class _Progress:
    reading: Reading
    counts: list[int]  # of the documents kept, by source
    seen: int = 0  # documents, kept or not
    parts: int = 0
    cursor: dict[str, Any] = field(default_factory=dict)  # within a dataset

    def note(self, journal: Journal) -> None:
        state = {name: getattr(self, name) for name in ("parts", "cursor", "counts", "seen")}
        journal.note(state | {"dropped": self.reading.dropped, "notes": self.reading.notes})


def _read(
    folder: Path,
    sources: Sequence[Source],
    data: DataSettings,
    tokenizer: Tokenizer | None,
    workers: Workers,
) -> None:
    parts = [(index, part) for index, source in enumerate(sources) for part in source.parts]
    scratch = folder / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    with Journal(folder, FILES) as journal:
        start: dict[str, Any] = {"parts": 0, "counts": [0] * len(sources)} | journal.state
        sizes, rest = [part.stored_bytes() for _, part in parts], parts[start["parts"] :]
        meter = Meter("Reading", sum(sizes), sum(sizes[: start["parts"]]))
        reading = Reading(data, Counter(start.pop("dropped", {})), start.pop("notes", {}), meter)
        progress = _Progress(reading, **start)
        are_files = all(isinstance(part.place, Path) for _, part in rest)
        if len(groups := [*_groups(rest)] if are_files else []) > 1:
            workers.start(sum(part.likely_bytes() for _, part in rest))
        if len(groups) > 1 and len(workers):
            with workers.closed_on_error():  # before the files that they write are removed
                _append_at_once(journal, groups, progress, tokenizer, workers, scratch)
        else:
            _append(journal, rest, progress, tokenizer, partial(progress.note, journal))
    for source, count in zip(sources, progress.counts, strict=True):
        if not count:
            why = " ".join(reading.notices())
            raise InputError(f"{source.name} is empty. Name files that hold text. {why}".strip())
    reading.dropped["files_beyond_budget"] = sum(source.left_out for source in sources)
    seal_text_store(folder, progress.counts, reading.dropped, reading.notices())


def _append(
    journal: Journal,
    parts: Parts,
    progress: _Progress,
    tokenizer: Tokenizer | None,
    checkpoint: Callable[[], None] = lambda: None,
) -> None:
    reading = progress.reading
    for index, part in parts:
        for document in part.documents(reading, progress.cursor, checkpoint):
            is_drawn = turn(progress.seen) < part.share
            progress.seen += 1
            if not is_drawn:
                reading.dropped["beyond_budget"] += 1
            elif (text := _as_text(document, part, tokenizer)) and not text.isspace():
                append_document(journal, text)
                progress.counts[index] += 1
            else:
                reading.dropped["empty"] += 1
        progress.parts, progress.cursor = progress.parts + 1, {}
        checkpoint()


def _append_at_once(
    journal: Journal,
    groups: Sequence[Parts],
    progress: _Progress,
    tokenizer: Tokenizer | None,
    workers: Workers,
    scratch: Path,
) -> None:
    """Workers read each group into a store of its own, and those are joined in order."""
    data, sources = progress.reading.settings, len(progress.counts)
    sizes = [sum(part.stored_bytes() for _, part in group) for group in groups]
    counts = [0] * len(groups)
    if any(part.share < 1 for group in groups for _, part in group):
        # Whether a document is drawn depends on how many came before it.
        meter = Meter("Counting documents", sum(sizes))
        for number, count in enumerate(workers.map(partial(_count, data), groups)):
            counts[number] = count
            meter.advance(sizes[number])
    firsts = [*accumulate(counts[:-1], initial=progress.seen)]
    starts = (_Progress(Reading(data), [0] * sources, first) for first in firsts)
    scratch.mkdir(exist_ok=True)
    stores = workers.map(partial(_read_apart, scratch, tokenizer), zip(groups, starts, strict=True))
    for (store, found), first, size in zip(stores, firsts, sizes, strict=True):
        append_store(journal, store)
        shutil.rmtree(store)
        progress.reading.add(found.reading)
        progress.counts = [sum(both) for both in zip(progress.counts, found.counts, strict=True)]
        progress.seen += found.seen - first
        progress.parts += found.parts
        progress.note(journal)
        progress.reading.meter.advance(size)
    shutil.rmtree(scratch)


def _groups(parts: Parts) -> Iterator[Parts]:
    first, size = 0, 0.0
    for last, (_, part) in enumerate(parts, 1):
        size += part.likely_bytes()
        if size >= _GROUP_BYTES or last == len(parts):
            yield parts[first:last]
            first, size = last, 0


def _count(data: DataSettings, parts: Parts) -> int:
    return sum(1 for _, part in parts for _ in part.documents(Reading(data), {}, lambda: None))


def _read_apart(
    scratch: Path, tokenizer: Tokenizer | None, task: tuple[Parts, _Progress]
) -> tuple[Path, _Progress]:
    (parts, progress), folder = task, Path(tempfile.mkdtemp(dir=scratch))
    with Journal(folder, FILES) as journal:
        _append(journal, parts, progress, tokenizer)
    return folder, progress


def _as_text(document: Document, part: Part, tokenizer: Tokenizer | None) -> str:
    if isinstance(document, str):
        return document
    if tokenizer is None:
        raise InputError(
            f"{part.place} holds token ids. Name the tokenizer that made them: "
            "--set data.tokenizer=FILE, FOLDER or HUB-NAME."
        )
    if not 0 <= min(document) <= max(document) < tokenizer.size:
        raise InputError(
            f"{part.place} holds ids from {min(document)} to {max(document)}, and the tokenizer "
            f"has {tokenizer.size} entries. Set data.tokenizer to the one that made them."
        )
    ids = tokenizer.without_framing(document)
    return Tokenized(tokenizer.decode(ids), ids)


def _parts(name: str, data: DataSettings, sample_only: bool) -> list[Part]:
    if name.startswith(HUB):
        return [Part(Dataset.find(name, data.cache, sample_only), True)]
    if is_token_store(Path(name)):
        read_manifest(Path(name))  # refuses a damaged one, before anything hashes it
        return [Part(Path(name), True)]
    files, sizes = find_files([name], data.discovery), Counter[bool]()
    for file in files:
        sizes[kind_by_name(file.name) in ("json", "table", "columnar", "sheet")] += (
            file.stat().st_size
        )
    is_data = sizes[True] > sizes[False]
    return [Part(f, f == Path(name), inner=inner, is_data=is_data) for f, inner in files.items()]


def _key(part: Part) -> Path | str:
    return part.place.resolve() if isinstance(part.place, Path) else part.place.name
