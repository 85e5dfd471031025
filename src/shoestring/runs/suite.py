"""Several fine-tuning runs as one: the tasks of GLUE, each with several seeds."""

import logging
import math
import shutil
from dataclasses import replace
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
    spec = task_spec(request.settings.task.name)
    if request.settings.budget is None:
        request = request.fixing({"budget": spec.budget})
    if seeds > 1 or spec.subtasks:
        return _run_suite(request, command, seeds)
    return train_run(request, command)


def _run_suite(request: Request, command: Command, seeds: int) -> Run:
    """Each run has the whole budget, and a folder TASK/seed-N that resumes on its own."""
    settings = request.settings
    if command.deadline:
        raise InputError("--deadline is for a single run. Use --budget, which each run gets.")
    subtasks = task_spec(settings.task.name).subtasks
    names = subtasks(settings.corpus[0]) if subtasks else [str(settings.task.name)]
    single = default_folder(request)
    folder = RunFolder(command.out or single.with_name(f"{single.name}-seeds"))
    group = init_process_group(settings.parallel)
    if group.is_main and not any(folder.path.glob("*/seed-*/run.json")):
        require_vacant(folder.path, NEW_FOLDER)
    runs: dict[str, list[Run]] = {}
    for name, seed in ((str(n), settings.seed + s) for n in names for s in range(seeds)):
        log.info(f"Task {name}, seed {seed}")
        own = {"task.name": name, "seed": seed, "budget": str(settings.budget)}
        one = Request.gather({}, overrides=request.given | own)
        run = train_run(one, replace(command, out=folder.path / name / f"seed-{seed}"))
        runs.setdefault(name, []).append(run)
        if run.summary["status"] == "interrupted":
            break
    summary = group.on_main(lambda: _summary(runs, folder, averaged=bool(subtasks)))
    if group.is_main:
        write_json(folder.summary, summary)
    return Run(folder.path, summary, settings)


def _summary(runs: dict[str, list[Run]], folder: RunFolder, averaged: bool) -> Summary:
    every = [run.summary for each in runs.values() for run in each]
    statuses = [summary["status"] for summary in every]
    tasks: dict[str, TaskSummary] = {}
    for name, each in runs.items():
        scores = {run.folder: run.summary["valid"] for run in each if run.summary["valid"]}
        if not scores:
            continue
        ranked = sorted(scores, key=lambda path: fmean(_main_scores(name, scores[path])))
        median_run = RunFolder(ranked[len(ranked) // 2])
        if median_run.predictions.exists():
            shutil.copytree(median_run.predictions, folder.predictions, dirs_exist_ok=True)
        tasks[name] = {
            "valid": _medians([*scores.values()]),
            "seeds": {str(run.settings.seed): run.summary["valid"] for run in each},
            "median_run": median_run.path.relative_to(folder.path).as_posix(),
            "baselines": median_run.read_summary().get("baselines", {}),
        }
    valid = next((task["valid"] for task in tasks.values()), None)
    baselines = next((task["baselines"] for task in tasks.values()), {})
    if averaged and tasks:
        valid = _average({name: task["valid"] for name, task in tasks.items()})
        baselines = {
            kind: _average({name: task["baselines"][kind] for name, task in tasks.items()})
            for kind in baselines
            if all(kind in task["baselines"] for task in tasks.values())
        }
    budgets = [summary["budget"] for summary in every]
    return {
        "version": VERSION,
        "status": next((status for status in statuses[::-1] if status != "finished"), "finished"),
        "steps": sum(summary["steps"] for summary in every),
        "tokens": sum(summary["tokens"] for summary in every),
        "training_seconds": sum(summary["training_seconds"] for summary in every),
        "setup_seconds": sum(summary["setup_seconds"] for summary in every),
        "parameters": every[0]["parameters"],
        "budget": {
            "unit": budgets[0]["unit"],
            "total": sum(budget["total"] for budget in budgets),
            "spent": sum(budget["spent"] for budget in budgets),
        },
        "resumed_from_step": None,
        "weights_sha256": None,
        "sample": None,
        "valid": valid,
        "baselines": baselines,
        "baselines_missing": sorted({x for run in every for x in run.get("baselines_missing", ())}),
        "baseline_seconds": sum(summary.get("baseline_seconds", 0.0) for summary in every),
        "tasks": tasks,
    }


def _average(tasks: dict[str, ScoresJSON]) -> ScoresJSON:
    parts = [
        part for valid in tasks.values() for part in valid.get("sources", {"": valid}).values()
    ]
    errors = [part.get("standard_error") for part in parts]
    return {
        "examples": sum(valid["examples"] for valid in tasks.values()),
        "average": fmean(score for name in tasks for score in _main_scores(name, tasks[name])),
    } | ({} if None in errors else {"standard_error": math.hypot(*errors) / len(errors)})


def _main_scores(name: str, valid: ScoresJSON) -> list[float]:
    """What counts towards the average. MNLI has two."""
    return [
        part[task_spec(name).metric] or 0 for part in valid.get("sources", {"": valid}).values()
    ]


def _medians(scores: list[ScoresJSON]) -> ScoresJSON:
    first = scores[0]
    numbers = [key for key in first if all(isinstance(each.get(key), float) for each in scores)]
    medians = {"examples": first["examples"]} | {k: median(s[k] for s in scores) for k in numbers}
    sources = {
        name: _medians([s["sources"][name] for s in scores]) for name in first.get("sources", {})
    }
    return medians | ({"sources": sources} if sources else {})
