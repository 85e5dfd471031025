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
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from shoestring.utils.cache_folder import cache_root
from shoestring.utils.hashing import file_sha256, fingerprint

log = logging.getLogger(__name__)
_say_once = cache(log.info)  # each precision has a library of its own
_are_wanted = ContextVar("kernels", default=True)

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
_PARTS_PER_THREAD = 4
_MOST_PARTS = 16  # each has its own copy of a gradient
_FEWEST_TOKENS = 32  # for each thread, to repay packing a weight
# In a matrix, of which each thread keeps a copy and a gradient. Past that in float32, torch wins.
_MOST_WEIGHTS = {torch.float32: 2**19, torch.bfloat16: 2**21}

Array = tuple[Tensor | None, torch.dtype, Sequence[int]]  # with the type and shape that C expects
Field = Array | int | float


def serve(x: Tensor) -> bool:
    """Tell whether there are kernels for this tensor. `torch.compile` is left to make its own."""
    if torch.compiler.is_compiling() or not _are_wanted.get() or not x.is_cpu or not x.numel():
        return False
    return available(x.dtype)


@contextmanager
def without_kernels() -> Iterator[None]:
    """Have this thread use torch's own operations for a while."""
    before = _are_wanted.set(False)
    try:
        yield
    finally:
        _are_wanted.reset(before)


def available(dtype: torch.dtype) -> bool:
    """Tell whether the kernels for a type are allowed and built. The first call builds them."""
    if os.environ.get("SHOESTRING_KERNELS") == "0" or dtype not in _ELEMENTS:
        return False
    with _BUILDING[dtype]:
        return _library(dtype) is not None


def start_building(dtype: torch.dtype) -> None:
    """Build in the background the kernels for training in `dtype`, and those for scoring."""
    for each in {dtype, torch.float32}:
        threading.Thread(target=available, args=[each], name="kernels").start()


def product_dtype(x: Tensor) -> torch.dtype:
    """Return the type that a matrix product with `x` runs in, which autocast may decide."""
    if torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def serve_product(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Tell whether a kernel does x·weightᵀ, along with its neighbours, better than torch."""
    if not serve(x) or x.numel() < _FEWEST_TOKENS * torch.get_num_threads() * x.shape[-1]:
        return False
    dtype = dtype or product_dtype(x)
    if weight.dtype != torch.float32 or weight.numel() > _MOST_WEIGHTS.get(dtype, 0):
        return False
    return available(dtype) and not _has_matrix_unit(dtype)


@cache
def _has_matrix_unit(dtype: torch.dtype) -> bool:
    """Tell whether the processor has Intel's or Apple's matrix unit, which only torch uses."""
    has_amx = dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16")
    return bool(has_amx) or (platform.system(), platform.machine()) == ("Darwin", "arm64")


def count_parts() -> int:
    """Return into how many parts a kernel cuts its work, for the threads to take as they can."""
    threads = torch.get_num_threads()
    if threads == 1:
        return 1
    return max(threads, min(_PARTS_PER_THREAD * threads, _MOST_PARTS))


def call(name: str, dtype: torch.dtype, *job: Field) -> None:
    """Run a kernel on all threads. `job` gives the fields of its C structure, in order.

    `dtype` is the type that the C code calls Element.
    """
    library = _library(dtype) if available(dtype) else None
    if library is None:
        raise TypeError(f"There are no kernels for {dtype}.")
    kernel = getattr(library, name)
    if not library.run(kernel, _pack_fields(job), torch.get_num_threads(), count_parts()):
        raise MemoryError(f"Out of memory in the kernel {name}.")


def _pack_fields(job: Sequence[Field]) -> bytes:
    """Lay fields out as C has them: each is an 8-byte address, double or integer."""
    packed = b""
    for field in job:
        if isinstance(field, tuple):
            packed += struct.pack("q", _find_address(*field))
        elif isinstance(field, float):
            packed += struct.pack("d", field)
        else:
            packed += struct.pack("q", field)
    return packed


def make_contiguous(tensor: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    """Return an optional tensor as one block of memory, and in `dtype` if that is given."""
    if tensor is None:
        return None
    if dtype is not None:
        tensor = tensor.to(dtype)
    return tensor.contiguous()


def allocate_per_part(like: Tensor | None, zeroed: bool = True) -> Tensor | None:
    """Return room for each part's share of the gradient of an optional tensor."""
    if like is None:
        return None
    shape = (count_parts(), *like.shape)
    if zeroed:
        return like.new_zeros(shape, dtype=torch.float32)
    return like.new_empty(shape, dtype=torch.float32)


def sum_over_parts(parts: Tensor | None) -> Tensor | None:
    """Add up the parts' shares of an optional gradient."""
    if parts is None:
        return None
    if len(parts) == 1:
        return parts[0]
    return parts.sum(dim=0)


def require_valid_ids(ids: Tensor, rows: int) -> None:
    """Raise IndexError unless every id names one of so many rows. The kernels do not check."""
    lowest, highest = ids.aminmax()
    if lowest < 0 or highest >= rows:
        raise IndexError(f"An id is not among the {rows} rows of its table.")


def _find_address(tensor: Tensor | None, dtype: torch.dtype, shape: Sequence[int]) -> int:
    """Return where a tensor begins, provided that it is the array that C will take it for."""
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


def _choose_processor_flags(dtype: torch.dtype) -> str:
    """Return the compiler's flags for this processor's vector instructions."""
    kind = torch.backends.cpu.get_cpu_capability()
    has_bfloat16 = kind == "AVX512" and torch.cpu.get_capabilities().get("avx512_bf16")
    native = "-DNATIVE_BFLOAT16" if has_bfloat16 and dtype == torch.bfloat16 else ""
    return f"{_VECTORS.get(kind, '')} {native}"


@cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | None:
    """Return the kernels for a type, from the cache folder or newly built, or else None."""
    compiler = os.environ.get("CC") or "cc"
    command = f"{compiler} {_FLAGS} {_choose_processor_flags(dtype)} {_ELEMENTS[dtype]}"
    sources = [path.read_text(encoding="utf-8") for path in sorted(_HERE.glob("*.[ch]"))]
    key = fingerprint(command, sources, platform.machine(), platform.libc_ver())
    cache_folder = cache_root() / "kernels"
    with suppress(OSError):
        for path in cache_folder.glob(f"{key}-*.so"):
            if path.name == _name_by_content(key, path):  # the loader would crash on a damaged one
                return ctypes.CDLL(str(path))
            log.warning(f"{path} is damaged, so the kernels are built again.")
            path.unlink()
    for folder in (cache_folder, None):  # the cache may be read-only or full
        for threads_flag in _THREADS:
            with suppress(OSError, ValueError, subprocess.SubprocessError):
                return _compile_and_load([*shlex.split(command), threads_flag], key, folder)
    _say_once("Found no C compiler, so this runs more slowly. Install gcc or clang, or set CC.")
    return None


def _name_by_content(key: str, library: Path) -> str:
    """Return a library's name in the cache, which holds its hash so that damage shows."""
    return f"{key}-{file_sha256(library)[:24]}.so"


def _compile_and_load(command: list[str], key: str, folder: Path | None) -> ctypes.CDLL:
    """Build the kernels, and keep them in `folder`. Without one they end with the process."""
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, f"{key}.so")
        sources = [str(path) for path in sorted(_HERE.glob("*.c"))]
        words = [*command, *sources, "-o", str(built), "-lm"]
        subprocess.run(words, check=True, capture_output=True, stdin=subprocess.DEVNULL)
        if folder:
            built = built.replace(folder / _name_by_content(key, built))
        return ctypes.CDLL(str(built))
