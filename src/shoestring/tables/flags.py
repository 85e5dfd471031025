"""Cells that say yes or no, in the spellings that spreadsheets and forms use."""

from collections.abc import Iterable
from typing import Any

from shoestring.tables.cells import as_label

CROSS = "x"  # a yes, unless something else in the table spells yes
_YES = ("1", "true", "t", "yes", "y", CROSS, "✓", "✔", "✔️", "☑", "✅", "checked", "on")
_NO = ("0", "false", "f", "no", "n", "-", "✗", "✘", "☐", "❌", "unchecked", "off")
_FOREIGN_YES = ("ja", "wahr", "oui", "vrai", "si", "sí", "sì", "sim", "verdadero", "да", "是")
_FOREIGN_NO = ("nein", "nee", "falsch", "non", "faux", "não", "falso", "нет", "否")
_FLAGS = dict.fromkeys(_YES + _FOREIGN_YES, True) | dict.fromkeys(_NO + _FOREIGN_NO, False)
_BITS = {"0": False, "1": True, "false": False, "true": True}


def spell_flag(cell: Any) -> str:
    """Return a cell in lower case, with 1.0 as 1. An empty cell or an empty object gives ""."""
    if cell == {}:
        return ""
    return as_label(cell).casefold()


def as_flag(cell: Any) -> bool | None:
    """Return whether a cell says yes or no, or None if it says neither."""
    return _FLAGS.get(spell_flag(cell))


def as_bit(cell: Any) -> bool | None:
    """Return the value of 0, 1, true or false, or None for any other cell."""
    return _BITS.get(spell_flag(cell))


def holds_flags(cells: Iterable[Any]) -> bool:
    """Tell whether most filled cells say yes or no. A few slips do not make it another column."""
    flags = [as_flag(cell) for cell in cells if spell_flag(cell)]
    return 2 * flags.count(None) < len(flags)
