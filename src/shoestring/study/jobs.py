"""One run of a comparison: carrying it out, and reading how it ended."""

import logging
import sys
from dataclasses import replace
from time import time
from typing import NamedTuple, TypeVar

from shoestring.events import Event
from shoestring.runs.suite import finetune_run
from shoestring.runs.train import Command, train_run
from shoestring.settings.keys import Flat
from shoestring.settings.request import Request
from shoestring.store.run_folder import Run, RunFolder
from shoestring.tasks.base import task_spec
from shoestring.utils.console import muting_log, printable, say
from shoestring.utils.files import remove
from shoestring.utils.units import format_duration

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
    """Start or resume a job's run, say in one line how it ended, and return whether it has."""
    own = replace(command, out=job.folder.path, began=time(), quiet=True)
    request = Request.gather({}, overrides=job.settings)
    if not command.quiet:
        own = replace(own, observers=[*command.observers, _ProgressLine(job.label)])
    with muting_log(below=logging.WARNING):
        if request.settings.task.name is None:
            run = train_run(request, own)
        else:
            run = finetune_run(request, own, 1)
    log.info(f"{job.label}: {_describe_ending(run)}")
    if run.summary["status"] == "interrupted":
        return False
    _remove_unneeded(job.folder)
    return True


class _ProgressLine:
    """An observer that shows a run's progress in a line that its result then covers."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._percent = -1

    def __call__(self, event: Event) -> None:
        percent = int(100 * event.progress)
        if percent != self._percent and sys.stderr.isatty():
            self._percent = percent
            say(f"{printable(self._label)}: {percent}%", sys.stderr, end="\r")


def _describe_ending(run: Run) -> str:
    """Return a run's rate, its time, and its main score or else its status."""
    summary = run.summary
    valid = summary["valid"] or {}
    names = ["bits_per_byte", "loss"]
    if task := run.settings.task.name:
        names = [task_spec(task).metric, "average"]
    outcome = summary["status"].replace("_", " ")
    if outcome == "finished" and (name := next(filter(valid.get, names), None)):
        outcome = f"{name.replace('_', ' ')} {valid[name]:.4f}"
    seconds = format_duration(summary["training_seconds"])
    if task:
        return f"{outcome}, in {seconds}"
    return f"{outcome} at rate {run.settings.optimizer.lr:.3g}, in {seconds}"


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
