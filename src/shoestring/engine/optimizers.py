"""A task's weights and their optimizers: stepping, checking, saving and loading them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoestring.checkpoint.optimizer_state import OptimizerState
from shoestring.distributed.dtensor import like, local, whole
from shoestring.distributed.group import ProcessGroup
from shoestring.distributed.parallelize import Parallel
from shoestring.distributed.sharded_optimizer import ShardedOptimizer
from shoestring.errors import InputError
from shoestring.optim.lookahead import Lookahead


class Stepper:
    """What it saves is whole and goes by name, so any number of processes can load it."""

    def __init__(
        self,
        spread: Parallel,
        optimizers: Sequence[Optimizer],
        group: ProcessGroup,
        lookahead: Lookahead | None = None,
    ) -> None:
        self._lookahead = lookahead
        self.optimizers, self._task, self._group = optimizers, spread.task, group
        self.weights = [*self._task.parameters()]
        self.peak_rates = [float(group["lr"]) for group in self._groups()]
        self._names: dict[Tensor, str] = {w: name for name, w in self._task.named_parameters()}
        self._divisions = {
            each: ShardedOptimizer(each, group) for each in optimizers if spread.divides(each)
        }
        for division in self._divisions.values():
            self._names |= {own: self._names[weight] for weight, own in division.stand_ins.items()}
        self._states = {each: OptimizerState(each, self._names) for each in optimizers}
        # Schedule-free optimizers train at one point, and are scored at another.
        self._averaging = [o for o in optimizers if hasattr(o, "train") and hasattr(o, "eval")]
        self._switch("train")

    def gradients(self) -> list[Tensor]:
        """This process's part of them. Of a sparse one, its rows."""
        for weight in self.weights:
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = weight.grad.coalesce()
        gradients = (local(weight.grad) for weight in self.weights if weight.grad is not None)
        return [each.values() if each.is_sparse else each for each in gradients]

    def discard_gradients(self) -> None:
        for weight in self.weights:
            weight.grad = None

    def step(self, rate: float) -> None:
        for group, peak in zip(self._groups(), self.peak_rates, strict=True):
            group["lr"] = peak * rate
        with self._lookahead.around_step(self.weights) if self._lookahead else nullcontext():
            for optimizer in self.optimizers:
                self.call(optimizer, optimizer.step)

    def call(
        self, optimizer: Any, method: Callable[[], object], every_weight: bool = False
    ) -> None:
        division = self._divisions.get(optimizer)
        with division.stepping(every_weight) if division else nullcontext():
            try:
                method()
            except KeyError as error:
                raise InputError(
                    f"{type(optimizer).__name__} finds no {error} in its state. If the run was "
                    "resumed, set optimizer.name in its config.yaml back to what it began with."
                ) from error

    @contextmanager
    def scored_weights(self) -> Iterator[None]:
        """Inside, the weights are those to score and export. Training goes on unchanged."""
        trained = [local(weight).clone() for weight in self.weights] if self._averaging else None
        self._switch("eval")
        try:
            yield
        finally:
            self._switch("train")
            if trained:  # the way there and back is not exact
                torch._foreach_copy_([*map(local, self.weights)], trained)

    def keep_scored_weights(self) -> None:
        """For good, once training is over."""
        self._switch("eval")
        self._averaging = []

    def _switch(self, mode: str) -> None:
        for optimizer in self._averaging:
            self.call(optimizer, getattr(optimizer, mode), every_weight=True)

    def is_finite(self) -> bool:
        """Of the weights and optimizer state. Buffers may hold infinite masks, but no NaN."""
        states = [state for optimizer in self.optimizers for state in optimizer.state.values()]
        by_weight = (state for state in states if isinstance(state, dict))
        values = [*self.weights, *(value for state in by_weight for value in state.values())]
        finite = all(local(v).isfinite().all() for v in values if isinstance(v, Tensor))
        is_bad = not finite or any(buffer.isnan().any() for buffer in self._task.buffers())
        return not self._group.all_reduce_max(is_bad)[0]

    def state_dict(self) -> dict[str, Any]:
        states: dict[str, Any] = {}
        groups = []  # of each optimizer, in each process that has its own
        for optimizer, held in self._states.items():
            own = held.per_weight(), held.shared()
            parts = self._group.all_gather(own) if optimizer in self._divisions else [own]
            for per_weight, _ in parts:
                states |= per_weight
            groups.append([shared for _, shared in parts])
        slow = self._lookahead.state if self._lookahead else {}
        return {
            "weights": self._whole(self._task.state_dict()),
            "optimizer": states,
            "optimizer_groups": groups,
            "lookahead": {self._names[w]: self._whole(state) for w, state in slow.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "lookahead" not in state:
            state = _with_lookahead_apart(state, self._lookahead is not None)
        self.load_weights(state["weights"])
        for held in self._states.values():
            held.load_per_weight(state["optimizer"], _beside)
        for held, parts in zip(self._states.values(), state["optimizer_groups"], strict=False):
            own = parts[self._group.rank if len(parts) == self._group.world_size else 0]
            held.load_shared(own, self.weights[0].device)
        if self._lookahead:
            self._lookahead.state = {
                weight: own | {"slow": _beside(weight, own["slow"])}
                for weight in self.weights
                if (own := state["lookahead"].get(self._names[weight]))
            }

    def load_weights(self, weights: Mapping[str, Tensor], strict: bool = True) -> None:
        own = self._task.state_dict()
        try:
            self._task.load_state_dict({k: like(own.get(k), v) for k, v in weights.items()}, strict)
        except RuntimeError as error:
            raise InputError(f"The checkpoint is of another model: {error}") from error

    def _whole(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Moved off the device one at a time, since together they may not fit on it."""
        wholes = ((key, whole(value)) for key, value in values.items())
        return {key: v.cpu() if torch.is_tensor(v) else v for key, v in wholes}

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]


def _beside(weight: Tensor, tensor: Tensor) -> Tensor:
    return like(weight, tensor.to(weight.device))


def _with_lookahead_apart(state: dict[str, Any], has_lookahead: bool) -> dict[str, Any]:
    """Release 0.1.0 kept Lookahead's keys among the optimizer's, and no groups."""
    slow = {
        name: {key: own.pop(key) for key in ("slow", "ahead")}
        for name, own in state["optimizer"].items()
        if has_lookahead and "ahead" in own
    }
    return state | {"lookahead": slow, "optimizer_groups": []}
