"""Has torch's idle threads spin while the cores are free, and sleep while others want them.

Waking a thread is slow, and an update waits hundreds of times, so spinning pays on a free machine.
But a thread that spins on a busy one keeps its core from the very thread that it waits for.
GNU OpenMP fixes its policy as it is loaded, with one exception that this module uses: it hardly
spins while it has more threads than there are cores.
"""

import ctypes
import os
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

_THREADS = Path("/proc/self/task")
_SECONDS_BETWEEN_LOOKS = 0.2
_MOST_QUEUED_SHARE = 0.25  # of the time: 0.02 on free cores, and 0.8 beside a busy program
_MOST_CORES = 64  # beyond which so many spare threads could break a limit on processes
_OMP_PAUSE_SOFT = 1


@cache
def watch_for_busy_cores() -> None:
    """Start the thread that watches, once. A wait policy of the user's own is left alone."""
    if "OMP_WAIT_POLICY" in os.environ or not _THREADS.is_dir():
        return
    try:
        openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:  # other runtimes yield their core while they spin
        return
    cores = len(os.sched_getaffinity(0))  # as OpenMP counts them, whatever the quota
    if hasattr(openmp, "omp_pause_resource_all") and 1 < cores <= _MOST_CORES:
        threading.Thread(target=_watch, args=(openmp, cores), daemon=True).start()


def _watch(openmp: ctypes.CDLL, cores: int) -> None:
    """Keep a team of spare threads, which do nothing, for as long as the cores are busy."""
    nothing = ctypes.CDLL(None).getpid
    while True:
        if _are_cores_busy():
            openmp.GOMP_parallel(nothing, None, cores + 1, 0)
            while _are_cores_busy():
                pass
            openmp.omp_pause_resource_all(_OMP_PAUSE_SOFT)  # ends only this thread's team


def _are_cores_busy() -> bool:
    """Wait a moment, and tell whether this process's threads had to queue for a core in it."""
    before = _queued_nanoseconds()
    time.sleep(_SECONDS_BETWEEN_LOOKS)
    queued_seconds = (_queued_nanoseconds() - before).total() / 1e9
    return queued_seconds > _MOST_QUEUED_SHARE * _SECONDS_BETWEEN_LOOKS


def _queued_nanoseconds() -> Counter[str]:
    """Return how long each thread has been ready to run without running."""
    queued: Counter[str] = Counter()
    for thread in _THREADS.iterdir():
        with suppress(OSError):  # the thread has ended, or the kernel does not count
            queued[thread.name] = int((thread / "schedstat").read_bytes().split()[1])
    return queued
