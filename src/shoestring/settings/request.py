"""What the user asked for: layers of settings, with gaps that the sizing rules fill."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from shoestring.errors import InputError
from shoestring.settings.keys import (
    DEFAULTS,
    SIZED,
    Flat,
    as_flat,
    build,
    flatten,
    require_known,
    unread,
    updated,
)
from shoestring.settings.schema import MOST_HEADS, Settings
from shoestring.settings.usage import Reads, recording
from shoestring.settings.yaml_io import read_settings
from shoestring.utils.files import PathLike
from shoestring.utils.plugins import parse_path

log = logging.getLogger(__name__)

_warn_once = cache(log.warning)

AUTO = "auto"
_SELECT_RECIPE = ("recipe", "task.name", "model.size", "optimizer.name", "schedule.name")
_WORKED_OUT = (
    *("schedule.steps", "schedule.warmup_steps", "schedule.decay_steps", "schedule.decay_every"),
    *("parallel.processes", "model.positions", "data.tokenizer", "data.weights", "compile"),
    *("schedule.cooldown", "batch.short_until", "data.rules"),
)
_RECIPES = Path(__file__).parent / "recipes"


@dataclass(frozen=True)
class Request:
    settings: Settings  # with plain defaults standing in the gaps
    given: Flat  # what the user fixed
    fixed: Flat  # what the user or the recipe fixed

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
        given = {} if config is None else read_settings(Path(config).expanduser())
        if _lists_everything(given) and "data.rules" not in given:
            log.info(f"{config} is from a run of release 0.1.0, which data.rules=1 repeats.")
            given["data.rules"] = 1
        given |= {key: value for key, value in flags.items() if value not in (None, ())}
        given |= overrides
        given = spelt_out(given)
        layered = _recipe_under(given) | given
        fixed = {key: value for key, value in layered.items() if value != AUTO}
        # Where the width or the heads are open, let them stand in as whatever fits the other.
        heads = fixed.get("model.heads", 1)
        is_sound = type(heads) is int and 0 < heads <= MOST_HEADS  # else the error is to name it
        stand_ins = {"model.heads": 1, "model.width": 8 * heads if is_sound else 8}
        settings = build(stand_ins | fixed)
        checked = as_flat(settings)
        fixed = {key: checked[key] for key in fixed}
        return cls(settings, {key: fixed[key] for key in given if key in fixed}, fixed)

    def fixing(self, values: Mapping[str, Any]) -> "Request":
        return Request(updated(self.settings, values), self.given, {**self.fixed, **values})

    def at_large_scale(self) -> "Request":
        """Without the recipe's short cuts for small models, except those that the user gave."""
        changes = _large_recipe(self.settings.recipe).items()
        return self.fixing({key: value for key, value in changes if key not in self.given})

    def require_corpus_and_budget(self) -> None:
        if not self.settings.corpus:
            raise InputError("There is no corpus. Name files or folders, or `sample`.")
        self.settings.required_budget()

    @contextmanager
    def warning_of_unread(self, what: str) -> Iterator[None]:
        with recording(reads := Reads()):
            yield
        self.warn_of_unread(reads, what)

    def warn_of_unread(self, reads: Reads, what: str) -> None:
        if unused := unread(self._chosen(), reads):
            log.warning(f"These settings have no effect on {what}: {', '.join(unused)}.")

    def _chosen(self) -> list[str]:
        """A run's config.yaml lists every setting, and most of them were nobody's choice."""
        if not _lists_everything(self.given):
            return [*self.given]
        preset = DEFAULTS | _recipe_under(
            {k: v for k, v in self.given.items() if k in _SELECT_RECIPE}
        )
        large = preset | _large_recipe(self.settings.recipe)
        return [
            key
            for key, value in self.given.items()
            if value not in (preset[key], large[key]) and key not in (*SIZED, *_WORKED_OUT)
        ]

    def filled(self, choices: Mapping[str, Any]) -> Settings:
        return build({**choices, **self.fixed})


def _lists_everything(given: Flat) -> bool:
    """Tell a run's own config.yaml from settings that somebody wrote."""
    return len(given) >= len(DEFAULTS) / 2


def recipe_summaries() -> dict[str, str]:
    """Each recipe's name, and the comment that opens its file."""
    return {
        path.stem: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for path in sorted(_RECIPES.glob("*.yaml"))
    }


def spelt_out(given: Flat) -> Flat:
    """With the settings that others stand for."""
    warmup = given.get("schedule.warmup")
    if isinstance(warmup, str) and warmup != AUTO and warmup[-1:].isalpha():
        given = given | {"schedule.warmup": 0, "schedule.warmup_amount": warmup}
    return _optimizer_arguments(given) | given


def _optimizer_arguments(given: Flat) -> Flat:
    """Every group gets its rate and decay from the settings, so these arguments stand for them."""
    path = str(given.get("optimizer.name"))
    arguments = parse_path(path)[2] if ":" in path else {}
    named = {f"optimizer.{k}": arguments[k] for k in ("lr", "weight_decay") if k in arguments}
    for key in (key for key in named if given.get(key, named[key]) != named[key]):
        _warn_once(f"Setting {key}={given[key]} takes the place of that argument in {path}.")
    return named


def _recipe_under(given: Flat) -> Flat:
    name = str(given.get("recipe", DEFAULTS["recipe"]))
    published = _RECIPES / "published" / f"{name}.yaml"
    is_tuning = given.get("task.name") is not None
    recipe = read_settings(_RECIPES / "tasks" / "finetune.yaml") if is_tuning else read_recipe(name)
    if given.get("model.size") == "published":
        if not published.exists():
            names = ", ".join(sorted(path.stem for path in published.parent.glob("*.yaml")))
            raise InputError(f"The recipe {name} has no published size. These do: {names}.")
        recipe |= read_settings(published)
    for section, kept in (("optimizer", ("clip", "relative")), ("schedule", ())):
        key = f"{section}.name"
        if given.get(key, recipe[key]) != recipe[key]:  # its constants would not suit another
            spared = [f"{section}.{name}" for name in kept]
            recipe = {k: v for k, v in recipe.items() if k in spared or not k.startswith(section)}
    return recipe


@cache
def _large_recipe(name: str) -> Flat:
    path = _RECIPES / "large" / f"{name}.yaml"
    return read_settings(path) if path.exists() else {}


def read_recipe(name: str) -> Flat:
    if name not in recipe_summaries():
        raise InputError(f"Unknown recipe '{name}'. Choose from: {', '.join(recipe_summaries())}.")
    return read_settings(_RECIPES / f"{name}.yaml")
