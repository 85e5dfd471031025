"""Checkpoints written as on an accelerator: a snapshot, then a thread."""

import math
import threading
from pathlib import Path

import pytest
import torch
from support import at_update, checkpoint_steps, train_tiny, train_until_killed

import shoestring
from shoestring import RolledBack, Saved, Updated
from shoestring.store import checkpoints as store

OFTEN = {"checkpoint.every": "3steps", "checkpoint.keep": "all", "eval.enabled": False}


@pytest.fixture
def gate(monkeypatch):
    """Writes go to the background, and each waits for this event or else for a moment."""
    opened, write = threading.Event(), store.save_file

    def held(*arguments):
        assert threading.current_thread() is not threading.main_thread()
        opened.wait(0.15)
        write(*arguments)

    monkeypatch.setattr("shoestring.engine.recovery.saves_in_background", lambda _: True)
    monkeypatch.setattr(store, "save_file", held)
    return opened


def trainer(loss=lambda model, x: model(x).square(), **settings):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    chosen = OFTEN | {"schedule.cooldown": 0} | settings
    return shoestring.Trainer(model, loss, [torch.ones(1, 1)], "9steps", settings=chosen, out="run")


def test_they_equal_those_written_at_once(corpus, request):
    direct = train_tiny(corpus, "6steps", "direct", OFTEN)
    request.getfixturevalue("gate")
    behind = train_tiny(corpus, "6steps", "behind", OFTEN)
    assert checkpoint_steps(behind) == checkpoint_steps(direct)
    for folder in Path("direct/checkpoints").iterdir():
        twin = Path("behind/checkpoints", folder.name, "tensors.safetensors")
        ours, theirs = (store.load_file(path) for path in (twin, folder / twin.name))
        for name in (name for name in theirs if name.startswith("/updater")):
            assert torch.equal(ours[name], theirs[name]), name


def test_training_goes_on_and_each_save_is_reported_once_it_is_whole(gate, monkeypatch):
    monkeypatch.setattr(gate, "wait", lambda _: threading.Event.wait(gate, 60))
    seen = []
    for event in trainer():
        seen.append((type(event), event.step))
        if isinstance(event, Saved):
            assert store.Checkpoints(event.folder.parent).load(event.step)["cursor"] >= event.step
        elif isinstance(event, Updated) and event.step == 2:
            assert not checkpoint_steps("run")
            gate.set()
    assert [step for kind, step in seen if kind is Saved] == [0, 3, 6, 9]
    assert seen.index((Updated, 2)) < seen.index((Saved, 0))


def test_a_roll_back_waits_for_the_checkpoint_that_it_needs(gate):
    updates = iter(range(1, 99))

    def loss(model, x):
        return model(x).square() * (math.nan if next(updates) == 5 else 1)

    events = trainer(loss, **{"recovery.policy": "rollback"})
    assert [event.to_step for event in events if isinstance(event, RolledBack)] == [3]


def test_a_failed_write_is_raised_in_the_loop(gate, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left")

    monkeypatch.setattr(store, "save_file", fail)
    with pytest.raises(shoestring.ShoestringError, match="No space left"):
        for event in trainer():
            assert not isinstance(event, Saved)


def test_no_write_outlasts_its_command(corpus, gate):
    train_until_killed(4, corpus, settings=OFTEN)
    assert checkpoint_steps("run")[-1] == 3
    control = shoestring.Control()
    train_tiny(corpus, control=control, observers=[at_update(5, control.request_stop)])
    assert checkpoint_steps("run")[-1] == 5
