"""The commands that measure and compare."""

import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shoestring.api.arguments import Overrides, to_amount, to_path, to_prices, to_request
from shoestring.api.inference import ZERO_SHOT_TASKS, task_name
from shoestring.distributed.env import world_size
from shoestring.errors import InputError
from shoestring.readers.sources import HUB, absolute, matches
from shoestring.readers.spooling import Corpus
from shoestring.settings.keys import Flat, flatten
from shoestring.study.records import ComparisonSummary
from shoestring.study.variants import Grid, Variants, parse_variants
from shoestring.utils.files import PathLike, require_vacant, write_json
from shoestring.utils.global_state import float32_by_default
from shoestring.utils.plugins import require
from shoestring.utils.signals import Control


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
    parsed = parse_variants(
        variants, None if variants_file is None else to_path(variants_file), grid
    )
    budgets = _budgets([budget] if isinstance(budget, str) else [*budget])
    share = re.fullmatch(r"(\d{1,9})/(\d{1,9})", part or "1/1")
    if not share or not 1 <= int(share[1]) <= int(share[2]):
        raise InputError(
            f"--part {part} is not one of several. Write it like 2/8, counting from 1."
        )
    if not 1 <= seeds <= 1000 or search not in (0, *range(2, 20)):
        raise InputError("--seeds must be from 1 to 1,000, and --search from 2 to 19.")
    flags = {"budget": budgets[-1], "recipe": recipe, "seed": seed, "prices": to_prices(prices)}
    task, settings = task and task_name(task), flatten(settings or {})
    if settings.get("task.name"):
        raise InputError("compare takes its task from --task. Leave out --set task.name.")
    of_task = {key: settings.pop(key) for key in [*settings] if task and key.startswith("task.")}
    measure = _measure(task, data, task_budget, of_task)
    request = to_request(corpus, valid, config, settings, **flags)
    request.require_corpus_and_budget()
    from shoestring.runs.train import Command
    from shoestring.study.compare import Comparison, Question
    from shoestring.study.report import write_report
    from shoestring.study.statistics import results as judged

    first, folder = request.settings.seed, to_path(out)
    tuning, scoring = (None, measure) if task in ZERO_SHOT_TASKS else (measure, None)
    question = Question(
        request.given, parsed, budgets, [*range(first, first + seeds)], search, tuning, scoring
    )
    comparison = Comparison.open(folder, question, request)
    command = Command(time.time(), None, control or Control(), (), quiet, None, None)
    if not comparison.run(command, int(share[1]) - 1, int(share[2])):
        return {"status": "incomplete", "metric": comparison.metric, "variants": []}
    with comparison.locked():
        summary = judged(comparison)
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
    folders = _folders(runs)
    if svg:
        require_vacant(to_path(svg), "Choose another folder for --svg.")
    path = to_path(out) if out else (Path() if len(folders) > 1 else folders[0]) / "report.html"
    if out and (path.suffix.lower() not in (".html", ".htm") or not path.parent.is_dir()):
        raise InputError(f"--out {out} should be a .html file in a folder that exists.")
    from shoestring.study.report import write_report

    write_report(folders, path, to_path(svg) if svg else None)
    return path


def results(runs: PathLike | Iterable[PathLike]) -> list[dict[str, Any]]:
    """A row for each run of these runs or comparisons, as `pandas.DataFrame` takes them."""
    from shoestring.study.table import tidy_table

    return tidy_table(_folders(runs))


def _folders(runs: PathLike | Iterable[PathLike]) -> list[Path]:
    if not (folders := [*map(to_path, [runs] if isinstance(runs, str | os.PathLike) else runs)]):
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
    if path.exists() or not path.parent.is_dir():
        raise InputError(f"--out {out} must be a new file in a folder that exists. Choose another.")
    from shoestring.planning.calibrate import measure_prices

    request = request.fixing({"budget": str(request.settings.budget or "1m"), "prices": None})
    prices = measure_prices(request).model_dump()
    write_json(path, prices)
    return prices


def _budgets(texts: list[str]) -> list[str]:
    amounts = [*filter(None, (to_amount("--budget", text) for text in texts))]
    if len({amount.unit for amount in amounts}) != 1:
        raise InputError("Give --budget once or more, all in one unit, such as --budget 1m.")
    return [str(amount) for amount in sorted(set(amounts), key=lambda amount: amount.size)]


def _measure(
    task: str | None, data: PathLike | None, budget: str | None, settings: Flat
) -> Flat | None:
    """The settings of the fine-tuning or the zero-shot scoring that judges each model."""
    if not (task or data or budget):
        return None
    if not task or not data:
        raise InputError("To judge by a task, name one --task and its --data.")
    is_zero_shot, where = task in ZERO_SHOT_TASKS, os.fspath(data)
    if is_zero_shot and budget:
        raise InputError(f"--task {task} is scored without fine-tuning. Leave out --task-budget.")
    flags = {} if is_zero_shot else {"task.name": task, "budget": budget}
    asked = to_request(data, None, None, settings, **flags)
    if not (where.startswith(HUB) or to_path(data).exists() or matches(where)):
        raise InputError(f"Cannot find --data {data}. Name a file or a folder.")
    return asked.given | {"task.name": task, "corpus": [absolute(where)]}
