"""Hugging Face datasets, streamed: hf:NAME, hf:NAME:CONFIG or hf:NAME:CONFIG:SPLIT."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from shoestring.data.split import turn
from shoestring.errors import InputError, ShoestringError
from shoestring.readers.context import Damage, Reading, Record
from shoestring.readers.fields import Document, documents_in, find_field
from shoestring.readers.sources import HUB
from shoestring.utils.files import (
    NO_ROOM,
    cache_root,
    file_sha256,
    fingerprint,
    read_json,
    write_json,
)
from shoestring.utils.plugins import require

log = logging.getLogger(__name__)

SHARD_COUNTS = _UNREAD, _CUT = "shards_beyond_budget", "shards_cut_by_budget"
_SAMPLED_SHARDS = 64
_PATIENCE = 10  # seconds, for the Hub to name a commit
_HTTP_CLIENTS = ("httpx", "httpcore", "aiohttp", "requests", "urllib3")


def parse_name(name: str) -> tuple[str, str | None, str]:
    path, config, split = [*name.removeprefix(HUB).split(":", 2), "", ""][:3]
    return path, config or None, split or "train"


def revisions(names: Sequence[str], cache: str | None = None) -> dict[str, str]:
    """The commit of each of these names that is a dataset on the Hub.

    If the Hub does not answer, it is the commit last seen. A name without any is left out.
    """
    found = {name: _revision(name, cache)[0] for name in names if _is_on_hub(name)}
    return {name: commit for name, commit in found.items() if commit}


@dataclass(frozen=True)
class Dataset:
    name: str
    revision: str | None = None
    # Stop after the sample of shards, even if it falls short. Runs that began so must end so.
    sample_only: bool = False

    def __str__(self) -> str:
        return self.name

    @classmethod
    def find(cls, name: str, cache: str | None, sample_only: bool = False) -> "Dataset":
        if sample_only or not _is_on_hub(name):
            return cls(name, None, sample_only)
        commit, trouble = _revision(name, cache)
        if trouble:
            log.warning(f"Cannot ask the Hub about {name} ({trouble}). Looking in the cache.")
        return cls(name, commit)

    def content(self, most_bytes: int | None) -> object:
        """Return all that decides its text, for the cache's key."""
        folder = Path(parse_name(self.name)[0])
        files = sorted(filter(Path.is_file, folder.rglob("*"))) if folder.is_dir() else []
        return self.name, most_bytes, [*map(file_sha256, files)], self.revision, self.sample_only

    def documents(
        self,
        reading: Reading,
        most_bytes: int | None,
        cursor: dict[str, Any],
        checkpoint: Callable[[], None],
    ) -> Iterator[Document]:
        """`checkpoint` is called after each shard, when `cursor` says where to resume."""
        path, config, split = parse_name(self.name)
        with using_datasets(self.name, has_begun=lambda: bool(cursor)) as datasets:
            rows = datasets.load_dataset(
                path, config, split=split, revision=self.revision, streaming=True
            ).decode(False)
            if not cursor:
                field, _ = find_field(_records(rows), self.name, reading)
                cursor |= {"field": field, "taken": 0, "visits": 0, "opened": 0, "cut": {}}
            total, cut = rows.num_shards, cursor["cut"]  # rows read, by shard
            sample, rest = _visits(total, most_bytes)
            visits = sample if self.sample_only else sample + rest
            for shard, quota in visits[cursor["visits"] :]:
                is_sample = cursor["visits"] < len(sample)
                if not is_sample and cursor["taken"] >= quota:
                    break
                is_new = is_sample or shard not in dict(sample)
                if is_new or str(shard) in cut:
                    yield from self._shard(rows.shard(total, shard), shard, quota, cursor, reading)
                if is_new:
                    cursor["opened"] += 1
                cursor["visits"] += 1
                checkpoint()
        if (unread := total - cursor["opened"]) or cut:
            reading.dropped.update({_UNREAD: unread, _CUT: len(cut)})
            reading.note(
                "Read only as much as the budget needs of",
                f"{self.name} (of {total:,} shards, {unread:,} unread and {len(cut):,} cut short)",
            )

    def _shard(
        self, rows: Any, shard: int, quota: float, cursor: dict[str, Any], reading: Reading
    ) -> Iterator[Document]:
        damage, first = Damage(self.name, reading), cursor["cut"].pop(str(shard), 0)
        records = islice(_records(rows, f"shard {shard + 1}, "), first, None)
        for document in documents_in(records, damage, reading, cursor["field"]):
            yield document
            cursor["taken"] += len(document)
            reading.meter.advance(len(document))
            if cursor["taken"] >= quota:
                if next(records, None):
                    cursor["cut"][str(shard)] = first + damage.rows
                damage.settle()
                break


@contextmanager
def using_datasets(name: str, has_begun: Callable[[], bool] = bool) -> Iterator[Any]:
    """Once reading `has_begun`, the name is right, whatever the server says later."""
    require(name, "datasets")
    import datasets

    try:
        yield datasets
    except ShoestringError:
        raise
    except Exception as error:  # network, permission and name errors share no base class
        if cause := _outage(error, has_begun()):
            raise ShoestringError(
                f"Cannot read {name}: {_reason(cause)}. Once that is put right, the same command "
                "goes on from what was read."
            ) from error
        remedy = (
            "Repair the dataset, or leave it out"
            if has_begun()
            else "Check the name, or write hf:NAME:CONFIG:SPLIT"
        )
        raise InputError(f"Cannot read {name}: {_reason(error)}. {remedy}.") from error


def _is_on_hub(name: str) -> bool:
    return name.startswith(HUB) and not Path(parse_name(name)[0]).is_dir()


def _revision(name: str, cache: str | None) -> tuple[str | None, str]:
    """The commit, and why the Hub did not give it, if it did not."""
    path = parse_name(name)[0]
    note = cache_root(cache) / "revisions" / f"{fingerprint(path)}.json"
    require(name, "datasets")
    import datasets
    from huggingface_hub import HfApi

    try:
        if datasets.config.HF_HUB_OFFLINE:
            raise ConnectionError("offline mode is on")
        commit = HfApi().dataset_info(path, timeout=_PATIENCE, expand=["sha"]).sha
    except Exception as error:  # reading reports it, unless the cache makes reading needless
        with suppress(InputError, KeyError):
            return read_json(note)["commit"], _reason(error)
        return None, _reason(error)
    with suppress(OSError):  # a read-only cache
        note.parent.mkdir(parents=True, exist_ok=True)
        write_json(note, {"dataset": path, "commit": commit})
    return commit, ""


def _visits(
    total: int, most_bytes: int | None
) -> tuple[list[tuple[int, float]], list[tuple[int, float]]]:
    """Shards, each with the running total of bytes at which to leave it.

    First an evenly spread sample, of which each gives its share. Then all, for what is missing.
    """
    if not most_bytes:
        return [(shard, math.inf) for shard in range(total)], []
    count = min(total, _SAMPLED_SHARDS)
    sample = [(n * total // count, most_bytes * (n + 1) / count) for n in range(count)]
    return sample, [(shard, most_bytes) for shard in sorted(range(total), key=turn)]


def _outage(error: BaseException | None, has_begun: bool) -> BaseException | None:
    """The failure of the network or of a disk behind an error, if there is one."""
    causes: list[BaseException] = []
    while error and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    for cause in causes:
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return cause if has_begun or status >= 500 or status in (408, 429) else None
    for cause in reversed(causes):
        if (
            isinstance(cause, ConnectionError | TimeoutError)
            or type(cause).__module__.startswith(_HTTP_CLIENTS)
            or getattr(cause, "errno", None) in NO_ROOM
        ):
            return cause
    return None


def _reason(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def _records(rows: Any, within: str = "") -> Iterator[Record]:
    return ((f"{within}row {number}", row) for number, row in enumerate(rows, 1))
