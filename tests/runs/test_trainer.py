"""The loop with a user's own module."""

import copy
import itertools
import runpy
import threading

import pytest
import torch
from support import ROOT
from torch import nn

from shoestring import Evaluated, Finished, InputError, Trainer, Updated

PLAIN = {"schedule.cooldown": 0, "optimizer.clip": None, "device": "cpu"}


def squared_error(model, batch):
    return (model(batch["x"])[:, 0] - batch["y"]) ** 2


def problem(*sizes):
    torch.manual_seed(0)
    return nn.Linear(3, 1), [{"x": torch.randn(n, 3), "y": torch.randn(n)} for n in sizes]


def test_the_example():
    names = runpy.run_path(str(ROOT / "examples/own_module.py"))
    scores = names["scores"]
    predicted = names["model"].cpu()(names["points"][2000:]).argmax(dim=1)
    assert torch.equal(scores.per_example["accuracy"], predicted == names["inside"][2000:])
    assert scores.examples == 200
    assert scores.metrics["accuracy"] == int(scores.per_example["accuracy"].sum()) / 200 > 0.95


def test_it_equals_a_plain_torch_loop():
    model, batches = problem(4, 4, 4)
    twin = copy.deepcopy(model)
    list(Trainer(model, squared_error, batches, "2epochs", settings=PLAIN))
    optimizer = torch.optim.AdamW(twin.parameters(), weight_decay=0)
    for batch in batches * 2:
        optimizer.zero_grad()
        squared_error(twin, batch).mean().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "loss",
    [
        squared_error,
        lambda model, batch: squared_error(model, batch).mean(),
        lambda model, batch: {"loss": (squared_error(model, batch).sum() * 7, 7 * len(batch["y"]))},
    ],
)
def test_batches_of_3_and_60_weigh_by_their_size(loss):
    model, batches = problem(3, 60)
    whole = {key: torch.cat([batch[key] for batch in batches]) for key in "xy"}
    [gradient] = torch.autograd.grad(squared_error(model, whole).mean(), model.weight)
    expected = model.weight.detach() - gradient
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    settings = PLAIN | {"batch.size": 2}
    list(Trainer(model, loss, batches, "1steps", optimizer=optimizer, settings=settings))
    torch.testing.assert_close(model.weight.detach(), expected, atol=1e-5, rtol=0)


def test_another_thread_can_stop_it_and_it_goes_on_later():
    model, batches = problem(4)
    trainer = Trainer(model, squared_error, batches, "10steps", settings=PLAIN)
    for event in trainer:
        if isinstance(event, Updated) and event.step == 3:
            thread = threading.Thread(target=trainer.request_stop)
            thread.start()
            thread.join()
    assert (type(event), event.status, event.step) == (Finished, "interrupted", 3)
    *_, last = trainer
    assert (last.status, last.step) == ("finished", 10)


def test_batches_that_run_out_are_an_error():
    model, batches = problem(4, 4)
    with pytest.raises(InputError, match="ran out"):
        list(Trainer(model, squared_error, iter(batches), "5steps"))


def test_the_best_weights_are_kept_though_the_batches_tell_no_epochs():
    """The held-out targets are the opposite of those learnt, so every update makes them worse."""
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    x = torch.randn(64, 3)
    batches = itertools.repeat({"x": x, "y": 5 * x[:, 0]})
    valid = [{"x": x, "y": -5 * x[:, 0]}] * 4
    settings = PLAIN | {"checkpoint.export_best": True, "eval.every": "5steps", "optimizer.lr": 0.2}
    trainer = Trainer(
        model, squared_error, batches, "20steps", valid=valid, settings=settings, out="out"
    )
    losses = [event.scores.metrics["loss"] for event in trainer if isinstance(event, Evaluated)]
    assert losses[-1] == pytest.approx(losses[0]) and losses[0] < losses[-2]
