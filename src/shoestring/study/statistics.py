"""From a comparison's scores to its verdicts."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

import numpy as np

from shoestring.scoring import zero_shot
from shoestring.study.compare import VERSION, Comparison, score_of, zero_shot_scores
from shoestring.study.records import CatchUp, Change, ComparisonSummary, VariantResult, Verdict
from shoestring.study.scaling import fit_scaling
from shoestring.study.table import scaling_points
from shoestring.tasks.base import task_spec
from shoestring.utils.units import parse_budget

# Of any false claim in a whole comparison: under 5%, since scores are not quite normal.
_RISK = 0.04
Scores = Sequence[float | None]  # one for each seed; None where a run gave no score


def judge(baseline: Scores, scores: Scores, claims: int, higher_is_better: bool = False) -> Verdict:
    """Student's interval of the paired differences, with Bonferroni's share of the risk."""
    from scipy import stats

    pairs = [
        (a, b) for a, b in zip(baseline, scores, strict=True) if a is not None and b is not None
    ]
    if len(pairs) < len(scores) or len(pairs) < 2:
        has_baseline = len(scores) > 1 and mean_of(baseline) is not None
        always_fails = has_baseline and all(score is None for score in scores)
        return {"interval": None, "verdict": "worse" if always_fails else "undecided"}
    differences = [own - base for base, own in pairs]
    quantile = float(stats.t.ppf(1 - _RISK / claims / 2, len(pairs) - 1))
    middle, reach = fmean(differences), quantile * stdev(differences) / math.sqrt(len(pairs))
    interval, is_better = [middle - reach, middle + reach], (middle > 0) == higher_is_better
    if abs(middle) > reach:
        return {"interval": interval, "verdict": "better" if is_better else "worse"}
    return {"interval": interval, "verdict": "undecided"}


def mean_of(scores: Scores) -> float | None:
    return None if None in scores else fmean(score or 0 for score in scores)


def catch_up(
    budgets: Sequence[float], baseline: Scores, budget: float, score: float | None
) -> CatchUp | None:
    """How many times `budget` the baseline needs for that score, on a line through log budgets.

    For scores where lower is better. None unless the baseline gains from every rise in budget.
    """
    curve = np.array([-math.inf if each is None else -each for each in baseline])
    if score is None or len(budgets) < 2 or None in baseline or (np.diff(curve) <= 0).any():
        return None
    upper = int(np.clip(curve.searchsorted(-score), 1, len(curve) - 1))
    share = (-score - curve[upper - 1]) / (curve[upper] - curve[upper - 1])
    needed = budgets[upper - 1] * (budgets[upper] / budgets[upper - 1]) ** min(share, 50)
    return {"factor": float(needed / budget), "extrapolated": not 0 <= share <= 1}


def results(comparison: Comparison) -> ComparisonSummary:
    """`variants` is the table of the largest budget."""
    question, metric, task = comparison.question, _metric(comparison), comparison.question.task
    names, sign, ending = [*question.variants], -1 if task else 1, "-tuned" if task else ""

    def stored(budget: str, name: str, key: str) -> list[float | None]:
        runs = (comparison.run_folder(budget, name, f"seed-{n}") for n in question.seeds)
        return [zero_shot_scores(run).get(key) for run in runs]

    def scores(budget: str, name: str) -> list[float | None]:
        if question.scoring:
            return stored(budget, name, metric)
        return [
            score_of(comparison.run_folder(budget, name, f"seed-{n}{ending}"), metric)
            for n in question.seeds
        ]

    def as_loss(score: float | None) -> float | None:
        return score and sign * score

    sizes = [parse_budget(budget).size for budget in question.budgets]
    curve = [as_loss(mean_of(scores(budget, names[0]))) for budget in question.budgets]

    def row(budget: str, size: float, name: str) -> VariantResult:
        own = scores(budget, name)
        found = judge(
            scores(budget, names[0]), own, (len(names) - 1) * len(sizes), task is not None
        )
        is_first = name == names[0]
        if is_first:
            found = Verdict(interval=[0.0, 0.0], verdict="baseline")
        result: VariantResult = {
            "name": name,
            "mean": mean_of(own),
            **found,
            "scores": own,
            "lr": comparison.final_settings(budget, name)["optimizer.lr"],
            "lr_at_edge": comparison.is_at_edge(budget, name),
            "catch_up": None if is_first else catch_up(sizes, curve, size, as_loss(mean_of(own))),
            "also_changed": _list_further_changes(comparison, budget, name),
        }
        if (error := mean_of(stored(budget, name, "standard_error"))) is not None:
            result["standard_error"] = error
        return result

    tables = {
        b: [row(b, size, name) for name in names]
        for b, size in zip(question.budgets, sizes, strict=True)
    }
    summary: ComparisonSummary = {
        "version": VERSION,
        "status": "finished",
        "metric": metric,
        "tuning": "tuned" if question.search else "untuned",
        "seeds": question.seeds,
        "variants": tables[question.budgets[-1]],
        "budgets": tables,
    }
    chances = (each for name in names for each in stored(question.budgets[-1], name, "chance"))
    if known := [chance for chance in chances if chance is not None]:
        summary["chance"] = fmean(known)
    if points := scaling_points(comparison):
        summary["scaling"] = fit_scaling(points, unit=parse_budget(question.budgets[0]).unit)
    return summary


def _list_further_changes(comparison: Comparison, budget: str, name: str) -> list[Change]:
    """List where a variant differs from the baseline, though neither of them names the setting."""
    variants = comparison.question.variants
    first = next(iter(variants))
    baseline = comparison.final_settings(budget, first)
    named = {*variants[first], *variants[name]}
    return [
        Change(setting=key, baseline=baseline[key], value=value)
        for key, value in comparison.final_settings(budget, name).items()
        if key not in named and value != baseline[key]
    ]


def _metric(comparison: Comparison) -> str:
    if not comparison.question.tuning:
        return zero_shot.METRIC if comparison.question.scoring else comparison.metric
    spec = task_spec(comparison.question.task)
    return "average" if spec.subtasks else spec.metric
