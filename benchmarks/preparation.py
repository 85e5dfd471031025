"""How `prepare` scales with the corpus, and how it compares with `datasets.map`. Needs Linux."""

import argparse
import gzip
import json
import tempfile
from pathlib import Path

from measuring import SHOESTRING, measure, set_flags

COPIES = 10
DATASETS_MAP = """
import os, sys, datasets, transformers
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=sys.argv[2])
rows = datasets.load_dataset("json", data_files=sys.argv[1], split="train")
encode = lambda batch: tokenizer(batch["text"], return_attention_mask=False)
rows.map(encode, batched=True, remove_columns="text", num_proc=int(sys.argv[3]) or None)
"""
TRAINING = """
import json, re, sys, time, shoestring
from shoestring.data.sampler import Prefetched
waits, private, read = [], [0], Prefetched.read
def timed(*arguments):
    start = time.perf_counter()
    rows = read(*arguments)
    waits.append(time.perf_counter() - start)
    return rows
def watch(event):
    if isinstance(event, shoestring.Updated):
        private.append(int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]))
Prefetched.read = timed
fixed = {"model.width": 128, "model.layers": 2, "data.length": 256, "batch.size": 8}
run = shoestring.train(sys.argv[1], "100steps", out=sys.argv[2], observers=watch, quiet=True,
                       settings=fixed | {"eval.enabled": False})
print(f"{max(private) / 1e3:.0f} MB private, "
      f"waited for data {sum(waits) / run.summary['training_seconds']:.2%} of the time")
"""


def write_copies(books: Path, folder: Path) -> None:
    """Copy n takes every nth word in turn, so that no copy repeats a passage of another."""
    files = sorted(books.glob("train-*.jsonl.gz"))
    lines = (line for file in files for line in gzip.decompress(file.read_bytes()).splitlines())
    documents = [json.loads(line)["text"] for line in lines]
    for stride in range(1, COPIES + 1):
        with (folder / f"{stride:02}.jsonl").open("w", encoding="utf-8") as file:
            for words in (document.split(" ") for document in documents):
                text = " ".join(" ".join(words[first::stride]) for first in range(stride))
                file.write(json.dumps({"text": text}, ensure_ascii=False) + "\n")


def prepare(label: str, corpus: Path, out: Path, *settings: str) -> None:
    flags = set_flags(settings)
    run = measure([*SHOESTRING, "prepare", corpus, "--out", out, *flags, "--json"], cold=True)
    kept = json.loads(run.output)["bytes"] / 1e6
    print(f"{label}: {run.seconds:.1f} s, {run.peak_bytes / 1e6:.0f} MB, kept {kept:.1f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, help="holds train-*.jsonl.gz")
    books = parser.parse_args().books
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        text = scratch / "text"
        text.mkdir()
        write_copies(books, text)
        cleaning = ["data.vocab_size=32768", "clean.duplicates=true", "clean.repeats=75"]
        prepare("One copy, cleaned", text / "01.jsonl", scratch / "small", *cleaning)
        prepare("Ten copies, cleaned", text, scratch / "large", *cleaning)
        tokenizer = scratch / "small" / "tokenizer.json"
        prepare(
            "Given a tokenizer", text / "01.jsonl", scratch / "a", f"data.tokenizer={tokenizer}"
        )
        for processes in (0, 2):
            run = measure(["-c", DATASETS_MAP, text / "01.jsonl", tokenizer, processes], cold=True)
            print(
                f"datasets.map, num_proc={processes or None}: {run.seconds:.1f} s, "
                f"{run.peak_bytes / 1e6:.0f} MB"
            )
        for store in ("small", "large"):
            run = measure(["-c", TRAINING, scratch / store, scratch / f"{store}-run"])
            print(f"Training on the {store} store: {run.output.strip()}")
