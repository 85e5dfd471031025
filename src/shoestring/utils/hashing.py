"""Hashes that name files and cache entries, and a sequence that spreads choices evenly."""

import hashlib
import json
from pathlib import Path
from typing import Any

KEY_LENGTH = 24  # hexadecimal digits in the name of a cache entry
_INVERSE_GOLDEN_RATIO = 0.6180339887498949


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(*values: Any) -> str:
    """Return a short name for JSON values, which is equal exactly when they are."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:KEY_LENGTH]


def golden_ratio_sequence(positions: Any) -> Any:
    """Return a number in [0, 1) for a position, or for each in an array.

    The positions whose numbers are below any bound are evenly spread.
    """
    return positions * _INVERSE_GOLDEN_RATIO % 1.0
