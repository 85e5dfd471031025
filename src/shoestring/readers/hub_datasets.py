"""Hugging Face datasets, streamed: hf:NAME, hf:NAME:CONFIG or hf:NAME:CONFIG:SPLIT."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from shoestring.errors import InputError, ShoestringError
from shoestring.readers.context import Damage, Reading
from shoestring.readers.places import Place, Record
from shoestring.readers.records import Document, extract_documents
from shoestring.readers.sources import HUB
from shoestring.readers.text_field import choose_text_field, list_objects, take_sample
from shoestring.utils.cache_folder import cache_root
from shoestring.utils.files import NO_ROOM, read_json, write_json
from shoestring.utils.hashing import file_sha256, fingerprint, golden_ratio_sequence
from shoestring.utils.plugins import require

log = logging.getLogger(__name__)

_UNREAD = "shards_beyond_budget"
_CUT = "shards_cut_by_budget"
SHARD_COUNTS = (_UNREAD, _CUT)  # the reasons under which shards are counted as dropped
_SAMPLED_SHARDS = 64
_PATIENCE = 10  # seconds, for the Hub to name a commit
_HTTP_CLIENTS = ("httpx", "httpcore", "aiohttp", "requests", "urllib3")
_FIRST_SERVER_ERROR = 500  # an HTTP status
_BUSY = (408, 429)  # HTTP statuses: timed out, and too many requests

# How far a dataset has been read, as JSON for the cache's journal. It is empty at the start.
#   field   the field with the text
#   taken   the characters of the documents so far
#   visits  how many of the planned visits are over
#   opened  how many shards were opened
#   cut     the rows that were read of each shard that was left early, by its number
Cursor = dict[str, Any]


class _Visit(NamedTuple):
    """A turn of reading one shard."""

    shard: int
    quota: float  # the running total of text at which to leave it


def parse_name(name: str) -> tuple[str, str | None, str]:
    """Return the path, the configuration and the split of hf:NAME:CONFIG:SPLIT."""
    path, _, rest = name.removeprefix(HUB).partition(":")
    config, _, split = rest.partition(":")
    return path, config or None, split or "train"


def revisions(names: Sequence[str], cache: str | None = None) -> dict[str, str]:
    """Return the commit of each of these names that is a dataset on the Hub.

    If the Hub does not answer, it is the commit last seen. A name without any is left out.
    """
    commits = {name: _find_commit(name, cache)[0] for name in names if _is_on_hub(name)}
    return {name: commit for name, commit in commits.items() if commit}


@dataclass(frozen=True)
class Dataset:
    """One split of a dataset that `datasets` streams, from the Hub or from a local folder."""

    name: str
    revision: str | None = None
    # Stop after the sample of shards, even if it falls short. Runs that began so must end so.
    sample_only: bool = False

    def __str__(self) -> str:
        return self.name

    @classmethod
    def find(cls, name: str, cache: str | None, sample_only: bool = False) -> "Dataset":
        """Return the dataset of that name, pinned to its present commit if it is on the Hub."""
        if sample_only or not _is_on_hub(name):
            return cls(name, None, sample_only)
        commit, trouble = _find_commit(name, cache)
        if trouble:
            log.warning(f"Cannot ask the Hub about {name} ({trouble}). Looking in the cache.")
        return cls(name, commit)

    def describe_content(self, most_bytes: int | None) -> object:
        """Return all that decides its text, for the cache's key."""
        folder = Path(parse_name(self.name)[0])
        digests = []
        if folder.is_dir():
            digests = [file_sha256(path) for path in sorted(folder.rglob("*")) if path.is_file()]
        return self.name, most_bytes, digests, self.revision, self.sample_only

    def read_documents(
        self,
        reading: Reading,
        most_bytes: int | None,
        cursor: Cursor,
        checkpoint: Callable[[], None],
    ) -> Iterator[Document]:
        """Yield about `most_bytes` of documents from all over the dataset, or else all of them.

        `checkpoint` is called after each shard, when `cursor` says where to resume.
        """
        path, config, split = parse_name(self.name)
        with using_datasets(self.name, has_begun=lambda: bool(cursor)) as datasets:
            stream = datasets.load_dataset(
                path, config, split=split, revision=self.revision, streaming=True
            ).decode(False)
            if not cursor:
                field = self._choose_field(stream, reading)
                cursor.update(field=field, taken=0, visits=0, opened=0, cut={})
            sample = _plan_sample(stream.num_shards, most_bytes)
            sampled_shards = {visit.shard for visit in sample}
            visits = sample
            if most_bytes and not self.sample_only:
                visits = sample + _plan_top_up(stream.num_shards, most_bytes)
            for visit in visits[cursor["visits"] :]:
                is_in_sample = cursor["visits"] < len(sample)
                if not is_in_sample and cursor["taken"] >= visit.quota:
                    break
                is_new = is_in_sample or visit.shard not in sampled_shards
                if is_new or str(visit.shard) in cursor["cut"]:
                    yield from self._read_shard(stream, visit, cursor, reading)
                if is_new:
                    cursor["opened"] += 1
                cursor["visits"] += 1
                checkpoint()
        self._note_what_was_left(stream.num_shards, cursor, reading)

    def _choose_field(self, stream: Any, reading: Reading) -> str:
        """Return the field with the text, going by the first rows."""
        rows = list_objects(take_sample(_number_rows(stream, self.name)))
        if not rows:
            return "text"
        return choose_text_field(rows, self.name, reading)

    def _read_shard(
        self, stream: Any, visit: _Visit, cursor: Cursor, reading: Reading
    ) -> Iterator[Document]:
        """Yield a shard's documents, from where it was left, until the visit's quota is met."""
        damage = Damage(self.name, reading)
        rows_before = cursor["cut"].pop(str(visit.shard), 0)
        shard = stream.shard(stream.num_shards, visit.shard)
        numbered = _number_rows(shard, f"{self.name}, shard {visit.shard + 1}")
        records = islice(numbered, rows_before, None)
        for document in extract_documents(records, cursor["field"], damage, reading):
            yield document
            cursor["taken"] += len(document)
            reading.meter.advance(len(document))
            if cursor["taken"] >= visit.quota:
                if next(records, None):
                    cursor["cut"][str(visit.shard)] = rows_before + damage.rows
                damage.report()
                break

    def _note_what_was_left(self, shards: int, cursor: Cursor, reading: Reading) -> None:
        unread = shards - cursor["opened"]
        cut = len(cursor["cut"])
        if unread or cut:
            reading.dropped.update({_UNREAD: unread, _CUT: cut})
            reading.note(
                "Read only as much as the budget needs of",
                f"{self.name} (of {shards:,} shards, {unread:,} unread and {cut:,} cut short)",
            )


@contextmanager
def using_datasets(name: str, has_begun: Callable[[], bool] = lambda: False) -> Iterator[Any]:
    """Yield the `datasets` module, and word its errors about the dataset `name` for the user.

    Once reading `has_begun`, the name is right, whatever the server says later.
    """
    require(name, "datasets")
    import datasets

    try:
        yield datasets
    except ShoestringError:
        raise
    except Exception as error:  # network, permission and name errors share no base class
        if cause := _find_outage(error, has_begun()):
            raise ShoestringError(
                f"Cannot read {name}: {_summarize(cause)}. Once that is put right, the same "
                "command goes on from what was read."
            ) from error
        remedy = "Check the name, or write hf:NAME:CONFIG:SPLIT"
        if has_begun():
            remedy = "Repair the dataset, or leave it out"
        raise InputError(f"Cannot read {name}: {_summarize(error)}. {remedy}.") from error


def _is_on_hub(name: str) -> bool:
    """Tell whether a name is that of a dataset on the Hub, and not of a local folder."""
    return name.startswith(HUB) and not Path(parse_name(name)[0]).is_dir()


def _find_commit(name: str, cache: str | None) -> tuple[str | None, str]:
    """Return the present commit, or else the last one seen and why the Hub did not answer."""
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
            return read_json(note)["commit"], _summarize(error)
        return None, _summarize(error)
    with suppress(OSError):  # a read-only cache
        note.parent.mkdir(parents=True, exist_ok=True)
        write_json(note, {"dataset": path, "commit": commit})
    return commit, ""


def _plan_sample(shards: int, most_bytes: int | None) -> list[_Visit]:
    """Plan visits to evenly spread shards that each give their share, or to all without a limit."""
    if not most_bytes:
        return [_Visit(shard, math.inf) for shard in range(shards)]
    count = min(shards, _SAMPLED_SHARDS)
    return [_Visit(n * shards // count, most_bytes * (n + 1) / count) for n in range(count)]


def _plan_top_up(shards: int, most_bytes: int) -> list[_Visit]:
    """Plan visits to all shards, in a well spread order, for the text that the sample lacks."""
    return [_Visit(shard, most_bytes) for shard in sorted(range(shards), key=golden_ratio_sequence)]


def _find_outage(error: BaseException | None, has_begun: bool) -> BaseException | None:
    """Return the failure of the network or of a disk behind an error, if there is one."""
    causes: list[BaseException] = []
    while error and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    for cause in causes:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if not status:
            continue
        if has_begun or status >= _FIRST_SERVER_ERROR or status in _BUSY:
            return cause
        return None
    for cause in reversed(causes):
        if (
            isinstance(cause, ConnectionError | TimeoutError)
            or type(cause).__module__.startswith(_HTTP_CLIENTS)
            or getattr(cause, "errno", None) in NO_ROOM
        ):
            return cause
    return None


def _summarize(error: BaseException) -> str:
    """Return the first line of an error's message, or else its type."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def _number_rows(stream: Any, name: str) -> Iterator[Record]:
    return ((Place(name, number, "row"), row) for number, row in enumerate(stream, 1))
