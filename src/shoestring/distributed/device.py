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
    device: torch.device
    precision: str
    group: ProcessGroup = SINGLE_PROCESS

    @classmethod
    def choose(cls, settings: Settings, group: ProcessGroup = SINGLE_PROCESS) -> "Hardware":
        device = _choose_device(settings.device, group)
        backend, precision = backend_of(device), settings.precision
        backend.select(device)
        return cls(device, backend.best_precision() if precision == "auto" else precision, group)

    @property
    def backend(self) -> Backend:
        return backend_of(self.device)

    @property
    def is_accelerator(self) -> bool:
        return self.device.type != "cpu"

    @property
    def setting(self) -> str:
        """The value of `device` that names it."""
        return str(self.device).replace(self.backend.type, self.backend.name)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def __str__(self) -> str:
        count = f"{self.group.world_size} × " if self.group.world_size > 1 else ""
        return f"{count}{self.backend.describe(self.device)}, {self.precision}"

    def free_memory(self) -> float:
        return self.backend.free_memory(self.device)

    def autocast(self) -> AbstractContextManager[Any]:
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
        """Until the device has finished what it was given."""
        if self.is_accelerator:
            self.backend.module.synchronize()

    def now(self) -> float:
        self.synchronize()
        return time.perf_counter()

    @contextmanager
    def fork_rng(self) -> Iterator[None]:
        """Whatever is drawn inside leaves training's generators as they were."""
        devices = [self.device] if self.is_accelerator else []
        with torch.random.fork_rng(devices, device_type=self.device.type):
            yield

    def time(self, work: Callable[[], object], most: int, seconds: float = math.inf) -> list[float]:
        """Repeat it twice at least, and up to `most` times or for about that long."""
        times: list[float] = []
        while len(times) < 2 or (sum(times) < seconds and len(times) < most):
            start = self.now()
            work()
            times.append(self.now() - start)
        return times

    def peak_flops(self) -> float:
        """The best rate of a few large matrix products."""
        size = self.backend.peak_size
        matrix = torch.full((size, size), 0.5, dtype=self.dtype, device=self.device)
        return 2 * size**3 / min(self.time(lambda: torch.mm(matrix, matrix), 100, 0.2))


def _choose_device(name: str, group: ProcessGroup) -> torch.device:
    """`auto` takes the best that works, and says why it passed over a better one."""
    if name != "auto":
        return _working_device(name, group)
    for backend in BACKENDS.values():
        if backend.devices() and group.world_size > 1:  # all must choose alike, so no fall-back
            return _working_device(backend.name, group)
        for device in [*backend.devices().values()][:1]:
            if not (fault := backend.fault(device)):
                return device
            _warn_once(f"The GPU cannot be used, so this runs on the CPU. {fault}")
        if reason := backend.why_none():
            _warn_once(f"This runs on the CPU, since {reason}")
    return torch.device("cpu")


def _working_device(name: str, group: ProcessGroup) -> torch.device:
    found = {key: device for each in BACKENDS.values() for key, device in each.devices().items()}
    backend, wanted = BACKENDS[name.partition(":")[0]], name
    if group.world_size > 1:  # each takes its own GPU
        wanted = backend.name if backend.can_be_distributed else "cpu"
        name = f"{name}, for process {group.rank}"
    if wanted not in found and ":" not in wanted:
        wanted += f":{os.environ.get('LOCAL_RANK', 0) if group.world_size > 1 else 0}"
    if wanted not in found:
        reason = f": {why}" if (why := backend.why_none()) else "."
        raise InputError(f"Setting device={name}: torch finds only {', '.join(found)} here{reason}")
    if fault := backend.fault(found[wanted]):
        raise InputError(f"The device {name} cannot be used. Mend it, or set device=cpu. {fault}")
    return found[wanted]
