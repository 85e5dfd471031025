"""What a second process gains in speed, and what sharding saves. python benchmarks/scaling.py"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import SHOESTRING, measure

ROWS = 16  # in each process
SHAPES = {"256 x 4": (256, 4, 4096), "96 x 2": (96, 2, 16384)}  # width, layers, vocabulary


def settings(shape: tuple[int, ...], processes: int) -> dict[str, object]:
    sizes = dict(zip(("model.width", "model.layers", "data.vocab_size"), shape, strict=True))
    return sizes | {
        "data.length": 256,
        "batch.size": ROWS * processes,
        "batch.short_until": 0,
        "eval.enabled": False,
        "checkpoint.enabled": False,
        "compile": False,
    }


def tokens_per_second(shape: tuple[int, ...], processes: int) -> float:
    flags = [word for k, v in settings(shape, processes).items() for word in ("--set", f"{k}={v}")]
    with tempfile.TemporaryDirectory() as out:
        measure(
            [
                *SHOESTRING,
                "train",
                "sample",
                "--budget",
                "14steps",
                "--out",
                out,
                "--devices",
                processes,
                *flags,
            ]
        )
        lines = map(json.loads, Path(out, "metrics.jsonl").read_bytes().splitlines())
    return statistics.median(line["tokens_per_second"] for line in lines if "lr" in line)


def report_memory(out: str) -> None:
    """In each process: the bytes of its weights and optimizer state, after an update."""
    import torch

    import shoestring
    from shoestring.distributed.dtensor import local
    from shoestring.engine.step import Updater

    step, held = Updater.step, []

    def counting(self: Updater, rate: float) -> None:
        step(self, rate)
        states = [v for each in self.optimizers for s in each.state.values() for v in s.values()]
        held.append(sum(local(v).nbytes for v in self.weights + states if torch.is_tensor(v)))

    Updater.step = counting
    chosen = settings(SHAPES["256 x 4"], 1) | {"parallel.strategy": "fsdp"}
    shoestring.train("sample", "1steps", out=out, settings=chosen, quiet=True)
    os.write(1, f"{held[-1]} ".encode())


def bytes_held(processes: int) -> int:
    with tempfile.TemporaryDirectory() as out:
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
        return max(map(int, measure([*torchrun, __file__, out]).output.split()))


if __name__ == "__main__" and sys.argv[1:]:
    report_memory(sys.argv[1])
elif __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    for name, shape in SHAPES.items():
        one, two = (tokens_per_second(shape, processes) for processes in (1, 2))
        print(
            f"{name}: {one:,.0f} tokens/s, and {two:,.0f} on two: {two / one:.2f} times", flush=True
        )
    one, two = bytes_held(1), bytes_held(2)
    print(
        f"Weights and state: {one / 1e6:.1f} MB whole, {two / 1e6:.1f} MB sharded: {two / one:.0%}"
    )
