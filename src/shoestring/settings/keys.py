"""Settings as a flat mapping of dotted keys, the form in which layers are merged and compared."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from shoestring.errors import InputError
from shoestring.settings.schema import Settings

Flat = dict[str, Any]

# What the sizing rules choose, unless the recipe or the user does.
_SIZED_BY_SECTION = {
    "model": "width layers heads feed_forward embedding_width pair_rows dropout init induction",
    "objective": "rename",
    "data": "vocab_size length max_bytes",
    "batch": "size micro short_length ramp_step",
    "optimizer": "lr embedding_scale head_scale vector_scale beta1 beta2 epsilon "
    "weight_decay head_decay embedding_decay",
    "schedule": "warmup average teachers",
    "softmax": "sampled_until group negatives",
}
SIZED = [
    f"{section}.{name}" for section, names in _SIZED_BY_SECTION.items() for name in names.split()
]
_PRIVATE_PREFIXES = (
    "corpus",
    "valid",
    "from_model",
    "prices",
    "data.cache",
    "data.tokenizer",
    "log.",
    "model.config",
    "task.chat_template",
)
_TAKE_IMPORT_PATHS = (
    "optimizer.name",
    "depth.policy",
    "selection.policy",
    "schedule.name",
    "objective.name",
    "model.module",
)
_NAMES_IN_OTHER_TRAINERS = {
    "from": "from_model",
    "learning_rate": "optimizer.lr",
    "batch_size": "batch.size",
    "hidden_size": "model.width",
    "num_layers": "model.layers",
    "seq_len": "data.length",
}


def flatten(nested: Mapping[Any, Any], prefix: str = "") -> Flat:
    """Turn {"model": {"width": 64}} into {"model.width": 64}."""
    flat: Flat = {}
    for name, value in nested.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def as_flat(settings: Settings) -> Flat:
    """Return every setting by its dotted key, as a JSON value."""
    return flatten(settings.model_dump(mode="json"))


DEFAULTS = as_flat(Settings())


def require_known(keys: Iterable[str], origin: str) -> None:
    """Refuse any key that names no setting. `origin` says where it was written."""
    for key in keys:
        if key not in DEFAULTS:
            raise InputError(f"Unknown setting '{key}' in {origin}. {_suggest_key(key)}")


def build(flat: Mapping[str, Any]) -> Settings:
    """Check these values, and return them as typed settings with defaults for all others."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        if section:
            nested.setdefault(section, {})[name] = value
        else:
            nested[name] = value
    try:
        return Settings.model_validate(nested)
    except ValidationError as error:
        raise InputError(_describe_first_problem(error)) from None


def updated(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Return a checked copy of the settings, with these changes."""
    return build({**as_flat(settings), **changes})


def shareable(settings: Settings) -> Flat:
    """Return the settings that are safe to publish: none can hold a path or the user's text."""
    public = {
        key: value
        for key, value in as_flat(settings).items()
        if not key.startswith(_PRIVATE_PREFIXES)
    }
    for key in _TAKE_IMPORT_PATHS:
        if public[key]:
            public[key] = public[key].partition("(")[0]  # its arguments could hold anything
    return public


def _describe_first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    key = ".".join(str(part) for part in problem["loc"][:2])
    if problem["type"] != "value_error":
        return f"Setting {key}={problem['input']}: {problem['msg']}. {_explain_key(key)}".strip()
    if key:
        return f"Setting {key}: {problem['ctx']['error']}"
    return f"Setting {problem['ctx']['error']}"


def _explain_key(key: str) -> str:
    """Return a sentence with the setting's meaning from the schema, or "" if it has none."""
    first, _, second = key.partition(".")
    field = Settings.model_fields.get(first)
    if field and isinstance(field.default, BaseModel):
        field = type(field.default).model_fields.get(second)
    if field and field.description:
        return f"It means: {field.description}"
    return ""


def _suggest_key(key: str) -> str:
    """Return a sentence that points from an unknown key to the setting that may be meant."""
    if members := [known for known in DEFAULTS if known.startswith(f"{key}.")]:
        return f"It is a section; set one of {', '.join(members)}."
    if close := difflib.get_close_matches(key, DEFAULTS, 1, cutoff=0.85):
        return f"Did you mean {close[0]}?"
    by_last_name = {known.rpartition(".")[2]: known for known in DEFAULTS}
    by_last_name |= _NAMES_IN_OTHER_TRAINERS
    if close := difflib.get_close_matches(key.rpartition(".")[2], by_last_name, 1):
        return f"Did you mean {by_last_name[close[0]]}?"
    return "`shoestring recipes gpt` lists every setting."
