"""How release 0.1.0 split and scored a corpus, so that its paused runs end as they would have.

Its runs have `data.rules=1`, and the earliest of them also `data.discovery=basic`.
"""

from dataclasses import dataclass

from shoestring.settings.schema import DataSettings


@dataclass(frozen=True)
class CorpusRules:
    """The things that are done to a corpus now, and that the release did not do."""

    sets_splits_aside: bool  # the files that are named as a test or a validation split
    holds_out_whole_documents: bool  # where there are enough, and not their endings
    scores_only_unseen_text: bool  # less what the training text has too
    heeds_spread: bool  # the setting `data.spread`, when a tokenizer is trained


def choose_rules(data: DataSettings) -> CorpusRules:
    """Return the rules that the settings `data.rules` and `data.discovery` stand for."""
    is_current = data.rules > 1
    return CorpusRules(
        sets_splits_aside=data.discovery == "full",
        holds_out_whole_documents=is_current,
        scores_only_unseen_text=is_current,
        heeds_spread=is_current,
    )
