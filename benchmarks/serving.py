"""How fast a classifier answers: loaded in Python, in ONNX, and in the transformers pipeline.

    python benchmarks/serving.py MODEL TEST.csv

TEST.csv has a text and then a label in each row. The programs take turns, and each figure is the
median of the rounds. The cold start is a new Python in which torch cannot be imported.
"""

import argparse
import csv
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

import numpy as np
import onnxruntime
import tokenizers
import torch
import transformers

import shoestring

Labeller = Callable[[list[str]], list[str]]
BATCH = 32


def open_onnx(folder: Path) -> Labeller:
    names = json.loads((folder / "config.json").read_bytes())["id2label"]
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)

    def label(texts: list[str]) -> list[str]:
        rows = tokenizer.encode_batch(texts)
        ids = np.array([row.ids for row in rows])
        mask = np.array([row.attention_mask for row in rows])
        [logits] = session.run(None, {"input_ids": ids, "attention_mask": mask})
        return [names[str(best)] for best in logits.argmax(axis=1)]

    return label


def time_cold_start(folder: Path) -> float:
    """Return the seconds in which the code on the export's card runs, from Python's start."""
    [code] = re.findall(r"(?s)```python\n(.*?)```", (folder / "README.md").read_text("utf-8"))
    command = [sys.executable, "-c", f"import sys; sys.modules['torch'] = None\n{code}"]
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def label_all(label: Labeller, texts: list[str], size: int) -> tuple[list[str], float]:
    """Return the labels, and the texts a second, in calls of `size` texts."""
    start = time.perf_counter()
    found = [each for at in range(0, len(texts), size) for each in label(texts[at : at + size])]
    return found, len(texts) / (time.perf_counter() - start)


def compare(programs: dict[str, Labeller], rows: list[list[str]], rounds: int) -> None:
    texts = [text for text, *_ in rows]
    alone: dict[str, list[float]] = {name: [] for name in programs}
    batched: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(rounds):
        for name, label in programs.items():
            label(texts[:1])
            alone[name].append(label_all(label, texts[:64], 1)[1])
            batched[name].append(label_all(label, texts[:128], BATCH)[1])
    for name, label in programs.items():
        found, _ = label_all(label, texts, BATCH)
        accuracy = fmean(guess == row[-1] for guess, row in zip(found, rows, strict=True))
        print(
            f"{name:16} one text {1000 / median(alone[name]):6.2f} ms, in batches "
            f"{median(batched[name]):7,.0f} texts/s, accuracy {accuracy:.2%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("test", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with args.test.open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))[1:]
    random.Random(0).shuffle(rows)
    with tempfile.TemporaryDirectory() as scratch:
        loaded = shoestring.load(args.model)
        stock = shoestring.export(args.model, Path(scratch, "stock"))
        pipeline = transformers.pipeline("text-classification", str(stock), batch_size=BATCH)
        programs: dict[str, Labeller] = {
            "pipeline": lambda texts: [row["label"] for row in pipeline(texts)],
            "shoestring.load": lambda texts: [row["prediction"] for row in loaded.predict(texts)],
        }
        for dtype in ("f32", "int8"):
            folder = shoestring.export(args.model, Path(scratch, dtype), format="onnx", dtype=dtype)
            programs[f"onnx {dtype}"] = open_onnx(folder)
            megabytes = (folder / "model.onnx").stat().st_size / 1e6
            seconds = median(time_cold_start(folder) for _ in range(args.rounds))
            print(f"onnx {dtype}: {megabytes:.1f} MB, first answer after {seconds:.2f} s")
        compare(programs, rows, args.rounds)


if __name__ == "__main__":
    main()
