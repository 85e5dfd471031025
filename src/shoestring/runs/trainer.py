"""The training loop for a user's own module and loss."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shoestring.distributed.device import Hardware
from shoestring.distributed.group import init_process_group
from shoestring.engine.diagnostics import Diagnostics
from shoestring.engine.evaluate import evaluate
from shoestring.errors import InputError
from shoestring.events import Event, Finished, Scores
from shoestring.observers.background import BackgroundObserver
from shoestring.observers.console import report_trouble
from shoestring.observers.trackers import build_trackers
from shoestring.optim.build import optimizer_spec
from shoestring.planning.uses import describe_trainer
from shoestring.protocols import Observer, Validation
from shoestring.runs.identity import require_same
from shoestring.runs.setup import build_loop
from shoestring.settings.keys import DEFAULTS, Flat, flatten, require_known
from shoestring.settings.request import Request
from shoestring.settings.schema import OptimizerSettings, Settings
from shoestring.store.checkpoints import Checkpoints
from shoestring.store.run_folder import RunFolder
from shoestring.tasks.custom import CustomModule, LossFunction, RepeatedBatches, sized_batches
from shoestring.utils.files import PathLike, require_vacant
from shoestring.utils.signals import Control

# An unknown model may not work in half precision, and its loss may jump for good reasons.
_SAFE_DEFAULTS = {"precision": "fp32", "recovery.spike": None, "checkpoint.export_best": False}
_ADAMW_SCALE = 0.05  # of a spectral optimizer's rate, which is far too high for the AdamW beside it
# How the keys of the settings begin that are only for the built-in models.
_BUILT_IN = (
    "model.",
    "objective.",
    "task.",
    "depth.",
    "selection.",
    "prices",
    "parallel.strategy",
    "parallel.recompute",
    "parallel.rate_scaling",
    "lora.",
    "data.",
    "softmax.",
    "from_model",
)


class Trainer:
    """Trains any module under a budget. Iterate over it for the events.

    `loss(model, batch)` returns the loss, or a dict of it and other metrics. Each value is a
    mean over the batch, a tensor with one entry per example, or a (sum, count) pair.
    `batches` is gone through again whenever it ends; `batch.size` of them make one update.
    An `optimizer` of your own replaces the one in the settings, and still follows the schedule.
    With `out`, checkpoints are kept in that folder, and training goes on from the latest.
    Under torchrun, every process passes the same `batches`, and they share out each update's.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction,
        batches: Iterable[Any],
        budget: str,
        *,
        valid: Iterable[Any] | None = None,
        optimizer: Optimizer | None = None,
        settings: Mapping[str, Any] | None = None,
        out: PathLike | None = None,
    ) -> None:
        request = _read_settings(settings or {})
        if not isinstance(optimizer, Optimizer | None):
            raise InputError("`optimizer` must be built already: SGD(model.parameters(), lr=0.1).")
        defaults = _choose_defaults(request.settings.optimizer)
        self._group = init_process_group(request.settings.parallel)
        defaults |= {"budget": budget, "batch.size": self._group.world_size}
        self._request = request.fill(defaults, "command")
        chosen = self._request.settings
        if out is None and (chosen.log.csv or chosen.log.tensorboard or chosen.log.wandb):
            raise InputError("The log settings need a folder. Give the Trainer one as `out`.")
        examples = RepeatedBatches(batches, chosen.seed)
        if chosen.required_budget().unit == "epochs" and not examples.per_epoch():
            raise InputError("A budget in epochs needs batches that have a length, such as a list.")
        validation = _build_validation(valid)
        self._folder = None
        checkpoints = None
        if out is not None:
            self._folder = RunFolder(Path(out).expanduser())
            self._group.on_main(partial(_require_usable, self._folder, chosen))
            checkpoints = Checkpoints(self._folder.checkpoints)
        hardware = Hardware.choose(chosen, self._group)
        self._use = describe_trainer(
            chosen,
            hardware,
            has_validation=valid is not None,
            has_folder=out is not None,
            has_own_optimizer=optimizer is not None,
        )
        self._control = Control()
        self._loop = build_loop(
            chosen,
            CustomModule(model, loss),
            examples,
            validation,
            hardware,
            self._control,
            checkpoints,
            optimizer=optimizer,
        )

    def __iter__(self) -> Iterator[Event]:
        loop = self._loop
        with ExitStack() as stack:
            self._open_folder(stack)
            observers: list[Observer] = [report_trouble]
            if self._folder and self._group.is_main:
                for tracker in build_trackers(loop.settings, self._folder.path):
                    observers.append(stack.enter_context(closing(BackgroundObserver(tracker))))
            if self._group.is_main and not loop.clock.usage.steps:
                self._request.warn_of_unused(self._use)
            for event in Diagnostics(loop):
                if isinstance(event, Finished) and event.status != "interrupted":
                    loop.core.optimizers.keep_eval_weights()
                for observer in observers:
                    observer(event)
                yield event

    def _open_folder(self, stack: ExitStack) -> None:
        """Lock any folder until `stack` closes, and resume from its latest checkpoint."""
        if self._folder is None:
            return
        loop = self._loop
        is_fresh = loop.clock.usage.steps == 0
        with self._group.barrier():
            if self._group.is_main:
                stack.enter_context(self._folder.locked())
            stack.callback(loop.recovery.close)  # so a save ends while the lock is held
            if self._group.is_main and is_fresh:
                self._folder.write_settings(loop.settings)
        if is_fresh:
            loop.recovery.resume()

    def request_save(self) -> None:
        """Save after the current update. Any thread may call this."""
        if self._folder is None:
            raise InputError("There is nowhere to save. Give the Trainer a folder as `out`.")
        self._control.request_save()

    def request_stop(self) -> None:
        """End after the current update. Any thread may call this; iterating again goes on."""
        self._control.request_stop()

    def evaluate(self, batches: Iterable[Any]) -> Scores:
        """Return the means over the batches, and each example's values if the loss has them."""
        core = self._loop.core
        with core.eval_module() as module:
            return evaluate(module, sized_batches(batches, None), core.hardware, per_example=True)


def _read_settings(settings: Mapping[str, Any]) -> Request:
    """Return the user's settings as a request, and refuse any that a Trainer cannot follow."""
    given = flatten(settings)
    require_known(given, "settings")
    for key in given:
        if key.startswith(_BUILT_IN):
            raise InputError(f"Setting {key} is for the built-in models. Leave it out.")
    return Request.without_recipe(given)


def _choose_defaults(optimizer: OptimizerSettings) -> Flat:
    """Return the defaults for a model of which nothing is known, with this optimizer."""
    spec = optimizer_spec(optimizer)
    defaults = _SAFE_DEFAULTS | spec.defaults()
    if spec.spectral:
        for role in ("embedding", "head", "vector"):
            defaults[f"optimizer.{role}_scale"] = _ADAMW_SCALE
    return defaults


def _build_validation(valid: Iterable[Any] | None) -> Validation | None:
    """Return the user's held-out batches in a form that can be scored again and again."""
    if valid is None:
        return None
    if isinstance(valid, Iterator):
        valid = list(valid)
    if isinstance(valid, list | tuple) and not valid:
        raise InputError("`valid` holds no batches. Leave it out, or fill it.")
    return partial(sized_batches, valid)


def _require_usable(folder: RunFolder, settings: Settings) -> None:
    """Refuse a folder unless it is empty, or that of a Trainer with the same settings."""
    if folder.config.exists() and not folder.is_run():
        # A Trainer reads no corpus and has no task.
        keys = [key for key in DEFAULTS if not key.startswith(("data.", "task."))]
        require_same(folder, folder.read_settings(), settings, keys)
    else:
        require_vacant(folder.path, "Choose another folder for `out`.")
