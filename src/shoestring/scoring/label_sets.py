"""The scores and baselines of multi-label classification."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from shoestring.events import ScoresJSON
from shoestring.scoring.baselines import SVM_PENALTIES, Baselines, held_out, scored, tuning_deadline
from shoestring.scoring.tfidf import Matrix, build_feature_sets, sample_affordable
from shoestring.scoring.tuning import Candidate, guess_with_best
from shoestring.tables.examples import Example, TaskData
from shoestring.tables.labels import label_numbers


def label_set_metrics(truths: np.ndarray, guesses: np.ndarray) -> dict[str, float]:
    """Return the exact-match accuracy and the F1 scores of [rows, labels] booleans.

    They equal scikit-learn's, which is too slow for a bootstrap.
    """
    right = np.count_nonzero(truths & guesses, axis=0)
    marked = np.count_nonzero(truths, axis=0) + np.count_nonzero(guesses, axis=0)
    occurs = marked > 0
    macro_f1 = 0.0
    if occurs.any():
        macro_f1 = float(np.mean(2 * right[occurs] / marked[occurs]))
    return {
        "accuracy": float(np.mean((truths == guesses).all(axis=1))),
        "macro_f1": macro_f1,
        "micro_f1": float(2 * right.sum() / max(1, marked.sum())),
    }


def _flag_labels(data: TaskData, examples: Sequence[Example]) -> np.ndarray:
    """Return [examples, labels] booleans that say which labels each example has."""
    number_of = label_numbers(data.labels)
    flags = np.zeros((len(examples), len(data.labels)), dtype=bool)
    for row, example in zip(flags, examples, strict=True):
        for label in example.target:
            row[number_of(label)] = True
    return flags


def _score_flags(data: TaskData, guesses: np.ndarray) -> ScoresJSON:
    """Score [held-out rows, labels] booleans."""
    return scored(data, guesses, label_set_metrics, _flag_labels(data, held_out(data)))


def _score_commonest_set(data: TaskData) -> ScoresJSON:
    """Score the guess that every row has the commonest set of labels in training."""
    sets, counts = np.unique(_flag_labels(data, data.train), axis=0, return_counts=True)
    return _score_flags(data, np.tile(sets[counts.argmax()], (len(held_out(data)), 1)))


def _guess_each_label(known: Matrix, flags: np.ndarray, asked: Matrix, *, c: float) -> np.ndarray:
    """Fit a linear SVM for each label to the `known` rows, and flag the `asked` ones."""
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.svm import LinearSVC

    svm = LinearSVC(C=c, class_weight="balanced", dual=True, tol=0.05, max_iter=200, random_state=0)
    return OneVsRestClassifier(svm).fit(known, flags.astype(int)).predict(asked).astype(bool)


def _score_linear_sets(data: TaskData) -> ScoresJSON:
    """Score a linear SVM of TF-IDF features for each label, tuned for micro-F1."""

    def merit(truths: np.ndarray, guesses: np.ndarray) -> float:
        return label_set_metrics(truths, guesses)["micro_f1"]

    until = tuning_deadline()
    train = sample_affordable(data.train, len(data.labels))
    candidates = [
        Candidate(features, partial(_guess_each_label, c=c))
        for features in build_feature_sets(train, held_out(data))
        for c in SVM_PENALTIES
    ]
    return _score_flags(data, guess_with_best(candidates, _flag_labels(data, train), merit, until))


LABEL_SETS: Baselines = {"majority": _score_commonest_set, "tfidf": _score_linear_sets}
