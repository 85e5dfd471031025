"""Building the kernels with the machine's C compiler, which takes seconds, and calling them."""

import ctypes
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from shoestring.utils.files import cache_root, file_sha256, fingerprint

log = logging.getLogger(__name__)
_say_once = cache(log.info)  # each precision has a library of its own

_HERE = Path(__file__).parent
_FLAGS = "-O3 -shared -fPIC -fopenmp -fno-math-errno -fno-trapping-math -ffp-contract=fast"
# Not -march=native: machines that share a cache folder may have different processors.
_VECTORS = {"AVX2": "-mavx2 -mfma", "AVX512": "-march=skylake-avx512 -mprefer-vector-width=512"}
_ELEMENTS = {torch.float32: "", torch.bfloat16: "-DBFLOAT16"}
Array = tuple[Tensor, torch.dtype, Sequence[int]]  # with the type and shape that C takes it for


def serve(x: Tensor) -> bool:
    """Are there kernels for this tensor? `torch.compile` is left to make its own."""
    if torch.compiler.is_compiling() or not x.is_cpu or not x.numel():
        return False
    return available(x.dtype)


def available(dtype: torch.dtype) -> bool:
    is_wanted = os.environ.get("SHOESTRING_KERNELS") != "0"
    return is_wanted and dtype in _ELEMENTS and _library(dtype) is not None


def call(name: str, dtype: torch.dtype, *arguments: Array | float | ctypes.Structure) -> None:
    """`dtype` is that of an Element. The pointers in a structure must come from `address`."""
    if dtype not in _ELEMENTS:
        raise TypeError(f"There are no kernels for {dtype}.")
    getattr(_library(dtype), name)(torch.get_num_threads(), *map(_for_c, arguments))


def address(tensor: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> int:
    """Where the tensor begins, provided that it is the array that C will take it for."""
    if tensor.dtype != dtype or not tensor.is_cpu:
        raise TypeError(f"A kernel needs {dtype} on cpu, not {tensor.dtype} on {tensor.device}.")
    if tensor.shape != shape or not tensor.is_contiguous():
        raise ValueError(
            f"A kernel needs a contiguous tensor of shape {[*shape]}, not one of shape "
            f"{[*tensor.shape]} with strides {[*tensor.stride()]}."
        )
    return tensor.data_ptr()


def _for_c(value: Array | float | ctypes.Structure) -> object:
    if isinstance(value, tuple):
        return ctypes.c_void_p(address(*value))
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    return ctypes.c_int64(value) if isinstance(value, int) else ctypes.c_float(value)


@cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | None:
    vectors = _VECTORS.get(torch.backends.cpu.get_cpu_capability(), "")
    command = f"{os.environ.get('CC') or 'cc'} {_FLAGS} {vectors} {_ELEMENTS[dtype]}"
    sources = [path.read_text(encoding="utf-8") for path in sorted(_HERE.glob("*.[ch]"))]
    key = fingerprint(command, sources, platform.machine(), platform.libc_ver())
    folder = cache_root() / "kernels"
    with suppress(OSError):
        for path in folder.glob(f"{key}-*.so"):
            if path.name == _name(key, path):  # the loader would crash on a damaged one
                return ctypes.CDLL(str(path))
            log.warning(f"{path} is damaged, so the kernels are built again.")
            path.unlink()
    for place in (folder, None):  # the cache may be read-only or full
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            return _build(shlex.split(command), key, place)
    _say_once("Found no C compiler with OpenMP, so this runs more slowly. Install gcc or set CC.")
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
