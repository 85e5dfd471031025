"""Memory that does not grow with the length of a run's log."""

import csv
import gc
import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import metrics, train_tiny

import shoestring
from shoestring.budget.clock import ReplayClock
from shoestring.events import Usage
from shoestring.observers.files import read_metrics
from shoestring.settings.keys import build
from shoestring.study.run_view import ThinnedRows

COPIES = 600  # of each update's line
LOGGED = {"log.csv": True, "log.every": None}


def lengthen(path, mark):
    lines = Path(path).read_bytes().splitlines(keepends=True)
    Path(path).write_bytes(b"".join(line * (COPIES if mark in line else 1) for line in lines))


def peak_bytes(action, run):
    gc.collect()  # so that garbage is collected at the same moments in each call
    tracemalloc.start()
    try:
        action(run)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_takes_the_same_memory(action, run):
    """With a short log and with a long one, to within 250 bytes an update."""
    for name in ("first", "short", "long"):
        shutil.copytree(run, name)
    for path in Path("long").rglob("metrics.*"):
        lengthen(path, b",update," if path.suffix == ".csv" else b'"update"')
    action("first")  # imports, and fills caches
    assert peak_bytes(action, "long") - peak_bytes(action, "short") < 250 * 10 * COPIES


def test_resuming_does_not_hold_the_log(corpus):
    run = train_tiny(corpus, "12steps", settings=LOGGED, pause_after="10steps")
    assert_takes_the_same_memory(lambda out: shoestring.train(out=out, quiet=True), run.folder)
    with Path("long/metrics.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert "valid/loss" in header and {len(row) for row in rows} == {len(header)}
    losses = [float(row[header.index("loss")]) for row in rows if row[1] == "update"]
    assert losses == [line["loss"] for line in metrics("long")]


def test_replaying_does_not_hold_the_log(corpus):
    def replay(run):
        shoestring.train(replay=run, out=f"{run}-again", pause_after="2steps", quiet=True)

    assert_takes_the_same_memory(replay, train_tiny(corpus).folder)


def test_a_report_does_not_hold_the_log(corpus):
    assert_takes_the_same_memory(shoestring.report, train_tiny(corpus).folder)


def test_a_replayed_clock_can_be_set_to_any_step(trained):
    updates = read_metrics(trained.folder / "metrics.jsonl", "update")
    clock = ReplayClock(build({"budget": "1h"}).budget, updates)
    progress = [0.0] + [line["progress"] for line in metrics(trained.folder)]
    for step in (0, 41, 7, 60, 59):
        clock.usage = Usage(steps=step)
        assert (clock.progress, clock.exhausted) == (progress[step], step == 60)


@pytest.mark.parametrize(("count", "per_point"), [(0, 1), (160, 1), (161, 2), (1003, 8)])
def test_a_curve_is_the_means_of_neighbours(count, per_point):
    values, curve = np.random.default_rng(0).random(count), ThinnedRows(["loss", "absent"])
    for value in values:
        curve.add({"loss": value})
    expected = [values[i : i + per_point].mean() for i in range(0, count, per_point)]
    np.testing.assert_allclose(curve["loss"], expected)
    assert np.isnan(curve["absent"]).all()


def test_a_report_counts_the_recoveries_that_it_does_not_list(trained):
    shutil.copytree(trained.folder, "run")
    lines = [json.dumps(line | {"skipped": "spike"}) + "\n" for line in metrics("run")]
    Path("run/metrics.jsonl").write_text("".join(lines), encoding="utf-8")
    page = shoestring.report("run").read_text(encoding="utf-8")
    assert page.count("skipped: spike") == 50 and "and 10 more" in page
