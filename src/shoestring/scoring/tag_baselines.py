"""Simple taggers: the commonest tag, and a linear model of each word and its neighbours."""

import re
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain

import numpy as np

from shoestring.events import ScoresJSON
from shoestring.scoring.baselines import (
    SECONDS,
    Baselines,
    Candidate,
    Matrix,
    affordable,
    held_out,
    scored,
    tuned_guesses,
)
from shoestring.scoring.tag_scores import marks_entities, tag_counts, tag_metrics
from shoestring.tables.examples import Example, TaskData


def _tags(data: TaskData, examples: Sequence[Example]) -> np.ndarray:
    """Of all their words, end to end."""
    numbers = {label: number for number, label in enumerate(data.labels)}
    return np.array([numbers[tag] for example in examples for tag in example.target.tags])


def _scores(data: TaskData, guesses: np.ndarray) -> ScoresJSON:
    valid = held_out(data)
    ends = np.cumsum([len(example.target.words) for example in valid])[:-1]
    truths, found = ([x.tolist() for x in np.split(y, ends)] for y in (_tags(data, valid), guesses))
    counts = tag_counts(truths, found, data.labels)
    return scored(data, counts, lambda _, drawn: tag_metrics(drawn), counts)


def _commonest_tag(data: TaskData) -> ScoresJSON:
    commonest = np.bincount(_tags(data, data.train)).argmax()
    return _scores(data, np.full_like(_tags(data, held_out(data)), commonest))


@lru_cache(2**14)
def _shape(word: str) -> str:
    kinds = (
        "X" if c.isupper() else "x" if c.isalpha() else "0" if c.isdigit() else c for c in word
    )
    return re.sub(r"(.)\1+", r"\1", "".join(kinds))


def _features(words: Sequence[str]) -> Iterator[list[str]]:
    lower = ["", "", *(word.lower() for word in words), "", ""]
    shapes = ["", *map(_shape, words), ""]
    for at in range(len(words)):
        far_left, left, word, right, far_right = lower[at : at + 5]
        yield [
            *(f"word {word}", f"shape {shapes[at + 1]}", f"opening {at == 0} {shapes[at + 1]}"),
            *(f"prefix{size} {word[:size]}" for size in (1, 2, 3)),
            *(f"suffix{size} {word[-size:]}" for size in (1, 2, 3, 4)),
            *(f"-2 {far_left}", f"-1 {left}", f"+1 {right}", f"+2 {far_right}"),
            *(f"-1 suffix {left[-2:]}", f"+1 suffix {right[-2:]}"),
            *(f"-1 shape {shapes[at]}", f"+1 shape {shapes[at + 2]}"),
            *(f"-1 pair {left} {word}", f"+1 pair {word} {right}"),
        ]


def _svm(
    known: Matrix, tags: np.ndarray, asked: Matrix, *, c: float, weights: str | None
) -> np.ndarray:
    from sklearn.svm import LinearSVC

    if len(set(tags)) == 1:
        return np.full(asked.shape[0], tags[0])
    model = LinearSVC(C=c, class_weight=weights, dual=True, tol=0.1, max_iter=50, random_state=0)
    return model.fit(known, tags).predict(asked)


def _linear_tags(data: TaskData) -> ScoresJSON:
    from scipy import sparse
    from sklearn.feature_extraction.text import CountVectorizer

    def words(examples: Sequence[Example]) -> Iterator[list[str]]:
        return chain.from_iterable(_features(example.target.words) for example in examples)

    has_outside = marks_entities(data.labels) and "O" in data.labels
    outside = data.labels.index("O") if has_outside else -1

    def merit(truths: np.ndarray, guesses: np.ndarray) -> float:
        """F1 of the words in entities. Where every word counts, that is accuracy."""
        marked = np.count_nonzero(truths != outside) + np.count_nonzero(guesses != outside)
        right = np.count_nonzero((truths == guesses) & (truths != outside))
        return 2 * int(right) / max(1, int(marked))

    until = time.monotonic() + 0.9 * SECONDS
    train = affordable(data.train, models=4 * max(16, len(data.labels)))  # a word is a whole row
    counter = CountVectorizer(analyzer=list, dtype=np.float64)
    known = counter.fit_transform(words(train))
    features = sparse.vstack([known, counter.transform(words(held_out(data)))], format="csr")
    candidates = [
        Candidate(features, partial(_svm, c=c, weights=weights))
        for c in (0.1, 0.3, 1)
        for weights in (("balanced", None) if has_outside else (None,))
    ]
    return _scores(data, tuned_guesses(candidates, _tags(data, train), merit, until))


TAGGERS: Baselines = {"majority": _commonest_tag, "tfidf": _linear_tags}
