"""Is the GPU path right, and how fast is it? One command of at most 8 minutes, with no network.

Each part runs in a process of its own. One that fails or runs out of time is reported, and the
others go on. OUT/results.json has all that was found so far, and OUT/*.log each part's output.
"""

import argparse
import csv
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from pack import pack

import shoestring
from shoestring.budget.plans import plan_update
from shoestring.data.token_store import TokenStore
from shoestring.distributed.device import Hardware
from shoestring.distributed.group import ProcessGroup
from shoestring.engine.batches import BatchLoader
from shoestring.events import Usage
from shoestring.models.init import meta_model
from shoestring.objectives.data_module import PretrainDataModule
from shoestring.planning.cards import CARDS, card_of
from shoestring.planning.memory import peak_memory
from shoestring.settings.keys import updated
from shoestring.settings.schema import Settings
from shoestring.utils.global_state import configure_process

BOOK = Path(shoestring.__file__).parent / "data/sample/the-time-machine.txt"
FAMILIES = {"gpt": 2048, "encoder": 512, "seq2seq": 512}  # with the length of a row
UPDATES, UNTIMED = 12, 3
TINY = {
    "model.width": 64,
    "model.layers": 2,
    "model.heads": 2,
    "model.dropout": 0,  # each device draws its own
    "data.vocab_size": 1000,
    "data.length": 64,
    "batch.size": 16,
    "batch.micro": 8,
    "eval.every": None,
    "eval.max_examples": 16,
    "compile": False,
}


def check(args: argparse.Namespace, recipe: str) -> dict:
    """The same run on the CPU and on the device, then the rest of a model's life there."""
    same = shoestring.plan(BOOK, "10steps", recipe=recipe, settings=TINY).settings
    fixed = TINY | {"softmax.sampled_until": same.softmax.sampled_until}
    ways = {"cpu": {"device": "cpu", "precision": "fp32"}, "fp32": {"precision": "fp32"}, "own": {}}
    folder, losses = args.scratch / recipe, {}
    for name, way in ways.items():
        run = shoestring.train(
            BOOK, "10steps", recipe=recipe, out=folder / name, settings=fixed | way, quiet=True
        )
        losses[name] = run.summary["valid"]["loss"]
    can_classify = find_spec("sklearn") is not None  # it and SciPy are too large for the pack
    if can_classify:
        _classify(run.folder, folder)
    if recipe != "embedder":
        shoestring.generate(run.folder, "It was a [MASK] day", max_tokens=8)
    shoestring.export(run.folder, folder / "export")
    gaps = {name: abs(losses[name] / losses["cpu"] - 1) for name in ("fp32", "own")}
    return {
        "ok": gaps["fp32"] < 1e-3 and gaps["own"] < 2e-2,
        "loss on the CPU": losses["cpu"],
        "gap in fp32": gaps["fp32"],
        f"gap in its own {run.settings.precision}": gaps["own"],
        "fine-tuning": "checked" if can_classify else "left out for lack of scikit-learn",
    }


def _classify(base: Path, folder: Path) -> None:
    labels = folder / "labels.csv"
    with labels.open("w", encoding="utf-8", newline="") as file:
        rows = ((f"Day {n} was {word}.", word) for n in range(20) for word in ("good", "bad"))
        csv.writer(file).writerows([("text", "label"), *rows])
    tuned = shoestring.finetune(
        base, "classify", labels, "3steps", out=folder / "tuned", quiet=True
    )
    shoestring.predict(tuned.folder, labels)


def resume(args: argparse.Namespace, kernels: str) -> dict:
    """`deterministic` kernels must give equal weights, and `fast` ones nearly the same loss."""
    status = run_part(args, f"die:{kernels}", args.seconds).returncode
    resumed, unbroken = (_resumable(args, kernels, name) for name in ("killed", "unbroken"))
    gap = abs(resumed["valid"]["loss"] / unbroken["valid"]["loss"] - 1)
    is_equal = resumed["weights_sha256"] == unbroken["weights_sha256"]
    is_near = is_equal if kernels == "deterministic" else gap < 1e-2
    return {
        "ok": bool(status and resumed["resumed_from_step"] and is_near),
        "resumed from update": resumed["resumed_from_step"],
        "equal weights": is_equal,
        "gap in loss": gap,
    }


def die(args: argparse.Namespace, kernels: str) -> dict:
    def kill(event: shoestring.Event) -> None:
        if isinstance(event, shoestring.Saved) and event.step >= 10:
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    return _resumable(args, kernels, "killed", observers=kill)


def _resumable(args: argparse.Namespace, kernels: str, name: str, **more: object) -> dict:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # which deterministic products need
    torch.use_deterministic_algorithms(kernels == "deterministic")
    settings = TINY | {"model.dropout": 0.1, "checkpoint.every": "5steps", "batch.short_until": 0}
    settings["compile"] = not args.small
    out = args.scratch / kernels / name
    return shoestring.train(BOOK, "40steps", out=out, settings=settings, quiet=True, **more).summary


def speed_settings(recipe: str, small: bool) -> dict:
    """All else is left to the defaults, the micro-batch included."""
    length = FAMILIES.get(recipe, 512) // (16 if small else 1)
    return {
        "model.width": 64 if small else 768,
        "model.layers": 2 if small else 12,
        "model.dropout": 0,  # as with enough text
        "data.length": length,
        "batch.size": (2**10 if small else 2**19) // length,
        "compile": not small,
        "eval.enabled": False,
        "checkpoint.enabled": False,
    }


def speed(args: argparse.Namespace, recipe: str) -> dict:
    costs, meter = [], Meter()

    def watch(event: shoestring.Event) -> None:
        if isinstance(event, shoestring.Updated):
            costs.append(event.cost)
            meter.note(event.step)

    run = shoestring.train(
        args.scratch / "corpus",
        f"{UPDATES}steps",
        recipe=recipe,
        out=args.scratch / f"speed-{recipe}",
        settings=speed_settings(recipe, args.small),
        observers=watch,
        quiet=True,
    )
    settings, cost = run.settings, sum(costs[UNTIMED:], Usage())
    planned = peak_memory(
        settings,
        settings.architecture(),
        settings.batch.micro,
        precision=settings.precision,
        compiled=settings.compile == "true",
    )
    return meter.report(cost) | {
        "planned GB": planned / 1e9,
        "rows per pass": settings.batch.micro,
        "set-up seconds": run.summary["setup_seconds"],
    }


def trainer(args: argparse.Namespace, _: str) -> dict:
    """The same decoder, rows and passes under the Trainer, compiled and with fused AdamW."""
    import transformers as hf

    ours = args.scratch / "speed-gpt"
    summary, meter, ends = json.loads((ours / "summary.json").read_bytes()), Meter(), []
    settings = shoestring.plan(config=ours / "config.yaml").settings
    batch, length = settings.batch, settings.data.length
    config = hf.AutoConfig.from_pretrained(ours / "model", use_cache=False)
    ids = torch.tensor(TokenStore(args.scratch / "corpus").train.tokens.astype(np.int64))
    rows = ids[: len(ids) // length * length].view(-1, length)
    rows = rows[torch.arange(UPDATES * batch.size) % len(rows)]

    def collate(some: list[torch.Tensor]) -> dict:
        # Without this, a compiled model builds a mask and loses the fastest attention kernel.
        no_mask = {"full_attention": None}
        return {"input_ids": (x := torch.stack(some)), "labels": x, "attention_mask": no_mask}

    class Timing(hf.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(meter.hardware.now())
            meter.note(len(ends))

    arguments = hf.TrainingArguments(
        args.scratch / "trainer",
        max_steps=UPDATES,
        per_device_train_batch_size=batch.micro,
        gradient_accumulation_steps=batch.size // batch.micro,
        bf16=settings.precision == "bf16" and not args.small,
        fp16=settings.precision == "fp16" and not args.small,
        use_cpu=args.small,
        torch_compile=not args.small,
        optim="adamw_torch_fused",
        logging_nan_inf_filter=False,  # it would wait for the device after every pass
        remove_unused_columns=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    model = hf.AutoModelForCausalLM.from_config(config)
    hf.Trainer(model, arguments, collate, rows, callbacks=[Timing()]).train()
    tokens = (UPDATES - UNTIMED) * batch.size // batch.micro * batch.micro * length
    flops = tokens * summary["flops"] / summary["tokens"]
    return meter.report(Usage(ends[-1] - ends[UNTIMED - 1], 0, tokens, flops))


class Meter:
    def __init__(self) -> None:
        self.hardware, self._peak = Hardware.choose(Settings()), 0
        self._module = self.hardware.backend.module

    def note(self, step: int) -> None:
        if hasattr(self._module, "max_memory_allocated"):
            self._peak = self._module.max_memory_allocated()
            if step == 1:  # compiling has peaks of its own
                self._module.reset_peak_memory_stats()

    def report(self, cost: Usage) -> dict:
        card = card_of(self.hardware.backend.describe(self.hardware.device))
        basis = "the datasheet's peak" if card else "the measured peak"
        peak = card.peak(self.hardware.precision) if card else self.hardware.peak_flops()
        return {
            "tokens per second": round(cost.tokens / cost.seconds),
            f"share of {basis}": cost.flops / cost.seconds / peak,
            "peak GB": self._peak / 1e9 or None,
        }


def host(args: argparse.Namespace, recipe: str) -> dict:
    """Reading and collating for one of eight processes, beside an update on H100s at 45%."""
    corpus, group = args.scratch / "corpus", ProcessGroup(0, 8)
    asked = speed_settings(recipe, small=False) | {"softmax.sampled_until": 0}
    settings = shoestring.plan(corpus, "1000steps", recipe=recipe, settings=asked).settings
    data = PretrainDataModule(TokenStore(corpus))
    module = data.module(meta_model(settings.architecture()), settings)
    loader = BatchLoader(module, Hardware(torch.device("cpu"), "fp32", group))
    plan = replace(plan_update(settings, 0, 0.9), micro=settings.batch.size // 8)
    examples, times = data.examples(updated(settings, {"device": "cuda"})), []
    configure_process()
    for step in range(UPDATES):
        start = time.perf_counter()
        share = loader.share(loader.read(examples, step * plan.rows, plan), plan, sync=False)
        times.append(time.perf_counter() - start)
    seconds = statistics.median(times)
    on_gpu = share.totals.flops / (0.45 * CARDS["h100"].peak())
    return {"milliseconds": 1e3 * seconds, "share of an update": seconds / on_gpu}


def corpus(args: argparse.Namespace, _: str) -> dict:
    """A few megabytes of made-up words, with enough rare ones to fill the vocabulary."""
    random, letters = np.random.default_rng(0), [*"etaoinshrdlucmfw"]
    words = ["".join(random.choice(letters, 2 + n.bit_length() // 3)) for n in range(60_000)]
    chances = 1 / np.arange(10, len(words) + 10)
    documents = random.choice(words, (1500, 40, 15), p=chances / chances.sum())
    lines = (json.dumps({"text": ". ".join(map(" ".join, each))}) for each in documents)
    (text := args.scratch / "words.jsonl").write_text("\n".join(lines), encoding="utf-8")
    settings = {"data.vocab_size": 2048 if args.small else 32_768}
    shoestring.prepare(text, args.scratch / "corpus", settings=settings)
    return {"vocabulary": TokenStore(args.scratch / "corpus").tokenizer.size}


def run_part(args: argparse.Namespace, part: str, seconds: float) -> subprocess.CompletedProcess:
    command = [sys.executable, *sys.orig_argv[1:], "--scratch", args.scratch, "--part", part]
    threads = {} if part.startswith(("speed", "trainer")) else {"OMP_NUM_THREADS": "1"}
    environment = os.environ | threads | {"XDG_CACHE_HOME": str(args.scratch / "cache")}
    with (args.out / f"{part.replace(':', '-')}.log").open("wb") as log:
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=log, timeout=seconds, env=environment
        )


def run_all(args: argparse.Namespace) -> bool:
    end = time.monotonic() + args.seconds
    results = {"hardware": f"{Hardware.choose(Settings())}, torch {torch.__version__}"}
    print(results["hardware"], flush=True)

    def attempt(part: str) -> bool:
        if part != "corpus" and args.only and not part.startswith(tuple(args.only)):
            return True
        start = time.monotonic()
        try:
            done = run_part(args, part, max(0.1, min(end - start, args.seconds / 3)))
            found = {"ok": False, "failed": "see its log"}
            if not done.returncode:
                found = json.loads(done.stdout.splitlines()[-1])
        except subprocess.TimeoutExpired:
            found = {"ok": False, "failed": "out of time"}
        results[part] = found = found | {"seconds": round(time.monotonic() - start)}
        (args.out / "results.json").write_text(json.dumps({**results}, indent=1), encoding="utf-8")
        shown = (f"{k} {v:.3g}" if isinstance(v, float) else f"{k} {v}" for k, v in found.items())
        print(f"{part:22} {', '.join(shown)}", flush=True)
        return found.get("ok", True)

    checks = [f"check:{recipe}" for recipe in shoestring.recipes()]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        passed = [*pool.map(attempt, ["corpus", "resume:deterministic", "resume:fast", *checks])]
        passed += pool.map(attempt, (f"host:{recipe}" for recipe in (*FAMILIES, "bert")))
    passed += map(attempt, ["speed:gpt", "trainer", "speed:encoder", "speed:seq2seq"])
    rates = [results.get(part, {}).get("tokens per second") for part in ("speed:gpt", "trainer")]
    if all(rates):
        print(f"gpt reads {rates[0] / rates[1]:.2f} times the Trainer's tokens per second.")
    return all(passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-benchmark"))
    parser.add_argument("--seconds", type=float, default=465, help="for all the parts together")
    parser.add_argument("--only", nargs="+", help="parts, such as check or speed:gpt")
    parser.add_argument(
        "--small",
        action=argparse.BooleanOptionalAction,
        default=Hardware.choose(Settings()).backend.shares_host_memory,
        help="time a tiny model, eagerly; the default without a GPU",
    )
    parser.add_argument(
        "--pack", type=Path, metavar="FOLDER", help="write all that it needs to run offline"
    )
    parser.add_argument("--part", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.pack:
        pack(args.pack)
        return
    if args.part:
        name, _, detail = args.part.partition(":")
        parts = (check, resume, die, speed, trainer, host, corpus)
        print(json.dumps({part.__name__: part for part in parts}[name](args, detail)))
        return
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = Path(scratch)
        sys.exit(0 if run_all(args) else 1)


if __name__ == "__main__":
    main()
