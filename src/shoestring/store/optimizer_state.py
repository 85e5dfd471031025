"""All that an optimizer keeps, as plain data: per weight, per group, and on the object itself.

Torch's own `state_dict` leaves the attributes out, and loading it casts every tensor to the type
of its weight. Optimizers from other packages depend on both.
"""

import logging
import re
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from shoestring.errors import InputError

log = logging.getLogger(__name__)
_warn_once = cache(log.warning)

_STORED_SEPARATELY = re.compile(r"params|state|param_groups|defaults|_optimizer_\w+_hooks")
_FIXED = (Enum, torch.dtype, torch.device)  # a fresh optimizer has these already


class OptimizerState:
    def __init__(self, optimizer: Optimizer, names: Mapping[Tensor, str]) -> None:
        self._optimizer, self._names = optimizer, names
        self._weights = {name: weight for weight, name in names.items()}
        self._package = type(optimizer).__module__.partition(".")[0]

    def per_weight(self) -> dict[str, Any]:
        return {
            self._names[weight]: self._encode(state)
            for weight, state in self._optimizer.state.items()
            if weight in self._names and state
        }

    def shared(self) -> dict[str, Any]:
        optimizer = self._optimizer
        groups = [self._variables(group) for group in optimizer.param_groups]
        loose = {key: value for key, value in optimizer.state.items() if key not in self._names}
        return {
            "groups": groups,
            "state": self._encode(loose),
            "attributes": self._variables(vars(optimizer)),
        }

    def load_per_weight(
        self, states: Mapping[str, Any], place: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        """`place(weight, tensor)` puts a tensor where its weight is."""
        self._optimizer.state.clear()
        for group in self._optimizer.param_groups:
            for weight in (w for w in group["params"] if self._names[w] in states):
                state = self._decode(states[self._names[weight]], partial(place, weight))
                is_on_device = group.get("fused") or group.get("capturable")
                if torch.is_tensor(state.get("step")) and not is_on_device:
                    state["step"] = state["step"].cpu()
                self._optimizer.state[weight] = state

    def load_shared(self, shared: Mapping[str, Any], device: torch.device) -> None:
        optimizer, decoded = self._optimizer, self._decode(shared, lambda t: t.to(device))
        for group, stored in zip(optimizer.param_groups, decoded["groups"], strict=True):
            group.update(stored)
        optimizer.state.update(decoded["state"])
        for name, value in decoded["attributes"].items():
            if isinstance(inner := getattr(optimizer, name, None), Optimizer):
                wrapped = OptimizerState(inner, self._names)
                wrapped.load_per_weight(value["per_weight"], lambda _, tensor: tensor.to(device))
                wrapped.load_shared(value["shared"], device)
            elif isinstance(inner, defaultdict):
                inner.clear()
                inner.update(value)
            else:
                vars(optimizer)[name] = value

    def _variables(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: self._encode(value)
            for name, value in values.items()
            if not (
                _STORED_SEPARATELY.fullmatch(name) or callable(value) or isinstance(value, _FIXED)
            )
        }

    def _encode(self, value: Any) -> Any:
        """As JSON and tensors. Whatever JSON would confuse is tagged with its kind."""
        kind = type(value)
        if isinstance(value, Tensor):
            name = self._names.get(value)
            return value.detach() if name is None else {"$weight": name}
        if isinstance(value, np.ndarray | np.generic):
            return {"$numpy": torch.tensor(value)}
        if isinstance(value, bool | int | float | str | None):
            return value
        if isinstance(value, list):
            return [*map(self._encode, value)]
        if isinstance(value, tuple | set):
            return {"$set" if kind is set else "$tuple": [*map(self._encode, value)]}
        if isinstance(value, deque):
            return {"$deque": [self._encode([*value]), value.maxlen]}
        if isinstance(value, dict):
            if all(isinstance(key, str) for key in value):
                return {key: self._encode(inner) for key, inner in value.items()}
            return {"$items": [[*map(self._encode, item)] for item in value.items()]}
        if isinstance(value, torch.Generator):
            return {"$generator": [str(value.device), value.get_state()]}
        if isinstance(value, Optimizer):
            inner = OptimizerState(value, self._names)
            return {"$optimizer": {"per_weight": inner.per_weight(), "shared": inner.shared()}}
        if self._is_own(kind.__module__) and hasattr(value, "__dict__"):
            return {"$object": [kind.__module__, kind.__name__, self._encode(vars(value))]}
        _warn_once(
            f"{type(self._optimizer).__name__} keeps a {kind.__name__}, which a checkpoint cannot "
            "hold without a pickle. A resumed run may differ from an unbroken one."
        )
        return {"$unknown": None}

    def _decode(self, value: Any, place: Callable[[Tensor], Tensor]) -> Any:
        def decode(inner: Any) -> Any:
            return self._decode(inner, place)

        match value:
            case Tensor():
                return place(value)
            case list():
                return [*map(decode, value)]
            case {"$weight": name}:
                return self._weights[name]
            case {"$numpy": tensor}:
                return tensor.numpy()[()]
            case {"$tuple": items}:
                return tuple(decode(items))
            case {"$set": items}:
                return set(decode(items))
            case {"$deque": [items, longest]}:
                return deque(decode(items), longest)
            case {"$items": items}:
                return dict(decode(items))
            case {"$generator": [device, state]}:
                return torch.Generator(device).set_state(state)
            case {"$optimizer": encoded}:
                return encoded  # it is loaded in place
            case {"$object": [module, name, variables]}:
                return self._object(module, name, decode(variables))
            case dict():
                return {k: decode(v) for k, v in value.items() if not _is_unknown(v)}
        return value

    def _object(self, module: str, name: str, variables: Mapping[str, Any]) -> object:
        """A helper of the optimizer's, such as a preconditioner. None of its code is run."""
        kind = getattr(sys.modules.get(module), name, None)
        if not isinstance(kind, type) or not self._is_own(kind.__module__):
            raise InputError(
                f"The checkpoint holds a {module}.{name}, which the optimizer's package lacks. "
                "Install the version that the run began with."
            )
        helper: object = object.__new__(kind)
        vars(helper).update(variables)
        return helper

    def _is_own(self, module: str) -> bool:
        return module.partition(".")[0] == self._package != "torch"


def _is_unknown(value: Any) -> bool:
    return isinstance(value, dict) and "$unknown" in value
