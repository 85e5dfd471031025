import json
import shutil
from pathlib import Path

import pytest
import torch
from simulated_time import SimulatedTime
from support import (
    ALICE,
    TINY,
    Killed,
    at_update,
    flags,
    metrics,
    snapshot,
    train_tiny,
    train_until_killed,
)
from torch import nn
from torch.utils.data import DataLoader

import shoestring
from shoestring import InputError
from shoestring.store.run_folder import RunFolder

EVERY_STEP = {"checkpoint.every": "1steps"}


def history(run):
    updates = [(line["step"], line["loss"], line["lr"]) for line in metrics(run)]
    return updates, [(line["step"], line["valid"]) for line in metrics(run, "evaluation")]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("last_saved", [15, 20])  # inside the second epoch, and at its end
def test_a_killed_run_equals_an_unbroken_one(last_saved, precision):
    Path("a.txt").write_text(ALICE[:3000], encoding="utf-8")
    settings = {"model.dropout": 0.2, "checkpoint.every": "5steps", "precision": precision}
    tokens = shoestring.plan("a.txt", "30steps", settings=TINY).corpus_tokens
    settings |= {"batch.size": 1, "data.length": (tokens - 1) // 10}
    unbroken = train_tiny("a.txt", "30steps", "unbroken", settings)
    assert unbroken.summary["epochs"] == pytest.approx(3)
    train_until_killed(last_saved + 3, "a.txt", "30steps", settings=settings)
    with Path("run/metrics.jsonl").open("a", encoding="utf-8") as file:
        file.write('{"version": 1, "event": "upd')
    run = shoestring.train(out="run", quiet=True)
    assert run.summary["resumed_from_step"] == last_saved
    assert run.summary["weights_sha256"] == unbroken.summary["weights_sha256"]
    assert history(run) == history(unbroken)


@pytest.mark.parametrize("budget", ["5000tokens", "2e9flops"])
def test_the_trimmed_last_update_survives_a_resume(corpus, budget):
    unbroken = train_tiny(corpus, budget, "unbroken").summary
    train_until_killed(unbroken["steps"], corpus, budget, settings=EVERY_STEP)
    assert train_tiny(corpus, budget).summary["weights_sha256"] == unbroken["weights_sha256"]


def test_a_timed_run_spends_its_budget_once_and_replays(corpus, monkeypatch):
    SimulatedTime(monkeypatch, update_seconds=[0.03, 0.06, 0.04])

    def die_at_sixty_percent(event):
        if event.progress > 0.6:
            raise Killed

    settings = {"checkpoint.every": "10%", "schedule.warmup": 0.2, "model.dropout": 0.1}
    with pytest.raises(Killed):
        train_tiny(corpus, "2s", settings=settings, observers=[die_at_sixty_percent])
    events = []
    run = train_tiny(corpus, "2s", observers=[events.append])
    updates = [event for event in events if isinstance(event, shoestring.Updated)]
    before, longest = events[0].usage.seconds, max(event.cost.seconds for event in updates)
    assert 0.8 < before < 1.2
    assert before + sum(event.cost.seconds for event in updates) == pytest.approx(2, abs=longest)
    rates = [event.lr for event in updates]
    assert rates == sorted(rates, reverse=True)
    assert train_tiny(corpus, "2s", observers=[pytest.fail]).summary == run.summary

    assert shoestring.train(replay=run, out="replay", pause_after="5steps").summary["steps"] == 5
    replayed = shoestring.train(replay=run, out="replay", quiet=True)
    assert replayed.summary["weights_sha256"] == run.summary["weights_sha256"]
    assert history(replayed) == history(run)


def test_a_resume_keeps_its_sizing_and_records_what_changed(corpus, monkeypatch):
    monkeypatch.setattr("shoestring.devices.Backend.best_precision", lambda _: "bf16")
    first = shoestring.train(
        corpus, "1s", out="run", pause_after="1steps", settings={"device": "cpu"}
    )
    monkeypatch.setattr("shoestring.devices.Backend.best_precision", lambda _: "fp32")
    monkeypatch.delattr("shoestring.planning.pretrain.flops_per_second")
    monkeypatch.delattr("shoestring.data.own_tokenizer.train_tokenizer")  # the run has a copy
    changes = {"batch.micro": 99, "eval.every": None, "data.cache": "another-cache"}
    second = shoestring.train(corpus, "1s", out="run", settings=changes, quiet=True)
    assert (second.summary["status"], second.summary["resumed_from_step"]) == ("finished", 1)
    assert second.settings.model == first.settings.model
    starts = json.loads(Path("run/run.json").read_bytes())["starts"]
    assert starts[0]["hardware"] != starts[1]["hardware"]
    assert starts[1]["changes"]["precision"] == ["bf16", "fp32"]
    assert starts[1]["changes"]["batch.micro"] == [first.settings.batch.micro, 99]


def test_a_moved_corpus_is_accepted_and_a_changed_one_is_not(corpus):
    shutil.copy(corpus, "a.txt")
    train_tiny("a.txt", pause_after="3steps")
    before = snapshot("run")
    Path("a.txt").write_text(ALICE[:50_000], encoding="utf-8")
    with pytest.raises(InputError, match="corpus or --valid has changed"):
        shoestring.train(out="run")
    with pytest.raises(InputError, match=r"optimizer\.lr is 0\.02 there and 0\.5 here"):
        train_tiny(corpus, settings={"optimizer.lr": 0.5})
    assert snapshot("run") == before
    assert train_tiny(corpus).summary["resumed_from_step"] == 3


def test_a_live_run_is_locked(cli, corpus):
    train_tiny(corpus, pause_after="3steps")
    with RunFolder(Path("run")).locked():  # which holds against another handle in any process
        refused = cli("train", "--out", "run")
    assert refused.status == 2
    assert "Another process is training in run" in refused.err


def test_an_extended_run_equals_one_that_had_the_whole_budget(cli, corpus):
    fixed = {"optimizer.weight_decay": 0.1, "optimizer.head_decay": 0.1, "model.dropout": 0.1}
    whole = train_tiny(corpus, "30steps", "whole", fixed | {"schedule.warmup": 2 / 30})
    short = train_tiny(corpus, "20steps", settings=fixed | {"schedule.warmup": 2 / 20})
    command = ["train", corpus, "--budget", "20steps", "--out", "run", "--json"]
    paused = cli(*command, "--extend", "10steps", "--pause-after", "4steps").json
    assert (paused["resumed_from_step"], paused["budget"]["total"]) == (6, 30)
    assert "unfinished" in cli(*command, "--extend", "5steps").json["error"]
    summary = cli(*command, "--extend", "10steps").json
    assert (summary["steps"], summary["weights_sha256"]) == (30, whole.summary["weights_sha256"])
    assert [line["step"] for line in metrics("run")] == list(range(1, 31))
    assert cli(*command).json == summary
    assert shoestring.evaluate("run/earlier/1/model", corpus) != shoestring.evaluate("run", corpus)
    assert json.loads(Path("run/earlier/1/summary.json").read_bytes()) == short.summary
    assert "in steps too" in cli(*command, "--extend", "1m").json["error"]
    assert cli(*command, "--extend", "10steps").json["resumed_from_step"] == 9


def test_an_extension_that_is_cut_off_is_completed(corpus, monkeypatch):
    def die(*_):
        raise Killed

    train_tiny(corpus)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(RunFolder, "write_settings", die)
        train_tiny(corpus, extend="5steps")
    assert train_tiny(corpus, extend="5steps").summary["steps"] == 15


def test_a_users_module_resumes_bit_for_bit():
    def trainer(out):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
        rows = DataLoader(torch.randn(40, 4), batch_size=4, shuffle=True)
        return model, shoestring.Trainer(
            model, lambda m, x: (m(x) - x) ** 2, rows, "3epochs", out=out
        )

    unbroken, first = trainer("unbroken")
    list(first)
    _, second = trainer("run")
    for event in second:
        at_update(14, second.request_save)(event)
        if event.step == 17:
            break
    resumed, third = trainer("run")
    assert next(event.step for event in list(third)) == 14
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_a_dry_run_leaves_nothing(cli, corpus):
    result = cli("train", corpus, "--budget", "1h", "--dry-run", "--json", *flags(TINY))
    assert (result.status, result.json["steps"], result.json["dry_run"]) == (0, 3, True)
    assert result.json["valid"]["loss"] < 6.3 and result.json["weights_sha256"]
    assert not any(Path().iterdir())
