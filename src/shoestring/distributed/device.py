"""The device, the precision that suits it, and timing on it."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from shoestring.distributed.group import SINGLE_PROCESS, ProcessGroup
from shoestring.errors import InputError
from shoestring.settings.schema import Settings
from shoestring.utils.units import counted

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    group: ProcessGroup = SINGLE_PROCESS

    @classmethod
    def choose(cls, settings: Settings, group: ProcessGroup = SINGLE_PROCESS) -> "Hardware":
        device = _choose_device(settings.device, group)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if settings.precision != "auto":
            return cls(device, settings.precision, group)
        if has_native_bf16(device):
            return cls(device, "bf16", group)
        return cls(device, "fp16" if device.type == "cuda" else "fp32", group)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def __str__(self) -> str:
        count = f"{self.group.world_size} × " if self.group.world_size > 1 else ""
        if self.device.type == "cuda":
            return f"{count}{torch.cuda.get_device_name(self.device)}, {self.precision}"
        if self.device.type == "cpu":
            return f"{count}cpu ({counted(torch.get_num_threads(), 'thread')}), {self.precision}"
        return f"{count}{self.device.type}, {self.precision}"

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.precision != "fp32")

    def move(self, batch: Any) -> Any:
        """Put every tensor of a nested batch on the device."""
        if self.device.type == "cpu":
            return batch
        if isinstance(batch, torch.Tensor) and batch.is_cpu and self.device.type == "cuda":
            return batch.pin_memory().to(self.device, non_blocking=True)  # so the host runs ahead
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
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize()

    def now(self) -> float:
        self.synchronize()
        return time.perf_counter()

    @contextmanager
    def fork_rng(self) -> Iterator[None]:
        """Whatever is drawn inside leaves training's generators as they were."""
        devices = [] if self.device.type == "cpu" else [self.device]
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
        size = {"cpu": 1024, "mps": 2048}.get(self.device.type, 8192)
        matrix = torch.full((size, size), 0.5, dtype=self.dtype, device=self.device)
        return 2 * size**3 / min(self.time(lambda: torch.mm(matrix, matrix), 20, 0.2))


def has_native_bf16(device: torch.device) -> bool:
    """Where bfloat16 is only emulated, it is about three times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return False


def _choose_device(name: str, group: ProcessGroup) -> torch.device:
    found = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    found += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    wanted = {"auto": found[0], "cuda": "cuda:0"}.get(name, name)
    if group.world_size > 1:  # each takes its own GPU, and Apple's cannot be shared
        wanted = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if "cuda" in wanted else "cpu"
        name = f"{name}, for process {group.rank}"
    if wanted not in found:
        raise InputError(f"Setting device={name}: torch finds only {', '.join(found)} here.")
    return torch.device(wanted)
