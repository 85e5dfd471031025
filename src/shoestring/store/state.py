"""What a checkpoint holds. The keys are a stored format: see docs/formats.md."""

from typing import Any, Protocol, TypedDict, runtime_checkable

from torch import Tensor

from shoestring.budget.clock import ClockState


@runtime_checkable
class Stateful(Protocol):
    """A plug-in with state for a checkpoint to hold."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


class OptimizersState(TypedDict):
    """A module's weights, and the state of its optimizers."""

    weights: dict[str, Tensor]
    optimizer: dict[str, Any]  # by the name of each weight
    optimizer_groups: list[list[Any]]  # of each optimizer, in each process that has its own
    lookahead: dict[str, Any]


class AverageState(TypedDict):
    """The running mean of each weight, and how many updates it covers."""

    count: int
    means: dict[str, Tensor]


class MethodsState(TypedDict, total=False):
    """The state of the efficient-training methods that a run uses."""

    average: AverageState
    grown: int  # the depth that stacking has reached
    policy: object
    selector: object
    proxy_seconds: float
    stage: int  # of a run that distils
    teachers: list[dict[str, Tensor]]


class StepState(OptimizersState):
    """All that the training step changes. A roll-back restores this part alone."""

    loss_scale: dict[str, float]
    methods: MethodsState


class ManagerState(TypedDict):
    """The steps whose checkpoints pruning spares, by reason, and the best held-out loss."""

    kept: dict[str, int]
    best_loss: float | None


class Checkpoint(TypedDict):
    """All that a run needs to go on exactly as it would have."""

    updater: StepState
    clock: ClockState
    cursor: int
    guard: dict[str, Any]
    saver: ManagerState
    random: list[dict[str, Any]]  # of each process
