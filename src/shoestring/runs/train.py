"""One `train` command, from its request to its summary."""

import logging
import math
import re
import tempfile
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from shoestring.budget.plans import sample_plans
from shoestring.checkpoint.run_folder import NEW_FOLDER, VERSION, Run, RunFolder
from shoestring.distributed.group import init_process_group, reporting_lost_contact
from shoestring.engine.diagnostics import Watched
from shoestring.engine.loop import Loop
from shoestring.engine.methods import MethodUpdater
from shoestring.errors import InputError
from shoestring.events import Evaluated, Finished, Saved, Status
from shoestring.hub.card import training_section
from shoestring.hub.folder import WEIGHTS, save_model
from shoestring.inference.generate import generate_text
from shoestring.models.embedding import parameter_count
from shoestring.models.generation import SamplingConfig
from shoestring.models.transformer import Transformer
from shoestring.observers.background import BackgroundObserver
from shoestring.observers.console import ProgressDisplay, report_trouble
from shoestring.observers.files import MetricsFile, past_updates
from shoestring.observers.trackers import build_trackers, require_packages
from shoestring.optim.imported import takes_only_matrices
from shoestring.protocols import Observer
from shoestring.runs.deadline import Deadline, Pause
from shoestring.runs.identity import default_folder, resumed_settings
from shoestring.runs.resume import Opener, replay_source
from shoestring.runs.setup import Opened, build_loop, resume_or_load, train_proxy, warm_up_shapes
from shoestring.settings.keys import as_flat, updated
from shoestring.settings.request import Request
from shoestring.settings.usage import Reads, recording
from shoestring.utils.files import file_sha256, require_vacant, write_json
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


def train_run(request: Request, command: Command) -> Run:
    require_packages(request.settings)
    if ":" in request.settings.optimizer.name:
        takes_only_matrices(request.settings.optimizer.name)  # which refuses one that cannot run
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
            opened = Opener(folder, request, stack, deadline, group).open(original, command.extend)
            if opened is None:
                log.info(f"The run in {folder.path} has already ended. Its summary:")
                return Run(folder.path, folder.read_summary(), folder.read_settings())
            if command.dry_run:  # only now, so that the plan on show is the real one
                opened = opened._replace(settings=updated(opened.settings, _DRY_RUN))
            is_rho = opened.settings.selection.policy == "rho"
            proxy, proxy_cost = train_proxy(opened, folder) if is_rho else (None, None)
            model, loop = build_loop(opened, folder, command.control)
            cast(MethodUpdater, loop.updater).proxy = proxy
            facts: dict[str, Any] = {"proxy": asdict(proxy_cost)} if proxy_cost else {}
            warm_up_shapes(opened, model, loop.updater)
            resumed_from = facts["resumed_from_step"] = resume_or_load(opened, folder, model, loop)
            if resumed_from is None and folder.metrics.exists() and folder.metrics.stat().st_size:
                log.warning("There is no sound checkpoint, so the run starts from the beginning.")
            if deadline:
                deadline.govern(loop)
            observers = _observers(folder, loop, command, deadline, stack) if group.is_main else []
            events = _events(folder, opened, model, loop)
            sample_plans(opened.settings)  # every update's plan will read these
        if len(folder.read_record()["starts"]) == 1 and not original:
            request.warn_of_unread(reads, "this run")
        with stopping_on_signals(command.control):
            summary = _train(folder, opened, model, loop, events, observers, command, facts)
    return Run(folder.path, summary, opened.settings)


def _dry_run(request: Request, command: Command) -> Run:
    """A few updates, an evaluation and an export, in a folder that is then thrown away."""
    group = init_process_group(request.settings.parallel)
    real = RunFolder(command.out or default_folder(request))
    if real.has_begun() and real.has_trained():
        request = Request.gather({}, overrides=as_flat(resumed_settings(real, request)))
    elif not real.is_run():
        require_vacant(real.path, NEW_FOLDER)
    shared = (
        next(filter(Path.is_dir, real.path.absolute().parents)) if group.world_size > 1 else None
    )
    with ExitStack() as stack:
        scratch = group.on_main(
            lambda: stack.enter_context(tempfile.TemporaryDirectory(dir=shared))
        )
        run = _run(request, replace(command, out=Path(scratch)))
    return Run(real.path, run.summary | {"dry_run": True}, run.settings)


def _in_time(deadline: Deadline | None) -> AbstractContextManager[None]:
    if deadline is None:
        return nullcontext()
    late = InputError(f"--deadline {deadline.allowed} ran out during set-up. Allow more time.")
    return failing_after(deadline.seconds_left(), late)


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
        observers.append(stack.enter_context(closing(ProgressDisplay(loop.hardware.peak_flops()))))
    return observers


def _events(folder: RunFolder, opened: Opened, model: Transformer, loop: Loop) -> Watched:
    settings, sample = opened.settings, None
    writes_at_the_end = model.config.family == "decoder" and not settings.task.name
    if model.config.token_head and (writes_at_the_end or settings.log.samples):
        sample = partial(sample_text, opened, settings.log.prompt)
    past = past_updates(folder.metrics, loop.clock.usage.steps) if loop.group.is_main else ()
    return Watched(loop, sample, past)


def _train(
    folder: RunFolder,
    opened: Opened,
    model: Transformer,
    loop: Loop,
    events: Watched,
    observers: Sequence[Observer],
    command: Command,
    facts: dict[str, Any],
) -> dict[str, Any]:
    facts["setup_seconds"] = time.time() - command.began
    valid, saving_seconds, scoring_seconds = None, 0.0, 0.0
    for event in events:
        for observer in observers:
            observer(event)
        if isinstance(event, Saved):
            saving_seconds += event.seconds
        elif isinstance(event, Evaluated):
            scoring_seconds += event.seconds
            valid = event.scores.as_json() if event.final else None
    assert isinstance(event, Finished)
    if "proxy" in facts:
        facts["proxy"]["scoring_seconds"] = cast(MethodUpdater, loop.updater).proxy_seconds
    facts |= {"saving_seconds": saving_seconds, "evaluation_seconds": scoring_seconds}
    if (
        valid
        and event.status == "finished"
        and model.config.token_head
        and valid["loss"] > 1.05 * math.log(model.config.vocab_size)
    ):
        log.warning("The model is worse than a blind guess. Try a lower optimizer.lr.")
    return export_and_summarise(folder, opened, loop, event.status, facts | {"valid": valid})


def export_and_summarise(
    folder: RunFolder, opened: Opened, loop: Loop, status: Status, facts: dict[str, Any]
) -> dict[str, Any]:
    exports = status != "interrupted" and loop.updater.is_finite()
    summary = _summary(opened, loop, status) | facts

    def conclude(task: Any) -> dict[str, Any]:
        if exports:
            summary.update(_export(folder, opened, task, summary))
        write_json(folder.summary, summary)
        return summary

    with loop.updater.scored_task() as task:
        return loop.group.on_main(partial(conclude, task))


def _summary(opened: Opened, loop: Loop, status: Status) -> dict[str, Any]:
    clock, usage = loop.clock, loop.clock.usage
    return {
        "version": VERSION,
        "status": status,
        "steps": usage.steps,
        "tokens": usage.tokens,
        "epochs": usage.epochs,
        "flops": usage.flops,
        "parameters": parameter_count(loop.updater.task),
        "budget": {"unit": clock.budget.unit, "total": clock.total, "spent": clock.spent},
        "training_seconds": usage.seconds,
        "weights_sha256": None,
        "sample": None,
        "data": opened.data_module.facts(),
    }


def _export(
    folder: RunFolder, opened: Opened, task: Any, summary: dict[str, Any]
) -> dict[str, Any]:
    (settings, data_module, hardware), sample = opened, None
    history = training_section(settings, summary, str(hardware))
    save_model(folder.model, task.eval().model, data_module.tokenizer, history)
    if summary["status"] == "finished":
        data_module.conclude(folder, task, hardware)
        if task.model.config.family == "decoder" and not settings.task.name:
            sample = sample_text(opened, settings.log.prompt, task)
    return {"weights_sha256": file_sha256(folder.model / WEIGHTS), "sample": sample}


def sample_text(opened: Opened, prompt: str | None, task: Any) -> str:
    model = task.model
    is_decoder = model.config.family == "decoder"
    prompt = prompt or ("" if is_decoder else "It was a [MASK] day.")
    if model.config.family == "encoder" and not re.search(r"\[MASK\]|<mask>", prompt):
        prompt += " [MASK]"
    sampling = SamplingConfig(0.8 if is_decoder else 0, 50, 1.0, 0)
    try:
        return generate_text(model, opened.data_module.tokenizer, prompt, 80, sampling)
    except InputError as error:  # a prompt is no reason to lose a run
        return f"Setting log.prompt: {error}"
