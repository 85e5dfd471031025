"""What fine-tuning reaches, next to transformers on the same job."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

from measuring import BASELINES, SHOESTRING, measure

BERT, FLAN = "google-bert/bert-base-uncased", "google/flan-t5-small"
DISTILBERT, SMOL = "distilbert/distilbert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = BASELINES / "hf_finetuning.py"


def run(*words: object) -> dict:
    return json.loads(measure([*SHOESTRING, *words, "--json"]).output)


def tune(model: object, task: str, tasks: Path, budget: str) -> dict:
    with tempfile.TemporaryDirectory() as out:
        words = ["--task", task, "--data", tasks, "--budget", budget, "--out", out]
        return run("finetune", model, *words, "--set", "eval.every=null")


def race(model: str, budget: str, tasks: Path) -> None:
    """On SST-2. The Trainer gets the time that we took."""
    ours = tune(model, "sst2", tasks, budget)
    seconds, accuracy = ours["training_seconds"], ours["valid"]["accuracy"]
    speed = f"{ours['tokens'] / seconds:.0f} tokens/s"
    print(f"shoestring: {accuracy:.1%} after {ours['steps']} updates in {seconds:.0f} s, {speed}")
    print("Trainer:", measure([PEER, "sst2", model, tasks, seconds]).output.splitlines()[-1])


def chat(tasks: Path) -> None:
    with tempfile.TemporaryDirectory() as out:
        words = ["--task", "chat", "--data", tasks / "dolly", "--budget", "5m", "--out", out]
        done = measure([*SHOESTRING, "finetune", SMOL, *words, "--set", "lora.rank=8", "--json"])
    summary = json.loads(done.output)
    before, after = summary["baselines"]["before"]["loss"], summary["valid"]["loss"]
    memory = f"{done.peak_bytes / 1e9:.2f} GB"
    print(f"Loss {before:.3f}, and {after:.3f} after {summary['steps']} updates, in {memory}")


def small(tasks: Path) -> None:
    with tempfile.TemporaryDirectory() as model:
        run("train", "sample", "--recipe", "encoder", "--budget", "60s", "--out", model)
        print(f"SST-2: {tune(model, 'sst2', tasks, '60s')['valid']['accuracy']:.1%}")


def sni(tasks: Path) -> None:
    print(f"shoestring: {run('evaluate', FLAN, tasks / 'sni', '--task', 'sni')['rouge_l']:.3f}")
    print("transformers:", measure([PEER, "sni", FLAN, tasks]).output.strip())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"bert": partial(race, BERT, "5m"), "distilbert": partial(race, DISTILBERT, "150steps")}
    parts |= {"small": small, "sni": sni, "chat": chat}
    parser.add_argument("part", choices=parts)
    parser.add_argument("tasks", type=Path, help="holds GLUE's folders, sni and dolly")
    args = parser.parse_args()
    parts[args.part](args.tasks)
