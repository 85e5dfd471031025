"""A small "No Train No Gain" (Kaddour et al., 2023), on that paper's baselines.

It counts reference time, so its parts can share a machine. Run it once on an idle one until it has
written its price files. Each recipe's report.html shows the verdicts and the searched rates.
"""

import argparse
from pathlib import Path

import shoestring

# About the least that takes each baseline 1.5 nats under the unigram loss, on one core.
BUDGETS = {"crammed-bert": "35s", "t5": "240s"}
SIZE = {
    "model.width": 64,
    "model.layers": 4,
    "data.vocab_size": 4096,
    "data.length": 32,
    "batch.size": 64,
    "batch.ramp_until": 0,  # as in the paper
}
VARIANTS = {
    "baseline": {},
    "stacking": {"depth.policy": "stack"},
    "dropping": {"depth.policy": "drop"},
    "selective backprop": {"selection.policy": "backprop"},
    "RHO-loss": {"selection.policy": "rho"},
    "Lion": {"optimizer.name": "lion"},
    "Sophia": {"optimizer.name": "sophia"},
}


def study(recipe: str, books: Path, out: Path, part: str | None) -> None:
    prices = out / f"{recipe}.json"
    if not prices.exists():
        shoestring.calibrate(prices, BUDGETS[recipe], recipe=recipe, settings=SIZE)
    summary = shoestring.compare(
        books / "train-*",
        BUDGETS[recipe],
        out=out / recipe,
        variants=VARIANTS,
        search=3,
        valid=books / "valid.jsonl.gz",
        prices=prices,
        settings={"eval.every": None, "eval.batch": 64, "batch.ramp_until": 0},
        part=part,
    )
    for row in summary["variants"]:
        print(
            recipe, *(row[key] for key in ("name", "lr", "mean", "interval", "verdict")), sep="\t"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, help="holds train-*.jsonl.gz and valid.jsonl.gz")
    parser.add_argument("out", type=Path)
    parser.add_argument("--recipes", nargs="+", choices=list(BUDGETS), default=list(BUDGETS))
    parser.add_argument("--part", help="I/N, to do every Nth run")
    args = parser.parse_args()
    args.out.mkdir(exist_ok=True)
    for name in args.recipes:
        study(name, args.books, args.out, args.part)
