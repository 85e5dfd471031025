"""Pretrain the best language model that a fixed compute budget can buy.

The names in `__all__` are the public interface; the modules behind them may change.
"""

TYPE_CHECKING = False  # importing `typing` would delay the command line's handler for Ctrl-C
if TYPE_CHECKING:
    from typing import Any

    from shoestring.api.embed import embed
    from shoestring.api.inference import chat, evaluate, export, generate, load, predict
    from shoestring.api.study import calibrate, compare, report, results
    from shoestring.api.train import finetune, plan, prepare, recipes, train
    from shoestring.errors import InputError, ShoestringError
    from shoestring.events import (
        EpochEnded,
        Evaluated,
        Event,
        Finished,
        Inspected,
        MicroBatchEnded,
        RolledBack,
        Sampled,
        Saved,
        Scores,
        Started,
        Updated,
    )
    from shoestring.inference.loaded import LoadedModel
    from shoestring.planning.forecast import Plan
    from shoestring.readers.spooling import Texts
    from shoestring.runs.trainer import Trainer
    from shoestring.store.run_folder import Run
    from shoestring.utils.signals import Control

__version__ = "0.2.0"
__all__ = [
    "Control",
    "EpochEnded",
    "Evaluated",
    "Event",
    "Finished",
    "InputError",
    "Inspected",
    "LoadedModel",
    "MicroBatchEnded",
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
    "chat",
    "compare",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "generate",
    "load",
    "plan",
    "predict",
    "prepare",
    "recipes",
    "report",
    "results",
    "train",
]
# The modules that define those names. The ones that are quick to import come first.
_HOMES = (
    "errors",
    "utils.signals",
    "events",
    "readers.spooling",
    "api.train",
    "api.inference",
    "api.embed",
    "api.study",
    "store.run_folder",
    "planning.forecast",
    "runs.trainer",
    "inference.loaded",
)


def __getattr__(name: str) -> "Any":
    """Import a public name on first use, so that `--help` does not wait for torch."""
    from importlib import import_module

    if name in __all__:
        for home in _HOMES:
            module = import_module(f"shoestring.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'shoestring' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
