"""The scores and baselines of sentence vectors, on pairs that match or that have a score."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from shoestring.events import ScoresJSON
from shoestring.scoring.baselines import Baselines, held_out, scored
from shoestring.scoring.metrics import number_metrics
from shoestring.tables.examples import TaskData

QUERIES_AT_ONCE = 512  # that are compared with all held-out texts together
_MOST_COUNTED = 20_000  # training pairs, for the frequencies of words


def correlation_metrics(truths: np.ndarray, cosines: np.ndarray) -> dict[str, float]:
    """Return the correlations of cosines with true scores. Spearman's is the task's `score`."""
    metrics = number_metrics(truths, cosines)
    return metrics | {"score": metrics["spearman"]}


def retrieval_metrics(hits: np.ndarray) -> dict[str, float]:
    """Return the share of hits, as the `accuracy` and as the task's `score`."""
    accuracy = float(np.mean(hits))
    return {"accuracy": accuracy, "score": accuracy}


def find_hits(
    pairs: Sequence[Sequence[Hashable]], similarities: Callable[[slice], np.ndarray]
) -> np.ndarray:
    """Tell, for each first text, whether the nearest second text is one that it is paired with.

    `similarities` compares the first texts of some pairs with the second texts of all.
    """
    known = {(first, second) for first, second in pairs}
    hits = []
    for start in range(0, len(pairs), QUERIES_AT_ONCE):
        rows = slice(start, start + QUERIES_AT_ONCE)
        for pair, nearest in zip(pairs[rows], similarities(rows).argmax(axis=1), strict=True):
            hits.append((pair[0], pairs[nearest][1]) in known)
    return np.array(hits)


def _has_scores(data: TaskData) -> bool:
    """Tell whether the held-out pairs have scores, rather than all matching."""
    return all(example.target is not None for example in held_out(data))


def _score_cosines(data: TaskData, cosines: np.ndarray) -> ScoresJSON:
    """Score a cosine for each held-out pair against the pair's own score."""
    truths = np.array([example.target for example in held_out(data)])
    return scored(data, cosines, correlation_metrics, truths)


def _score_hits(data: TaskData, hits: np.ndarray) -> ScoresJSON:
    """Score whether each held-out first text found its match."""
    return scored(data, hits, lambda _, drawn: retrieval_metrics(drawn), hits)


def _score_majority(data: TaskData) -> ScoresJSON:
    """Score one cosine for every pair, or else the commonest second text for every first."""
    seconds = [example.pair for example in held_out(data)]
    if _has_scores(data):
        return _score_cosines(data, np.zeros(len(seconds)))
    [(commonest, _)] = Counter(seconds).most_common(1)
    return _score_hits(data, np.array([second == commonest for second in seconds]))


def _score_tfidf(data: TaskData) -> ScoresJSON:
    """Score TF-IDF cosines. The vectors know the held-out words, as a search index would."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    valid = held_out(data)
    stride = len(data.train) // _MOST_COUNTED + 1
    known = [*data.train[::stride], *valid]
    vectorizer = TfidfVectorizer(sublinear_tf=True, token_pattern=r"\w+|[^\w\s]")
    vectorizer.fit(dict.fromkeys(text for each in known for text in (each.text, each.pair)))
    firsts = vectorizer.transform([example.text for example in valid])
    seconds = vectorizer.transform([example.pair for example in valid])
    if _has_scores(data):
        return _score_cosines(data, np.asarray(firsts.multiply(seconds).sum(axis=1))[:, 0])
    pairs = [(example.text, example.pair) for example in valid]
    return _score_hits(data, find_hits(pairs, lambda rows: (firsts[rows] @ seconds.T).toarray()))


def _score_bm25(data: TaskData) -> ScoresJSON | None:
    """Score a BM25 search among the held-out second texts, unless the pairs have scores."""
    import bm25s

    if _has_scores(data):
        return None
    pairs = [(example.text, example.pair) for example in held_out(data)]
    firsts, seconds = (split_for_bm25(texts) for texts in zip(*pairs, strict=True))
    index = bm25s.BM25()
    index.index(seconds, show_progress=False)

    def search(rows: slice) -> np.ndarray:
        return np.stack([index.get_scores(words) for words in firsts[rows]])

    return _score_hits(data, find_hits(pairs, search))


def split_for_bm25(texts: Sequence[str | None]) -> list[list[str]]:
    """Return the words of each text in lower case, or one empty word if it has none."""
    return [re.findall(r"\w+", (text or "").lower()) or [""] for text in texts]


SIMILARITY: Baselines = {"majority": _score_majority, "tfidf": _score_tfidf, "bm25": _score_bm25}
