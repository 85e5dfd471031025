"""A command that is repeated gets the same run only while all that it reads is the same."""

import json
import shutil
from pathlib import Path

import pytest
from support import ALICE, PARAGRAPHS, TINY, train_tiny, write_rows

import shoestring
from shoestring import InputError


def labels():
    rows = ({"text": text, "label": str(n % 2)} for n, text in enumerate(PARAGRAPHS[:30]))
    return write_rows("labels.jsonl", rows)


@pytest.mark.parametrize("command", ["finetune", "train"])
def test_a_base_model_that_has_changed_makes_another_run(corpus, command):
    def start(**arguments):
        arguments |= {"out": "new", "quiet": True}
        if command == "finetune":
            return shoestring.finetune("base", "classify", labels(), "4steps", **arguments)
        return shoestring.train(corpus, "4steps", from_model="base", **arguments)

    train_tiny(corpus, out="base")
    start(pause_after="2steps")
    shutil.copytree("base", "original")
    shoestring.train(out="base", extend="4steps", quiet=True)
    with pytest.raises(InputError, match=r"base \(from_model\) has changed.*--out new"):
        start()
    finished = shoestring.train(out="new", quiet=True)
    with pytest.raises(InputError, match="has changed"):
        start()
    shutil.rmtree("base")
    shutil.move("original", "base")
    assert start().summary == finished.summary


def test_a_tokenizer_file_that_has_changed_makes_another_run(corpus, trained):
    shutil.copy(trained.folder / "tokenizer.json", "own.json")
    settings = {"data.tokenizer": "own.json"}
    train_tiny(corpus, "2steps", settings=settings)
    parts = json.loads(Path("own.json").read_bytes())
    parts["model"]["merges"].pop()
    Path("own.json").write_text(json.dumps(parts), encoding="utf-8")
    with pytest.raises(InputError, match=r"data\.tokenizer\) has changed"):
        train_tiny(corpus, "2steps", settings=settings)


def test_a_comparison_on_text_that_has_changed_is_not_shown_again():
    def compare():
        variants = {"a": {}, "b": {"optimizer.lr": 0.001}}
        arguments = {"out": "cmp", "variants": variants, "seeds": 1, "settings": TINY}
        return shoestring.compare("text.txt", "2steps", quiet=True, **arguments)

    Path("text.txt").write_text(ALICE[:30_000], encoding="utf-8")
    assert compare() == compare()
    Path("text.txt").write_text(ALICE[30_000:60_000], encoding="utf-8")
    with pytest.raises(InputError, match="other text"):
        compare()


@pytest.mark.parametrize(("old", "new"), [("name: muon", "name: lion"), ("seed: 0", "seed: 1")])
def test_an_edited_config_is_refused_by_name(corpus, old, new):
    config = train_tiny(corpus, pause_after="3steps").folder / "config.yaml"
    config.write_bytes(config.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(InputError, match=new.replace(": ", "=")):
        shoestring.train(out="run", quiet=True)


def test_a_run_that_failed_before_training_gives_way_to_another(corpus):
    with pytest.raises(InputError, match="matches no weight"):
        train_tiny(corpus, settings={"optimizer.no_decay": "wte"})
    assert Path("run/config.yaml").exists()
    run = train_tiny(corpus, settings={"model.width": 16})
    assert (run.summary["status"], run.settings.optimizer.no_decay) == ("finished", ())
    with pytest.raises(InputError, match="holds another run"):
        train_tiny(corpus)
