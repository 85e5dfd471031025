"""Giving a finished run more budget, from the checkpoint kept before its rate began to decay."""

import logging
import shutil

from shoestring.budget.clock import Clock
from shoestring.budget.schedules import decay_start
from shoestring.errors import InputError
from shoestring.settings.keys import updated
from shoestring.settings.schema import Settings
from shoestring.store.checkpoints import Checkpoints
from shoestring.store.manager import BEFORE_DECAY
from shoestring.store.run_folder import RunFolder
from shoestring.store.state import Checkpoint
from shoestring.utils.files import atomic_directory, remove
from shoestring.utils.units import Amount, parse_budget

log = logging.getLogger(__name__)


def extend(folder: RunFolder, more: Amount) -> None:
    """Record the decision to extend a run. `complete_extension` carries it out."""
    record = folder.read_record()
    if not folder.has_ended():
        if "extended_by" in record and parse_budget(record["extended_by"]) == more:
            return  # the same command again, after an interruption
        raise InputError(f"The run in {folder.path} is unfinished. Finish it, without --extend.")
    settings = folder.read_settings()
    _require_extendable(folder, settings, more)
    old_total = folder.read_summary()["budget"]["total"]
    total = old_total + more.size
    unit = "s" if more.unit == "seconds" else more.unit
    budget = f"{total:.10g}{unit}"
    log.info(f"Extending the run by {more}. The decay of the rate is trained again.")
    change = {
        "from_step": _find_step_before_decay(folder),
        "budget": budget,
        "schedule.warmup": min(1.0, settings.schedule.warmup * old_total / total),
    }
    try:
        parse_budget(budget)
    except InputError as error:
        raise InputError(f"--extend {more} is too much: the total {error}") from None
    earlier = [*record.get("earlier_budgets", []), str(settings.required_budget())]
    folder.update_record(extending=change, extended_by=str(more), earlier_budgets=earlier)


def _require_extendable(folder: RunFolder, settings: Settings, more: Amount) -> None:
    """Refuse to extend a run that did not simply spend its budget, or in another unit."""
    is_finished = folder.read_summary()["status"] == "finished"
    if not is_finished or settings.max_steps or folder.replayed.exists():
        raise InputError(
            f"The run in {folder.path} was stopped, capped or replayed, so it cannot be extended. "
            "Start a new run with the whole budget."
        )
    if settings.task.folds > 1:
        raise InputError(
            f"The run in {folder.path} was cross-validated, and its score would not hold for a "
            "longer one. Start a new run with the whole budget."
        )
    budget = settings.required_budget()
    if more.unit != budget.unit:
        raise InputError(f"The run's budget is {budget}. Give --extend in {budget.unit} too.")


def complete_extension(folder: RunFolder) -> None:
    """Carry out a recorded extension: archive the results, and go back to before the decay.

    If it is cut off, it can be called again.
    """
    record = folder.read_record()
    change = record.get("extending")
    if change is None:
        return
    archive = folder.path / "earlier" / str(len(record["earlier_budgets"]))
    if not archive.exists():
        with atomic_directory(archive) as fresh:
            if folder.model.exists():
                shutil.copytree(folder.model, fresh / folder.model.name)
            for file in (folder.config, folder.metrics, folder.summary):
                shutil.copy(file, fresh)
    checkpoints = Checkpoints(folder.checkpoints)
    from_step = change.pop("from_step")
    for step in checkpoints.steps():
        if step > from_step:
            remove(checkpoints.path(step))
    remove(folder.model)
    folder.summary.unlink(missing_ok=True)
    folder.write_settings(updated(folder.read_settings(), change))
    folder.update_record(extending=None)


def _find_step_before_decay(folder: RunFolder) -> int:
    """Return the step of the checkpoint from which a longer run would have gone on alike."""
    checkpoints = Checkpoints(folder.checkpoints)
    step = None
    if latest := checkpoints.read_latest():
        latest_step, checkpoint = latest
        step = checkpoint["saver"]["kept"].get(BEFORE_DECAY)
        if step is None and _is_before_decay(checkpoint, folder.read_settings()):
            step = latest_step
    if step not in checkpoints.steps() or not checkpoints.load_first([step], set_aside=False):
        raise InputError(
            f"{folder.checkpoints} has no intact checkpoint from before the rate began to decay, "
            "so the run cannot be extended. Start a new run with the whole budget."
        )
    return step


def _is_before_decay(checkpoint: Checkpoint, settings: Settings) -> bool:
    clock = Clock(settings.required_budget())
    clock.load_state_dict(checkpoint["clock"])
    return 0 < clock.progress <= decay_start(settings.schedule)
