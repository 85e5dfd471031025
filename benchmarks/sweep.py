"""Train one variant per line of a file, and print each one's held-out bits per byte or loss.

    python benchmarks/sweep.py benchmarks/sweeps/size.txt CORPUS...

A line is settings separated by spaces; one that starts with `all:` applies to every variant.
Budgets in tokens or FLOPs keep the machine's noise out of the scores. Text is held out from
CORPUS, so give it training files only.
"""

import argparse
import multiprocessing
import os
import tempfile
from functools import partial
from pathlib import Path

import torch

import shoestring
from shoestring.settings.yaml_io import parse_assignments


def try_variant(corpus: list[str], common: list[str], line: str) -> str:
    torch.set_num_threads(1)
    settings = {"compile": False, "eval.every": None} | parse_assignments(common + line.split())
    with tempfile.TemporaryDirectory() as out:
        summary = shoestring.train(corpus, out=out, settings=settings, quiet=True).summary
    score = summary["valid"].get("bits_per_byte", summary["valid"]["loss"])
    return (
        f"{score:.4f}  {summary['tokens']:>9,} tokens  "
        f"{summary['epochs']:6.2f} epochs  {summary['training_seconds']:4.0f}s  {line}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("variants", type=Path)
    parser.add_argument("corpus", nargs="+")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args()
    lines = args.variants.read_text(encoding="utf-8").splitlines()
    variants = [line for line in lines if line.strip() and not line.startswith(("#", "all:"))]
    common = [word for line in lines if line.startswith("all:") for word in line.split()[1:]]
    with multiprocessing.get_context("spawn").Pool(args.workers) as pool:
        for result in pool.imap(partial(try_variant, args.corpus, common), variants):
            print(result, flush=True)
