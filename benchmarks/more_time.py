"""What more time buys: default runs on five texts, scored on unseen text by transformers alone.

    python benchmarks/more_time.py DATA --plot docs/more-time.svg

DATA holds books, wikipedia, and small/shakespeare and small/ptb. Everything takes about six hours:
--texts, --recipes and --seconds choose a part. Scores stay in --out, and are not measured twice.
"""

import argparse
import gzip
import json
import math
import random
import sysconfig
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

import matplotlib.pyplot as plt
from baselines import score_export, score_stream

import shoestring

CURVE = (10, 30, 100, 300)  # seconds


@dataclass(frozen=True)
class Text:
    title: str
    corpus: list[Path]
    score: Callable[[str], float]  # of a model's folder
    unit: str
    seconds: tuple[int, ...] = CURVE
    peers: dict[str, float] = field(default_factory=dict)


def nats_per_character(text: str) -> Callable[[str], float]:
    return lambda model: score_stream.total_nats(model, text, custom_code=True) / len(text)


def word_perplexity(text: str) -> Callable[[str], float]:
    words = len(text.split()) + text.count("\n")
    return lambda model: math.exp(score_stream.total_nats(model, text, custom_code=True) / words)


def bits_per_byte(path: Path) -> Callable[[str], float]:
    documents = score_export.read_documents(str(path))
    return lambda model: score_export.bits_per_byte(model, documents, custom_code=True)


def split_a_book(out: Path) -> tuple[Path, str]:
    """Write 40 kB of a novel, and return that file and 60 kB of its later chapters."""
    book = (files("shoestring.data") / "sample/pride-and-prejudice.txt").read_text("utf-8")
    (out / "book.txt").write_text(book[:40_000], encoding="utf-8")
    return out / "book.txt", book[300_000:360_000]


def split_code(out: Path) -> tuple[Path, str]:
    """Write 1 MB of Python's own modules, and return that file and the starts of ten others."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    modules = [path.read_text("utf-8") for path in paths if 4000 < path.stat().st_size < 50_000]
    random.Random(1).shuffle(modules)
    (out / "code.txt").write_text("".join(modules[10:])[:1_000_000], encoding="utf-8")
    return out / "code.txt", "".join(module[:12_000] for module in modules[:10])


def list_texts(data: Path, out: Path) -> dict[str, Text]:
    plays, news = data / "small/shakespeare", data / "small/ptb"
    book, later_chapters = split_a_book(out)
    code, other_modules = split_code(out)
    books, unseen_books = data / "books/train-*", bits_per_byte(data / "books/valid.jsonl.gz")
    per_character = "nats per character"
    return {
        "book": Text("40 kB of a novel", [book], nats_per_character(later_chapters), per_character),
        "code": Text("1 MB of Python", [code], nats_per_character(other_modules), per_character),
        "shakespeare": Text(
            "Tiny Shakespeare, 1 MB",
            [plays / "train.txt"],
            nats_per_character((plays / "valid.txt").read_text("utf-8")),
            per_character,
            (*CURVE, 60, 600),
            {"nanoGPT, 3 min on a laptop": 1.88, "nanoGPT, 3 min on an A100": 1.47},
        ),
        "ptb": Text(
            "Penn Treebank, 5 MB",
            [news / "train.txt.gz"],
            word_perplexity(gzip.decompress((news / "valid.txt.gz").read_bytes()).decode()),
            "perplexity",
            (*CURVE, 120, 1200),
            {"Zaremba's medium LSTM": 86.2, "AWD-LSTM": 58.8},
        ),
        "books": Text(
            "Novels, 70 MB",
            [books],
            unseen_books,
            "bits per byte",
            (*CURVE, 120, 1200),
            {"Hugging Face Trainer, 2 min": 1.765, "4-grams": 1.611},
        ),
        "prose": Text(
            "Novels and Wikipedia, 130 MB",
            [books, data / "wikipedia/train-*"],
            unseen_books,
            "bits per byte",
            (1200, 7200),
        ),
    }


def measure(text: Text, recipe: str, seconds: int) -> dict[str, float | str]:
    with tempfile.TemporaryDirectory() as out:
        run = shoestring.train(text.corpus, f"{seconds}s", recipe=recipe, out=out, quiet=True)
        model = run.settings.model
        return {
            "recipe": recipe,
            "seconds": seconds,
            "score": text.score(str(run.model)),
            "shape": f"{model.width} × {model.layers}",
            "epochs": run.summary["epochs"],
        }


def plot(texts: dict[str, Text], out: Path, path: Path) -> None:
    """Draw a panel for each text, with every score that `out` holds."""
    found = {
        name: [json.loads(file.read_bytes()) for file in out.glob(f"{name}-*.json")]
        for name in texts
    }
    found = {name: rows for name, rows in found.items() if rows}
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    size = (2.6 * len(found), 2.9)
    figure = plt.figure(figsize=size, layout="constrained")
    [panels], lines = figure.subplots(1, len(found), squeeze=False), {}
    for panel, (name, rows) in zip(panels, found.items(), strict=True):
        for recipe in sorted({row["recipe"] for row in rows}):
            points = sorted((r["seconds"], r["score"]) for r in rows if r["recipe"] == recipe)
            panel.plot(*zip(*points, strict=True), "o-", label=recipe)
        for peer, score in texts[name].peers.items():
            panel.axhline(score, color="grey", linestyle=":")
            panel.annotate(peer, (9, score), color="grey", va="bottom", fontsize=8)
        panel.set(title=texts[name].title, ylabel=texts[name].unit, xlabel="seconds", xscale="log")
        panel.set_xticks(CURVE, map(str, CURVE))
        panel.set_xlim(left=8)
        panel.margins(y=0.15)
        lines |= {line.get_label(): line for line in panel.get_legend_handles_labels()[0]}
    figure.legend(handles=[*lines.values()], loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/more-time"))
    parser.add_argument("--texts", nargs="*", help="book, code, shakespeare, ptb, books or prose")
    parser.add_argument("--recipes", nargs="+", default=["gpt", "gpt-max"])
    parser.add_argument("--seconds", nargs="+", type=int)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    every_text = list_texts(args.data, args.out)
    for name in every_text if args.texts is None else args.texts:
        for recipe in args.recipes:
            for seconds in sorted(args.seconds or every_text[name].seconds):
                file = args.out / f"{name}-{recipe}-{seconds}.json"
                if not file.exists():
                    file.write_text(json.dumps(measure(every_text[name], recipe, seconds)), "utf-8")
                row = json.loads(file.read_bytes())
                print(
                    f"{name:12} {recipe:8} {seconds:5}s  {row['score']:8.4f}  {row['shape']}, "
                    f"{row['epochs']:.1f} epochs",
                    flush=True,
                )
    if args.plot:
        plot(every_text, args.out, args.plot)
