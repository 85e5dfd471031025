"""Settings as a flat mapping of dotted keys, the form in which layers are merged and compared."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from shoestring.errors import InputError
from shoestring.settings.schema import Settings
from shoestring.settings.usage import Reads, recording

Flat = dict[str, Any]

_IMPORT_PATHS = (  # with any arguments
    *("optimizer.name", "depth.policy", "selection.policy"),
    *("schedule.name", "objective.name", "model.module"),
)


def flatten(nested: Mapping[Any, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for name, value in nested.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def as_flat(settings: Settings) -> Flat:
    return flatten(settings.model_dump(mode="json"))


DEFAULTS = as_flat(Settings())
# What the sizing rules choose, unless the recipe or the user does.
SIZED = [
    f"{section}.{key}"
    for section, keys in {
        "model": "width layers heads feed_forward embedding_width pair_rows dropout init induction",
        "objective": "rename",
        "data": "vocab_size length max_bytes",
        "batch": "size micro short_length ramp_step",
        "optimizer": "lr embedding_scale head_scale vector_scale beta1 beta2 epsilon "
        "weight_decay head_decay embedding_decay",
        "schedule": "warmup average teachers",
        "softmax": "sampled_until group negatives",
    }.items()
    for key in keys.split()
]


def require_known(keys: Iterable[str], origin: str) -> None:
    for key in keys:
        if key not in DEFAULTS:
            raise InputError(f"Unknown setting '{key}' in {origin}. {_suggestion(key)}")


def build(flat: Mapping[str, Any]) -> Settings:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        with recording(None):  # checking a setting is not using it
            return Settings.model_validate(nested)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(part) for part in problem["loc"][:2])
        if problem["type"] == "value_error":
            place = f"Setting {key}: " if key else "Setting "
            raise InputError(f"{place}{problem['ctx']['error']}") from None
        raise InputError(
            f"Setting {key}={problem['input']}: {problem['msg']}. {_meaning(key)}".strip()
        ) from None


def updated(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    return build({**as_flat(settings), **changes})


def unread(keys: Iterable[str], reads: Reads) -> list[str]:
    def was_read(key: str) -> bool:
        section, _, name = key.rpartition(".")
        return (Settings.model_fields[section].annotation if section else Settings, name) in reads

    return [key for key in keys if key != "version" and not was_read(key)]


def shareable(settings: Settings) -> Flat:
    """Without those that can hold a path, or any text of the user's."""
    private: tuple[str, ...] = (
        "corpus",
        "valid",
        "from_model",
        "prices",
        "data.cache",
        "data.tokenizer",
        "log.",
    )
    private += ("model.config", "task.chat_template")
    return {
        key: value.partition("(")[0] if value and key in _IMPORT_PATHS else value
        for key, value in as_flat(settings).items()
        if not key.startswith(private)
    }


def _meaning(key: str) -> str:
    field = None
    for name in key.split("."):
        section: Any = field.annotation if field else Settings
        field = getattr(section, "model_fields", {}).get(name, field)
    return f"It means: {field.description}" if field and field.description else ""


def _suggestion(key: str) -> str:
    if members := [known for known in DEFAULTS if known.startswith(f"{key}.")]:
        return f"It is a section; set one of {', '.join(members)}."
    # What people bring from other trainers, beside our own last names.
    names = {known.rpartition(".")[2]: known for known in DEFAULTS} | {
        "from": "from_model",
        "learning_rate": "optimizer.lr",
        "batch_size": "batch.size",
        "hidden_size": "model.width",
        "num_layers": "model.layers",
        "seq_len": "data.length",
    }
    if close := difflib.get_close_matches(key, DEFAULTS, 1, cutoff=0.85):
        return f"Did you mean {close[0]}?"
    if close := difflib.get_close_matches(key.rpartition(".")[2], names, 1):
        return f"Did you mean {names[close[0]]}?"
    return "`shoestring recipes gpt` lists every setting."
