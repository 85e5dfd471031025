"""The commands that measure and compare."""

import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shoestring.api.arguments import (
    Overrides,
    data_exists,
    require_seed_count,
    to_amount,
    to_optional_path,
    to_path,
    to_prices,
    to_request,
)
from shoestring.api.inference import ZERO_SHOT_TASKS, task_name
from shoestring.distributed.env import world_size
from shoestring.errors import InputError
from shoestring.readers.sources import absolute
from shoestring.readers.spooling import Corpus
from shoestring.settings.keys import Flat, flatten
from shoestring.study.records import ComparisonSummary
from shoestring.study.variants import Grid, Variants, parse_variants
from shoestring.utils.files import PathLike, require_new_file, require_vacant, write_json
from shoestring.utils.global_state import float32_by_default
from shoestring.utils.plugins import require
from shoestring.utils.signals import Control

_SEARCH_SIZES = range(2, 20)  # rates that --search tries


@float32_by_default()
def compare(
    corpus: Corpus,
    budget: str | Iterable[str],
    *,
    out: PathLike,
    variants: Variants = (),
    variants_file: PathLike | None = None,
    grid: Grid = (),
    seeds: int = 3,
    search: int = 0,
    task: str | None = None,
    data: PathLike | None = None,
    task_budget: str | None = None,
    part: str | None = None,
    recipe: str | None = None,
    valid: Corpus | None = None,
    seed: int | None = None,
    config: PathLike | None = None,
    settings: Overrides | None = None,
    prices: PathLike | None = None,
    control: Control | None = None,
    quiet: bool = False,
) -> ComparisonSummary:
    """Train each variant with each seed at each budget, and judge it against the first.

    `variants` maps names to settings, and `grid` settings to their values, of which each variant
    gets every combination. `status` is `incomplete` while any run is still to do.
    With a `task`, its score on `data` is the measure, and it gets the `task.*` of `settings`.
    """
    require("compare", "scipy", "matplotlib")
    if world_size() > 1:
        raise InputError("compare does not run under torchrun. Start one job for each --part.")
    parsed = parse_variants(variants, to_optional_path(variants_file), grid)
    budgets = _sort_budgets(budget)
    part_number, part_count = _parse_part(part)
    require_seed_count(seeds)
    if search != 0 and search not in _SEARCH_SIZES:
        raise InputError(f"--search must be from {_SEARCH_SIZES[0]} to {_SEARCH_SIZES[-1]}.")
    overrides = flatten(settings or {})
    if overrides.get("task.name"):
        raise InputError("compare takes its task from --task. Leave out --set task.name.")
    for_task: Flat = {}
    if task:
        task = task_name(task)
        for_task = {key: overrides.pop(key) for key in list(overrides) if key.startswith("task.")}
    measure = _resolve_measure(task, data, task_budget, for_task)
    flags = {"budget": budgets[-1], "recipe": recipe, "seed": seed, "prices": to_prices(prices)}
    request = to_request(corpus, valid, config, overrides, **flags)
    request.require_corpus_and_budget()
    from shoestring.runs.train import Command
    from shoestring.study.compare import Comparison
    from shoestring.study.question import Question
    from shoestring.study.report import write_report
    from shoestring.study.summary import summarise_comparison

    first_seed = request.settings.seed
    all_seeds = list(range(first_seed, first_seed + seeds))
    if task in ZERO_SHOT_TASKS:
        question = Question(request.given, parsed, budgets, all_seeds, search, None, measure)
    else:
        question = Question(request.given, parsed, budgets, all_seeds, search, measure, None)
    folder = to_path(out)
    comparison = Comparison.open(folder, question, request)
    command = Command(time.time(), None, control or Control(), (), quiet, None, None)
    if not comparison.run(command, part_number - 1, part_count):
        return {"status": "incomplete", "metric": comparison.metric, "variants": []}
    with comparison.locked():
        summary = summarise_comparison(comparison)
        write_json(folder / "summary.json", summary)
        write_report([folder], folder / "report.html")
    return summary


def report(
    runs: PathLike | Iterable[PathLike], out: PathLike | None = None, *, svg: PathLike | None = None
) -> Path:
    """Write one HTML page on these runs or comparisons, and its main table as CSV beside it.

    With `svg`, a new or empty folder, each chart also goes there as a file.
    """
    require("report", "matplotlib")
    folders = _list_folders(runs)
    charts = to_optional_path(svg or None)
    if charts:
        require_vacant(charts, "Choose another folder for --svg.")
    path = _choose_report_path(folders, out)
    from shoestring.study.report import write_report

    write_report(folders, path, charts)
    return path


def _choose_report_path(folders: list[Path], out: PathLike | None) -> Path:
    """Return `out`, or else report.html in the only folder, or in the working one."""
    if out:
        path = to_path(out)
        if path.suffix.lower() not in (".html", ".htm") or not path.parent.is_dir():
            raise InputError(f"--out {out} should be a .html file in a folder that exists.")
        return path
    if len(folders) == 1:
        return folders[0] / "report.html"
    return Path("report.html")


def results(runs: PathLike | Iterable[PathLike]) -> list[dict[str, Any]]:
    """Return a row for each run of these runs or comparisons, as `pandas.DataFrame` takes them."""
    from shoestring.study.table import tidy_table

    return tidy_table(_list_folders(runs))


def _list_folders(runs: PathLike | Iterable[PathLike]) -> list[Path]:
    if isinstance(runs, str | os.PathLike):
        return [to_path(runs)]
    folders = [to_path(run) for run in runs]
    if not folders:
        raise InputError("There is nothing to report on. Name a run or a comparison.")
    return folders


@float32_by_default()
def calibrate(
    out: PathLike,
    budget: str | None = None,
    *,
    recipe: str | None = None,
    config: PathLike | None = None,
    settings: Overrides | None = None,
) -> dict[str, Any]:
    """Measure a price file, for the model that `budget` (or a minute) buys on this machine."""
    request = to_request((), None, config, settings, budget=budget, recipe=recipe)
    path = to_path(out)
    require_new_file(path)
    from shoestring.planning.calibrate import measure_prices

    request = request.override(
        {"budget": str(request.settings.budget or "1m"), "prices": None}, "command"
    )
    prices = measure_prices(request).model_dump()
    write_json(path, prices)
    return prices


def _parse_part(part: str | None) -> tuple[int, int]:
    """Turn `2/8` into (2, 8). Without --part, there is one part."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", part or "1/1")
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(
            f"--part {part} is not one of several. Write it like 2/8, counting from 1."
        )
    return int(match[1]), int(match[2])


def _sort_budgets(texts: str | Iterable[str]) -> list[str]:
    """Return the distinct budgets, the smallest first. They must share a unit."""
    if isinstance(texts, str):
        texts = [texts]
    parsed = [to_amount("--budget", text) for text in texts]
    amounts = {amount for amount in parsed if amount}
    if len({amount.unit for amount in amounts}) != 1:
        raise InputError("Give --budget once or more, all in one unit, such as --budget 1m.")
    return [str(amount) for amount in sorted(amounts, key=lambda amount: amount.size)]


def _resolve_measure(
    task: str | None, data: PathLike | None, budget: str | None, settings: Flat
) -> Flat | None:
    """Return the settings of the fine-tuning or zero-shot scoring that judges each model."""
    if not (task or data or budget):
        return None
    if not task or not data:
        raise InputError("To judge by a task, name one --task and its --data.")
    flags = {}
    if task not in ZERO_SHOT_TASKS:
        flags = {"task.name": task, "budget": budget}
    elif budget:
        raise InputError(f"--task {task} is scored without fine-tuning. Leave out --task-budget.")
    request = to_request(data, None, None, settings, **flags)
    if not data_exists(os.fspath(data)):
        raise InputError(f"Cannot find --data {data}. Name a file or a folder.")
    return request.given | {"task.name": task, "corpus": [absolute(os.fspath(data))]}
