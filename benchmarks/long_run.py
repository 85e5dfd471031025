"""Peak memory of resuming, reporting and replaying a run with a long log, against a short one.

A million real updates take hours, so each update of a short run is logged many times over.
"""

import argparse
import tempfile
from itertools import repeat
from pathlib import Path

from measuring import SHOESTRING, measure

_SETTINGS = {
    "model": {"width": 32, "layers": 2, "heads": 2},
    "data": {"vocab_size": 512, "length": 32},
    "batch": {"size": 8, "short_length": 16},
    "log": {"csv": True},
}
_STEPS = 10


def train(out: Path, **arguments: object) -> list[str]:
    """Through Python, since the command's exit status for a pause is not 0."""
    return [
        "-c",
        f"import shoestring; shoestring.train(out={str(out)!r}, quiet=True, **{arguments})",
    ]


def lengthen(path: Path, mark: bytes, updates: int) -> None:
    lines = path.read_bytes().splitlines(keepends=True)
    with path.open("wb") as file:
        for line in lines:
            file.writelines(repeat(line, updates // _STEPS if mark in line else 1))


def measure_commands(home: Path, updates: int) -> dict[str, tuple[float, float]]:
    """Each command's peak MB and seconds."""
    run, budget = home / "run", f"{_STEPS + 2}steps"
    measure(
        train(run, corpus="sample", budget=budget, pause_after=f"{_STEPS}steps", settings=_SETTINGS)
    )
    lengthen(run / "metrics.jsonl", b'"update"', updates)
    lengthen(run / "metrics.csv", b",update,", updates)
    commands = {
        "resume": train(run),
        "report": [*SHOESTRING, "report", run, "--out", home / "report.html"],
        "replay": train(home / "again", replay=str(run), pause_after="2steps"),
    }
    measured = {name: measure(words) for name, words in commands.items()}
    return {name: (each.peak_bytes / 1e6, each.seconds) for name, each in measured.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, nargs="+", default=[1000, 1_000_000])
    print("| Updates | Command | Peak MB | Seconds |\n|---|---|---|---|")
    for updates in parser.parse_args().updates:
        with tempfile.TemporaryDirectory() as home:
            for name, (peak, seconds) in measure_commands(Path(home), updates).items():
                print(f"| {updates:,} | {name} | {peak:.0f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
