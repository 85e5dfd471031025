"""The device, the precision that suits it, and timing on it."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from shoestring.devices import BACKENDS, Backend, backend_of
from shoestring.distributed.group import SINGLE_PROCESS, ProcessGroup
from shoestring.errors import InputError
from shoestring.settings.schema import Settings

log = logging.getLogger(__name__)
_warn_once = cache(log.warning)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    """Where a run computes: this process's device, the precision, and the process group."""

    device: torch.device
    precision: str
    group: ProcessGroup = SINGLE_PROCESS

    @classmethod
    def choose(cls, settings: Settings, group: ProcessGroup = SINGLE_PROCESS) -> "Hardware":
        """Return the hardware that the settings ask for, and make its device the default."""
        device = _choose_device(settings.device, group)
        backend = backend_of(device)
        backend.select(device)
        if settings.precision == "auto":
            return cls(device, backend.best_precision(), group)
        return cls(device, settings.precision, group)

    @property
    def backend(self) -> Backend:
        return backend_of(self.device)

    @property
    def is_accelerator(self) -> bool:
        return self.device.type != "cpu"

    @property
    def setting(self) -> str:
        """Return the value of the `device` setting that names this device."""
        return str(self.device).replace(self.backend.type, self.backend.name)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def __str__(self) -> str:
        one = f"{self.backend.describe(self.device)}, {self.precision}"
        if self.group.world_size == 1:
            return one
        return f"{self.group.world_size} × {one}"

    def free_memory(self) -> float:
        """Return the most bytes that this process could hold on the device."""
        return self.backend.free_memory(self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context in which products are worked out in the run's precision."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.precision != "fp32")

    def move(self, batch: Any) -> Any:
        """Put every tensor of a nested batch on the device."""
        if not self.is_accelerator:
            return batch
        if isinstance(batch, torch.Tensor):
            return self.backend.transfer(batch, self.device)
        if hasattr(batch, "to"):
            return batch.to(self.device)
        if isinstance(batch, Mapping):
            return {key: self.move(value) for key, value in batch.items()}
        if isinstance(batch, tuple | list):
            rebuild = getattr(batch, "_make", type(batch))  # a named tuple has _make
            return rebuild(self.move(part) for part in batch)
        return batch

    def synchronize(self) -> None:
        """Wait until the device has finished what it was given."""
        if self.is_accelerator:
            self.backend.module.synchronize()

    def now(self) -> float:
        """Wait for the device, and then return the time in seconds."""
        self.synchronize()
        return time.perf_counter()

    @contextmanager
    def fork_rng(self) -> Iterator[None]:
        """Restore the random generators afterwards, so that draws inside do not affect training."""
        devices = [self.device] if self.is_accelerator else []
        with torch.random.fork_rng(devices, device_type=self.device.type):
            yield

    def time(self, work: Callable[[], object], most: int, seconds: float = math.inf) -> list[float]:
        """Return the seconds of each call of `work`: at least 2, up to `most` or `seconds`."""
        times: list[float] = []
        while len(times) < 2 or (sum(times) < seconds and len(times) < most):
            start = self.now()
            work()
            times.append(self.now() - start)
        return times

    def peak_flops(self) -> float:
        """Measure the device's FLOPs per second, as the best of a few large matrix products."""
        size = self.backend.peak_size
        matrix = torch.full((size, size), 0.5, dtype=self.dtype, device=self.device)
        times = self.time(lambda: torch.mm(matrix, matrix), most=100, seconds=0.2)
        return 2 * size**3 / min(times)


def _choose_device(name: str, group: ProcessGroup) -> torch.device:
    """Return the named device. `auto` takes the best that works, and says why not a better one."""
    if name != "auto":
        return _require_device(name, group)
    for backend in BACKENDS.values():
        devices = list(backend.devices().values())
        if devices and group.world_size > 1:  # all must choose alike, so no fall-back
            return _require_device(backend.name, group)
        if devices:
            fault = backend.fault(devices[0])
            if not fault:
                return devices[0]
            _warn_once(f"The GPU cannot be used, so this runs on the CPU. {fault}")
        if reason := backend.why_none():
            _warn_once(f"This runs on the CPU, since {reason}")
    return torch.device("cpu")


def _require_device(name: str, group: ProcessGroup) -> torch.device:
    """Return this process's device of that name, or refuse one that is missing or broken."""
    found = {key: device for each in BACKENDS.values() for key, device in each.devices().items()}
    backend = BACKENDS[name.partition(":")[0]]
    wanted = name
    index = "0"
    if group.world_size > 1:  # each takes its own GPU
        wanted = backend.name if backend.can_be_distributed else "cpu"
        index = os.environ.get("LOCAL_RANK", "0")
        name = f"{name}, for process {group.rank}"
    if wanted not in found and ":" not in wanted:
        wanted = f"{wanted}:{index}"
    if wanted not in found:
        problem = f"Setting device={name}: torch finds only {', '.join(found)} here"
        if reason := backend.why_none():
            raise InputError(f"{problem}: {reason}")
        raise InputError(f"{problem}.")
    if fault := backend.fault(found[wanted]):
        raise InputError(f"The device {name} cannot be used. Mend it, or set device=cpu. {fault}")
    return found[wanted]
