"""One `train` command, from its request to its summary."""

import logging
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from shoestring.distributed.group import init_process_group, reporting_lost_contact
from shoestring.engine.diagnostics import Diagnostics
from shoestring.engine.loop import Loop
from shoestring.errors import InputError
from shoestring.inference.generate import sample_text
from shoestring.observers.background import BackgroundObserver
from shoestring.observers.console import ProgressDisplay, report_trouble
from shoestring.observers.files import MetricsFile, past_updates
from shoestring.observers.trackers import build_trackers, require_packages
from shoestring.optim.build import optimizer_spec
from shoestring.planning.uses import describe_run
from shoestring.protocols import Observer, Validation
from shoestring.records import Summary
from shoestring.runs.baselines import KnownBaselines
from shoestring.runs.deadline import Deadline, Pause
from shoestring.runs.early_stages import run_early_stages
from shoestring.runs.finish import Outcome, add_baselines, close_run, finish_run
from shoestring.runs.identity import default_folder, resumed_settings
from shoestring.runs.resume import RunStarter, replay_source
from shoestring.runs.setup import RunContext, resume_or_load, set_up_run
from shoestring.settings.keys import as_flat, updated
from shoestring.settings.request import Request
from shoestring.store.run_folder import Run, RunFolder
from shoestring.utils.files import NEW_FOLDER, require_vacant
from shoestring.utils.signals import Control, failing_after, stopping_on_signals
from shoestring.utils.units import Amount

log = logging.getLogger(__name__)

_PROBE_SHARE = 0.5  # of the time to a deadline
_DRY_PROBE_SECONDS = 2.0
_DRY_RUN = {
    "max_steps": 3,
    "eval.every": None,
    "eval.max_examples": 16,
    "compile": False,
    "log.wandb": None,
    "selection.proxy_tokens": 1,
}


@dataclass(frozen=True)
class Command:
    """What belongs to this command alone, and is not stored with the run."""

    began: float
    out: Path | None
    control: Control
    observers: Sequence[Observer]
    quiet: bool
    deadline: Amount | None
    pause_after: Amount | None
    extend: Amount | None = None
    replay: Path | None = None
    dry_run: bool = False
    # The runs of a comparison, or of several seeds, share their rows and so their baselines.
    known_baselines: KnownBaselines = field(default_factory=dict)


def train_run(request: Request, command: Command) -> Run:
    """Begin, resume, extend or replay a run, and return it once it ends or is interrupted."""
    require_packages(request.settings)
    optimizer_spec(request.settings.optimizer)  # so that one which cannot run is refused at once
    with reporting_lost_contact():
        if command.dry_run:
            return _dry_run(request, command)
        return _run(request, command)


def _run(request: Request, command: Command) -> Run:
    """Open the run's folder, cross-validate if so planned, and then train and finish."""
    original = None
    if command.replay:
        original, request = replay_source(command.replay, request)
    folder = RunFolder(command.out or default_folder(request))
    deadline = None
    if command.deadline:
        deadline = Deadline(command.deadline, command.began)
    pause = None
    if command.pause_after:
        pause = Pause(command.pause_after, command.began, command.control)
    with ExitStack() as stack:
        with _failing_if_late(deadline):
            group = init_process_group(request.settings.parallel)
            starter = RunStarter(folder, request, stack, deadline, group)
            context = starter.open(original, command.extend)
        if context is None:
            log.info(f"The run in {folder.path} has already ended. Its summary:")
            return Run(folder.path, folder.read_summary(), folder.read_settings())
        if command.dry_run:  # only now, so that the plan on show is the real one
            context = context._replace(settings=updated(context.settings, _DRY_RUN))
        stages = run_early_stages(
            context,
            command.control,
            _limit_probe(command, deadline),
            partial(_observing_folds, context, command, pause),
        )
        with _failing_if_late(deadline):
            loop = set_up_run(context._replace(settings=stages.last_fit), command.control)
            stack.callback(loop.recovery.close)
            if loop.validation:
                loop.replace_validation(_follow_eval_batch(context, loop.core.module))
            resumed_from = resume_or_load(context, loop)
            if deadline:
                deadline.attach(loop)
            observers: list[Observer] = []
            if group.is_main:
                observers += _open_observers(folder, loop, command, stack)
                observers += [limit for limit in (pause, deadline) if limit]
            events = _add_diagnostics(context, loop)
        if group.is_main and not original:
            _warn_of_unused_settings(request, context, loop)
        with stopping_on_signals(command.control):
            outcome = Outcome(resumed_from, time.time() - command.began - stages.elapsed, stages)
            for event in events:
                for observer in (*observers, outcome):
                    observer(event)
            summary = _finish(context, loop, outcome, command, deadline)
    return Run(folder.path, summary, context.settings)


def _warn_of_unused_settings(request: Request, context: RunContext, loop: Loop) -> None:
    """Name the given settings that have no effect, unless an earlier start has done so."""
    folder = context.folder
    if len(folder.read_record()["starts"]) == 1:
        has_validation = loop.validation is not None
        use = describe_run(folder.read_settings(), context.hardware, has_validation=has_validation)
        request.warn_of_unused(use)


def _finish(
    context: RunContext, loop: Loop, outcome: Outcome, command: Command, deadline: Deadline | None
) -> Summary:
    """Export the model, score any baselines, and write and return the summary."""
    summary = finish_run(context, loop, outcome)
    if context.settings.task.name and not command.dry_run:
        known = command.known_baselines
        add = partial(add_baselines, context, loop, outcome, deadline, command.control, known)
        summary = loop.group.on_main(partial(add, summary))
    loop.group.on_main(partial(close_run, context.folder, loop, summary))
    return summary


def _limit_probe(command: Command, deadline: Deadline | None) -> float:
    """Return the seconds that embedding for a probe may take, whatever the budget."""
    if command.dry_run:
        return _DRY_PROBE_SECONDS
    if deadline:
        return _PROBE_SHARE * deadline.seconds_left()
    return math.inf


@contextmanager
def _observing_folds(
    context: RunContext, command: Command, pause: Pause | None
) -> Iterator[list[Observer]]:
    """Yield the observers of a run's folds: its pause, and a display of their progress."""
    observers: list[Observer] = []
    with ExitStack() as stack:
        if context.hardware.group.is_main and pause:
            observers.append(pause)
        if context.hardware.group.is_main and not command.quiet:
            display = ProgressDisplay(context.hardware.peak_flops())
            observers.append(stack.enter_context(closing(display)))
        yield observers


def _dry_run(request: Request, command: Command) -> Run:
    """Make a few updates, an evaluation and an export, in a folder that is then thrown away."""
    group = init_process_group(request.settings.parallel)
    real = RunFolder(command.out or default_folder(request))
    if real.has_begun() and real.has_trained():
        request = Request.gather({}, overrides=as_flat(resumed_settings(real, request)))
    elif not real.is_run():
        require_vacant(real.path, NEW_FOLDER)
    shared = None
    if group.world_size > 1:  # every host must see it, so it goes where the run would
        shared = next(filter(Path.is_dir, real.path.absolute().parents))
    with ExitStack() as stack:
        make = partial(tempfile.TemporaryDirectory, dir=shared)
        scratch = group.on_main(lambda: stack.enter_context(make()))
        run = _run(request, replace(command, out=Path(scratch)))
    return Run(real.path, {**run.summary, "dry_run": True}, run.settings)


def _failing_if_late(deadline: Deadline | None) -> AbstractContextManager[None]:
    """Return a context that refuses the command if its deadline passes inside."""
    if deadline is None:
        return nullcontext()
    late = InputError(f"--deadline {deadline.allowed} ran out during set-up. Allow more time.")
    return failing_after(deadline.seconds_left(), late)


def _follow_eval_batch(context: RunContext, module: Any) -> Validation:
    """Return held-out batches that are made anew when a shortage of memory lowers eval.batch."""

    @cache
    def build_validation(_batch: int) -> Any:
        return context.data_module.validation(module)

    return lambda limit, part="all": build_validation(module.settings.eval.batch)(limit, part)


def _open_observers(
    folder: RunFolder, loop: Loop, command: Command, stack: ExitStack
) -> list[Observer]:
    """Return the log, the trackers, the user's observers and the display. `stack` closes them."""
    metrics = stack.enter_context(closing(MetricsFile(folder.metrics)))
    observers: list[Observer] = [metrics, report_trouble]
    for observer in (*build_trackers(loop.settings, folder.path), *command.observers):
        observers.append(stack.enter_context(closing(BackgroundObserver(observer))))
    if not command.quiet:
        display = ProgressDisplay(loop.core.hardware.peak_flops())
        observers.append(stack.enter_context(closing(display)))
    return observers


def _add_diagnostics(context: RunContext, loop: Loop) -> Diagnostics:
    """Return the loop's events, with epochs, inspections and samples among them."""
    sample = None
    if loop.core.module.model.config.head.predicts_tokens:
        tokenizer = context.data_module.tokenizer
        sample = partial(sample_text, tokenizer=tokenizer, prompt=context.settings.log.prompt)
    if not loop.group.is_main:
        return Diagnostics(loop, sample)
    return Diagnostics(loop, sample, past_updates(context.folder.metrics, loop.clock.usage.steps))
