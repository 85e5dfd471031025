"""Depth policies: which blocks run in an update."""

import copy
import math
import re
from typing import Any

import numpy as np

from shoestring.events import UpdatePlan
from shoestring.settings.schema import DepthSettings


class Stacking:
    """Layer stacking (Gong et al., 2019): train a shallow model first, and copy it upwards."""

    def __init__(self, settings: DepthSettings) -> None:
        self._first, self._grow_at = settings.first, settings.grow_at
        self._adds = settings.growth == "add"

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


class LayerDropping:
    """Progressive layer dropping (Zhang and He, 2020), without rescaling the blocks that run."""

    def __init__(self, gamma: float, seed: int) -> None:
        self._gamma, self._seed = gamma, seed

    def chances(self, layers: int, progress: float) -> np.ndarray:
        """Layer l of N runs with chance 1 − (l/N)(1−θ), where θ = .5 + .5·exp(−γp)."""
        theta = 0.5 + 0.5 * math.exp(-self._gamma * progress)
        return 1 - np.arange(1, layers + 1) / layers * (1 - theta)

    def __call__(self, layers: int, plan: UpdatePlan) -> list[int]:
        draws = np.random.default_rng([self._seed, plan.step, 1]).random(layers)
        return np.flatnonzero(draws < self.chances(layers, plan.progress)).tolist()


def copy_blocks(state: Any, originals: dict[int, int], mode: str) -> None:
    """In a checkpoint's state, start each new block as its original. `mode` is depth.state."""
    for part in ("weights", "optimizer", "lookahead") if mode == "copy" else ("weights",):
        for name in state["weights"]:
            block = re.search(r"(?<=blocks\.)\d+", name)
            if block and int(block[0]) in originals:
                original = f"{name[: block.start()]}{originals[int(block[0])]}{name[block.end() :]}"
                if original in state[part]:
                    state[part][name] = copy.deepcopy(state[part][original])
    if mode == "clear":
        state.update(optimizer={}, lookahead={})
