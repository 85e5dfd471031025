"""The training loop for a user's own module and loss."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, nullcontext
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
from shoestring.protocols import Observer
from shoestring.runs.identity import require_same
from shoestring.runs.setup import build_loop
from shoestring.settings.keys import DEFAULTS, build, flatten, require_known
from shoestring.settings.request import Request, spelt_out
from shoestring.settings.schema import Settings
from shoestring.settings.usage import Reads, recording
from shoestring.store.checkpoints import Checkpoints
from shoestring.store.run_folder import AS_RELEASED, RunFolder
from shoestring.tasks.custom import CustomModule, LossFunction, RepeatedBatches, sized_batches
from shoestring.utils.files import PathLike, require_vacant
from shoestring.utils.signals import Control

# An unknown model may not work in half precision, and its loss may jump for good reasons.
_SAFE_DEFAULTS = {"precision": "fp32", "recovery.spike": None, "checkpoint.export_best": False}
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
        given = flatten(settings or {})
        require_known(given, "settings")
        if foreign := [key for key in given if key.startswith(_BUILT_IN)]:
            raise InputError(f"Setting {foreign[0]} is for the built-in models. Leave it out.")
        if not isinstance(optimizer, Optimizer | None):
            raise InputError("`optimizer` must be built already: SGD(model.parameters(), lr=0.1).")
        given = spelt_out(given)
        spec = optimizer_spec(build(given).optimizer)
        defaults = spec.defaults()
        if spec.spectral:  # its rate would be far too high for the AdamW beside it
            defaults |= {
                f"optimizer.{role}_scale": 0.05 for role in ("embedding", "head", "vector")
            }
        self._group = group = init_process_group(build(given).parallel)
        defaults["batch.size"] = group.world_size
        if given.get("checkpoint.export_best"):  # its batches may not tell their epochs
            defaults["checkpoint.keep_best"] = True
        chosen = build({"budget": budget} | _SAFE_DEFAULTS | defaults | given)
        if out is None and (chosen.log.csv or chosen.log.tensorboard or chosen.log.wandb):
            raise InputError("The log settings need a folder. Give the Trainer one as `out`.")
        examples = RepeatedBatches(batches, chosen.seed)
        if chosen.required_budget().unit == "epochs" and not examples.per_epoch():
            raise InputError("A budget in epochs needs batches that have a length, such as a list.")
        if isinstance(valid, Iterator):
            valid = list(valid)  # it is scored more than once
        if isinstance(valid, list | tuple) and not valid:
            raise InputError("`valid` holds no batches. Leave it out, or fill it.")
        self._folder = folder = None if out is None else RunFolder(Path(out).expanduser())
        if folder:
            group.on_main(partial(_require_usable, folder, chosen))
        self._request, self._control = Request(chosen, given, given), Control()
        self._reads: Reads = {(Settings, "seed")}
        with recording(self._reads):
            self._loop = build_loop(
                chosen,
                CustomModule(model, loss),
                examples,
                None if valid is None else partial(sized_batches, valid),
                Hardware.choose(chosen, group),
                self._control,
                Checkpoints(folder.checkpoints) if folder else None,
                optimizer=optimizer,
            )

    def __iter__(self) -> Iterator[Event]:
        loop, folder = self._loop, self._folder
        writes_to = folder if self._group.is_main else None
        with ExitStack() as stack:
            with self._group.barrier():
                stack.enter_context(writes_to.locked() if writes_to else nullcontext())
                stack.callback(loop.recovery.close)  # so a save ends while the lock is held
                if writes_to and not loop.clock.usage.steps:
                    writes_to.write_settings(loop.settings)
            if folder and not loop.clock.usage.steps:
                loop.recovery.resume()
            with recording(self._reads):
                trackers = [*build_trackers(loop.settings, writes_to.path)] if writes_to else []
                events = Diagnostics(loop)
            if self._group.is_main and not loop.clock.usage.steps:
                self._request.warn_of_unread(self._reads, "this Trainer")
            observers: list[Observer] = [report_trouble]
            for tracker in trackers:
                observers.append(stack.enter_context(closing(BackgroundObserver(tracker))))
            for event in events:
                if isinstance(event, Finished) and event.status != "interrupted":
                    loop.core.optimizers.keep_eval_weights()
                for observer in observers:
                    observer(event)
                yield event

    def request_save(self) -> None:
        """From any thread: save after the current update."""
        if self._folder is None:
            raise InputError("There is nowhere to save. Give the Trainer a folder as `out`.")
        self._control.request_save()

    def request_stop(self) -> None:
        """From any thread: end after the current update. Iterating again goes on from there."""
        self._control.request_stop()

    def evaluate(self, batches: Iterable[Any]) -> Scores:
        """Means over all the batches, and each example's values where the loss gives them."""
        core = self._loop.core
        with core.eval_module() as module:
            return evaluate(module, sized_batches(batches, None), core.hardware, per_example=True)


def _require_usable(folder: RunFolder, settings: Settings) -> None:
    if folder.config.exists() and not folder.is_run():
        require_same(folder, folder.read_settings(), settings, DEFAULTS.keys() - AS_RELEASED.keys())
    else:
        require_vacant(folder.path, "Choose another folder for `out`.")
