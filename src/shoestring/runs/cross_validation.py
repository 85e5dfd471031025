"""Cross-validating a fine-tuning run: on the clock, and before it learns from every row."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from shoestring.events import Evaluated, Finished, ScoresJSON, Started, Updated, Usage
from shoestring.observers.console import report_trouble
from shoestring.planning.folds import fold_budget, fold_share
from shoestring.protocols import Observer
from shoestring.runs.setup import RunContext, resume_or_load, set_up_run
from shoestring.scoring.metrics import average_folds
from shoestring.settings.keys import updated
from shoestring.store.run_folder import VERSION, RunFolder
from shoestring.tasks.data_module import FinetuneDataModule
from shoestring.utils.files import read_json, remove, write_json
from shoestring.utils.signals import Control

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CrossValidation:
    """The folds that have been scored, and what they cost together."""

    scores: tuple[ScoresJSON | None, ...] = ()
    usage: Usage = field(default_factory=Usage)

    def mean(self) -> ScoresJSON | None:
        """Return the score over all folds, or None if one of them has none."""
        scored = [scores for scores in self.scores if scores]
        if len(scored) < len(self.scores):
            log.warning("A fold diverged or could not be scored, so the run has no score.")
            return None
        return average_folds(scored)


def _fold_contexts(context: RunContext, trained: int) -> list[RunContext]:
    """Return what each fold is built from. None of its held-out rows may steer it."""
    folder, settings, data_module, hardware = context
    assert isinstance(data_module, FinetuneDataModule)
    budget = fold_budget(settings.required_budget(), settings.task.folds, trained)
    settings = updated(settings, {"eval.every": None}).model_copy(update={"budget": budget})
    return [
        RunContext(folder.for_fold(number), settings, fold, hardware)
        for number, fold in enumerate(data_module.folds()[:trained], 1)
    ]


def cross_validate(
    context: RunContext, trained: int, control: Control, observers: Sequence[Observer]
) -> CrossValidation:
    """Train and score what is left of the first `trained` folds, until a stop is requested."""
    done = CrossValidation()
    group = context.hardware.group
    for fold in _fold_contexts(context, trained):
        if not group.on_main(fold.folder.summary.exists):
            _train_fold(fold, trained, control, observers, done)
        if not group.on_main(fold.folder.summary.exists):
            control.request_stop()  # the loop has cleared it, and the run must heed it too
            break
        stored = group.on_main(partial(read_json, fold.folder.summary, VERSION))
        done = CrossValidation(
            (*done.scores, stored["valid"]), done.usage + Usage(**stored["usage"])
        )
    return done


def _train_fold(
    fold: RunContext,
    trained: int,
    control: Control,
    observers: Sequence[Observer],
    before: CrossValidation,
) -> None:
    """Train a fold, and write its summary unless it is interrupted.

    The observers see it as a share of the whole run, after the folds `before` it.
    """
    folds = fold.settings.task.folds
    number = len(before.scores)
    log.info(f"Cross-validating: fold {number + 1} of {trained}.")
    loop = set_up_run(fold, control)
    valid = None
    with closing(loop.recovery):
        resume_or_load(fold, loop)
        for event in loop:
            if isinstance(event, Started) and event.step:
                log.info(f"Resuming this fold from step {event.step:,}.")
            elif not isinstance(event, Started):
                report_trouble(event)
            if isinstance(event, Started | Updated | Finished):
                progress = fold_share(number + event.progress, folds, trained)
                for observer in observers:
                    observer(replace(event, progress=progress, usage=before.usage + event.usage))
            if isinstance(event, Evaluated):
                valid = event.scores.as_json()
    assert isinstance(event, Finished)
    if event.status == "interrupted":
        return
    if event.status != "finished":
        valid = None
    loop.group.on_main(partial(_record_fold, fold.folder, valid, loop.clock.usage))


def _record_fold(folder: RunFolder, valid: ScoresJSON | None, usage: Usage) -> None:
    """Write a fold's summary, and delete its checkpoints."""
    folder.summary.parent.mkdir(parents=True, exist_ok=True)
    write_json(folder.summary, {"version": VERSION, "valid": valid, "usage": asdict(usage)})
    remove(folder.checkpoints)
