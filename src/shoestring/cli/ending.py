"""What `train` and `finetune` print when a run ends, and their exit status."""

import logging
import shlex
import textwrap

import shoestring
from shoestring.cli.output import show, unfinished_status
from shoestring.cli.scores import describe_baselines, describe_scores
from shoestring.distributed.env import is_worker
from shoestring.utils.units import counted, format_count, format_duration

log = logging.getLogger(__name__)

Rows = dict[str, list[str]]  # lines of text, by the title that stands to their left

_TITLE_WIDTH = 9
_SAMPLE_WIDTH = 78
_FAILED = 3  # the exit status of a run that diverged or stopped early
_ENDINGS = {
    "finished": "Finished",
    "interrupted": "Paused",
    "stopped_early": "Stopped",
    "diverged": "Diverged",
}
_WARNINGS = {
    "stopped_early": "The loss was above recovery.stop_above, so the run stopped early.",
    "diverged": "The run diverged. Only its last good weights, if any, were exported. Start a new "
    "run with a lower optimizer.lr, or with precision=fp32.",
}


def report_ending(
    run: "shoestring.Run", control: shoestring.Control, as_json: bool, dry_run: bool = False
) -> int:
    """Print how a run ended and what to do next, and return the command's exit status."""
    if is_worker():
        return 0  # or torchrun would end the main process before it has spoken
    status = run.summary["status"]
    if not dry_run:
        _log_advice(run)
    show(run.summary, _describe_run(run, dry_run), as_json)
    if status == "interrupted":
        return unfinished_status(control)
    return 0 if status == "finished" else _FAILED


def _log_advice(run: "shoestring.Run") -> None:
    status = run.summary["status"]
    if status in _WARNINGS:
        log.warning(_WARNINGS[status])
    elif status == "interrupted":
        again = f"shoestring train --out {shlex.quote(str(run.folder))}"
        if run.settings.task.name:
            again = "the same command"
        log.info(f"The run is saved but unfinished. To go on: {again}")


def _describe_run(run: "shoestring.Run", dry_run: bool) -> str:
    summary = run.summary
    ending = "Dry run" if dry_run else _ENDINGS[summary["status"]]
    usage = (
        f"{counted(summary['steps'], 'update')}, {format_count(summary['tokens'])} tokens, "
        f"in {format_duration(summary['training_seconds'])}"
    )
    rows = {ending: [usage]} | _score_rows(run) | _remark_rows(run)
    if not dry_run:
        rows |= _result_rows(run)
    line_break = "\n" + " " * (_TITLE_WIDTH + 1)
    return "\n".join(
        f"{title:{_TITLE_WIDTH}} {line_break.join(lines)}" for title, lines in rows.items() if lines
    )


def _score_rows(run: "shoestring.Run") -> Rows:
    if run.settings.task.name:
        return _task_score_rows(run, run.settings.task.name)
    if run.summary["valid"]:
        return {"Held out": describe_scores(run.summary["valid"])}
    return {}


def _task_score_rows(run: "shoestring.Run", task: str) -> Rows:
    """Return a fine-tuning's scores and baselines. Those of a suite's tasks come first."""
    from shoestring.tasks.base import task_spec

    summary = run.summary
    suite = summary.get("tasks", {})
    rows: Rows = {}
    for name, result in suite.items():
        metric = task_spec(name).metric
        rows[name] = describe_scores(result["valid"], "example", metric)
        if name != task:
            rows[name] += describe_baselines(result["valid"], result, metric)
    valid = summary["valid"]
    if not valid:
        return rows
    metric = "average" if suite and task not in suite else task_spec(task).metric
    if "cross_validation" in summary:
        title = f"{summary['cross_validation']['folds']} folds"
        rows[title] = describe_scores(valid, "example", metric)
    elif task not in suite:
        rows["Held out"] = describe_scores(valid, "example", metric)
    rows["Baselines"] = describe_baselines(valid, summary, metric)
    return rows


def _remark_rows(run: "shoestring.Run") -> Rows:
    """Return what a score does not show: work off the clock, and examples that were cut."""
    rows: Rows = {}
    if proxy := run.summary.get("proxy"):
        training = format_duration(proxy["seconds"])
        scoring = format_duration(proxy["scoring_seconds"])
        rows["Proxy"] = [f"{training} of training and {scoring} of scoring, not charged"]
    if probe := run.summary.get("probe"):
        rows["Layers"] = ["frozen, under a linear head" if probe["is_kept"] else "tuned"]
    data = run.summary.get("data", {})
    if cut := data.get("cut_training"):
        rows["Cut short"] = [f"{cut:,} training and {data['cut_validation']:,} held-out examples"]
    return rows


def _result_rows(run: "shoestring.Run") -> Rows:
    """Return the model's sample, where the model is, and a command that uses it."""
    summary = run.summary
    rows: Rows = {}
    if summary["sample"]:
        rows["Sample"] = textwrap.wrap(" ".join(summary["sample"].split()), _SAMPLE_WIDTH)
    if summary["weights_sha256"]:
        rows["Model"] = [str(run.model)]
    if "tasks" in summary:
        rows["Runs"] = [str(run.folder)]
    elif words := _suggest_next_command(run):
        rows["Next"] = [shlex.join(["shoestring", *words])]
    return rows


def _suggest_next_command(run: "shoestring.Run") -> list[str]:
    from shoestring.objectives.base import objective_spec  # both need torch
    from shoestring.tasks.base import task_spec

    settings = run.settings
    folder = str(run.folder)
    if settings.task.name and run.summary["weights_sha256"]:
        command, *arguments = task_spec(settings.task.name).next_command
        return [command, folder, *arguments]
    if run.summary["status"] != "finished":
        return []
    if objective_spec(settings).token_head:
        return ["generate", folder, settings.model.family_spec.prompt]
    return ["embed", folder, "FILE", "--out", "x.npy"]
