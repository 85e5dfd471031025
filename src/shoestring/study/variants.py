"""Variants as users write them: NAME:key=value key=value, a mapping, or a YAML file of one."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from shoestring.errors import InputError
from shoestring.settings.keys import Flat, flatten, require_known
from shoestring.settings.yaml_io import parse_assignments, read_yaml

Variants = Mapping[str, Mapping[str, Any] | None] | Iterable[str]
Grid = Mapping[str, Sequence[Any]] | Iterable[str]
_SHARED = ("budget", "seed", "max_steps", "prices", "task.name")


def parse_variants(given: Variants, file: Path | None, grid: Grid = ()) -> dict[str, Flat]:
    """The first is the baseline."""
    pairs = [*_from_file(file)] if file else []
    pairs += given.items() if isinstance(given, Mapping) else map(_from_text, given)
    axes = (
        grid.items()
        if isinstance(grid, Mapping)
        else map(_axis, [grid] if isinstance(grid, str) else grid)
    )
    for key, values in axes:
        if any(key in flatten(own or {}) for _, own in pairs):
            raise InputError(
                f"--grid sets {key}, and so does a variant or another --grid. Keep one."
            )
        pairs = [
            (f"{name} {key}={value}".strip(), flatten(own or {}) | {key: value})
            for name, own in pairs or [("", {})]
            for value in values
        ]
    variants = {str(name): flatten(settings or {}) for name, settings in pairs}
    if len(variants) < max(2, len(pairs)):
        raise InputError(
            "A comparison needs two or more variants with names of their own, such as "
            "--variant base: --variant 'lion:optimizer.name=lion', or --grid 'model.layers=1,2'."
        )
    for name, settings in variants.items():
        require_known(settings, f"the variant {name}")
        if shared := [key for key in _SHARED if key in settings]:
            raise InputError(
                f"The variant {name} sets {shared[0]}, which all must share. Leave it out."
            )
    return variants


def _axis(text: str) -> tuple[str, list[Any]]:
    key, _, listed = text.partition("=")
    values = re.findall(r"(?:\([^)]*\)|\[[^]]*\]|[^,])+", listed)  # brackets may hold commas
    if not values:
        raise InputError(f"--grid {text} has no values. Write it like 'model.layers=1,2,4'.")
    return key.strip(), [parse_assignments([f"{key}={value}"])[key.strip()] for value in values]


def _from_text(text: str) -> tuple[str, Flat]:
    name, _, settings = text.partition(":")
    if not name.strip() or "=" in name:
        raise InputError(f"The variant '{text}' has no name. Write NAME:key=value key=value.")
    words = re.findall(r"(?:\([^)]*\)|\[[^=]*\]|\S)+", settings)  # brackets may hold spaces
    return name.strip(), parse_assignments(words)


def _from_file(file: Path) -> Iterable[tuple[str, Any]]:
    content = read_yaml(file)
    if not isinstance(content, dict) or not all(
        isinstance(v, dict | None) for v in content.values()
    ):
        raise InputError(
            f"{file} should map names to settings, as in `lion: {{optimizer.name: lion}}`."
        )
    return content.items()
