"""The figures that tasks and their baselines share, and their standard errors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from shoestring.events import Scores, ScoresJSON

_MOST_CONFUSION_LABELS = 200  # the table grows with their square, and every evaluation logs it
_RESAMPLES = 200  # which leaves a standard error uncertain by 5% of itself


def class_figures(truths: np.ndarray, guesses: np.ndarray, f1_of_second: bool) -> dict[str, float]:
    """As scikit-learn has them, whose checks of its input would take most of a bootstrap's time."""
    truths, guesses = truths.astype(int), guesses.astype(int)
    classes = max(2, truths.max() + 1, guesses.max() + 1)
    true, guessed, right = (
        np.bincount(labels, minlength=classes) / len(truths)
        for labels in (truths, guesses, truths[truths == guesses])
    )
    occurs = true + guessed > 0
    f1 = 2 * right / np.where(occurs, true + guessed, 1)
    spread = math.sqrt(max(0.0, float((1 - true @ true) * (1 - guessed @ guessed))))
    figures = {
        "macro_f1": float(f1[occurs].mean()),
        "matthews": float((right.sum() - true @ guessed) / spread) if spread else 0.0,
    }
    if f1_of_second:
        return {"f1": float(f1[1])} | figures
    return figures


def confusion_table(truths: np.ndarray, guesses: np.ndarray, labels: Sequence[str]) -> ScoresJSON:
    """Return `confusion`, with a row of counts for each true label, unless labels are too many."""
    classes = len(labels)
    if classes > _MOST_CONFUSION_LABELS:
        return {}
    cells = truths.astype(int) * classes + guesses.astype(int)
    counts = np.bincount(cells, minlength=classes**2).reshape(classes, classes)
    return {"confusion": {"labels": [*labels], "counts": counts.tolist()}}


def number_metrics(truths: np.ndarray, guesses: np.ndarray) -> dict[str, float]:
    """A correlation that is undefined counts as 0."""
    from scipy.stats import rankdata

    if np.ptp(truths) == 0 or np.ptp(guesses) == 0:
        return {"pearson": 0.0, "spearman": 0.0}
    with np.errstate(all="ignore"):
        return {
            "pearson": float(np.corrcoef(truths, guesses)[0, 1]),
            "spearman": float(np.corrcoef(rankdata(truths), rankdata(guesses))[0, 1]),
        }


def standard_errors(
    figures: Callable[[np.ndarray], Mapping[str, float]], rows: int
) -> dict[str, float]:
    """By the bootstrap. `figures` scores the rows at the places that it is given."""
    generator = np.random.default_rng(0)
    samples = [figures(generator.integers(rows, size=rows)) for _ in range(_RESAMPLES)]
    names = [name for name in samples[0] if all(name in sample for sample in samples)]
    return {name: float(np.std([sample[name] for sample in samples], ddof=1)) for name in names}


def with_standard_error(summarise: Callable[[Scores], Scores], metric: str, raw: Scores) -> Scores:
    """What a task's `summarise` makes of the raw scores, with the standard error of `metric`.

    That needs terms with a value for each row or, for an accuracy over the parts of rows, `guess`
    and `truth` for each part and each row's `size`. Any other task may give its own.
    """
    scores, rows, terms = summarise(raw), raw.examples, raw.per_example
    if "standard_error" in scores.metrics or metric not in scores.metrics:
        return scores

    def resampled(places: np.ndarray) -> dict[str, float]:
        drawn = {name: values[torch.from_numpy(places)] for name, values in terms.items()}
        means = {name: float(values.double().mean()) for name, values in drawn.items()}
        return summarise(Scores(rows, raw.metrics | means, drawn)).metrics

    if metric in terms and terms[metric].shape == (rows,):
        error = float(terms[metric].double().std(correction=0)) / math.sqrt(rows)
    elif metric == "accuracy" and {"guess", "truth", "size"} <= terms.keys():
        right = (terms["guess"] == terms["truth"]).double()
        by_row = (right - right.mean()).split(terms["size"].tolist())  # a row's parts go together
        error = math.hypot(*(float(part.sum()) for part in by_row)) / len(right)
    elif terms and all(len(values) == rows for values in terms.values()):
        error = standard_errors(resampled, rows)[metric]
    else:
        return scores
    return replace(scores, metrics=scores.metrics | {"standard_error": error})


def average_folds(folds: Sequence[ScoresJSON]) -> ScoresJSON:
    """Return the scores over all folds: of their pooled classes, or else means by their rows."""
    if len(folds) == 1:
        return folds[0]
    rows = np.array([fold["examples"] for fold in folds])
    weights = rows / rows.sum()
    mean: ScoresJSON = {"examples": int(rows.sum())}
    for name in folds[0]:
        values = [fold.get(name) for fold in folds]
        if name == "examples" or None in values:
            continue
        if name == "confusion":
            counts = np.sum([fold[name]["counts"] for fold in folds], axis=0)
            mean[name] = folds[0][name] | {"counts": counts.tolist()}
        elif name == "standard_error":
            mean[name] = math.hypot(*(weights * np.array(values)))
        else:
            mean[name] = float(weights @ np.array(values))
    if "confusion" in mean:  # a fold may hold few rows of a class, so its own F1 is too low
        counts = np.array(mean["confusion"]["counts"])
        truths, guesses = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), len(counts))
        mean |= class_figures(truths, guesses, f1_of_second="f1" in mean)
    return mean
