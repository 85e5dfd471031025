"""How far below the unigram loss the encoders and encoder-decoders end, on one tokenizer."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import shoestring
from shoestring.data.token_store import TokenStore

VARIANTS = {
    **{name: {"recipe": name} for name in ("bert", "albert", "crammed-bert", "t5")},
    **{name: {"recipe": name} for name in ("encoder", "seq2seq")},
    "encoder-adamw": {"recipe": "encoder", "optimizer.name": "adamw"},
}
VOCABULARY = 4096


def measure_unigram_loss(folder: Path) -> float:
    store = TokenStore(folder)
    counts = store.counts[0] + 1
    return -np.log(counts / counts.sum())[store.valid.tokens].mean()


def train(corpus: Path, name: str, budget: str, unigram: float) -> None:
    with tempfile.TemporaryDirectory() as out:
        settings = VARIANTS[name] | {"eval.every": None}
        run = shoestring.train(corpus, budget, out=out, settings=settings, quiet=True)
    model = run.settings.model
    loss = run.summary["valid"]["loss"]
    print(
        f"{name:14}{budget:>5}  {model.width} × {model.layers}  {run.summary['tokens']:>11,} "
        f"tokens  loss {loss:.3f}, {unigram - loss:.2f} below {unigram:.3f}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, help="holds train-*.jsonl.gz and valid.jsonl.gz")
    parser.add_argument("variants", nargs="*", default=list(VARIANTS))
    parser.add_argument("--budget", default="10m")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "prepared")
        valid = args.books / "valid.jsonl.gz"
        settings = {"data.vocab_size": VOCABULARY}
        shoestring.prepare(args.books / "train-*", folder, valid=valid, settings=settings)
        for name in args.variants:
            train(folder, name, args.budget, measure_unigram_loss(folder))
