"""Layer stacking (Gong et al., 2019): train a shallow model first, and copy it upwards."""

import math

from shoestring.events import UpdatePlan
from shoestring.settings.schema import DepthSettings


class Stacking:
    def __init__(self, settings: DepthSettings) -> None:
        self._first, self._grow_at = settings.first, settings.grow_at
        self._adds, self.optimizer_state = settings.growth == "add", settings.state

    def __call__(self, layers: int, plan: UpdatePlan) -> range:
        first = min(layers, self._first or math.ceil(layers / 4))
        passed = sum(plan.progress >= point for point in self._grow_at)
        if self._adds or passed == len(self._grow_at):
            return range(first + (layers - first) * passed // len(self._grow_at))
        return range(min(layers, first * 2**passed))

    def originals(self, before: int, after: int) -> dict[int, int]:
        """The block that each new one starts as a copy of."""
        skipped = max(0, 2 * before - after) if self._adds else 0
        return {new: (new - before + skipped) % before for new in range(before, after)}
