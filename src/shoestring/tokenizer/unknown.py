"""Saying how much of a text a published tokenizer cannot spell."""

import logging
from collections import Counter
from collections.abc import Sequence

from shoestring.errors import InputError
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.tally import Tally

log = logging.getLogger(__name__)

_SAMPLE_TEXTS = 2000
_SAMPLE_CHARACTERS = 2000  # of each text
_MOST_LISTED = 8  # characters in a message


class Spelling:
    """Counts the rows with the unknown token, which is the same whatever it stands for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._unknown = tokenizer.unknown_ids
        self._rows = 0
        self.unspelt = Tally()
        self._lost = Tally()  # rows of which half or more is unknown

    def add(self, place: object, ids: Sequence[int]) -> None:
        """Count the unknown tokens of the row that stands at `place`."""
        if not ids or not self._unknown:
            return
        self._rows += 1
        unknown = sum(1 for token in ids if token in self._unknown)
        if unknown:
            self.unspelt.add(place)
        if 2 * unknown >= len(ids):
            self._lost.add(place)

    def settle(self, name: str) -> None:
        """Refuse text that the model `name` mostly cannot read, and report any lesser loss."""
        problem = f"The tokenizer of {name} cannot spell"
        if self._lost.count and 2 * self._lost.count >= self._rows:
            raise InputError(
                f"{problem} half or more of {self._lost}, so different texts would get the same "
                "result. Choose a model for this language."
            )
        if self.unspelt.count:
            log.warning(f"{problem} some of {self.unspelt}. All that it lacks reads alike.")
        if self._lost.count:
            log.warning(f"Half or more is unknown in {self._lost}. Do not rely on their results.")


def report_unknown(tokenizer: Tokenizer, texts: Sequence[str], what: str, must_learn: bool) -> None:
    """Warn of the characters that the tokenizer cannot spell. `what` names the texts.

    If they are the most of the texts, and a model `must_learn` from those, refuse instead.
    """
    unknown = tokenizer.unknown_ids
    if not unknown or tokenizer.is_exact:
        return
    step = len(texts) // _SAMPLE_TEXTS + 1
    sample = "".join(text[:_SAMPLE_CHARACTERS] for text in texts[::step])
    counts = Counter("".join(sample.split()))
    lost = Counter[str]()
    for character, ids in zip(counts, tokenizer.encode_all(list(counts)), strict=True):
        if unknown.intersection(ids):
            lost[character] = counts[character]
    if not lost:
        return
    share = lost.total() / counts.total()
    problem = (
        f"The model's tokenizer cannot spell {share:.1%} of the characters in {what}, such as "
        f"{' '.join(character for character, _ in lost.most_common(_MOST_LISTED))}"
    )
    if must_learn and share > 0.5:
        raise InputError(f"{problem}. Choose a model for this language.")
    log.warning(f"{problem}. They all become the same unknown token.")
