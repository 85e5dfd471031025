"""Optimizers from other packages, named by import path."""

import copy
from pathlib import Path

import pytest
import schedulefree
import torch
from support import TINY, flags, train_tiny
from torch import nn

import shoestring

OWN = """
import collections, numpy, torch

class Mean:
    def __init__(self):
        self.value = 0.0

class Hoarder(torch.optim.Optimizer):
    '''Its step depends on something of every kind, kept in every place.'''

    def __init__(self, params):
        super().__init__(params, {})
        self.calls, self.noise = numpy.float32(0), torch.Generator().manual_seed(1)

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["updates"] = self.state.get("updates", 0) + 1
        for group in self.param_groups:
            group["seen"] = (*group.get("seen", ()), 1)
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update(bits=torch.tensor(1), mean=Mean(), by_number={0: 0})
                    state["last"] = collections.deque(maxlen=3)
                state["bits"] = (state["bits"] * 5 + 1) & 7
                state["by_number"][0] += 1
                state["last"].append(weight.grad.clone())
                state["mean"].value += 0.1
                counts = (self.calls, self.state["updates"], len(group["seen"] + ()))
                counts += (state["bits"], state["by_number"][0], state["mean"].value)
                size = (float(sum(counts)) % 7 + torch.rand((), generator=self.noise)) / 100
                weight -= size * sum(state["last"])

class Momentum(torch.optim.Optimizer):
    def __init__(self, params, key):
        super().__init__(params, {})
        self.key = key

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault(self.key, torch.zeros_like(weight))
                weight -= group["lr"] * mean.lerp_(weight.grad, 0.1)
"""


@pytest.fixture(autouse=True)
def _own_optimizers():
    Path("own_optimizers.py").write_text(OWN, encoding="utf-8")


def weights(corpus, out, name, **settings):
    settings = {f"optimizer.{key}": value for key, value in {"name": name, **settings}.items()}
    return train_tiny(corpus, "14steps", out, settings).summary["weights_sha256"]


@pytest.mark.parametrize(
    "name",
    [
        "pytorch_optimizer:Prodigy(lr=1.0)",
        "pytorch_optimizer:SOAP",
        "pytorch_optimizer:AdEMAMix",
        "pytorch_optimizer:AdaBelief",
        "pytorch_optimizer:MADGRAD",
        "schedulefree:AdamWScheduleFree",
        "torch.optim:Muon",
        "own_optimizers:Hoarder",
    ],
)
def test_a_pause_changes_no_weight(corpus, name):
    train_tiny(corpus, "14steps", "parts", {"optimizer.name": name}, pause_after="6steps")
    resumed = shoestring.train(out="parts", quiet=True).summary
    assert (resumed["status"], resumed["resumed_from_step"]) == ("finished", 6)
    assert resumed["weights_sha256"] == weights(corpus, "whole", name)


def test_lookahead_shares_no_state_with_the_optimizer_inside(corpus):
    slow, other = (
        weights(corpus, key, f"own_optimizers:Momentum(key='{key}')", lookahead=3)
        for key in ("slow", "other")
    )
    assert slow == other


@pytest.mark.parametrize(("key", "value"), [("lr", 1e-9), ("weight_decay", 50.0)])
def test_a_rate_or_decay_among_the_arguments_is_that_setting(corpus, key, value):
    as_argument = weights(corpus, "argument", f"torch.optim:AdamW({key}={value})")
    assert as_argument == weights(corpus, "setting", "torch.optim:AdamW", **{key: value})
    assert as_argument != weights(corpus, "plain", "torch.optim:AdamW")


def test_a_schedule_free_optimizer_ends_at_its_average_as_in_a_plain_loop():
    def loss(model, batch):
        return model(batch).square().mean()

    torch.manual_seed(0)
    ours, batches = nn.Linear(3, 2), [*torch.randn(8, 4, 3)]
    theirs = copy.deepcopy(ours)
    own, plain = (schedulefree.AdamWScheduleFree(m.parameters(), 0.05) for m in (ours, theirs))
    settings = {"schedule.name": "constant", "optimizer.clip": None}
    for _ in shoestring.Trainer(
        ours, loss, batches, "8steps", valid=batches, optimizer=own, settings=settings
    ):
        pass
    plain.train()
    for batch in batches:
        plain.zero_grad()
        loss(theirs, batch).backward()
        plain.step()
    plain.eval()
    torch.testing.assert_close(ours.weight, theirs.weight)


def test_one_that_needs_a_closure_is_refused_before_any_work(cli, corpus):
    words = flags(TINY | {"optimizer.name": "torch.optim:LBFGS"})
    result = cli("train", corpus, "--budget", "2steps", "--out", "run", *words)
    assert (result.status, Path("run").exists()) == (2, False)
    assert "optimizer.name" in result.err
