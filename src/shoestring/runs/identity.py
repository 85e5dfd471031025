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
from shoestring.utils.files import NEW_FOLDER
from shoestring.utils.hashing import fingerprint
from shoestring.utils.units import parse_budget

# These change where and how a run is computed or watched, not what it is. Text goes by content.
_MAY_CHANGE = re.compile(
    r"corpus|valid|device|precision|compile|batch\.micro|data\.cache|model\.trust_remote_code"
    r"|parallel\.(strategy|compress|timeout|recompute)|(eval|checkpoint|recovery|log)\..*"
)
_DIGEST_LENGTH = 6  # of the settings, in a folder's name

# The settings that name something to read, each with a function that fingerprints it.
INPUTS: dict[str, Callable[[str], str]] = {
    "from_model": model_identity,
    "data.tokenizer": lambda name: open_tokenizer(name).identity,
    "prices": lambda name: fingerprint(Prices.read(name).model_dump()),
}


def default_folder(request: Request) -> Path:
    """Return a folder that the same command arrives at again, and that another one does not."""
    request.require_corpus_and_budget()
    settings = request.settings
    stem = Path(settings.corpus[0]).name.partition(".")[0]
    stem = re.sub(r"[^\w-]+", "", stem).strip("-_") or "corpus"
    if settings.task.name:
        kind = settings.task.name
    elif settings.from_model:
        kind = "continued"
    else:
        kind = settings.recipe
    name = f"{stem}-{kind}-{settings.budget}"
    others = {key: value for key, value in request.given.items() if _needs_own_folder(key)}
    if others:
        name += f"-{fingerprint(others)[:_DIGEST_LENGTH]}"
    return Path("runs", name)


def _needs_own_folder(key: str) -> bool:
    """Tell whether a setting sets a run apart, and is not spelt out in its folder's name."""
    if key in ("budget", "recipe"):
        return False
    return key == "precision" or not _MAY_CHANGE.fullmatch(key)


def resumed_settings(folder: RunFolder, request: Request) -> Settings:
    """Return the run's settings with the given changes, or refuse those that make another run."""
    stored = folder.read_settings()
    record = folder.read_record()
    _require_unedited(folder, stored)
    keys = list(request.given)
    earlier_budgets = [parse_budget(budget) for budget in record.get("earlier_budgets", [])]
    if request.settings.budget in earlier_budgets:  # the command from before an extension
        keys = [key for key in keys if key != "budget"]
    require_same(folder, stored, request.settings, keys)
    reopened = dict.fromkeys(record["automatic"], "auto")  # the hardware may be another now
    changes = {key: value for key, value in request.given.items() if _MAY_CHANGE.fullmatch(key)}
    return updated(stored, reopened | changes)


def require_same(folder: RunFolder, stored: Settings, asked: Settings, keys: Iterable[str]) -> None:
    """Refuse a difference in any of these settings, unless a resume may change that one."""
    changed = [
        key
        for key in keys
        if not _MAY_CHANGE.fullmatch(key) and attrgetter(key)(stored) != attrgetter(key)(asked)
    ]
    if not changed:
        return
    there = as_flat(stored)
    here = as_flat(asked)
    changes = "; ".join(f"{key} is {there[key]} there and {here[key]} here" for key in changed)
    message = f"{folder.path} holds another run: {changes}. {NEW_FOLDER}"
    if changed[0] == "budget":
        message += " To add budget, use --extend."
    raise InputError(message)


def require_same_corpus(folder: RunFolder, identity: str) -> None:
    """Refuse data whose fingerprint is not the one that the run recorded."""
    if folder.read_record()["corpus"] != identity:
        raise InputError(
            f"{folder.path} holds a run on other text: the corpus or --valid has changed. "
            f"Restore the text to go on with it. {NEW_FOLDER}"
        )


def fingerprint_inputs(settings: Settings) -> dict[str, str]:
    """Return a fingerprint or Hub revision of each input, apart from the text, by its setting."""
    return {key: INPUTS[key](name) for key, name in _name_inputs(settings, INPUTS).items()}


def _name_inputs(settings: Settings, keys: Collection[str]) -> dict[str, str]:
    """Return the values of those of these settings that name an input of its own."""
    names = {key: attrgetter(key)(settings) for key in INPUTS if key in keys}
    if names.get("data.tokenizer") in (*TOKENIZER_KINDS, settings.from_model):
        names.pop("data.tokenizer", None)  # the run trains it, or it is the starting model's
    return {key: name for key, name in names.items() if name}


def require_same_inputs(folder: RunFolder, settings: Settings, keys: Collection[str]) -> None:
    """Refuse a model, tokenizer or price file, among `keys`, that changed since the run began."""
    stored = folder.read_record()["inputs"]
    for key, name in _name_inputs(settings, [key for key in keys if key in stored]).items():
        pinned = name
        if key == "from_model" and not folder.has_ended():  # it goes on with its own revision
            pinned = pin_base(folder, name)
        if INPUTS[key](pinned) == stored[key]:
            continue
        message = (
            f"{folder.path} holds another run: {name} ({key}) has changed since it began. "
            f"{NEW_FOLDER}"
        )
        if folder.is_midway():
            message += f" To finish it as it began: shoestring train --out {folder.path}."
        raise InputError(message)


def defining_settings(settings: Settings) -> Flat:
    """Return the settings that make the run what it is, less the two that --extend changes."""
    return {
        key: value
        for key, value in as_flat(settings).items()
        if not _MAY_CHANGE.fullmatch(key) and key not in ("budget", "schedule.warmup")
    }


def _require_unedited(folder: RunFolder, settings: Settings) -> None:
    """Refuse a config.yaml whose defining settings differ from those in the run's record."""
    now = defining_settings(settings)
    for key, value in folder.read_record()["settings"].items():
        if now.get(key, value) != value:
            raise InputError(
                f"{folder.config} has {key}={now[key]}, and the run began with {value}. Change it "
                "back, or start a new run from the file with --config."
            )
