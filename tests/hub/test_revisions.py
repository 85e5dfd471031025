"""A model on the Hub may get a new commit at any time."""

import shutil
from pathlib import Path

import pytest
import transformers as hf
from huggingface_hub import constants
from support import ROOT, randomise

import shoestring
from shoestring import InputError

CASE = ROOT / "tests/fixtures/cases/adapter-as-model"
SMALL = {"device": "cpu", "data.length": 16, "batch.size": 2, "eval.max_examples": 2}


@pytest.fixture
def commit(tmp_path, monkeypatch):
    """Return a function that puts a new revision of me/base into an offline download cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--me--base"

    def add(digit):
        snapshot = shutil.copytree(CASE / "base", repository / "snapshots" / (digit * 40))
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(snapshot.name, "utf-8")
        return snapshot

    return add


def change_weights(snapshot):
    randomise(hf.AutoModelForCausalLM.from_pretrained(snapshot)).save_pretrained(snapshot)


def test_a_paused_lora_run_goes_on_with_the_revision_that_it_began_with(commit, corpus):
    def train(out, **arguments):
        arguments |= {"from_model": "me/base", "settings": SMALL | {"lora.rank": 2}}
        return shoestring.train(corpus, "4steps", out=out, quiet=True, **arguments)

    commit("1")
    whole = train("whole").summary["weights_sha256"]
    train("paused", pause_after="2steps")
    shutil.copytree("paused", "copy")
    before = shoestring.evaluate("paused", corpus, settings=SMALL)["loss"]
    change_weights(commit("2"))
    assert shoestring.evaluate("paused", corpus, settings=SMALL)["loss"] == before
    assert train("paused").summary["weights_sha256"] == whole
    assert shoestring.train(out="copy", quiet=True).summary["weights_sha256"] == whole
    assert train("new").summary["weights_sha256"] != whole
    with pytest.raises(InputError, match="has changed"):  # an ended run is not of the newest
        train("whole")


def test_all_runs_of_a_comparison_start_from_one_revision(commit, corpus):
    def compare(part):
        settings = SMALL | {"from_model": "me/base"}
        arguments = {"variants": ["a:", "b:"], "seeds": 1, "settings": settings, "quiet": True}
        return shoestring.compare(corpus, "2steps", out="c", part=part, **arguments)

    commit("1")
    assert compare("1/2")["status"] == "incomplete"
    change_weights(commit("2"))
    first, second = compare("2/2")["variants"]
    assert first["scores"] == second["scores"]


def test_an_adapter_on_the_hub_is_put_on_the_revision_that_it_names(commit):
    old = commit("1")
    adapter = Path("hub/models--me--adapter")
    snapshot = shutil.copytree(CASE / "adapter", adapter / "snapshots" / ("3" * 40))
    (adapter / "refs").mkdir()
    (adapter / "refs/main").write_text(snapshot.name, "utf-8")
    options = (snapshot / "adapter_config.json").read_text("utf-8")
    options = options.replace('"base"', '"me/base"')
    options = options.replace('"revision": null', f'"revision": "{old.name}"')
    (snapshot / "adapter_config.json").write_text(options, "utf-8")
    change_weights(commit("2"))
    merged = shoestring.export("me/adapter", "merged") / "model.safetensors"
    expected = shoestring.export(CASE / "adapter", "expected") / "model.safetensors"
    assert merged.read_bytes() == expected.read_bytes()
