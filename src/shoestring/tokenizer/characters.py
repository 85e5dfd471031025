"""The characters of a model's training text, and a warning about any others."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from shoestring.settings.architecture import Architecture
from shoestring.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_CHUNK = 2**20  # ids
_MOST_SEARCHED, _MOST_DECODED = 2**29, 2**21  # ids
_TYPESET = {"'": "’", '"': "“”", "-": "—–"}


def characters_of(tokens: np.ndarray, counts: np.ndarray, tokenizer: Tokenizer) -> str | None:
    """`counts` are of each id. None if that would take long to find out, or cannot be."""
    if not tokenizer.is_exact:
        return None
    used = np.flatnonzero(counts)
    texts = tokenizer.backend.decode_batch(used[:, None].tolist())
    is_fragment = np.zeros(len(counts), dtype=bool)  # which holds a part of a character
    is_fragment[used] = ["\ufffd" in text for text in texts]
    if fragments := counts[is_fragment].sum():
        if fragments > _MOST_DECODED or len(tokens) > _MOST_SEARCHED:
            return None
        ids = np.concatenate([some[is_fragment[some]] for some in _chunks(tokens)])
        texts = [*(text.replace("\ufffd", "") for text in texts), tokenizer.decode(ids.tolist())]
    return "".join(sorted({*"".join(texts)}))


def decoded(tokens: np.ndarray, tokenizer: Tokenizer) -> Iterator[str]:
    """A chunk may begin or end within a character, which is left out."""
    return (tokenizer.decode(some.tolist()).strip("\ufffd") for some in _chunks(tokens))


def warn_of_unseen(config: Architecture, texts: Iterable[str], what: str) -> None:
    if config.origin.characters is None:
        return
    seen, unseen = dict.fromkeys(map(ord, config.origin.characters)), Counter[str]()
    for text in texts:
        unseen.update(text.translate(seen))
    if not unseen:
        return
    listed = ", ".join(f"{_shown(each)} ({count:,}×)" for each, count in unseen.most_common(8))
    more = f" and {len(unseen) - 8:,} more" if len(unseen) > 8 else ""
    hints = "".join(
        f" That text has {' and '.join(own)}, which may stand for {typed}."
        for typed, forms in _TYPESET.items()
        if typed in unseen and (own := [each for each in forms if each in config.origin.characters])
    )
    log.warning(
        f"The model's training text lacks these characters of {what}, so it handles them badly: "
        f"{listed}{more}.{hints}"
    )


def _shown(character: str) -> str:
    is_visible = character.isprintable() and not character.isspace()
    return character if is_visible else f"U+{ord(character):04X}"


def _chunks(tokens: np.ndarray) -> Iterator[np.ndarray]:
    return (tokens[start : start + _CHUNK] for start in range(0, len(tokens), _CHUNK))
