"""A module's optimizers as one, with its weights: stepping, checking, saving and loading them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoestring.distributed.dtensor import local, shard_like
from shoestring.distributed.group import ProcessGroup
from shoestring.distributed.out_of_memory import (
    OutOfMemoryError,
    reporting_shortage,
    sharing_shortage,
)
from shoestring.distributed.parallelize import Parallel
from shoestring.distributed.sharded_optimizer import ShardedOptimizer
from shoestring.errors import InputError
from shoestring.optim.groups import Group
from shoestring.optim.lookahead import Lookahead
from shoestring.protocols import UsesCurvature
from shoestring.settings.schema import OptimizerSettings
from shoestring.store.gather import gather, unshard
from shoestring.store.optimizer_state import OptimizerState
from shoestring.store.state import OptimizersState
from shoestring.utils.sparse import coalesced


class Optimizers:
    """What it saves is unsharded and goes by name, so any number of processes can load it."""

    def __init__(
        self,
        parallel: Parallel,
        optimizers: Sequence[Optimizer],
        group: ProcessGroup,
        lookahead: Lookahead | None = None,
    ) -> None:
        self.all, self._lookahead = optimizers, lookahead
        self._module, self._group = parallel.module, group
        self._weights = [*self._module.parameters()]
        self.peak_rates = [float(each["lr"]) for each in self._param_groups()]
        self._decays = [each.get("weight_decay") for each in self._param_groups()]
        self._names: dict[Tensor, str] = {w: name for name, w in self._module.named_parameters()}
        self._sharded = {o: ShardedOptimizer(o, group) for o in optimizers if parallel.shards(o)}
        for sharded in self._sharded.values():
            self._names |= {
                own: self._names[weight] for weight, own in sharded.owned_params.items()
            }
        self._states = {each: OptimizerState(each, self._names) for each in optimizers}
        self._second_order = [each for each in optimizers if isinstance(each, UsesCurvature)]
        # Schedule-free optimizers train at one point, and are scored at another.
        self._averaging = [o for o in optimizers if hasattr(o, "train") and hasattr(o, "eval")]
        self._switch("train")

    def zero_grad(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def gradients(self) -> list[Tensor]:
        """This process's shards of them. Of a sparse gradient, its values."""
        for weight in self._weights:
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = coalesced(weight.grad)
        gradients = (local(weight.grad) for weight in self._weights if weight.grad is not None)
        return [each.values() if each.is_sparse else each for each in gradients]

    def step(self, rate: float) -> None:
        """After an `OutOfMemoryError`, only some of the weights may have been stepped."""
        for param_group, peak in zip(self._param_groups(), self.peak_rates, strict=True):
            param_group["lr"] = peak * rate
        with ExitStack() as stack:
            if self._lookahead:
                with sharing_shortage(self._group):
                    stack.enter_context(self._lookahead.around_step(self._weights))
            self._call(self.all, methodcaller("step"))

    def scale_weight_decay(self, factor: float) -> None:
        """Set each group's weight decay to this multiple of what it was built with."""
        for param_group, decay in zip(self._param_groups(), self._decays, strict=True):
            if decay:
                param_group["weight_decay"] = decay * factor

    def wants_curvature(self, step: int) -> bool:
        return any(optimizer.wants_curvature(step) for optimizer in self._second_order)

    def note_curvature(self, targets: float) -> None:
        self._call(self._second_order, methodcaller("note_curvature", targets))

    @contextmanager
    def eval_weights(self) -> Iterator[None]:
        """Inside, the weights are those to score and export. Training is not affected."""
        weights = [*map(local, self._weights)] if self._averaging else []
        trained = [weight.to("cpu", copy=True) for weight in weights]
        self._switch("eval")
        try:
            yield
        finally:
            self._switch("train")
            for weight, exact in zip(weights, trained, strict=True):
                weight.copy_(exact)  # the way there and back is not exact

    def keep_eval_weights(self) -> None:
        """Permanently, once training is over."""
        self._switch("eval")
        self._averaging = []

    def release(self) -> None:
        """Keep the weights to export, and free all else. There can be no further step."""
        self.zero_grad()
        self.keep_eval_weights()
        for optimizer in self.all:
            optimizer.state.clear()
        if self._lookahead:
            self._lookahead.load({})

    def is_finite(self) -> bool:
        """Of the weights and optimizer state. Buffers may hold infinite masks, but no NaN."""
        states = [state for optimizer in self.all for state in optimizer.state.values()]
        by_weight = (state for state in states if isinstance(state, dict))
        values = [*self._weights, *(value for state in by_weight for value in state.values())]
        tensors = [local(value) for value in values if isinstance(value, Tensor)]
        return not self._group.all_reduce_max(not _is_finite(tensors, [*self._module.buffers()]))[0]

    def state_dict(self, everywhere: bool = False) -> OptimizersState:
        """A collective. Whole only in the main process, unless `everywhere`. It is no copy."""
        states: dict[str, Any] = {}
        groups = []
        for optimizer, held in self._states.items():
            own = held.per_weight(), held.shared()
            parts = gather(own, self._group, everywhere) if optimizer in self._sharded else [own]
            for per_weight, _ in parts:
                states.update(per_weight)
            groups.append([shared for _, shared in parts])
        slow = self._lookahead.state if self._lookahead else {}
        state: OptimizersState = {
            "weights": self._module.state_dict(),
            "optimizer": states,
            "optimizer_groups": groups,
            "lookahead": {self._names[weight]: dict(own) for weight, own in slow.items()},
        }
        return unshard(state, self._group, everywhere)

    def load_eval_state(self, state: OptimizersState) -> None:
        """No more than scoring and exporting need, since the rest would take memory to load."""
        if self._averaging:
            self.load_state_dict(state)
        else:
            self.load_weights(state["weights"])

    def load_state_dict(self, state: OptimizersState) -> None:
        if "lookahead" not in state:
            _migrate(state, self._lookahead is not None)
        self.load_weights(state["weights"])
        for held in self._states.values():
            held.load_per_weight(state["optimizer"], _placed_like)
        for held, parts in zip(self._states.values(), state["optimizer_groups"], strict=False):
            own = parts[self._group.rank if len(parts) == self._group.world_size else 0]
            held.load_shared(own, self._weights[0].device)
        if self._lookahead:
            stored = {w: state["lookahead"].get(self._names[w]) for w in self._weights}
            self._lookahead.load(
                {w: s | {"slow": _placed_like(w, s["slow"])} for w, s in stored.items() if s}
            )

    def load_weights(self, weights: Mapping[str, Tensor], strict: bool = True) -> None:
        own = self._module.state_dict()
        placed = {name: shard_like(own.get(name), weight) for name, weight in weights.items()}
        try:
            self._module.load_state_dict(placed, strict)
        except RuntimeError as error:
            raise InputError(f"The checkpoint is of another model: {error}") from error

    def _call(
        self, optimizers: Sequence[Any], method: Callable[[Any], object], every_weight: bool = False
    ) -> None:
        """A process that runs out of memory still does its part of each exchange."""
        fresh = [(o, w) for o in optimizers for w in _params(o) if w not in o.state]
        is_short = False
        for optimizer in optimizers:
            with self._using(optimizer, every_weight):
                is_short = is_short or not _fits(partial(method, optimizer))
        for sharded in self._sharded.values():
            sharded.wait()
        if optimizers and self._group.all_reduce_max(is_short)[0]:
            for optimizer, weight in fresh:
                optimizer.state.pop(weight, None)  # it may be half made
            raise OutOfMemoryError(
                "Out of memory in the optimizer's step. Free some, or choose a smaller model."
            )

    @contextmanager
    def _using(self, optimizer: Any, every_weight: bool) -> Iterator[None]:
        sharded = self._sharded.get(optimizer)
        with sharded.stepping(every_weight) if sharded else nullcontext():
            try:
                yield
            except KeyError as error:
                raise InputError(
                    f"{type(optimizer).__name__} finds no {error} in its state. If the run was "
                    "resumed, set optimizer.name in its config.yaml back to what it began with."
                ) from error

    def _switch(self, mode: str) -> None:
        self._call(self._averaging, methodcaller(mode), every_weight=True)

    def _param_groups(self) -> list[Group]:
        return [each for optimizer in self.all for each in optimizer.param_groups]


class LossScaler:
    """Dynamic loss scaling for fp16. Unscaling is left to the clip, which multiplies anyway."""

    def __init__(self, settings: OptimizerSettings | None) -> None:
        """Without `settings`, the scale stays at 1."""
        self._enabled, self._good_updates = settings is not None, 0
        self._growth_interval = settings.loss_scale_every if settings else 0
        self.scale = settings.loss_scale if settings else 1.0

    def update(self, overflowed: bool) -> None:
        if not self._enabled:
            return
        self._good_updates = 0 if overflowed else self._good_updates + 1
        if overflowed:
            self.scale = max(1.0, self.scale / 2)
        elif self._good_updates == self._growth_interval:
            self.scale, self._good_updates = 2 * self.scale, 0

    def state_dict(self) -> dict[str, float]:
        """With the keys of torch's GradScaler."""
        return {"scale": self.scale, "_growth_tracker": self._good_updates} if self._enabled else {}

    def load_state_dict(self, state: dict[str, float]) -> None:
        if state and self._enabled:
            self.scale, self._good_updates = state["scale"], int(state["_growth_tracker"])


def _fits(work: Callable[[], object]) -> bool:
    with suppress(OutOfMemoryError), reporting_shortage():
        work()
        return True
    return False


def _params(optimizer: Optimizer) -> Iterator[Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def _is_finite(tensors: list[Tensor], buffers: list[Tensor]) -> bool:
    """A finite norm proves it with one wait for the device, and almost no memory."""
    dense = [each.coalesce().values() if each.is_sparse else each for each in tensors]
    floats = [each for each in dense if each.is_floating_point() or each.is_complex()]

    def is_proven(device: torch.device) -> bool:
        norm = nn.utils.get_total_norm([each for each in floats if each.device == device])
        nans = [each.isnan().any() for each in buffers if each.device == device]
        return not torch.stack([~norm.to(device).isfinite(), *nans]).any()

    with suppress(OutOfMemoryError), reporting_shortage():
        if all(map(is_proven, {each.device for each in (*floats, *buffers)})):
            return True
    finite = all(each.cpu().isfinite().all() for each in floats)  # their norm may overflow
    return finite and not any(each.cpu().isnan().any() for each in buffers)


def _placed_like(weight: Tensor, tensor: Tensor) -> Tensor:
    return shard_like(weight, tensor.to(weight.device))


def _migrate(state: OptimizersState, has_lookahead: bool) -> None:
    """Release 0.1.0 kept Lookahead's keys among the optimizer's, and no groups."""
    state["optimizer_groups"] = []
    state["lookahead"] = {
        name: {key: own.pop(key) for key in ("slow", "ahead")}
        for name, own in state["optimizer"].items()
        if has_lookahead and "ahead" in own
    }
