"""What fine-tuning reaches, next to transformers on the same job."""

import argparse
import json
import tempfile
from pathlib import Path

from measuring import BASELINES, SHOESTRING, measure

BERT, FLAN = "google-bert/bert-base-uncased", "google/flan-t5-small"
PEER = BASELINES / "hf_finetuning.py"


def run(*words: object) -> dict:
    return json.loads(measure([*SHOESTRING, *words, "--json"]).output)


def tune(model: object, task: str, tasks: Path, budget: str) -> dict:
    with tempfile.TemporaryDirectory() as out:
        words = ["--task", task, "--data", tasks, "--budget", budget, "--out", out]
        return run("finetune", model, *words, "--set", "eval.every=null")


def bert(tasks: Path) -> None:
    ours = tune(BERT, "sst2", tasks, "5m")
    print(f"shoestring: {ours['valid']['accuracy']:.1%} after {ours['steps']} updates", flush=True)
    print(
        "Trainer:",
        measure([PEER, "sst2", BERT, tasks, 300]).output.splitlines()[-1],
    )


def small(tasks: Path) -> None:
    with tempfile.TemporaryDirectory() as model:
        run("train", "sample", "--recipe", "encoder", "--budget", "60s", "--out", model)
        print(f"SST-2: {tune(model, 'sst2', tasks, '60s')['valid']['accuracy']:.1%}")


def sni(tasks: Path) -> None:
    print(f"shoestring: {run('evaluate', FLAN, tasks / 'sni', '--task', 'sni')['rouge_l']:.3f}")
    print("transformers:", measure([PEER, "sni", FLAN, tasks]).output.strip())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["bert", "small", "sni"])
    parser.add_argument("tasks", type=Path, help="holds GLUE's folders, such as SST-2, and sni")
    args = parser.parse_args()
    {"bert": bert, "small": small, "sni": sni}[args.part](args.tasks)
