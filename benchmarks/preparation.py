"""How `prepare` scales with the corpus, and how it compares with `datasets.map`. Needs Linux.

With --cores, only how it scales with the cores, on text made up from the packaged sample.
"""

import argparse
import gzip
import json
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
from measuring import SHOESTRING, measure, set_flags

from shoestring.tokenizer.train import train_tokenizer
from shoestring.utils.cores import usable_cores

SHARDS, FEW_SHARDS, FEW_CORES = 32, 10, 2  # few cores get less text, to save time
DOCUMENT_WORDS, RARE_SHARE = 1000, 0.02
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
    shards = sorted(books.glob("train-*.jsonl.gz"))
    lines = (line for file in shards for line in gzip.decompress(file.read_bytes()).splitlines())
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


def write_shard(sources: list[Path], size: float, path: Path) -> Path:
    """Words at random. Some are made up, or the word cache would soon know them all."""
    text = " ".join(source.read_text(encoding="utf-8")[:2_000_000] for source in sources)
    words, rng = (
        np.array([*filter(None, text.split(" "))], object),
        np.random.default_rng(int(path.name[:2])),
    )
    drawn = rng.choice(words, int(size * len(words) / len(text)))
    rare = rng.random(len(drawn)) < RARE_SHARE
    drawn[rare] += rng.choice(words, rare.sum())
    documents = np.array_split(drawn, len(drawn) // DOCUMENT_WORDS + 1)
    rows = (json.dumps({"text": " ".join(each)}, ensure_ascii=False) + "\n" for each in documents)
    path.write_bytes(gzip.compress("".join(rows).encode(), 1))
    return path


def by_cores(counts: list[int], books: Path | None, text: Path | None, megabytes: float) -> None:
    allowed, usable = sorted(os.sched_getaffinity(0)), usable_cores()
    with tempfile.TemporaryDirectory() as name:
        scratch, tokenizer = Path(name), Path(name, "tokenizer.json")
        if books:
            few = many = sorted(books.glob("*.jsonl.gz"))
        else:
            sample = Path(str(files("shoestring.data") / "sample"))
            sources = [text] if text else sorted(sample.glob("*.txt"))
            shards = SHARDS if max(counts) > FEW_CORES else FEW_SHARDS
            paths = [scratch / f"{number:02}.jsonl.gz" for number in range(shards)]
            with ProcessPoolExecutor(usable) as pool:
                many = [*pool.map(partial(write_shard, sources, megabytes * 1e6 / SHARDS), paths)]
            few = many[:FEW_SHARDS]
        rows = gzip.decompress(many[0].read_bytes()).splitlines()
        train_tokenizer((json.loads(row)["text"] for row in rows), 32_768).save(tokenizer)
        for number, cores in enumerate(counts):
            if cores > usable:
                print(f"{cores} cores: left out, since there are {usable}")
                continue
            os.sched_setaffinity(0, allowed[:cores])
            corpus, before = few if cores <= FEW_CORES else many, cpu_seconds()
            flags = ["--out", scratch / str(number), "--set", f"data.tokenizer={tokenizer}"]
            run = measure([*SHOESTRING, "prepare", *corpus, *flags, "--json"], cold=True)
            size, busy = json.loads(run.output)["bytes"] / 1e6, cpu_seconds() - before
            print(
                f"{cores} cores: {size:.0f} MB in {run.seconds:.1f} s, {size / run.seconds:.1f} "
                f"MB/s, {busy:.1f} s of CPU, {run.peak_bytes / 1e6:.0f} MB in the largest process",
                flush=True,
            )


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def by_size(books: Path) -> None:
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, nargs="?", help="holds train-*.jsonl.gz")
    parser.add_argument("--cores", type=int, nargs="+", help="time the command on each number")
    parser.add_argument("--text", type=Path, help="a text file to take the words from")
    parser.add_argument("--megabytes", type=float, default=200, help="to make up, for many cores")
    given = parser.parse_args()
    if given.cores:
        by_cores(given.cores, given.books, given.text, given.megabytes)
    elif given.books:
        by_size(given.books)
    else:
        parser.error("Name the books, or give --cores.")
