"""Selectors: which rows get a backward pass."""

from collections.abc import Callable
from typing import TypedDict

import numpy as np
import torch

from shoestring.protocols import Scored

_HISTORY = 5000  # recent losses, among which a new one is ranked
_SELECTION_STREAM = 2  # keeps these random draws apart from others with the same seed


class _BackpropState(TypedDict):
    rounds: int
    history: torch.Tensor
    queue: torch.Tensor


class SelectiveBackprop:
    """Selects mostly the rows with the highest loss (Jiang et al., 2019)."""

    def __init__(self, beta: float, seed: int) -> None:
        self._beta = beta
        self._seed = seed
        self._rounds = 0
        self._history = np.empty(0)
        self._queue: list[np.ndarray] = []  # rows that are selected, and not yet trained on

    def chances(self, losses: np.ndarray, history: np.ndarray) -> np.ndarray:
        """Return each row's chance to be selected: P^β, where P is its loss's percentile."""
        ordered = np.sort(history)
        below = ordered.searchsorted(losses, "left")
        up_to = ordered.searchsorted(losses, "right")
        ranks = (below + up_to + 1) / 2  # ties share their mean rank
        return (ranks / len(history)) ** self._beta

    def __call__(self, draw: Callable[[int], Scored], count: int) -> np.ndarray:
        while len(self._queue) < count:
            rows, losses = draw(count)
            self._history = np.append(self._history, losses)[-max(_HISTORY, count) :]
            generator = np.random.default_rng([self._seed, self._rounds, _SELECTION_STREAM])
            is_selected = generator.random(count) < self.chances(losses, self._history)
            self._queue.extend(rows[is_selected])
            self._rounds += 1
        chosen = self._queue[:count]
        self._queue = self._queue[count:]
        return np.array(chosen)

    def state_dict(self) -> _BackpropState:
        queue = torch.tensor(np.array(self._queue, dtype=np.int64))
        return {"rounds": self._rounds, "history": torch.tensor(self._history), "queue": queue}

    def load_state_dict(self, state: _BackpropState) -> None:
        self._rounds = state["rounds"]
        self._history = state["history"].numpy()
        self._queue = list(state["queue"].numpy())


class RhoLoss:
    """Selects rows that a proxy has learnt, and the model has not yet (Mindermann et al., 2022).

    Where there is a proxy, `draw` gives each row's loss in excess of the proxy's.
    """

    def __init__(self, pool: float) -> None:
        self._pool = pool

    def __call__(self, draw: Callable[[int], Scored], count: int) -> np.ndarray:
        rows, excess = draw(round(self._pool * count))
        return rows[np.argsort(-excess, kind="stable")[:count]]
