"""Tags that mark entities, in the schemes IOB, IOE, BIOES, BILOU, BMES and BMEWO."""

import re
from collections.abc import Sequence
from typing import NamedTuple

OUTSIDE = "O"
_LETTER = "(?P<letter>[BIMELSUW])"
_PREFIXED = re.compile(rf"{_LETTER}([-_](?P<kind>.+))?", re.IGNORECASE)  # B-PER, or a bare B
_SUFFIXED = re.compile(rf"(?P<kind>.+)[-_]{_LETTER}", re.IGNORECASE)  # PER-B


class EntityTag(NamedTuple):
    """This is a tag taken apart: B-PER has the letter B and the kind PER."""

    letter: str
    kind: str = ""

    @property
    def opens(self) -> bool:
        """Tell whether its word begins an entity, or is a whole one."""
        return self.letter in "BSUW"

    @property
    def closes(self) -> bool:
        """Tell whether its word ends an entity, or is a whole one."""
        return self.letter in "ELSUW"


def parse_entity_tags(labels: Sequence[str]) -> list[EntityTag] | None:
    """Take each label apart, or return None unless they all mark entities in one way."""
    for pattern in (_PREFIXED, _SUFFIXED):
        parsed = [_parse_tag(label, pattern) for label in labels]
        tags = [tag for tag in parsed if tag]
        bare = {tag.letter for tag in tags if not tag.kind}
        # Without a B, letters such as S, M and L are more likely the names of classes.
        if len(tags) == len(labels) and ("B" in bare or bare <= {"I", OUTSIDE}):
            return tags
    return None


def list_plain_tags(labels: Sequence[str]) -> list[str]:
    """Return the labels that are neither O nor of the form B-PER."""
    return [label for label in labels if not _parse_tag(label, _PREFIXED)]


def _parse_tag(label: str, pattern: re.Pattern[str]) -> EntityTag | None:
    """Take a label apart, or return None if it is neither O nor of the pattern's form."""
    if label.upper() == OUTSIDE:
        return EntityTag(OUTSIDE)
    match = pattern.fullmatch(label)
    if not match:
        return None
    return EntityTag(match["letter"].upper(), match["kind"] or "")
