"""One run of a comparison: carrying it out, and reading how it ended."""

import logging
from dataclasses import replace
from time import time
from typing import NamedTuple, TypeVar

from shoestring.runs.suite import finetune_run
from shoestring.runs.train import Command, train_run
from shoestring.settings.keys import Flat
from shoestring.settings.request import Request
from shoestring.store.run_folder import RunFolder
from shoestring.utils.files import remove

log = logging.getLogger(__name__)

T = TypeVar("T")
SEARCH = "search-"  # begins the name of a run that only scores a rate


class Job(NamedTuple):
    """A run that a comparison needs."""

    label: str
    folder: RunFolder
    settings: Flat
    seconds: float  # as forecast


class Part(NamedTuple):
    """One of several commands that share a comparison's jobs."""

    number: int  # from 0
    of: int

    def pick(self, items: list[T]) -> list[T]:
        """Return the items that fall to this command."""
        return items[self.number :: self.of]


def carry_out(job: Job, command: Command) -> bool:
    """Start or resume a job's run, and return whether it has ended."""
    log.info(f"\n{job.label}")
    own = replace(command, out=job.folder.path, began=time())
    request = Request.gather({}, overrides=job.settings)
    if request.settings.task.name is None:
        run = train_run(request, own)
    else:
        run = finetune_run(request, own, 1)
    if run.summary["status"] == "interrupted":
        return False
    _remove_unneeded(job.folder)
    return True


def _remove_unneeded(folder: RunFolder) -> None:
    """Free what an ended run would go on from. Of a search's run only the score is ever read."""
    suite = [RunFolder(path) for path in folder.path.glob("*/seed-*")]
    for run in (folder, *suite):
        remove(run.checkpoints)
        remove(run.proxy)
    if _is_search(folder):
        remove(folder.model)


def _is_search(folder: RunFolder) -> bool:
    return folder.path.name.startswith(SEARCH)


def has_ended(folder: RunFolder) -> bool:
    """Tell whether a job is over. A suite's folder is no run, and a search keeps no model."""
    if folder.is_run() and not _is_search(folder):
        return folder.has_ended()
    return folder.summary.is_file() and folder.read_summary()["status"] != "interrupted"


def read_score(folder: RunFolder, metric: str) -> float | None:
    """Return a run's held-out score, or None if it did not finish soundly."""
    if not folder.summary.exists():
        return None
    summary = folder.read_summary()
    if summary["status"] != "finished":
        return None
    return (summary["valid"] or {}).get(metric)
