"""The warning about characters that training never saw."""

from pathlib import Path

import pytest
from support import ALICE, train_tiny

import shoestring
from shoestring.store.load_model import open_model

TEXT = ALICE[:20_000] + " 猫 é"


@pytest.fixture
def run():
    Path("text.txt").write_text(TEXT, "utf-8")
    return train_tiny("text.txt", "2steps", settings={"data.holdout": 0})


def test_an_export_keeps_exactly_those_of_the_text(run):
    shoestring.export(run, "copy")
    assert open_model("copy")[0].config.origin.characters == "".join(sorted({*TEXT}))


def test_a_prompt_and_a_scored_text_are_warned_of(run, caplog):
    shoestring.generate(run, "I’m a 猫", max_tokens=1)
    assert "lacks" not in caplog.text
    shoestring.generate(run, "I'm a\tcat, aren't I", max_tokens=1)
    assert "the prompt, so it handles them badly: ' (2×), U+0009 (1×)." in caplog.text
    assert "has ’, which may stand for '" in caplog.text
    Path("other.txt").write_text("A dog is 犬.", "utf-8")
    shoestring.evaluate(run, "other.txt")
    assert "the scored text, so it handles them badly: 犬 (1×)." in caplog.text


def test_continued_pretraining_adds_its_own(run):
    Path("more.txt").write_text("It's 犬. " * 200, "utf-8")
    more = shoestring.train("more.txt", "2steps", from_model=run, out="more", quiet=True)
    assert {*open_model(str(more.folder))[0].config.origin.characters} == {*TEXT, *"'犬"}
