"""Choosing among linear models by cross-validation on the training rows, within a time limit."""

import logging
import time
import warnings
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from shoestring.scoring.metrics import standard_errors
from shoestring.scoring.tfidf import Matrix

log = logging.getLogger(__name__)

Merit = Callable[[np.ndarray, np.ndarray], float]  # of truths and guesses; higher is better

_FOLDS = 5
_FITS_IN_RESERVE = 2.5  # times the slowest so far: the next fit, and the final one on more rows


class Candidate(NamedTuple):
    """A candidate is one choice of features and of a model's constants."""

    features: Matrix  # the training rows, and then the held-out ones
    guess: Callable[[Matrix, np.ndarray, Matrix], np.ndarray]  # learns rows, and answers others


def guess_with_best(
    candidates: Sequence[Candidate], targets: np.ndarray, merit: Merit, until: float
) -> np.ndarray:
    """Return the held-out guesses of the candidate that cross-validates best on `targets`.

    Later candidates, and then later folds, are left out if they would end after `until`.
    """
    rows = len(targets)
    with warnings.catch_warnings(action="ignore"):  # of convergence, and of rare labels
        best = candidates[0]
        if len(candidates) > 1 and rows >= 2 * _FOLDS:
            best = _choose_candidate(candidates, targets, merit, until)
        return best.guess(best.features[:rows], targets, best.features[rows:])


def _choose_candidate(
    candidates: Sequence[Candidate], targets: np.ndarray, merit: Merit, until: float
) -> Candidate:
    """Return the best candidate, on the folds that every one that was tried got through."""
    order = np.random.default_rng(0).permutation(len(targets))
    folds = np.array_split(order, _FOLDS)
    tried: dict[int, list[np.ndarray]] = {}  # a candidate's guesses for each fold, by its number
    slowest = 0.0
    for fits, (fold, number) in enumerate(product(folds, range(len(candidates)))):
        start = time.monotonic()
        if start + _FITS_IN_RESERVE * slowest > until:
            planned = len(folds) * len(candidates)
            log.info(f"To save time, TF-IDF was tuned with {fits} fits of {planned}.")
            break
        features, guess = candidates[number]
        rest = np.setdiff1d(order, fold)
        guessed = guess(features[rest], targets[rest], features[fold])
        tried.setdefault(number, []).append(guessed)
        slowest = max(slowest, time.monotonic() - start)
    if not tried:
        return candidates[0]
    done = min(len(by_fold) for by_fold in tried.values())
    truths = targets[np.concatenate(folds[:done])]
    guesses = [np.concatenate(by_fold[:done]) for by_fold in tried.values()]
    return candidates[_find_winner(truths, guesses, merit)]


def _find_winner(truths: np.ndarray, guesses: Sequence[np.ndarray], merit: Merit) -> int:
    """Return the number of the best guesses if they lead the first by a standard error, or else 0.

    With few labels, the ranking is mostly chance.
    """
    best = int(np.argmax([merit(truths, each) for each in guesses]))
    if best == 0:
        return 0

    def measure_lead(rows: np.ndarray) -> dict[str, float]:
        of_best = merit(truths[rows], guesses[best][rows])
        of_first = merit(truths[rows], guesses[0][rows])
        return {"lead": of_best - of_first}

    lead = measure_lead(np.arange(len(truths)))["lead"]
    if lead > standard_errors(measure_lead, len(truths))["lead"]:
        return best
    return 0


def guess_by_svm(
    known: Matrix,
    labels: np.ndarray,
    asked: Matrix,
    *,
    c: float,
    weights: str | None,
    tolerance: float = 0.05,
    iterations: int = 200,
) -> np.ndarray:
    """Fit a linear SVM to the `known` rows, and return its labels for the `asked` ones."""
    from sklearn.svm import LinearSVC

    if len(set(labels)) == 1:
        return np.full(asked.shape[0], labels[0])
    model = LinearSVC(
        C=c, class_weight=weights, dual=True, tol=tolerance, max_iter=iterations, random_state=0
    )
    return model.fit(known, labels).predict(asked)


def guess_by_ridge(
    known: Matrix, numbers: np.ndarray, asked: Matrix, *, alpha: float
) -> np.ndarray:
    """Fit a ridge regression to the `known` rows, and return its numbers for the `asked` ones."""
    from sklearn.linear_model import Ridge

    return Ridge(alpha, solver="lsqr", tol=1e-3).fit(known, numbers).predict(asked)
