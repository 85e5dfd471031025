"""The resolver: it layers the settings of a command, and records who decided each value.

`Request.gather` lays the user's file, flags and --set over a recipe. A setting that none of them
names is open. Planning then adds what the model, the task, the data, the hardware and the sizing
rules decide, through `fill`, `suggest` and `override`.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from shoestring.errors import InputError
from shoestring.settings.effects import Use, has_effect
from shoestring.settings.keys import (
    DEFAULTS,
    SIZED,
    Flat,
    as_flat,
    build,
    flatten,
    require_known,
    updated,
)
from shoestring.settings.presets import SELECTING_KEYS, read_large_recipe, select_presets
from shoestring.settings.schema import MOST_HEADS, Settings
from shoestring.settings.validators import is_import_path
from shoestring.settings.yaml_io import read_settings
from shoestring.store.migrations import upgrade_repeated_settings
from shoestring.utils.files import PathLike
from shoestring.utils.plugins import parse_path

log = logging.getLogger(__name__)

_warn_once = cache(log.warning)

ValueOrigin = Literal[
    "default",
    "recipe",
    "prices",  # the price file
    "model",  # the one that the run starts from
    "task",
    "data",
    "hardware",
    "sizing",
    "command",
    "deadline",
    "config",  # this and the next two are the user's
    "flag",
    "set",
]

AUTO = "auto"  # as a value, it leaves a setting open
# A run's config.yaml holds planning's values for these, as it does for those in `SIZED`.
_PLANNED = (
    "schedule.steps",
    "schedule.warmup_steps",
    "schedule.decay_steps",
    "schedule.decay_every",
    "schedule.cooldown",
    "parallel.processes",
    "model.positions",
    "data.tokenizer",
    "data.weights",
    "data.rules",
    "batch.short_until",
    "compile",
)
# Settings that can be written as part of another one.
_WRITTEN_IN = {
    "schedule.warmup_amount": "schedule.warmup",
    "optimizer.lr": "optimizer.name",
    "optimizer.weight_decay": "optimizer.name",
}
_NARROWEST_HEAD = 8


@dataclass(frozen=True)
class Request:
    """A command's settings, as far as they are decided, with the origin of each value."""

    settings: Settings  # the schema's defaults stand in for the open ones
    given: Flat  # the user's values, to store or to compare with a stored run's
    decided_by: Mapping[str, ValueOrigin]  # for every setting that is not open
    has_deadline: bool = False  # the command may have to end before its budget is spent

    @classmethod
    def gather(
        cls,
        flags: Mapping[str, Any],
        config: PathLike | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> "Request":
        """Merge the layers. Overrides beat flags, which beat the file, which beats the recipe."""
        overrides = flatten(overrides or {})
        require_known(overrides, "--set")
        used_flags = {key: value for key, value in flags.items() if value not in (None, ())}
        return _resolve(
            [(_read_config(config), "config"), (used_flags, "flag"), (overrides, "set")]
        )

    @classmethod
    def without_recipe(cls, given: Flat) -> "Request":
        """Return the request for a model that no recipe is about: these values, and defaults."""
        given = _expand_shorthands(given)
        return cls(build(given), given, dict.fromkeys(given, "set"))

    @property
    def origins(self) -> dict[str, ValueOrigin]:
        """Return who decided each setting, with "default" for those that are open."""
        return {key: self.decided_by.get(key, "default") for key in DEFAULTS}

    @property
    def may_spend_little(self) -> bool:
        """Tell whether a deadline may cut the run to a small part of a budget that is no time."""
        return self.has_deadline and self.settings.required_budget().unit != "seconds"

    def is_given(self, key: str) -> bool:
        """Tell whether the user chose this setting, in a file, with a flag or with --set."""
        assert key in DEFAULTS, key
        return key in self.given

    def is_open(self, key: str) -> bool:
        """Tell whether nothing has decided this setting yet."""
        assert key in DEFAULTS, key
        return key not in self.decided_by

    def find_conflict(self, values: Mapping[str, Any]) -> str | None:
        """Return the first of these keys for which the user gave another value, if any."""
        for key, value in values.items():
            if self.given.get(key, value) != value:
                return key
        return None

    def fill(self, values: Mapping[str, Any], origin: ValueOrigin) -> "Request":
        """Return the request with these values for the settings that are still open."""
        return self.override({key: values[key] for key in values if self.is_open(key)}, origin)

    def suggest(self, values: Mapping[str, Any], origin: ValueOrigin) -> "Request":
        """Return the request with these values, except for settings that the user chose."""
        return self.override({key: values[key] for key in values if not self.is_given(key)}, origin)

    def override(self, values: Mapping[str, Any], origin: ValueOrigin) -> "Request":
        """Return the request with all these values. One that the user gave too stays theirs."""
        if not values:
            return self
        settings = updated(self.settings, values)
        origins = dict.fromkeys(values, origin)
        for key in values.keys() & self.given.keys():
            if as_flat(settings)[key] == self.given[key]:
                del origins[key]
        return replace(self, settings=settings, decided_by={**self.decided_by, **origins})

    def restate(self, values: Flat) -> "Request":
        """Return the request with the user's arguments in another form, such as absolute paths."""
        settings = updated(self.settings, values)
        checked = as_flat(settings)
        given = self.given | {key: checked[key] for key in values}
        origins: dict[str, ValueOrigin] = dict.fromkeys(values, "flag")
        return replace(
            self, settings=settings, given=given, decided_by={**origins, **self.decided_by}
        )

    def with_given(self, values: Flat) -> "Request":
        """Return a new request for what the user gave, as if they had also given these values."""
        return Request.gather({}, overrides=self.given | values)

    def rebase(self, suggested: Flat, required: Flat, origin: ValueOrigin) -> "Request":
        """Resolve the request anew for a model or a price file, which may select another recipe.

        The user's values beat the `suggested` ones, and the `required` ones beat all.
        """
        rebased = _resolve([(suggested | self.given | required, origin)])
        users_origins = {key: self.decided_by[key] for key in self.given}
        decided_by = {**rebased.decided_by, **users_origins}
        rebased = replace(self, settings=rebased.settings, decided_by=decided_by)
        current = as_flat(self.settings)
        for_deadline = {
            key: current[key] for key, decider in self.decided_by.items() if decider == "deadline"
        }
        return rebased.override(for_deadline, "deadline")

    def drop_short_cuts(self) -> "Request":
        """Return the request without the recipe's short cuts for small models, unless given."""
        return self.suggest(read_large_recipe(self.settings.recipe), "recipe")

    def require_corpus_and_budget(self) -> None:
        """Refuse a request to train that lacks either."""
        if not self.settings.corpus:
            raise InputError("There is no corpus. Name files or folders, or `sample`.")
        self.settings.required_budget()

    def warn_of_unused(self, use: Use) -> None:
        """Name in a warning the settings that the user chose and that have no effect on a use."""
        unused = [key for key in self._list_deliberate_keys() if not has_effect(key, use)]
        if unused:
            log.warning(f"These settings have no effect on {use.name}: {', '.join(unused)}.")

    def _list_deliberate_keys(self) -> list[str]:
        """Return the given keys, less those that are there only because a config.yaml lists all."""
        if not _is_config_of_a_run(self.given):
            return list(self.given)
        selecting = {key: value for key, value in self.given.items() if key in SELECTING_KEYS}
        for_small = DEFAULTS | select_presets(selecting)
        for_large = for_small | read_large_recipe(self.settings.recipe)
        return [
            key
            for key, value in self.given.items()
            if value not in (for_small[key], for_large[key]) and key not in (*SIZED, *_PLANNED)
        ]


def _resolve(layers: list[tuple[Flat, ValueOrigin]]) -> Request:
    """Lay the layers over each other, and over the recipe that they select. The last one wins."""
    given: Flat = {}
    origins: dict[str, ValueOrigin] = {}
    for values, origin in layers:
        given |= values
        origins |= dict.fromkeys(values, origin)
    given = _expand_shorthands(given)
    for key in given.keys() - origins.keys():
        origins[key] = origins[_WRITTEN_IN[key]]
    layered = select_presets(given) | given
    decided = {key: value for key, value in layered.items() if value != AUTO}
    settings = build(_choose_stand_ins(decided) | decided)
    checked = as_flat(settings)
    return Request(
        settings,
        given={key: checked[key] for key in given if key in decided},
        decided_by={key: origins.get(key, "recipe") for key in decided},
    )


def _choose_stand_ins(decided: Flat) -> Flat:
    """Return a width and a number of heads that pass the checks while either is still open."""
    heads = decided.get("model.heads", 1)
    if type(heads) is not int or not 0 < heads <= MOST_HEADS:
        heads = 1  # so that the error is about the heads, and not about the width
    return {"model.heads": 1, "model.width": _NARROWEST_HEAD * heads}


def _read_config(path: PathLike | None) -> Flat:
    if path is None:
        return {}
    values = read_settings(Path(path).expanduser())
    if not _is_config_of_a_run(values):
        return values
    upgraded = upgrade_repeated_settings(values)
    if upgraded != values:
        log.info(f"{path} is from a run of release 0.1.0, which data.rules=1 repeats.")
    return upgraded


def _is_config_of_a_run(values: Flat) -> bool:
    """Tell a run's own config.yaml, which lists every setting, from a file that somebody wrote."""
    return len(values) >= len(DEFAULTS) / 2


def _expand_shorthands(given: Flat) -> Flat:
    """Add the settings that are written as part of another, as in `schedule.warmup=10steps`."""
    warmup = given.get("schedule.warmup")
    if isinstance(warmup, str) and warmup != AUTO and warmup[-1:].isalpha():
        given = given | {"schedule.warmup": 0, "schedule.warmup_amount": warmup}
    return _read_optimizer_arguments(given) | given


def _read_optimizer_arguments(given: Flat) -> Flat:
    """Return the rate and decay in an import path such as `torch.optim:SGD(lr=0.1)`, as settings.

    Each parameter group takes both from the settings, so as arguments they would be ignored.
    """
    path = str(given.get("optimizer.name"))
    if not is_import_path(path):
        return {}
    _, _, arguments = parse_path(path)
    found = {
        f"optimizer.{name}": arguments[name] for name in ("lr", "weight_decay") if name in arguments
    }
    for key, value in found.items():
        if given.get(key, value) != value:
            _warn_once(f"Setting {key}={given[key]} takes the place of that argument in {path}.")
    return found
