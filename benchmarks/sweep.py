"""Train one variant per line of a file, and print each one's score on text that it never saw.

    python benchmarks/sweep.py benchmarks/sweeps/size.txt CORPUS...

A line is settings separated by spaces; one that starts with `all:` applies to every variant.
Budgets in tokens or FLOPs keep the machine's noise out of the scores. The score is in bits per
byte, or else the loss, on text that is held out from CORPUS, so give it training files only.
With --unseen it is in nats per character on that file, by transformers alone.
"""

import argparse
import multiprocessing
import os
import tempfile
from functools import partial
from pathlib import Path

import torch
from baselines.score_stream import total_nats

import shoestring
from shoestring.settings.yaml_io import parse_assignments


def try_variant(corpus: list[str], unseen: Path | None, common: list[str], line: str) -> str:
    torch.set_num_threads(1)
    settings = {"compile": False, "data.holdout": 0} if unseen else {"eval.every": None}
    settings |= parse_assignments(common + line.split())
    with tempfile.TemporaryDirectory() as out:
        run = shoestring.train(corpus, out=out, settings=settings, quiet=True)
        summary, model = run.summary, run.settings.model
        if unseen:
            text = unseen.read_text(encoding="utf-8")
            score = total_nats(str(run.model), text, custom_code=True) / len(text)
        else:
            score = summary["valid"].get("bits_per_byte", summary["valid"]["loss"])
    return (
        f"{score:.4f}  {model.width} × {model.layers}  {summary['tokens']:>9,} tokens  "
        f"{summary['epochs']:6.2f} epochs  {summary['training_seconds']:4.0f}s  {line}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("variants", type=Path)
    parser.add_argument("corpus", nargs="+")
    parser.add_argument("--unseen", type=Path, help="whole documents that CORPUS does not hold")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args()
    lines = args.variants.read_text(encoding="utf-8").splitlines()
    variants = [line for line in lines if line.strip() and not line.startswith(("#", "all:"))]
    common = [word for line in lines if line.startswith("all:") for word in line.split()[1:]]
    with multiprocessing.get_context("spawn").Pool(args.workers) as pool:
        for result in pool.imap(partial(try_variant, args.corpus, args.unseen, common), variants):
            print(result, flush=True)
