"""From the scores of a comparison's runs to its summary, with a verdict for each variant."""

from statistics import fmean

from shoestring.scoring import zero_shot
from shoestring.study.compare import Comparison
from shoestring.study.jobs import read_score
from shoestring.study.records import (
    VERSION,
    CatchUp,
    Change,
    ComparisonSummary,
    VariantResult,
    Verdict,
)
from shoestring.study.scaling import fit_scaling
from shoestring.study.statistics import catch_up, judge, mean_of, subtract
from shoestring.study.table import scaling_points
from shoestring.study.zero_shot_scores import read_zero_shot_scores
from shoestring.tasks.base import task_spec
from shoestring.utils.units import parse_budget


def summarise_comparison(comparison: Comparison) -> ComparisonSummary:
    """Judge every variant at every budget. `variants` repeats the table of the largest budget."""
    question = comparison.question
    scores = _Scores(comparison)
    tables = {
        budget: [scores.judge_variant(budget, name) for name in question.variants]
        for budget in question.budgets
    }
    summary: ComparisonSummary = {
        "version": VERSION,
        "status": "finished",
        "metric": scores.metric,
        "tuning": "tuned" if question.search else "untuned",
        "seeds": question.seeds,
        "variants": tables[question.budgets[-1]],
        "budgets": tables,
    }
    if (chance := scores.chance()) is not None:
        summary["chance"] = chance
    if points := scaling_points(comparison):
        summary["scaling"] = fit_scaling(points, unit=parse_budget(question.budgets[0]).unit)
    return summary


class _Scores:
    """The scores that a comparison is judged by: a held-out loss, or those of its task."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._question = comparison.question
        self._baseline = next(iter(self._question.variants))
        self._higher_is_better = self._question.task is not None
        self.metric = _choose_metric(comparison)

    def judge_variant(self, budget: str, name: str) -> VariantResult:
        scores = self._by_seed(budget, name)
        result: VariantResult = {
            "name": name,
            "mean": mean_of(scores),
            "difference": subtract(mean_of(scores), mean_of(self._by_seed(budget, self._baseline))),
            **self._verdict(budget, name),
            "scores": scores,
            "lr": self._comparison.final_settings(budget, name)["optimizer.lr"],
            "lr_at_edge": self._comparison.is_at_edge(budget, name),
            "catch_up": self._catch_up(budget, name),
            "also_changed": self._list_further_changes(budget, name),
        }
        standard_error = mean_of(self._zero_shot_by_seed(budget, name, "standard_error"))
        if standard_error is not None:
            result["standard_error"] = standard_error
        return result

    def chance(self) -> float | None:
        """Return the score of guessing, if the task is a zero-shot one."""
        chances = [
            chance
            for name in self._question.variants
            for chance in self._zero_shot_by_seed(self._question.budgets[-1], name, "chance")
            if chance is not None
        ]
        return fmean(chances) if chances else None

    def _verdict(self, budget: str, name: str) -> Verdict:
        if name == self._baseline:
            return Verdict(interval=[0.0, 0.0], verdict="baseline")
        claims = (len(self._question.variants) - 1) * len(self._question.budgets)
        baseline = self._by_seed(budget, self._baseline)
        return judge(baseline, self._by_seed(budget, name), claims, self._higher_is_better)

    def _catch_up(self, budget: str, name: str) -> CatchUp | None:
        if name == self._baseline:
            return None
        budgets = self._question.budgets
        sizes = [parse_budget(each).size for each in budgets]
        curve = [self._mean_loss(each, self._baseline) for each in budgets]
        return catch_up(sizes, curve, parse_budget(budget).size, self._mean_loss(budget, name))

    def _mean_loss(self, budget: str, name: str) -> float | None:
        """Return the mean score, with its sign turned if need be so that lower is better."""
        mean = mean_of(self._by_seed(budget, name))
        if mean is not None and self._higher_is_better:
            return -mean
        return mean

    def _by_seed(self, budget: str, name: str) -> list[float | None]:
        if self._question.scoring:
            return self._zero_shot_by_seed(budget, name, self.metric)
        runs = self._comparison.final_runs(budget, name).values()
        if self._question.tuning:
            return [read_score(self._comparison.tuned_run(run), self.metric) for run in runs]
        return [read_score(run, self.metric) for run in runs]

    def _zero_shot_by_seed(self, budget: str, name: str, key: str) -> list[float | None]:
        runs = self._comparison.final_runs(budget, name).values()
        return [read_zero_shot_scores(run).get(key) for run in runs]

    def _list_further_changes(self, budget: str, name: str) -> list[Change]:
        """List where a variant differs from the baseline, though neither names the setting."""
        variants = self._question.variants
        baseline = self._comparison.final_settings(budget, self._baseline)
        named = {*variants[self._baseline], *variants[name]}
        return [
            Change(setting=key, baseline=baseline[key], value=value)
            for key, value in self._comparison.final_settings(budget, name).items()
            if key not in named and value != baseline[key]
        ]


def _choose_metric(comparison: Comparison) -> str:
    question = comparison.question
    if question.scoring:
        return zero_shot.METRIC
    if not question.tuning:
        return comparison.metric
    spec = task_spec(question.task)
    return "average" if spec.subtasks else spec.metric
