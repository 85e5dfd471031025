"""Several fine-tuning runs as one: the tasks of GLUE, each with several seeds."""

import logging
import shutil
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from shoestring.checkpoint.run_folder import NEW_FOLDER, VERSION, Run, RunFolder
from shoestring.distributed.group import init_process_group
from shoestring.errors import InputError
from shoestring.runs.identity import default_folder
from shoestring.runs.train import Command, train_run
from shoestring.settings.request import Request
from shoestring.tasks.glue import GLUE, tasks_in
from shoestring.utils.files import require_vacant, write_json

log = logging.getLogger(__name__)


def run_suite(request: Request, command: Command, seeds: int) -> Run:
    """Each run has the whole budget, and a folder TASK/seed-N that resumes on its own."""
    settings = request.settings
    if command.deadline:
        raise InputError("--deadline is for a single run. Use --budget, which each run gets.")
    names = tasks_in(settings.corpus[0]) if settings.task.name == "glue" else [settings.task.name]
    usual = default_folder(request)
    folder = RunFolder(command.out or usual.with_name(f"{usual.name}-seeds"))
    group = init_process_group(settings.parallel)
    if group.is_main and not any(folder.path.glob("*/seed-*/run.json")):
        require_vacant(folder.path, NEW_FOLDER)
    runs: dict[str, list[Run]] = {}
    for name, seed in ((str(n), settings.seed + s) for n in names for s in range(seeds)):
        log.info(f"Task {name}, seed {seed}")
        one = Request.gather(
            {},
            overrides=request.given
            | {"task.name": name, "seed": seed, "budget": str(settings.budget)},
        )
        run = train_run(one, replace(command, out=folder.path / name / f"seed-{seed}"))
        runs.setdefault(name, []).append(run)
        if run.summary["status"] == "interrupted":
            break
    summary = group.on_main(lambda: _summary(runs, folder, settings.task.name == "glue"))
    if group.is_main:
        write_json(folder.summary, summary)
    return Run(folder.path, summary, settings)


def _summary(runs: dict[str, list[Run]], folder: RunFolder, is_glue: bool) -> dict[str, Any]:
    every = [run.summary for each in runs.values() for run in each]
    statuses = [summary["status"] for summary in every]
    tasks: dict[str, Any] = {}
    for name, each in runs.items():
        if not (scored := [run for run in each if run.summary["valid"]]):
            continue
        scored.sort(key=lambda run: fmean(_headline(name, run.summary["valid"])))
        typical = RunFolder(scored[len(scored) // 2].folder)
        if typical.predictions.exists():
            shutil.copytree(typical.predictions, folder.predictions, dirs_exist_ok=True)
        tasks[name] = {
            "valid": _medians([run.summary["valid"] for run in scored]),
            "seeds": {str(run.settings.seed): run.summary["valid"] for run in each},
            "median_run": typical.path.relative_to(folder.path).as_posix(),
        }
    valid = next((task["valid"] for task in tasks.values()), None)
    if is_glue and tasks:
        scores = [score for name in tasks for score in _headline(name, tasks[name]["valid"])]
        valid = {
            "examples": sum(t["valid"]["examples"] for t in tasks.values()),
            "average": fmean(scores),
        }
    budgets = [summary["budget"] for summary in every]
    summed = ("steps", "tokens", "training_seconds", "setup_seconds")
    return {
        "version": VERSION,
        "status": next((status for status in statuses[::-1] if status != "finished"), "finished"),
        **{key: sum(summary[key] for summary in every) for key in summed},
        "parameters": every[0]["parameters"],
        "budget": budgets[0] | {key: sum(b[key] for b in budgets) for key in ("total", "spent")},
        **dict.fromkeys(("resumed_from_step", "weights_sha256", "sample")),
        "valid": valid,
        "tasks": tasks,
    }


def _headline(name: str, valid: dict[str, Any]) -> list[float]:
    """What counts towards GLUE's average. MNLI has two."""
    if name not in GLUE:
        return [-(valid["loss"] or 0)]
    return [part[GLUE[name].metric] or 0 for part in valid.get("sources", {"": valid}).values()]


def _medians(scores: list[dict[str, Any]]) -> dict[str, Any]:
    first = scores[0]
    numbers = [key for key in first if all(isinstance(each[key], float) for each in scores)]
    medians = {"examples": first["examples"]} | {k: median(s[k] for s in scores) for k in numbers}
    sources = {
        name: _medians([s["sources"][name] for s in scores]) for name in first.get("sources", {})
    }
    return medians | ({"sources": sources} if sources else {})
