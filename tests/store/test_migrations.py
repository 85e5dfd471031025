"""Each migration, on what the releases stored."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT

from shoestring.budget.clock import Plateau
from shoestring.data.token_store import read_manifest
from shoestring.settings.request import Request
from shoestring.settings.yaml_io import read_settings
from shoestring.store import migrations
from shoestring.store.checkpoints import Checkpoints
from shoestring.store.run_folder import RunFolder
from shoestring.store.state import Checkpoint, StepState

FIRST = ROOT / "tests/fixtures/v1"
SECOND = ROOT / "tests/fixtures/v2"
RUNS = sorted([*FIRST.glob("raw/runs/*"), *SECOND.glob("runs/*")])


def read(path):
    return json.loads(path.read_bytes())


def test_the_settings_of_a_first_run_keep_its_rules():
    assert "data.rules" not in read_settings(FIRST / "paused/config.yaml")
    settings = RunFolder(FIRST / "paused").read_settings()
    assert (settings.data.rules, settings.data.discovery) == (1, "basic")
    assert not settings.task.stratify


def test_a_run_that_repeats_a_first_one_has_its_rules_and_finds_files_anew():
    data = Request.gather({}, config=FIRST / "paused/config.yaml").settings.data
    assert (data.rules, data.discovery) == (1, "full")


def test_a_first_record_has_no_inputs_and_samples_shards_even_after_a_change():
    run = RunFolder(Path(shutil.copytree(FIRST / "paused", "run")))
    run.update_record(starts=[])
    assert read(run.record) == read(FIRST / "paused/run.json") | {"starts": []}
    record = run.read_record()
    assert (record["inputs"], record["settings"], record["samples_shards"]) == ({}, {}, True)


def test_a_later_record_reads_all_shards():
    run = RunFolder(SECOND / "runs/gpt")
    assert run.read_record() == read(run.record) | {"samples_shards": False}


@pytest.mark.parametrize("run", RUNS, ids=lambda path: path.name)
def test_every_checkpoint_opens_with_all_of_todays_parts(run):
    _, checkpoint = Checkpoints(run / "checkpoints").read_latest()
    assert checkpoint.keys() >= Checkpoint.__required_keys__
    assert checkpoint["updater"].keys() == StepState.__required_keys__
    assert checkpoint["updater"]["methods"]["average"] == {"count": 0, "means": {}}
    assert Plateau(**checkpoint["clock"]["plateau"]).factor == 1
    if "lookahead" not in run.name:
        assert checkpoint["updater"]["lookahead"] == {}


def test_lookaheads_state_is_taken_out_of_the_optimizers():
    checkpoints = Checkpoints(FIRST / "raw/runs/lookahead-lamb/checkpoints")
    stored = load_file(checkpoints.path(8) / "tensors.safetensors")
    updater = checkpoints.load(8)["updater"]
    assert updater["lookahead"] and updater["lookahead"].keys() == updater["optimizer"].keys()
    for name, state in updater["lookahead"].items():
        assert torch.equal(state["slow"], stored[f"/updater/optimizer/{name}/slow"])
        assert state["ahead"] == 2
        assert updater["optimizer"][name].keys() == {"mean", "square", "step"}


def test_what_is_stored_today_is_left_as_it_is(trained):
    run = RunFolder(trained.folder)
    settings = read_settings(run.config)
    assert migrations.upgrade_run_settings(settings) == settings
    assert migrations.upgrade_repeated_settings(settings) == settings
    state = read(max(run.checkpoints.glob("step-*")) / "state.json")
    assert migrations.upgrade_checkpoint(state) == state


def test_a_first_corpus_lists_no_checksums():
    assert read_manifest(FIRST / "corpus") == read(FIRST / "corpus/corpus.json") | {"checksums": {}}


def test_every_run_of_a_first_comparison_keeps_its_rules():
    stored = read(FIRST / "raw/comparison/comparison.json")
    record = migrations.upgrade_comparison(stored)
    assert record["question"] == stored["question"] | {"scoring": None}
    for name, cell in stored["cells"]["10steps"].items():
        settings = cell["settings"] | {"data.rules": 1}
        assert "data.rules" not in cell["settings"]
        assert record["cells"]["10steps"][name] == cell | {"settings": settings}


def test_a_question_is_restated_only_for_version_1():
    asked = read(FIRST / "raw/comparison/comparison.json")["question"]
    assert migrations.restate_question(asked, 1) == asked
    asked["tuning"] = {"task.name": "classify", "task.holdout": 0.2}
    assert migrations.restate_question(asked, 2) == asked
    restated = migrations.restate_question(asked, 1)
    assert restated["given"] == asked["given"] | {"task.holdout": 0.2}
    assert restated["tuning"] == {"task.name": "classify", "budget": "5epochs"}
