"""shoestring against the Hugging Face Trainer, in one sitting, on whichever device torch finds.

    python benchmarks/against_trainer.py FOLDER [gpt] [gpt-max] [encoder] [seq2seq] [identical]

FOLDER holds train-*.jsonl.gz and valid.jsonl.gz: split_files.py makes one. Run it with nothing else
running. --trainer "--width 512 --batch 64" sizes the Trainer for a faster machine.
"""

import argparse
import json
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from measuring import BASELINES, SHOESTRING, measure, set_flags

PARTS = ["gpt", "gpt-max", "encoder", "seq2seq", "identical"]
IDENTICAL = {"width": 256, "layers": 4, "batch": 16, "vocab": 4096, "length": 256}
AS_THE_TRAINER = {
    "model": {"design": "llama", "width": 256, "layers": 4, "heads": 4, "feed_forward": 768},
    "data": {"vocab_size": 4096, "length": 256},
    "batch": {"size": 16, "short_until": 0},
    "optimizer": {"name": "adamw", "tables": "dense"},
    "softmax": {"sampled_until": 0},
}
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}  # to score sooner
PEAK = """
from shoestring.distributed.device import Hardware
from shoestring.settings.schema import Settings
print(max(Hardware.choose(Settings(precision="%s")).peak_flops() for _ in range(5)))
"""


class Result(NamedTuple):
    folder: Path
    seconds: int
    report: dict
    peak_bytes: int


def run(words: list, folder: Path, seconds: int) -> Result:
    measured = measure(words)
    return Result(
        folder, seconds, json.loads(measured.output.splitlines()[-1]), measured.peak_bytes
    )


def ours(corpus: Path, recipe: str, seconds: int, settings: Iterable[str] = ()) -> Result:
    out = Path(tempfile.mkdtemp(dir=scratch))
    words = [*SHOESTRING, "train", corpus, "--recipe", recipe, "--budget", f"{seconds}s"]
    words += set_flags([*settings, "eval.enabled=false"])
    return run([*words, "--seed", args.seed, "--out", out, "--json"], out / "model", seconds)


def theirs(script: str, inputs: list, seconds: int, flags: Iterable[str] = ()) -> Result:
    out = Path(tempfile.mkdtemp(dir=scratch))
    words = [BASELINES / script, *inputs, out, "--seconds", seconds, "--seed", args.seed]
    return run([*words, *args.trainer.split(), *flags], out, seconds)


def scored(name: str, result: Result, is_decoder: bool) -> float:
    """transformers scores decoders, in bits per byte. The others get the same masks."""
    valid = args.corpus / "valid.jsonl.gz"
    if is_decoder:
        words = [BASELINES / "score_export.py", result.folder, valid, "--custom-code"]
        score = float(measure(words, **KEEP_MEMORY).output)
    else:
        words = [*SHOESTRING, "evaluate", result.folder, valid, "--json"]
        score = json.loads(measure(words).output)["loss"]
    print(
        f"{name:8}{result.seconds:6} s  {score:.4f} {'bits per byte' if is_decoder else 'nats'}"
        f"{result.report['tokens']:13,} tokens  {result.peak_bytes / 1e9:.2f} GB",
        flush=True,
    )
    return score


@cache
def trainer_scores(script: str, *inputs: object) -> list[float]:
    results = (theirs(script, list(inputs), seconds) for seconds in args.trainer_seconds)
    return [scored("Trainer", result, len(inputs) == 1) for result in results]


def lead(score: float, seconds: int, peers: list[float]) -> str:
    """Between two of the Trainer's budgets, its score is taken as linear in log time."""
    times, said = np.log(args.trainer_seconds), []
    if times[0] <= np.log(seconds) <= times[-1]:
        said.append(
            f"{score / np.interp(np.log(seconds), times, peers):.3f} of its score in that time"
        )
    best = np.minimum.accumulate(peers)
    needed = np.exp(np.interp(score, best[::-1], times[::-1])) / seconds
    bound = "over " if score < best[-1] else "under " if score > best[0] else ""
    return "; ".join([*said, f"it needs {bound}{needed:.1f} times as long"])


def quality(recipe: str) -> None:
    corpus, peer = args.corpus / "train-*", ("trainer_decoder.py", args.corpus)
    is_decoder = recipe.startswith("gpt")
    if not is_decoder:
        prepared = Path(scratch, recipe)
        size = f"data.vocab_size={args.vocab}"
        measure(
            [*SHOESTRING, "prepare", corpus, "--recipe", recipe, "--set", size, "--out", prepared]
        )
        corpus, peer = prepared, ("trainer_denoisers.py", prepared, recipe)
    budgets = args.seconds if recipe != "gpt-max" else args.max_seconds or args.seconds
    scores = {s: scored(recipe, ours(corpus, recipe, s), is_decoder) for s in budgets}
    peers = trainer_scores(*peer)
    for seconds, score in scores.items():
        print(f"{recipe} at {seconds} s against the Trainer: {lead(score, seconds, peers)}")


def identical() -> None:
    """The same Llama, batch, AdamW and exact loss."""
    settings = [f"{s}.{k}={v}" for s, keys in AS_THE_TRAINER.items() for k, v in keys.items()]
    settings, seconds = [*settings, "model.spelling=false"], min(args.seconds)
    flags = [f"--{name}={value}" for name, value in IDENTICAL.items()]
    peer = theirs("trainer_decoder.py", [args.corpus], seconds, flags)
    other = peer.report["tokens"] / seconds
    print(f"Trainer          {other:9,.0f} tokens/s  {peer.peak_bytes / 1e9:.2f} GB on the host")
    for precision in ("auto", "fp32"):
        own = ours(args.corpus / "train-*", "gpt", seconds, [*settings, f"precision={precision}"])
        speed, peak = own.report["tokens"] / seconds, measure(["-c", PEAK % precision]).output
        print(
            f"shoestring, {precision} {speed:9,.0f} tokens/s  {own.peak_bytes / 1e9:.2f} GB  "
            f"{speed / other:.2f} times as fast  "
            f"{own.report['flops'] / seconds / float(peak):.0%} of the matrix-multiply peak"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--seconds", type=int, nargs="+", default=[120])
    parser.add_argument("--max-seconds", type=int, nargs="+", help="gpt-max's, if they differ")
    parser.add_argument("--trainer-seconds", type=int, nargs="+", default=[120, 1200])
    parser.add_argument("--trainer", default="", help="flags for the Trainer's script")
    parser.add_argument("--vocab", type=int, default=8192, help="of encoder and seq2seq")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.trainer_seconds.sort()
    with tempfile.TemporaryDirectory() as scratch:
        for part in args.parts:
            identical() if part == "identical" else quality(part)
