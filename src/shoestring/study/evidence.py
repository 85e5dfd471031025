"""What a report shows of a finished comparison: its verdicts, and what they rest on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shoestring.settings.keys import as_flat, build, shareable
from shoestring.study.charts import new_axes, nth_colour, to_svg
from shoestring.study.compare import Comparison
from shoestring.study.page import Row
from shoestring.study.records import ComparisonSummary, VariantResult
from shoestring.study.statistics import subtract
from shoestring.utils.units import counted, parse_budget

_MOST_IN_LEGEND = 8  # as many as there are colours


def explain_verdicts(comparison: Comparison, summary: ComparisonSummary) -> str:
    """Return the sentences that say what the verdicts measure, and how sure they are."""
    question = comparison.question
    better = "higher" if question.task else "lower"
    tuning = "Rates were not searched, so a variant may have lost only by a poor one."
    if question.search:
        tuning = "Each variant's rate was searched, on another seed and other held-out text."
    return (
        f"The measure is {_title(summary)}, of which {better} is better: the mean of "
        f"{counted(len(question.seeds), 'seed')}. Each difference is from "
        f"{next(iter(question.variants))}, paired by seed. The intervals are Student's, and "
        f"the chance that any of them misses is at most 4%. {tuning}"
    )


def list_verdicts(summary: ComparisonSummary) -> list[Row]:
    """Return a row for each variant at each budget."""
    rows: list[Row] = []
    for budget, results in summary["budgets"].items():
        for result in results:
            low, high = result["interval"] or (None, None)
            catch_up = result["catch_up"]
            rows.append(
                {
                    "budget": budget,
                    "variant": result["name"],
                    "verdict": result["verdict"],
                    summary["metric"]: result["mean"],
                    "mean difference": subtract(result["mean"], results[0]["mean"]),
                    "interval's low end": low,
                    "interval's high end": high,
                    "tuning": "best rate at an edge" if result["lr_at_edge"] else summary["tuning"],
                    "lr": result["lr"],
                    "baseline's budget to catch up": catch_up and catch_up["factor"],
                }
            )
    return rows


def list_differences(comparison: Comparison) -> list[Row]:
    """Return a row for each setting in which the variants differ, with the budgets where so."""
    budgets: dict[tuple[str, ...], list[str]] = {}  # by the setting and its values
    for budget in comparison.question.budgets:
        for difference in _find_differences(comparison, budget):
            budgets.setdefault(difference, []).append(budget)
    rows: list[Row] = []
    for (key, *values), where in budgets.items():
        by_variant = dict(zip(comparison.question.variants, values, strict=True))
        # By their spaces, no variant's name takes the place of these columns.
        rows.append({"setting ": key, "budget ": ", ".join(where), **by_variant})
    return rows


def _find_differences(comparison: Comparison, budget: str) -> Iterator[tuple[str, ...]]:
    """Yield each setting that differs, and then its values. A private value is only numbered."""
    variants = [
        build(comparison.final_settings(budget, name)) for name in comparison.question.variants
    ]
    whole = [as_flat(settings) for settings in variants]
    public = [shareable(settings) for settings in variants]
    for key in whole[0]:
        values = [_format_setting(settings[key]) for settings in whole]
        distinct = list(dict.fromkeys(values))
        if len(distinct) == 1:
            continue
        shown = [_format_setting(settings.get(key)) for settings in public]
        if shown != values:  # they may hold a path or the user's text
            shown = [f"choice {distinct.index(value) + 1}" for value in values]
        yield (key, *shown)


def _format_setting(value: object) -> str:
    """Return a setting's value for people to read."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(value)


def draw_evidence(comparison: Comparison, summary: ComparisonSummary) -> dict[str, str]:
    """Return charts of the verdicts' measure, the differences in it, and the searches of rates."""
    measure = _title(summary)
    charts = {f"{measure} against budget": _draw_against_budget(summary)}
    for budget, results in summary["budgets"].items():
        charts[f"differences at {budget}"] = _draw_differences(results, measure, budget)
    for budget in summary["budgets"]:
        charts[f"rates searched at {budget}"] = _draw_search(comparison, budget)
    return {name: chart for name, chart in charts.items() if chart}


def _title(summary: ComparisonSummary) -> str:
    return summary["metric"].replace("_", " ")


def _draw_against_budget(summary: ComparisonSummary) -> str | None:
    """Draw each seed's score and the mean: by budget or, if there is only one, by variant."""
    tables = summary["budgets"]
    if not any(_known(result["scores"]) for results in tables.values() for result in results):
        return None
    if len(tables) == 1:
        [(budget, results)] = tables.items()
        return _draw_seeds(results, f"{_title(summary)} of each seed, at {budget}")
    sizes = [parse_budget(budget).size for budget in tables]
    axes = new_axes("budget", _title(summary))
    for number, results in enumerate(zip(*tables.values(), strict=True)):
        colour = nth_colour(number)
        means = [result["mean"] for result in results]
        axes.plot(sizes, means, color=colour, linewidth=1.1, label=results[0]["name"])
        for size, result in zip(sizes, results, strict=True):
            scores = _known(result["scores"])
            axes.plot([size] * len(scores), scores, "o", color=colour, markersize=3)
    axes.set_xscale("log")
    axes.set_xticks(sizes, list(tables))
    axes.minorticks_off()
    _add_legend(axes)
    return to_svg(axes)


def _draw_seeds(results: Sequence[VariantResult], title: str) -> str:
    axes = _new_axes_by_variant(results, title)
    for row, result in enumerate(results):
        scores = _known(result["scores"])
        axes.plot(scores, [row] * len(scores), "o", color=nth_colour(row), markersize=4, alpha=0.7)
        if result["mean"] is not None:
            axes.plot(result["mean"], row, "|", color=nth_colour(row), markersize=14)
    return to_svg(axes)


def _draw_differences(results: Sequence[VariantResult], measure: str, budget: str) -> str | None:
    """Draw each variant's mean difference from the baseline, within its interval."""
    baseline, *others = results
    if not any(result["interval"] for result in others):
        return None
    axes = _new_axes_by_variant(others, f"{measure} less the baseline's, at {budget}")
    axes.axvline(0, color="grey", linewidth=0.8)
    for row, result in enumerate(others):
        if result["interval"]:
            colour = nth_colour(row + 1)
            axes.plot(result["interval"], [row, row], color=colour)
            axes.plot(subtract(result["mean"], baseline["mean"]), row, "o", color=colour)
    return to_svg(axes)


def _draw_search(comparison: Comparison, budget: str) -> str | None:
    """Draw each variant's score against the rates that were tried, and ring the chosen one."""
    searches = {
        name: comparison.searched_rates(budget, name) for name in comparison.question.variants
    }
    if not any(_known(list(scores.values())) for scores in searches.values()):
        return None
    axes = new_axes(f"learning rate, at {budget}", comparison.metric.replace("_", " "))
    for number, (name, scores) in enumerate(searches.items()):
        _draw_rates(axes, name, scores, nth_colour(number))
    axes.set_xscale("log")
    _add_legend(axes)
    return to_svg(axes)


def _draw_rates(axes: Any, name: str, scores: Mapping[float, float | None], colour: str) -> None:
    """Draw one search. A rate at which the run failed is a cross at the top."""
    known = {rate: score for rate, score in scores.items() if score is not None}
    axes.plot(list(known), list(known.values()), "o-", color=colour, markersize=3, label=name)
    if known:
        best = min(known, key=lambda rate: known[rate])
        axes.plot(best, known[best], "o", color=colour, markersize=9, fillstyle="none")
    for rate in scores.keys() - known.keys():
        axes.plot(rate, 0.97, "x", color=colour, transform=axes.get_xaxis_transform())


def _new_axes_by_variant(results: Sequence[VariantResult], across: str) -> Any:
    """Return axes with a line for each variant, the first at the top."""
    axes = new_axes(across, "")
    axes.figure.set_figheight(max(3.0, 0.25 * len(results)))
    axes.set_yticks(range(len(results)), [_as_plain_text(result["name"]) for result in results])
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=5)
    return axes


def _add_legend(axes: Any) -> None:
    lines = [line for line in axes.get_lines() if not line.get_label().startswith("_child")]
    if len(lines) <= _MOST_IN_LEGEND:
        names = [_as_plain_text(line.get_label()) for line in lines]
        axes.legend(lines, names, fontsize=8, frameon=False)


def _as_plain_text(name: str) -> str:
    """Keep matplotlib from reading a name with dollar signs as a formula."""
    return name.replace("$", r"\$")


def _known(scores: Sequence[float | None]) -> list[float]:
    return [score for score in scores if score is not None]
