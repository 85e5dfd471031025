"""Settings from YAML files and from key=value words, and back to YAML."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from shoestring.errors import InputError
from shoestring.settings.keys import DEFAULTS, Flat, flatten, require_known
from shoestring.settings.schema import Settings


class _Loader(yaml.SafeLoader):
    """Reads 3e-4 as a number, which YAML 1.1 takes for text."""


class _Dumper(yaml.SafeDumper):
    """Quotes the text "3e-4", so that it comes back as text."""


for _dialect in (_Loader, _Dumper):
    _dialect.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
    )


def read_yaml(path: Path) -> Any:
    """Return a YAML file's content, or refuse it with the line that is at fault."""
    try:
        return yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise InputError(f"Cannot read settings from {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        place = str(path)
        if mark := getattr(error, "problem_mark", None):
            place += f", line {mark.line + 1}"
        problem = getattr(error, "problem", None) or "it is not UTF-8 text"
        raise InputError(f"{place} is not valid YAML: {problem}.") from error


def read_settings(path: Path) -> Flat:
    """Return the settings of a YAML file by their dotted keys. An empty section is skipped."""
    content = read_yaml(path)
    if not isinstance(content, dict | None):
        raise InputError(f"{path} should hold `key: value` lines, such as `budget: 10m`.")
    flat = flatten(content or {})
    sections = {key.partition(".")[0] for key in DEFAULTS if "." in key}
    flat = {key: value for key, value in flat.items() if not (key in sections and value is None)}
    require_known(flat, str(path))
    return flat


def parse_assignments(words: Iterable[str]) -> Flat:
    """Turn words such as `model.width=128` into settings by their dotted keys."""
    flat: Flat = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or not value.strip():
            raise InputError(f"'{word}' has no value. Write key=value, such as model.width=128.")
        flat[key.strip()] = _parse_value(value.strip())
    return flat


def to_yaml(settings: Settings) -> str:
    """Return every setting as the text of a YAML file, which `read_settings` reads back."""
    content = settings.model_dump(mode="json")
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _parse_value(text: str) -> Any:
    try:
        value = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError):  # such as a number of 5,000 digits
        return text
    if isinstance(value, bool | int | float | list) or text == "null":
        return value
    return text  # a date, or a path with a colon, is meant as typed
