"""The sections of a report on a run, several runs or a comparison."""

import re
from collections.abc import Sequence
from html import escape
from itertools import product
from pathlib import Path
from typing import cast

from shoestring.errors import InputError
from shoestring.scoring.verdict import figure, verdict
from shoestring.store.run_folder import RunFolder
from shoestring.study.charts import Curve, grid_chart, line_chart, nth_colour, scaling_charts
from shoestring.study.compare import RECORD, Comparison
from shoestring.study.evidence import (
    draw_evidence,
    explain_verdicts,
    list_differences,
    list_verdicts,
)
from shoestring.study.page import Page, Row, render_charts, render_legend, render_table
from shoestring.study.records import ComparisonSummary, Scaling
from shoestring.study.run_view import RunView
from shoestring.study.table import scaling_points
from shoestring.utils.console import printable
from shoestring.utils.csv_output import column_names, to_csv
from shoestring.utils.files import read_json, write_text
from shoestring.utils.units import parse_budget

_CURVES = [  # the column across, the column up, and the name of that axis
    ("progress", "loss", "training loss"),
    ("tokens", "loss", "training loss"),
    ("seconds", "loss", "training loss"),
    ("progress", "lr", "learning rate"),
    ("progress", "rows", "rows read per update"),
    ("progress", "layers", "active layers"),
    ("progress", "gradient_norm", "gradient norm"),
    ("progress", "tokens_per_second", "tokens per second"),
]
_AXES = {"progress": "share of the budget"}
_OFF_THE_CLOCK = {
    "set-up": "setup_seconds",
    "scoring": "evaluation_seconds",
    "saving": "saving_seconds",
    "baselines": "baseline_seconds",
}
_HOW_SURE = (
    "<p>Each score is on the same held-out rows or folds, with its standard error. A difference is "
    "within the noise if it is under two standard errors of that difference.</p>"
)
_LAW_COLUMNS = ["quantity", "budget", "value", "from", "to"]
_NAMES_IN_TITLE = 4


def write_report(folders: Sequence[Path], out: Path, svg: Path | None = None) -> Path:
    """Write one page that needs no other file, and return the path of its first table's CSV."""
    page = Page(out)
    found = _Contents(folders)
    runs = found.runs
    curves = _draw_curves(runs)
    outcomes = [_describe_outcome(run) for run in runs]
    recoveries = [row for run in runs for row in _list_recoveries(run)]
    settings_title = "Settings that differ" if len(runs) > 1 else "Settings"
    sections = {
        "Verdict": render_table(found.verdicts) + "".join(found.explanations),
        "How the variants differ": "".join(map(render_table, found.differences)),
        "Evidence": render_charts(found.evidence),
        "Grids and scaling": render_table(found.laws) + render_charts(found.charts),
        "Runs": render_table(outcomes),
        "Baselines": _render_with_note(_list_baselines(runs), _HOW_SURE),
        "Curves": render_legend(found.colours) + render_charts(curves) if curves else "",
        "Where the time went, in seconds": render_table([_describe_time(run) for run in runs]),
        "Recoveries": render_table(recoveries) or "<p>None.</p>",
        settings_title: "" if found.is_one_comparison else render_table(_list_settings(runs)),
        "Samples": "".join(_render_samples(run) for run in runs if run.shares_samples),
    }
    first_table = found.verdicts or outcomes
    tables = {out.with_suffix(".csv"): to_csv(column_names(first_table), first_table)}
    if found.laws:
        tables[out.with_name(f"{out.stem}-scaling.csv")] = to_csv(_LAW_COLUMNS, found.laws)
    title = ", ".join(folder.resolve().name for folder in folders[:_NAMES_IN_TITLE])
    page.write(title, sections, tables)
    if svg:
        _save_charts(found.evidence | found.charts | curves, svg)
    return out.with_suffix(".csv")


class _Contents:
    """All that some folders hold: their runs, and the verdicts and charts of any comparison."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.runs: list[RunView] = []
        self.colours: dict[str, str] = {}  # by the label that the seeds of a run share
        self.verdicts: list[Row] = []
        self.explanations: list[str] = []  # as HTML
        self.differences: list[list[Row]] = []  # a table for each comparison
        self.evidence: dict[str, str] = {}
        self.charts: dict[str, str] = {}
        self.laws: list[Row] = []
        self._has_several_folders = len(folders) > 1
        for folder in folders:
            if suite := sorted(folder.glob("*/seed-*/metrics.jsonl")):
                self._add_suite(folder, [path.parent for path in suite])
            elif (folder / RECORD).exists():
                self._add_comparison(Comparison(folder))
            else:
                self._add_run(folder)
        if not self.runs:
            raise InputError(f"No run in {folders[0]} has begun. Let the comparison go on first.")

    @property
    def is_one_comparison(self) -> bool:
        return bool(self.differences) and not self._has_several_folders

    def _colour_of(self, label: str) -> str:
        return self.colours.setdefault(label, nth_colour(len(self.colours)))

    def _add_run(self, folder: Path) -> None:
        path = folder.resolve()
        name = path.name
        if name in self.colours:
            name = "/".join(path.parts[-2:])
        self.runs.append(RunView(name, RunFolder(folder), self._colour_of(name)))

    def _add_suite(self, folder: Path, runs: list[Path]) -> None:
        for path in runs:
            label = f"{folder.resolve().name}/{path.parent.name}"
            name = f"{label}, {path.name.replace('-', ' ')}"
            self.runs.append(RunView(name, RunFolder(path), self._colour_of(label)))

    def _add_comparison(self, comparison: Comparison) -> None:
        question = comparison.question
        for budget, name in product(question.budgets, question.variants):
            label = f"{name} at {budget}" if len(question.budgets) > 1 else name
            colour = self._colour_of(label)
            for seed, run in comparison.final_runs(budget, name).items():
                if run.metrics.exists():
                    self.runs.append(RunView(f"{label}, seed {seed}", run, colour))
        path = RunFolder(comparison.folder).summary
        if path.exists():
            summary = cast(ComparisonSummary, read_json(path))
            self.verdicts += list_verdicts(summary)
            self.explanations.append(f"<p>{escape(explain_verdicts(comparison, summary))}</p>")
            self.differences.append(list_differences(comparison))
            self._add_charts(comparison, summary)

    def _add_charts(self, comparison: Comparison, summary: ComparisonSummary) -> None:
        """Add a finished comparison's evidence and grids, and its scaling law if it has one."""
        question = comparison.question
        charts: dict[str, str] = {}
        for budget, rows in summary["budgets"].items():
            cells = [(question.variants[row["name"]], row["mean"]) for row in rows]
            if chart := grid_chart(cells, f"{summary['metric']} at {budget}"):
                charts[f"grid at {budget}"] = chart
        if "scaling" in summary and (points := scaling_points(comparison)):
            unit = parse_budget(question.budgets[0]).unit
            charts |= scaling_charts(points, summary["scaling"], summary["metric"], unit)
            self.laws += _describe_law(summary["scaling"])
        prefix = f"{comparison.folder.resolve().name} " if self._has_several_folders else ""
        self.charts |= {prefix + name: chart for name, chart in charts.items()}
        evidence = draw_evidence(comparison, summary)
        self.evidence |= {prefix + name: chart for name, chart in evidence.items()}


def _describe_law(fit: Scaling) -> list[Row]:
    """Return the rows of a scaling law's table, or the reason why there is no law."""
    if "problem" in fit:
        return [{"quantity": f"No fit. {fit['problem']}"}]
    rows: list[tuple[object, ...]] = []
    rows += [("best parameters", best["budget"], best["parameters"]) for best in fit["best"]]
    rows += [("best loss", best["budget"], best["loss"]) for best in fit["best"]]
    for name, exponent in fit["exponents"].items():
        rows.append((f"exponent of {name}", None, exponent["value"], *exponent["interval"]))
    for name, guess in fit["forecast"].items():
        rows.append(
            (f"forecast {name}", fit["forecast_budget"], guess["value"], *guess["interval"])
        )
    return [dict(zip(_LAW_COLUMNS, row, strict=False)) for row in rows]


def _draw_curves(runs: list[RunView]) -> dict[str, str]:
    """Return the SVG charts, by name, in which each run is one line. Flat ones are left out."""
    held_out = [Curve(run.colour, run.scores["progress"], run.scores["loss"]) for run in runs]
    charts = {
        "held-out loss against progress": line_chart(held_out, _AXES["progress"], "held-out loss")
    }
    for across, up, title in _CURVES:
        curves = [Curve(run.colour, run.updates[across], run.updates[up]) for run in runs]
        chart = line_chart(curves, _AXES.get(across, across), title, log=up == "gradient_norm")
        charts[f"{title} against {across}"] = chart
    return {name: chart for name, chart in charts.items() if chart}


def _save_charts(charts: dict[str, str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, chart in charts.items():
        stem = re.sub(r"[^A-Za-z0-9]+", "-", name)
        write_text(folder / f"{stem}.svg", chart)


def _describe_outcome(run: RunView) -> Row:
    facts = {key: run.summary.get(key) for key in ("status", "parameters", "steps", "tokens")}
    valid = run.summary.get("valid") or {}
    scores = {name: value for name, value in valid.items() if isinstance(value, float)}
    return {"run": run.name, "budget": run.settings["budget"], **facts, **scores}


def _list_baselines(runs: list[RunView]) -> list[Row]:
    """Return a row for each fine-tuning run, with its score beside those of its baselines."""
    return [_describe_baselines(run) for run in runs if run.summary.get("baselines")]


def _describe_baselines(run: RunView) -> Row:
    from shoestring.tasks.base import task_spec

    metric = task_spec(str(run.settings["task.name"])).metric
    valid = run.summary["valid"]
    baselines = run.summary["baselines"]
    row: Row = {"run": run.name, "metric": metric, "this model": figure(valid, metric)}
    row |= {name: figure(scores, metric) for name, scores in baselines.items()}
    missing = run.summary.get("baselines_missing", ())
    row["verdict"] = verdict(valid, baselines, metric, missing, run.summary.get("probe"))
    return row


def _describe_time(run: RunView) -> Row:
    training = "training, in reference time" if run.settings["prices"] else "training"
    row: Row = {"run": run.name, training: run.seconds}
    if run.summary.get("resumed_from_step") is not None:
        row["note"] = "resumed: the times off the clock are of its last start"
    row |= {name: run.summary.get(key) for name, key in _OFF_THE_CLOCK.items()}
    if proxy := run.summary.get("proxy"):
        row |= {"proxy training": proxy["seconds"], "proxy scoring": proxy["scoring_seconds"]}
    return row


def _list_recoveries(run: RunView) -> list[Row]:
    """Return a row for each time that a run skipped an update, rolled back or was resumed."""
    events = list(run.recoveries)
    if step := run.summary.get("resumed_from_step"):
        events.append((step, "resumed"))
    rows: list[Row] = [{"run": run.name, "step": at, "what": what} for at, what in sorted(events)]
    if run.later_recoveries:
        more = f"and {run.later_recoveries:,} more, in metrics.jsonl"
        rows.append({"run": run.name, "what": more})
    return rows


def _list_settings(runs: list[RunView]) -> list[Row]:
    """Return a row for each setting of a single run, or for each in which several runs differ."""
    groups = {run.name.partition(", seed ")[0]: run.settings for run in runs}
    rows: list[Row] = []
    for key in runs[0].settings:
        values = {name: str(settings[key]) for name, settings in groups.items()}
        if len(runs) == 1 or len(set(values.values())) > 1:
            rows.append({"setting ": key, **values})  # by its space, no run's name takes its place
    return rows


def _render_samples(run: RunView) -> str:
    texts = list(run.samples)
    if last := run.summary.get("sample"):
        texts.append(last)
    heading = f"<h3>{escape(run.name)}</h3>"
    return "".join(f"{heading}<pre>{escape(printable(text))}</pre>" for text in texts)


def _render_with_note(rows: list[Row], note: str) -> str:
    """Return a table and the note that explains it, or nothing if there are no rows."""
    if not rows:
        return ""
    return render_table(rows) + note
