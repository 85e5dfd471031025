"""Tokens a second on one core and on two, beside a busy program, and without the kernels.

    python benchmarks/cores.py [--against SRC]

It needs Linux and two idle cores. The cases take turns, and each figure is the median of the
rounds. SRC is the `src` folder of another version, to race against.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from measuring import SHOESTRING, measure, set_flags

SETTINGS = [
    *("model.width=128", "model.layers=2", "model.dropout=0.1", "compile=false"),
    *("data.vocab_size=4096", "data.length=256", "batch.size=16", "batch.short_until=0"),
    "eval.enabled=false",
]


@contextmanager
def busy_program() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def measure_speed(cores: list[int], **variables: str) -> float:
    os.sched_setaffinity(0, cores)
    with tempfile.TemporaryDirectory() as out:
        words = [*SHOESTRING, "train", "sample", "--budget", f"{args.updates}steps", "--out", out]
        words += [*set_flags(SETTINGS), "--json"]
        summary = json.loads(measure(words, OMP_NUM_THREADS=str(len(cores)), **variables).output)
    return summary["tokens"] / summary["training_seconds"]


def run_round(cores: list[int]) -> dict[str, float]:
    speeds = {"one core": measure_speed(cores[:1]), "two cores": measure_speed(cores)}
    with busy_program():
        speeds["two cores, and a busy program"] = measure_speed(cores)
    speeds["two cores, without kernels"] = measure_speed(cores, SHOESTRING_KERNELS="0")
    if args.against:
        speeds["two cores, the other version"] = measure_speed(cores, PYTHONPATH=args.against)
    return speeds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--against", metavar="SRC")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=50)
    args = parser.parse_args()
    two_cores = sorted(os.sched_getaffinity(0))[:2]
    rounds = [run_round(two_cores) for _ in range(args.rounds)]
    for name in rounds[0]:
        speed = statistics.median(each[name] for each in rounds)
        ratios = ", ".join(f"{each[name] / each['one core']:.2f}" for each in rounds)
        print(f"{name:32}{speed:9,.0f} tokens/s  against one core: {ratios}")
