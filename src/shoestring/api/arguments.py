"""From what a caller passes to what a run takes."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shoestring.data.cache import make_folder
from shoestring.distributed.env import world_size
from shoestring.errors import InputError
from shoestring.readers.spooling import Corpus, Texts, is_read_once, names_or_texts, spooled
from shoestring.settings.keys import Flat, flatten
from shoestring.settings.request import Request
from shoestring.settings.schema import TOKENIZER_KINDS
from shoestring.utils.files import PathLike
from shoestring.utils.units import BUDGET_LIMITS, INTERVAL_LIMITS, Amount, parse_budget

Overrides = Mapping[str, Any]


def to_request(
    corpus: Corpus,
    valid: Corpus | None,
    config: PathLike | None,
    overrides: Overrides | None,
    **flags: Any,
) -> Request:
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
        place = make_folder(to_path(cache))
    with tempfile.TemporaryDirectory(dir=place, ignore_cleanup_errors=True) as scratch:
        overrides = flatten(overrides or {}) | {"data.cache": scratch}
        request = _build_request({"corpus": given}, None, overrides, flags)
        del request.given["data.cache"]  # or it would be reported as a choice without effect
        yield request


def _build_request(
    texts: Mapping[str, tuple[str, ...] | Texts],
    config: PathLike | None,
    overrides: Overrides | None,
    flags: dict[str, Any],
) -> Request:
    names = {key: value for key, value in texts.items() if not isinstance(value, Texts)}
    asked = Request.gather(flags | names, config, overrides).settings
    if world_size() > 1 and "-" in (*asked.corpus, *asked.valid):
        raise InputError("Several processes cannot share standard input. Use `prepare -` first.")
    # Only now that the settings have passed is anything consumed that cannot be read again.
    settled: Flat = {
        key: spooled(given if isinstance(given, Texts) else getattr(asked, key), asked.data.cache)
        for key, given in texts.items()
    }
    tokenizer = to_path(asked.data.tokenizer)
    if tokenizer.exists() and asked.data.tokenizer not in TOKENIZER_KINDS:
        settled["data.tokenizer"] = str(tokenizer.absolute())
    if asked.model.config:
        settled["model.config"] = str(to_path(asked.model.config).absolute())
    overrides = flatten(overrides or {}) | {key: value for key, value in settled.items() if value}
    return Request.gather(flags, config, overrides)


def to_amount(flag: str, text: str | None) -> Amount | None:
    limits = INTERVAL_LIMITS if flag == "--pause-after" else BUDGET_LIMITS
    try:
        return None if text is None else parse_budget(text, limits)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None


def to_model_name(name: PathLike | None) -> str | None:
    """A name that means the same from any working directory."""
    if name is None:
        return None
    return str(to_path(name).absolute()) if to_path(name).exists() else os.fspath(name)


def to_prices(name: PathLike | None) -> str | None:
    return str(name) if name in ("t5", "bert") else to_model_name(name)


def to_path(path: PathLike) -> Path:
    return Path(path).expanduser()
