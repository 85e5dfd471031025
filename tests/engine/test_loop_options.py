"""Warm-up in any unit, plateaus, imported schedules and objectives, and finer events."""

from pathlib import Path

import pytest
import torch
from support import metrics, python, train_tiny

import shoestring
from shoestring import InputError
from shoestring.budget.clock import Plateau
from shoestring.settings.schema import ScheduleSettings

OWN = """
from shoestring.objectives.causal_lm import CausalLM

def halving(progress, times=1):
    return 0.5 ** (times * progress)

def negative(progress):
    return -1

class Shouting(CausalLM):
    def forward(self, batch):
        terms = super().forward(batch)
        return terms | {"echo": terms["loss"]}
"""
TRAINER = """
import sys, torch, shoestring
torch.manual_seed(0)
model, rows = torch.nn.Linear(3, 1), torch.randn(23, 3)
loss = lambda model, batch: (model(batch)[:, 0] - batch.sum(dim=1)).square()
settings = {"batch.size": 2, "precision": "fp32"}
trainer = shoestring.Trainer(model, loss, rows.split(5), "6steps", settings=settings)
[*trainer]
found = trainer.evaluate(rows.split(5)).per_example["loss"]
torch.save((found, loss(model, rows).detach()), sys.argv[1] + __import__("os").getenv("RANK", ""))
"""
FLAT = {"schedule.name": "constant", "schedule.warmup": 0}


def rates(corpus, budget, settings, **more):
    events = []
    train_tiny(corpus, budget, settings=settings, observers=[events.append], **more)
    return [event.plan.rate for event in events if isinstance(event, shoestring.Updated)]


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, [0, 0.25, 0.5, 0.75, 1, 1]),
        ({"schedule.floor": 0.2, "schedule.warmup_from_floor": True}, [0.2, 0.4, 0.6, 0.8, 1, 1]),
    ],
)
def test_warm_up_may_be_in_another_unit_than_the_budget(more, expected, corpus):
    found = rates(corpus, "1h", FLAT | {"schedule.warmup": "4steps", "max_steps": 6} | more)
    assert found == pytest.approx(expected)


def test_a_plateau_lowers_the_rate_as_torch_does():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    ours = Plateau()
    for loss in [5, 4, 4.5, 4.2, 4.1, 3, 3.5, 3.6, 3.7, 3.8]:
        theirs.step(loss)
        ours.note(loss, ScheduleSettings(plateau=2))
        assert ours.factor == optimizer.param_groups[0]["lr"]
    assert ours.factor == 1 / 8


def test_a_run_on_a_plateau_resumes_exactly(corpus):
    settings = FLAT | {"schedule.plateau": 1, "eval.every": "1steps", "optimizer.lr": 0.5}
    settings |= {"recovery.policy": "skip", "eval.interim_examples": 2}
    assert min(rates(corpus, "36steps", settings, out="whole")[:30]) < 1
    train_tiny(corpus, "36steps", "parts", settings, pause_after="30steps")
    runs = [shoestring.train(out=out, quiet=True) for out in ("whole", "parts")]
    assert len({run.summary["weights_sha256"] for run in runs}) == 1


def test_a_schedule_and_an_objective_are_named_by_import_path(corpus):
    Path("own_parts.py").write_text(OWN, "utf-8")
    settings = FLAT | {"schedule.name": "own_parts:halving(times=4)"}
    assert rates(corpus, "4steps", settings) == pytest.approx([1, 0.5, 0.25, 0.125])
    run = train_tiny(corpus, "2steps", "echo", {"objective.name": "own_parts:Shouting"})
    assert all(line["echo"] == line["loss"] for line in metrics(run))
    for key, message in [("schedule.name", "factor of 0"), ("objective.name", "subclass")]:
        with pytest.raises(InputError, match=message):
            train_tiny(corpus, "2steps", key, {key: "own_parts:negative"})


def test_observers_can_ask_for_micro_batches_and_for_gradients_alone(corpus):
    settings = {"log.micro_batches": True, "batch.size": 4, "batch.micro": 2, "log.tensors": True}
    settings |= {"log.every": "4steps", "log.gradients_every": "2steps"}
    events = []
    train_tiny(corpus, "4steps", settings=settings, observers=[events.append])
    passes, updates, inspected = (
        [event for event in events if isinstance(event, kind)]
        for kind in (shoestring.MicroBatchEnded, shoestring.Updated, shoestring.Inspected)
    )
    assert [event.number for event in passes] == [0, 1] * 4
    mean = sum(event.metrics["loss"] for event in passes[:2]) / 2
    assert mean == pytest.approx(updates[0].metrics["loss"])
    shown = [(e.usage.steps, bool(e.weights), bool(e.gradients)) for e in inspected]
    assert shown == [(2, False, True), (4, True, True)]


def test_the_loss_scale_starts_and_grows_as_asked(corpus):
    settings = {"precision": "fp16", "optimizer.loss_scale": 4, "optimizer.loss_scale_every": 2}
    run = train_tiny(corpus, "5steps", settings=settings)
    assert metrics(run)[-1]["loss_scale"] == 16


def test_a_trainer_on_two_processes_gathers_examples_in_order():
    Path("own_loop.py").write_text(TRAINER, "utf-8")
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    for done in (python("own_loop.py", "one"), python(*launch, "own_loop.py", "two")):
        assert done.returncode == 0, done.stderr
    for name in ("two0", "two1"):
        found, direct = torch.load(name)
        torch.testing.assert_close(found, direct)
        torch.testing.assert_close(found, torch.load("one")[0])


@pytest.mark.parametrize(
    ("settings", "low", "high"),
    [({"depth.policy": "drop"}, 1.05, 1.5), ({"selection.policy": "backprop"}, 0.3, 0.8)],
)
def test_forecasts_allow_for_methods(settings, low, high, corpus):
    sizes = {"model.layers": 8, "model.width": 128, "data.vocab_size": 512, "batch.size": 8}
    plain, other = (
        shoestring.plan(corpus, "1m", settings=sizes | more).steps for more in ({}, settings)
    )
    assert low < other / plain < high
