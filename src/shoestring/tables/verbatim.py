"""Cells that a model is to write exactly as they are."""

import json
from typing import Any


def as_written(cell: Any) -> str:
    """Return a string unchanged, and a list, an object or a boolean as JSON. A blank gives ""."""
    if isinstance(cell, dict | list | bool):
        return json.dumps(cell, ensure_ascii=False, default=str)
    is_missing = cell is None or cell != cell
    if is_missing or not str(cell).strip():
        return ""
    return str(cell)
