"""How a fine-tuned model stands beside its baselines, in words."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from shoestring.utils.units import counted

if TYPE_CHECKING:
    from shoestring.events import ScoresJSON

_FEW_ROWS = 500
_TITLES = {
    "majority": "the majority answer",
    "tfidf": "TF-IDF",
    "before": "the model before fine-tuning",
}


def figure(scores: "ScoresJSON", metric: str) -> str:
    """Such as `0.812 ± 0.009`."""
    value = scores.get(metric)
    error = scores.get("standard_error") or None  # rows that all score alike prove no certainty
    if value is None:
        return "not a number"
    return _number(value, metric) + ("" if error is None else f" ± {_number(error, metric)}")


def _number(value: float, metric: str) -> str:
    return format(value, {"accuracy": ".1%", "rouge_l": ".2f"}.get(metric, ".3f"))


def noise_of(metric: str, rows: int, *errors: float) -> float:
    """Return the largest difference in a score that chance explains: two standard errors.

    A few rows that are all right have no spread, so it is never less than three rows' worth.
    """
    highest = 100 if metric == "rouge_l" else 1
    return max(2 * math.hypot(*errors), 3 * highest / rows)


def verdict(
    valid: "ScoresJSON",
    baselines: Mapping[str, "ScoresJSON"],
    metric: str,
    missing: Sequence[str] = (),
) -> str:
    """Set the model against its best baseline. Those that are `missing` could not be scored."""
    rivals = {name: each for name, each in baselines.items() if _has(each, metric)}
    if not rivals or not _has(valid, metric):
        return ""
    name = max(rivals, key=lambda name: rivals[name][metric])
    title, rows = _title(name), valid["examples"]
    lead = valid[metric] - rivals[name][metric]
    errors = [each.get("standard_error") or 0.0 for each in (valid, rivals[name])]
    gap = f"{100 * abs(lead):.1f} points" if metric == "accuracy" else _number(abs(lead), metric)
    if abs(lead) < 1e-6:
        sentence = f"The model does no better than {title}."
    elif abs(lead) <= noise_of(metric, rows, *errors):
        sentence = f"No winner: the model and {title} differ by {gap}, which is within the noise."
    elif lead < 0:
        sentence = f"A baseline wins: {title} is ahead of the model by {gap}."
    elif missing:
        sentence = f"The model is ahead of {title} by {gap}."
    else:
        sentence = f"The model beats every baseline, and {title} by {gap}."
    if missing:
        sentence += f" Not scored: {', '.join(map(_title, missing))}."
    if rows < _FEW_ROWS:
        sentence += f" That rests on only {counted(rows, 'row')}."
    return sentence


def _title(baseline: str) -> str:
    return _TITLES.get(baseline, f"'{baseline}'")


def _has(scores: "ScoresJSON", metric: str) -> bool:
    return scores.get(metric) is not None and math.isfinite(scores[metric])
