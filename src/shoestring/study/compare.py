"""Running a comparison. Each run resumes on its own, so any command can take any of them."""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import cast

from filelock import FileLock

from shoestring.errors import InputError
from shoestring.runs.resume import require_unchanged
from shoestring.runs.train import Command
from shoestring.settings.keys import Flat
from shoestring.settings.request import Request
from shoestring.store.migrations import restate_question, upgrade_comparison
from shoestring.store.run_folder import RunFolder
from shoestring.study.design import LAST_WEIGHTS, design_comparison
from shoestring.study.jobs import SEARCH, Job, Part, carry_out, has_ended, read_score
from shoestring.study.question import Question
from shoestring.study.records import RECORD_VERSION, ComparisonRecord
from shoestring.study.zero_shot_scores import ZeroShotTask
from shoestring.utils.files import LOCK, NEW_FOLDER, read_json, require_vacant, write_json
from shoestring.utils.units import counted, format_duration

log = logging.getLogger(__name__)

RECORD = "comparison.json"
_ONE_SPLIT = {"task.folds": 1}  # or the cost of each model would decide how its rows are split
_MOST_FURTHER = 5  # rates that a search may add
_LONGEST_SLUG = 40
_SEARCH_SEED_OFFSET = 1000  # past all the seeds that a comparison can be given later


class Comparison:
    """A folder with a question, the settings of each variant at each budget, and their runs."""

    def __init__(self, folder: Path) -> None:
        stored = read_json(folder / RECORD, RECORD_VERSION)
        record = cast(ComparisonRecord, upgrade_comparison(stored))
        self.folder = folder
        self.question = Question(**record["question"])
        self.version = record["version"]
        self.metric = record["metric"]
        self.cells = record["cells"]
        self.search_seed = record.get("search_seed", self.question.seeds[-1] + 1)

    @classmethod
    def open(cls, folder: Path, question: Question, request: Request) -> "Comparison":
        """Start a comparison, or go on with the one in `folder` if it asks the same question.

        The question may have gained seeds, variants or budgets.
        """
        if not (folder / RECORD).exists():
            _create(folder, question, request)
        stored = cls(folder)
        asked = Question(**restate_question(asdict(question), stored.version))
        if what := asked.narrowed_to(stored.question).first_difference(stored.question):
            raise InputError(
                f"{folder} holds a comparison with other {what}. It can only be given more seeds, "
                f"variants or budgets, beside all that it has. {NEW_FOLDER}"
            )
        if asked.given != question.given:
            log.warning(f"As when {folder} was begun, task.* settings do not reach fine-tuning.")
        asked = asked.following(stored.question)
        if asked.first_difference(stored.question):
            stored._grow(asked, request)
        return cls(folder)

    def _grow(self, question: Question, request: Request) -> None:
        """Store a larger question, with settings for its new cells. No run is touched."""
        self._require_same_inputs()
        metric, cells = design_comparison(request, question, self.cells)
        if self.question.search and metric != self.metric:
            raise InputError(f"The new variants are not scored by {self.metric}. {NEW_FOLDER}")
        if self.metric == "loss":  # as some earlier variant needs it
            metric = self.metric
        record = ComparisonRecord(
            version=self.version,
            question=asdict(question),
            metric=metric,
            cells=cells,
            search_seed=self.search_seed,
        )
        with self.locked():
            if type(self)(self.folder).question == self.question:  # or another part was first
                RunFolder(self.folder).summary.unlink(missing_ok=True)
                write_json(self.folder / RECORD, record)
        log.info(f"Adding to the comparison in {self.folder}. Its runs so far are kept.")

    def locked(self) -> FileLock:
        return FileLock(self.folder / LOCK)

    def run(self, command: Command, part: int, parts: int) -> bool:
        """Carry out every `parts`-th run, and return whether all runs, anyone's, have ended."""
        own = Part(part, parts)
        self._require_same_inputs()
        self._log_forecast(own)
        return (
            _run_phase(self._search_jobs(), command, own)
            and self._search_further(command, own)
            and _run_phase(self._final_jobs(), command, own)
            and _run_phase(self._tuning_jobs(), command, own)
            and self._score_zero_shot(command, own)
        )

    def final_runs(self, budget: str, name: str) -> dict[int, RunFolder]:
        """Return the folders of the runs that a variant is judged by, by their seeds."""
        variant = self._variant_folder(budget, name)
        return {seed: RunFolder(variant / f"seed-{seed}") for seed in self.question.seeds}

    def tuned_run(self, run: RunFolder) -> RunFolder:
        """Return the folder in which a final run's model is fine-tuned."""
        return RunFolder(run.path.with_name(f"{run.path.name}-tuned"))

    def final_settings(self, budget: str, name: str) -> Flat:
        """Return what a variant's scored runs have in common, with the rate that was chosen."""
        settings = self.cells[budget][name]["settings"]
        rate = settings["optimizer.lr"] * self._best_rate_factor(budget, name)
        return settings | {"optimizer.lr": rate}

    def is_at_edge(self, budget: str, name: str) -> bool:
        """Tell whether a variant's best rate is the lowest or the highest that was tried."""
        best, tried = self._search_result(budget, name)
        return len(tried) > 2 and best in (tried[0], tried[-1])

    def searched_rates(self, budget: str, name: str) -> dict[float, float | None]:
        """Return the score of each rate that the search tried, or None where it gave none."""
        planned = self.cells[budget][name]["settings"]["optimizer.lr"]
        scores = self._score_searches(budget, name)
        return {planned * self._rate_factor(number): score for number, score in scores.items()}

    def _variant_folder(self, budget: str, name: str) -> Path:
        number = list(self.question.variants).index(name) + 1
        slug = re.sub(r"[^a-zA-Z0-9]+", "-", name).strip("-")[:_LONGEST_SLUG]
        return self.folder / "runs" / budget / f"{number}-{slug}"

    def _require_same_inputs(self) -> None:
        """Refuse to go on if the text or base model of a run that has ended has changed since."""
        for budget, name in product(self.question.budgets, self.question.variants):
            variant = self._variant_folder(budget, name)
            records = sorted([*variant.glob("*/run.json"), *variant.glob("*-tuned/*/*/run.json")])
            runs = [RunFolder(path.parent) for path in records]
            # One pretraining run, and one run of each task, stand for the others.
            ended = {run.read_settings().task.name: run for run in runs if has_ended(run)}
            for run in ended.values():
                require_unchanged(run)

    def _log_forecast(self, own: Part) -> None:
        """Say how many runs are left and how long they take, with those that a search may add."""
        searches = [job for job in own.pick(self._search_jobs()) if not has_ended(job.folder)]
        finals = [job for job in own.pick(self._final_jobs()) if not has_ended(job.folder)]
        pending = searches + finals
        total = format_duration(sum(job.seconds for job in pending))
        forecast = f"Forecast: {counted(len(pending), 'run')} to do, in about {total}"
        if searches:
            cells = {job.folder.path.parent: job.seconds for job in searches}
            most = format_duration(_MOST_FURTHER * sum(cells.values()))
            forecast += (
                f", of which {len(searches):,} search for rates. A best rate at an edge adds more: "
                f"at worst {_MOST_FURTHER * len(cells):,}, in {most}"
            )
        if self.question.tuning:
            forecast += ". Fine-tuning each model comes on top"
        log.info(f"{forecast}.")

    def _search_jobs(self) -> list[Job]:
        return [self._search_job(*each) for each in self._interleave(self.question.search)]

    def _search_job(self, budget: str, name: str, number: int) -> Job:
        """Return the trial of one rate, on a seed and held-out text that no final run uses."""
        changes = {"seed": self.search_seed, "eval.part": "odd"}
        return self._job(budget, name, f"{SEARCH}{number}", self._rate_factor(number), changes)

    def _search_further(self, command: Command, own: Part) -> bool:
        """Try rates past a best one at an edge, and return whether every search is over."""
        cells = list(product(self.question.budgets, self.question.variants))
        for budget, name in own.pick(cells):
            while job := self._next_search_job(budget, name):
                if not carry_out(job, command):
                    return False
        return not any(self._next_search_job(budget, name) for budget, name in cells)

    def _next_search_job(self, budget: str, name: str) -> Job | None:
        has_begun_finals = any(self._variant_folder(budget, name).glob("seed-*"))
        if not self.question.search or has_begun_finals:  # their rate must stay
            return None
        best, tried = self._search_result(budget, name)
        if len(tried) >= self.question.search + _MOST_FURTHER:
            return None
        if best == tried[0]:
            return self._search_job(budget, name, best - 1)
        if best == tried[-1]:
            return self._search_job(budget, name, best + 1)
        return None

    def _search_result(self, budget: str, name: str) -> tuple[int, list[int]]:
        """Return the number of the best rate, and those of all that were tried, from the lowest."""
        scores = self._score_searches(budget, name)
        best = min(scores, key=lambda number: scores[number] or math.inf, default=0)
        return best, list(scores)

    def _score_searches(self, budget: str, name: str) -> dict[int, float | None]:
        """Return the score of each of a variant's searches that has ended, by its number."""
        scores = {}
        for number in range(-_MOST_FURTHER, self.question.search + _MOST_FURTHER):
            run = RunFolder(self._variant_folder(budget, name) / f"{SEARCH}{number}")
            if has_ended(run):
                scores[number] = read_score(run, self.metric)
        return scores

    def _rate_factor(self, number: int) -> float:
        """Return a searched rate over the planned one. Each is twice the one before."""
        return 2 ** (number - (self.question.search - 1) / 2)

    def _best_rate_factor(self, budget: str, name: str) -> float:
        if not self.question.search:
            return 1.0
        best, _ = self._search_result(budget, name)
        return self._rate_factor(best)

    def _final_jobs(self) -> list[Job]:
        jobs = []
        for budget, name, number in self._interleave(len(self.question.seeds)):
            seed = self.question.seeds[number]
            changes: Flat = {"seed": seed}
            if self.question.search:
                changes["eval.part"] = "even"
            factor = self._best_rate_factor(budget, name)
            jobs.append(self._job(budget, name, f"seed-{seed}", factor, changes))
        return jobs

    def _tuning_jobs(self) -> list[Job]:
        if not self.question.tuning:
            return []
        jobs = []
        for job in self._final_jobs():
            if not job.folder.model.exists():
                continue
            settings = _ONE_SPLIT | self.question.tuning
            settings["from_model"] = str(job.folder.path.absolute())
            settings["seed"] = job.settings["seed"]
            if job.settings["data.rules"] == 1:  # as the runs that have ended were tuned
                settings["data.rules"] = 1
            else:
                settings |= LAST_WEIGHTS
            jobs.append(Job(f"{job.label}, fine-tuning", self.tuned_run(job.folder), settings, 0))
        return jobs

    def _score_zero_shot(self, command: Command, own: Part) -> bool:
        """Score this command's models on any zero-shot task, and return whether all are scored."""
        if not self.question.scoring:
            return True
        task = ZeroShotTask(self.question.scoring)
        finals = self._final_jobs()
        jobs = [job for job in finals if job.folder.read_summary()["status"] == "finished"]
        for job in own.pick(jobs):
            if task.has_scored(job.folder):
                continue
            if command.control.stop_requested:
                return False
            log.info(f"{job.label}, scoring on {task.name}")
            task.score(job.folder, job.settings["device"])
        return all(task.has_scored(job.folder) for job in jobs)

    def _interleave(self, rounds: int) -> Iterator[tuple[str, str, int]]:
        """Yield each budget, variant and round, in an order where a drift in speed favours none."""
        names = list(self.question.variants)
        for number in range(rounds):
            first = number % len(names)
            for budget, name in product(self.question.budgets, names[first:] + names[:first]):
                yield budget, name, number

    def _job(self, budget: str, name: str, leaf: str, rate_factor: float, changes: Flat) -> Job:
        cell = self.cells[budget][name]
        settings = cell["settings"] | changes
        settings["optimizer.lr"] *= rate_factor
        folder = RunFolder(self._variant_folder(budget, name) / leaf)
        return Job(f"{name} at {budget}, {leaf}", folder, settings, cell["seconds"])


def _create(folder: Path, question: Question, request: Request) -> None:
    """Fix every variant's settings, and store them with the question."""
    require_vacant(folder, NEW_FOLDER)
    if question.scoring:  # so that bad data is refused before any training
        ZeroShotTask(question.scoring)
    metric, cells = design_comparison(request, question, {})
    record = ComparisonRecord(
        version=RECORD_VERSION,
        question=asdict(question),
        metric=metric,
        cells=cells,
        search_seed=question.seeds[0] + _SEARCH_SEED_OFFSET,
    )
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK):  # of several commands, the first one's sizes hold for all
        if not (folder / RECORD).exists():
            write_json(folder / RECORD, record)


def _run_phase(jobs: list[Job], command: Command, own: Part) -> bool:
    """Carry out this command's share of the jobs, and return whether all of them have ended."""
    for job in own.pick(jobs):
        if not has_ended(job.folder) and not carry_out(job, command):
            return False
    return all(has_ended(job.folder) for job in jobs)
