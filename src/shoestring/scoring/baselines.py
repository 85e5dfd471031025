"""Simple alternatives to a fine-tuned model: the commonest answer, and linear models of TF-IDF.

A baseline is a function that learns from `data.train`, guesses for each of `held_out(data)`, and
returns `scored(data, guesses, measure)`. A task lists its own, under any names, in its spec.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from shoestring.events import ScoresJSON
from shoestring.scoring.metrics import (
    class_figures,
    confusion_table,
    number_metrics,
    standard_errors,
)
from shoestring.scoring.tfidf import (
    build_feature_sets,
    join_features,
    sample_affordable,
    vectorize_texts,
)
from shoestring.scoring.tuning import Candidate, guess_by_ridge, guess_by_svm, guess_with_best
from shoestring.tables.examples import Example, TaskData

Baselines = Mapping[str, Callable[[TaskData], ScoresJSON | None]]  # None if it does not apply
Measure = Callable[[np.ndarray, np.ndarray], Mapping[str, float]]  # of truths and guesses
Column = Sequence[Any] | np.ndarray

SECONDS = 20.0  # that one baseline may take
SVM_PENALTIES = (1, 0.3, 3, 0.1)  # the values of C to try, the likeliest first
_RIDGE_PENALTIES = (1, 3, 0.3, 10, 0.1)
_TUNING_SHARE = 0.9  # of a baseline's time
_IMBALANCE = 1.5  # of the largest class over the smallest, above which weighting them matters
_QUERIES_PER_FIT = 25  # searches for the nearest row that cost about as much as one linear model


def held_out(data: TaskData) -> list[Example]:
    """Return the held-out examples of every source, in the order that `scored` expects."""
    return [example for part in data.valid.values() for example in part]


def scored(
    data: TaskData, guesses: Column, measure: Measure, truths: Column | None = None
) -> ScoresJSON:
    """Return scores like a run's `valid`, from a guess for each of `held_out(data)`.

    `truths` are the examples' targets unless given. Of the `standard_errors`, a run keeps that of
    its task's metric.
    """
    if truths is None:
        truths = [example.target for example in held_out(data)]
    right = _as_array(truths)
    guessed = _as_array(guesses)
    scores = _score_rows(right, guessed, measure)
    if len(data.valid) == 1:
        return scores
    sources = {}
    start = 0
    for name, part in data.valid.items():
        rows = slice(start, start + len(part))
        if part:
            sources[name] = _score_rows(right[rows], guessed[rows], measure)
        start = rows.stop
    return scores | {"sources": sources}


def _score_rows(truths: np.ndarray, guesses: np.ndarray, measure: Measure) -> ScoresJSON:
    """Return the measure's figures for these rows, with the standard error of each."""
    errors = standard_errors(lambda rows: measure(truths[rows], guesses[rows]), len(truths))
    return {"examples": len(truths), **measure(truths, guesses), "standard_errors": errors}


def _as_array(values: Column) -> np.ndarray:
    """Return an array with an item for each value. Lists stay lists, whatever their lengths."""
    if isinstance(values, np.ndarray):
        return values
    return np.fromiter(values, dtype=object)


def keep_error_of(metric: str, scores: ScoresJSON) -> ScoresJSON:
    """Replace the `standard_errors` of each figure by the `standard_error` of a task's metric."""
    kept = {key: value for key, value in scores.items() if key != "standard_errors"}
    if metric in scores.get("standard_errors", {}):
        kept["standard_error"] = scores["standard_errors"][metric]
    sources = scores.get("sources")
    if sources:
        kept["sources"] = {name: keep_error_of(metric, each) for name, each in sources.items()}
    return kept


def tuning_deadline() -> float:
    """Return the `time.monotonic` by which a baseline that starts now must have been tuned."""
    return time.monotonic() + _TUNING_SHARE * SECONDS


def _number_labels(data: TaskData, examples: Sequence[Example]) -> np.ndarray:
    """Return the place of each example's label among the task's labels."""
    numbers = {label: number for number, label in enumerate(data.labels)}
    return np.array([numbers[example.target] for example in examples])


def _measure_classes(
    truths: np.ndarray, guesses: np.ndarray, f1_of_second: bool
) -> dict[str, float]:
    """Return the accuracy, the F1 scores and the Matthews correlation."""
    accuracy = float(np.mean(truths == guesses))
    return {"accuracy": accuracy} | class_figures(truths, guesses, f1_of_second)


def _score_labels(data: TaskData, guesses: np.ndarray, f1_of_second: bool) -> ScoresJSON:
    """Return the scores and the confusion table of guessed labels, which go by number."""
    truths = _number_labels(data, held_out(data))
    scores = scored(data, guesses, partial(_measure_classes, f1_of_second=f1_of_second), truths)
    return scores | confusion_table(truths, guesses, data.labels)


def _score_commonest_label(data: TaskData, f1_of_second: bool = False) -> ScoresJSON:
    """Score the guess that every row has the commonest training label."""
    commonest = np.bincount(_number_labels(data, data.train)).argmax()
    return _score_labels(data, np.full(len(held_out(data)), commonest), f1_of_second)


def _score_linear_labels(data: TaskData, f1_of_second: bool = False) -> ScoresJSON:
    """Score a linear SVM of TF-IDF features, tuned for accuracy plus macro-F1."""

    def merit(truths: np.ndarray, guesses: np.ndarray) -> float:
        scores = _measure_classes(truths, guesses, f1_of_second=False)
        return scores["accuracy"] + scores["macro_f1"]

    until = tuning_deadline()
    models = len(data.labels)
    if models <= 2:  # one model separates two classes
        models = 1
    train = sample_affordable(data.train, models)
    labels = _number_labels(data, train)
    class_sizes = Counter(labels).values()
    weightings: list[str | None] = ["balanced"]
    if max(class_sizes) > _IMBALANCE * min(class_sizes):
        weightings.append(None)
    candidates = [
        Candidate(features, partial(guess_by_svm, c=c, weights=weights))
        for features in build_feature_sets(train, held_out(data))
        for weights in weightings
        for c in SVM_PENALTIES
    ]
    return _score_labels(data, guess_with_best(candidates, labels, merit, until), f1_of_second)


def _target_numbers(examples: Sequence[Example]) -> np.ndarray:
    """Return the examples' targets as an array of floats."""
    return np.array([example.target for example in examples], dtype=float)


def _mean_squared_error(truths: np.ndarray, guesses: np.ndarray) -> float:
    return float(np.mean((truths - guesses) ** 2))


def _score_numbers(data: TaskData, guesses: np.ndarray) -> ScoresJSON:
    """Return the squared error and the correlations of guessed numbers."""

    def measure(truths: np.ndarray, guesses: np.ndarray) -> dict[str, float]:
        return {"loss": _mean_squared_error(truths, guesses)} | number_metrics(truths, guesses)

    return scored(data, guesses, measure, _target_numbers(held_out(data)))


def _score_mean_number(data: TaskData) -> ScoresJSON:
    """Score the guess that every row has the mean of the training numbers."""
    return _score_numbers(data, np.full(len(held_out(data)), _target_numbers(data.train).mean()))


def _score_linear_numbers(data: TaskData) -> ScoresJSON:
    """Score a ridge regression on TF-IDF features, tuned for the squared error."""

    def merit(truths: np.ndarray, guesses: np.ndarray) -> float:
        return -_mean_squared_error(truths, guesses)

    until = tuning_deadline()
    train = sample_affordable(data.train)
    candidates = [
        Candidate(features, partial(guess_by_ridge, alpha=alpha))
        for features in build_feature_sets(train, held_out(data))
        for alpha in _RIDGE_PENALTIES
    ]
    return _score_numbers(data, guess_with_best(candidates, _target_numbers(train), merit, until))


def commonest_answer(data: TaskData) -> list[str]:
    """Return the commonest training answer, once for each held-out example."""
    answers = Counter(example.target[0] for example in data.train)
    [(commonest, _)] = answers.most_common(1)
    return [commonest] * len(held_out(data))


def nearest_answer(data: TaskData) -> list[str]:
    """Return, for each held-out example, the answer of the training input nearest by TF-IDF."""
    from sklearn.metrics import pairwise_distances_argmin

    valid = held_out(data)
    train = sample_affordable(data.train, models=max(1, len(valid) // _QUERIES_PER_FIT))
    texts = [f"{example.text}\n{example.pair or ''}" for example in (*train, *valid)]
    rows = join_features(*vectorize_texts(texts, np.arange(len(train))))
    nearest = pairwise_distances_argmin(rows[len(train) :], rows[: len(train)], metric="cosine")
    return [train[place].target[0] for place in nearest]


CLASSIFICATION: Baselines = {"majority": _score_commonest_label, "tfidf": _score_linear_labels}
BINARY_CLASSIFICATION: Baselines = {
    "majority": partial(_score_commonest_label, f1_of_second=True),
    "tfidf": partial(_score_linear_labels, f1_of_second=True),
}
REGRESSION: Baselines = {"majority": _score_mean_number, "tfidf": _score_linear_numbers}
