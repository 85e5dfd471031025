"""A small "No Train No Gain" (Kaddour et al., 2023).

It counts reference time, so its parts can share a machine. Run it once on an idle one until it has
written the two price files.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

import shoestring

BUDGET = "20s"
SIZE = {
    "model.width": 64,
    "model.layers": 4,
    "data.vocab_size": 8192,
    "data.length": 64,
    "batch.size": 32,
}
STUDIES = {
    "encoder": {
        "baseline": {},
        "stacking": {"depth.policy": "stack"},
        "dropping": {"depth.policy": "drop"},
        "selective backprop": {"selection.policy": "backprop"},
        "RHO-loss": {"selection.policy": "rho"},
    },
    # Under AdamW, an encoder would not yet have left the unigram loss.
    "gpt": {
        **{name: {"optimizer.name": name.lower()} for name in ("AdamW", "Lion", "Sophia")},
        "Muon": {"optimizer.name": "muon", "optimizer.tables": "rows", "schedule.warmup": 0},
    },
}


def draw(summaries: dict[str, dict], path: Path) -> None:
    figure = Figure((9, 2.8), layout="constrained")
    for axes, (recipe, summary) in zip(figure.subplots(1, 2), summaries.items(), strict=True):
        for row in summary["variants"]:
            axes.plot(
                row["scores"], [row["name"]] * len(row["scores"]), "o", color="#0072b2", alpha=0.6
            )
        axes.axvline(summary["variants"][0]["mean"], color="grey", linewidth=0.8)
        axes.set(title=recipe, xlabel=f"held-out {summary['metric']} of each seed")
        axes.invert_yaxis()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, help="holds train-*.jsonl.gz and valid.jsonl.gz")
    parser.add_argument("out", type=Path)
    parser.add_argument("part", nargs="?", help="I/N, to do every Nth run")
    args = parser.parse_args()
    books, out = args.books, args.out
    out.mkdir(exist_ok=True)
    for recipe in STUDIES:
        if not (out / f"{recipe}.json").exists():
            shoestring.calibrate(out / f"{recipe}.json", BUDGET, recipe=recipe, settings=SIZE)
    summaries = {
        recipe: shoestring.compare(
            books / "train-*",
            BUDGET,
            out=out / recipe,
            variants=variants,
            search=3,
            valid=books / "valid.jsonl.gz",
            prices=out / f"{recipe}.json",
            settings={"eval.every": None},
            part=args.part,
        )
        for recipe, variants in STUDIES.items()
    }
    if all(summary["status"] == "finished" for summary in summaries.values()):
        draw(summaries, out / "chart.png")
