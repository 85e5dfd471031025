"""One `train` command, from its request to its summary."""

import logging
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from shoestring.checkpoint.gather import unshard
from shoestring.checkpoint.load_model import hub_name, require_same_base, trained_model
from shoestring.checkpoint.run_folder import VERSION, Run, RunFolder
from shoestring.distributed.group import SINGLE_PROCESS, init_process_group, reporting_lost_contact
from shoestring.distributed.out_of_memory import reporting_shortage
from shoestring.engine.diagnostics import Diagnostics
from shoestring.engine.loop import Loop
from shoestring.engine.out_of_memory import within_memory
from shoestring.errors import InputError
from shoestring.events import Evaluated, Event, Finished, Saved, ScoresJSON, Status
from shoestring.hub.card import training_section
from shoestring.hub.folder import WEIGHTS, save_model
from shoestring.inference.generate import sample_text
from shoestring.models.embedding import parameter_count
from shoestring.models.train_module import TrainModule, eval_mode
from shoestring.observers.background import BackgroundObserver
from shoestring.observers.console import ProgressDisplay, report_trouble
from shoestring.observers.files import MetricsFile, past_updates
from shoestring.observers.trackers import build_trackers, require_packages
from shoestring.optim.build import optimizer_spec
from shoestring.protocols import Observer, Validation
from shoestring.records import Summary
from shoestring.runs.baselines import score_baselines
from shoestring.runs.deadline import Deadline, Pause
from shoestring.runs.identity import default_folder, resumed_settings
from shoestring.runs.resume import RunStarter, replay_source
from shoestring.runs.setup import RunContext, resume_or_load, set_up_run
from shoestring.settings.keys import as_flat, updated
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.settings.usage import Reads, recording
from shoestring.utils.files import NEW_FOLDER, file_sha256, require_vacant, write_json
from shoestring.utils.global_state import release_freed_memory
from shoestring.utils.signals import Control, failing_after, stopping_on_signals
from shoestring.utils.units import Amount

log = logging.getLogger(__name__)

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
    baselines: dict[str, ScoresJSON] | None = None  # if another seed's run has scored them


def train_run(request: Request, command: Command) -> Run:
    require_packages(request.settings)
    optimizer_spec(request.settings.optimizer)  # so that one which cannot run is refused at once
    with reporting_lost_contact():
        return (_dry_run if command.dry_run else _run)(request, command)


def _run(request: Request, command: Command) -> Run:
    original = None
    if command.replay:
        original, request = replay_source(command.replay, request)
    folder = RunFolder(command.out or default_folder(request))
    deadline = Deadline(command.deadline, command.began) if command.deadline else None
    reads = Reads()
    with ExitStack() as stack:
        with _in_time(deadline), recording(reads):
            group = init_process_group(request.settings.parallel)
            starter = RunStarter(folder, request, stack, deadline, group)
            context = starter.open(original, command.extend)
            if context is None:
                log.info(f"The run in {folder.path} has already ended. Its summary:")
                return Run(folder.path, folder.read_summary(), folder.read_settings())
            if command.dry_run:  # only now, so that the plan on show is the real one
                context = context._replace(settings=updated(context.settings, _DRY_RUN))
            loop = set_up_run(context, command.control)
            stack.callback(loop.recovery.close)
            if loop.validation:
                loop.replace_validation(_following_eval_batch(context, loop.core.module))
            resumed_from = resume_or_load(context, loop)
            if deadline:
                deadline.attach(loop)
            observers = _observers(folder, loop, command, deadline, stack) if group.is_main else []
            events = _with_diagnostics(context, loop)
        if group.is_main and len(folder.read_record()["starts"]) == 1 and not original:
            request.warn_of_unread(reads, "this run")
        with stopping_on_signals(command.control):
            outcome = _Outcome(resumed_from, setup_seconds=time.time() - command.began)
            for event in events:
                for observer in (*observers, outcome):
                    observer(event)
            summary = _finish(context, loop, outcome)
            if context.settings.task.name and not command.dry_run:
                add = partial(_add_baselines, context, loop, outcome, command, deadline)
                summary = group.on_main(partial(add, summary))
    return Run(folder.path, summary, context.settings)


def _dry_run(request: Request, command: Command) -> Run:
    """A few updates, an evaluation and an export, in a folder that is then thrown away."""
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


def _in_time(deadline: Deadline | None) -> AbstractContextManager[None]:
    if deadline is None:
        return nullcontext()
    late = InputError(f"--deadline {deadline.allowed} ran out during set-up. Allow more time.")
    return failing_after(deadline.seconds_left(), late)


def _following_eval_batch(context: RunContext, module: Any) -> Validation:
    """Made anew if a shortage of memory has lowered the module's eval.batch."""
    made: Callable[[int], Any] = cache(lambda _: context.data_module.validation(module))
    return lambda limit: made(module.settings.eval.batch)(limit)


def _observers(
    folder: RunFolder, loop: Loop, command: Command, deadline: Deadline | None, stack: ExitStack
) -> list[Observer]:
    metrics = stack.enter_context(closing(MetricsFile(folder.metrics)))
    observers: list[Observer] = [metrics, report_trouble]
    for observer in (*build_trackers(loop.settings, folder.path), *command.observers):
        observers.append(stack.enter_context(closing(BackgroundObserver(observer))))
    if command.pause_after:
        observers.append(Pause(command.pause_after, command.began, command.control))
    if deadline:
        observers.append(deadline)
    if not command.quiet:
        display = ProgressDisplay(loop.core.hardware.peak_flops())
        observers.append(stack.enter_context(closing(display)))
    return observers


def _with_diagnostics(context: RunContext, loop: Loop) -> Diagnostics:
    settings, tokenizer = context.settings, context.data_module.tokenizer
    has_samples = loop.core.module.model.config.token_head and settings.log.samples
    # Read now, so that it counts as used.
    prompt = settings.log.prompt if has_samples or _ends_with_a_sample(settings) else None
    sample = partial(sample_text, tokenizer=tokenizer, prompt=prompt) if has_samples else None
    metrics, step = context.folder.metrics, loop.clock.usage.steps
    return Diagnostics(loop, sample, past_updates(metrics, step) if loop.group.is_main else ())


def _ends_with_a_sample(settings: Settings) -> bool:
    return settings.model.family_spec.causal and not settings.task.name


@dataclass
class _Outcome:
    """An observer that gathers what the summary says of this command."""

    resumed_from: int | None
    setup_seconds: float
    saving_seconds: float = 0.0
    evaluation_seconds: float = 0.0
    final_evaluation_seconds: float = 0.0
    valid: ScoresJSON | None = None
    status: Status = "interrupted"

    def __call__(self, event: Event) -> None:
        if isinstance(event, Saved):
            self.saving_seconds += event.seconds
        elif isinstance(event, Evaluated):
            self.evaluation_seconds += event.seconds
            self.final_evaluation_seconds = event.seconds
            self.valid = event.scores.as_json() if event.final else None
        elif isinstance(event, Finished):
            self.status = event.status


def _finish(context: RunContext, loop: Loop, outcome: _Outcome) -> Summary:
    """Export the model, if there is one to trust, and write the summary."""
    clock, usage = loop.clock, loop.clock.usage
    summary: Summary = {
        "version": VERSION,
        "status": outcome.status,
        "steps": usage.steps,
        "tokens": usage.tokens,
        "epochs": usage.epochs,
        "flops": usage.flops,
        "parameters": parameter_count(loop.core.module),
        "implementation": loop.core.module.model.implementation,
        "budget": {"unit": clock.budget.unit, "total": clock.total, "spent": clock.spent},
        "training_seconds": usage.seconds,
        "setup_seconds": outcome.setup_seconds,
        "saving_seconds": outcome.saving_seconds,
        "evaluation_seconds": outcome.evaluation_seconds,
        "resumed_from_step": outcome.resumed_from,
        "weights_sha256": None,
        "sample": None,
        "data": context.data_module.sizes(),
        "valid": outcome.valid,
        **loop.state.step.summary(),
    }
    if outcome.status != "interrupted" and loop.core.optimizers.is_finite():
        summary["weights_sha256"] = _export(context, loop, summary)
        if outcome.status == "finished":
            _warn_if_worse_than_a_guess(loop.core.module, summary["valid"])
            use = partial(_use_model, context, loop)
            summary["sample"] = within_memory("predictions or a sample", use, context.hardware)
    loop.group.on_main(partial(write_json, context.folder.summary, summary))
    return loop.group.all_gather(summary)[0]


def _add_baselines(
    context: RunContext,
    loop: Loop,
    outcome: _Outcome,
    command: Command,
    deadline: Deadline | None,
    summary: Summary,
) -> Summary:
    """Only now that the model and a summary are written, so that nothing here can cost them."""
    start, found = time.perf_counter(), command.baselines or {}
    if not context.settings.eval.enabled:
        log.info("No baselines are scored, since eval.enabled is false.")
    elif outcome.valid and not found:
        log.info("Scoring the baselines, off the clock.")
        rows, seconds = outcome.valid["examples"], outcome.final_evaluation_seconds
        found = score_baselines(context, loop.core.module, rows, seconds, deadline, command.control)
    summary["baselines"] = found if outcome.valid else {}
    summary["baseline_seconds"] = time.perf_counter() - start
    write_json(context.folder.summary, summary)
    return summary


def _export(context: RunContext, loop: Loop, summary: Summary) -> str:
    """From a copy on the host, so that it takes no device memory. Returns the weights' hash."""
    (folder, settings, data_module, hardware), module = context, loop.core.module
    loop.core.optimizers.release()
    release_freed_memory()
    state = unshard(module.state_dict(), loop.group)

    @reporting_shortage("run the same command to export from the last checkpoint")
    def write() -> str:
        own = {
            k.removeprefix("model."): w.cpu() for k, w in state.items() if k.startswith("model.")
        }
        if module.model.config.needs_base:
            require_same_base(folder, str(settings.from_model))
        model = trained_model(module.model.config, own, settings)
        card = training_section(settings, summary, str(hardware))
        save_model(folder.model, model, data_module.tokenizer, card, hub_name(settings.from_model))
        return file_sha256(folder.model / WEIGHTS)

    return loop.group.on_main(write)


def _warn_if_worse_than_a_guess(module: TrainModule, valid: ScoresJSON | None) -> None:
    config = module.model.config
    if valid and config.token_head and valid["loss"] > 1.05 * math.log(config.vocab_size):
        log.warning("The model is worse than a blind guess. Try a lower optimizer.lr.")


def _use_model(context: RunContext, loop: Loop) -> str | None:
    """Write the predictions for any test split, and return the sample."""
    folder, settings, data_module, hardware = context
    alone = replace(hardware, group=SINGLE_PROCESS)

    def use(module: TrainModule) -> str | None:
        predict = partial(data_module.write_predictions, folder.predictions, module, hardware)
        within_memory("the test predictions", predict, alone, module)
        if not _ends_with_a_sample(settings):
            return None
        sample = partial(sample_text, module.model, data_module.tokenizer, settings.log.prompt)
        return within_memory("the sample", sample, alone)

    with loop.core.eval_module() as module, eval_mode(module):
        return loop.group.on_main(partial(use, module))
