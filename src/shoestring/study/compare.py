"""Running a comparison. Each run resumes on its own, so any job can take any of them."""

import json
import logging
import math
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from time import time
from typing import NamedTuple, cast

from filelock import FileLock

from shoestring.checkpoint.run_folder import NEW_FOLDER, RunFolder
from shoestring.errors import InputError
from shoestring.runs.resume import require_unchanged
from shoestring.runs.train import Command, train_run
from shoestring.settings.keys import Flat
from shoestring.settings.request import Request
from shoestring.study.design import design
from shoestring.study.records import ComparisonRecord
from shoestring.utils.files import LOCK, read_json, require_vacant, write_json
from shoestring.utils.units import counted, format_duration

log = logging.getLogger(__name__)

VERSION = 1
RECORD = "comparison.json"


@dataclass(frozen=True)
class Question:
    """All that the user asked. The same question again goes on in the same folder."""

    given: Flat
    variants: dict[str, Flat]
    budgets: list[str]  # from the smallest
    seeds: list[int]
    search: int  # rates to try for each variant
    tuning: Flat | None  # settings of a fine-tuning run, whose score is then the measure


class Job(NamedTuple):
    label: str
    folder: RunFolder
    settings: Flat
    seconds: float


class Comparison:
    def __init__(self, folder: Path) -> None:
        record = cast(ComparisonRecord, read_json(folder / RECORD, VERSION))
        self.folder, self.question = folder, Question(**record["question"])
        self.metric, self.cells = record["metric"], record["cells"]

    @classmethod
    def open(cls, folder: Path, question: Question, request: Request) -> "Comparison":
        if not (folder / RECORD).exists():
            require_vacant(folder, NEW_FOLDER)
            metric, cells = design(request, question.variants, question.budgets)
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / LOCK):  # of several jobs, the first one's sizes hold for all
                if not (folder / RECORD).exists():
                    record = ComparisonRecord(
                        version=VERSION, question=asdict(question), metric=metric, cells=cells
                    )
                    write_json(folder / RECORD, record)
        stored = cls(folder)
        for key, value in asdict(question).items():
            if json.dumps(value) != json.dumps(getattr(stored.question, key)):
                what = "settings" if key == "given" else key
                raise InputError(f"{folder} holds a comparison with other {what}. {NEW_FOLDER}")
        return stored

    def locked(self) -> FileLock:
        return FileLock(self.folder / LOCK)

    def run(self, command: Command, part: int, parts: int) -> bool:
        """Every `parts`-th run. Returns whether all of them, anyone's, have ended."""
        self._require_same_inputs()
        jobs = [*self._searches(), *self._finals(is_searched=False)]
        pending = [job for job in jobs[part::parts] if not job.folder.has_ended()]
        total = format_duration(sum(job.seconds for job in pending))
        log.info(
            f"Forecast: {counted(len(pending), 'run')} to do, in about {total} and any compiling."
        )
        for phase in (self._searches, self._finals, self._tunings):
            jobs = [*phase()]
            for job in (job for job in jobs[part::parts] if not job.folder.has_ended()):
                log.info(f"\n{job.label}")
                own = replace(command, out=job.folder.path, began=time())
                run = train_run(Request.gather({}, overrides=job.settings), own)
                if run.summary["status"] == "interrupted":
                    return False
            if not all(job.folder.has_ended() for job in jobs):
                return False
        return True

    def _require_same_inputs(self) -> None:
        """Runs that have ended count only while their text and base model are what they were."""
        for budget, name in product(self.question.budgets, self.question.variants):
            variant = self.run_folder(budget, name, "").path
            runs = [RunFolder(path) for path in sorted(variant.glob("*/"))]
            # One pretraining run and one fine-tuning run stand for the others.
            ended = {run.path.name.endswith("-tuned"): run for run in runs if run.has_ended()}
            for run in ended.values():
                require_unchanged(run)

    def run_folder(self, budget: str, name: str, leaf: str) -> RunFolder:
        number = [*self.question.variants].index(name) + 1
        slug = re.sub(r"[^a-zA-Z0-9]+", "-", name).strip("-")[:40]
        return RunFolder(self.folder / "runs" / budget / f"{number}-{slug}" / leaf)

    def rate_factors(self) -> list[float]:
        count = self.question.search
        return [2 ** (n - (count - 1) / 2) for n in range(count)]

    def best_factor(self, budget: str, name: str) -> float:
        def loss(number: int) -> float:
            score = score_of(self.run_folder(budget, name, f"search-{number}"), self.metric)
            return math.inf if score is None else score

        factors = self.rate_factors()
        return factors[min(range(len(factors)), key=loss)] if factors else 1.0

    def _searches(self) -> Iterator[Job]:
        """On a seed and a half of the held-out text that the final runs do not use."""
        changes = {"seed": self.question.seeds[-1] + 1, "eval.part": "odd"}
        for budget, name, number in self._interleaved(self.question.search):
            yield self._job(budget, name, f"search-{number}", self.rate_factors()[number], changes)

    def _finals(self, is_searched: bool = True) -> Iterator[Job]:
        for budget, name, number in self._interleaved(len(self.question.seeds)):
            seed = self.question.seeds[number]
            factor = self.best_factor(budget, name) if is_searched else 1.0
            half = {"eval.part": "even"} if self.question.search else {}
            yield self._job(budget, name, f"seed-{seed}", factor, {"seed": seed, **half})

    def _tunings(self) -> Iterator[Job]:
        if not self.question.tuning:
            return
        for job in self._finals():
            if job.folder.model.exists():
                path = job.folder.path
                start = {"from_model": str(path.absolute()), "seed": job.settings["seed"]}
                folder = RunFolder(path.with_name(f"{path.name}-tuned"))
                yield Job(f"{job.label}, fine-tuning", folder, self.question.tuning | start, 0)

    def _interleaved(self, rounds: int) -> Iterator[tuple[str, str, int]]:
        """Each round starts with another variant, so that a drift in speed favours none."""
        names = [*self.question.variants]
        for number, budget, place in product(
            range(rounds), self.question.budgets, range(len(names))
        ):
            yield budget, names[(number + place) % len(names)], number

    def _job(self, budget: str, name: str, leaf: str, factor: float, changes: Flat) -> Job:
        cell, folder = self.cells[budget][name], self.run_folder(budget, name, leaf)
        rate = {"optimizer.lr": cell["settings"]["optimizer.lr"] * factor}
        settings = cell["settings"] | changes | rate
        return Job(f"{name} at {budget}, {leaf}", folder, settings, cell["seconds"])


def score_of(folder: RunFolder, metric: str) -> float | None:
    """None for a run that did not finish soundly."""
    if not folder.summary.exists() or (summary := folder.read_summary())["status"] != "finished":
        return None
    return (summary["valid"] or {}).get(metric)
