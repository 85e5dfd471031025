"""How a run under `data.rules=1` chooses its best weights, so that it ends as it would have."""

from shoestring.engine.best_weights import BestWeights
from shoestring.events import Scores
from shoestring.protocols import Part, Validation


class BestWeightsByFirstRules(BestWeights):
    """Chooses on all the held-out examples, and prefers any weights that score better at all."""

    def watched_part(self, validation: Validation) -> Part:
        return "all"

    def _can_overfit(self) -> bool:
        return True

    def _may_choose_on(self, part: Part) -> bool:
        return True

    def _badness_to_beat(self, last: Scores) -> float:
        return self._module.badness(last)
