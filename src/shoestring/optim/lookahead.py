"""Lookahead (Zhang et al., 2019), around the step of any optimizer."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from shoestring.optim.base import State


class Lookahead:
    """After `every` updates of a weight w, its slow copy s ← s + share·(w − s), and w ← s."""

    def __init__(self, every: int, share: float) -> None:
        self._every, self._share = every, share
        self.state: dict[Tensor, State] = {}

    def load(self, state: dict[Tensor, State]) -> None:
        self.state = state

    @contextmanager
    def around_step(self, weights: Iterable[Tensor]) -> Iterator[None]:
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
