"""What a newcomer waits for: --help, and a first run with every cache cold."""

import argparse
import json
import statistics
import tempfile

from measuring import SHOESTRING, measure

if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    waits = [measure([*SHOESTRING, "--help"]).seconds for _ in range(5)]
    print(f"--help: {statistics.median(waits):.2f}s, median of 5")
    with tempfile.TemporaryDirectory() as out:
        words = ["train", "sample", "--budget", "20s", "--out", out, "--json"]
        run = measure([*SHOESTRING, *words], cold=True)
    summary = json.loads(run.output)
    print(
        f"train sample --budget 20s: {run.seconds:.1f}s in all, "
        f"{summary['budget']['spent']:.2f}s spent, {run.peak_bytes / 1e9:.2f} GB, "
        f"{summary['valid']['bits_per_byte']:.3f} bits per byte"
    )
