"""How a fine-tuned model stands beside its baselines, in words."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from shoestring.utils.units import counted

if TYPE_CHECKING:
    from shoestring.events import ScoresJSON

_FEW_ROWS = 500
_TIE = 1e-6
_FORMATS = {"accuracy": ".1%", "rouge_l": ".2f"}
_HIGHEST = {"rouge_l": 100}  # of the metrics that do not end at 1
_TITLES = {
    "majority": "the majority answer",
    "tfidf": "TF-IDF",
    "bm25": "BM25",
    "frozen": "a linear head on the frozen model",
    "before": "the model before fine-tuning",
}


def figure(scores: "ScoresJSON", metric: str) -> str:
    """Format a score with its standard error, such as `0.812 ± 0.009`."""
    value = scores.get(metric)
    if value is None:
        return "not a number"
    error = scores.get("standard_error")
    if not error:  # rows that all score alike prove no certainty
        return _format_score(value, metric)
    return f"{_format_score(value, metric)} ± {_format_score(error, metric)}"


def _format_score(value: float, metric: str) -> str:
    return format(value, _FORMATS.get(metric, ".3f"))


def noise_of(metric: str, rows: int, *errors: float) -> float:
    """Return the largest difference in a score that chance explains: two standard errors.

    A few rows that are all right have no spread, so it is never less than three rows' worth.
    """
    return max(2 * math.hypot(*errors), 3 * _HIGHEST.get(metric, 1) / rows)


def verdict(
    valid: "ScoresJSON",
    baselines: Mapping[str, "ScoresJSON"],
    metric: str,
    missing: Sequence[str] = (),
    probe: Mapping[str, object] | None = None,
) -> str:
    """Say how the model stands beside its best baseline. The `missing` could not be scored."""
    rivals = {name: each for name, each in baselines.items() if _has_score(each, metric)}
    if probe and probe["is_kept"]:  # that baseline is then the model itself
        rivals.pop("frozen", None)
    if not rivals or not _has_score(valid, metric):
        return ""
    best = max(rivals, key=lambda name: rivals[name][metric])
    sentence = _compare_scores(valid, rivals[best], _describe(best), metric, not missing)
    if missing:
        sentence += f" Not scored: {', '.join(map(_describe, missing))}."
    if valid["examples"] < _FEW_ROWS:
        sentence += f" That rests on only {counted(valid['examples'], 'row')}."
    return sentence


def _compare_scores(
    valid: "ScoresJSON", rival: "ScoresJSON", title: str, metric: str, all_scored: bool
) -> str:
    """Return a sentence on whether the model or the baseline called `title` is ahead."""
    lead = valid[metric] - rival[metric]
    errors = [each.get("standard_error") or 0.0 for each in (valid, rival)]
    gap = _format_score(abs(lead), metric)
    if metric == "accuracy":
        gap = f"{100 * abs(lead):.1f} points"
    if abs(lead) < _TIE:
        return f"The model does no better than {title}."
    if abs(lead) <= noise_of(metric, valid["examples"], *errors):
        return f"No winner: the model and {title} differ by {gap}, which is within the noise."
    if lead < 0:
        return f"A baseline wins: {title} is ahead of the model by {gap}."
    if all_scored:
        return f"The model beats every baseline, and {title} by {gap}."
    return f"The model is ahead of {title} by {gap}."


def _describe(baseline: str) -> str:
    """Return a baseline's name as a sentence has it. A task's own goes by its name, in quotes."""
    return _TITLES.get(baseline, f"'{baseline}'")


def _has_score(scores: "ScoresJSON", metric: str) -> bool:
    """Tell whether the scores have a finite value for the metric."""
    return scores.get(metric) is not None and math.isfinite(scores[metric])
