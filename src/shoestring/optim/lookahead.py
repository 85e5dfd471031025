"""Lookahead (Zhang et al., 2019), around the step of any optimizer."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from shoestring.optim.base import State


class Lookahead:
    """Lookahead keeps a slow copy s of each weight w, and pulls w back to it.

    After `every` updates of w, s ← s + share·(w − s), and then w ← s.
    """

    def __init__(self, every: int, share: float) -> None:
        self._every = every
        self._share = share
        self.state: dict[Tensor, State] = {}

    def load(self, state: dict[Tensor, State]) -> None:
        """Take the slow copies and their counts from a checkpoint."""
        self.state = state

    @contextmanager
    def around_step(self, weights: Iterable[Tensor]) -> Iterator[None]:
        """Wrap an optimizer's step, and afterwards pull back the weights whose turn it is."""
        stepped = [weight for weight in weights if weight.grad is not None]
        for weight in stepped:
            if weight not in self.state:
                self.state[weight] = {"slow": weight.detach().clone(), "ahead": 0}
        yield
        with torch.no_grad():
            for weight in stepped:
                state = self.state[weight]
                state["ahead"] = (state["ahead"] + 1) % self._every
                if not state["ahead"]:
                    weight.copy_(state["slow"].lerp_(weight, self._share))
