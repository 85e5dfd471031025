"""Runs and comparisons as one tidy table, with a row for each run."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from shoestring.errors import InputError
from shoestring.settings.keys import as_flat
from shoestring.store.run_folder import RunFolder
from shoestring.study.compare import RECORD, Comparison, zero_shot_scores
from shoestring.study.scaling import Point
from shoestring.utils.units import parse_budget

Row = dict[str, Any]
_FACTS = ("status", "parameters", "steps", "tokens", "epochs", "flops", "training_seconds")
_SIZES = {f"model.{key}" for key in ("width", "layers", "heads", "feed_forward", "config")}


def tidy_table(folders: Sequence[Path]) -> list[Row]:
    """Every row has the same columns. A run that has not ended has no row."""
    rows = [row for folder in folders for row in _rows(folder)]
    columns = [*dict.fromkeys(name for row in rows for name in row)]
    return [{name: row.get(name) for name in columns} for row in rows]


def _rows(folder: Path) -> Iterator[Row]:
    if (folder / RECORD).exists():
        yield from comparison_rows(Comparison(folder))
        return
    runs = [RunFolder(folder), *map(RunFolder, sorted(folder.glob("*/seed-*")))]
    if not (runs := [run for run in runs if run.has_begun()]):
        raise InputError(f"{folder} holds no run or comparison. Name the folder of one.")
    yield from (_row(run, ()) for run in runs if run.summary.is_file())


def comparison_rows(comparison: Comparison) -> Iterator[Row]:
    question = comparison.question
    varied = [*dict.fromkeys(key for own in question.variants.values() for key in own)]
    for budget, name, seed in product(question.budgets, question.variants, question.seeds):
        run, tuned = (
            comparison.run_folder(budget, name, f"seed-{seed}{x}") for x in ("", "-tuned")
        )
        if run.summary.is_file():
            task = (
                tuned.read_summary()["valid"] if tuned.summary.is_file() else zero_shot_scores(run)
            )
            yield {"variant": name} | _row(run, varied) | _figures(task, "task_")


def _row(run: RunFolder, keys: Sequence[str]) -> Row:
    settings, summary = as_flat(run.read_settings()), run.read_summary()
    return (
        {"run": str(run.path)}
        | {key: settings[key] for key in ("budget", "seed", *keys, "optimizer.lr")}
        | {key: summary.get(key) for key in _FACTS}
        | _figures(summary["valid"])
    )


def _figures(scores: Row | None, prefix: str = "") -> Row:
    return {prefix + key: value for key, value in (scores or {}).items() if type(value) is float}


def scaling_points(comparison: Comparison) -> list[Point] | None:
    """None unless it is one over sizes and budgets, judged by a loss."""
    question = comparison.question
    variants = [*question.variants.values()]
    varied = {
        key for own in variants for key in own if any(x.get(key) != own[key] for x in variants)
    }
    is_over_sizes = varied & _SIZES and varied <= {*_SIZES, "optimizer.lr", "batch.size"}
    if question.task or not (question.budgets[1:] and is_over_sizes):
        return None
    return [
        Point(parse_budget(row["budget"]).size, row["parameters"], row["tokens"], loss)
        for row in comparison_rows(comparison)
        if row["status"] == "finished" and (loss := row.get(comparison.metric))
    ]
