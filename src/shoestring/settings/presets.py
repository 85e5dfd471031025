"""Reading the recipes: YAML files of settings that lie under whatever the user gives."""

from functools import cache
from pathlib import Path

from shoestring.errors import InputError
from shoestring.settings.keys import DEFAULTS, Flat
from shoestring.settings.yaml_io import read_settings

# The settings on which `select_presets` depends.
SELECTING_KEYS = ("recipe", "task.name", "model.size", "optimizer.name", "schedule.name")
_RECIPES = Path(__file__).parent / "recipes"
_FOR_ANY_OPTIMIZER = ("optimizer.clip", "optimizer.relative")


def summarize_recipes() -> dict[str, str]:
    """Return each recipe's name, with the comment that opens its file."""
    summaries = {}
    for path in sorted(_RECIPES.glob("*.yaml")):
        first_line = path.read_text(encoding="utf-8").partition("\n")[0]
        summaries[path.stem] = first_line.removeprefix("# ")
    return summaries


def read_recipe(name: str) -> Flat:
    """Return the settings of a pretraining recipe. An unknown name is refused."""
    names = summarize_recipes()
    if name not in names:
        raise InputError(f"Unknown recipe '{name}'. Choose from: {', '.join(names)}.")
    return read_settings(_RECIPES / f"{name}.yaml")


@cache
def read_large_recipe(name: str) -> Flat:
    """Return the settings that switch off a recipe's short cuts for small models, if it has any."""
    path = _RECIPES / "large" / f"{name}.yaml"
    if not path.exists():
        return {}
    return read_settings(path)


def select_presets(values: Flat) -> Flat:
    """Return the settings of the recipe that these values ask for.

    If they name another optimizer or schedule, the recipe's constants for its own are left out.
    """
    name = str(values.get("recipe", DEFAULTS["recipe"]))
    if values.get("task.name") is None:
        presets = read_recipe(name)
    else:
        presets = read_settings(_RECIPES / "tasks" / "finetune.yaml")
    if values.get("model.size") == "published":
        presets |= _read_published_size(name)
    for section in ("optimizer", "schedule"):
        own = presets[f"{section}.name"]
        if values.get(f"{section}.name", own) != own:
            presets = {
                key: value
                for key, value in presets.items()
                if key in _FOR_ANY_OPTIMIZER or not key.startswith(f"{section}.")
            }
    return presets


def _read_published_size(name: str) -> Flat:
    path = _RECIPES / "published" / f"{name}.yaml"
    if not path.exists():
        names = ", ".join(sorted(other.stem for other in path.parent.glob("*.yaml")))
        raise InputError(f"The recipe {name} has no published size. These do: {names}.")
    return read_settings(path)
