"""The commands that measure and compare."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

import shoestring
from shoestring.cli import options
from shoestring.cli.output import show

if TYPE_CHECKING:
    from shoestring.study.records import Estimate, Scaling, VariantResult


def compare(
    context: Context,
    out: Annotated[str, Option(metavar="FOLDER", help="For the runs, the verdict and the report.")],
    corpus: options.Corpus = None,
    budget: Annotated[
        list[str] | None, Option(metavar="AMOUNT", help="Of each run; may be repeated.")
    ] = None,
    variant: Annotated[
        list[str] | None,
        Option(
            metavar="NAME:KEY=VALUE ...",
            help="Settings apart by spaces. The first is the baseline.",
        ),
    ] = None,
    variants: Annotated[
        str | None, Option(metavar="FILE", help="A YAML file of names and their settings.")
    ] = None,
    grid: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B,C", help="A variant for each value; repeat it for combinations."),
    ] = None,
    seeds: Annotated[int, Option(metavar="N", help="Runs of each variant.")] = 3,
    search: Annotated[
        int, Option(metavar="N", help="First try N learning rates for each variant.")
    ] = 0,
    task: Annotated[
        str | None,
        Option(metavar="NAME", help="Judge by fine-tuning on this task, or by a zero-shot one."),
    ] = None,
    data: Annotated[str | None, Option(metavar="PATH", help="That task's data.")] = None,
    task_budget: Annotated[
        str | None, Option(metavar="AMOUNT", help="Of each fine-tuning.")
    ] = None,
    part: Annotated[
        str | None, Option(metavar="I/N", help="Do only this job's share of the runs.")
    ] = None,
    recipe: options.Recipe = None,
    valid: options.Valid = None,
    seed: options.Seed = None,
    config: options.Config = None,
    assignments: options.Set = None,
    prices: options.Prices = None,
    as_json: options.Json = False,
) -> int:
    """Train variants at an equal budget, and say which are better than the first."""
    control, _ = context.obj
    summary = shoestring.compare(
        corpus or (),
        budget or (),
        out=out,
        variants=variant or (),
        variants_file=variants,
        grid=grid or (),
        seeds=seeds,
        search=search,
        task=task,
        data=data,
        task_budget=task_budget,
        part=part,
        recipe=recipe,
        valid=valid,
        seed=seed,
        config=config,
        settings=options.overrides(assignments),
        prices=prices,
        control=control,
    )
    if summary["status"] != "finished":
        show(summary, "Some runs are still to do. The same command goes on with them.", as_json)
        return 128 + control.signal if control.signal else 75
    chance = f" (chance {summary['chance']:.4f})" if "chance" in summary else ""
    measure = f"{summary['metric']}{chance}, {summary['tuning']}"
    lines = [f"{measure}; intervals are of the difference from the first"]
    for name, rows in summary["budgets"].items():
        width = max(len(row["name"]) for row in rows)
        for row in rows:
            lines.append(f"{name}  {row['name']:{width}}  {_describe(row)}")
            lines += _describe_changes(row, indent=len(name) + 4)
    lines += _describe_scaling(summary["scaling"]) if "scaling" in summary else []
    show(summary, "\n".join([*lines, f"Report: {Path(out, 'report.html')}"]), as_json)
    return 0


def _describe(row: "VariantResult") -> str:
    parts = ["no score" if row["mean"] is None else f"{row['mean']:.4f}", f"{row['verdict']:9}"]
    if "standard_error" in row:
        parts.insert(1, f"(standard error {row['standard_error']:.4f})")
    if row["interval"] and row["verdict"] != "baseline":
        parts.append("[{:+.4f}, {:+.4f}]".format(*row["interval"]))
    if needed := row["catch_up"]:
        guess = " (extrapolated)" if needed["extrapolated"] else ""
        parts.append(
            f"by the means, the baseline needs {needed['factor']:.3g} times the budget{guess}"
        )
    if row["lr_at_edge"]:
        parts.append("best rate at the edge of the search")
    return "  ".join(parts)


def _describe_changes(row: "VariantResult", indent: int) -> list[str]:
    changes = [
        f"{change['setting']}={change['value']} (not {change['baseline']})"
        for change in row["also_changed"]
    ]
    if not changes:
        return []
    text = f"With it come {', '.join(changes)}."
    return [" " * indent + line for line in textwrap.wrap(text, 100 - indent)]


def _describe_scaling(fit: "Scaling") -> list[str]:
    def figures(estimates: dict[str, "Estimate"]) -> str:
        form = "{} {:.4g} [{:.4g}, {:.4g}]"
        return ", ".join(form.format(k, x["value"], *x["interval"]) for k, x in estimates.items())

    if "problem" in fit:
        return [f"No scaling law is fitted. {fit['problem']}"]
    return [
        f"Exponents of the budget: {figures(fit['exponents'])}",
        f"At a budget of {fit['forecast_budget']:g}: {figures(fit['forecast'])}",
    ]


def calibrate(
    out: Annotated[str, Option(metavar="FILE", help="The price file to write.")],
    budget: options.Budget = None,
    recipe: options.Recipe = None,
    config: options.Config = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Measure what updates cost here, so that --prices gives the same run anywhere."""
    settings = options.overrides(assignments)
    prices = shoestring.calibrate(out, budget, recipe=recipe, config=config, settings=settings)
    show(prices, f"Wrote {len(prices['prices'])} prices for {prices['machine']} to {out}", as_json)


def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Runs or comparisons.")],
    out: Annotated[
        str | None, Option(metavar="FILE", help="The page; report.html if not given.")
    ] = None,
    svg: Annotated[
        str | None, Option(metavar="FOLDER", help="Also save each chart there, as SVG.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write one HTML page with the curves, times and settings of runs."""
    page = shoestring.report(runs, out, svg=svg)
    table = page.with_suffix(".csv")
    written = [page, table, *page.parent.glob(f"{page.stem}-scaling.csv"), *filter(None, [svg])]
    text = f"Wrote {', '.join(map(str, written[:-1]))} and {written[-1]}"
    show({"report": str(page), "table": str(table)}, text, as_json)
