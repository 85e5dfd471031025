"""What planning leaves out under `data.rules=1`, so that a run of release 0.1.0 repeats."""

from typing import NamedTuple

from shoestring.settings.schema import Settings


class RuleSet(NamedTuple):
    """Which of the later planning rules are in force."""

    adapts_to_short_text: bool
    masks_replace_dropout: bool
    cross_validates: bool


_FIRST = RuleSet(adapts_to_short_text=False, masks_replace_dropout=False, cross_validates=False)
_CURRENT = RuleSet(adapts_to_short_text=True, masks_replace_dropout=True, cross_validates=True)


def select_rules(settings: Settings) -> RuleSet:
    """Return the planning rules that `data.rules` asks for."""
    if settings.data.rules == 1:
        return _FIRST
    return _CURRENT
