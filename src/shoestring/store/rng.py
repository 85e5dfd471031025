"""The state of every generator that a model or a data loader is likely to draw from."""

import random
from typing import Any

import numpy as np
import torch


def rng_states(device: torch.device) -> dict[str, Any]:
    """Return the states of the generators of Python, NumPy and torch, for a checkpoint."""
    version, words, spare = random.getstate()
    numpy_state = np.random.get_state(legacy=True)
    assert isinstance(numpy_state, tuple)
    name, numpy_words, *position = numpy_state
    states = {
        "python": [version, torch.tensor(words), spare],
        "numpy": [name, torch.tensor(numpy_words.astype(np.int64)), *position],
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_rng_states(states: dict[str, Any], device: torch.device) -> None:
    """Restore the generators from what `rng_states` returned, perhaps on another device."""
    version, words, spare = states["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    name, words, place, has_spare, spare = states["numpy"]
    np.random.set_state((name, words.numpy().astype(np.uint32), place, has_spare, spare))
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)
