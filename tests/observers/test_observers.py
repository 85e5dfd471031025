import csv
import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support import metrics, train_tiny, train_until_killed
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import shoestring

EVERYTHING = {
    "log.csv": True,
    "log.tensorboard": True,
    "log.histograms": True,
    "log.every": "4steps",
    "log.samples": "6steps",
    "checkpoint.every": "5steps",
    "model.dropout": 0.1,
}


def test_files_go_on_after_a_kill_and_change_nothing(corpus):
    plain = train_tiny(corpus, "12steps", "plain", {"model.dropout": 0.1})
    train_until_killed(8, corpus, "12steps", settings=EVERYTHING)
    run = train_tiny(corpus, "12steps", settings=EVERYTHING)
    assert run.summary["weights_sha256"] == plain.summary["weights_sha256"]
    losses = [line["loss"] for line in metrics(plain)]
    table = list(csv.DictReader(Path("run/metrics.csv").read_text("utf-8").splitlines()))
    assert [float(row["loss"]) for row in table if row["event"] == "update"] == losses
    assert float(table[-1]["valid/loss"]) == run.summary["valid"]["loss"]
    board = EventAccumulator("run/tensorboard", {"histograms": 0}).Reload()
    assert [each.value for each in board.Scalars("loss")] == pytest.approx(losses)
    assert [each.step for each in board.Histograms("gradients/head.weight")] == [4, 8, 12]
    assert {"weight_norm", "loss_scale", "epochs", "step_seconds/p99"} < set(
        board.Tags()["scalars"]
    )
    assert [line["step"] for line in metrics(run, "sample")] == [6, 12]
    assert not board.Tags()["tensors"]  # which is where samples would be


def test_the_real_wandb_client_reports_to_one_run(corpus, monkeypatch, tmp_path):
    import wandb

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    settings = EVERYTHING | {"log.wandb": True, "log.tensorboard": False, "log.prompt": "Secretly"}
    train_tiny(corpus, "12steps", settings=settings, pause_after="7steps")
    run = train_tiny(corpus, "12steps", settings=settings)
    wandb.teardown()
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    sent = b"".join(file.read_bytes() for file in files)
    found = [json.dumps(line["loss"]).encode() in sent for line in metrics(run)]
    assert sum(found) >= 11  # one may be split between two of the file's blocks
    assert b"Secretly" not in sent and corpus.name.encode() not in sent


def test_events_carry_the_weights_and_gradients(corpus):
    events = []
    settings = {"log.tensors": True, "log.every": "1steps", "optimizer.clip": None}
    train_tiny(corpus, "3steps", settings=settings, observers=events.append)
    [*_, update] = (event for event in events if isinstance(event, shoestring.Updated))
    [*_, before, look] = (event for event in events if isinstance(event, shoestring.Inspected))
    for tensors, norm in ((look.gradients, update.gradient_norm), (look.weights, look.weight_norm)):
        assert torch.cat([t.flatten() for t in tensors.values()]).norm() == pytest.approx(
            norm, rel=1e-4
        )
    assert not torch.equal(before.weights["head.weight"], look.weights["head.weight"])


def test_an_epochs_average_spans_a_resume(corpus):
    train_tiny(corpus, "2epochs", settings={"batch.size": 64}, pause_after="5steps")
    run = shoestring.train(out="run", quiet=True)
    first, second = metrics(run, "epoch")
    losses = [line["loss"] for line in metrics(run)]
    assert first["mean"]["loss"] == pytest.approx(np.mean(losses[: first["step"]]))
    assert second["mean"]["loss"] == pytest.approx(np.mean(losses[first["step"] :]))


def test_an_observer_that_fails_or_hangs_stops_nothing(corpus, trained, caplog, monkeypatch):
    monkeypatch.setattr("shoestring.observers.background._PATIENCE", 0.1)
    monkeypatch.setattr("shoestring.observers.background._AT_THE_END", 0.1)
    release = threading.Event()
    run = train_tiny(corpus, "60steps", observers=[lambda _: 1 / 0, lambda _: release.wait()])
    release.set()
    assert run.summary["weights_sha256"] == trained.summary["weights_sha256"]
    assert caplog.text.count("ZeroDivisionError") == caplog.text.count("too slow") == 1
