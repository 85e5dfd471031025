"""What fine-tuning reaches, next to transformers on the same job."""

import argparse
import json
import tempfile
from pathlib import Path

from measuring import BASELINES, SHOESTRING, measure, set_flags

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


def glue(tasks: Path, books: Path) -> None:
    with tempfile.TemporaryDirectory() as trained, tempfile.TemporaryDirectory() as blank:
        run("train", books / "train-*", "--recipe", "encoder", "--budget", "10m", "--out", trained)
        untrained = ["optimizer.lr=0", "model.init=normal", "max_steps=1", "compile=false"]
        flags = set_flags(untrained)
        run("train", "--config", Path(trained, "config.yaml"), *flags, "--out", blank)
        for name, model in (("Pretrained", trained), ("Random", blank)):
            summary = tune(model, "glue", tasks, "20s")
            print(f"{name}: average {summary['valid']['average']:.3f}")
            for task, result in summary["tasks"].items():
                print(
                    f"  {task}",
                    {key: round(v, 3) for key, v in result["valid"].items()},
                    flush=True,
                )


def sni(tasks: Path) -> None:
    print(f"shoestring: {run('evaluate', FLAN, tasks / 'sni', '--task', 'sni')['rouge_l']:.3f}")
    print("transformers:", measure([PEER, "sni", FLAN, tasks]).output.strip())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["bert", "small", "glue", "sni"])
    parser.add_argument("tasks", type=Path, help="holds GLUE's folders, such as SST-2, and sni")
    parser.add_argument("books", type=Path, nargs="?", help="what the part glue pretrains on")
    args = parser.parse_args()
    if args.part != "glue":
        {"bert": bert, "small": small, "sni": sni}[args.part](args.tasks)
    elif args.books:
        glue(args.tasks, args.books)
    else:
        parser.error("the part glue needs books")
