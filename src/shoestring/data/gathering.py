"""Reading all the sources of a corpus into one cached text store, resumably and on every core."""

import logging
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any

from shoestring.data.cache import load_or_write, locate_entry
from shoestring.data.journal import Journal
from shoestring.data.sources import Part, Source, shorten_names
from shoestring.data.text_store import (
    FILES,
    Passages,
    TextStore,
    Tokenized,
    append_document,
    append_store,
    seal_text_store,
)
from shoestring.data.workers import Workers
from shoestring.errors import InputError
from shoestring.readers.context import Reading
from shoestring.readers.hub_datasets import Cursor
from shoestring.readers.records import Document
from shoestring.settings.schema import DataSettings
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.console import Meter
from shoestring.utils.cores import usable_cores
from shoestring.utils.hashing import golden_ratio_sequence
from shoestring.utils.units import counted, format_count

log = logging.getLogger(__name__)

# Raise it when the same files give other documents. Tokens are keyed by the text, and so stay.
_READERS_VERSION = 2
_GROUP_BYTES = 2**21  # small files go to a worker together

Parts = Sequence[tuple[int, Part]]  # each with the number of its source


def gather_texts(
    sources: Sequence[Source], data: DataSettings, tokenizer: Tokenizer | None, workers: Workers
) -> TextStore:
    """Return the documents of the sources as a text store, reading them unless they are cached.

    `tokenizer` is the one that made any rows of ids.
    """
    with ThreadPoolExecutor(usable_cores(), "hashing") as threads:
        contents = [
            (list(threads.map(Part.describe_content, source.parts)), source.files_left_out)
            for source in sources
        ]
    how = data.text_field, data.encoding, data.header, data.separator, data.discovery, data.rules
    tools = tokenizer and tokenizer.identity, find_spec("markitdown") is not None
    folder = locate_entry(data, "texts", contents, how, tools, _READERS_VERSION)
    return load_or_write(
        folder, TextStore, lambda fresh: _write_store(fresh, sources, data, tokenizer, workers)
    )


def say_what_was_read(sources: Sequence[Source], store: TextStore, purpose: str = "") -> None:
    """Log the size of a store, and what the readers guessed and dropped."""
    files = counted(sum(len(source.parts) for source in sources), "file")
    documents = counted(len(store.documents), "document")
    log.info(f"Read {files}{purpose}: {documents}, {format_count(store.documents.size)} bytes.")
    for notice in store.notices:
        log.warning(notice)
    losses = [f"{count:,} {why}" for why, count in store.dropped.items() if "budget" not in why]
    if losses:
        log.warning(f"Dropped: {', '.join(losses)}.")


def split_by_source(sources: Sequence[Source], store: TextStore) -> dict[str, Passages]:
    """Return the documents of each source, under a short name for it."""
    return dict(zip(shorten_names(sources), store.sources, strict=True))


@dataclass
class _Progress:
    """How far the reading has come, which is all that it needs to resume."""

    reading: Reading
    counts: list[int]  # of the documents kept, by source
    seen: int = 0  # documents, kept or not
    parts: int = 0  # that are finished
    cursor: Cursor = field(default_factory=dict)  # within a dataset

    @classmethod
    def restore(cls, state: dict[str, Any], data: DataSettings) -> "_Progress":
        """Return the progress that `save` left in a journal."""
        reading = Reading(data, Counter(state["dropped"]), state["notes"])
        return cls(reading, state["counts"], state["seen"], state["parts"], state["cursor"])

    def save(self, journal: Journal) -> None:
        """Note in the journal that the reading could resume here."""
        state = {
            "parts": self.parts,
            "cursor": self.cursor,
            "counts": self.counts,
            "seen": self.seen,
            "dropped": self.reading.dropped,
            "notes": self.reading.notes,
        }
        journal.note(state)


def _write_store(
    folder: Path,
    sources: Sequence[Source],
    data: DataSettings,
    tokenizer: Tokenizer | None,
    workers: Workers,
) -> None:
    """Read the sources into a text store in `folder`, going on from any earlier attempt."""
    parts = [(number, part) for number, source in enumerate(sources) for part in source.parts]
    scratch = folder / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    with Journal(folder, FILES) as journal:
        progress = _Progress(Reading(data), counts=[0] * len(sources))
        if journal.state:
            progress = _Progress.restore(journal.state, data)
        sizes = [part.stored_bytes() for _, part in parts]
        progress.reading.meter = Meter("Reading", sum(sizes), sum(sizes[: progress.parts]))
        rest = parts[progress.parts :]
        groups = _group_files(rest)
        if len(groups) > 1:
            workers.start(sum(part.estimate_bytes() for _, part in rest))
        if len(groups) > 1 and len(workers):
            with workers.closed_on_error():  # before the files that they write are removed
                _append_in_parallel(journal, groups, progress, tokenizer, workers, scratch)
        else:
            _append_parts(journal, rest, progress, tokenizer, partial(progress.save, journal))
    reading = progress.reading
    for source, count in zip(sources, progress.counts, strict=True):
        if not count:
            why = " ".join(reading.notices())
            raise InputError(f"{source.name} is empty. Name files that hold text. {why}".strip())
    reading.dropped["files_beyond_budget"] = sum(source.files_left_out for source in sources)
    seal_text_store(folder, progress.counts, reading.dropped, reading.notices())


def _append_parts(
    journal: Journal,
    parts: Parts,
    progress: _Progress,
    tokenizer: Tokenizer | None,
    checkpoint: Callable[[], None] = lambda: None,
) -> None:
    """Append the documents that are drawn from the parts, and call `checkpoint` after each part."""
    reading = progress.reading
    for source, part in parts:
        for document in part.read_documents(reading, progress.cursor, checkpoint):
            is_drawn = golden_ratio_sequence(progress.seen) < part.share
            progress.seen += 1
            if not is_drawn:
                reading.dropped["beyond_budget"] += 1
                continue
            text = _to_text(document, part, tokenizer)
            if text and not text.isspace():
                append_document(journal, text)
                progress.counts[source] += 1
            else:
                reading.dropped["empty"] += 1
        progress.parts += 1
        progress.cursor = {}
        checkpoint()


def _append_in_parallel(
    journal: Journal,
    groups: Sequence[Parts],
    progress: _Progress,
    tokenizer: Tokenizer | None,
    workers: Workers,
    scratch: Path,
) -> None:
    """Have workers read each group into a store of its own, and append those in order."""
    data = progress.reading.settings
    counts = [0] * len(groups)
    if any(part.share < 1 for group in groups for _, part in group):
        # Whether a document is drawn depends on how many came before it.
        counts = _count_in_parallel(groups, data, workers)
    seen_before = list(accumulate(counts[:-1], initial=progress.seen))
    starts = (_Progress(Reading(data), [0] * len(progress.counts), seen) for seen in seen_before)
    scratch.mkdir(exist_ok=True)
    stores = workers.map(partial(_read_group, scratch, tokenizer), zip(groups, starts, strict=True))
    for (store, found), seen, group in zip(stores, seen_before, groups, strict=True):
        append_store(journal, store)
        shutil.rmtree(store)
        progress.reading.merge(found.reading)
        for source, count in enumerate(found.counts):
            progress.counts[source] += count
        progress.seen += found.seen - seen
        progress.parts += found.parts
        progress.save(journal)
        progress.reading.meter.advance(_sum_stored_bytes(group))
    shutil.rmtree(scratch)


def _group_files(parts: Parts) -> list[Parts]:
    """Group neighbouring files into tasks for workers. With a dataset among them, all is one."""
    if not all(isinstance(part.place, Path) for _, part in parts):
        return [parts]
    groups = []
    first = 0
    size = 0.0
    for end, (_, part) in enumerate(parts, 1):
        size += part.estimate_bytes()
        if size >= _GROUP_BYTES or end == len(parts):
            groups.append(parts[first:end])
            first = end
            size = 0
    return groups


def _sum_stored_bytes(parts: Parts) -> int:
    return sum(part.stored_bytes() for _, part in parts)


def _count_in_parallel(groups: Sequence[Parts], data: DataSettings, workers: Workers) -> list[int]:
    """Return how many documents each group holds."""
    meter = Meter("Counting documents", sum(_sum_stored_bytes(group) for group in groups))
    counts = []
    found = workers.map(partial(_count_documents, data), groups)
    for group, count in zip(groups, found, strict=True):
        counts.append(count)
        meter.advance(_sum_stored_bytes(group))
    return counts


def _count_documents(data: DataSettings, parts: Parts) -> int:
    count = 0
    for _, part in parts:
        documents = part.read_documents(Reading(data), cursor={}, checkpoint=lambda: None)
        count += sum(1 for _ in documents)
    return count


def _read_group(
    scratch: Path, tokenizer: Tokenizer | None, task: tuple[Parts, _Progress]
) -> tuple[Path, _Progress]:
    """In a worker, read a group into a new folder under `scratch`, and return it and the counts."""
    parts, progress = task
    folder = Path(tempfile.mkdtemp(dir=scratch))
    with Journal(folder, FILES) as journal:
        _append_parts(journal, parts, progress, tokenizer)
    return folder, progress


def _to_text(document: Document, part: Part, tokenizer: Tokenizer | None) -> str:
    """Return a document's text. One that came as ids is decoded, and keeps them."""
    if isinstance(document, str):
        return document
    if tokenizer is None:
        raise InputError(
            f"{part.place} holds token ids. Name the tokenizer that made them: "
            "--set data.tokenizer=FILE, FOLDER or HUB-NAME."
        )
    if min(document) < 0 or max(document) >= tokenizer.size:
        raise InputError(
            f"{part.place} holds ids from {min(document)} to {max(document)}, and the tokenizer "
            f"has {tokenizer.size} entries. Set data.tokenizer to the one that made them."
        )
    ids = tokenizer.without_framing(document)
    return Tokenized(tokenizer.decode(ids), ids)
