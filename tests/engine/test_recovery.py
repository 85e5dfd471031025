"""NaNs, loss spikes, half precision and running out of memory."""

import itertools
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import TINY, checkpoint_steps, flags, metrics, random_decoder, train_tiny

import shoestring
from shoestring import ShoestringError
from shoestring.engine.step import TrainStep
from shoestring.objectives.causal_lm import CausalLM
from shoestring.protocols import Term
from shoestring.store.checkpoints import Checkpoints

OFTEN = {"checkpoint.every": "4steps", "checkpoint.keep": "all"}
STORED = {
    "weights": lambda state: state["weights"]["model.stack.final_norm.weight"],
    "unused row": lambda state: state["weights"]["model.embedding.tokens.weight"][3],
    "optimizer": lambda state: state["optimizer"]["model.stack.final_norm.weight"]["exp_avg"],
}


@pytest.fixture
def inject(monkeypatch):
    """Spoil one thing in the updates with the given numbers, counted from 1."""

    def arrange(place, updates, value=math.nan):
        update, forward, due = TrainStep.update, CausalLM.forward, [False]

        def spoilt_update(self, rows, plan):
            due[0] = plan.step + 1 in updates
            result = update(self, rows, plan)
            if due[0] and place in STORED and not result.skipped:
                state = self.state_dict()
                STORED[place](state).fill_(value)
                self.load_state_dict(state)
            return result

        def spoilt_forward(self, batch, *more):
            terms = forward(self, batch)
            if due[0] and self.training:
                total, items, _ = terms["loss"]
                if place == "loss":
                    terms["loss"] = Term(total * value, items)
                elif place == "gradients":
                    total.register_hook(lambda gradient: gradient * value)
            return terms

        monkeypatch.setattr(TrainStep, "update", spoilt_update)
        monkeypatch.setattr(CausalLM, "forward", spoilt_forward)

    return arrange


def skips(run):
    return [line["step"] for line in metrics(run) if line["skipped"]]


def roll_backs(run):
    return [(line["step"], line["to_step"]) for line in metrics(run, "rollback")]


def all_saved_numbers_are_finite(run):
    files = list(Path(run).rglob("*.safetensors"))
    return files and all(t.isfinite().all() for file in files for t in load_file(file).values())


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("place", "skipped", "rolled_back"),
    [
        ("loss", [14], []),
        ("gradients", [14], []),
        ("weights", [15], [(15, 12)]),
        ("optimizer", [16], [(16, 12)]),
        ("unused row", [], [(16, 12)]),  # found only on the way to a checkpoint
    ],
)
def test_one_nan_or_infinity_is_survived(corpus, inject, place, value, skipped, rolled_back):
    inject(place, {14}, value)
    run = train_tiny(corpus, "40steps", settings=OFTEN)
    assert (run.summary["status"], run.summary["steps"]) == ("finished", 40)
    assert (skips(run), roll_backs(run)) == (skipped, rolled_back)
    assert run.summary["valid"]["loss"] < math.log(512) - 1
    assert all_saved_numbers_are_finite(run)


@pytest.mark.parametrize(
    ("policy", "status", "skipped", "rolled_back"),
    [
        ("skip_then_rollback", "finished", [14, 15, 16, 17, 18], [(17, 12)]),
        ("skip", "diverged", [14, 15, 16, 17], [(17, 12)]),
        (
            "rollback",
            "finished",
            [14, 15, 16, 17, 18],
            [(14, 12), (15, 14), (16, 15), (17, 16), (18, 17)],
        ),
        ("stop", "diverged", [14], [(14, 12)]),
    ],
)
def test_policies_on_a_stretch_of_bad_data(corpus, inject, policy, status, skipped, rolled_back):
    inject("loss", range(14, 19))
    run = train_tiny(corpus, "40steps", settings=OFTEN | {"recovery.policy": policy})
    assert (run.summary["status"], skips(run), roll_backs(run)) == (status, skipped, rolled_back)
    assert [line["step"] for line in metrics(run)] == list(range(1, run.summary["steps"] + 1))


@pytest.mark.parametrize("place", ["loss", "gradients", "weights"])
@pytest.mark.parametrize("budget", ["17steps", "1000steps"])
def test_endless_nans_end_with_the_last_good_model(cli, corpus, inject, place, budget):
    command = ["train", corpus, "--budget", budget, "--json", *flags(TINY | OFTEN)]
    good = cli(*command, "--out", "good", "--set", "max_steps=12").json
    inject(place, range(14, 2000))
    result = cli(*command, "--out", "run")
    assert (result.status, result.json["status"]) == (3, "diverged")
    assert result.json["steps"] < 40
    assert (result.json["weights_sha256"], result.json["valid"]) == (
        good["weights_sha256"],
        good["valid"],
    )
    assert all_saved_numbers_are_finite("run")
    assert cli(*command, "--out", "run").status == 3


def test_an_absurd_rate_diverges_without_a_traceback(cli, corpus):
    settings = TINY | {"optimizer.lr": 1e20, "checkpoint.every": "1steps"}
    result = cli("train", corpus, "--budget", "50steps", "--out", "run", *flags(settings))
    assert result.status == 3
    assert "lower optimizer.lr" in result.err
    assert math.isfinite(shoestring.evaluate("run", corpus)["loss"])


def test_without_checkpoints_bad_weights_are_not_exported(corpus, inject):
    inject("weights", {3})
    run = train_tiny(corpus, settings={"checkpoint.enabled": False})
    assert (run.summary["status"], run.summary["weights_sha256"]) == ("diverged", None)
    assert not run.model.exists()


def test_a_spike_is_rolled_back_and_a_replay_does_the_same(corpus, inject):
    inject("weights", {30}, value=50.0)
    settings = OFTEN | {"batch.short_until": 0}
    run = train_tiny(corpus, "60steps", settings=settings)
    assert (skips(run), roll_backs(run)) == ([31, 32, 33, 34], [(34, 28)])
    assert run.summary["valid"]["loss"] < math.log(512) - 1
    again = shoestring.train(replay=run, out="again", settings={"checkpoint.every": "1h"})
    assert again.summary["weights_sha256"] == run.summary["weights_sha256"]


def test_a_lasting_rise_of_the_loss_does_not_end_a_run(corpus, inject):
    inject("loss", range(30, 2000), value=3.0)
    settings = OFTEN | {"batch.short_until": 0, "recovery.max_rollbacks": 1}
    run = train_tiny(corpus, "60steps", settings=settings)
    assert (run.summary["status"], skips(run)) == ("finished", list(range(30, 37)))


@pytest.mark.parametrize(("limit", "status", "steps"), [(1, 3, 10), (7, 0, 40)])
def test_early_termination(cli, corpus, limit, status, steps):
    settings = TINY | {"recovery.stop_above": limit, "recovery.stop_after": "25%"}
    result = cli("train", corpus, "--budget", "40steps", "--json", *flags(settings))
    assert (result.status, result.json["steps"]) == (status, steps)
    assert result.json["status"] == ("stopped_early" if status else "finished")


def test_fp16_learns_and_an_overflow_halves_the_scale(corpus, inject):
    def scale(run):
        state = Checkpoints(run.folder / "checkpoints").load(checkpoint_steps(run)[-1])
        return state["updater"]["loss_scale"]["scale"]

    inject("gradients", range(10, 16), math.inf)
    run = train_tiny(corpus, "60steps", settings={"precision": "fp16"})
    assert (run.summary["status"], roll_backs(run)) == ("finished", [])
    assert len(skips(run)) >= 6 and scale(run) == 2**16 / 2 ** len(skips(run))
    assert run.summary["valid"]["loss"] < math.log(512) - 1


def test_fp16_gradients_are_unscaled_and_endless_overflow_diverges(corpus, inject):
    half, full = (
        metrics(train_tiny(corpus, "1steps", name, {"precision": name}))[0]["gradient_norm"]
        for name in ("fp16", "fp32")
    )
    assert half == pytest.approx(full, rel=0.01)
    inject("gradients", range(1, 2000))
    run = train_tiny(corpus, "1000steps", settings={"precision": "fp16"})
    assert run.summary["status"] == "diverged"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_positions_apart(dtype):
    model = random_decoder(length=300)
    with torch.autocast("cpu", dtype):
        angles = model.stack.rotary(256, 2)
    assert angles[0][:, 0].tolist() == pytest.approx([math.cos(256), math.cos(257)], abs=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_weights_and_loss_stay_fp32(corpus, monkeypatch, precision):
    seen, forward = set(), CausalLM.forward

    def watching(self, batch, *more):
        terms = forward(self, batch)
        seen.update([terms["loss"].total.dtype, *(weight.dtype for weight in self.parameters())])
        return terms

    monkeypatch.setattr(CausalLM, "forward", watching)
    monkeypatch.setattr(
        "shoestring.optim.muon.Muon.orthogonalised",
        lambda self, x: seen.add(self._dtype == torch.float16) or x,
    )
    train_tiny(corpus, "2steps", settings={"precision": precision})
    assert seen == {torch.float32, False}


def limit_memory(monkeypatch, tokens, after_calls):
    forward, calls = CausalLM.forward, itertools.count()

    def limited(self, batch, *more):
        if self.training and next(calls) >= after_calls:
            torch.empty(2**55 if batch.inputs.numel() > tokens else 0)  # a real failure to allocate
        return forward(self, batch)

    monkeypatch.setattr(CausalLM, "forward", limited)


@pytest.mark.parametrize("after_calls", [0, 5])  # during the warm-up, and in training
def test_out_of_memory_halves_the_micro_batch(corpus, monkeypatch, caplog, after_calls):
    settings = {"model.dropout": 0}
    roomy = train_tiny(corpus, out="roomy", settings=settings)
    limit_memory(monkeypatch, tokens=2 * 32, after_calls=after_calls)
    run = train_tiny(corpus, settings=settings)
    assert caplog.text.count("Out of memory") == 2
    assert metrics(run)[-1]["plan"]["micro"] == 2
    losses, expected = ([line["loss"] for line in metrics(each)] for each in (run, roomy))
    assert losses == pytest.approx(expected, abs=1e-4)


def test_no_memory_for_one_row_is_a_clear_failure(corpus, monkeypatch):
    limit_memory(monkeypatch, tokens=0, after_calls=0)
    with pytest.raises(ShoestringError, match="smallest micro-batch"):
        train_tiny(corpus)
