"""One HTML page that needs nothing else, on a run, several runs or a comparison."""

import base64
import hashlib
import re
from collections import deque
from collections.abc import Mapping, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

import numpy as np

from shoestring.errors import InputError
from shoestring.observers.files import read_metrics
from shoestring.records import Line
from shoestring.scoring.verdict import figure, verdict
from shoestring.settings.keys import shareable
from shoestring.store.run_folder import RunFolder
from shoestring.study.charts import COLOURS, Curve, grid_chart, line_chart, scaling_charts
from shoestring.study.compare import RECORD, Comparison
from shoestring.study.records import ComparisonSummary, Scaling
from shoestring.study.table import scaling_points
from shoestring.utils.console import printable
from shoestring.utils.files import column_names, read_json, to_csv, write_text
from shoestring.utils.units import parse_budget

Row = dict[str, object]  # of a table
_CHARTS = [  # the key across, the name of the axis up, and its key
    ("progress", "training loss", "loss"),
    ("tokens", "training loss", "loss"),
    ("seconds", "training loss", "loss"),
    ("progress", "learning rate", "lr"),
    ("progress", "rows read per update", "rows"),
    ("progress", "active layers", "layers"),
    ("progress", "gradient norm", "gradient_norm"),
    ("progress", "tokens per second", "tokens_per_second"),
]
_MOST_RECOVERIES, _MOST_SAMPLES = 50, 5
_AXES = {"progress": "share of the budget"}
_HOW_JUDGED = (
    "<p>The difference from the first variant is paired by seed. Its intervals hold together with "
    "96% confidence. An untuned verdict may only mean that a variant was given a poor rate.</p>"
)
_HOW_SURE = (
    "<p>Each score is on the same held-out rows or folds, with its standard error. A difference is "
    "within the noise if it is under two standard errors of that difference.</p>"
)
_MOST_POINTS = 160
_LAW_COLUMNS = ["quantity", "budget", "value", "from", "to"]


class Thinned:
    """Any number of rows, held as a few means of neighbours, which also smooths. None is NaN."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._rows, self._rows_per_point = names, 0, 1
        self._sums = np.zeros((_MOST_POINTS, len(names)))

    def add(self, row: Mapping[str, float | None]) -> None:
        if self._rows == _MOST_POINTS * self._rows_per_point:
            merged = self._sums[::2] + self._sums[1::2]
            self._sums = np.concatenate([merged, np.zeros_like(merged)])
            self._rows_per_point *= 2
        values = np.array([row.get(name) for name in self._names], dtype=float)
        self._sums[self._rows // self._rows_per_point] += values
        self._rows += 1

    def __getitem__(self, name: str) -> np.ndarray:
        counts = np.diff(np.arange(0, self._rows, self._rows_per_point), append=self._rows)
        return self._sums[: len(counts), self._names.index(name)] / counts


class RunView:
    """A run, as far as it has got, in memory that does not grow with its length."""

    def __init__(self, name: str, folder: RunFolder, colour: int) -> None:
        if not folder.has_begun() or not folder.metrics.exists():
            raise InputError(f"{folder.path} holds no run or comparison. Name the folder of one.")
        self.name, self.colour = name, COLOURS[colour % len(COLOURS)]
        settings = folder.read_settings()
        self.settings = shareable(settings) | {
            "prices": settings.prices and Path(settings.prices).name
        }
        self.summary: Mapping[str, Any] = (
            folder.read_summary() if folder.summary.exists() else {"status": "unfinished"}
        )
        self.updates = Thinned([*{key for across, _, up in _CHARTS for key in (across, up)}])
        self.scores = Thinned(["progress", "loss"])
        self.seconds: float | None = None
        self.samples = deque[str](maxlen=_MOST_SAMPLES)
        self.recoveries, self.later_recoveries = list[tuple[int, str]](), 0
        self.shares_samples = settings.log.share_samples  # they can quote the training text
        for line in read_metrics(folder.metrics, "update", "evaluation", "rollback", "sample"):
            self._note(line)

    def _note(self, line: Line) -> None:
        match line["event"]:
            case "update":
                self.updates.add(line | {"rows": line["plan"]["rows"]})
                self.seconds = line["seconds"]
                if line["skipped"]:
                    self._note_recovery(line["step"], f"skipped: {line['skipped']}")
            case "evaluation":
                self.scores.add(line | {"loss": line["valid"]["loss"]})
            case "rollback":
                self._note_recovery(line["step"], f"went back to step {line['to_step']}")
            case "sample":
                self.samples.append(line["text"])

    def _note_recovery(self, step: int, what: str) -> None:
        if len(self.recoveries) < _MOST_RECOVERIES:
            self.recoveries.append((step, what))
        else:
            self.later_recoveries += 1


def write_report(folders: Sequence[Path], out: Path, svg: Path | None = None) -> Path:
    """Returns the path of the CSV beside it, which holds the first table."""
    page = (files("shoestring.study") / "page.html").read_text(encoding="utf-8")
    earlier_page = _read_earlier_page(out, opening=page[: page.index("<style>")])
    runs, verdicts, legend = _gather(folders)
    curves, (figures, laws) = _charts(runs), _experiments(folders)
    table = verdicts or [_outcome(run) for run in runs]
    keys = (
        f'<span><i style="background:{colour}"></i>{escape(name)}</span>'
        for name, colour in legend.items()
    )
    sections = {
        "Verdict": _table(verdicts) + _HOW_JUDGED if verdicts else "",
        "Grids and scaling": _table(laws) + _images(figures),
        "Runs": _table([_outcome(run) for run in runs]),
        "Baselines": _baselines(runs),
        "Curves": f'<p class="legend">{"".join(keys)}</p>{_images(curves)}',
        "Where the time went, in seconds": _table([_time(run) for run in runs]),
        "Recoveries": _table([row for run in runs for row in _recoveries(run)]) or "<p>None.</p>",
        "Settings that differ" if runs[1:] else "Settings": _table(_settings(runs)),
        "Samples": "".join(_samples(run) for run in runs if run.shares_samples),
    }
    body = "".join(f"<h2>{title}</h2>{content}" for title, content in sections.items() if content)
    title = escape(", ".join(folder.resolve().name for folder in folders[:4]))
    columns = column_names(table)
    tables = {out.with_suffix(".csv"): "\ufeff" + to_csv(columns, table)}
    if laws:
        tables[out.with_name(f"{out.stem}-scaling.csv")] = "\ufeff" + to_csv(_LAW_COLUMNS, laws)
    for path, text in tables.items():
        _require_replaceable(path, text, earlier_page)
    marks = "".join(_mark(text.encode()) for text in tables.values())
    content = f"<title>{title}</title><h1>{title}</h1>{body}{marks}"
    write_text(out, page.replace("<!-- body -->", content))
    for path, text in tables.items():
        write_text(path, text)
    if svg:
        svg.mkdir(parents=True, exist_ok=True)
        for name, chart in (figures | curves).items():
            write_text(svg / f"{re.sub(r'[^A-Za-z0-9]+', '-', name)}.svg", chart)
    return out.with_suffix(".csv")


def _read_earlier_page(path: Path, opening: str) -> str:
    """Return the report that is to be replaced, if there is one. Any other file is refused."""
    if not path.exists():
        return ""
    if path.is_file() and (page := path.read_text("utf-8-sig", "replace")).startswith(opening):
        return page
    raise _in_the_way(path)


def _require_replaceable(path: Path, text: str, earlier_page: str) -> None:
    """A table may be replaced only by itself, or if it is as the earlier report wrote it."""
    if not path.exists():
        return
    if not path.is_file():
        raise _in_the_way(path)
    content = path.read_bytes()
    if content != text.encode() and _mark(content) not in earlier_page:
        raise _in_the_way(path)


def _mark(table: bytes) -> str:
    """Return the comment by which a page knows a table that was written with it."""
    return f"<!-- table {hashlib.sha256(table).hexdigest()} -->"


def _in_the_way(path: Path) -> InputError:
    return InputError(f"The report would replace {path}. Move it, or choose another --out.")


def _gather(folders: Sequence[Path]) -> tuple[list[RunView], list[Row], dict[str, str]]:
    runs, verdicts, legend = list[RunView](), list[Row](), dict[str, str]()
    for folder in folders:
        if seeds := sorted(folder.glob("*/seed-*/metrics.jsonl")):  # a suite
            for path in (each.parent for each in seeds):
                label = f"{folder.resolve().name}/{path.parent.name}"
                legend.setdefault(label, COLOURS[len(legend) % len(COLOURS)])
                name = f"{label}, {path.name.replace('-', ' ')}"
                runs.append(RunView(name, RunFolder(path), [*legend].index(label)))
            continue
        if not (folder / RECORD).exists():
            path = folder.resolve()
            name = "/".join(path.parts[-2:]) if path.name in legend else path.name
            runs.append(RunView(name, RunFolder(folder), len(legend)))
            legend[name] = runs[-1].colour
            continue
        comparison, summary = Comparison(folder), RunFolder(folder).summary
        question = comparison.question
        verdicts += (
            _verdicts(cast(ComparisonSummary, read_json(summary))) if summary.exists() else []
        )
        for budget, name in ((b, n) for b in question.budgets for n in question.variants):
            label, colour = f"{name} at {budget}" if question.budgets[1:] else name, len(legend)
            legend[label] = COLOURS[colour % len(COLOURS)]
            each = {
                seed: comparison.run_folder(budget, name, f"seed-{seed}") for seed in question.seeds
            }
            runs += [
                RunView(f"{label}, seed {n}", run, colour)
                for n, run in each.items()
                if run.metrics.exists()
            ]
    if not runs:
        raise InputError(f"No run in {folders[0]} has begun. Let the comparison go on first.")
    return runs, verdicts, legend


def _verdicts(summary: ComparisonSummary) -> list[Row]:
    return [
        {
            "budget": budget,
            "variant": row["name"],
            "verdict": row["verdict"],
            summary["metric"]: row["mean"],
            "difference from": row["interval"] and row["interval"][0],
            "difference to": row["interval"] and row["interval"][1],
            "tuning": summary["tuning"],
            "lr": row["lr"],
            "baseline's budget to catch up": row["catch_up"] and row["catch_up"]["factor"],
        }
        for budget, rows in summary["budgets"].items()
        for row in rows
    ]


def _experiments(folders: Sequence[Path]) -> tuple[dict[str, str], list[Row]]:
    """The charts of the finished comparisons, and the table of their scaling laws."""
    charts, laws = dict[str, str](), list[Row]()
    for folder in (f for f in folders if (f / RECORD).exists() and RunFolder(f).summary.exists()):
        comparison, prefix = Comparison(folder), f"{folder.resolve().name} " * bool(folders[1:])
        summary = cast(ComparisonSummary, read_json(RunFolder(folder).summary))
        for budget, rows in summary["budgets"].items():
            cells = [(comparison.question.variants[row["name"]], row["mean"]) for row in rows]
            if chart := grid_chart(cells, f"{summary['metric']} at {budget}"):
                charts[f"{prefix}grid at {budget}"] = chart
        if (fit := summary.get("scaling")) and (points := scaling_points(comparison)):
            unit = parse_budget(comparison.question.budgets[0]).unit
            found = scaling_charts(points, fit, summary["metric"], unit)
            charts |= {prefix + name: chart for name, chart in found.items()}
            laws += _law(fit)
    return charts, laws


def _law(fit: Scaling) -> list[Row]:
    if "problem" in fit:
        return [{"quantity": f"No fit. {fit['problem']}"}]
    rows: list[tuple[object, ...]] = [
        *(("best parameters", each["budget"], each["parameters"]) for each in fit["best"]),
        *(("best loss", each["budget"], each["loss"]) for each in fit["best"]),
        *(
            (f"exponent of {k}", None, x["value"], *x["interval"])
            for k, x in fit["exponents"].items()
        ),
        *(
            (f"forecast {key}", fit["forecast_budget"], x["value"], *x["interval"])
            for key, x in fit["forecast"].items()
        ),
    ]
    return [dict(zip(_LAW_COLUMNS, row, strict=False)) for row in rows]


def _images(charts: Mapping[str, str]) -> str:
    sources = {name: base64.b64encode(svg.encode()).decode() for name, svg in charts.items()}
    images = (
        f'<img alt="{escape(n)}" src="data:image/svg+xml;base64,{s}">' for n, s in sources.items()
    )
    return f'<div class="charts">{"".join(images)}</div>' if charts else ""


def _charts(runs: list[RunView]) -> dict[str, str]:
    held_out = [Curve(run.colour, run.scores["progress"], run.scores["loss"]) for run in runs]
    charts = [("held-out loss", "progress", held_out)] + [
        (up, across, [Curve(run.colour, run.updates[across], run.updates[key]) for run in runs])
        for across, up, key in _CHARTS
    ]
    return {
        f"{up} against {across}": line_chart(
            curves, _AXES.get(across, across), up, log=up == "gradient norm"
        )
        for up, across, curves in charts
    }


def _outcome(run: RunView) -> Row:
    scores = {k: v for k, v in (run.summary.get("valid") or {}).items() if isinstance(v, float)}
    facts = {key: run.summary.get(key) for key in ("status", "parameters", "steps", "tokens")}
    return {"run": run.name, "budget": run.settings["budget"], **facts, **scores}


def _baselines(runs: list[RunView]) -> str:
    rows: list[Row] = []
    for run in runs:
        if baselines := run.summary.get("baselines"):
            from shoestring.tasks.base import task_spec

            valid, metric = run.summary["valid"], task_spec(str(run.settings["task.name"])).metric
            scores = {"this model": valid, **baselines}
            missing = run.summary.get("baselines_missing", ())
            rows.append(
                {"run": run.name, "metric": metric}
                | {name: figure(each, metric) for name, each in scores.items()}
                | {"verdict": verdict(valid, baselines, metric, missing)}
            )
    return _table(rows) + _HOW_SURE if rows else ""


def _time(run: RunView) -> Row:
    kinds = {
        "set-up": "setup",
        "scoring": "evaluation",
        "saving": "saving",
        "baselines": "baseline",
    }
    training = "training, in reference time" if run.settings["prices"] else "training"
    row: Row = {"run": run.name, training: run.seconds}
    if run.summary.get("resumed_from_step") is not None:
        row["note"] = "resumed: the times off the clock are of its last start"
    row |= {name: run.summary.get(f"{key}_seconds") for name, key in kinds.items()}
    if proxy := run.summary.get("proxy"):
        row |= {"proxy training": proxy["seconds"], "proxy scoring": proxy["scoring_seconds"]}
    return row


def _recoveries(run: RunView) -> list[Row]:
    resumed = [(step, "resumed") for step in filter(None, [run.summary.get("resumed_from_step")])]
    events = sorted(run.recoveries + resumed)
    rows: list[Row] = [{"run": run.name, "step": step, "what": what} for step, what in events]
    more = f"and {run.later_recoveries:,} more, in metrics.jsonl"
    return [*rows, {"run": run.name, "what": more}] if run.later_recoveries else rows


def _settings(runs: list[RunView]) -> list[Row]:
    groups = {run.name.partition(", seed ")[0]: run.settings for run in runs}
    keys = [
        k for k in runs[0].settings if not runs[1:] or len({str(s[k]) for s in groups.values()}) > 1
    ]
    return [
        {"setting ": key} | {name: str(own[key]) for name, own in groups.items()} for key in keys
    ]


def _samples(run: RunView) -> str:
    texts = [*run.samples, *filter(None, [run.summary.get("sample")])]
    return "".join(
        f"<h3>{escape(run.name)}</h3><pre>{escape(printable(text))}</pre>" for text in texts
    )


def _table(rows: list[Row]) -> str:
    def cell(value: object) -> str:
        if isinstance(value, int | float):
            return f"<td class=number>{value:{'.4g' if isinstance(value, float) else ','}}</td>"
        return f"<td>{'' if value is None else escape(str(value))}</td>"

    names = [*dict.fromkeys(name for row in rows for name in row if row[name] is not None)]
    head = "".join(f"<th>{escape(name)}</th>" for name in names)
    body = "".join(f"<tr>{''.join(cell(row.get(name)) for name in names)}</tr>" for row in rows)
    return f'<div class="table"><table><tr>{head}</tr>{body}</table></div>' if rows else ""
