"""What a checkpoint holds. The keys are a stored format: see docs/formats.md."""

from typing import Any, Protocol, TypedDict, runtime_checkable

from torch import Tensor

from shoestring.budget.clock import ClockState


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


class OptimizersState(TypedDict):
    weights: dict[str, Tensor]
    optimizer: dict[str, Any]  # by the name of each weight
    optimizer_groups: list[list[Any]]  # of each optimizer, in each process that has its own
    lookahead: dict[str, Any]


class AverageState(TypedDict):
    count: int
    means: dict[str, Tensor]


class MethodsState(TypedDict, total=False):
    average: AverageState
    grown: int  # the depth that stacking has reached
    policy: object
    selector: object
    proxy_seconds: float
    stage: int  # of a run that distils
    teachers: list[dict[str, Tensor]]


class StepState(OptimizersState):
    loss_scale: dict[str, float]
    methods: MethodsState


class ManagerState(TypedDict):
    kept: dict[str, int]
    best_loss: float | None


class Checkpoint(TypedDict):
    updater: StepState
    clock: ClockState
    cursor: int
    guard: dict[str, Any]
    saver: ManagerState
    random: list[dict[str, Any]]  # of each process
