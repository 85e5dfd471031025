"""Task scores after minutes of pretraining, beside no pretraining and the simple baselines.

Settings are the defaults, except that the last weights are kept: the rows that give a figure
must not also choose the weights. Runs stay in --out, so the same command goes on after a stop.
With --published, that model is fine-tuned instead, for as long as both stages would have taken.
The rows whose names begin with few_ or all_ fine-tune a published encoder with no held-out rows,
and score it beside a frozen probe that scikit-learn fits to sentence-transformers' vectors.
"""

import argparse
import csv
import gzip
import json
import random
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev

import bm25s
import numpy as np
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.model_selection import GridSearchCV

import shoestring

LAST_WEIGHTS = {"checkpoint.export_best": False, "eval.every": None}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
UNEVEN = {"open_qa": 120, "general_qa": 60, "brainstorming": 20}  # labels of each kind of request
Row = dict[str, float]
Labelled = list[dict[str, str]]


def read_lines(path: Path) -> list[dict]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def score_frozen(model: str, train: Labelled, test: Labelled, metric: str) -> float:
    """Return the score of what a user could do without us: a tuned, balanced linear probe."""
    encoder = SentenceTransformer(model, device="cpu")
    seen, unseen = (encoder.encode([row["text"] for row in rows]) for rows in (train, test))
    probe = LogisticRegression(class_weight="balanced", max_iter=200)
    search = GridSearchCV(probe, {"C": [1, 10, 100]}, scoring="f1_macro", cv=4)
    guesses = search.fit(seen, [row["label"] for row in train]).predict(unseen)
    truths = [row["label"] for row in test]
    if metric == "accuracy":
        return accuracy_score(truths, guesses)
    return f1_score(truths, guesses, average="macro")


def score_ranking(claims: list[dict], ids: np.ndarray, scores: np.ndarray) -> float:
    """Return nDCG@10, given a score for each claim and abstract."""
    gains = 1 / np.log2(np.arange(2, 12))
    found = []
    for claim, top in zip(claims, ids[np.argsort(-scores)[:, :10]], strict=True):
        cited = claim["cited_doc_ids"]
        found.append(gains @ np.isin(top, cited) / gains[: len(set(cited))].sum())
    return fmean(found)


class Benchmark:
    def __init__(self, args: argparse.Namespace, seed: int) -> None:
        data, out = args.data, args.out
        self.published = args.published
        self.stretch = args.stretch
        self.scores_frozen = not args.skip_frozen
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
            for key, scores in summary["baselines"].items():
                row.setdefault(key, scores[metric])  # `frozen` is of the first model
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
        questions = [each["claim"] for each in claims]
        ids = np.array([each["doc_id"] for each in abstracts])
        index = bm25s.BM25()
        index.index(bm25s.tokenize(texts, show_progress=False), show_progress=False)
        queries = bm25s.tokenize(questions, return_ids=False, show_progress=False)
        row = {"bm25": score_ranking(claims, ids, np.stack([*map(index.get_scores, queries)]))}
        models: object = [("published", self.published)]
        if not self.published:
            models = self.both(self.pretrain("scifact", shoestring.Texts(texts), "embedder", "5m"))
        for name, model in models:
            loaded = shoestring.load(model)
            row[name] = score_ranking(claims, ids, loaded.embed(questions) @ loaded.embed(texts).T)
        return row

    def adapt(
        self, name: str, model: str, train: Labelled, test: Labelled, seconds: int, metric: str
    ) -> Row:
        """Fine-tune with default settings, and only then look at the test rows."""
        budget = f"{seconds * self.stretch:g}s"
        out = self.out / f"{name}-{budget}"
        run = shoestring.finetune(model, "classify", train, budget, out=out, seed=self.seed)
        scores = shoestring.evaluate(run, test, settings={"eval.batch": 32})
        row = {"shoestring": scores[metric], "tfidf": scores["baselines"]["tfidf"][metric]}
        row["is_tuned"] = float(not run.summary["probe"]["is_kept"])
        if self.scores_frozen:
            row["frozen"] = score_frozen(model, train, test, metric)
        return row

    def few_imdb(self, seconds: int = 60) -> Row:
        _, train, _, test = self._imdb_task()
        return self.adapt("few-imdb", E5, read_lines(train), read_lines(test), seconds, "accuracy")

    def few_imdb_longer(self) -> Row:
        return self.few_imdb(180)

    def few_uneven(self) -> Row:
        requests = read_lines(self.tasks / "dolly/databricks-dolly-15k.jsonl.gz")
        kinds = {each["instruction"]: each["category"] for each in requests}
        train, test = [], []
        for kind, count in UNEVEN.items():
            rows = [{"text": text, "label": kind} for text in kinds if kinds[text] == kind]
            test += rows[: 5 * count]
            train += random.Random(self.seed).sample(rows[5 * count :], count)
        return self.adapt("few-uneven", MINILM, train, test, 15, "macro_f1")

    def _read_banking77(self, split: str) -> Labelled:
        with (self.tasks / f"banking77/{split}.csv").open(encoding="utf-8", newline="") as file:
            return [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]

    def all_banking77(self) -> Row:
        train, test = map(self._read_banking77, ("train", "test"))
        return self.adapt("all-banking77", MINILM, train, test, 240, "accuracy")

    def few_banking77(self) -> Row:
        rows, test = map(self._read_banking77, ("train", "test"))
        random.Random(self.seed).shuffle(rows)
        train = []
        for label in sorted({row["label"] for row in rows}):
            train += [row for row in rows if row["label"] == label][:10]
        return self.adapt("few-banking77", MINILM, train, test, 30, "accuracy")


if __name__ == "__main__":
    rows = ["imdb", "banking77", "ud_ewt", "glue", "scifact", "imdb_longer"]
    rows += ["few_imdb", "few_imdb_longer", "few_uneven", "few_banking77", "all_banking77"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds books, wikipedia and tasks")
    parser.add_argument("--out", type=Path, default=Path("runs/usefulness"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--published", metavar="MODEL", help="for the first five rows")
    parser.add_argument("--stretch", type=float, default=1, help="multiplies the last five's time")
    parser.add_argument("--skip-frozen", action="store_true", help="it embeds all rows again")
    args = parser.parse_args()
    for name in [row for row in args.rows if row in rows[:5] or not args.published]:
        found = [getattr(Benchmark(args, seed), name)() for seed in range(args.seeds)]
        for key in found[0]:
            scores = [row[key] for row in found]
            error = f" ± {stdev(scores) / len(scores) ** 0.5:.4f}" if scores[1:] else ""
            print(f"{name:15} {key:11} {fmean(scores):.4f}{error}", flush=True)
