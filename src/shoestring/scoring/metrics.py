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
    """Return the macro-F1 and Matthews correlation of class numbers and, if asked, F1 of class 1.

    They equal scikit-learn's, whose checks of its input would take most of a bootstrap's time.
    """
    truths = truths.astype(int)
    guesses = guesses.astype(int)
    classes = max(2, truths.max() + 1, guesses.max() + 1)
    # Each is a share of all the rows, by class.
    true = np.bincount(truths, minlength=classes) / len(truths)
    guessed = np.bincount(guesses, minlength=classes) / len(truths)
    right = np.bincount(truths[truths == guesses], minlength=classes) / len(truths)
    occurs = true + guessed > 0
    f1 = 2 * right / np.where(occurs, true + guessed, 1)
    spread = math.sqrt(max(0.0, float((1 - true @ true) * (1 - guessed @ guessed))))
    matthews = 0.0
    if spread:
        matthews = float((right.sum() - true @ guessed) / spread)
    figures = {"macro_f1": float(f1[occurs].mean()), "matthews": matthews}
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
    return {"confusion": {"labels": list(labels), "counts": counts.tolist()}}


def number_metrics(truths: np.ndarray, guesses: np.ndarray) -> dict[str, float]:
    """Return the Pearson and Spearman correlations. One that is undefined counts as 0."""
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
    """Return the standard error of each figure, by the bootstrap.

    `figures` scores the rows at the places that it is given.
    """
    generator = np.random.default_rng(0)
    samples = [figures(generator.integers(rows, size=rows)) for _ in range(_RESAMPLES)]
    names = [name for name in samples[0] if all(name in sample for sample in samples)]
    return {name: float(np.std([sample[name] for sample in samples], ddof=1)) for name in names}


def with_standard_error(summarise: Callable[[Scores], Scores], metric: str, raw: Scores) -> Scores:
    """Return what a task's `summarise` makes of raw scores, with the standard error of `metric`.

    A task whose terms do not allow one to be estimated may give its own.
    """
    scores = summarise(raw)
    if "standard_error" in scores.metrics or metric not in scores.metrics:
        return scores
    error = _estimate_error(summarise, metric, raw)
    if error is None:
        return scores
    return replace(scores, metrics=scores.metrics | {"standard_error": error})


def _estimate_error(
    summarise: Callable[[Scores], Scores], metric: str, raw: Scores
) -> float | None:
    """Return the standard error of a metric, or None if the terms do not allow it.

    It needs terms with a value for each row or, for an accuracy over the parts of rows, `guess`
    and `truth` for each part and each row's `size`.
    """
    rows = raw.examples
    terms = raw.per_example
    if metric in terms and terms[metric].shape == (rows,):
        return float(terms[metric].double().std(correction=0)) / math.sqrt(rows)
    if metric == "accuracy" and {"guess", "truth", "size"} <= terms.keys():
        right = (terms["guess"] == terms["truth"]).double()
        by_row = (right - right.mean()).split(terms["size"].tolist())  # a row's parts go together
        return math.hypot(*(float(part.sum()) for part in by_row)) / len(right)
    if not terms or any(len(values) != rows for values in terms.values()):
        return None

    def summarise_rows(places: np.ndarray) -> dict[str, float]:
        drawn = {name: values[torch.from_numpy(places)] for name, values in terms.items()}
        means = {name: float(values.double().mean()) for name, values in drawn.items()}
        return summarise(Scores(rows, raw.metrics | means, drawn)).metrics

    return standard_errors(summarise_rows, rows)[metric]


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
        truths, guesses = _expand_confusion(np.array(mean["confusion"]["counts"]))
        mean |= class_figures(truths, guesses, f1_of_second="f1" in mean)
    return mean


def _expand_confusion(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the true and the guessed class of each row that a confusion table counts."""
    cells = np.repeat(np.arange(counts.size), counts.ravel())
    return np.divmod(cells, len(counts))
