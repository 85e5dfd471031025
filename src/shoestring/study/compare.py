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

from shoestring.errors import InputError
from shoestring.events import ScoresJSON
from shoestring.runs.resume import require_unchanged
from shoestring.runs.suite import finetune_run
from shoestring.runs.train import Command, train_run
from shoestring.scoring.zero_shot import score_zero_shot
from shoestring.settings.keys import Flat
from shoestring.settings.request import Request
from shoestring.store.load_model import open_model
from shoestring.store.run_folder import RunFolder
from shoestring.study.design import LAST_WEIGHTS, design
from shoestring.study.records import ComparisonRecord, ScoresRecord
from shoestring.tables.questions import read_questions
from shoestring.utils.files import (
    LOCK,
    NEW_FOLDER,
    fingerprint,
    read_json,
    remove,
    require_vacant,
    write_json,
)
from shoestring.utils.units import counted, format_duration

log = logging.getLogger(__name__)

VERSION = 1  # of the summary, and of a model's zero-shot scores
RECORD_VERSION = 2
RECORD = "comparison.json"
_SEARCH = "search-"  # begins the name of a run that only scores a rate
_OLD_RULES = {"data.rules": 1}  # of a comparison that was begun before there was that setting
_ONE_SPLIT = {"task.folds": 1}  # or the cost of each model would decide how its rows are split
_MOST_FURTHER = 5  # rates that a search may add


@dataclass(frozen=True)
class Question:
    """All that the user asked. The same question again goes on in the same folder."""

    given: Flat
    variants: dict[str, Flat]
    budgets: list[str]  # from the smallest
    seeds: list[int]
    search: int  # rates to try for each variant
    tuning: Flat | None  # settings of a fine-tuning run, whose score is then the measure
    scoring: Flat | None = None  # or those of a zero-shot task; since version 2

    @property
    def task(self) -> str | None:
        return (self.tuning or self.scoring or {}).get("task.name")

    def as_in_version_1(self) -> "Question":
        """Then `task.*` settings went to pretraining, and fine-tuning took 5 epochs unless told."""
        if not self.tuning:
            return self
        moved = {k: v for k, v in self.tuning.items() if k.startswith("task.") and k != "task.name"}
        kept = {key: value for key, value in self.tuning.items() if key not in moved}
        return replace(self, given=self.given | moved, tuning={"budget": "5epochs"} | kept)


class Job(NamedTuple):
    label: str
    folder: RunFolder
    settings: Flat
    seconds: float


class Comparison:
    def __init__(self, folder: Path) -> None:
        record = cast(ComparisonRecord, read_json(folder / RECORD, RECORD_VERSION))
        self.folder, self.question = folder, Question(**record["question"])
        self.version, self.metric, self.cells = record["version"], record["metric"], record["cells"]

    @classmethod
    def open(cls, folder: Path, question: Question, request: Request) -> "Comparison":
        if not (folder / RECORD).exists():
            require_vacant(folder, NEW_FOLDER)
            if question.scoring:  # so that bad data is refused before any training
                ZeroShot(question.scoring)
            metric, cells = design(
                request, question.variants, question.budgets, question.task, question.search > 0
            )
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / LOCK):  # of several jobs, the first one's sizes hold for all
                if not (folder / RECORD).exists():
                    record = ComparisonRecord(
                        version=RECORD_VERSION,
                        question=asdict(question),
                        metric=metric,
                        cells=cells,
                    )
                    write_json(folder / RECORD, record)
        stored = cls(folder)
        asked = question.as_in_version_1() if stored.version == 1 else question
        for key, value in asdict(asked).items():
            pair = (value, getattr(stored.question, key))
            if len({json.dumps(each, sort_keys=key != "variants") for each in pair}) > 1:
                what = "settings" if key == "given" else key
                raise InputError(f"{folder} holds a comparison with other {what}. {NEW_FOLDER}")
        if asked.given != question.given:
            log.warning(f"As when {folder} was begun, task.* settings do not reach fine-tuning.")
        return stored

    def locked(self) -> FileLock:
        return FileLock(self.folder / LOCK)

    def run(self, command: Command, part: int, parts: int) -> bool:
        """Every `parts`-th run. Returns whether all of them, anyone's, have ended."""
        self._require_same_inputs()
        jobs = [*self._searches(), *self._finals(is_searched=False)]
        pending = [job for job in jobs[part::parts] if not _has_ended(job.folder)]
        total = format_duration(sum(job.seconds for job in pending))
        log.info(
            f"Forecast: {counted(len(pending), 'run')} to do, in about {total} and any compiling."
        )
        for phase in (self._searches, self._finals, self._tunings):
            jobs = [*phase()]
            own = (job for job in jobs[part::parts] if not _has_ended(job.folder))
            if not all(_carry_out(job, command) for job in own):
                return False
            if not all(_has_ended(job.folder) for job in jobs):
                return False
            if phase == self._searches and not self._search_further(command, part, parts):
                return False
        return not self.question.scoring or self._score(self.question.scoring, command, part, parts)

    def _score(self, scoring: Flat, command: Command, part: int, parts: int) -> bool:
        task = ZeroShot(scoring)
        jobs = [job for job in self._finals() if job.folder.read_summary()["status"] == "finished"]
        for job in (job for job in jobs[part::parts] if not task.has_scored(job.folder)):
            if command.control.stop_requested:
                return False
            log.info(f"{job.label}, scoring on {task.name}")
            task.score(job.folder, job.settings["device"])
        return all(task.has_scored(job.folder) for job in jobs)

    def _require_same_inputs(self) -> None:
        """Runs that have ended count only while their text and base model are what they were."""
        for budget, name in product(self.question.budgets, self.question.variants):
            variant = self.run_folder(budget, name, "").path
            records = sorted([*variant.glob("*/run.json"), *variant.glob("*-tuned/*/*/run.json")])
            runs = [RunFolder(path.parent) for path in records]
            # One pretraining run, and one run of each task, stand for the others.
            ended = {run.read_settings().task.name: run for run in runs if _has_ended(run)}
            for run in ended.values():
                require_unchanged(run)

    def run_folder(self, budget: str, name: str, leaf: str) -> RunFolder:
        number = [*self.question.variants].index(name) + 1
        slug = re.sub(r"[^a-zA-Z0-9]+", "-", name).strip("-")[:40]
        return RunFolder(self.folder / "runs" / budget / f"{number}-{slug}" / leaf)

    def best_factor(self, budget: str, name: str) -> float:
        return self._factor(self._best(budget, name)[0]) if self.question.search else 1.0

    def final_settings(self, budget: str, name: str) -> Flat:
        """Return what a variant's scored runs have in common, with the rate that was chosen."""
        settings = self.cells[budget][name]["settings"]
        rate = settings["optimizer.lr"] * self.best_factor(budget, name)
        return settings | {"optimizer.lr": rate}

    def is_at_edge(self, budget: str, name: str) -> bool:
        best, tried = self._best(budget, name)
        return len(tried) > 2 and best in (tried[0], tried[-1])

    def _factor(self, number: int) -> float:
        return 2 ** (number - (self.question.search - 1) / 2)

    def _best(self, budget: str, name: str) -> tuple[int, list[int]]:
        """The number of the best rate, and of all those tried, from the lowest."""
        reach = range(-_MOST_FURTHER, self.question.search + _MOST_FURTHER)
        runs = {n: self.run_folder(budget, name, f"{_SEARCH}{n}") for n in reach}
        scores = {n: score_of(run, self.metric) for n, run in runs.items() if _has_ended(run)}
        return min(scores, key=lambda n: scores[n] or math.inf, default=0), [*scores]

    def _searches(self) -> Iterator[Job]:
        return (self._search(*each) for each in self._interleaved(self.question.search))

    def _search(self, budget: str, name: str, number: int) -> Job:
        """On a seed and a half of the held-out text that the final runs do not use."""
        changes = {"seed": self.question.seeds[-1] + 1, "eval.part": "odd"}
        return self._job(budget, name, f"{_SEARCH}{number}", self._factor(number), changes)

    def _further(self, budget: str, name: str) -> Job | None:
        """The next rate past a best one at an edge. Once final runs have begun, theirs stays."""
        if not self.question.search or any(self.run_folder(budget, name, "").path.glob("seed-*")):
            return None
        best, tried = self._best(budget, name)
        number = best - 1 if best == tried[0] else best + 1 if best == tried[-1] else None
        if number is None or len(tried) >= self.question.search + _MOST_FURTHER:
            return None
        return self._search(budget, name, number)

    def _search_further(self, command: Command, part: int, parts: int) -> bool:
        cells = [*product(self.question.budgets, self.question.variants)]
        for cell in cells[part::parts]:
            while job := self._further(*cell):
                if not _carry_out(job, command):
                    return False
        return not any(self._further(*cell) for cell in cells)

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
                if job.settings["data.rules"] == 1:  # as the runs that have ended were tuned
                    start |= _OLD_RULES
                else:
                    start |= LAST_WEIGHTS
                folder = RunFolder(path.with_name(f"{path.name}-tuned"))
                settings = _ONE_SPLIT | self.question.tuning | start
                yield Job(f"{job.label}, fine-tuning", folder, settings, 0)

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
        settings = _OLD_RULES | cell["settings"] | changes | rate
        return Job(f"{name} at {budget}, {leaf}", folder, settings, cell["seconds"])


def _carry_out(job: Job, command: Command) -> bool:
    """Returns whether it has ended."""
    log.info(f"\n{job.label}")
    own = replace(command, out=job.folder.path, began=time())
    request = Request.gather({}, overrides=job.settings)
    is_tuning = request.settings.task.name is not None
    run = finetune_run(request, own, 1) if is_tuning else train_run(request, own)
    if run.summary["status"] == "interrupted":
        return False
    _remove_unneeded(job.folder)
    return True


def _remove_unneeded(folder: RunFolder) -> None:
    """Free what an ended run would go on from. Of a search's run only the score is ever read."""
    suite = map(RunFolder, folder.path.glob("*/seed-*"))
    for run in (folder, *suite):
        remove(run.checkpoints)
        remove(run.proxy)
    if _is_search(folder):
        remove(folder.model)


def _is_search(folder: RunFolder) -> bool:
    return folder.path.name.startswith(_SEARCH)


class ZeroShot:
    """A task's examples. Each model's scores on them are stored beside its run."""

    def __init__(self, scoring: Flat) -> None:
        self.name: str = scoring["task.name"]
        self._settings = scoring | {"task.name": None}
        self._questions = read_questions(self.name, Request.gather({}, overrides=self._settings))
        self._identity = fingerprint(
            [(each.file.name, each.texts(), each.answer, each.field) for each in self._questions]
        )

    def has_scored(self, run: RunFolder) -> bool:
        record = _read_scores(run)
        return record is not None and record["inputs"] == self._inputs(run)

    def score(self, run: RunFolder, device: str) -> None:
        if _read_scores(run):
            log.info("The examples or the weights have changed, so the stored scores are replaced.")
        request = Request.gather({}, overrides=self._settings | {"device": device})
        model, tokenizer = open_model(str(run.path), True, run.read_settings())
        scores = score_zero_shot(model, tokenizer, self.name, self._questions, request)
        record = ScoresRecord(version=VERSION, inputs=self._inputs(run), scores=scores)
        write_json(_scores_file(run), record)

    def _inputs(self, run: RunFolder) -> str:
        return fingerprint(run.read_summary()["weights_sha256"], self._identity)


def _scores_file(run: RunFolder) -> Path:
    return run.path.with_name(f"{run.path.name}-scores.json")


def _read_scores(run: RunFolder) -> ScoresRecord | None:
    path = _scores_file(run)
    return cast(ScoresRecord, read_json(path, VERSION)) if path.is_file() else None


def zero_shot_scores(run: RunFolder) -> ScoresJSON:
    """Empty for a run that did not finish soundly."""
    record = _read_scores(run)
    return record["scores"] if record else {}


def _has_ended(folder: RunFolder) -> bool:
    """A suite's folder holds runs and is not one, and a search's run keeps no model."""
    if folder.is_run() and not _is_search(folder):
        return folder.has_ended()
    return folder.summary.is_file() and folder.read_summary()["status"] != "interrupted"


def score_of(folder: RunFolder, metric: str) -> float | None:
    """None for a run that did not finish soundly."""
    if not folder.summary.exists() or (summary := folder.read_summary())["status"] != "finished":
        return None
    return (summary["valid"] or {}).get(metric)
