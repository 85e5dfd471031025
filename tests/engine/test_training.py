import math
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ALICE, TINY, flags, metrics, python, randomise, tiny_settings, train_tiny
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

import shoestring
from shoestring.budget.plans import plan_update
from shoestring.distributed.device import Hardware
from shoestring.engine.step import build_train_step
from shoestring.models.init import init_model
from shoestring.objectives.causal_lm import CausalLM
from shoestring.tokenizer.special_tokens import Vocabulary


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_it_learns(corpus, optimizer, precision):
    settings = {"optimizer.name": optimizer, "precision": precision}
    valid = train_tiny(corpus, "80steps", settings=settings).summary["valid"]
    assert valid["loss"] < math.log(512) - 1.5


@pytest.mark.parametrize("budget", ["1s", "7steps", "5000tokens", "2e9flops", "0.5epochs"])
def test_every_kind_of_budget_is_kept_and_ends_decayed(corpus, budget):
    run = train_tiny(corpus, budget)
    kept, updates = run.summary["budget"], metrics(run)
    # A timed run is held to one update, which is all that a loaded machine can promise.
    slack = np.diff([line["seconds"] for line in updates]).max() if budget == "1s" else 0
    assert kept["spent"] == pytest.approx(kept["total"], rel=0.02, abs=slack)
    assert [line["step"] for line in updates] == list(range(1, run.summary["steps"] + 1))
    assert updates[-1]["lr"] < 0.25 * updates[0]["lr"]


def test_the_step_cap(corpus):
    summary = train_tiny(corpus, "1000steps", settings={"max_steps": 3}).summary
    assert (summary["status"], summary["steps"], summary["budget"]["spent"]) == ("finished", 3, 3)


def test_tokens_count_every_micro_batch(corpus):
    settings = {"batch.size": 8, "batch.micro": 4, "data.length": 16}
    assert train_tiny(corpus, "3steps", settings=settings).summary["tokens"] == 3 * 8 * 16


def update_parts(**changes):
    settings = tiny_settings(**changes)
    model, vocab = init_model(settings.architecture()), Vocabulary.placeholder(512)
    module = CausalLM(model, settings, vocab, np.ones(512))
    step = build_train_step(settings, module, Hardware.choose(settings))
    rows = np.random.default_rng(0).integers(512, size=(8, 33))
    return randomise(model), step, (rows, plan_update(settings, 0, 0.0))


@pytest.mark.parametrize("design", ["qwen3", "gpt-max"])
@pytest.mark.parametrize(("sampled_until", "group"), [(0, None), (1, None), (1, 70)])
def test_micro_batches_do_not_change_the_gradient(sampled_until, group, design):
    gradients = []
    for micro in (8, 3):
        changes = {"batch.micro": micro, "softmax.sampled_until": sampled_until}
        model, step, update = update_parts(
            **changes, **{"softmax.group": group, "model.design": design}
        )
        step.forward_backward(*update)
        gradients.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("changes", [{}, {"softmax.sampled_until": 1, "batch.short_until": 1}])
def test_charged_flops_match_the_count_of_torch(monkeypatch, changes):
    monkeypatch.setenv("SHOESTRING_KERNELS", "0")  # torch cannot see into them
    _, step, update = update_parts(**changes)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        batches, _ = step.forward_backward(*update)
    assert batches.flops == counter.get_total_flops()


def test_evaluation_leaves_no_trace(corpus):
    variants = [{"eval.every": "2steps"}, {"eval.every": None}, {"eval.enabled": False}]
    often, once, never = (
        train_tiny(corpus, out=str(index), settings=variant | {"model.dropout": 0.2})
        for index, variant in enumerate(variants)
    )
    assert len({run.summary["weights_sha256"] for run in (often, once, never)}) == 1
    assert often.summary["valid"] == once.summary["valid"]
    assert never.summary["valid"] is None
    assert [line["step"] for line in metrics(often, "evaluation")] == [2, 4, 6, 8, 10]


def test_config_yaml_repeats_a_run_and_a_seed_changes_it(trained):
    config = trained.folder / "config.yaml"
    assert "auto" not in config.read_text(encoding="utf-8")
    again = shoestring.train(config=config, out="again", quiet=True)
    other = shoestring.train(config=config, out="other", seed=1, quiet=True)
    assert again.summary["weights_sha256"] == trained.summary["weights_sha256"]
    assert other.summary["weights_sha256"] != trained.summary["weights_sha256"]


def test_plan_tells_what_train_does(corpus, trained):
    plan, summary = shoestring.plan(corpus, "60steps", settings=TINY), trained.summary
    assert plan.settings == trained.settings
    assert (plan.steps, plan.tokens) == (summary["steps"], summary["tokens"])
    assert plan.epochs == pytest.approx(summary["epochs"], rel=0.01)


def test_only_wall_budgets_probe(corpus, monkeypatch):
    monkeypatch.delattr("shoestring.planning.pretrain.flops_per_second")
    assert shoestring.plan(corpus, "1e12flops").flops == pytest.approx(1e12)
    with pytest.raises(NameError):
        shoestring.plan(corpus, "10s")


def test_many_epochs_do_not_overfit():
    Path("small.txt").write_text(ALICE[:8000], encoding="utf-8")
    few, many = (
        shoestring.train("small.txt", budget, settings={"data.holdout": 0.2}, quiet=True)
        for budget in ("2epochs", "60epochs")
    )
    assert many.summary["valid"]["bits_per_byte"] < few.summary["valid"]["bits_per_byte"]


@pytest.mark.parametrize(("native", "expected"), [(False, torch.float32), (True, torch.bfloat16)])
def test_bf16_only_where_it_is_native(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    monkeypatch.setenv("SHOESTRING_KERNELS", "0")  # they would believe it
    seen = set()
    monkeypatch.setattr("shoestring.optim.muon.orthogonalise", lambda x, _: seen.add(x.dtype) or x)
    _, step, update = update_parts(**{"precision": "auto", "optimizer.name": "muon"})
    step.update(*update)
    assert seen == {step.hardware.dtype} == {expected}


@pytest.mark.parametrize(
    ("budget", "expected"), [("20s", "false"), ("120s", "true"), ("9steps", "false")]
)
def test_compiling_waits_for_a_budget_that_repays_it(corpus, monkeypatch, budget, expected):
    monkeypatch.setenv("SHOESTRING_KERNELS", "0")  # with them it never does
    assert shoestring.plan(corpus, budget, settings=TINY).settings.compile == expected


def test_everything_is_compiled_before_the_first_update(corpus):
    graphs = []

    def watch(event):
        graphs.append(counters["stats"]["unique_graphs"])

    counters.clear()
    settings = {"compile": True, "eval.every": None, "model.dropout": 0}
    with torch.profiler.profile() as profile:
        # 20 whole updates in two lengths, then a last one of a shape that was not planned.
        run = train_tiny(corpus, "5200tokens", settings=settings, observers=[watch])
    compiled_calls = [event for event in profile.events() if event.name == "CompiledFunction"]
    assert set(graphs) == {2}
    assert len(compiled_calls) == 2 * (2 + 20)  # two blocks: the rehearsals and the whole updates
    eager = train_tiny(corpus, "5200tokens", "eager", settings | {"compile": False})
    assert run.summary["valid"]["loss"] == pytest.approx(eager.summary["valid"]["loss"], abs=1e-3)


def test_without_a_compiler_training_warns_once_and_goes_on(corpus, tmp_path):
    words = [
        "train",
        corpus,
        "--budget",
        "3steps",
        "--out",
        "run",
        *flags(TINY | {"compile": True}),
    ]
    done = python(
        "-m", "shoestring", *words, CXX="/missing/c++", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "i")
    )
    assert done.returncode == 0
    assert done.stderr.count("Cannot compile") == 1
    assert "Traceback" not in done.stderr
    assert len(metrics("run")) == 3


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs CUDA or MPS")
def test_an_accelerator_is_picked_and_learns(corpus):
    run = train_tiny(corpus, "80steps", settings={"device": "auto", "precision": "auto"})
    assert run.settings.device != "cpu"
    assert run.summary["valid"]["loss"] < math.log(512) - 1.5
