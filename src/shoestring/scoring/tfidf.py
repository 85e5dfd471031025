"""TF-IDF features of texts and of pairs, as many as a baseline has time for."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from shoestring.tables.examples import Example
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

Matrix = Any  # SciPy's, sparse, with a row for each example

# What one core gets through in a fraction of a baseline's time.
_MOST_CHARACTERS = 12_000_000
_MOST_FOR_SPELLING = 4_000_000
_MOST_WORK = 80_000_000  # characters, times the linear models to fit
_LONGEST_TEXT = 100_000  # characters that are read of one, which is more than a model reads
_LEAST_SPREAD = 1e-9  # under which a measure counts as constant


def sample_affordable(train: Sequence[Example], models: int = 1) -> list[Example]:
    """Return all the training rows, or a sample that so many linear models can learn in time."""
    size = _count_characters(train)
    most = min(_MOST_CHARACTERS, _MOST_WORK // models)
    if size <= most:
        return list(train)
    count = max(2, len(train) * most // size)
    log.warning(
        f"To save time, the TF-IDF baseline learns from {count:,} of the {len(train):,} training "
        "rows. It would score higher with all."
    )
    return [train[place] for place in np.random.default_rng(0).permutation(len(train))[:count]]


def _count_characters(examples: Sequence[Example]) -> int:
    """Count the characters that TF-IDF would read in these examples."""
    texts = (text for example in examples for text in (example.text, example.pair or ""))
    return sum(min(len(text), _LONGEST_TEXT) for text in texts)


def vectorize_texts(texts: Sequence[str], taught: np.ndarray) -> list[Matrix]:
    """Return TF-IDF matrices: of words and word pairs, and then of 2 to 5 characters.

    They are fitted only to the texts at the places `taught`. One of the two may be left out.
    """
    from sklearn.feature_extraction.text import TfidfTransformer

    cut = sum(len(text) > _LONGEST_TEXT for text in texts)
    if cut:
        log.info(f"TF-IDF reads the first {_LONGEST_TEXT:,} characters of {counted(cut, 'text')}.")
        texts = [text[:_LONGEST_TEXT] for text in texts]
    known = [texts[place] for place in taught]
    is_short = (
        sum(map(len, known)) <= _MOST_FOR_SPELLING and sum(map(len, texts)) <= _MOST_CHARACTERS
    )
    words = _count_words(texts, known)
    if words is None:
        counts = [_count_spellings(texts, taught)]
    elif is_short:
        counts = [words, _count_spellings(texts, taught)]
    else:
        log.info("To save time, the TF-IDF baseline uses words, and no character n-grams.")
        counts = [words]
    return [
        TfidfTransformer(sublinear_tf=True).fit(each[taught]).transform(each) for each in counts
    ]


def _count_words(texts: Sequence[str], known: Sequence[str]) -> Matrix | None:
    """Count the `known` texts' words and word pairs in each text. Return None if they have none."""
    from sklearn.feature_extraction.text import CountVectorizer

    try:
        return CountVectorizer(ngram_range=(1, 2), dtype=np.float64).fit(known).transform(texts)
    except ValueError:  # there is no word of two letters
        return None


def _count_spellings(texts: Sequence[str], taught: np.ndarray) -> Matrix:
    """Count the runs of 2 to 5 characters within the words of each text."""
    from sklearn.feature_extraction.text import CountVectorizer

    # Spelling out each distinct word once is several times faster than doing so in each text.
    words = CountVectorizer(token_pattern=r"\S+", dtype=np.float64)
    by_word = words.fit_transform(texts)
    distinct = words.get_feature_names_out()
    spelling = CountVectorizer(analyzer="char_wb", ngram_range=(2, 5), dtype=np.float64)
    spelling.fit(distinct[np.unique(by_word[taught].indices)])
    return by_word @ spelling.transform(distinct)


def build_feature_sets(train: Sequence[Example], valid: Sequence[Example]) -> list[Matrix]:
    """Return feature matrices to choose among, the likeliest first.

    Each has the training rows, and then the held-out ones.
    """
    examples = [*train, *valid]
    taught = np.arange(len(train))
    if any(example.pair is not None for example in examples):
        return _build_pair_features(examples, taught)
    kinds = vectorize_texts([example.text for example in examples], taught)
    return [join_features(*kinds) / np.sqrt(len(kinds))]


def join_features(*blocks: Matrix) -> Matrix:
    """Put matrices with the same rows side by side."""
    from scipy import sparse

    return sparse.hstack(blocks, format="csr")


def _build_pair_features(examples: Sequence[Example], taught: np.ndarray) -> list[Matrix]:
    """Return three feature sets for pairs: everything, how the texts differ, and their overlap."""
    from scipy import sparse

    rows = len(examples)
    texts = [example.text for example in examples] + [example.pair or "" for example in examples]
    kinds = vectorize_texts(texts, np.concatenate([taught, taught + rows]))
    sides = [(kind[:rows], kind[rows:]) for kind in kinds]
    measures = np.column_stack([each for pair in sides for each in _measure_overlap(*pair)])
    spread = measures[taught].std(axis=0)
    spread = np.where(spread > _LEAST_SPREAD, spread, 1)
    measures = (measures - measures[taught].mean(axis=0)) / spread
    overlap = sparse.csr_matrix(measures / np.sqrt(measures.shape[1]))
    first, second = sides[0]
    fine_first, fine_second = sides[-1]
    contrast = join_features(
        overlap, fine_first.multiply(fine_second), abs(fine_first - fine_second)
    )
    return [join_features(contrast, first.multiply(second), first, second), contrast, overlap]


def _measure_overlap(first: Matrix, second: Matrix) -> list[np.ndarray]:
    """Return, for each pair, the cosine, the share of each text that the other has, and sizes."""
    shared = first.multiply(second).tocsr()
    cosine = np.asarray(shared.sum(axis=1)).ravel()
    in_both = np.diff(shared.indptr)
    in_first = np.diff(first.indptr)
    in_second = np.diff(second.indptr)
    return [
        cosine,
        cosine**2,
        in_both / np.maximum(1, in_first + in_second - in_both),
        in_both / np.maximum(1, in_first),
        in_both / np.maximum(1, in_second),
        np.log1p(in_first),
        np.log1p(in_second),
        abs(np.log1p(in_first) - np.log1p(in_second)),
    ]
