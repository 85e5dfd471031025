"""Saying how much of a text a published tokenizer cannot spell."""

import logging
from collections import Counter
from collections.abc import Sequence

from shoestring.errors import InputError
from shoestring.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_TEXTS, _CHARACTERS = 2000, 2000  # that are looked at, and of each


def report_unknown(tokenizer: Tokenizer, texts: Sequence[str], what: str, must_learn: bool) -> None:
    """Where little would be left, and a model `must_learn` from it, that is an error."""
    unknown = {*tokenizer.special_ids} - tokenizer.control_ids
    if not unknown or tokenizer.is_exact:
        return
    sample = (text[:_CHARACTERS] for text in texts[:: len(texts) // _TEXTS + 1])
    counts = Counter("".join("".join(sample).split()))
    spelt = zip(counts, tokenizer.encode_all([*counts]), strict=True)
    lost = Counter({character: counts[character] for character, ids in spelt if unknown & {*ids}})
    if not lost:
        return
    share = lost.total() / counts.total()
    problem = (
        f"The model's tokenizer cannot spell {share:.1%} of the characters in {what}, such as "
        f"{' '.join(character for character, _ in lost.most_common(8))}"
    )
    if must_learn and share > 0.5:
        raise InputError(f"{problem}. Choose a model for this language.")
    log.warning(f"{problem}. They all become the same unknown token.")
