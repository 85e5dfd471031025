"""Scores of tagged sentences, from counts that add up over any choice of them."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

_ENTITY_TAG = re.compile(r"O|[BIESLU]-.+|[BI]")
_AS_BIO = {"S": "B", "U": "B", "E": "I", "L": "I"}


def marks_entities(labels: Sequence[str]) -> bool:
    return all(map(_ENTITY_TAG.fullmatch, labels))


def tag_counts(
    truths: Iterable[Sequence[int]], guesses: Iterable[Sequence[int]], labels: Sequence[str]
) -> np.ndarray:
    """For each sentence, its words and those tagged right. If the labels mark entities, also
    those found, invented and missed, as conlleval counts them.
    """
    from seqscore.scoring import score_label_sequences

    bio, counts = [*map(_as_bio, labels)] if marks_entities(labels) else [], []
    for truth, guess in zip(truths, guesses, strict=True):
        row = [len(truth), int(np.count_nonzero(np.equal(truth, guess)))]
        if bio:
            found, right = ([[bio[tag] for tag in tags]] for tags in (guess, truth))
            entities, _ = score_label_sequences(found, right, "BIO", repair="conlleval")
            row += [entities.true_pos, entities.false_pos, entities.false_neg]
        counts.append(row)
    return np.array(counts)


def tag_metrics(counts: np.ndarray) -> dict[str, float]:
    words, right, *entities = counts.sum(axis=0).tolist()
    if not entities:
        return {"accuracy": right / words}
    found, invented, missed = entities
    return {
        "accuracy": right / words,
        "f1": 2 * found / max(1, 2 * found + invented + missed),
        "precision": found / max(1, found + invented),
        "recall": found / max(1, found + missed),
    }


def _as_bio(tag: str) -> str:
    return tag if tag == "O" else f"{_AS_BIO.get(tag[0], tag[0])}-{tag[2:] or 'entity'}"
