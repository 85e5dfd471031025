"""The statistics of a comparison: paired intervals, and the budget that a baseline would need."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

import numpy as np

from shoestring.study.records import CatchUp, Verdict

# Of any false claim in a whole comparison: under 5%, since scores are not quite normal.
_RISK = 0.04
_FARTHEST_GUESS = 50  # steps between budgets, past which a line would overflow
Scores = Sequence[float | None]  # one for each seed; None where a run gave no score


def judge(baseline: Scores, scores: Scores, claims: int, higher_is_better: bool = False) -> Verdict:
    """Judge a variant by Student's interval of its differences from the baseline, seed by seed.

    Each of the comparison's `claims` gets an equal share of the risk (Bonferroni).
    """
    from scipy import stats

    differences = [
        own - base
        for base, own in zip(baseline, scores, strict=True)
        if base is not None and own is not None
    ]
    if len(differences) < max(2, len(scores)):
        return _judge_without_interval(baseline, scores)
    quantile = float(stats.t.ppf(1 - _RISK / claims / 2, len(differences) - 1))
    mean = fmean(differences)
    margin = quantile * stdev(differences) / math.sqrt(len(differences))
    interval = [mean - margin, mean + margin]
    if abs(mean) <= margin:
        return Verdict(interval=interval, verdict="undecided")
    if (mean > 0) == higher_is_better:
        return Verdict(interval=interval, verdict="better")
    return Verdict(interval=interval, verdict="worse")


def _judge_without_interval(baseline: Scores, scores: Scores) -> Verdict:
    """Call a variant worse only if it failed on every seed, and the baseline on none."""
    has_baseline = len(scores) > 1 and mean_of(baseline) is not None
    if has_baseline and all(score is None for score in scores):
        return Verdict(interval=None, verdict="worse")
    return Verdict(interval=None, verdict="undecided")


def mean_of(scores: Scores) -> float | None:
    """Return the mean over the seeds, or None if any of them has no score."""
    known = [score for score in scores if score is not None]
    if len(known) < len(scores):
        return None
    return fmean(known)


def subtract(score: float | None, baseline: float | None) -> float | None:
    """Return a score's difference from the baseline's, or None if either is missing."""
    if score is None or baseline is None:
        return None
    return score - baseline


def catch_up(
    budgets: Sequence[float], baseline: Scores, budget: float, loss: float | None
) -> CatchUp | None:
    """Estimate how many times `budget` the baseline needs to reach `loss`.

    The baseline's losses are joined by straight lines over the logarithm of the budget. There is
    no estimate unless they fall with every rise in budget.
    """
    if loss is None or len(budgets) < 2 or None in baseline:
        return None
    rising = -np.array(baseline, dtype=float)
    if (np.diff(rising) <= 0).any():
        return None
    upper = int(np.clip(rising.searchsorted(-loss), 1, len(rising) - 1))
    lower = upper - 1
    share = (-loss - rising[lower]) / (rising[upper] - rising[lower])
    needed = budgets[lower] * (budgets[upper] / budgets[lower]) ** min(share, _FARTHEST_GUESS)
    return CatchUp(factor=float(needed / budget), extrapolated=not 0 <= share <= 1)
