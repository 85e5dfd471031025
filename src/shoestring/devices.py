"""All that is particular to a kind of device. No other module names CUDA or MPS."""

import math
import os
import shutil
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


class Backend:
    """The CPU, and whatever the accelerators do not do differently."""

    name = "cpu"  # in the `device` setting
    type = "cpu"  # torch's name, which differs on a simulated device
    shares_host_memory = True
    can_be_distributed = True
    widest_float = torch.float64
    logits_per_chunk = 2**20  # to fit the cache
    peak_size = 1024  # of matrices whose product is as fast as any
    typical_flops = 1e11  # per second, for budgets that take no probe
    compile_gain = 1.25

    @property
    def module(self) -> ModuleType:
        return torch.get_device_module(self.type)

    def devices(self) -> dict[str, torch.device]:
        """Those that torch finds, by their settings. Some may not work: see `fault`."""
        return {self.name: torch.device(self.type)}

    def why_none(self) -> str | None:
        """If the machine seems to have one that torch does not find."""
        return None

    def fault(self, device: torch.device) -> str | None:
        """Only running something shows an old driver, or a card that torch has no code for."""
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            try:
                ones = torch.ones(8, 8, device=device)
                (ones @ ones).sum().item()
            except (RuntimeError, AssertionError) as error:
                reasons = (str(each).strip() for each in (error, *(w.message for w in heard)))
                return " ".join(reason.partition("\n")[0] for reason in reasons)[:500]
        return None

    def select(self, device: torch.device) -> None:
        """Make it this process's default."""

    def describe(self, device: torch.device) -> str:
        threads = torch.get_num_threads()
        return f"cpu ({threads} thread{'' if threads == 1 else 's'})"

    def best_precision(self) -> str:
        """Where bfloat16 is only emulated, it is about three times slower than float32."""
        capabilities = torch.cpu.get_capabilities()
        return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "fp32"

    def total_memory(self, device: torch.device) -> float:
        return host_memory()

    def free_memory(self, device: torch.device) -> float:
        """The most that this process could hold, with what it holds already."""
        return self.total_memory(device)

    def empty_cache(self) -> None:
        """Give back the memory that no tensor uses."""

    def transfer(self, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.to(device)

    def attention_kernels(self, shapes_repeat: bool) -> AbstractContextManager[object]:
        return nullcontext()

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, dynamic=False, fullgraph=True)

    def collectives(self) -> str | None:
        """The torch.distributed backend for its tensors, if gloo is not the best at hand."""
        return None


class MPS(Backend):
    name = type = "mps"
    can_be_distributed = False
    widest_float = torch.float32
    logits_per_chunk = 2**26
    peak_size = 2048
    typical_flops = 1e12
    compile_gain = 1.0

    def devices(self) -> dict[str, torch.device]:
        return super().devices() if self.module.is_available() else {}

    def describe(self, device: torch.device) -> str:
        return self.name

    def best_precision(self) -> str:
        return "fp32"

    def free_memory(self, device: torch.device) -> float:
        return self.module.recommended_max_memory()

    def empty_cache(self) -> None:
        self.module.empty_cache()


class CUDA(Backend):
    name = type = "cuda"
    shares_host_memory = False
    logits_per_chunk = 2**28
    peak_size = 8192
    typical_flops = 2e13
    compile_gain = 1.9

    def devices(self) -> dict[str, torch.device]:
        indices = range(self.module.device_count())
        return {f"{self.name}:{index}": torch.device(self.type, index) for index in indices}

    def why_none(self) -> str | None:
        if torch.version.cuda is None and shutil.which("nvidia-smi"):
            return f"torch {torch.__version__} was built without CUDA. Install a build with it."
        return None

    def select(self, device: torch.device) -> None:
        self.module.set_device(device)

    def describe(self, device: torch.device) -> str:
        return self.module.get_device_name(device)

    def best_precision(self) -> str:
        return "bf16" if self.module.is_bf16_supported(including_emulation=False) else "fp16"

    def total_memory(self, device: torch.device) -> float:
        return self.module.mem_get_info(device)[1]

    def free_memory(self, device: torch.device) -> float:
        return self.module.mem_get_info(device)[0] + self.module.memory_reserved(device)

    def empty_cache(self) -> None:
        self.module.empty_cache()

    def transfer(self, tensor: Tensor, device: torch.device) -> Tensor:
        """From pinned memory, so that the host need not wait."""
        return (tensor.pin_memory() if tensor.is_cpu else tensor).to(device, non_blocking=True)

    def attention_kernels(self, shapes_repeat: bool) -> AbstractContextManager[object]:
        """cuDNN's is the fastest, but it takes long to plan for each new shape."""
        others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        return nullcontext() if shapes_repeat else sdpa_kernel(others)

    def collectives(self) -> str | None:
        has_nccl = self.module.is_available() and torch.distributed.is_nccl_available()
        return "nccl" if has_nccl else None  # Windows has none


BACKENDS: dict[str, Backend] = {"cuda": CUDA(), "mps": MPS(), "cpu": Backend()}  # best first


def backend_of(device: torch.device) -> Backend:
    return next((each for each in BACKENDS.values() if each.type == device.type), BACKENDS["cpu"])


def distributed_backend() -> str:
    """For `init_process_group`. Numbers on the host always go through gloo."""
    own = [f"{each.type}:{name}" for each in BACKENDS.values() if (name := each.collectives())]
    return ",".join(["cpu:gloo", *own]) if own else "gloo"


def host_memory() -> float:
    """The machine's, or less under a container's limit or `ulimit -v`."""
    if sys.platform == "win32":
        return math.inf  # it does not overcommit, so an allocation fails at once
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(cap)
    with suppress(OSError, ValueError):  # no such file, or "max"
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text(encoding="ascii")))
    return min(limits)
