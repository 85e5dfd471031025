"""How a fine-tuned model stands beside its baselines, in words."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shoestring.events import ScoresJSON

_TITLES = {
    "majority": "the majority answer",
    "tfidf": "TF-IDF",
    "before": "the model before fine-tuning",
}


def figure(scores: "ScoresJSON", metric: str) -> str:
    """Such as `0.812 ± 0.009`."""
    value, error = scores.get(metric), scores.get("standard_error")
    if value is None:
        return "not a number"
    return _number(value, metric) + ("" if error is None else f" ± {_number(error, metric)}")


def _number(value: float, metric: str) -> str:
    return format(value, {"accuracy": ".1%", "rouge_l": ".2f"}.get(metric, ".3f"))


def verdict(valid: "ScoresJSON", baselines: Mapping[str, "ScoresJSON"], metric: str) -> str:
    """Against the best baseline. The noise is two standard errors of an unpaired difference."""
    rivals = {name: each for name, each in baselines.items() if _has(each, metric)}
    if not rivals or not _has(valid, metric):
        return ""
    name = max(rivals, key=lambda name: rivals[name][metric])
    title, lead = _TITLES.get(name, f"'{name}'"), valid[metric] - rivals[name][metric]
    errors = [each.get("standard_error") or 0.0 for each in (valid, rivals[name])]
    gap = f"{100 * abs(lead):.1f} points" if metric == "accuracy" else _number(abs(lead), metric)
    is_noise = abs(lead) <= 2 * math.hypot(*errors)
    if abs(lead) < 1e-6:
        return f"The model does no better than {title}."
    if lead < 0:
        doubt = ", though that is within the noise" if is_noise else ""
        return f"A baseline wins: {title} is ahead of the model by {gap}{doubt}."
    if is_noise:
        return f"The model leads {title} by {gap}, which is within the noise."
    return f"The model beats every baseline, and {title} by {gap}."


def _has(scores: "ScoresJSON", metric: str) -> bool:
    return scores.get(metric) is not None and math.isfinite(scores[metric])
