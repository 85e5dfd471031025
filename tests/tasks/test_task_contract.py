"""What every task in the registry has to do, on the examples that its spec gives."""

import logging
import re

import pytest
from support import ROOT, snapshot, train_tiny, write_rows

import shoestring
from shoestring.settings.registry import TASKS
from shoestring.tasks.base import task_spec

NAMES = [name for name in TASKS if task_spec(name).examples]


@pytest.fixture(autouse=True)
def _with_a_new_task(monkeypatch):
    """Add a task as a developer would: one file in the package, and one line in the registry."""
    folders = [*shoestring.tasks.__path__, str(ROOT / "tests/fixtures/new_task")]
    monkeypatch.setattr(shoestring.tasks, "__path__", folders)
    monkeypatch.setitem(TASKS, "ordinal", "tasks.ordinal:ORDINAL")


@pytest.fixture(scope="module")
def bases(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    return {r: train_tiny(corpus, "2steps", folder / r, recipe=r) for r in ("encoder", "gpt")}


@pytest.mark.parametrize("name", [*NAMES, "ordinal"])
def test_it_learns_resumes_bit_for_bit_and_scores_as_in_training(bases, name, scoring_copies):
    spec = task_spec(name)
    rows = spec.examples * 12
    data = write_rows("data.jsonl", rows)
    budget = "120steps" if spec.module.head == "text" else "40steps"

    def tune(out, **more):
        for base in bases.values():
            try:
                spec.module.require_model(base.settings.architecture(), "", name)
            except shoestring.InputError:
                continue
            settings = {"optimizer.lr": 3e-3, "task.max_answer": 8}
            arguments = {"out": out, "valid": "same.jsonl", "settings": settings, "quiet": True}
            return shoestring.finetune(base, name, data, budget, **arguments, **more)
        pytest.fail("It takes neither an encoder nor a decoder.")

    write_rows("same.jsonl", rows)
    whole = tune("whole")
    tune("parts", pause_after="17steps")
    assert tune("parts").summary["weights_sha256"] == whole.summary["weights_sha256"]
    scores = shoestring.evaluate(whole, data, settings={"task.max_answer": 8})
    assert scores[spec.metric] == pytest.approx(whole.summary["valid"][spec.metric])
    assert scores["loss"] == pytest.approx(whole.summary["valid"]["loss"], rel=1e-3, abs=1e-5)
    assert scores[spec.metric] > 0.9
    assert all("prediction" in row for row in shoestring.predict(whole, data))


@pytest.mark.parametrize("name", NAMES)
def test_a_few_rows_that_are_all_learnt_give_a_model_and_no_score(bases, name, caplog):
    caplog.set_level(logging.INFO)
    rows = task_spec(name).examples * 12
    data, valid = write_rows("data.jsonl", rows), write_rows("same.jsonl", rows)
    base = bases["gpt" if task_spec(name).module.head == "text" else "encoder"]
    run = shoestring.finetune(base, name, data, "1steps", valid=valid, quiet=True)
    summary = run.summary
    assert summary["weights_sha256"]
    assert (summary["valid"], summary["data"]["examples"]) == (None, len(rows))

    # Its first example is shown with the taught part marked, and is stored nowhere.
    [shown] = re.findall(r"^Example +(.*)", caplog.text, re.MULTILINE)
    assert re.search("«.+»", shown)
    assert not re.search(r"«\s*»", shown)
    stored = [file[0] for file in snapshot(run.folder).values() if file]
    marked = re.search("«.+?»", shown)[0]
    assert not any(marked.encode() in content for content in stored)
