"""What a command that trains prints at its end, and the status that it exits with."""

import logging
import shlex
import textwrap

import shoestring
from shoestring.cli.output import describe_scores, show
from shoestring.ranks import is_follower
from shoestring.settings.units import counted, format_count, format_duration

log = logging.getLogger(__name__)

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


def conclude(
    run: "shoestring.Run", control: shoestring.Control, dry_run: bool, as_json: bool
) -> int:
    if is_follower():
        return 0  # or torchrun would end the leader before it has spoken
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
    summary = run.summary
    ending = "Dry run" if dry_run else _ENDINGS[summary["status"]]
    rows = {
        ending: f"{counted(summary['steps'], 'update')}, {format_count(summary['tokens'])} tokens, "
        f"in {format_duration(summary['training_seconds'])}"
    }
    noun = "example" if run.settings.task.name else "window"
    scores = {name: task["valid"] for name, task in summary.get("tasks", {}).items()}
    if summary["valid"] and summary["valid"] not in scores.values():
        scores["Held out"] = summary["valid"]
    for name, each in scores.items():
        rows[name] = describe_scores(each, noun).replace("\n", "\n" + " " * 10)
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
    elif run.settings.task.name and summary["weights_sha256"]:
        rows["Next"] = shlex.join(["shoestring", "predict", str(run.folder), "FILE"])
    elif summary["status"] == "finished" and not dry_run:
        is_decoder = run.settings.model.family == "decoder"
        prompt = "Once upon a time" if is_decoder else "It was a [MASK] day."
        rows["Next"] = shlex.join(["shoestring", "generate", str(run.folder), prompt])
    return "\n".join(f"{name:9} {text}" for name, text in rows.items())
