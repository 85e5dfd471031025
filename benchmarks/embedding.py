"""Vectors and speed of `shoestring embed`, beside sentence-transformers on the same sentences.

Both get loaded models and strings, and take turns. Time is the CPU time of this process.
"""

import argparse
import re
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

import shoestring
from shoestring.readers.sources import find_files

_TOLERANCE = 1e-3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--text", type=Path, help="prose to take sentences from; else `sample`")
    parser.add_argument("--sentences", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    prose = " ".join((arguments.text or min(find_files(["sample"]))).read_text("utf-8").split())
    texts = re.split(r"(?<=[.!?]) ", prose)[: arguments.sentences]
    ours = shoestring.load(arguments.model, settings={"device": "cpu"})
    theirs = SentenceTransformer(arguments.model, device="cpu")
    programs = {
        "shoestring": ours.embed,
        "sentence-transformers": lambda texts: theirs.encode(texts, normalize_embeddings=True),
    }
    vectors, rates = {}, {name: [] for name in programs}
    for embed in programs.values():
        embed(texts[:8])
    for _ in range(arguments.rounds):
        for name, embed in programs.items():
            start = time.process_time()
            vectors[name] = embed(texts)
            rates[name].append(len(texts) / (time.process_time() - start))
    for name, each in rates.items():
        spread = f"{min(each):.0f} to {max(each):.0f}"
        print(f"{name}: {statistics.median(each):.0f} sentences per CPU second ({spread})")
    difference = np.abs(np.subtract(*vectors.values())).max()
    print(f"Largest difference over {len(texts)} vectors: {difference:.1e}")
    if difference > _TOLERANCE:
        sys.exit(f"They should agree to {_TOLERANCE}.")


if __name__ == "__main__":
    main()
