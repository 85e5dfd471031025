"""What a label means, and what a classifier's scores hold."""

import json
from types import SimpleNamespace

import pytest
import torch
from support import write_rows

import shoestring
from shoestring import InputError
from shoestring.api.arguments import to_request
from shoestring.events import Scores
from shoestring.tables.labels import label_numbers
from shoestring.tasks.base import task_spec
from shoestring.tasks.classification import Classification


def rows_with(labels, count=40):
    return [{"text": f"Row number {n}.", "label": labels[n % len(labels)]} for n in range(count)]


@pytest.mark.parametrize(
    ("labels", "rules", "expected"),
    [
        (["1", "1,000", "10", "10,000"], 2, {"1", "1,000", "10", "10,000"}),
        (["1", "1.000", "10", "10.000"], 2, {"1", "1.000", "10", "10.000"}),
        (["1", 1.0, "2,0", "2.00"], 2, {"1", "2"}),
        (["1", "1,000", "10", "10,000"], 1, {"1", "10"}),
    ],
)
def test_thousands_are_not_decimals(labels, rules, expected):
    name, settings = write_rows("rows.jsonl", rows_with(labels)), {"data.rules": rules}
    request = to_request(name, None, None, settings, **{"task.name": "classify"})
    assert set(task_spec("classify").load(request.settings, None).labels) == expected


def test_a_number_is_a_place_only_for_a_class_without_a_name():
    assert [*map(label_numbers(["offensive", "safe"]), ["0", "1", "SAFE"])] == [None, None, 1]
    assert [*map(label_numbers(["1", "2"]), ["0", "1"])] == [None, 0]
    assert [*map(label_numbers(["LABEL_0", "LABEL_1"]), ["1", "label_0"])] == [1, 0]


@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_evaluate_refuses_numbers_for_named_labels(trained, task):
    named = write_rows("named.jsonl", rows_with(["offensive", "safe"]))
    run = shoestring.finetune(trained, task, named, "2steps", quiet=True)
    assert "macro_f1" in run.summary["valid"] and "f1" not in run.summary["valid"]
    with pytest.raises(InputError, match=r"line 1.*no label '1'.*offensive, safe"):
        shoestring.evaluate(run, write_rows("numbers.jsonl", rows_with([1, 0])))


def test_the_scores_of_3000_classes_stay_small():
    config = SimpleNamespace(head=SimpleNamespace(labels=[f"class {n}" for n in range(3000)]))
    task = SimpleNamespace(model=SimpleNamespace(config=config), f1_of_second=False)
    terms = {"guess": torch.arange(3000), "truth": torch.arange(3000)}
    scores = Classification.summarise(task, Scores(3000, {"loss": 0, "accuracy": 1}, terms))
    assert scores.metrics["macro_f1"] == 1
    assert len(json.dumps(scores.tables)) < 100_000
