"""Several fine-tuning runs as one: the tasks of GLUE, each with several seeds."""

import logging
import math
import shutil
from dataclasses import replace
from itertools import product
from statistics import fmean, median

from shoestring.distributed.group import init_process_group
from shoestring.errors import InputError
from shoestring.events import ScoresJSON
from shoestring.records import Summary, TaskSummary
from shoestring.runs.identity import default_folder
from shoestring.runs.train import Command, train_run
from shoestring.settings.request import Request
from shoestring.store.run_folder import VERSION, Run, RunFolder
from shoestring.tasks.base import task_spec
from shoestring.utils.files import NEW_FOLDER, require_vacant, write_json

log = logging.getLogger(__name__)


def finetune_run(request: Request, command: Command, seeds: int) -> Run:
    """Fine-tune once or, for several seeds or a task with subtasks, once for each."""
    spec = task_spec(request.settings.task.name)
    if request.settings.budget is None:
        request = request.override({"budget": spec.budget}, "task")
    if seeds > 1 or spec.subtasks:
        return _run_suite(request, command, seeds)
    return train_run(request, command)


def _run_suite(request: Request, command: Command, seeds: int) -> Run:
    """Run each task with each seed, on the whole budget, in a folder TASK/seed-N of its own."""
    settings = request.settings
    if command.deadline:
        raise InputError("--deadline is for a single run. Use --budget, which each run gets.")
    subtasks = task_spec(settings.task.name).subtasks
    names = [str(settings.task.name)]
    if subtasks:
        names = [str(name) for name in subtasks(settings.corpus[0])]
    single = default_folder(request)
    folder = RunFolder(command.out or single.with_name(f"{single.name}-seeds"))
    group = init_process_group(settings.parallel)
    if group.is_main and not any(folder.path.glob("*/seed-*/run.json")):
        require_vacant(folder.path, NEW_FOLDER)
    runs: dict[str, list[Run]] = {}
    for name, seed in product(names, range(settings.seed, settings.seed + seeds)):
        log.info(f"Task {name}, seed {seed}")
        one = request.with_given({"task.name": name, "seed": seed, "budget": str(settings.budget)})
        run = train_run(one, replace(command, out=folder.path / name / f"seed-{seed}"))
        runs.setdefault(name, []).append(run)
        if run.summary["status"] == "interrupted":
            break
    summary = group.on_main(lambda: _summarise_suite(runs, folder, is_averaged=bool(subtasks)))
    if group.is_main:
        write_json(folder.summary, summary)
    return Run(folder.path, summary, settings)


def _summarise_suite(runs: dict[str, list[Run]], folder: RunFolder, is_averaged: bool) -> Summary:
    """Return the runs' totals, with the scores of its one task or their average over the tasks."""
    summary = _add_up([run.summary for seeds in runs.values() for run in seeds])
    tasks = {
        name: _summarise_task(name, seeds, folder)
        for name, seeds in runs.items()
        if any(run.summary["valid"] for run in seeds)
    }
    summary["tasks"] = tasks
    if tasks and is_averaged:
        summary["valid"] = _average({name: task["valid"] for name, task in tasks.items()})
        summary["baselines"] = _average_baselines(tasks)
    elif tasks:
        [task] = tasks.values()
        summary["valid"] = task["valid"]
        summary["baselines"] = task["baselines"]
    return summary


def _summarise_task(name: str, runs: list[Run], folder: RunFolder) -> TaskSummary:
    """Return a task's scores over its seeds, and copy its median run's predictions to `folder`."""
    scores = {run.folder: run.summary["valid"] for run in runs if run.summary["valid"]}
    ranked = sorted(scores, key=lambda path: fmean(_list_main_scores(name, scores[path])))
    median_run = RunFolder(ranked[len(ranked) // 2])
    if median_run.predictions.exists():
        shutil.copytree(median_run.predictions, folder.predictions, dirs_exist_ok=True)
    return {
        "valid": _take_medians(list(scores.values())),
        "seeds": {str(run.settings.seed): run.summary["valid"] for run in runs},
        "median_run": median_run.path.relative_to(folder.path).as_posix(),
        "baselines": median_run.read_summary().get("baselines", {}),
    }


def _add_up(summaries: list[Summary]) -> Summary:
    """Return a summary of what the runs cost together, as yet without scores."""
    unfinished = [each["status"] for each in summaries if each["status"] != "finished"]
    budgets = [each["budget"] for each in summaries]
    missing = {name for each in summaries for name in each.get("baselines_missing", ())}
    return {
        "version": VERSION,
        "status": unfinished[-1] if unfinished else "finished",
        "steps": sum(each["steps"] for each in summaries),
        "tokens": sum(each["tokens"] for each in summaries),
        "training_seconds": sum(each["training_seconds"] for each in summaries),
        "setup_seconds": sum(each["setup_seconds"] for each in summaries),
        "parameters": summaries[0]["parameters"],
        "budget": {
            "unit": budgets[0]["unit"],
            "total": sum(budget["total"] for budget in budgets),
            "spent": sum(budget["spent"] for budget in budgets),
        },
        "resumed_from_step": None,
        "weights_sha256": None,
        "sample": None,
        "valid": None,
        "baselines": {},
        "baselines_missing": sorted(missing),
        "baseline_seconds": sum(each.get("baseline_seconds", 0.0) for each in summaries),
    }


def _average_baselines(tasks: dict[str, TaskSummary]) -> dict[str, ScoresJSON]:
    """Return the average over the tasks of each baseline that all of them have."""
    first = next(iter(tasks.values()))
    return {
        kind: _average({name: task["baselines"][kind] for name, task in tasks.items()})
        for kind in first["baselines"]
        if all(kind in task["baselines"] for task in tasks.values())
    }


def _average(tasks: dict[str, ScoresJSON]) -> ScoresJSON:
    """Return the mean of the tasks' main scores, with a standard error if each has one."""
    scores = [score for name, valid in tasks.items() for score in _list_main_scores(name, valid)]
    examples = sum(valid["examples"] for valid in tasks.values())
    average = {"examples": examples, "average": fmean(scores)}
    parts = [part for valid in tasks.values() for part in _list_sources(valid)]
    if all(part.get("standard_error") is not None for part in parts):
        errors = [part["standard_error"] for part in parts]
        average["standard_error"] = math.hypot(*errors) / len(errors)
    return average


def _list_main_scores(name: str, valid: ScoresJSON) -> list[float]:
    """Return the scores of a task that count towards the average. MNLI has two."""
    return [part[task_spec(name).metric] or 0 for part in _list_sources(valid)]


def _list_sources(valid: ScoresJSON) -> list[ScoresJSON]:
    """Return the scores of each held-out set, of which most tasks have one."""
    if "sources" in valid:
        return list(valid["sources"].values())
    return [valid]


def _take_medians(seeds: list[ScoresJSON]) -> ScoresJSON:
    """Return the median of each metric over the seeds, and likewise for each source."""
    first = seeds[0]
    medians = {"examples": first["examples"]}
    for key in first:
        if all(isinstance(scores.get(key), float) for scores in seeds):
            medians[key] = median(scores[key] for scores in seeds)
    if first.get("sources"):
        medians["sources"] = {
            name: _take_medians([scores["sources"][name] for scores in seeds])
            for name in first["sources"]
        }
    return medians
