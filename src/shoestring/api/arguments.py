"""Turning the arguments that a caller passes into what a command takes."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shoestring.distributed.env import world_size
from shoestring.errors import InputError
from shoestring.readers.sources import HUB, matches
from shoestring.readers.spooling import Corpus, Texts, is_read_once, names_or_texts, spooled
from shoestring.settings.keys import Flat, flatten
from shoestring.settings.request import Request
from shoestring.settings.schema import TOKENIZER_KINDS
from shoestring.utils.cache_folder import make_cache_folder
from shoestring.utils.files import PathLike
from shoestring.utils.units import BUDGET_LIMITS, INTERVAL_LIMITS, Amount, parse_budget

Overrides = Mapping[str, Any]
_MOST_SEEDS = 1000
_BUILT_IN_PRICES = ("t5", "bert")


def to_request(
    corpus: Corpus,
    valid: Corpus | None,
    config: PathLike | None,
    overrides: Overrides | None,
    **flags: Any,
) -> Request:
    """Resolve a command's arguments. Text from Python or from a pipe is copied to the cache."""
    texts = {
        "corpus": names_or_texts(corpus),
        "valid": names_or_texts(() if valid is None else valid),
    }
    return _build_request(texts, config, overrides, flags)


@contextmanager
def request_for_one_use(
    corpus: Corpus, overrides: Overrides | None, **flags: Any
) -> Iterator[Request]:
    """Yield the request of a command that is never resumed, and so keeps no copy of its input.

    Text from Python or from a pipe gets a cache of its own, which is deleted afterwards.
    """
    given = names_or_texts(corpus)
    if not is_read_once(given):
        yield _build_request({"corpus": given}, None, overrides, flags)
        return
    place = None
    if cache := Request.gather(flags, None, overrides).settings.data.cache:
        place = make_cache_folder(to_path(cache))
    with tempfile.TemporaryDirectory(dir=place, ignore_cleanup_errors=True) as scratch:
        overrides = flatten(overrides or {}) | {"data.cache": scratch}
        yield _build_request({"corpus": given}, None, overrides, flags)


def _build_request(
    texts: Mapping[str, tuple[str, ...] | Texts],
    config: PathLike | None,
    overrides: Overrides | None,
    flags: dict[str, Any],
) -> Request:
    names = {key: value for key, value in texts.items() if not isinstance(value, Texts)}
    request = Request.gather(flags | names, config, overrides)
    asked = request.settings
    if world_size() > 1 and "-" in (*asked.corpus, *asked.valid):
        raise InputError("Several processes cannot share standard input. Use `prepare -` first.")
    # Only now that the settings have passed is anything consumed that cannot be read again.
    paths: Flat = {}
    for key, given in texts.items():
        source = given if isinstance(given, Texts) else getattr(asked, key)
        if files := spooled(source, asked.data.cache):
            paths[key] = files
    tokenizer = to_path(asked.data.tokenizer)
    if tokenizer.exists() and asked.data.tokenizer not in TOKENIZER_KINDS:
        paths["data.tokenizer"] = str(tokenizer.absolute())
    if asked.model.config:
        paths["model.config"] = str(to_path(asked.model.config).absolute())
    return request.restate(paths)


def require_seed_count(seeds: int) -> None:
    """Refuse a number of --seeds that is out of range."""
    if not 1 <= seeds <= _MOST_SEEDS:
        raise InputError(f"--seeds must be from 1 to {_MOST_SEEDS:,}.")


def data_exists(name: str) -> bool:
    """Tell whether --data names a Hub dataset, a file, a folder or a glob that matches."""
    return name.startswith(HUB) or to_path(name).exists() or bool(matches(name))


def to_amount(flag: str, text: str | None) -> Amount | None:
    """Read a flag's amount, such as `10m`. An error names the flag."""
    if text is None:
        return None
    limits = INTERVAL_LIMITS if flag == "--pause-after" else BUDGET_LIMITS
    try:
        return parse_budget(text, limits)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None


def to_model_name(name: PathLike | None) -> str | None:
    """Return a name that means the same from any working directory: absolute, if it is a path."""
    if name is None:
        return None
    if to_path(name).exists():
        return str(to_path(name).absolute())
    return os.fspath(name)


def to_prices(name: PathLike | None) -> str | None:
    """Return the name of built-in prices as it is, and the path of a price file as absolute."""
    if name in _BUILT_IN_PRICES:
        return str(name)
    return to_model_name(name)


def to_path(path: PathLike) -> Path:
    """Return a path with any `~` expanded."""
    return Path(path).expanduser()


def to_optional_path(path: PathLike | None) -> Path | None:
    """Return what `to_path` does, or None for None."""
    if path is None:
        return None
    return to_path(path)
