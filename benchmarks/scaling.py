"""What a second process gains in speed, and what FSDP saves in memory."""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path
from unittest.mock import patch

from measuring import SHOESTRING, measure, set_flags

ROWS = 16  # in each process
SIZES = {"256 x 4": (256, 4, 4096), "96 x 2": (96, 2, 16384)}  # width, layers, vocabulary


def settings(size: tuple[int, ...], processes: int) -> dict[str, object]:
    sizes = dict(zip(("model.width", "model.layers", "data.vocab_size"), size, strict=True))
    return sizes | {
        "data.length": 256,
        "batch.size": ROWS * processes,
        "batch.short_until": 0,
        "eval.enabled": False,
        "checkpoint.enabled": False,
        "compile": False,
    }


def tokens_per_second(size: tuple[int, ...], processes: int) -> float:
    flags = set_flags(f"{key}={value}" for key, value in settings(size, processes).items())
    with tempfile.TemporaryDirectory() as out:
        words = ["train", "sample", "--budget", "14steps", "--out", out, "--devices", processes]
        measure([*SHOESTRING, *words, *flags])
        lines = map(json.loads, Path(out, "metrics.jsonl").read_bytes().splitlines())
    return statistics.median(line["tokens_per_second"] for line in lines if "lr" in line)


def report_memory(out: str) -> None:
    """In each process: the bytes of its weights and optimizer state, after an update."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import shoestring
    from shoestring.distributed.dtensor import local
    from shoestring.engine.step import TrainStep

    optimizers = set()
    register_optimizer_step_post_hook(lambda optimizer, *_: optimizers.add(optimizer))
    chosen = settings(SIZES["256 x 4"], 1) | {"parallel.strategy": "fsdp"}
    with patch.object(TrainStep, "update", autospec=True, side_effect=TrainStep.update) as update:
        shoestring.train("sample", "1steps", out=out, settings=chosen, quiet=True)
    weights = update.call_args.args[0].module.parameters()
    states = [v for each in optimizers for state in each.state.values() for v in state.values()]
    held = sum(local(value).nbytes for value in (*weights, *states) if torch.is_tensor(value))
    os.write(1, f"{held} ".encode())


def bytes_held(processes: int) -> int:
    with tempfile.TemporaryDirectory() as out:
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
        return max(map(int, measure([*torchrun, __file__, "--worker", out]).output.split()))


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    for name, size in SIZES.items():
        one, two = (tokens_per_second(size, processes) for processes in (1, 2))
        print(
            f"{name}: {one:,.0f} tokens/s, and {two:,.0f} on two: {two / one:.2f} times", flush=True
        )
    one, two = bytes_held(1), bytes_held(2)
    print(
        f"Weights and state: {one / 1e6:.1f} MB whole, {two / 1e6:.1f} MB sharded: {two / one:.0%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    out = parser.parse_args().worker
    if out:
        report_memory(out)
    else:
        main()
