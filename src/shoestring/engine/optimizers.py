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
from shoestring.store.gather import gather, unshard
from shoestring.store.optimizer_state import OptimizerState
from shoestring.store.state import OptimizersState
from shoestring.utils.sparse import coalesced


class Optimizers:
    """Steps a module's optimizers together, and saves and loads them with its weights.

    What it saves is unsharded and goes by name, so any number of processes can load it.
    """

    def __init__(
        self,
        parallel: Parallel,
        optimizers: Sequence[Optimizer],
        group: ProcessGroup,
        lookahead: Lookahead | None = None,
    ) -> None:
        self.all = optimizers
        self._lookahead = lookahead
        self._module = parallel.module
        self._group = group
        self._weights = list(self._module.parameters())
        self.peak_rates = [float(each["lr"]) for each in self._param_groups()]
        self._decays = [each.get("weight_decay") for each in self._param_groups()]
        self._names: dict[Tensor, str] = {w: name for name, w in self._module.named_parameters()}
        self._sharded = {o: ShardedOptimizer(o, group) for o in optimizers if parallel.shards(o)}
        for sharded in self._sharded.values():
            for weight, stand_in in sharded.owned_params.items():
                self._names[stand_in] = self._names[weight]
        self._states = {each: OptimizerState(each, self._names) for each in optimizers}
        self._second_order = [each for each in optimizers if isinstance(each, UsesCurvature)]
        # Schedule-free optimizers train at one point, and are scored at another.
        self._averaging = [o for o in optimizers if hasattr(o, "train") and hasattr(o, "eval")]
        self._switch_mode("train")

    def zero_grad(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def gradients(self) -> list[Tensor]:
        """Return this process's shard of each gradient, or the values of a sparse one."""
        gradients = []
        for weight in self._weights:
            if weight.grad is None:
                continue
            if weight.grad.is_sparse:
                weight.grad = coalesced(weight.grad)
                gradients.append(local(weight.grad).values())
            else:
                gradients.append(local(weight.grad))
        return gradients

    def step(self, rate: float) -> None:
        """Update the weights, at this multiple of each group's peak rate.

        After an `OutOfMemoryError`, only some of the weights may have been stepped.
        """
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
        """Tell whether an optimizer needs an extra pass at this step, to estimate curvature."""
        return any(optimizer.wants_curvature(step) for optimizer in self._second_order)

    def note_curvature(self, targets: float) -> None:
        """Let the second-order optimizers estimate curvature from the present gradients."""
        self._call(self._second_order, methodcaller("note_curvature", targets))

    @contextmanager
    def eval_weights(self) -> Iterator[None]:
        """Give the module the weights to score and export, and afterwards those to train."""
        if not self._averaging:
            yield
            return
        weights = [local(weight) for weight in self._weights]
        trained = [weight.to("cpu", copy=True) for weight in weights]
        self._switch_mode("eval")
        try:
            yield
        finally:
            self._switch_mode("train")
            for weight, exact in zip(weights, trained, strict=True):
                weight.copy_(exact)  # the way there and back is not exact

    def keep_eval_weights(self) -> None:
        """Give the module the weights to score and export for good, once training is over."""
        self._switch_mode("eval")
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
        """Tell whether the weights and the optimizers' state are finite in every process."""
        values: list[object] = list(self._weights)
        for optimizer in self.all:
            for state in optimizer.state.values():
                if isinstance(state, dict):
                    values.extend(state.values())
        tensors = [local(value) for value in values if isinstance(value, Tensor)]
        is_broken = not _is_finite(tensors, list(self._module.buffers()))
        return not self._group.all_reduce_max(is_broken)[0]

    def state_dict(self, everywhere: bool = False) -> OptimizersState:
        """Return the live state, which is whole only in the main process, unless `everywhere`.

        All processes must call.
        """
        states: dict[str, Any] = {}
        groups = []
        for optimizer, held in self._states.items():
            own = (held.per_weight(), held.shared())
            parts = [own]
            if optimizer in self._sharded:
                parts = gather(own, self._group, everywhere)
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
        """Load only what scoring and exporting need, since the rest would take memory."""
        if self._averaging:
            self.load_state_dict(state)
        else:
            self.load_weights(state["weights"])

    def load_state_dict(self, state: OptimizersState) -> None:
        self.load_weights(state["weights"])
        for held in self._states.values():
            held.load_per_weight(state["optimizer"], _place_like)
        for held, parts in zip(self._states.values(), state["optimizer_groups"], strict=False):
            own = parts[0]
            if len(parts) == self._group.world_size:  # each process saved its own
                own = parts[self._group.rank]
            held.load_shared(own, self._weights[0].device)
        if self._lookahead:
            slow: dict[Tensor, dict[str, Any]] = {}
            for weight in self._weights:
                if stored := state["lookahead"].get(self._names[weight]):
                    slow[weight] = stored | {"slow": _place_like(weight, stored["slow"])}
            self._lookahead.load(slow)

    def load_weights(self, weights: Mapping[str, Tensor], strict: bool = True) -> None:
        """Copy whole weights into the module, sharding them as its own are."""
        own = self._module.state_dict()
        placed = {name: shard_like(own.get(name), weight) for name, weight in weights.items()}
        try:
            self._module.load_state_dict(placed, strict)
        except RuntimeError as error:
            raise InputError(f"The checkpoint is of another model: {error}") from error

    def _call(
        self, optimizers: Sequence[Any], method: Callable[[Any], object], every_weight: bool = False
    ) -> None:
        """Call a method of each optimizer, and raise in all processes if one runs out of memory.

        A process that has run out still does its part of each exchange.
        """
        stateless = [(o, w) for o in optimizers for w in _list_weights(o) if w not in o.state]
        is_short = False
        for optimizer in optimizers:
            with self._using(optimizer, every_weight):
                if not is_short:
                    is_short = not _run_if_it_fits(partial(method, optimizer))
        for sharded in self._sharded.values():
            sharded.wait()
        if optimizers and self._group.all_reduce_max(is_short)[0]:
            for optimizer, weight in stateless:
                optimizer.state.pop(weight, None)  # it may be half made
            raise OutOfMemoryError(
                "Out of memory in the optimizer's step. Free some, or choose a smaller model."
            )

    @contextmanager
    def _using(self, optimizer: Any, every_weight: bool) -> Iterator[None]:
        """Give an optimizer its whole weights, and explain a state that is another optimizer's."""
        sharded = self._sharded.get(optimizer)
        with sharded.stepping(every_weight) if sharded else nullcontext():
            try:
                yield
            except KeyError as error:
                raise InputError(
                    f"{type(optimizer).__name__} finds no {error} in its state. If the run was "
                    "resumed, set optimizer.name in its config.yaml back to what it began with."
                ) from error

    def _switch_mode(self, mode: str) -> None:
        """Put the schedule-free optimizers, and so the weights, in "train" or "eval" mode."""
        self._call(self._averaging, methodcaller(mode), every_weight=True)

    def _param_groups(self) -> list[Group]:
        return [each for optimizer in self.all for each in optimizer.param_groups]


def _run_if_it_fits(work: Callable[[], object]) -> bool:
    """Do the work, and tell whether there was enough memory for it."""
    with suppress(OutOfMemoryError), reporting_shortage():
        work()
        return True
    return False


def _list_weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _is_finite(tensors: list[Tensor], buffers: list[Tensor]) -> bool:
    """Tell whether the tensors are finite and the buffers, which may be masks, hold no NaN."""
    dense = [each.coalesce().values() if each.is_sparse else each for each in tensors]
    floats = [each for each in dense if each.is_floating_point() or each.is_complex()]

    def is_proven(device: torch.device) -> bool:
        """Check by the norm, which takes one wait for the device and almost no memory."""
        norm = nn.utils.get_total_norm([each for each in floats if each.device == device])
        nans = [each.isnan().any() for each in buffers if each.device == device]
        return not torch.stack([~norm.to(device).isfinite(), *nans]).any()

    with suppress(OutOfMemoryError), reporting_shortage():
        devices = {each.device for each in (*floats, *buffers)}
        if all(is_proven(device) for device in devices):
            return True
    finite = all(each.cpu().isfinite().all() for each in floats)  # their norm may overflow
    return finite and not any(each.cpu().isnan().any() for each in buffers)


def _place_like(weight: Tensor, tensor: Tensor) -> Tensor:
    """Return a tensor on the weight's device, and sharded as the weight is."""
    return shard_like(weight, tensor.to(weight.device))
