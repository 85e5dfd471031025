"""How many cores this process can really use."""

import math
import os
from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # cgroups 2 and 1


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """Count the cores that the process may run on, within its container's quota."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    for names in _QUOTAS:
        with suppress(OSError, ValueError):
            words = [word for name in names for word in (cgroup / name).read_bytes().split()]
            quota, period = map(int, words)
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores
