"""A model's files are read no more often than they must be."""

import shutil
from pathlib import Path

import pytest
from support import PARAGRAPHS, write_rows

import shoestring
from shoestring.runs import baselines
from shoestring.store import find_model


def record_calls(monkeypatch, module, name):
    """Return a list that gets the first argument of each call."""
    calls = []
    function = getattr(module, name)

    def recording(first, *more, **keywords):
        calls.append(first)
        return function(first, *more, **keywords)

    monkeypatch.setattr(module, name, recording)
    return calls


def test_weights_are_hashed_again_only_when_they_have_changed(trained, monkeypatch):
    weights = shutil.copytree(trained.folder, Path("run")) / "model/model.safetensors"
    hashed = record_calls(monkeypatch, find_model, "file_sha256")
    for _ in range(2):
        find_model.find_model("run")
        find_model.model_identity("run")
    assert hashed.count(weights.resolve()) == 1
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(shoestring.InputError, match="does not match the hash"):
        find_model.find_model("run")


def test_the_baseline_before_opens_the_base_once_for_all_folds(trained, monkeypatch):
    monkeypatch.setattr(baselines, "_score_simple", lambda *_: None)
    opened = record_calls(monkeypatch, baselines, "open_model")
    rows = ({"text": text, "label": str(n % 2)} for n, text in enumerate(PARAGRAPHS[:30]))
    data = write_rows("rows.jsonl", rows)
    run = shoestring.finetune(
        trained, "classify", data, "9steps", settings={"task.folds": 2}, quiet=True
    )
    assert run.summary["cross_validation"]["folds"] == 2
    assert len(opened) == 1
