"""Simple taggers: the commonest tag, and a linear model of each word and its neighbours."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from shoestring.events import ScoresJSON
from shoestring.scoring.baselines import Baselines, held_out, scored, tuning_deadline
from shoestring.scoring.tag_scores import count_tags, tag_metrics
from shoestring.scoring.tfidf import sample_affordable
from shoestring.scoring.tuning import Candidate, guess_by_svm, guess_with_best
from shoestring.tables.entity_tags import OUTSIDE, parse_entity_tags
from shoestring.tables.examples import Example, TaskData
from shoestring.tables.labels import label_numbers

_PENALTIES = (0.1, 0.3, 1)
_COST_OF_WORDS = 4  # times that of texts, since each word is a whole row
_LEAST_MODELS = 16  # finding the features costs about as much as fitting this many
_NO_TAG = -1


def _number_tags(data: TaskData, examples: Sequence[Example]) -> np.ndarray:
    """Return the number of every word's tag, with the sentences end to end."""
    number_of = label_numbers(data.labels)
    return np.array([number_of(tag) for example in examples for tag in example.target.tags])


def _score_tags(data: TaskData, guesses: np.ndarray) -> ScoresJSON:
    """Score a guessed tag for each held-out word, with standard errors over whole sentences."""
    valid = held_out(data)
    ends = np.cumsum([len(example.target.words) for example in valid])[:-1]
    true_tags = [tags.tolist() for tags in np.split(_number_tags(data, valid), ends)]
    guessed_tags = [tags.tolist() for tags in np.split(guesses, ends)]
    counts = count_tags(true_tags, guessed_tags, data.labels)
    return scored(data, counts, lambda _, drawn: tag_metrics(drawn), counts)


def _score_commonest_tag(data: TaskData) -> ScoresJSON:
    """Score the guess that every word has the commonest training tag."""
    commonest = np.bincount(_number_tags(data, data.train)).argmax()
    return _score_tags(data, np.full_like(_number_tags(data, held_out(data)), commonest))


@lru_cache(2**14)
def _word_shape(word: str) -> str:
    """Return a word's runs of capitals, small letters and digits: `Boeing-747` gives `Xx-0`."""
    kinds = "".join(_character_kind(character) for character in word)
    return re.sub(r"(.)\1+", r"\1", kinds)


def _character_kind(character: str) -> str:
    """Return X for a capital, x for another letter, 0 for a digit, or else the character."""
    if character.isupper():
        return "X"
    if character.isalpha():
        return "x"
    if character.isdigit():
        return "0"
    return character


def _describe_words(examples: Sequence[Example]) -> Iterator[list[str]]:
    """Yield the features of each word: itself, its affixes, its shape and its neighbours."""
    for example in examples:
        words = example.target.words
        lower = ["", "", *(word.lower() for word in words), "", ""]
        shapes = ["", *map(_word_shape, words), ""]
        for at in range(len(words)):
            far_left, left, word, right, far_right = lower[at : at + 5]
            left_shape, shape, right_shape = shapes[at : at + 3]
            yield [
                f"word {word}",
                f"shape {shape}",
                f"opening {at == 0} {shape}",
                *(f"prefix{size} {word[:size]}" for size in (1, 2, 3)),
                *(f"suffix{size} {word[-size:]}" for size in (1, 2, 3, 4)),
                f"-2 {far_left}",
                f"-1 {left}",
                f"+1 {right}",
                f"+2 {far_right}",
                f"-1 suffix {left[-2:]}",
                f"+1 suffix {right[-2:]}",
                f"-1 shape {left_shape}",
                f"+1 shape {right_shape}",
                f"-1 pair {left} {word}",
                f"+1 pair {word} {right}",
            ]


def _word_f1(truths: np.ndarray, guesses: np.ndarray, outside: int) -> float:
    """Return F1 over the words not tagged `outside`. Where every word counts, that is accuracy."""
    marked = np.count_nonzero(truths != outside) + np.count_nonzero(guesses != outside)
    right = np.count_nonzero((truths == guesses) & (truths != outside))
    return 2 * int(right) / max(1, int(marked))


def _score_linear_tags(data: TaskData) -> ScoresJSON:
    """Score a linear SVM that tags each word from its features."""
    from scipy import sparse
    from sklearn.feature_extraction.text import CountVectorizer

    outside = _NO_TAG
    weightings: list[str | None] = [None]
    if parse_entity_tags(data.labels) and OUTSIDE in data.labels:
        outside = data.labels.index(OUTSIDE)
        weightings = ["balanced", None]
    until = tuning_deadline()
    train = sample_affordable(data.train, _COST_OF_WORDS * max(_LEAST_MODELS, len(data.labels)))
    counter = CountVectorizer(analyzer=list, dtype=np.float64)
    known = counter.fit_transform(_describe_words(train))
    asked = counter.transform(_describe_words(held_out(data)))
    features = sparse.vstack([known, asked], format="csr")
    guess = partial(guess_by_svm, tolerance=0.1, iterations=50)
    candidates = [
        Candidate(features, partial(guess, c=c, weights=weights))
        for c in _PENALTIES
        for weights in weightings
    ]
    merit = partial(_word_f1, outside=outside)
    return _score_tags(data, guess_with_best(candidates, _number_tags(data, train), merit, until))


TAGGERS: Baselines = {"majority": _score_commonest_tag, "tfidf": _score_linear_tags}
