"""What a fine-tuning run does before its last fit: a linear probe, and cross-validation."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

from shoestring.events import ScoresJSON, Usage
from shoestring.planning.folds import final_budget
from shoestring.protocols import Observer
from shoestring.runs.cross_validation import CrossValidation, cross_validate
from shoestring.runs.probe import Probe, fit_probe, without_tuning
from shoestring.runs.setup import RunContext
from shoestring.scoring.metrics import average_folds
from shoestring.scoring.verdict import figure
from shoestring.settings.schema import Settings
from shoestring.tasks.base import task_spec
from shoestring.utils.signals import Control, stopping_on_signals

log = logging.getLogger(__name__)

Observing = Callable[[], AbstractContextManager[Sequence[Observer]]]


@dataclass(frozen=True)
class EarlyStages:
    """What the stages found, and the settings that they leave for the last fit."""

    last_fit: Settings
    probe: Probe | None = None
    folds: CrossValidation = field(default_factory=CrossValidation)
    tunes: bool = True  # or else the probe is the model
    elapsed: float = 0.0  # seconds of this command, on the clock and off it

    @property
    def usage(self) -> Usage:
        """What the stages took from the budget."""
        if self.probe is None:
            return self.folds.usage
        return self.probe.usage + self.folds.usage


def run_early_stages(
    context: RunContext, control: Control, probe_seconds: float, observing: Observing
) -> EarlyStages:
    """Run whichever stages are planned and not yet done, until a stop is requested."""
    is_probed = context.folder.read_architecture().head.is_probed
    if not is_probed and context.settings.task.folds == 1:
        return EarlyStages(context.settings)
    start = time.perf_counter()
    with stopping_on_signals(control):
        if is_probed:
            stages = _probe_and_try_tuning(context, control, probe_seconds, observing)
        else:
            stages = _train_folds(context, context.settings.task.folds, control, observing)
    if stages.tunes and context.settings.task.folds > 1 and not control.stop_requested:
        log.info("Training on all the rows, with the rest of the budget.")
    return replace(stages, elapsed=time.perf_counter() - start)


def _train_folds(
    context: RunContext, trained: int, control: Control, observing: Observing
) -> EarlyStages:
    """Train and score so many folds, and leave the rest of the budget to the last fit."""
    settings = context.settings
    with observing() as observers:
        folds = cross_validate(context, trained, control, observers)
    budget = settings.required_budget()
    left = final_budget(budget, settings.task.folds, getattr(folds.usage, budget.unit))
    return EarlyStages(settings.model_copy(update={"budget": left}), folds=folds)


def _probe_and_try_tuning(
    context: RunContext, control: Control, probe_seconds: float, observing: Observing
) -> EarlyStages:
    """Fit the probe, and let the last fit tune the layers only if that can be seen to gain."""
    probe = fit_probe(context, control, probe_seconds)
    if probe is None:
        control.request_stop()  # in every process
        return EarlyStages(context.settings)
    context = context._replace(settings=probe.remaining(context.settings))
    stages = EarlyStages(context.settings, probe)
    if not probe.can_tune:
        log.info("The rest of the budget is too small to tune the layers, so they stay frozen.")
        return _keep_probe(stages, probe)
    if not probe.tuned_folds:  # the last fit has held-out rows of its own to judge by
        return stages
    stages = replace(_train_folds(context, probe.tuned_folds, control, observing), probe=probe)
    is_interrupted = len(stages.folds.scores) < probe.tuned_folds
    if is_interrupted or _shows_gain(stages.folds, probe, context.settings):
        return stages
    return _keep_probe(stages, probe)


def _shows_gain(trials: CrossValidation, probe: Probe, settings: Settings) -> bool:
    """Tell whether the tuned folds beat the probe on the same rows, in the metric and the loss."""
    scored = [scores for scores in trials.scores if scores]
    if len(scored) < len(trials.scores):
        log.warning("A fold diverged or could not be scored, so the layers stay frozen.")
        return False
    metric = task_spec(settings.task.name).metric
    tuned = average_folds(scored)
    frozen = average_folds(probe.fold_scores[: len(scored)])
    gains = _is_higher(tuned, frozen, metric) and _is_higher(frozen, tuned, "loss")
    found = ", and ".join(
        f"{name.replace('_', ' ')} {figure({name: tuned[name]}, name)} against "
        f"{figure({name: frozen[name]}, name)}"
        for name in (metric, "loss")
    )
    verdict = "That is a gain" if gains else "That is no clear gain, so the layers stay frozen"
    log.info(f"Tuning gave {found} for the linear head. {verdict}.")
    return gains


def _is_higher(first: ScoresJSON, second: ScoresJSON, name: str) -> bool:
    """Compare two figures. One that is not a number is neither higher nor lower."""
    return None not in (first[name], second[name]) and first[name] > second[name]


def _keep_probe(stages: EarlyStages, probe: Probe) -> EarlyStages:
    """Return the stages with the probe as the model, and its scores in any folds as the run's."""
    folds = replace(stages.folds, scores=tuple(probe.fold_scores))
    return replace(stages, last_fit=without_tuning(stages.last_fit), folds=folds, tunes=False)
