"""Real processes under torchrun, against one process alone."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import typer
from in_processes import TORCHRUN, play, run_of, together
from safetensors.torch import load_file
from support import (
    ALICE,
    TINY,
    checkpoint_steps,
    flags,
    metrics,
    python,
    train_tiny,
    wait_for_updates,
    write_rows,
)
from torch.distributed.run import get_args_parser

import shoestring
from shoestring.cli.program import app
from shoestring.settings.registry import OPTIMIZERS

STRATEGIES = ("ddp", "fsdp")


def losses(run):
    return [line["loss"] for line in metrics(run)]


def test_gradients_and_steps_agree_for_every_family_and_optimizer():
    """Seven rows do not divide among three processes, and two leave one idle."""
    designs = ("qwen3", "gpt2", "stablelm", "bert", "albert", "modernbert", "crammed-bert", "t5")
    cases = {design: {"model.design": design} for design in designs}
    cases["albert"] |= {"objective.sentence_order": True, "parallel.recompute": True}
    cases["t5"] |= {"batch.micro": 1, "parallel.recompute": True}
    cases["qwen3"] |= {"softmax.sampled_until": 1, "batch.size": 2}
    for name in OPTIMIZERS:
        cases[name] = {"model.design": "gpt2", "optimizer.name": name, "optimizer.lookahead": 2}
        cases[name] |= {"model.design": "stablelm", "optimizer.epsilon": 1e-4}

    def scenarios(label, more):
        common = TINY | {"batch.size": 7, "batch.micro": 4, "model.feed_forward": 50}
        return {
            f"{label}-{name}": (
                "updates",
                {
                    "out": f"{label}-{name}",
                    "settings": common | case | more,
                    "steps": 3 if name in OPTIMIZERS else 1,
                },
            )
            for name, case in cases.items()
        }

    alone = play(scenarios("alone", {"parallel.recompute": False}))
    held = together(
        3, {k: v for s in STRATEGIES for k, v in scenarios(s, {"parallel.strategy": s}).items()}
    )
    for strategy in STRATEGIES:
        for name in cases:
            expected, actual = load_file(f"alone-{name}"), load_file(f"{strategy}-{name}")
            for key in (
                key for key in expected if key.startswith("weight") == (name in OPTIMIZERS)
            ):
                torch.testing.assert_close(
                    actual[key], expected[key], atol=1e-5, rtol=0, msg=f"{strategy} {name} {key}"
                )
    assert max(each["fsdp-muon"] for each in held) < 0.4 * alone["alone-muon"]


def test_forty_updates_agree_and_any_count_resumes_any_other(corpus):
    def each(name, strategy="ddp", budget="40steps", **more):
        return {name: run_of(corpus, name, budget, {"parallel.strategy": strategy}, **more)}

    alone = play(each("alone") | each("a", pause_after="9steps"))["alone"]
    two = together(
        2,
        each("two")
        | each("fsdp", "fsdp")
        | each("a", "fsdp", pause_after="9steps")
        | each("b", pause_after="9steps"),
    )
    three = together(
        3, each("three") | each("a", pause_after="9steps") | each("b", "fsdp", pause_after="9steps")
    )
    rest = play(each("a") | each("b"))
    for summary in (two[1]["two"], two[0]["fsdp"], three[2]["three"], rest["a"], rest["b"]):
        assert summary["valid"] == pytest.approx(alone["valid"], abs=2e-3)
    assert (rest["a"]["resumed_from_step"], rest["b"]["resumed_from_step"]) == (27, 18)
    assert losses("a") == pytest.approx(losses("alone"), abs=1e-3)


def test_faults_in_one_process_are_met_by_all(corpus):
    def fault(name, step, out, budget="12steps", **settings):
        return {
            out: run_of(corpus, out, budget, settings, "on_second_process", fault=name, step=step)
        }

    def short(stage, out, strategy):
        settings = {"parallel.strategy": strategy, "log.histograms": True, "log.every": "2steps"}
        more = {"scenario": "short_of_memory", "stage": stage}
        return {out: run_of(corpus, out, "4steps", settings, "in_background", **more)}

    dropout = {"model.dropout": 0.1}
    first, second = together(
        2,
        fault("clock", 2, "skewed", "1s")
        | fault("nan", 4, "skip")
        | fault("nan", 4, "back", **{"recovery.policy": "rollback", "parallel.strategy": "fsdp"})
        | fault("nan", "always", "endless", "60steps")
        | fault("signal", 4, "stopped", **dropout)
        | {
            "resumed": run_of(corpus, "stopped", settings=dropout),
            "whole": run_of(corpus, "whole", settings=dropout),
        }
        | {"disk": run_of(corpus, "disk", kind="full_disk")}
        | {"late": run_of(corpus, "late", kind="in_background", scenario="full_disk")}
        | short("scoring", "scoring", "fsdp")
        | short("step", "step-ddp", "ddp")
        | short("step", "step-fsdp", "fsdp"),
    )
    assert first["skewed"] == second["skewed"] and first["skewed"]["budget"]["spent"] < 2
    assert first["skip"]["own"] == second["skip"]["own"] and first["skip"]["status"] == "finished"
    assert [line["step"] for line in metrics("skip") if line["skipped"]] == [5]
    assert len(metrics("back", "rollback")) == 1 and first["back"]["status"] == "finished"
    assert first["endless"]["status"] == second["endless"]["status"] == "diverged"
    assert (first["stopped"]["status"], first["stopped"]["steps"]) == ("interrupted", 5)
    assert first["resumed"]["weights_sha256"] == first["whole"]["weights_sha256"]
    assert first["disk"] == second["disk"] and "No space" in first["disk"]
    assert first["late"] == second["late"] and "No space" in first["late"]
    assert first["scoring"] == second["scoring"] and first["scoring"]["valid"]["loss"] > 0
    for out in ("step-ddp", "step-fsdp"):
        assert first[out] == second[out] and "Out of memory" in first[out]
        assert checkpoint_steps(out)[-1] == 2
    sharded, whole = (metrics(out, "inspection")[0] for out in ("step-fsdp", "step-ddp"))
    assert sharded["weight_norm"] == pytest.approx(whole["weight_norm"], rel=1e-4)
    for name, histogram in whole["histograms"].items():
        assert sum(sharded["histograms"][name]["counts"]) == sum(histogram["counts"])


def test_rows_tokens_and_examples_are_each_counted_once(corpus, trained):
    """With fine-tuning, compression and a scaled rate."""
    Path("own.txt").write_text(ALICE[:9000], encoding="utf-8")
    write_rows("labels.jsonl", [{"text": ALICE[n * 40 :][:40], "label": n % 2} for n in range(70)])
    cases = {
        f"valid{n}": run_of(
            corpus,
            f"valid{n}",
            "1steps",
            {"eval.batch": 2, "parallel.strategy": "fsdp"},
            valid=write_rows(f"{n}.jsonl", ["said the Queen"] * n),
        )
        for n in (1, 7)
    }
    for strategy in STRATEGIES:
        settings = {
            "parallel.strategy": strategy,
            "model.dropout": 0,
            "precision": "fp32",
            "eval.batch": 2,
        }
        given = {
            "model": trained.folder,
            "task": "classify",
            "data": "labels.jsonl",
            "budget": "5steps",
        }
        cases[strategy] = ("finetune", given | {"out": strategy, "settings": settings})
        for kind in ("fp16", "bf16"):
            cases[strategy + kind] = run_of(
                corpus,
                strategy + kind,
                settings={"parallel.strategy": strategy, "parallel.compress": kind},
            )
    alone = play(
        {name: (kind, given | {"out": f"alone-{name}"}) for name, (kind, given) in cases.items()}
    )
    first, second = together(
        2,
        {
            "slow": run_of(
                "own.txt",
                "slow",
                settings={"parallel.timeout": 3, "data.cache": "cache"},
                kind="slow_preparation",
            )
        }
        | {
            "scaled": run_of(
                corpus,
                "scaled",
                "3steps",
                {
                    "batch.size": 16,
                    "batch.micro": 4,
                    "data.length": 16,
                    "parallel.rate_scaling": "linear",
                },
            )
        }
        | {
            "epoch": run_of(
                "own.txt",
                "epoch",
                "1epochs",
                {"softmax.sampled_until": 0, "batch.short_until": 0, "batch.size": 2},
                "rows_seen",
                recipe="encoder",
            )
        }
        | cases,
    )
    assert (first["slow"]["preparations"], second["slow"]["preparations"]) == (1, 0)
    assert first["scaled"]["tokens"] == 768 and metrics("scaled")[0]["lr"] == 0.04
    rows, masks = zip(*first["epoch"], *second["epoch"], strict=True)
    epoch = json.loads(Path("epoch/summary.json").read_bytes())["tokens"] // 32
    assert len(set(rows)) == epoch >= len(rows) - 1 and len(set(masks)) > 0.95 * epoch
    for name in cases:
        tolerance = 2e-2 if name.endswith("16") else 1e-4
        for key in ("examples", "loss"):
            assert second[name]["valid"][key] == pytest.approx(
                alone[name]["valid"][key], abs=tolerance
            )
    assert [first[f"valid{n}"]["valid"]["examples"] for n in (1, 7)] == [1, 7]


def test_every_flag_passes_torchrun():
    commands = typer.main.get_command(app).commands.values()
    for flag in {o for c in commands for p in c.params for o in p.opts if o.startswith("--")}:
        assert get_args_parser().parse_args(
            ["-m", "shoestring", flag, "x"]
        ).training_script_args == [flag, "x"]


def test_devices_prints_once_and_keeps_the_exit_status(corpus):
    words = [
        "-m",
        "shoestring",
        "train",
        corpus,
        "--budget",
        "9steps",
        "--out",
        "run",
        "--json",
        *flags(TINY),
    ]
    paused = python(*words, "--devices", "2", "--pause-after", "3steps")
    assert (paused.returncode, json.loads(paused.stdout)["steps"]) == (75, 3)
    assert paused.stderr.count("2 × cpu") == 1 and "Traceback" not in paused.stderr
    refused = python(*words, "--devices=2", "--seed", "4")
    assert (refused.returncode, refused.stderr.count("holds another run")) == (2, 1)


def kill_the_second_worker(launcher):
    """Hold torchrun until the first has noticed, or its signal would race with the lost contact."""
    first, second = sorted(launcher.children(), key=lambda worker: worker.environ()["RANK"])
    launcher.suspend()
    try:
        second.kill()
        deadline = time.monotonic() + 60
        while first.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    finally:
        launcher.resume()


@pytest.mark.skipif(os.name == "nt", reason="POSIX signals")
def test_a_lost_worker_costs_only_the_work_since_the_checkpoint(corpus):
    settings = flags(TINY | {"checkpoint.every": "10steps", "model.dropout": 0})
    words = [
        "-m",
        "shoestring",
        "train",
        str(corpus),
        "--budget",
        "80steps",
        "--out",
        "run",
        "--json",
        *settings,
    ]
    command = [sys.executable, *TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", *words]
    launcher = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    wait_for_updates("run", 35, launcher)
    kill_the_second_worker(psutil.Process(launcher.pid))
    _, errors = launcher.communicate(timeout=200)
    assert launcher.returncode == 0 and "Lost contact with another process" in errors
    summary = shoestring.train(out="run").summary
    assert summary["resumed_from_step"] >= 20
    expected = train_tiny(corpus, "80steps", "alone", {"model.dropout": 0}).summary
    assert summary["valid"] == pytest.approx(expected["valid"], abs=5e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("recipe", ["gpt", "encoder", "seq2seq"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_gpu_trains_as_a_cpu_does(corpus, recipe, precision):
    expected = train_tiny(corpus, "40steps", "cpu", recipe=recipe).summary["valid"]["loss"]
    settings = {"device": "cuda", "precision": precision, "compile": True}
    actual = train_tiny(corpus, "40steps", "gpu", settings, recipe=recipe).summary["valid"]["loss"]
    assert actual == pytest.approx(expected, abs=0.15)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_gpus_agree_with_one(corpus, strategy):
    settings = {"device": "cuda", "parallel.strategy": strategy}
    alone = play({"run": run_of(corpus, "alone", settings=settings)})["run"]
    first, _ = together(2, {"run": run_of(corpus, "two", settings=settings)})
    assert first["run"]["valid"] == pytest.approx(alone["valid"], abs=1e-2)
