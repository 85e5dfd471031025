"""Whether a budget pays for cross-validation, and how it is shared among the fits."""

import logging
import math
from dataclasses import replace

from shoestring.budget.flops import row_flops
from shoestring.distributed.device import Hardware
from shoestring.errors import InputError
from shoestring.planning.first_rules import select_rules
from shoestring.planning.uses import writes_answers
from shoestring.settings.architecture import Architecture
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.tables.examples import TaskData
from shoestring.tables.splitting import count_groups
from shoestring.utils.units import Amount, clamp, counted

log = logging.getLogger(__name__)

_FEW_LABELS = 1000  # from here, a tenth of the rows is a fair sample and a small loss
_FOLDS = (5, 3)  # the first that the budget pays for
_TEN_FOLD_ROWS = range(100, 301)  # so few that a fold which learns four fifths scores too low
_LEAST_GROUPS = 4  # in a fold
_LEAST_EPOCHS = 5  # of a fit whose head starts at random
_LEAST_UPDATES = 60  # of such a fit
_TRIAL_EPOCHS = 3  # of each fit, before tuning a published encoder is tried in a further fold
_PROBE_EPOCHS = 1  # of a fit that starts as a linear probe
_MOST_FLOPS_IN_EPOCHS = 5e12  # of all fits, under a budget in epochs: a minute on a laptop
# A rough speed of fine-tuning.
_SHARE_OF_PEAK = 0.2
_SECONDS_PER_UPDATE = 0.01


def choose_folds(
    request: Request, data: TaskData, config: Architecture, lengths: list[int], hardware: Hardware
) -> int:
    """Return the folds to cross-validate in, or 1. `lengths` are those of the training rows."""
    settings = request.settings
    groups = count_groups(data)
    rows = len(data.labelled)
    if not request.is_open("task.folds"):
        _require_groups(settings.task.folds, groups)
        return settings.task.folds
    if rows > _FEW_LABELS or not _may_cross_validate(request):
        return 1
    choices = [folds for folds in _FOLDS if groups >= folds * _LEAST_GROUPS]
    if choices and config.head.is_probed and settings.required_budget().unit != "steps":
        return choices[0]  # a probe's folds cost nothing, and `count_tuned_folds` sees to the rest
    if groups in _TEN_FOLD_ROWS and rows in _TEN_FOLD_ROWS:
        choices.insert(0, 10)
    for folds in choices:
        if _is_affordable(folds, settings, config, lengths, hardware):
            return folds
    if choices:
        held_out = counted(rows - len(data.train), "held-out row")
        log.info(f"The budget is too small to cross-validate, so the score rests on {held_out}.")
    return 1


def _may_cross_validate(request: Request) -> bool:
    """Tell whether the settings and the command allow cross-validation that nobody asked for."""
    settings = request.settings
    # Only the last fit could be cut short.
    may_end_early = settings.max_steps or request.has_deadline
    if may_end_early or request.is_given("task.holdout") or writes_answers(settings.task.name):
        return False
    return settings.eval.enabled and select_rules(settings).cross_validates


def _require_groups(folds: int, groups: int) -> None:
    """Refuse more folds than the rows make groups."""
    if folds > 1 and not groups:
        raise InputError(
            "Setting task.folds is for a table of labels without a validation split. Leave it out."
        )
    if folds > max(1, groups):
        raise InputError(f"Setting task.folds: the rows make only {groups} groups. Lower it.")


def _is_affordable(
    folds: int, settings: Settings, config: Architecture, lengths: list[int], hardware: Hardware
) -> bool:
    """Tell whether each fit would be long enough to learn. All cost `folds` full ones."""
    budget = settings.required_budget()
    updates = len(lengths) / settings.batch.size
    flops = sum(row_flops(config, length, length) for length in lengths)
    if budget.unit == "epochs":
        return folds * budget.size * flops <= _MOST_FLOPS_IN_EPOCHS
    epoch_cost = {"steps": updates, "tokens": sum(lengths), "flops": flops}
    if budget.unit == "seconds":
        speed = _SHARE_OF_PEAK * hardware.peak_flops()
        epoch_cost["seconds"] = flops / speed + _SECONDS_PER_UPDATE * updates
    epochs = max(_LEAST_EPOCHS, _LEAST_UPDATES / updates)
    if settings.task.probe:
        epochs = _PROBE_EPOCHS
    return folds * epochs * epoch_cost[budget.unit] <= budget.size


def count_tuned_folds(settings: Settings, epochs: float, embedding_flops: float) -> int:
    """Return in how many folds to try tuning a probed encoder, with so many epochs left."""
    folds = settings.task.folds
    budget = settings.required_budget()
    if folds == 1:
        return 0
    if budget.unit == "steps":
        return folds
    if budget.unit == "epochs":  # which holds for every fit
        full_fits = _MOST_FLOPS_IN_EPOCHS / (3 * embedding_flops * budget.size)
    else:
        full_fits = epochs / _TRIAL_EPOCHS
    fold_size = (folds - 1) / folds
    if epochs < _PROBE_EPOCHS * (1 + fold_size):
        return 0
    return int(clamp(1, (full_fits - 1) / fold_size, folds))


def fold_share(total: float, folds: int, trained: int) -> float:
    """Return the part of a total that each of the `trained` folds gets, by the rows it learns."""
    return total * (folds - 1) / (trained * (folds - 1) + folds)


def fold_budget(budget: Amount, folds: int, trained: int) -> Amount:
    """Return one fold's part of a budget. A budget in epochs holds for every fit."""
    if budget.unit == "epochs":
        return budget
    return resize(budget, fold_share(budget.size, folds, trained))


def final_budget(budget: Amount, folds: int, spent: float) -> Amount:
    """Return what the folds have left for the fit on all rows, but half its share at least."""
    if budget.unit == "epochs":
        return budget
    return resize(budget, max(budget.size - spent, budget.size / folds / 2))


def resize(budget: Amount, size: float) -> Amount:
    """Return a budget of another size in the same unit, with one update at least."""
    if budget.unit == "steps":
        size = max(1, math.floor(size))
    return replace(budget, size=size, text=f"{size:.10g}{budget.unit}")
