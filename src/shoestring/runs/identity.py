"""Whether a command belongs to a stored run, and what it may change about it."""

import re
from collections.abc import Callable, Collection, Iterable
from operator import attrgetter
from pathlib import Path

from shoestring.budget.prices import Prices
from shoestring.errors import InputError
from shoestring.settings.keys import Flat, as_flat, updated
from shoestring.settings.request import Request
from shoestring.settings.schema import TOKENIZER_KINDS, Settings
from shoestring.store.find_model import model_identity
from shoestring.store.load_model import pin_base
from shoestring.store.run_folder import RunFolder
from shoestring.tokenizer.load import open_tokenizer
from shoestring.utils.files import NEW_FOLDER, fingerprint
from shoestring.utils.units import parse_budget

# These change where and how a run is computed or watched, not what it is. Text goes by content.
_MAY_CHANGE = re.compile(
    r"corpus|valid|device|precision|compile|batch\.micro|data\.cache|model\.trust_remote_code"
    r"|parallel\.(strategy|compress|timeout|recompute)|(eval|checkpoint|recovery|log)\..*"
)


INPUTS: dict[str, Callable[[str], str]] = {
    "from_model": model_identity,
    "data.tokenizer": lambda name: open_tokenizer(name).identity,
    "prices": lambda name: fingerprint(Prices.read(name).model_dump()),
}


def default_folder(request: Request) -> Path:
    """A name that the same command arrives at again, and that another command does not."""
    request.require_corpus_and_budget()
    settings = request.settings
    stem = re.sub(r"[^\w-]+", "", Path(settings.corpus[0]).name.partition(".")[0]).strip("-_")
    kind = settings.task.name or ("continued" if settings.from_model else settings.recipe)
    name = f"{stem or 'corpus'}-{kind}-{settings.budget}"
    others = {
        key: value
        for key, value in request.given.items()
        if key == "precision" or not (key in ("budget", "recipe") or _MAY_CHANGE.fullmatch(key))
    }
    return Path("runs", f"{name}-{fingerprint(others)[:6]}" if others else name)


def resumed_settings(folder: RunFolder, request: Request) -> Settings:
    """The run's settings with the changes that a resume allows. What is not given stays."""
    stored, record = folder.read_settings(), folder.read_record()
    _require_unedited(folder, stored)
    budgets = [*map(parse_budget, record.get("earlier_budgets", []))]
    keys = [
        key for key in request.given if key != "budget" or request.settings.budget not in budgets
    ]
    require_same(folder, stored, request.settings, keys)
    reopened = dict.fromkeys(record["automatic"], "auto")  # the hardware may be another now
    return updated(stored, reopened | _changeable(request.given))


def require_same(folder: RunFolder, stored: Settings, asked: Settings, keys: Iterable[str]) -> None:
    there, here = as_flat(stored), as_flat(asked)
    changes = [
        f"{key} is {there[key]} there and {here[key]} here"
        for key in keys
        if not _MAY_CHANGE.fullmatch(key) and attrgetter(key)(stored) != attrgetter(key)(asked)
    ]
    if changes:
        more = " To add budget, use --extend." if changes[0].startswith("budget") else ""
        raise InputError(
            f"{folder.path} holds another run: {'; '.join(changes)}. {NEW_FOLDER}{more}"
        )


def require_same_corpus(folder: RunFolder, identity: str) -> None:
    if folder.read_record()["corpus"] != identity:
        raise InputError(
            f"{folder.path} holds a run on other text: the corpus or --valid has changed. "
            f"Restore the text to go on with it. {NEW_FOLDER}"
        )


def inputs_of(settings: Settings, keys: Collection[str] = INPUTS) -> dict[str, str]:
    """The content or Hub revision of what these settings name. The text has its own check."""
    return {key: INPUTS[key](name) for key, name in _name_inputs(settings, keys).items()}


def _name_inputs(settings: Settings, keys: Collection[str]) -> dict[str, str]:
    return {
        key: name
        for key in INPUTS
        if key in keys
        and (name := attrgetter(key)(settings))
        and (key != "data.tokenizer" or name not in (*TOKENIZER_KINDS, settings.from_model))
    }


def require_same_inputs(folder: RunFolder, settings: Settings, keys: Collection[str]) -> None:
    stored = folder.read_record().get("inputs", {})
    for key, name in _name_inputs(settings, [key for key in keys if key in stored]).items():
        if key == "from_model" and not folder.has_ended():  # it goes on with its own revision
            name = pin_base(folder, name)
        if INPUTS[key](name) != stored[key]:
            go_on = f" To finish it as it began: shoestring train --out {folder.path}."
            raise InputError(
                f"{folder.path} holds another run: {attrgetter(key)(settings)} ({key}) has changed "
                f"since it began. {NEW_FOLDER}{go_on if folder.is_midway() else ''}"
            )


def defining_settings(settings: Settings) -> Flat:
    """Those that make the run what it is, less the two that --extend changes."""
    return {
        key: value
        for key, value in as_flat(settings).items()
        if not _MAY_CHANGE.fullmatch(key) and key not in ("budget", "schedule.warmup")
    }


def _require_unedited(folder: RunFolder, settings: Settings) -> None:
    now = defining_settings(settings)
    for key, value in folder.read_record().get("settings", {}).items():
        if now.get(key, value) != value:
            raise InputError(
                f"{folder.config} has {key}={now[key]}, and the run began with {value}. Change it "
                "back, or start a new run from the file with --config."
            )


def _changeable(given: Flat) -> Flat:
    return {key: value for key, value in given.items() if _MAY_CHANGE.fullmatch(key)}
