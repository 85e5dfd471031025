"""What commands print. Results go to standard output, and all else to standard error."""

import logging
import shlex
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import shoestring
from shoestring.distributed.env import is_worker
from shoestring.scoring.verdict import figure, verdict
from shoestring.utils.console import printable, say
from shoestring.utils.files import to_json
from shoestring.utils.units import counted, format_count, format_duration

if TYPE_CHECKING:
    from shoestring.events import ScoresJSON

log = logging.getLogger(__name__)

_LOGGED_SECONDS, _MOST_COLUMNS = 10, 12
_FIGURES = {
    "bits_per_byte": "{:.3f} bits per byte",
    "accuracy": "accuracy {:.1%}",
    "rouge_l": "ROUGE-L {:.2f}",
    "order_accuracy": "order accuracy {:.1%}",
}

_ENDINGS = {
    "finished": "Finished",
    "interrupted": "Paused",
    "stopped_early": "Stopped",
    "diverged": "Diverged",
}
_ADVICE = {
    "interrupted": "The run is saved but unfinished. To go on: {}",
    "stopped_early": "The loss was above recovery.stop_above, so the run stopped early.",
    "diverged": "The run diverged. Only its last good weights, if any, were exported. Start a new "
    "run with a lower optimizer.lr, or with precision=fp32.",
}


class Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._last_said, self._warnings = 0.0, set[str]()
        self._covered = 0  # columns of a terminal's line that a passing record stands on

    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        line, passing = label + printable(record.getMessage()), hasattr(record, "passing")
        if line in self._warnings:  # as each run of a comparison would repeat it
            return
        if label:
            self._warnings.add(line)
        if passing and sys.stderr.isatty():
            say(line.ljust(self._covered), sys.stderr, end="\r")
            self._covered = len(line)
        elif not passing or record.created - self._last_said >= _LOGGED_SECONDS:
            say(line.ljust(self._covered), sys.stderr)
            self._last_said, self._covered = record.created, 0


def show(result: object, text: str, as_json: bool) -> None:
    say(to_json(result) if as_json else printable(text), sys.stdout)


def describe_scores(scores: "ScoresJSON", noun: str = "window", metric: str | None = None) -> str:
    """The standard error stands beside `metric`, if that is known."""
    if None in scores.values():
        return "not a number"
    figures = [
        f"{_title(name)} {figure(scores, name)}"
        if name == metric
        else _FIGURES.get(name, name.replace("_", " ") + " {:.3f}").format(value)
        for name, value in sorted(scores.items(), key=lambda item: item[0] != "bits_per_byte")
        if isinstance(value, float) and not (metric in scores and name == "standard_error")
    ]
    lines = [f"{', '.join(figures)}, over {counted(scores['examples'], noun)}"]
    for name, source in scores.get("sources", {}).items():
        lines.append(f"  {name}: {describe_scores(source | {'confusion': {}}, noun, metric)}")
    return "\n".join(lines + _confusion(**scores.get("confusion", {})))


def _title(metric: str) -> str:
    return "ROUGE-L" if metric == "rouge_l" else metric.replace("_", " ")


def beside_baselines(valid: "ScoresJSON", found: Mapping[str, Any], metric: str) -> list[str]:
    """Return a line for the model and each of the `baselines` in `found`, and the verdict."""
    baselines, missing = found.get("baselines", {}), found.get("baselines_missing", ())
    rows = {"this model": valid, **baselines}
    width = 2 + max(map(len, rows))
    lines = [f"{name:{width}}{_title(metric)} {figure(rows[name], metric)}" for name in rows]
    if "loss" in baselines.get("before", {}):
        losses = (
            f", loss {figure({'loss': x['loss']}, 'loss')}" if "loss" in x else ""
            for x in rows.values()
        )
        lines = [line + loss for line, loss in zip(lines, losses, strict=True)]
    return (
        [*lines, *filter(None, [verdict(valid, baselines, metric, missing)])] if baselines else []
    )


def _score_rows(run: "shoestring.Run") -> dict[str, list[str]]:
    from shoestring.tasks.base import task_spec

    summary, task, rows = run.summary, run.settings.task.name, {}
    tasks, valid = summary.get("tasks", {}), summary["valid"]
    for name, each in tasks.items():
        metric = task_spec(name).metric
        rows[name] = describe_scores(each["valid"], "example", metric).splitlines()
        if name != task:
            rows[name] += beside_baselines(each["valid"], each, metric)
    if valid and not task:
        rows["Held out"] = describe_scores(valid).splitlines()
    elif valid:
        metric = "average" if tasks and task not in tasks else task_spec(task).metric
        if "cross_validation" in summary:
            title = f"{summary['cross_validation']['folds']} folds"
            rows[title] = describe_scores(valid, "example", metric).splitlines()
        elif task not in tasks:
            rows["Held out"] = describe_scores(valid, "example", metric).splitlines()
        rows["Baselines"] = beside_baselines(valid, summary, metric)
    return rows


def _confusion(labels: Sequence[str] = (), counts: Sequence[list[int]] = ()) -> list[str]:
    if not 0 < len(labels) <= _MOST_COLUMNS:
        return []
    names = [label[:14] for label in labels]
    rows: list[list[object]] = [
        ["true \\ predicted", *names],
        *([name, *row] for name, row in zip(names, counts, strict=True)),
    ]
    width = 2 + max(len(str(cell)) for row in rows for cell in row[1:])
    return [f"{row[0]:16}" + "".join(f"{cell:>{width}}" for cell in row[1:]) for row in rows]


def conclude(
    run: "shoestring.Run", control: shoestring.Control, dry_run: bool, as_json: bool
) -> int:
    if is_worker():
        return 0  # or torchrun would end the main process before it has spoken
    status = run.summary["status"]
    if status != "finished" and not dry_run:
        again = f"shoestring train --out {shlex.quote(str(run.folder))}"
        advice = _ADVICE[status].format("the same command" if run.settings.task.name else again)
        log.log(logging.INFO if status == "interrupted" else logging.WARNING, advice)
    show(run.summary, _describe(run, dry_run), as_json)
    if status == "interrupted":
        return 128 + control.signal if control.signal else 75
    return 0 if status == "finished" else 3


def _describe(run: "shoestring.Run", dry_run: bool) -> str:
    from shoestring.objectives.base import objective_spec  # it needs torch

    summary = run.summary
    ending = "Dry run" if dry_run else _ENDINGS[summary["status"]]
    rows = {
        ending: f"{counted(summary['steps'], 'update')}, {format_count(summary['tokens'])} tokens, "
        f"in {format_duration(summary['training_seconds'])}"
    }
    rows |= {name: ("\n" + " " * 10).join(each) for name, each in _score_rows(run).items() if each}
    if proxy := summary.get("proxy"):
        training, scoring = map(format_duration, (proxy["seconds"], proxy["scoring_seconds"]))
        rows["Proxy"] = f"{training} of training and {scoring} of scoring, not charged"
    if cut := summary.get("data", {}).get("cut_training"):
        rows["Cut short"] = (
            f"{cut:,} training and {summary['data']['cut_validation']:,} held-out examples"
        )
    if summary["sample"] and not dry_run:
        lines = textwrap.wrap(" ".join(summary["sample"].split()), 78)
        rows["Sample"] = ("\n" + " " * 10).join(lines)
    if summary["weights_sha256"] and not dry_run:
        rows["Model"] = str(run.model)
    if "tasks" in summary:
        rows["Runs"] = str(run.folder)
    elif run.settings.task.name == "chat" and summary["weights_sha256"]:
        rows["Next"] = shlex.join(["shoestring", "chat", str(run.folder)])
    elif run.settings.task.name and summary["weights_sha256"]:
        rows["Next"] = shlex.join(["shoestring", "predict", str(run.folder), "FILE"])
    elif summary["status"] == "finished" and not objective_spec(run.settings).token_head:
        rows["Next"] = shlex.join(
            ["shoestring", "embed", str(run.folder), "FILE", "--out", "x.npy"]
        )
    elif summary["status"] == "finished" and not dry_run:
        prompt = run.settings.model.family_spec.prompt
        rows["Next"] = shlex.join(["shoestring", "generate", str(run.folder), prompt])
    return "\n".join(f"{name:9} {text}" for name, text in rows.items())
