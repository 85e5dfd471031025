"""Building the kernels with the machine's C compiler, which takes seconds, and calling them."""

import ctypes
import logging
import os
import platform
import shlex
import struct
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from shoestring.utils.files import cache_root, file_sha256, fingerprint

log = logging.getLogger(__name__)
_say_once = cache(log.info)  # each precision has a library of its own

_HERE = Path(__file__).parent
_FLAGS = (
    "-O3 -shared -fPIC -pthread -fno-math-errno -fno-trapping-math -fno-signed-zeros "
    "-fassociative-math -ffp-contract=fast"
)
_THREADS = ("-fopenmp", "-fopenmp-simd")  # the second is for a compiler without OpenMP
# Not -march=native: machines that share a cache folder may have different processors.
_VECTORS = {"AVX2": "-mavx2 -mfma", "AVX512": "-march=skylake-avx512 -mprefer-vector-width=512"}
_ELEMENTS = {torch.float32: "", torch.bfloat16: "-DBFLOAT16"}
_BUILDING = {dtype: threading.Lock() for dtype in _ELEMENTS}
_FEWEST_TOKENS = 32  # for each thread, to repay packing a weight
_MOST_WEIGHTS = 2**21  # in a matrix, of which each thread keeps a copy and a gradient

Array = tuple[Tensor | None, torch.dtype, Sequence[int]]  # with the type and shape that C expects
Field = Array | int | float


def serve(x: Tensor) -> bool:
    """Are there kernels for this tensor? `torch.compile` is left to make its own."""
    if torch.compiler.is_compiling() or not x.is_cpu or not x.numel():
        return False
    return available(x.dtype)


def available(dtype: torch.dtype) -> bool:
    if os.environ.get("SHOESTRING_KERNELS") == "0" or dtype not in _ELEMENTS:
        return False
    with _BUILDING[dtype]:
        return _library(dtype) is not None


def start_building(dtype: torch.dtype) -> None:
    """In the background: those for training in `dtype`, and those for scoring."""
    for each in {dtype, torch.float32}:
        threading.Thread(target=available, args=[each], name="kernels").start()


def product_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def serve_product(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Is x·weightᵀ better done by a kernel, along with its neighbours, than by torch?"""
    return (
        serve(x)
        and x.numel() >= _FEWEST_TOKENS * torch.get_num_threads() * x.shape[-1]
        and weight.dtype == torch.float32
        and weight.numel() <= _MOST_WEIGHTS
        and available(dtype := dtype or product_dtype(x))
        and not _has_matrix_unit(dtype)
    )


@cache
def _has_matrix_unit(dtype: torch.dtype) -> bool:
    """Intel's and Apple's, which torch uses and the kernels do not."""
    has_amx = dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16")
    return bool(has_amx) or (platform.system(), platform.machine()) == ("Darwin", "arm64")


def call(name: str, dtype: torch.dtype, *job: Field) -> None:
    """`dtype` is that of an Element. `job` gives the fields of the kernel's structure, in order."""
    if not available(dtype) or (library := _library(dtype)) is None:
        raise TypeError(f"There are no kernels for {dtype}.")
    values = [_address(*field) if isinstance(field, tuple) else field for field in job]
    layout = "".join("d" if isinstance(value, float) else "q" for value in values)
    fields = struct.pack(layout, *values)
    if not library.run(getattr(library, name), fields, torch.get_num_threads()):
        raise MemoryError(f"Out of memory in the kernel {name}.")


def per_thread(like: Tensor | None, zeroed: bool = True) -> Tensor | None:
    """Room for each thread's part of a gradient."""
    if like is None:
        return None
    new = like.new_zeros if zeroed else like.new_empty
    return new(torch.get_num_threads(), *like.shape, dtype=torch.float32)


def summed(parts: Tensor | None) -> Tensor | None:
    return None if parts is None else parts[0] if len(parts) == 1 else parts.sum(dim=0)


def require_among(ids: Tensor, rows: int) -> None:
    lowest, highest = ids.aminmax()
    if lowest < 0 or highest >= rows:
        raise IndexError(f"An id is not among the {rows} rows of its table.")


def _address(tensor: Tensor | None, dtype: torch.dtype, shape: Sequence[int]) -> int:
    """Where the tensor begins, provided that it is the array that C will take it for."""
    if tensor is None:
        return 0
    if tensor.dtype != dtype or not tensor.is_cpu:
        raise TypeError(f"A kernel needs {dtype} on cpu, not {tensor.dtype} on {tensor.device}.")
    if tensor.shape != shape or not tensor.is_contiguous():
        raise ValueError(
            f"A kernel needs a contiguous tensor of shape {[*shape]}, not one of shape "
            f"{[*tensor.shape]} with strides {[*tensor.stride()]}."
        )
    return tensor.data_ptr()


def _processor_flags(dtype: torch.dtype) -> str:
    kind = torch.backends.cpu.get_cpu_capability()
    has_bfloat16 = kind == "AVX512" and torch.cpu.get_capabilities().get("avx512_bf16")
    native = "-DNATIVE_BFLOAT16" if has_bfloat16 and dtype == torch.bfloat16 else ""
    return f"{_VECTORS.get(kind, '')} {native}"


@cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | None:
    compiler = os.environ.get("CC") or "cc"
    command = f"{compiler} {_FLAGS} {_processor_flags(dtype)} {_ELEMENTS[dtype]}"
    sources = [path.read_text(encoding="utf-8") for path in sorted(_HERE.glob("*.[ch]"))]
    key = fingerprint(command, sources, platform.machine(), platform.libc_ver())
    folder = cache_root() / "kernels"
    with suppress(OSError):
        for path in folder.glob(f"{key}-*.so"):
            if path.name == _name(key, path):  # the loader would crash on a damaged one
                return ctypes.CDLL(str(path))
            log.warning(f"{path} is damaged, so the kernels are built again.")
            path.unlink()
    for place, threads in product((folder, None), _THREADS):  # the cache may be read-only or full
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            return _build([*shlex.split(command), threads], key, place)
    _say_once("Found no C compiler, so this runs more slowly. Install gcc or clang, or set CC.")
    return None


def _name(key: str, library: Path) -> str:
    return f"{key}-{file_sha256(library)[:24]}.so"


def _build(command: list[str], key: str, folder: Path | None) -> ctypes.CDLL:
    """Without a `folder` to keep it in, the library lasts as long as the process."""
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, f"{key}.so")
        words = [*command, *map(str, sorted(_HERE.glob("*.c"))), "-o", str(built), "-lm"]
        subprocess.run(words, check=True, capture_output=True, stdin=subprocess.DEVNULL)
        return ctypes.CDLL(str(built.replace(folder / _name(key, built)) if folder else built))
