"""Scores in words, for the terminal."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shoestring.scoring.verdict import figure, verdict
from shoestring.utils.units import counted

if TYPE_CHECKING:
    from shoestring.events import ScoresJSON

_MOST_CLASSES = 12  # in a confusion matrix that is printed
_LONGEST_LABEL = 14
_FORMATS = {
    "bits_per_byte": "{:.3f} bits per byte",
    "accuracy": "accuracy {:.1%}",
    "rouge_l": "ROUGE-L {:.2f}",
    "order_accuracy": "order accuracy {:.1%}",
}


def describe_scores(
    scores: "ScoresJSON", noun: str = "window", metric: str | None = None
) -> list[str]:
    """Return a line of figures, one for each source of the data, and any confusion matrix.

    `noun` is what was scored. The standard error stands beside `metric`, if that is given.
    """
    lines = [_list_figures(scores, noun, metric)]
    if None in scores.values():
        return lines
    for name, source in scores.get("sources", {}).items():
        lines.append(f"  {name}: {_list_figures(source, noun, metric)}")
    return lines + _tabulate_confusion(**scores.get("confusion", {}))


def _list_figures(scores: "ScoresJSON", noun: str, metric: str | None) -> str:
    if None in scores.values():
        return "not a number"
    names = [name for name, value in scores.items() if isinstance(value, float)]
    names.sort(key=lambda name: name != "bits_per_byte")
    if metric in scores and "standard_error" in names:
        names.remove("standard_error")
    figures = [_format_figure(scores, name, metric) for name in names]
    return f"{', '.join(figures)}, over {counted(scores['examples'], noun)}"


def _format_figure(scores: "ScoresJSON", name: str, metric: str | None) -> str:
    if name == metric:
        return f"{_title_of(name)} {figure(scores, name)}"
    if name in _FORMATS:
        return _FORMATS[name].format(scores[name])
    return f"{_title_of(name)} {scores[name]:.3f}"


def _title_of(metric: str) -> str:
    return "ROUGE-L" if metric == "rouge_l" else metric.replace("_", " ")


def _tabulate_confusion(labels: Sequence[str] = (), counts: Sequence[list[int]] = ()) -> list[str]:
    if not 0 < len(labels) <= _MOST_CLASSES:
        return []
    names = [label[:_LONGEST_LABEL] for label in labels]
    rows: list[list[object]] = [["true \\ predicted", *names]]
    rows += [[name, *row] for name, row in zip(names, counts, strict=True)]
    width = 2 + max(len(str(cell)) for row in rows for cell in row[1:])
    return [f"{row[0]:16}" + "".join(f"{cell:>{width}}" for cell in row[1:]) for row in rows]


def describe_baselines(valid: "ScoresJSON", found: Mapping[str, Any], metric: str) -> list[str]:
    """Return a line for the model and for each of the `baselines` in `found`, and the verdict."""
    baselines = found.get("baselines", {})
    if not baselines:
        return []
    rows = {"this model": valid, **baselines}
    width = 2 + max(len(name) for name in rows)
    compares_losses = "loss" in baselines.get("before", {})
    lines = []
    for name, scores in rows.items():
        line = f"{name:{width}}{_title_of(metric)} {figure(scores, metric)}"
        if compares_losses and "loss" in scores:
            line += f", loss {figure({'loss': scores['loss']}, 'loss')}"
        lines.append(line)
    missing = found.get("baselines_missing", ())
    if judgement := verdict(valid, baselines, metric, missing, found.get("probe")):
        lines.append(judgement)
    return lines


def describe_zero_shot(scores: "ScoresJSON") -> list[str]:
    """Return the lines of a zero-shot score, with one for each of the task's fields."""
    lines = [f"accuracy {_overall_accuracy(scores)}"]
    if "accuracy_norm" in scores:
        normalised = _accuracy(scores, "accuracy_norm", "accuracy_norm_standard_error")
        lines.append(f"length-normalised accuracy {normalised}")
    if "perplexity" in scores:
        error = scores["perplexity_standard_error"]
        lines.append(f"perplexity {scores['perplexity']:,.1f} (standard error {error:,.1f})")
    fields = scores.get("fields", {})
    width = max((len(name) for name in fields), default=0)
    return lines + [f"  {name:{width}}  {_overall_accuracy(part)}" for name, part in fields.items()]


def _overall_accuracy(scores: "ScoresJSON") -> str:
    accuracy = _accuracy(scores, "accuracy", "standard_error")
    return f"{accuracy}, over {counted(scores['examples'], 'example')}"


def _accuracy(scores: "ScoresJSON", key: str, error_key: str) -> str:
    return (
        f"{scores[key]:.1%} (standard error {scores[error_key]:.1%}, chance {scores['chance']:.1%})"
    )
