"""Selectors: which rows get a backward pass."""

from collections.abc import Callable
from typing import TypedDict

import numpy as np
import torch

from shoestring.protocols import Scored

_HISTORY = 5000


class _BackpropState(TypedDict):
    rounds: int
    history: torch.Tensor
    queue: torch.Tensor


class SelectiveBackprop:
    """Mostly the rows with the highest loss (Jiang et al., 2019)."""

    def __init__(self, beta: float, seed: int) -> None:
        self._beta, self._seed, self._rounds = beta, seed, 0
        self._history, self._queue = np.empty(0), list[np.ndarray]()

    def chances(self, losses: np.ndarray, history: np.ndarray) -> np.ndarray:
        """P^β, where P is a loss's rank in the history, ties averaged, over its size."""
        below, up_to = (np.sort(history).searchsorted(losses, side) for side in ("left", "right"))
        return ((below + up_to + 1) / 2 / len(history)) ** self._beta

    def __call__(self, draw: Callable[[int], Scored], count: int) -> np.ndarray:
        while len(self._queue) < count:
            rows, losses = draw(count)
            self._history = np.append(self._history, losses)[-max(_HISTORY, count) :]
            draws = np.random.default_rng([self._seed, self._rounds, 2]).random(count)
            self._queue += [*rows[draws < self.chances(losses, self._history)]]
            self._rounds += 1
        chosen, self._queue = self._queue[:count], self._queue[count:]
        return np.array(chosen)

    def state_dict(self) -> _BackpropState:
        queue = torch.tensor(np.array(self._queue, dtype=np.int64))
        return {"rounds": self._rounds, "history": torch.tensor(self._history), "queue": queue}

    def load_state_dict(self, state: _BackpropState) -> None:
        self._rounds, self._history = state["rounds"], state["history"].numpy()
        self._queue = [*state["queue"].numpy()]


class RhoLoss:
    """Rows that a proxy has learnt, and the model has not yet (Mindermann et al., 2022).

    Where there is a proxy, `draw` gives each row's loss in excess of the proxy's.
    """

    def __init__(self, pool: float) -> None:
        self._pool = pool

    def __call__(self, draw: Callable[[int], Scored], count: int) -> np.ndarray:
        rows, excess = draw(round(self._pool * count))
        return rows[np.argsort(-excess, kind="stable")[:count]]
