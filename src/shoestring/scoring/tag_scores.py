"""Scores of tagged sentences, from counts that add up over any choice of them."""

from collections.abc import Iterable, Sequence

import numpy as np

from shoestring.tables.entity_tags import OUTSIDE, EntityTag, parse_entity_tags


def count_tags(
    truths: Iterable[Sequence[int]], guesses: Iterable[Sequence[int]], labels: Sequence[str]
) -> np.ndarray:
    """Return, for each sentence, how many words it has and how many were tagged right.

    If the labels mark entities, three more columns count those found, invented and missed, as
    conlleval does.
    """
    from seqscore.scoring import score_label_sequences

    scheme = parse_entity_tags(labels)
    counts = []
    for truth, guess in zip(truths, guesses, strict=True):
        row = [len(truth), int(np.count_nonzero(np.equal(truth, guess)))]
        if scheme:
            entities, _ = score_label_sequences(
                [_spell_as_bio(guess, scheme)],
                [_spell_as_bio(truth, scheme)],
                "BIO",
                repair="conlleval",
            )
            row += [entities.true_pos, entities.false_pos, entities.false_neg]
        counts.append(row)
    return np.array(counts)


def _spell_as_bio(numbers: Sequence[int], scheme: Sequence[EntityTag]) -> list[str]:
    """Return a sentence's tags, which are places in `scheme`, as B-, I- and O tags."""
    marks_only_ends = all(tag.letter != "B" for tag in scheme)  # as IOE does
    spelt = []
    follows_an_end = False
    for number in numbers:
        tag = scheme[number]
        if tag.letter == OUTSIDE:
            spelt.append(OUTSIDE)
        elif tag.opens or (marks_only_ends and follows_an_end):
            spelt.append(f"B-{tag.kind or 'entity'}")
        else:
            spelt.append(f"I-{tag.kind or 'entity'}")
        follows_an_end = tag.closes
    return spelt


def tag_metrics(counts: np.ndarray) -> dict[str, float]:
    """Return the accuracy and any entity scores, from rows of `count_tags`."""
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
