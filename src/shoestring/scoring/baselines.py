"""Simple alternatives to a fine-tuned model: the commonest answer, and linear models of TF-IDF.

A baseline learns from `data.train`, and returns `scored(data, guesses, measure)`.
"""

import logging
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from shoestring.events import ScoresJSON
from shoestring.scoring.metrics import (
    class_figures,
    confusion_table,
    number_metrics,
    standard_errors,
)
from shoestring.tables.examples import Example, TaskData
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

Baselines = Mapping[str, Callable[[TaskData], ScoresJSON]]
Measure = Callable[[np.ndarray, np.ndarray], Mapping[str, float]]  # of truths and guesses
Merit = Callable[[np.ndarray, np.ndarray], float]  # likewise; higher is better
Column = Sequence[Any] | np.ndarray
Matrix = Any  # SciPy's, sparse, with a row for each example

SECONDS = 20.0  # that one baseline may take
_FOLDS = 5
# What one core gets through in a fraction of that time.
_MOST_CHARACTERS, _MOST_FOR_SPELLING = 12_000_000, 4_000_000
_LONGEST_TEXT = 100_000  # characters that are read of one, which is more than a model reads
_MOST_WORK = 80_000_000  # characters, times the linear models to fit


def held_out(data: TaskData) -> list[Example]:
    """The rows of every source, in the order that `scored` expects."""
    return [example for part in data.valid.values() for example in part]


def scored(
    data: TaskData, guesses: Column, measure: Measure, truths: Column | None = None
) -> ScoresJSON:
    """Scores like those of `valid`, from a guess for each of `held_out(data)`.

    `truths` are the examples' targets unless given. Of the `standard_errors`, a run keeps that of
    its task's metric.
    """
    right = _array([example.target for example in held_out(data)] if truths is None else truths)
    guessed = _array(guesses)

    def scores(rows: np.ndarray) -> ScoresJSON:
        def figures(places: np.ndarray) -> Mapping[str, float]:
            return measure(right[rows[places]], guessed[rows[places]])

        errors = standard_errors(figures, len(rows))
        return {"examples": len(rows), **figures(np.arange(len(rows))), "standard_errors": errors}

    everything = np.arange(len(right))
    if len(data.valid) == 1:
        return scores(everything)
    parts = np.split(everything, np.cumsum([*map(len, data.valid.values())])[:-1])
    sources = {
        name: scores(rows) for name, rows in zip(data.valid, parts, strict=True) if len(rows)
    }
    return scores(everything) | {"sources": sources}


def keep_error_of(metric: str, scores: ScoresJSON) -> ScoresJSON:
    """Replace the `standard_errors` of each figure by the `standard_error` of a task's metric."""
    kept = {key: value for key, value in scores.items() if key != "standard_errors"}
    if metric in scores.get("standard_errors", {}):
        kept["standard_error"] = scores["standard_errors"][metric]
    if sources := scores.get("sources"):
        kept["sources"] = {name: keep_error_of(metric, each) for name, each in sources.items()}
    return kept


def _array(values: Column) -> np.ndarray:
    """Lists stay lists, whatever their lengths."""
    return values if isinstance(values, np.ndarray) else np.fromiter(values, dtype=object)


def affordable(train: Sequence[Example], models: int = 1) -> list[Example]:
    """All the training rows, or a random sample that so many linear models can learn in time."""
    size, most = _characters(train), min(_MOST_CHARACTERS, _MOST_WORK // models)
    if size <= most:
        return [*train]
    count = max(2, len(train) * most // size)
    log.warning(
        f"To save time, the TF-IDF baseline learns from {count:,} of the {len(train):,} training "
        "rows. It would score higher with all."
    )
    return [train[place] for place in np.random.default_rng(0).permutation(len(train))[:count]]


def _characters(examples: Sequence[Example]) -> int:
    texts = (text for example in examples for text in (example.text, example.pair or ""))
    return sum(min(len(text), _LONGEST_TEXT) for text in texts)


def tfidf(texts: Sequence[str], taught: np.ndarray) -> list[Matrix]:
    """Of words and word pairs, then of 2 to 5 characters. Only the `taught` texts are fitted."""
    from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer

    if cut := sum(len(text) > _LONGEST_TEXT for text in texts):
        log.info(f"TF-IDF reads the first {_LONGEST_TEXT:,} characters of {counted(cut, 'text')}.")
        texts = [text[:_LONGEST_TEXT] for text in texts]
    counter = partial(CountVectorizer, dtype=np.float64)
    known, counts = [texts[place] for place in taught], []
    with suppress(ValueError):  # there is no word of two letters
        counts.append(counter(ngram_range=(1, 2)).fit(known).transform(texts))
    if not counts or (
        sum(map(len, known)) <= _MOST_FOR_SPELLING and sum(map(len, texts)) <= _MOST_CHARACTERS
    ):
        # Spelling out each distinct word once is several times faster than doing so in each text.
        words = counter(token_pattern=r"\S+")
        by_word, distinct = words.fit_transform(texts), words.get_feature_names_out()
        spelling = counter(analyzer="char_wb", ngram_range=(2, 5))
        spelling.fit(distinct[np.unique(by_word[taught].indices)])
        counts.append(by_word @ spelling.transform(distinct))
    else:
        log.info("To save time, the TF-IDF baseline uses words, and no character n-grams.")
    weigh = partial(TfidfTransformer, sublinear_tf=True)
    return [weigh().fit(each[taught]).transform(each) for each in counts]


def feature_sets(train: Sequence[Example], valid: Sequence[Example]) -> list[Matrix]:
    """Alternatives, the likeliest first. Each has the training rows, and then the others."""
    from scipy import sparse

    def joined(*blocks: Matrix) -> Matrix:
        return sparse.hstack(blocks, format="csr")

    examples, taught = [*train, *valid], np.arange(len(train))
    texts = [example.text for example in examples]
    if all(example.pair is None for example in examples):
        kinds = tfidf(texts, taught)
        return [joined(*kinds) / np.sqrt(len(kinds))]
    texts += [example.pair or "" for example in examples]
    kinds = tfidf(texts, np.concatenate([taught, taught + len(examples)]))
    sides = [(kind[: len(examples)], kind[len(examples) :]) for kind in kinds]
    measures = np.column_stack([each for pair in sides for each in _overlap(*pair)])
    spread = measures[taught].std(axis=0)
    measures = (measures - measures[taught].mean(axis=0)) / np.where(spread > 1e-9, spread, 1)
    overlap = sparse.csr_matrix(measures / np.sqrt(measures.shape[1]))
    (first, second), (fine_first, fine_second) = sides[0], sides[-1]
    contrast = joined(overlap, fine_first.multiply(fine_second), abs(fine_first - fine_second))
    return [joined(contrast, first.multiply(second), first, second), contrast, overlap]


def _overlap(first: Matrix, second: Matrix) -> Iterator[np.ndarray]:
    """The cosine, the share of each text that the other has, and their sizes."""
    shared = first.multiply(second).tocsr()
    cosine = np.asarray(shared.sum(axis=1)).ravel()
    both, one, other = (np.diff(each.indptr) for each in (shared, first, second))
    yield from (cosine, cosine**2, both / np.maximum(1, one + other - both))
    yield from (both / np.maximum(1, one), both / np.maximum(1, other))
    yield from (np.log1p(one), np.log1p(other), abs(np.log1p(one) - np.log1p(other)))


class Candidate(NamedTuple):
    features: Matrix
    guess: Callable[[Matrix, np.ndarray, Matrix], np.ndarray]  # learns rows, and answers others


def tuned_guesses(
    candidates: Sequence[Candidate],
    targets: np.ndarray,
    merit: Merit,
    until: float,
) -> np.ndarray:
    """The held-out guesses of the candidate that cross-validates best on the training rows.

    Later candidates, and then later folds, are left out if they would end after `until`.
    """
    rows = len(targets)
    order = np.random.default_rng(0).permutation(rows)
    folds = np.array_split(order, _FOLDS) if rows >= 2 * _FOLDS and candidates[1:] else []
    tried: list[list[np.ndarray]] = [[] for _ in candidates]
    slowest = 0.0
    with warnings.catch_warnings(action="ignore"):  # of convergence, and of rare labels
        for fold, (number, (features, guess)) in product(folds, enumerate(candidates)):
            start, rest = time.monotonic(), np.setdiff1d(order, fold)
            if start + 2.5 * slowest > until:  # this fit, and the final one on more rows
                fits, planned = sum(map(len, tried)), len(folds) * len(candidates)
                log.info(f"To save time, TF-IDF was tuned with {fits} fits of {planned}.")
                break
            tried[number].append(guess(features[rest], targets[rest], features[fold]))
            slowest = max(slowest, time.monotonic() - start)
        best = candidates[0]
        if done := min((len(each) for each in tried if each), default=0):
            truths = targets[np.concatenate(folds[:done])]
            guesses = [np.concatenate(each[:done]) for each in tried if each]
            best = candidates[_winner(truths, guesses, merit)]
        return best.guess(best.features[:rows], targets, best.features[rows:])


def _winner(truths: np.ndarray, guesses: Sequence[np.ndarray], merit: Merit) -> int:
    """The first unless the best leads it by a standard error, since few labels rank by chance."""
    best = int(np.argmax([merit(truths, each) for each in guesses]))

    def lead(rows: np.ndarray) -> dict[str, float]:
        theirs, usual = (merit(truths[rows], guesses[number][rows]) for number in (best, 0))
        return {"lead": theirs - usual}

    noise = standard_errors(lead, len(truths))["lead"] if best else 0.0
    return best if lead(np.arange(len(truths)))["lead"] > noise else 0


def _svm(
    known: Matrix, labels: np.ndarray, asked: Matrix, *, c: float, weights: str | None
) -> np.ndarray:
    from sklearn.svm import LinearSVC

    if len(set(labels)) == 1:
        return np.full(asked.shape[0], labels[0])
    model = LinearSVC(C=c, class_weight=weights, dual=True, tol=0.05, max_iter=200, random_state=0)
    return model.fit(known, labels).predict(asked)


def _ridge(known: Matrix, numbers: np.ndarray, asked: Matrix, *, alpha: float) -> np.ndarray:
    from sklearn.linear_model import Ridge

    return Ridge(alpha, solver="lsqr", tol=1e-3).fit(known, numbers).predict(asked)


def _numbered(data: TaskData, examples: Sequence[Example]) -> np.ndarray:
    numbers = {label: number for number, label in enumerate(data.labels)}
    return np.array([numbers[example.target] for example in examples])


def _class_scores(truths: np.ndarray, guesses: np.ndarray, f1_of_second: bool) -> dict[str, float]:
    accuracy = float(np.mean(truths == guesses))
    return {"accuracy": accuracy} | class_figures(truths, guesses, f1_of_second)


def _commonest_label(data: TaskData) -> np.ndarray:
    return np.full(len(held_out(data)), np.bincount(_numbered(data, data.train)).argmax())


def _linear_labels(data: TaskData) -> np.ndarray:
    def merit(truths: np.ndarray, guesses: np.ndarray) -> float:
        scores = _class_scores(truths, guesses, f1_of_second=False)
        return scores["accuracy"] + scores["macro_f1"]

    until = time.monotonic() + 0.9 * SECONDS
    train = affordable(data.train, len(data.labels) if data.labels[2:] else 1)
    labels = _numbered(data, train)
    sizes = Counter(labels).values()
    weightings = ("balanced", None) if max(sizes) > 1.5 * min(sizes) else ("balanced",)
    candidates = [
        Candidate(features, partial(_svm, c=c, weights=weights))
        for features in feature_sets(train, held_out(data))
        for weights in weightings
        for c in (1, 0.3, 3, 0.1)
    ]
    return tuned_guesses(candidates, labels, merit, until)


def _classification(f1_of_second: bool) -> Baselines:
    def scores(guess: Callable[[TaskData], np.ndarray], data: TaskData) -> ScoresJSON:
        measure = partial(_class_scores, f1_of_second=f1_of_second)
        truths, guesses = _numbered(data, held_out(data)), guess(data)
        found = scored(data, guesses, measure, truths)
        return found | confusion_table(truths, guesses, data.labels)

    return {"majority": partial(scores, _commonest_label), "tfidf": partial(scores, _linear_labels)}


def _numbers(examples: Sequence[Example]) -> np.ndarray:
    return np.array([example.target for example in examples], dtype=float)


def _squared_error(truths: np.ndarray, guesses: np.ndarray) -> float:
    return float(np.mean((truths - guesses) ** 2))


def _number_scores(data: TaskData, guesses: np.ndarray) -> ScoresJSON:
    def measure(truths: np.ndarray, guesses: np.ndarray) -> dict[str, float]:
        return {"loss": _squared_error(truths, guesses)} | number_metrics(truths, guesses)

    return scored(data, guesses, measure, _numbers(held_out(data)))


def _mean_number(data: TaskData) -> ScoresJSON:
    return _number_scores(data, np.full(len(held_out(data)), _numbers(data.train).mean()))


def _linear_numbers(data: TaskData) -> ScoresJSON:
    until, train = time.monotonic() + 0.9 * SECONDS, affordable(data.train)
    candidates = [
        Candidate(features, partial(_ridge, alpha=alpha))
        for features in feature_sets(train, held_out(data))
        for alpha in (1, 3, 0.3, 10, 0.1)
    ]
    guesses = tuned_guesses(candidates, _numbers(train), lambda *y: -_squared_error(*y), until)
    return _number_scores(data, guesses)


def commonest_answer(data: TaskData) -> list[str]:
    answers = Counter(example.target[0] for example in data.train)
    return [answers.most_common(1)[0][0]] * len(held_out(data))


def nearest_answer(data: TaskData) -> list[str]:
    """That of the training input with the highest cosine."""
    from scipy import sparse
    from sklearn.metrics import pairwise_distances_argmin

    valid = held_out(data)
    train = affordable(data.train, models=max(1, len(valid) // 25))  # each row meets all of them
    texts = [f"{example.text}\n{example.pair or ''}" for example in (*train, *valid)]
    rows = sparse.hstack(tfidf(texts, np.arange(len(train))), format="csr")
    nearest = pairwise_distances_argmin(rows[len(train) :], rows[: len(train)], metric="cosine")
    return [train[place].target[0] for place in nearest]


CLASSIFICATION = _classification(f1_of_second=False)
BINARY_CLASSIFICATION = _classification(f1_of_second=True)
REGRESSION: Baselines = {"majority": _mean_number, "tfidf": _linear_numbers}
