"""The characters of a model's training text, and a warning about any others."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from shoestring.settings.architecture import Architecture
from shoestring.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_CHUNK = 2**20  # ids
_MOST_SEARCHED = 2**29  # ids
_MOST_DECODED = 2**21  # ids
_MOST_LISTED = 8  # characters in a warning
_BROKEN = "\N{REPLACEMENT CHARACTER}"  # what a part of a character decodes to
_TYPESET = {"'": "’", '"': "“”", "-": "—–"}  # what books print in the place of each


def characters_of(tokens: np.ndarray, counts: np.ndarray, tokenizer: Tokenizer) -> str | None:
    """Return the characters that the tokens spell, in order. `counts` are those of each id.

    Return None if that cannot be found out, or would take long.
    """
    if not tokenizer.is_exact:
        return None
    used = np.flatnonzero(counts)
    texts = tokenizer.backend.decode_batch(used[:, None].tolist())
    is_fragment = np.zeros(len(counts), dtype=bool)  # which holds a part of a character
    is_fragment[used] = [_BROKEN in text for text in texts]
    characters = set("".join(texts))
    if fragments := counts[is_fragment].sum():
        if fragments > _MOST_DECODED or len(tokens) > _MOST_SEARCHED:
            return None
        ids = np.concatenate([chunk[is_fragment[chunk]] for chunk in _split_into_chunks(tokens)])
        characters.discard(_BROKEN)
        characters.update(tokenizer.decode(ids.tolist()))
    return "".join(sorted(characters))


def decode_in_chunks(tokens: np.ndarray, tokenizer: Tokenizer) -> Iterator[str]:
    """Yield the text of many tokens in parts, without any character that a cut falls into."""
    for chunk in _split_into_chunks(tokens):
        yield tokenizer.decode(chunk.tolist()).strip(_BROKEN)


def warn_of_unseen(config: Architecture, texts: Iterable[str], what: str) -> None:
    """Warn of characters that the model was never trained on. `what` names the texts."""
    known = config.origin.characters
    if known is None:
        return
    deletions = str.maketrans("", "", known)
    unseen = Counter[str]()
    for text in texts:
        unseen.update(text.translate(deletions))
    if not unseen:
        return

    commonest = unseen.most_common(_MOST_LISTED)
    listed = ", ".join(f"{_make_visible(each)} ({count:,}×)" for each, count in commonest)
    if len(unseen) > _MOST_LISTED:
        listed += f" and {len(unseen) - _MOST_LISTED:,} more"
    hints = ""
    for typed, forms in _TYPESET.items():
        known_forms = [form for form in forms if form in known]
        if typed in unseen and known_forms:
            hints += f" That text has {' and '.join(known_forms)}, which may stand for {typed}."
    log.warning(
        f"The model's training text lacks these characters of {what}, so it handles them badly: "
        f"{listed}.{hints}"
    )


def _make_visible(character: str) -> str:
    """Return the character or, if it prints as nothing, its code, such as U+0009."""
    if character.isprintable() and not character.isspace():
        return character
    return f"U+{ord(character):04X}"


def _split_into_chunks(tokens: np.ndarray) -> Iterator[np.ndarray]:
    return (tokens[start : start + _CHUNK] for start in range(0, len(tokens), _CHUNK))
