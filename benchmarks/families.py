"""Every recipe on the sample, then the encoders and encoder-decoders on one tokenizer."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from measuring import SHOESTRING, measure

import shoestring
from shoestring.data.token_store import TokenStore

RIVALS = ("encoder", "bert", "crammed-bert", "seq2seq", "t5")
VOCABULARY = 4096


def train(corpus: object, recipe: str, budget: str, baseline: float) -> None:
    with tempfile.TemporaryDirectory() as out:
        words = ["train", corpus, "--recipe", recipe, "--budget", budget, "--out", out, "--json"]
        run = measure([*SHOESTRING, *words, "--set", f"data.vocab_size={VOCABULARY}"])
    valid = json.loads(run.output)["valid"]
    print(
        f"{recipe:13}{budget:>5}  loss {valid['loss']:.3f}, {baseline - valid['loss']:.2f} below; "
        f"accuracy {valid['accuracy']:.1%}; {run.seconds:.0f} s in all",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, help="holds train-*.jsonl.gz and valid.jsonl.gz")
    parser.add_argument("recipes", nargs="*", default=list(shoestring.recipes()))
    args = parser.parse_args()
    books, chosen = args.books, args.recipes
    print(f"The sample, against a uniform guess of {np.log(VOCABULARY):.3f}")
    for recipe in chosen:
        train("sample", recipe, "20s", np.log(VOCABULARY))
    with tempfile.TemporaryDirectory() as folder:
        text, valid = books / "train-*", books / "valid.jsonl.gz"
        shoestring.prepare(text, folder, valid=valid, settings={"data.vocab_size": VOCABULARY})
        store = TokenStore(Path(folder))
        chances = (store.counts[0] + 1) / (store.counts[0] + 1).sum()
        unigram = -np.log(chances[store.valid.tokens]).mean()
        print(f"The books, against a unigram loss of {unigram:.3f}")
        for recipe in (recipe for recipe in RIVALS if recipe in chosen):
            train(folder, recipe, "120s", unigram)
