"""Running a Python program to its end, with its time and peak memory. Needs Linux or macOS."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

BASELINES = Path(__file__).parent / "baselines"
SHOESTRING = ["-m", "shoestring"]
# For the peers: shoestring tells glibc the like itself, or large tensors are faulted in every time.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
_CACHES = ("XDG_CACHE_HOME", "HF_DATASETS_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")


class Measured(NamedTuple):
    output: str
    seconds: float
    peak_bytes: int  # resident, in the largest process


def set_flags(settings: Iterable[str]) -> list[str]:
    return [word for setting in settings for word in ("--set", setting)]


def measure(words: Sequence[object], cold: bool = False, **variables: str) -> Measured:
    """With `cold`, the program finds no cached tokens, probes or compiled kernels."""
    with tempfile.TemporaryDirectory() as empty:
        caches = dict.fromkeys(_CACHES, empty)
        command, start = [sys.executable, *map(str, words)], time.perf_counter()
        environment = {**os.environ, **(caches if cold else {}), **variables}
        process = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        sys.exit(f"Failed: {' '.join(command)}")
    return Measured(output, seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
