"""Run Python on a simulated GPU, which shoestring takes for CUDA or MPS.

    python tests/devices/simulated_gpu.py h100|t4|mps SCRIPT|-m MODULE|-c CODE [ARGUMENT ...]

Any Python that it starts through `subprocess`, as torchrun does, gets one too. A program can read
the counts, or lower the capacity, with `from simulated_kernels import gpu`.
"""

import os
import runpy
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import torch
from simulated_kernels import GPU, gpu, register_kernels, wait
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from shoestring import devices

CARDS = {  # name, GiB and compute capability
    "h100": ("simulated NVIDIA H100 80GB HBM3", 79, (9, 0)),
    "t4": ("simulated Tesla T4", 15, (7, 5)),
    "mps": ("simulated Apple M2", 11, None),
}


class _Simulated(devices.Backend):
    type = "sim"
    peak_size = 128  # the host has to work out these products

    def compile(self, function):
        """Dynamo traces as it is asked to, and the graphs run as they are."""
        with patch("torch.compile", partial(torch.compile, backend=_counting)):
            compiled = super().compile(function)

        def call(*args, **kwargs):
            before = gpu.graph_runs
            result = compiled(*args, **kwargs)
            calls = gpu.compiled_calls if gpu.graph_runs == before + 1 else gpu.eager_calls
            calls[function.__qualname__] += 1
            return result

        return call


def _counting(graph, _inputs, **_options):
    def run(*inputs):
        gpu.graph_runs += 1
        return graph(*inputs)

    gpu.graphs += 1
    return run


class SimulatedMPS(_Simulated, devices.MPS):
    pass


class SimulatedCUDA(_Simulated, devices.CUDA):
    def devices(self):
        """One for each process, though all have the index 0."""
        count = int(os.environ.get("LOCAL_WORLD_SIZE", self.module.device_count()))
        return {f"{self.name}:{index}": torch.device(self.type, 0) for index in range(count)}

    def collectives(self):
        return None


def plug_in(card):
    """Torch keeps the device for good, but one card can take another's place. Counts restart."""
    fresh = GPU(card, CARDS[card][1] * 2**30, gpu.allocated, gpu.allocated)
    vars(gpu).update(vars(fresh))
    if not hasattr(torch, "sim"):
        _setup_privateuseone_for_python_backend("sim", ModuleType("torch.sim"))
        torch.autograd.set_multithreading_enabled(False)
        with warnings.catch_warnings(action="ignore"):  # of each kernel that is overridden
            register_kernels()
    torch.accelerator.empty_cache = lambda: None  # for accelerate: it needs an allocator in C++
    vars(torch.sim).clear()
    vars(torch.sim).update(_device_functions(card), __name__="torch.sim")
    backend = SimulatedMPS() if card == "mps" else SimulatedCUDA()
    for absent in (devices.CUDA(), devices.MPS()):  # though the machine may have one
        absent.devices, absent.why_none, absent.collectives = dict, lambda: None, lambda: None
        devices.BACKENDS[absent.name] = absent
    devices.BACKENDS[backend.name] = backend


def _device_functions(card):
    """What torch asks of any device, and as much of the rest as the real module has."""
    name, _, capability = CARDS[card]
    required = {
        "is_initialized": lambda: True,
        "current_device": lambda: 0,
        "manual_seed_all": gpu.generator.manual_seed,
        "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16],
    }
    optional = {
        "_is_in_bad_fork": lambda: False,
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "set_device": lambda device: None,
        "get_device_name": lambda device=0: name,
        "get_device_capability": lambda device=0: capability,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or card != "t4",
        "manual_seed": gpu.generator.manual_seed,
        "get_rng_state": lambda device=0: gpu.generator.get_state(),
        "set_rng_state": lambda state, device=0: gpu.generator.set_state(state),
        "synchronize": lambda device=0: wait("synchronize"),
        "Stream": lambda *_, **__: torch.cpu.Stream(),
        "Event": lambda **_: torch.cpu.Event(),
        "stream": torch.cpu.stream,
        "current_stream": torch.cpu.current_stream,
        "empty_cache": lambda: None,
        "mem_get_info": lambda device=0: (gpu.capacity - gpu.allocated, gpu.capacity),
        "recommended_max_memory": lambda: gpu.capacity,
        "reset_peak_memory_stats": lambda device=0: setattr(gpu, "peak", gpu.allocated),
    }
    for kind in ("allocated", "reserved"):
        optional[f"memory_{kind}"] = lambda device=0: gpu.allocated
        optional[f"max_memory_{kind}"] = lambda device=0: gpu.peak
    for kind in ("current", "driver"):
        optional[f"{kind}_allocated_memory"] = lambda: gpu.allocated
    real = torch.mps if card == "mps" else torch.cuda
    return required | {key: function for key, function in optional.items() if hasattr(real, key)}


def _pass_on_to_children(card):
    start, here = subprocess.Popen.__init__, Path(__file__).resolve()

    def start_simulated(process, args, *more, **options):
        if isinstance(args, list | tuple) and args[0] == sys.executable:
            words = [*map(str, args)]
            first = next(n for n, w in enumerate(words) if n and (w[0] != "-" or w in ("-m", "-c")))
            if Path(words[first]).name != here.name:
                args = [*words[:first], str(here), card, *words[first:]]
        start(process, args, *more, **options)

    subprocess.Popen.__init__ = start_simulated


def main(card=None, target=None, *words):
    if card not in CARDS or target is None:
        sys.exit(__doc__)
    plug_in(card)
    _pass_on_to_children(card)
    if target == "-m":
        sys.argv[:] = words
        sys.path.insert(0, "")
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    elif target == "-c":
        sys.argv[:] = [target, *words[1:]]
        sys.path.insert(0, "")
        exec(words[0], {"__name__": "__main__"})
    else:
        sys.argv[:] = [target, *words]
        sys.path.insert(0, str(Path(target).resolve().parent))
        runpy.run_path(target, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
