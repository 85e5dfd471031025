"""Kill runs with SIGKILL at random moments, and check that they end as an unbroken run does.

    python tests/system/test_kills.py [--kills 100] [--seed 0] [--corpus sample]

Each kill is aimed at a phase, a random moment after the phase is seen to begin on disk. A run
that reaches its end is checked, and the next starts with an empty cache. Needs Linux or macOS.
Under pytest there are 8 kills, on one book.
"""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from importlib.resources import files
from itertools import count, cycle
from pathlib import Path

import pytest

import shoestring

BUDGETS = ["60steps", "30000tokens", "1.2e10flops"]
SETTINGS = {
    "model.width": 32,
    "model.layers": 2,
    "model.dropout": 0.1,
    "data.vocab_size": 1024,
    "data.length": 64,
    "batch.size": 8,
    "checkpoint.every": "4steps",
    "eval.max_examples": 32,
    "device": "cpu",
}
# What shows on disk during a phase, and the longest wait from then until the kill.
PHASES = {
    "preparation": ("cache/*/.*.partial", 0.5),
    "training": ("run/metrics.jsonl", 0.3),
    "saving": ("run/checkpoints/.step-*[0-9].partial", 0.002),
    "export": ("run/.model.partial", 0.002),
}
AIMS = ["preparation", "training", "saving", "training", "saving", "export", "export"]


def train(home: Path, corpus: str, budget: str) -> None:
    settings = SETTINGS | {"data.cache": str(home / "cache")}
    shoestring.train(corpus, budget, out=home / "run", settings=settings, quiet=True)


def attempt(
    home: Path, corpus: str, budget: str, aim: str | None, rng: random.Random
) -> str | None:
    """Start the run, and return the phase in which it was killed, or None if it ended."""
    if aim:
        pattern, longest_wait = PHASES[aim]
        leftovers = marks(home, pattern)
        if aim == "preparation" and corpus != "sample":
            longest_wait /= 10  # one book is prepared that much sooner
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=train, args=(home, corpus, budget))
    process.start()
    while aim and process.is_alive():
        if marks(home, pattern) - leftovers:
            time.sleep(rng.uniform(0, longest_wait))
            process.kill()
            break
        time.sleep(0.001)
    process.join()
    if process.exitcode > 0:
        sys.exit(f"The run failed with exit status {process.exitcode}.")
    if process.exitcode == 0 or (home / "run/summary.json").exists():
        return None
    return aim if any(home.glob(pattern)) else f"just after {aim}"


def marks(home: Path, pattern: str) -> set[tuple[Path, int]]:
    try:
        return {(path, path.stat().st_mtime_ns) for path in home.glob(pattern)}
    except FileNotFoundError:  # it was renamed as we looked
        return set()


def outcome(home: Path) -> object:
    summary = json.loads((home / "run/summary.json").read_bytes())
    lines = map(json.loads, (home / "run/metrics.jsonl").read_bytes().splitlines())
    history = [[line.get(key) for key in ("step", "loss", "valid")] for line in lines]
    return summary["weights_sha256"], (home / "run/model/model.safetensors").read_bytes(), history


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--corpus", default="sample", help="sample, or one of its books")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # leaves a core to watch from
    # Importing torch afresh for every start would take most of the time.
    multiprocessing.set_forkserver_preload(["shoestring.runs.train", "torch._dynamo", "pytest"])
    rng, kills, expected = random.Random(args.seed), Counter(), {}
    with tempfile.TemporaryDirectory() as scratch:
        for runs, budget in zip(count(1), cycle(BUDGETS)):
            if budget not in expected:
                attempt(Path(scratch, budget), args.corpus, budget, None, rng)
                expected[budget] = outcome(Path(scratch, budget))
            home = Path(scratch, str(runs))
            for aim in [*AIMS[: args.kills - kills.total()], None]:
                if (phase := attempt(home, args.corpus, budget, aim, rng)) is None:
                    break
                kills[phase] += 1
            if outcome(home) != expected[budget]:
                sys.exit(f"Run {runs}, of {budget}, differs from the unbroken run.")
            if kills.total() >= args.kills:
                break
    print(f"{kills.total()} kills over {runs} runs: {dict(sorted(kills.items()))}")
    print("Every run ended with the weights and metrics of an unbroken one.")


@pytest.mark.skipif(os.name == "nt", reason="POSIX signals")
def test_kills_at_random_moments():
    book = files("shoestring") / "data/sample/alices-adventures-in-wonderland.txt"
    command = [sys.executable, __file__, "--kills", "8", "--corpus", str(book)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr


if __name__ == "__main__":
    main()
