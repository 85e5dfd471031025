"""Limits that lie far above any real corpus, and turn a runaway input into a quick refusal."""

from shoestring.errors import InputError
from shoestring.readers.places import Place

LONGEST_RECORD = 64_000_000  # characters
DEEPEST_JSON = 200
DEEPEST_ARCHIVE = 4  # layers of compression and archives: a.tar.gz holding b.txt.gz has three
FREE_EXPANSION = 256_000_000  # bytes that any file may expand to
MOST_EXPANSION = 200  # times the stored size, beyond those bytes


def too_long(place: Place | str) -> InputError:
    """Return the error for a record of more than `LONGEST_RECORD` characters."""
    return InputError(
        f"{place} holds a record of over {LONGEST_RECORD:,} characters, which is the limit. Split "
        "it, look for an unclosed quote, or save it as .txt, which may be of any length."
    )


def too_deep(place: Place) -> InputError:
    """Return the error for JSON of more than `DEEPEST_JSON` levels."""
    return InputError(f"{place} nests JSON past the limit of {DEEPEST_JSON} levels. Flatten it.")


def require_sane_expansion(name: str, expanded_bytes: int, stored_bytes: int) -> None:
    """Refuse a file that unpacks to far more bytes than any text does."""
    if expanded_bytes > FREE_EXPANSION + MOST_EXPANSION * stored_bytes:
        raise InputError(
            f"{name} expands to over {MOST_EXPANSION} times its size, which is the limit. If it "
            "really is text, unpack it yourself."
        )
