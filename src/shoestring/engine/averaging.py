"""Ending a run with the mean of its late weights (Izmailov et al., 2018).

On repeated text the last weights fit the rows that were read last. A mean over several epochs
has no such favourites.
"""

import torch
from torch import Tensor, nn

from shoestring.budget.stages import stage_at
from shoestring.distributed.dtensor import local, shard_like
from shoestring.events import UpdatePlan
from shoestring.settings.schema import ScheduleSettings
from shoestring.store.state import AverageState

_EVERY = 8  # updates: those in between are too alike to add anything


class WeightAverage:
    """The running mean of a module's weights, over the last `schedule.average` of a stage."""

    def __init__(self, module: nn.Module, schedule: ScheduleSettings) -> None:
        self._weights = {name: w for name, w in module.named_parameters() if w.requires_grad}
        self._schedule = schedule
        self._start = 1 - schedule.average
        self._means: dict[str, Tensor] = {}
        self._count = 0

    @torch.no_grad()
    def note_update(self, plan: UpdatePlan) -> None:
        """Add the present weights to the mean, if it is time to."""
        stage = stage_at(self._schedule, plan.progress)
        if stage.progress <= self._start or stage.is_student or plan.step % _EVERY != 0:
            return
        self._count += 1
        if not self._means:
            self._means = {name: weight.detach().clone() for name, weight in self._weights.items()}
        for name, weight in self._weights.items():
            local(self._means[name]).lerp_(local(weight), 1 / self._count)

    @torch.no_grad()
    def replace_weights(self) -> None:
        """Give the module the mean, if there is one, and start afresh."""
        for name, mean in self._means.items():
            local(self._weights[name]).copy_(local(mean))
        self._means = {}
        self._count = 0

    def state_dict(self) -> AverageState:
        return {"count": self._count, "means": self._means}

    def load_state_dict(self, state: AverageState) -> None:
        self._count = state["count"]
        self._means = {}
        for name, mean in state["means"].items():
            weight = self._weights[name]
            self._means[name] = shard_like(weight, mean.to(weight.device))
