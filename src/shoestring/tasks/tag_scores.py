"""Scores of tagged sentences."""

import re
from collections.abc import Sequence
from itertools import chain

Tags = Sequence[Sequence[str]]  # of each word of each sentence

_ENTITY_TAG = re.compile(r"O|[BIESLU]-.+|[BI]")
_AS_BIO = {"S": "B", "U": "B", "E": "I", "L": "I"}


def tag_metrics(truths: Tags, guesses: Tags, labels: Sequence[str]) -> dict[str, float]:
    """Accuracy by word and, if the labels mark entities, conlleval's scores of whole entities."""
    from seqscore.scoring import score_label_sequences
    from sklearn.metrics import accuracy_score

    metrics = {"accuracy": float(accuracy_score([*chain(*truths)], [*chain(*guesses)]))}
    if not all(map(_ENTITY_TAG.fullmatch, labels)):
        return metrics
    bio = {tag: _as_bio(tag) for tag in labels}
    found, right = ([[bio[tag] for tag in tags] for tags in side] for side in (guesses, truths))
    entities, _ = score_label_sequences(found, right, "BIO", repair="conlleval")
    return metrics | {"f1": entities.f1, "precision": entities.precision, "recall": entities.recall}


def _as_bio(tag: str) -> str:
    return tag if tag == "O" else f"{_AS_BIO.get(tag[0], tag[0])}-{tag[2:] or 'entity'}"
