"""shoestring and the Hugging Face Trainer on one tokenizer, or on one model. See also race.py.

    python benchmarks/like_for_like.py FOLDER [encoder] [seq2seq] [identical]

FOLDER holds train-*.jsonl.gz and valid.jsonl.gz: split_files.py makes one. Run it with nothing else
running. --trainer "--width 512 --batch 64" sizes the Trainer for a faster machine.
"""

import argparse
import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from measuring import BASELINES, KEEP_MEMORY, SHOESTRING, measure, set_flags

PARTS = ["encoder", "seq2seq", "identical"]
IDENTICAL = {"width": 256, "layers": 4, "batch": 16, "vocab": 4096, "length": 256}
AS_THE_TRAINER = {
    "model": {"design": "llama", "width": 256, "layers": 4, "heads": 4, "feed_forward": 768},
    "data": {"vocab_size": 4096, "length": 256},
    "batch": {"size": 16, "short_until": 0},
    "optimizer": {"name": "adamw", "tables": "dense"},
    "softmax": {"sampled_until": 0},
}
PEAK = """
from shoestring.distributed.device import Hardware
from shoestring.settings.schema import Settings
print(max(Hardware.choose(Settings()).peak_flops() for _ in range(5)))
"""


class Result(NamedTuple):
    folder: Path
    seconds: int
    report: dict
    peak_bytes: int


def run(words: list, folder: Path, seconds: int, **variables: str) -> Result:
    measured = measure(words, **variables)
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
    return run([*words, *args.trainer.split(), *flags], out, seconds, **KEEP_MEMORY)


def show(name: str, result: Result) -> None:
    """Both get the same masks."""
    words = [*SHOESTRING, "evaluate", result.folder, args.corpus / "valid.jsonl.gz", "--json"]
    print(
        f"{name:8}{result.seconds:6} s  loss {json.loads(measure(words).output)['loss']:.4f}"
        f"{result.report['tokens']:13,} tokens  {result.peak_bytes / 1e9:.2f} GB",
        flush=True,
    )


def quality(recipe: str) -> None:
    prepared, size = Path(scratch, recipe), f"data.vocab_size={args.vocab}"
    words = ["prepare", args.corpus / "train-*", "--recipe", recipe, "--set", size]
    measure([*SHOESTRING, *words, "--out", prepared])
    show(recipe, ours(prepared, recipe, args.seconds))
    show("Trainer", theirs("trainer_denoisers.py", [prepared, recipe], args.trainer_seconds))


def identical() -> None:
    """The same Llama, batch, AdamW and exact loss."""
    settings = [f"{s}.{k}={v}" for s, keys in AS_THE_TRAINER.items() for k, v in keys.items()]
    settings, seconds = [*settings, "model.spelling=false"], args.seconds
    flags = [f"--{name}={value}" for name, value in IDENTICAL.items()]
    peer = theirs("trainer_decoder.py", [args.corpus], seconds, flags)
    other = peer.report["tokens"] / seconds
    print(f"Trainer          {other:9,.0f} tokens/s  {peer.peak_bytes / 1e9:.2f} GB on the host")
    own = ours(args.corpus / "train-*", "gpt", seconds, settings)
    speed, peak = own.report["tokens"] / seconds, float(measure(["-c", PEAK]).output)
    print(
        f"shoestring       {speed:9,.0f} tokens/s  {own.peak_bytes / 1e9:.2f} GB  "
        f"{speed / other:.2f} times as fast  "
        f"{own.report['flops'] / seconds / peak:.0%} of the matrix-multiply peak"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--trainer-seconds", type=int, default=240, help="for encoder and seq2seq")
    parser.add_argument("--trainer", default="", help="flags for the Trainer's script")
    parser.add_argument("--vocab", type=int, default=8192, help="of encoder and seq2seq")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in args.parts:
            identical() if part == "identical" else quality(part)
