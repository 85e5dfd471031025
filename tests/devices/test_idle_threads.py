"""Idle threads sleep beside a busy program, and spin again after it."""

import os
from pathlib import Path

import pytest
from support import python

# Fails unless threads come to sleep between operations beside busy programs, and stop afterwards.
PROGRAM = """
import os, resource, subprocess, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import torch
from shoestring.utils.global_state import fit_threads_to_cores

def count_sleeps():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(20):
        ones.add_(1)
        sum(range(10_000))
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before

def repeat(action, until):
    end = time.monotonic() + 20
    while not until():
        assert time.monotonic() < end
        action()

ones = torch.ones(100_000).add_(1)
fit_threads_to_cores()
busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
try:
    repeat(count_sleeps, until=lambda: count_sleeps() > 20)
finally:
    for program in busy:
        program.kill()
repeat(lambda: time.sleep(0.5), until=lambda: count_sleeps() < 10)
"""


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's counters")
def test_idle_threads_sleep_only_while_the_cores_are_busy(monkeypatch):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    result = python("-c", PROGRAM, OMP_NUM_THREADS="2", GOMP_SPINCOUNT="infinite")
    assert result.returncode == 0, result.stderr


def test_a_wait_policy_of_the_users_own_is_left_alone():
    program = (
        "import threading; from shoestring.utils.global_state import fit_threads_to_cores;"
        "fit_threads_to_cores(); print(threading.active_count())"
    )
    assert python("-c", program, OMP_NUM_THREADS="2", OMP_WAIT_POLICY="ACTIVE").stdout == "1\n"
