"""Task scores after minutes of pretraining, beside no pretraining and the simple baselines.

Settings are the defaults, except that the last weights are kept: the rows that give a figure
must not also choose the weights. Runs stay in --out, so the same command goes on after a stop.
With --published, that model is fine-tuned instead, for as long as both stages would have taken.
"""

import argparse
import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

import shoestring

LAST_WEIGHTS = {"checkpoint.export_best": False, "eval.every": None}
Row = dict[str, float]


def read_lines(path: Path) -> list[dict]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


class Benchmark:
    def __init__(self, data: Path, out: Path, seed: int, published: str | None) -> None:
        self.published = published
        self.data, self.tasks, self.out, self.seed = data, data / "tasks", out / str(seed), seed

    def pretrain(self, name: str, corpus: object, recipe: str, budget: str) -> shoestring.Run:
        out = self.out / f"{name}-{budget}"
        return shoestring.train(corpus, budget, recipe=recipe, out=out, seed=self.seed, quiet=True)

    def both(self, run: shoestring.Run) -> Iterator[tuple[str, shoestring.Run]]:
        """The run, and the same model with its first weights."""
        yield "pretrained", run
        frozen = {"max_steps": 1, "optimizer.lr": 0, "eval.enabled": False}
        config, out = run.folder / "config.yaml", f"{run.folder}-random"
        yield "random", shoestring.train(config=config, settings=frozen, out=out, quiet=True)

    def finetune(
        self, model: object, out: object, task: str, data: Path, seconds: int, valid: Path | None
    ) -> shoestring.Run:
        more = {"valid": valid, "seed": self.seed, "settings": LAST_WEIGHTS, "quiet": True}
        return shoestring.finetune(model, task, data, f"{seconds}s", out=out, **more)

    def row(self, pretraining: tuple, metric: str, task: tuple) -> Row:
        kind, data, seconds, valid = task
        if self.published:
            seconds += 60 * int(pretraining[-1].removesuffix("m")) // (5 if kind == "glue" else 1)
            models = [("published", self.published, self.out / f"published-{pretraining[0]}")]
        else:
            runs = self.both(self.pretrain(*pretraining))
            models = [(name, run, f"{run.folder}-tuned") for name, run in runs]
        row = {}
        for name, model, out in models:
            summary = self.finetune(model, out, kind, data, seconds, valid).summary
            row[name] = summary["valid"][metric]
            row |= {key: scores[metric] for key, scores in summary["baselines"].items()}
        return row

    def imdb(self) -> Row:
        pretraining = "imdb", self.tasks / "imdb/unlabelled.jsonl.gz", "embedder", "5m"
        return self.row(pretraining, "accuracy", self._imdb_task())

    def imdb_longer(self) -> Row:
        row, corpus = {}, self.tasks / "imdb/unlabelled.jsonl.gz"
        for budget in ("2m", "10m"):
            run = self.pretrain("imdb", corpus, "embedder", budget)
            tuned = self.finetune(run, f"{run.folder}-tuned", *self._imdb_task())
            row[budget] = tuned.summary["valid"]["accuracy"]
        return row

    def _imdb_task(self) -> tuple[str, Path, int, Path]:
        folder = self.tasks / "imdb"
        return "classify", folder / "few-labels/train.jsonl.gz", 60, folder / "final.jsonl.gz"

    def banking77(self) -> Row:
        train, test = (self.tasks / "banking77" / name for name in ("train.csv", "test.csv"))
        pretraining = "banking77", train, "embedder", "2m"
        return self.row(pretraining, "accuracy", ("classify", train, 120, test))

    def ud_ewt(self) -> Row:
        folder, few = self.tasks / "ud_ewt", self.out / "few.conllu"
        text = gzip.decompress((folder / "en_ewt-ud-train.conllu.gz").read_bytes()).decode()
        self.out.mkdir(parents=True, exist_ok=True)
        few.write_text("\n\n".join(text.strip().split("\n\n")[::25]) + "\n\n", encoding="utf-8")
        corpus = [self.data / "books/train-*", self.data / "wikipedia/train-*"]
        task = "tag", few, 60, folder / "en_ewt-ud-test.conllu.gz"
        return self.row(("prose", corpus, "encoder", "5m"), "accuracy", task)

    def glue(self) -> Row:
        pretraining = "books", self.data / "books/train-*", "encoder", "10m"
        return self.row(pretraining, "average", ("glue", self.tasks, 20, None))

    def scifact(self) -> Row:
        abstracts = read_lines(self.tasks / "scifact/corpus.jsonl.gz")
        claims = read_lines(self.tasks / "scifact/claims_dev.jsonl")
        texts = [" ".join([each["title"], *each["abstract"]]) for each in abstracts]
        ids, gains = np.array([each["doc_id"] for each in abstracts]), 1 / np.log2(np.arange(2, 12))
        row = {}
        for name, model in self.both(
            self.pretrain("scifact", shoestring.Texts(texts), "embedder", "5m")
        ):
            queries = shoestring.embed(model, shoestring.Texts(each["claim"] for each in claims))
            cosines = queries @ shoestring.embed(model, shoestring.Texts(texts)).T
            row[name] = fmean(
                gains
                @ np.isin(top, cited := claim["cited_doc_ids"])
                / gains[: len(set(cited))].sum()
                for claim, top in zip(claims, ids[np.argsort(-cosines)[:, :10]], strict=True)
            )
        return row


if __name__ == "__main__":
    rows = ["imdb", "banking77", "ud_ewt", "glue", "scifact", "imdb_longer"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds books, wikipedia and tasks")
    parser.add_argument("--out", type=Path, default=Path("runs/usefulness"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--published", metavar="MODEL", help="for the first four rows")
    args = parser.parse_args()
    for name in [row for row in args.rows if row in rows[:4] or not args.published]:
        runs = (Benchmark(args.data, args.out, seed, args.published) for seed in range(args.seeds))
        found = [getattr(run, name)() for run in runs]
        for key in found[0]:
            scores = [row[key] for row in found]
            error = f" ± {stdev(scores) / len(scores) ** 0.5:.4f}" if scores[1:] else ""
            print(f"{name:12} {key:11} {fmean(scores):.4f}{error}", flush=True)
