"""The commands that measure and compare."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

import shoestring
from shoestring.cli import options
from shoestring.cli.output import show, unfinished_status

if TYPE_CHECKING:
    from shoestring.study.records import ComparisonSummary, Estimate, Scaling, VariantResult

_LINE_WIDTH = 100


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
    """Train variants at an equal budget, and judge them.

    The verdicts say which variants are better or worse than the first.
    """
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
        return unfinished_status(control)
    lines = [*_describe_comparison(summary), f"Report: {Path(out, 'report.html')}"]
    show(summary, "\n".join(lines), as_json)
    return 0


def _describe_comparison(summary: "ComparisonSummary") -> list[str]:
    measure = summary["metric"]
    if "chance" in summary:
        measure += f" (chance {summary['chance']:.4f})"
    lines = [f"Mean {measure}, rates {summary['tuning']}. Intervals are of the gap to the first."]
    for budget, results in summary["budgets"].items():
        width = max(len(result["name"]) for result in results)
        for result in results:
            lines.append(f"{budget}  {result['name']:{width}}  {_describe_result(result)}")
            lines += _describe_changes(result, indent=len(budget) + 4)
    if "scaling" in summary:
        lines += _describe_scaling(summary["scaling"])
    return lines


def _describe_result(result: "VariantResult") -> str:
    parts = ["no score" if result["mean"] is None else f"{result['mean']:.4f}"]
    if "standard_error" in result:
        parts.append(f"(standard error {result['standard_error']:.4f})")
    parts.append(f"{result['verdict']:9}")
    if result["interval"] and result["verdict"] != "baseline":
        low, high = result["interval"]
        parts.append(f"{(low + high) / 2:+.4f} [{low:+.4f}, {high:+.4f}]")
    if needed := result["catch_up"]:
        parts.append(f"by the means, the baseline needs {needed['factor']:.3g} times the budget")
        if needed["extrapolated"]:
            parts[-1] += " (extrapolated)"
    if result["lr_at_edge"]:
        parts.append("best rate at the edge of the search")
    return "  ".join(parts)


def _describe_changes(result: "VariantResult", indent: int) -> list[str]:
    """Return the lines that name the settings which follow from a variant's own."""
    changes = [
        f"{change['setting']}={_shorten(change['value'])} (not {_shorten(change['baseline'])})"
        for change in result["also_changed"]
    ]
    if not changes:
        return []
    text = f"With it come {', '.join(changes)}."
    return [" " * indent + line for line in textwrap.wrap(text, _LINE_WIDTH - indent)]


def _shorten(value: object) -> object:
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _describe_scaling(fit: "Scaling") -> list[str]:
    if "problem" in fit:
        return [f"No scaling law is fitted. {fit['problem']}"]
    return [
        f"Exponents of the budget: {_list_estimates(fit['exponents'])}",
        f"At a budget of {fit['forecast_budget']:g}: {_list_estimates(fit['forecast'])}",
    ]


def _list_estimates(estimates: dict[str, "Estimate"]) -> str:
    figures = []
    for name, estimate in estimates.items():
        low, high = estimate["interval"]
        figures.append(f"{name} {estimate['value']:.4g} [{low:.4g}, {high:.4g}]")
    return ", ".join(figures)


def calibrate(
    out: Annotated[str, Option(metavar="FILE", help="The price file to write.")],
    budget: options.Budget = None,
    recipe: options.Recipe = None,
    config: options.Config = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Measure what updates cost on this machine.

    With that file, --prices gives the same run on any machine.
    """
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
    """Write an HTML page on runs or comparisons.

    It has their curves, times and settings, and needs no other file.
    """
    page = shoestring.report(runs, out, svg=svg)
    table = page.with_suffix(".csv")
    written = [str(path) for path in (page, table, *page.parent.glob(f"{page.stem}-scaling.csv"))]
    if svg:
        written.append(svg)
    text = f"Wrote {', '.join(written[:-1])} and {written[-1]}"
    show({"report": str(page), "table": str(table)}, text, as_json)
