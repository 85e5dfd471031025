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
    """Reads and restores one optimizer's state. Weights go by their `names`."""

    def __init__(self, optimizer: Optimizer, names: Mapping[Tensor, str]) -> None:
        self._optimizer = optimizer
        self._names = names
        self._weights = {name: weight for weight, name in names.items()}
        self._package = type(optimizer).__module__.partition(".")[0]

    def per_weight(self) -> dict[str, Any]:
        """Return the state that the optimizer keeps for each weight, by the weight's name."""
        return {
            self._names[weight]: self._encode(state)
            for weight, state in self._optimizer.state.items()
            if weight in self._names and state
        }

    def shared(self) -> dict[str, Any]:
        """Return the state that belongs to no one weight."""
        optimizer = self._optimizer
        loose = {key: value for key, value in optimizer.state.items() if key not in self._names}
        return {
            "groups": [self._encode_variables(group) for group in optimizer.param_groups],
            "state": self._encode(loose),
            "attributes": self._encode_variables(vars(optimizer)),
        }

    def load_per_weight(
        self, states: Mapping[str, Any], place: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        """Restore what `per_weight` returned. `place(weight, tensor)` moves a tensor to it."""
        self._optimizer.state.clear()
        for group in self._optimizer.param_groups:
            for weight in group["params"]:
                if self._names[weight] not in states:
                    continue
                state = self._decode(states[self._names[weight]], partial(place, weight))
                is_on_device = group.get("fused") or group.get("capturable")
                if torch.is_tensor(state.get("step")) and not is_on_device:
                    state["step"] = state["step"].cpu()
                self._optimizer.state[weight] = state

    def load_shared(self, shared: Mapping[str, Any], device: torch.device) -> None:
        """Restore what `shared` returned, with its tensors on the device."""
        optimizer = self._optimizer
        decoded = self._decode(shared, lambda tensor: tensor.to(device))
        for group, stored in zip(optimizer.param_groups, decoded["groups"], strict=True):
            group.update(stored)
        optimizer.state.update(decoded["state"])
        for name, value in decoded["attributes"].items():
            inner = getattr(optimizer, name, None)
            if isinstance(inner, Optimizer):
                wrapped = OptimizerState(inner, self._names)
                wrapped.load_per_weight(value["per_weight"], lambda _, tensor: tensor.to(device))
                wrapped.load_shared(value["shared"], device)
            elif isinstance(inner, defaultdict):
                inner.clear()
                inner.update(value)
            else:
                vars(optimizer)[name] = value

    def _encode_variables(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Encode those attributes or group entries that training may have changed."""
        return {
            name: self._encode(value)
            for name, value in values.items()
            if not (
                _STORED_SEPARATELY.fullmatch(name) or callable(value) or isinstance(value, _FIXED)
            )
        }

    def _encode(self, value: Any) -> Any:
        """Return a value as JSON and tensors. What JSON would confuse is tagged with its kind."""
        kind = type(value)
        if isinstance(value, Tensor):
            if value in self._names:
                return {"$weight": self._names[value]}
            return value.detach()
        if isinstance(value, np.ndarray | np.generic):
            return {"$numpy": torch.tensor(value)}
        if isinstance(value, bool | int | float | str | None):
            return value
        if isinstance(value, list):
            return [self._encode(item) for item in value]
        if kind is set:
            return {"$set": self._encode(list(value))}
        if isinstance(value, tuple | set):
            return {"$tuple": self._encode(list(value))}
        if isinstance(value, deque):
            return {"$deque": [self._encode(list(value)), value.maxlen]}
        if isinstance(value, dict):
            if all(isinstance(key, str) for key in value):
                return {key: self._encode(inner) for key, inner in value.items()}
            return {"$items": [self._encode(list(pair)) for pair in value.items()]}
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
        """Return the value that `_encode` was given, with its tensors moved by `place`."""

        def decode(inner: Any) -> Any:
            return self._decode(inner, place)

        match value:
            case Tensor():
                return place(value)
            case list():
                return [decode(item) for item in value]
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
                return self._rebuild_object(module, name, decode(variables))
            case dict():
                return {k: decode(v) for k, v in value.items() if not _is_unknown(v)}
        return value

    def _rebuild_object(self, module: str, name: str, variables: Mapping[str, Any]) -> object:
        """Return an optimizer's helper, such as a preconditioner, and run none of its code."""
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
        """Tell whether a module is part of the optimizer's own package, unless that is torch."""
        package = module.partition(".")[0]
        return package == self._package and package != "torch"


def _is_unknown(value: Any) -> bool:
    """Tell whether an encoded value stands for one that could not be stored."""
    return isinstance(value, dict) and "$unknown" in value
