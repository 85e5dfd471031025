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

from shoestring.utils.global_state import fit_threads_to_cores

_LONGEST_FAULT = 500  # characters


class Backend:
    """The CPU, and whatever the accelerators do not do differently."""

    name = "cpu"  # in the `device` setting
    type = "cpu"  # torch's name, which differs on a simulated device
    shares_host_memory = True
    can_be_distributed = True
    widest_float = torch.float64
    stores_scores = False  # of attention, for the backward pass
    logits_per_chunk = 2**20  # to fit the cache
    peak_size = 1024  # of matrices whose product is as fast as any
    typical_flops = 1e11  # per second, for budgets that take no probe
    compile_gain = 1.25

    @property
    def module(self) -> ModuleType:
        """Return torch's functions for this kind of device, such as `torch.cuda`."""
        return torch.get_device_module(self.type)

    def devices(self) -> dict[str, torch.device]:
        """Return the devices that torch finds, by their value of the `device` setting."""
        return {self.name: torch.device(self.type)}

    def why_none(self) -> str | None:
        """Return the reason, if the machine seems to have a device that torch does not find."""
        return None

    def fault(self, device: torch.device) -> str | None:
        """Return why the device does not work, or None if it does.

        Only running something shows an old driver, or a card that torch has no code for.
        """
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                ones = torch.ones(8, 8, device=device)
                (ones @ ones).sum().item()
            except (RuntimeError, AssertionError) as error:
                reasons = [error, *(warning.message for warning in caught)]
                first_lines = (str(reason).strip().partition("\n")[0] for reason in reasons)
                return " ".join(first_lines)[:_LONGEST_FAULT]
        return None

    def select(self, device: torch.device) -> None:
        """Make the device this process's default."""
        fit_threads_to_cores()

    def describe(self, device: torch.device) -> str:
        """Return the device's name as a user knows it, such as "cpu (4 threads)"."""
        threads = torch.get_num_threads()
        if threads == 1:
            return "cpu (1 thread)"
        return f"cpu ({threads} threads)"

    def best_precision(self) -> str:
        """Return the precision that trains fastest. Emulated bfloat16 is three times slower."""
        capabilities = torch.cpu.get_capabilities()
        if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"):
            return "bf16"
        return "fp32"

    def total_memory(self, device: torch.device) -> float:
        """Return the size of the device's memory, in bytes."""
        return host_memory()

    def free_memory(self, device: torch.device) -> float:
        """Return the most bytes that this process could hold, with those that it holds already."""
        return self.total_memory(device)

    def empty_cache(self) -> None:
        """Give back the memory that no tensor uses."""

    def transfer(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Return the tensor on the device."""
        return tensor.to(device)

    def attention_kernels(self, shapes_repeat: bool) -> AbstractContextManager[object]:
        """Return a context in which attention uses the kernels that suit the batches' shapes."""
        return nullcontext()

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compile a function as one graph, for fixed shapes."""
        return torch.compile(function, dynamic=False, fullgraph=True)

    def collectives(self) -> str | None:
        """Return the torch.distributed backend for this device's tensors, or None for gloo."""
        return None


class MPS(Backend):
    """Apple's GPUs, which share the host's memory."""

    name = type = "mps"
    can_be_distributed = False
    widest_float = torch.float32
    stores_scores = True
    logits_per_chunk = 2**26
    peak_size = 2048
    typical_flops = 1e12
    compile_gain = 1.0

    def devices(self) -> dict[str, torch.device]:
        if not self.module.is_available():
            return {}
        return super().devices()

    def describe(self, device: torch.device) -> str:
        return self.name

    def best_precision(self) -> str:
        return "fp32"

    def free_memory(self, device: torch.device) -> float:
        return self.module.recommended_max_memory()

    def empty_cache(self) -> None:
        self.module.empty_cache()


class CUDA(Backend):
    """NVIDIA's GPUs."""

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
        if self.module.is_bf16_supported(including_emulation=False):
            return "bf16"
        return "fp16"

    def total_memory(self, device: torch.device) -> float:
        return self.module.mem_get_info(device)[1]

    def free_memory(self, device: torch.device) -> float:
        return self.module.mem_get_info(device)[0] + self.module.memory_reserved(device)

    def empty_cache(self) -> None:
        self.module.empty_cache()

    def transfer(self, tensor: Tensor, device: torch.device) -> Tensor:
        if tensor.is_cpu:
            tensor = tensor.pin_memory()  # so that the host need not wait for the copy
        return tensor.to(device, non_blocking=True)

    def attention_kernels(self, shapes_repeat: bool) -> AbstractContextManager[object]:
        if shapes_repeat:
            return nullcontext()
        # Leave out cuDNN's kernel. It is the fastest, but takes long to plan for each new shape.
        return sdpa_kernel(
            [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        )

    def collectives(self) -> str | None:
        if self.module.is_available() and torch.distributed.is_nccl_available():
            return "nccl"
        return None  # as on Windows


BACKENDS: dict[str, Backend] = {"cuda": CUDA(), "mps": MPS(), "cpu": Backend()}  # best first


def backend_of(device: torch.device) -> Backend:
    """Return the backend for a device's kind, or the CPU's for an unknown kind."""
    for backend in BACKENDS.values():
        if backend.type == device.type:
            return backend
    return BACKENDS["cpu"]


def distributed_backend() -> str:
    """Return the `backend` for `init_process_group`. Numbers on the host always go through gloo."""
    own = [f"{each.type}:{each.collectives()}" for each in BACKENDS.values() if each.collectives()]
    if not own:
        return "gloo"
    return ",".join(["cpu:gloo", *own])


def host_memory() -> float:
    """Return the machine's memory in bytes, or less under a container's limit or `ulimit -v`."""
    if sys.platform == "win32":
        return math.inf  # it does not overcommit, so an allocation fails at once
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        limits.append(address_space)
    with suppress(OSError, ValueError):  # no such file, or "max"
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text(encoding="ascii")))
    return min(limits)
