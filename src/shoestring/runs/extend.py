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
    """Write down the decision. `complete_extension` carries it out, however often it is cut off."""
    settings, record = folder.read_settings(), folder.read_record()
    budget = settings.required_budget()
    if not folder.has_ended():
        if "extended_by" in record and parse_budget(record["extended_by"]) == more:
            return  # the same command again, after an interruption
        raise InputError(f"The run in {folder.path} is unfinished. Finish it, without --extend.")
    summary = folder.read_summary()
    if summary["status"] != "finished" or settings.max_steps or folder.replayed.exists():
        raise InputError(
            f"The run in {folder.path} was stopped, capped or replayed, so it cannot be extended. "
            "Start a new run with the whole budget."
        )
    if settings.task.folds > 1:
        raise InputError(
            f"The run in {folder.path} was cross-validated, and its score would not hold for a "
            "longer one. Start a new run with the whole budget."
        )
    if more.unit != budget.unit:
        raise InputError(f"The run's budget is {budget}. Give --extend in {budget.unit} too.")
    total = summary["budget"]["total"] + more.size
    log.info(f"Extending the run by {more}. The decay of the rate is trained again.")
    change = {
        "from_step": _step_before_decay(folder),
        "budget": f"{total:.10g}{'s' if more.unit == 'seconds' else more.unit}",
        "schedule.warmup": min(1.0, settings.schedule.warmup * summary["budget"]["total"] / total),
    }
    try:
        parse_budget(change["budget"])
    except InputError as error:
        raise InputError(f"--extend {more} is too much: the total {error}") from None
    earlier = [*record.get("earlier_budgets", []), str(budget)]
    folder.update_record(extending=change, extended_by=str(more), earlier_budgets=earlier)


def complete_extension(folder: RunFolder) -> None:
    record = folder.read_record()
    if (change := record.get("extending")) is None:
        return
    archive = folder.path / "earlier" / str(len(record["earlier_budgets"]))
    if not archive.exists():
        with atomic_directory(archive) as fresh:
            if folder.model.exists():
                shutil.copytree(folder.model, fresh / folder.model.name)
            for file in (folder.config, folder.metrics, folder.summary):
                shutil.copy(file, fresh)
    checkpoints, from_step = Checkpoints(folder.checkpoints), change.pop("from_step")
    for step in checkpoints.steps():
        if step > from_step:
            remove(checkpoints.path(step))
    remove(folder.model)
    folder.summary.unlink(missing_ok=True)
    folder.write_settings(updated(folder.read_settings(), change))
    folder.update_record(extending=None)


def _step_before_decay(folder: RunFolder) -> int:
    checkpoints = Checkpoints(folder.checkpoints)
    latest = checkpoints.load_first(checkpoints.steps()[::-1], set_aside=False)
    step = None
    if latest and BEFORE_DECAY in latest[1]["saver"]["kept"]:
        step = latest[1]["saver"]["kept"][BEFORE_DECAY]
    elif latest and _is_before_decay(latest[1], folder.read_settings()):
        step = latest[0]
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
