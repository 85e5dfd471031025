"""Runs and comparisons as one tidy table, with a row for each run."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from shoestring.errors import InputError
from shoestring.settings.keys import as_flat
from shoestring.store.run_folder import RunFolder
from shoestring.study.compare import RECORD, Comparison
from shoestring.study.scaling import Point
from shoestring.study.zero_shot_scores import read_zero_shot_scores
from shoestring.utils.csv_output import column_names
from shoestring.utils.units import parse_budget

Row = dict[str, Any]
_FACTS = ("status", "parameters", "steps", "tokens", "epochs", "flops", "training_seconds")
_SIZES = {"model.width", "model.layers", "model.heads", "model.feed_forward", "model.config"}
_MAY_VARY_WITH_SIZE = {"optimizer.lr", "batch.size"}


def tidy_table(folders: Sequence[Path]) -> list[Row]:
    """Return a row for each run that has ended, all with the same columns."""
    rows = [row for folder in folders for row in _read_rows(folder)]
    columns = column_names(rows)
    return [{name: row.get(name) for name in columns} for row in rows]


def _read_rows(folder: Path) -> list[Row]:
    if (folder / RECORD).exists():
        return list(_read_comparison_rows(Comparison(folder)))
    candidates = [RunFolder(path) for path in (folder, *sorted(folder.glob("*/seed-*")))]
    runs = [run for run in candidates if run.has_begun()]
    if not runs:
        raise InputError(f"{folder} holds no run or comparison. Name the folder of one.")
    return [_read_row(run, varied=()) for run in runs if run.summary.is_file()]


def _read_comparison_rows(comparison: Comparison) -> Iterator[Row]:
    question = comparison.question
    varied = column_names(list(question.variants.values()))
    for budget, name in product(question.budgets, question.variants):
        for run in comparison.final_runs(budget, name).values():
            if run.summary.is_file():
                task_scores = _pick_figures(_read_task_scores(comparison, run), prefix="task_")
                yield {"variant": name} | _read_row(run, varied) | task_scores


def _read_task_scores(comparison: Comparison, run: RunFolder) -> Row | None:
    tuned = comparison.tuned_run(run)
    if tuned.summary.is_file():
        return tuned.read_summary()["valid"]
    return read_zero_shot_scores(run)


def _read_row(run: RunFolder, varied: Sequence[str]) -> Row:
    settings = as_flat(run.read_settings())
    summary = run.read_summary()
    row: Row = {"run": str(run.path)}
    row |= {key: settings[key] for key in ("budget", "seed", *varied, "optimizer.lr")}
    row |= {key: summary.get(key) for key in _FACTS}
    return row | _pick_figures(summary["valid"])


def _pick_figures(scores: Row | None, prefix: str = "") -> Row:
    """Return the scores that are plain numbers, without counts and nested tables."""
    return {prefix + key: value for key, value in (scores or {}).items() if type(value) is float}


def scaling_points(comparison: Comparison) -> list[Point]:
    """Return the finished runs, if the comparison is one of sizes over several budgets."""
    question = comparison.question
    variants = list(question.variants.values())
    varied = {
        key
        for own in variants
        for key, value in own.items()
        if any(other.get(key) != value for other in variants)
    }
    is_over_sizes = varied & _SIZES and varied <= _SIZES | _MAY_VARY_WITH_SIZE
    if question.task or len(question.budgets) < 2 or not is_over_sizes:
        return []
    points = []
    for row in _read_comparison_rows(comparison):
        loss = row.get(comparison.metric)
        if row["status"] == "finished" and loss:
            budget = parse_budget(row["budget"]).size
            points.append(Point(budget, row["parameters"], row["tokens"], loss))
    return points
