"""Decoders at equal time: shoestring, its last release, the Trainer, and an n-gram model.

    python benchmarks/race.py FOLDER [ENTRANT...] [--seconds 120] [--blimp FOLDER]

FOLDER holds train-*.jsonl.gz and valid.jsonl.gz: split_files.py makes one. Run it from a clone,
with nothing else running. Every command starts with cold caches. Results stay in --out, so the same
command goes on after a stop.
"""

import argparse
import json
import shutil
import subprocess
from pathlib import Path

from measuring import BASELINES, KEEP_MEMORY, SHOESTRING, measure, set_flags

RELEASE = "c227dc1"


def ours(out: Path, *more: object, times: float = 1, **variables: str) -> dict:
    words = ["train", args.corpus / "train-*", "--budget", f"{times * args.seconds}s", *more]
    return timed([*SHOESTRING, *words, "--out", out, "--json"], out / "model", **variables)


def release(out: Path, times: float) -> dict:
    source = args.out / RELEASE
    if not source.exists():
        archive = f"{source.absolute()}.tar"
        clone = Path(__file__).parent.parent
        subprocess.run(["git", "-C", clone, "archive", "-o", archive, RELEASE, "src"], check=True)
        shutil.unpack_archive(archive, source, filter="data")
    return ours(out, times=times, PYTHONPATH=str(source / "src"))


def trainer(out: Path, *flags: object) -> dict:
    words = [BASELINES / "trainer_decoder.py", args.corpus, out, "--seconds", args.seconds]
    return timed([*words, *args.trainer.split(), *flags], out, **KEEP_MEMORY) | {
        "training": args.seconds
    }


def ngram(_: Path) -> dict:
    blimp = ["--blimp", args.blimp, "--pairs", args.pairs] if args.blimp else []
    run = measure([BASELINES / "ngram.py", tokenizer_of("trainer"), args.corpus, *blimp])
    report = json.loads(run.output)
    return report | {"training": report["seconds"], "whole": run.seconds, "bytes": run.peak_bytes}


def tokenizer_of(name: str) -> Path:
    return Path(result(name)["model"], "tokenizer.json")


def trainers_vocabulary() -> int:
    return json.loads(tokenizer_of("trainer").with_name("config.json").read_bytes())["vocab_size"]


ENTRANTS = {
    "gpt": ours,
    "gpt-max": lambda out: ours(out, "--recipe", "gpt-max"),
    "release": lambda out: release(out, args.release_times),
    "trainer": trainer,
    "trainer-our-tokenizer": lambda out: trainer(out, "--tokenizer", tokenizer_of("gpt")),
    "gpt-trainers-vocabulary": lambda out: ours(
        out, *set_flags([f"data.vocab_size={trainers_vocabulary()}"])
    ),
    "ngram": ngram,
}


def timed(words: list, model: Path, **variables: str) -> dict:
    run = measure(words, cold=True, **variables)
    report = json.loads(run.output.splitlines()[-1])
    return {
        "model": str(model),
        "training": report.get("training_seconds"),
        "whole": run.seconds,
        "bytes": run.peak_bytes,
        "tokens": report["tokens"],
    }


def scores(model: str) -> dict:
    """Bits per byte by transformers alone."""
    words = [BASELINES / "score_export.py", model, args.corpus / "valid.jsonl.gz", "--custom-code"]
    found = {"bits_per_byte": float(measure(words, **KEEP_MEMORY).output)}
    if args.blimp:
        words = ["evaluate", model, args.blimp, "--task", "blimp", "--json"]
        words += set_flags([f"task.max_instances={args.pairs}"])
        found["blimp"] = json.loads(measure([*SHOESTRING, *words]).output)["accuracy"]
    return found


def result(name: str) -> dict:
    kept, out = args.out / f"{name}.json", args.out / name
    if not kept.exists():
        shutil.rmtree(out, ignore_errors=True)  # half a run would be resumed, and timed wrongly
        found = ENTRANTS[name](out)
        kept.write_text(json.dumps(found | scores(found["model"]) if "model" in found else found))
    return json.loads(kept.read_bytes())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("entrants", nargs="*", default=[*ENTRANTS], help=", ".join(ENTRANTS))
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--release-times", type=float, default=2, help="its multiple of them")
    parser.add_argument("--trainer", default="", help="flags for the Trainer's script")
    parser.add_argument("--blimp", type=Path)
    parser.add_argument("--pairs", type=int, default=200, help="of each BLiMP file")
    parser.add_argument("--out", type=Path, default=Path("runs/race"))
    args = parser.parse_args()
    if unknown := {*args.entrants} - {*ENTRANTS}:
        parser.error(f"There is no entrant {min(unknown)}.")
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.entrants:
        row = result(name)
        print(
            f"{name:24}{row['training']:5.0f} s training {row['whole']:5.0f} s in all "
            f"{row['bytes'] / 1e9:5.2f} GB {row.get('tokens', 0):12,} tokens  "
            f"{row['bits_per_byte']:.4f} bits per byte"
            + (f"  BLiMP {row['blimp']:.1%}" if "blimp" in row else ""),
            flush=True,
        )
