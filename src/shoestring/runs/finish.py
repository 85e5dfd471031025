"""The end of a run: its export, its baselines and its summary."""

import logging
import math
import time
from dataclasses import dataclass, replace
from functools import partial

from shoestring.distributed.group import SINGLE_PROCESS
from shoestring.distributed.out_of_memory import reporting_shortage
from shoestring.engine.loop import Loop
from shoestring.engine.out_of_memory import within_memory
from shoestring.events import Evaluated, Event, Finished, Saved, ScoresJSON, Status
from shoestring.hub.card import training_section
from shoestring.hub.contents import WEIGHTS
from shoestring.hub.folder import save_model
from shoestring.inference.generate import sample_text
from shoestring.models.embedding import parameter_count
from shoestring.models.train_module import TrainModule, eval_mode
from shoestring.records import Summary
from shoestring.runs.baselines import KnownBaselines, Scored, score_baselines
from shoestring.runs.deadline import Deadline
from shoestring.runs.early_stages import EarlyStages
from shoestring.runs.setup import RunContext
from shoestring.store.gather import unshard
from shoestring.store.load_model import hub_name, require_same_base, trained_model
from shoestring.store.run_folder import VERSION, RunFolder
from shoestring.tasks.base import FinetuneTask
from shoestring.tasks.data_module import FinetuneDataModule
from shoestring.utils.files import write_json
from shoestring.utils.global_state import release_freed_memory
from shoestring.utils.hashing import file_sha256
from shoestring.utils.signals import Control

log = logging.getLogger(__name__)

_WORSE_THAN_A_GUESS = 1.05  # times the loss of giving every token the same chance


@dataclass
class Outcome:
    """An observer that gathers what the summary says of this command."""

    resumed_from: int | None
    setup_seconds: float
    stages: EarlyStages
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


def finish_run(context: RunContext, loop: Loop, outcome: Outcome) -> Summary:
    """Export the model, if there is one to trust, and return the summary."""
    summary = _summarise(context, loop, outcome)
    if outcome.status != "interrupted" and loop.core.optimizers.is_finite():
        summary["weights_step"] = loop.best.step or loop.clock.usage.steps
        summary["weights_sha256"] = _export(context, loop, summary)
        if outcome.status == "finished":
            _warn_if_worse_than_a_guess(loop.core.module, summary["valid"])
            use = partial(_predict_and_sample, context, loop)
            summary["sample"] = within_memory("predictions or a sample", use, context.hardware)
    return loop.group.all_gather(summary)[0]


def _summarise(context: RunContext, loop: Loop, outcome: Outcome) -> Summary:
    """Return the summary of the training, with any folds, and as yet without an export."""
    clock = loop.clock
    folds = outcome.stages.folds
    probe = outcome.stages.probe
    usage = replace(outcome.stages.usage, epochs=0) + clock.usage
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
    if probe or context.settings.task.folds > 1:
        summary["budget"]["total"] = context.settings.required_budget().size
        summary["budget"]["spent"] = getattr(usage, clock.budget.unit)
    if probe:
        summary["probe"] = {
            "rows": probe.rows,
            "seconds": probe.usage.seconds,
            "tuned_folds": probe.tuned_folds,
            "is_kept": not outcome.stages.tunes or loop.best.step == 1,
        }
    if context.settings.task.folds > 1:
        summary["cross_validation"] = {
            "folds": context.settings.task.folds,
            "steps": folds.usage.steps,
            "tokens": folds.usage.tokens,
            "seconds": folds.usage.seconds,
        }
        if outcome.status == "finished":
            summary["valid"] = folds.mean()
    return summary


def add_baselines(
    context: RunContext,
    loop: Loop,
    outcome: Outcome,
    deadline: Deadline | None,
    control: Control,
    known: KnownBaselines,
    summary: Summary,
) -> Summary:
    """Score the baselines. Until they are, the run counts as interrupted, and so can go on."""
    summary = summary | {"baselines": {}, "baseline_seconds": 0.0}
    if not context.settings.eval.enabled:
        log.info("No baselines are scored, since eval.enabled is false.")
    if not summary["valid"]:
        return summary
    unfinished = summary | {"status": "interrupted", "valid": None}
    write_json(context.folder.summary, unfinished)
    log.info("Scoring the baselines, off the clock.")
    start = time.perf_counter()
    module = loop.core.module
    assert isinstance(module, FinetuneTask)
    parts = _scored_parts(context, outcome, summary)
    seconds = outcome.final_evaluation_seconds
    found = score_baselines(context, module, parts, seconds, deadline, control, known)
    if control.stop_requested:
        control.stop_requested = False
        return unfinished
    summary["baselines"] = found.scores
    summary["baseline_seconds"] = time.perf_counter() - start
    if found.missing:
        summary["baselines_missing"] = found.missing
    return summary


def _scored_parts(context: RunContext, outcome: Outcome, summary: Summary) -> list[Scored]:
    """Return the rows that the model was scored on: the run's held-out ones, or each fold's."""
    data_module = context.data_module
    assert isinstance(data_module, FinetuneDataModule)
    probe = outcome.stages.probe
    if outcome.valid:
        is_probe = probe is not None and summary["probe"]["is_kept"]
        return [Scored(data_module, outcome.valid["examples"], outcome.valid if is_probe else None)]
    parts = []
    for number, fold in enumerate(data_module.folds()[: len(outcome.stages.folds.scores)]):
        if scores := outcome.stages.folds.scores[number]:
            frozen = probe.fold_scores[number] if probe else None
            parts.append(Scored(fold, scores["examples"], frozen))
    return parts


def close_run(folder: RunFolder, loop: Loop, summary: Summary) -> None:
    """Write the summary, and only then delete the checkpoints that a finished run can spare."""
    write_json(folder.summary, summary)
    if summary["status"] == "finished":
        loop.recovery.keep_one_checkpoint(loop.best.step)


def _export(context: RunContext, loop: Loop, summary: Summary) -> str:
    """Write the model from a copy on the host, which takes no device memory. Return its hash."""
    folder, settings, data_module, hardware = context
    module = loop.core.module
    loop.core.optimizers.release()
    release_freed_memory()
    state = unshard(module.state_dict(), loop.group)

    @reporting_shortage("run the same command to export from the last checkpoint")
    def write() -> str:
        weights = {
            name.removeprefix("model."): weight.cpu()
            for name, weight in state.items()
            if name.startswith("model.")
        }
        if module.model.config.origin.needs_base:
            require_same_base(folder, str(settings.from_model))
        model = trained_model(module.model.config, weights, settings, folder)
        card = training_section(settings, summary, str(hardware))
        save_model(folder.model, model, data_module.tokenizer, card, hub_name(settings.from_model))
        return file_sha256(folder.model / WEIGHTS)

    return loop.group.on_main(write)


def _warn_if_worse_than_a_guess(module: TrainModule, valid: ScoresJSON | None) -> None:
    config = module.model.config
    if not valid or not config.head.predicts_tokens:
        return
    if valid["loss"] > _WORSE_THAN_A_GUESS * math.log(config.vocab_size):
        log.warning("The model is worse than a blind guess. Try a lower optimizer.lr.")


def _predict_and_sample(context: RunContext, loop: Loop) -> str | None:
    """Write the predictions for any test split, and return a pretrained decoder's sample."""
    folder, settings, data_module, hardware = context
    alone = replace(hardware, group=SINGLE_PROCESS)

    def use(module: TrainModule) -> str | None:
        predict = partial(data_module.write_predictions, folder.predictions, module, hardware)
        within_memory("the test predictions", predict, alone, module)
        if settings.task.name or not settings.model.family_spec.causal:
            return None
        sample = partial(sample_text, module.model, data_module.tokenizer, settings.log.prompt)
        return within_memory("the sample", sample, alone)

    with loop.core.eval_module() as module, eval_mode(module):
        return loop.group.on_main(partial(use, module))
