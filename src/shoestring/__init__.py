"""Pretrain the best language model that a fixed compute budget can buy.

The names in `__all__` are the public interface; the modules behind them may change.
"""

TYPE_CHECKING = False  # importing `typing` would delay the command line's handler for Ctrl-C
if TYPE_CHECKING:
    from typing import Any

    from shoestring.api.studying import calibrate, compare, report
    from shoestring.api.training import finetune, plan, prepare, recipes, train
    from shoestring.api.using import evaluate, export, generate, predict
    from shoestring.control import Control
    from shoestring.data.reading.spooling import Texts
    from shoestring.errors import InputError, ShoestringError
    from shoestring.events import (
        EpochEnded,
        Evaluated,
        Event,
        Finished,
        Inspected,
        RolledBack,
        Sampled,
        Saved,
        Scores,
        Started,
        Updated,
    )
    from shoestring.runs.folder import Run
    from shoestring.runs.planning import Plan
    from shoestring.runs.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "Control",
    "EpochEnded",
    "Evaluated",
    "Event",
    "Finished",
    "InputError",
    "Inspected",
    "Plan",
    "RolledBack",
    "Run",
    "Sampled",
    "Saved",
    "Scores",
    "ShoestringError",
    "Started",
    "Texts",
    "Trainer",
    "Updated",
    "calibrate",
    "compare",
    "evaluate",
    "export",
    "finetune",
    "generate",
    "plan",
    "predict",
    "prepare",
    "recipes",
    "report",
    "train",
]
# The light ones first.
_HOMES = (
    *("errors", "control", "events", "data.reading.spooling", "api.training", "api.using"),
    *("api.studying", "runs.folder", "runs.planning", "runs.trainer"),
)


def __getattr__(name: str) -> "Any":
    """Import on first use, so that `--help` does not wait for torch."""
    from importlib import import_module

    if name in __all__:
        for home in _HOMES:
            if hasattr(module := import_module(f"shoestring.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'shoestring' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
