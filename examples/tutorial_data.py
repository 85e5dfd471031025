"""Make the tutorial's files in the working directory, from the six bundled books."""

import csv
import json
import random
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

BOOKS = {
    "alices-adventures-in-wonderland": "Carroll",
    "black-beauty": "Sewell",
    "pride-and-prejudice": "Austen",
    "the-time-machine": "Wells",
    "the-wonderful-wizard-of-oz": "Baum",
    "treasure-island": "Stevenson",
}
LABELLED, HELD_OUT, WORDS = 5, 40, 100  # passages of each book, and the least words in one


def passages(text: str) -> Iterator[str]:
    words: list[str] = []
    for paragraph in text.split("\n\n"):
        words += paragraph.split()
        if len(words) >= WORDS:
            yield " ".join(words)
            words = []


rng, unlabelled, train, dev, new = random.Random(0), [], [], [], []
for book, author in BOOKS.items():
    text = (files("shoestring") / "data" / "sample" / f"{book}.txt").read_text(encoding="utf-8")
    whole = [*passages(text)]
    split = len(whole) * 3 // 4  # pretraining must not see what the classifier is scored on
    unlabelled += whole[:split]
    train += [(passage, author) for passage in rng.sample(whole[:split], LABELLED)]
    first, *others = rng.sample(whole[split:], HELD_OUT + 1)
    dev += [(passage, author) for passage in others]
    new.append(first)

rng.shuffle(unlabelled)
lines = "".join(json.dumps({"text": passage}) + "\n" for passage in unlabelled)
Path("passages.jsonl").write_text(lines, encoding="utf-8")
Path("authors").mkdir(exist_ok=True)
for name, rows in {"train": train, "dev": dev}.items():
    with Path("authors", f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
Path("new.txt").write_text("\n".join(new) + "\n", encoding="utf-8")
