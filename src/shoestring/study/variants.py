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
_Named = list[tuple[str, Flat]]  # a list, so that a name that is given twice can be noticed

_SHARED = ("budget", "seed", "max_steps", "prices", "task.name")
_GRID_VALUE = re.compile(r"(?:\([^)]*\)|\[[^]]*\]|[^,])+")  # brackets may hold commas
_ASSIGNMENT = re.compile(r"(?:\([^)]*\)|\[[^=]*\]|\S)+")  # brackets may hold spaces


def parse_variants(given: Variants, file: Path | None, grid: Grid = ()) -> dict[str, Flat]:
    """Return each variant's settings by its name. The first is the baseline."""
    named = _read_file(file) if file else []
    if isinstance(given, Mapping):
        named += _flatten_each(given)
    else:
        named += [_parse_variant(text) for text in given]
    for key, values in _parse_grid(grid):
        named = _cross_with_axis(named, key, values)
    variants = dict(named)
    if len(variants) < max(2, len(named)):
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


def _cross_with_axis(named: _Named, key: str, values: Sequence[Any]) -> _Named:
    """Return a variant for each pair of a variant and a value of this setting."""
    if any(key in settings for _, settings in named):
        raise InputError(f"--grid sets {key}, and so does a variant or another --grid. Keep one.")
    return [
        (f"{name} {key}={value}".strip(), flatten(settings | {key: value}))
        for name, settings in named or [("", {})]
        for value in values
    ]


def _parse_grid(grid: Grid) -> Iterable[tuple[str, Sequence[Any]]]:
    if isinstance(grid, Mapping):
        return grid.items()
    if isinstance(grid, str):
        return [_parse_axis(grid)]
    return [_parse_axis(text) for text in grid]


def _parse_axis(text: str) -> tuple[str, list[Any]]:
    """Parse text such as `model.layers=1,2,4` into a setting and its values."""
    key, _, listed = text.partition("=")
    key = key.strip()
    values = _GRID_VALUE.findall(listed)
    if not values:
        raise InputError(f"--grid {text} has no values. Write it like 'model.layers=1,2,4'.")
    return key, [parse_assignments([f"{key}={value}"])[key] for value in values]


def _parse_variant(text: str) -> tuple[str, Flat]:
    """Parse text such as `lion:optimizer.name=lion` into a name and its settings."""
    name, _, settings = text.partition(":")
    if not name.strip() or "=" in name:
        raise InputError(f"The variant '{text}' has no name. Write NAME:key=value key=value.")
    return name.strip(), flatten(parse_assignments(_ASSIGNMENT.findall(settings)))


def _read_file(file: Path) -> _Named:
    content = read_yaml(file)
    is_mapping = isinstance(content, dict)
    if not is_mapping or not all(isinstance(each, dict | None) for each in content.values()):
        raise InputError(
            f"{file} should map names to settings, as in `lion: {{optimizer.name: lion}}`."
        )
    return _flatten_each(content)


def _flatten_each(variants: Mapping[Any, Mapping[str, Any] | None]) -> _Named:
    return [(str(name), flatten(settings or {})) for name, settings in variants.items()]
