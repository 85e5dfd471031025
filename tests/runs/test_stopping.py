"""Signals, pauses, suspensions and deadlines."""

import json
import os
import signal
import threading
import time

import pytest
from simulated_time import SimulatedTime
from support import (
    TINY,
    at_update,
    checkpoint_steps,
    flags,
    metrics,
    python,
    start,
    train_tiny,
    wait_for_updates,
)

import shoestring
from shoestring.data.sampler import Rows
from shoestring.engine.step import TrainStep

posix = pytest.mark.skipif(os.name == "nt", reason="POSIX signals")


@pytest.fixture(scope="module")
def unbroken(corpus, tmp_path_factory):
    return train_tiny(corpus, "200steps", tmp_path_factory.mktemp("unbroken")).summary


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"])
def test_a_signal_saves_however_often_it_comes(corpus, unbroken, name):
    number = getattr(signal, name)
    inherited = signal.signal(number, signal.SIG_DFL)  # the tests may be running under nohup
    process = start("train", corpus, "--budget", "200steps", "--out", "run", "--json", *flags(TINY))
    signal.signal(number, inherited)
    wait_for_updates("run", 5, process)
    process.send_signal(number)
    while name == "SIGTERM" and process.poll() is None:
        process.send_signal(number)
        time.sleep(0.002)
    out, err = process.communicate()
    summary = json.loads(out)
    assert (process.returncode, summary["status"]) == (128 + number, "interrupted")
    assert "shoestring train --out run" in err
    resumed = shoestring.train(out="run", quiet=True).summary
    assert resumed["resumed_from_step"] == summary["steps"] >= 5
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]


@posix
def test_a_closed_terminal_does_not_spoil_the_save(corpus):
    process = start("train", corpus, "--budget", "200steps", "--out", "run", *flags(TINY))
    wait_for_updates("run", 5, process)
    process.stdout.close()
    process.stderr.close()
    wait_for_updates("run", 45, process)
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    assert checkpoint_steps("run")[-1] == len(metrics("run"))


def test_in_python_ctrl_c_saves_and_then_raises(corpus):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    press = at_update(4, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train_tiny(corpus, observers=[press])
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert checkpoint_steps("run")[-1] == 4


def test_another_thread_asks_for_a_save_and_a_stop(corpus):
    def in_a_thread(request):
        thread = threading.Thread(target=request)
        thread.start()
        thread.join()

    control = shoestring.Control()
    observers = [
        at_update(5, lambda: in_a_thread(control.request_save)),
        at_update(7, lambda: in_a_thread(control.request_stop)),
    ]
    run = train_tiny(corpus, control=control, observers=observers)
    assert (run.summary["status"], checkpoint_steps(run)[-2:]) == ("interrupted", [5, 7])


def test_a_pause_always_makes_headway(cli, corpus):
    command = ["train", corpus, "--budget", "3steps", "--pause-after", "0.001s", *flags(TINY)]
    assert [cli(*command).status for _ in range(4)] == [75, 75, 0, 0]


def test_time_suspended_is_not_charged(corpus, monkeypatch):
    clock = SimulatedTime(monkeypatch, update_seconds=[2])
    update = TrainStep.update

    def update_after_a_suspension(step, rows, plan):
        if plan.step in (2, 5):
            clock.suspended += 3600
        return update(step, rows, plan)

    monkeypatch.setattr(TrainStep, "update", update_after_a_suspension)
    run = train_tiny(corpus, "8steps")
    assert clock.suspended == 7200
    assert run.summary["training_seconds"] == pytest.approx(16, abs=0.01)


def test_waiting_for_data_is_charged(corpus, monkeypatch):
    read = Rows.read
    monkeypatch.setattr(Rows, "read", lambda *arguments: time.sleep(1) or read(*arguments))
    assert train_tiny(corpus, "1steps").summary["training_seconds"] >= 1


@pytest.mark.parametrize(
    ("budget", "settings"),
    [
        # Sizing would choose these two by this machine's real speed.
        ("1h", {"schedule.teachers": 0, "schedule.cooldown": 0.7}),
        ("1000000steps", {}),
    ],
)
def test_a_deadline_cuts_the_budget_and_still_decays(corpus, caplog, monkeypatch, budget, settings):
    clock = SimulatedTime(monkeypatch, update_seconds=[1, 2, 3])
    run = train_tiny(corpus, budget, settings=settings, deadline="150s")
    assert 130 < clock.time() < 150
    kept, rates = run.summary["budget"], [line["lr"] for line in metrics(run)]
    assert (run.summary["status"], str(run.settings.budget)) == ("finished", budget)
    assert kept["spent"] >= 0.9 * kept["total"] and run.summary["training_seconds"] < 150
    assert rates == sorted(rates, reverse=True) and rates[-1] < 0.1 * rates[0]
    assert caplog.text.count("The deadline cuts the budget") == 1
    replayed = shoestring.train(replay=run, out="replay", quiet=True)
    assert replayed.summary["weights_sha256"] == run.summary["weights_sha256"]


def test_a_deadline_says_if_it_scores_less_text(corpus, cli, monkeypatch):
    monkeypatch.setattr("shoestring.runs.deadline._SCORING_SHARE", 0)
    said = cli("train", corpus, "--budget", "2steps", "--deadline", "4m", *flags(TINY))
    assert "To keep the deadline, 8 of " in said.out + said.err
    assert "over 8 windows" in said.out


def test_a_distant_deadline_changes_nothing(corpus, unbroken, caplog):
    summary = train_tiny(corpus, "200steps", deadline="4m").summary
    assert (summary["weights_sha256"], summary["valid"]) == (
        unbroken["weights_sha256"],
        unbroken["valid"],
    )
    assert "deadline" not in caplog.text


def test_a_deadline_that_set_up_would_miss(cli, corpus):
    result = cli("train", corpus, "--budget", "1h", "--deadline", "1s")
    assert result.status == 2
    assert "--deadline 1s ran out during set-up" in result.err


def test_a_signal_that_a_library_swallows_still_stops_the_run(corpus):
    script = """
import contextlib, signal
from shoestring.cli.app import main
from shoestring.runs import train

def swallow(*_):
    with contextlib.suppress(BaseException):
        signal.raise_signal(signal.SIGTERM)

train.resume_or_load = swallow
main()
"""
    done = python("-c", script, "train", corpus, "--budget", "9steps", "--json", *flags(TINY))
    assert (done.returncode, json.loads(done.stdout)["steps"]) == (128 + signal.SIGTERM, 0)


def test_a_signal_that_a_library_wraps_in_its_own_error_is_still_an_interruption(corpus):
    script = """
import signal
from pydantic_core import to_json
from shoestring.cli.app import main
from shoestring.runs import train

def serialize(*_):
    to_json(object(), fallback=lambda _: signal.raise_signal(signal.SIGTERM))

train.resume_or_load = serialize
main()
"""
    done = python("-c", script, "train", corpus, "--budget", "9steps", "--json", *flags(TINY))
    assert done.returncode == 128 + signal.SIGTERM and "Traceback" not in done.stderr
    assert json.loads(done.stdout)["status"] == "interrupted"


def test_a_requested_pause_is_no_warning(cli, corpus):
    result = cli("train", corpus, "--budget", "9steps", "--pause-after", "1steps", *flags(TINY))
    assert result.status == 75
    assert "To go on" in result.err and "Warning" not in result.err


CTRL_C_AT_IMPORT = """
import runpy, signal, sys

class Press:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

class Finder:
    def find_spec(self, name, *_):
        if name == {module!r}:
            sys.meta_path.remove(self)
            {press}

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Finder())
{start}
"""
AS_MODULE = "runpy.run_module('shoestring', run_name='__main__')"
AS_SCRIPT = "from shoestring.cli.app import main; main()"


@pytest.mark.parametrize(
    ("module", "press", "start"),
    [
        ("typer", "signal.raise_signal(signal.SIGINT)", AS_MODULE),
        ("shoestring.errors", "signal.raise_signal(signal.SIGINT)", AS_SCRIPT),
        ("pydantic", "Press()", AS_SCRIPT),
        ("datetime", "signal.raise_signal(signal.SIGINT)", AS_SCRIPT),
        ("numpy.exceptions", "signal.raise_signal(signal.SIGINT)", AS_MODULE),
    ],
)
def test_ctrl_c_while_the_program_loads(corpus, module, press, start):
    script = CTRL_C_AT_IMPORT.format(module=module, press=press, start=start)
    done = python("-c", script, "train", corpus, "--budget", "9steps", "--json", *flags(TINY))
    assert (done.returncode, json.loads(done.stdout)["status"]) == (130, "interrupted")
    assert "Traceback" not in done.stderr


def test_nothing_is_imported_before_ctrl_c_is_handled():
    script = (
        "import sys; a = {*sys.modules}; import shoestring.cli.app; print(*sys.modules.keys() - a)"
    )
    loaded = python("-c", script).stdout.split()
    assert sorted(loaded) == ["shoestring", "shoestring.cli", "shoestring.cli.app"]
