"""Depth policies: which blocks run in an update."""

import copy
import math
import re
from typing import Any

import numpy as np

from shoestring.events import UpdatePlan
from shoestring.settings.schema import DepthSettings

_DROPPING_STREAM = 1  # keeps these random draws apart from others with the same seed
_BLOCK_NUMBER = re.compile(r"(?<=blocks\.)\d+")


class Stacking:
    """Layer stacking (Gong et al., 2019): train a shallow model first, and copy it upwards."""

    def __init__(self, settings: DepthSettings) -> None:
        self._first = settings.first
        self._grow_at = settings.grow_at
        self._adds = settings.growth == "add"  # equal numbers of blocks, instead of doubling

    def __call__(self, layers: int, plan: UpdatePlan) -> range:
        first = min(layers, self._first or math.ceil(layers / 4))
        passed = sum(plan.progress >= point for point in self._grow_at)
        if self._adds or passed == len(self._grow_at):
            return range(first + (layers - first) * passed // len(self._grow_at))
        return range(min(layers, first * 2**passed))

    def originals(self, before: int, after: int) -> dict[int, int]:
        """Map each new block to the one that it copies. Added blocks copy the topmost ones."""
        skipped = 0
        if self._adds:
            skipped = max(0, 2 * before - after)
        return {new: (new - before + skipped) % before for new in range(before, after)}


class LayerDropping:
    """Progressive layer dropping (Zhang and He, 2020), without rescaling the blocks that run."""

    def __init__(self, gamma: float, seed: int) -> None:
        self._gamma = gamma
        self._seed = seed

    def chances(self, layers: int, progress: float) -> np.ndarray:
        """Return each layer's chance to run: 1 − (l/N)(1−θ), where θ = .5 + .5·exp(−γp)."""
        theta = 0.5 + 0.5 * math.exp(-self._gamma * progress)
        return 1 - np.arange(1, layers + 1) / layers * (1 - theta)

    def __call__(self, layers: int, plan: UpdatePlan) -> list[int]:
        draws = np.random.default_rng([self._seed, plan.step, _DROPPING_STREAM]).random(layers)
        return np.flatnonzero(draws < self.chances(layers, plan.progress)).tolist()


def copy_blocks(state: Any, originals: dict[int, int], mode: str) -> None:
    """In a checkpoint's state, start each new block as its original. `mode` is depth.state."""
    parts = [state["weights"]]
    if mode == "copy":
        parts += [state["optimizer"], state["lookahead"]]
    for name in state["weights"]:
        block = _BLOCK_NUMBER.search(name)
        if block is None or int(block[0]) not in originals:
            continue
        original = _BLOCK_NUMBER.sub(str(originals[int(block[0])]), name, count=1)
        for part in parts:
            if original in part:
                part[name] = copy.deepcopy(part[original])
    if mode == "clear":
        state.update(optimizer={}, lookahead={})
