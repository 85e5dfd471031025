"""Choosing the weights that a run ends with, and the held-out examples that may choose them.

Examples that have steered a run give it too good a score. So the run watches one half of them,
and reports on the other half if what it saw changed its weights.
"""

from collections.abc import Callable

from shoestring.engine.recovery import Recovery, TrainState
from shoestring.events import Scores
from shoestring.objectives.base import Objective
from shoestring.protocols import Part, Validation
from shoestring.settings.schema import Settings

_TIE_BREAK = 1e-6  # the weight of the loss, beside a metric on which few rows often tie


class BestWeights:
    """Tracks the best weights of a run, and goes back to them if the last are clearly worse."""

    def __init__(self, settings: Settings, state: TrainState, recovery: Recovery) -> None:
        self.step: int | None = None  # of the best weights, once they have replaced the last ones
        self._settings = settings
        self._clock = state.clock
        self._module = state.step.core.module
        self._recovery = recovery
        self._exports_best = settings.checkpoint.export_best and bool(settings.eval.every)

    def wants_first_score(self) -> bool:
        """Tell whether to score the first update, since a pretrained model may never get better."""
        return self._exports_best and bool(self._settings.from_model)

    def watched_part(self, validation: Validation) -> Part:
        """Return the held-out examples that may steer the run: half, if they can be halved."""
        can_steer = self._exports_best or self._settings.schedule.plateau
        if can_steer and any(validation(1, "odd")):
            return "even"
        return "all"

    def reported_part(self, validation: Validation) -> Part:
        """Return the held-out examples of the final score: none that changed the weights."""
        was_steered = self.step is not None or self._clock.plateau.factor != 1
        if was_steered and self.watched_part(validation) == "even":
            return "odd"
        return "all"

    def note_score(self, scores: Scores) -> None:
        """Keep the present weights if they are the best so far, and could be preferred later."""
        if not self._has_all_blocks():
            return
        if self._settings.checkpoint.keep_best or self._can_overfit():
            self._recovery.note_score(self._rank(scores))

    def undo_overfitting(
        self, validation: Validation, score: Callable[[Part], Scores | None]
    ) -> None:
        """Load the best weights if `score` finds that the present ones are clearly worse."""
        if not self._exports_best or not self._recovery.has_best:
            return
        part = self.watched_part(validation)
        if not self._may_choose_on(part):
            return
        last = score(part)
        if last is not None:
            self.step = self._recovery.restore_better_than(self._badness_to_beat(last))

    def _has_all_blocks(self) -> bool:
        """Tell whether the model has its full depth, which under stacking it reaches late."""
        if self._settings.depth.policy != "stack":
            return True
        model = self._module.model
        layers = model.config.layers
        return len(model.depth.active(layers, training=False)) >= layers

    def _can_overfit(self) -> bool:
        """Tell whether training can make the model worse. Pretraining on unrepeated text cannot."""
        is_new_model = isinstance(self._module, Objective) and not self._settings.from_model
        return not is_new_model or self._clock.usage.epochs > self._clock.progress

    def _may_choose_on(self, part: Part) -> bool:
        """Tell whether a choice on this part leaves other examples for the final score."""
        return part != "all"

    def _rank(self, scores: Scores) -> float:
        """Return the badness under which the present weights compete with the others."""
        return self._module.badness(scores)

    def _badness_to_beat(self, last: Scores) -> float:
        """Return what earlier weights must score under: better than the last, beyond chance."""
        return self._module.badness(last) - self._module.noise(last)


class BestWeightsAfterProbe(BestWeights):
    """Goes back to the linear probe, which the first update leaves as it is, unless tuning gains.

    Weights from in between must be clearly better than both.
    """

    def _rank(self, scores: Scores) -> float:
        if self._clock.usage.steps == 1:
            return self._badness_to_beat(scores)
        return self._badness_to_beat(scores) + self._module.noise(scores)

    def _badness_to_beat(self, last: Scores) -> float:
        return self._module.badness(last) + _TIE_BREAK * last.metrics["loss"]
