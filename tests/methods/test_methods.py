"""Stacking, dropping, selection and reference time."""

import json
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from in_processes import run_of, together
from support import ROOT, TINY, metrics, tiny_settings, train_tiny

import shoestring
from shoestring import InputError
from shoestring.budget.clock import Bill
from shoestring.budget.prices import Prices, ReferenceClock
from shoestring.data.sampler import InterleavedSplit
from shoestring.engine.optimizers import Optimizers
from shoestring.events import UpdatePlan, Usage
from shoestring.methods.depth import LayerDropping, Stacking
from shoestring.methods.selection import RhoLoss, SelectiveBackprop
from shoestring.protocols import Scored

METHODS = {
    "stack": {"depth.policy": "stack", "depth.state": "copy"},
    "drop": {"depth.policy": "drop"},
    "backprop": {"selection.policy": "backprop"},
    "rho": {"selection.policy": "rho"},
}
DEEP = {"model.layers": 4, "batch.short_until": 0, "softmax.sampled_until": 0}


def at(progress, step=0, rows=144, length=512):
    return UpdatePlan(step, progress, 1.0, rows, rows, length)


def test_stacking_depths():
    for layers, settings, depths in [
        (12, {}, [3, 6, 12]),
        (16, {}, [4, 8, 16]),
        (9, {"depth.growth": "add", "depth.first": 1}, [1, 5, 9]),
    ]:
        policy = Stacking(tiny_settings(**settings).depth)
        assert [len(policy(layers, at(p))) for p in (0.124, 0.125, 0.3)] == depths
    assert policy.originals(4, 6) == {4: 2, 5: 3}
    assert Stacking(tiny_settings().depth).originals(3, 6) == {3: 0, 4: 1, 5: 2}


def test_worked_examples():
    dropping = LayerDropping(gamma=20, seed=0)
    assert dropping.chances(12, 0.1)[-1] == pytest.approx(0.56767, abs=1e-5)
    assert dropping.chances(12, 0.1).sum() == pytest.approx(9.190, abs=1e-3)
    assert np.mean([len(dropping(12, at(0.1, n))) for n in range(2000)]) == pytest.approx(
        9.19, abs=0.1
    )
    assert SelectiveBackprop(2, 0).chances(np.array([3.0]), np.arange(1.0, 5)) == 0.5625
    excess = np.array([3, 5, 4, 2]) - np.array([1, 4.5, 1, 1.9])
    assert RhoLoss(2)(lambda n: Scored(np.arange(n), excess), 2).tolist() == [2, 0]


def test_the_proxy_and_the_model_share_no_text():
    proxy, model = (InterleavedSplit(np.arange(4000), 10, fifth) for fifth in (True, False))
    own = [blocks[np.arange(len(blocks))] for blocks in (proxy, model)]
    assert len(own[0]) == 800 and sorted(np.concatenate(own)) == list(range(4000))


def test_growing_copies_the_trained_blocks_and_leaves_the_idle_alone(corpus):
    events = []
    settings = DEEP | {"depth.policy": "stack", "log.every": "1steps", "log.tensors": True}
    settings |= {"schedule.warmup": 0, "optimizer.name": "lion", "optimizer.weight_decay": 0}
    run = train_tiny(corpus, "16steps", settings=settings, observers=events.append)
    assert [line["layers"] for line in metrics(run)] == [1] * 2 + [2] * 3 + [4] * 11
    looks = [e.weights for e in events if isinstance(e, shoestring.Inspected)]
    name = "stack.blocks.{}.attention.qkv.weight".format
    assert torch.equal(looks[0][name(3)], looks[4][name(3)])
    step = (looks[5][name(3)] - looks[4][name(1)]).abs().max()  # Lion's, from a copy
    assert step == pytest.approx(metrics(run)[5]["lr"], rel=1e-3)


@pytest.mark.parametrize("recipe", ["gpt", "albert", "t5"])
@pytest.mark.parametrize("method", METHODS)
def test_each_resumes_bit_for_bit(corpus, recipe, method):
    settings = {"model.layers": 3} | METHODS[method]
    whole = train_tiny(corpus, "14steps", "whole", settings, recipe=recipe).summary
    train_tiny(corpus, "14steps", settings=settings, recipe=recipe, pause_after="3steps")
    assert shoestring.train(out="run").summary["weights_sha256"] == whole["weights_sha256"]
    assert ("proxy" in whole) == (method == "rho")


def test_each_is_charged_for_what_it_ran(corpus):
    def costs(name, settings):
        lines = metrics(train_tiny(corpus, "12steps", name, DEEP | settings))
        return lines, np.diff([0, *(line["flops"] for line in lines)])

    whole, block = costs("plain", {})[1][0], 8 * 32 * (6 * 32 * (4 * 32 + 3 * 64) + 12 * 32 * 32)
    for name in ("stack", "drop"):
        lines, flops = costs(name, METHODS[name])
        assert flops == pytest.approx([whole - (4 - line["layers"]) * block for line in lines])
    for name in ("backprop", "rho"):
        lines, flops = costs(name, METHODS[name])
        assert flops == pytest.approx(
            [whole * (1 + line["plan"]["rows"] / 8 / 3) for line in lines]
        )
    assert costs("free", METHODS["rho"] | {"selection.free": True})[1] == pytest.approx(
        [whole] * 12
    )


def test_each_gives_the_same_on_two_processes(corpus):
    cases = {
        name + strategy: run_of(
            corpus, name + strategy, "10steps", DEEP | own | {"parallel.strategy": strategy}
        )
        for name, own in METHODS.items()
        for strategy in ("ddp", "fsdp")
    }
    first, _ = together(2, cases)
    for name, own in METHODS.items():
        alone = train_tiny(corpus, "10steps", name, DEEP | own | {"model.dropout": 0}).summary
        for summary in (first[name + "ddp"], first[name + "fsdp"]):
            assert summary["valid"] == pytest.approx(alone["valid"], abs=5e-3), name
            assert summary["flops"] == alone["flops"]


def test_published_prices():
    def using(optimizer):
        return tiny_settings(
            **{"budget": "24h", "optimizer.name": optimizer, "softmax.sampled_until": 0}
        )

    prices, bill = Prices.read("t5"), Bill(at(0), 12)
    clock = ReferenceClock(using("adamwscale"), prices)
    clock.usage = Usage(seconds=83_800 * prices.seconds(bill, using("adamwscale")), steps=83_800)
    while not clock.exhausted:
        clock.charge(Usage(steps=1), 144, bill)
    assert clock.usage.steps == 83_803
    assert prices.seconds(Bill(at(0), 12, has_extra_pass=True), using("sophia")) == 1.156
    bill = Bill(at(0, rows=1536, length=128), 16, scored=[3072], scoring_layers=16)
    assert Prices.read("bert").seconds(bill, using("adamw")) == pytest.approx(
        12 * 0.2253 + 24 * 0.09285
    )


def test_the_published_prices_plan_the_papers_run(corpus):
    plan = shoestring.plan(corpus, "24h", prices="t5")
    assert (plan.parameters, plan.steps) == (247_577_856, pytest.approx(83_803, rel=0.02))
    stacked = shoestring.plan(corpus, "24h", prices="t5", settings={"depth.policy": "stack"})
    assert 1.1 < stacked.steps / plan.steps < 1.5
    with pytest.raises(InputError, match="none for an update with muon"):
        shoestring.plan(corpus, "24h", prices="t5", settings={"optimizer.name": "muon"})


def test_reference_time_does_not_depend_on_the_load(corpus, monkeypatch):
    prices = shoestring.calibrate("p.json", settings=TINY)["prices"]
    budget = f"{20 * max(p['seconds'] for p in prices if p['rows'] == 8):.4f}s"
    settings = {"depth.policy": "drop", "selection.policy": "backprop", "optimizer.name": "sophia"}
    idle = shoestring.train(corpus, budget, out="idle", prices="p.json", settings=settings).summary
    step = Optimizers.step
    monkeypatch.setattr(Optimizers, "step", lambda *given: (time.sleep(0.03), step(*given)))
    shoestring.train(
        corpus, budget, out="run", prices="p.json", settings=settings, pause_after="2steps"
    )
    with pytest.raises(InputError, match=r"for model\.width=32, not 64"):
        shoestring.train(corpus, budget, out="other", prices="p.json", settings={"model.width": 64})
    Path("p.json").write_text(json.dumps({"version": 1}), encoding="utf-8")
    loaded = shoestring.train(out="run").summary
    assert (loaded["weights_sha256"], loaded["budget"]) == (idle["weights_sha256"], idle["budget"])
    assert not Path("other").exists()


def test_the_example_of_ones_own_methods(cli, corpus):
    source = Path(shutil.copy(ROOT / "examples/own_methods.py", "."))
    own = [
        line.split("'")[1] for line in source.read_text("utf-8").splitlines() if "--set '" in line
    ]
    words = [
        word
        for setting in [*own, "model.layers=4", "data.length=32"]
        for word in ("--set", setting)
    ]
    assert cli("train", corpus, "--budget", "8steps", "--out", "run", *words).status == 0
    assert [line.split()[1] for line in Path("losses.txt").read_text("utf-8").splitlines()] == [
        *"22224444"
    ]
    refused = cli(
        "train", corpus, "--budget", "1steps", "--set", "depth.policy=own_methods:Easiest(size=1)"
    )
    assert refused.status == 2 and "depth.policy" in refused.err


@pytest.mark.parametrize("setting", ["depth.policy", "selection.policy"])
def test_a_method_that_answers_nonsense_is_named(corpus, setting):
    Path("nonsense.py").write_text("def answer(*_): return [99]", encoding="utf-8")
    with pytest.raises(InputError, match=setting):
        train_tiny(corpus, settings={setting: "nonsense:answer"})
