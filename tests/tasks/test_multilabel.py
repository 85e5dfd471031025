"""Multi-label classification, checked against scikit-learn and the stock pipeline."""

from pathlib import Path

import numpy as np
import pytest
import transformers
from sklearn import metrics
from support import write_rows

import shoestring
from shoestring.scoring.label_sets import label_set_metrics
from shoestring.settings.keys import build
from shoestring.tasks.classification import CLASSIFY
from shoestring.tasks.multilabel import MULTILABEL

CASES = Path(__file__).parents[1] / "fixtures" / "cases"
TEXTS = ("A fine and funny film.", "Dull jokes all the way.", "It is on at eight.")


def loaded(header, cells, spec=MULTILABEL, **settings):
    rows = [f"{text},{cell}" for text, cell in zip(TEXTS, cells, strict=True)]
    for name, lines in (("a.csv", rows), ("b.csv", [f"Well. {row}" for row in rows])):
        if not Path(name).exists():
            Path(name).write_text("\n".join([f"text,{header}", *lines, ""]), "utf-8")
    return spec.load(build({"corpus": "a.csv", "valid": "b.csv"} | settings), None)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("labels", ["fun|good", "fun", ""]),
        ("genre", ['"fun, good"', "fun", ""]),
        ("labels", ["\"['fun', 'good']\"", '"[""fun""]"', "[]"]),
        ("id,fun,good", ["7,1,1.0", "8,true,0", "9,0,0"]),
        ("fun,good", ["Y,Yes", "y,N", "no,n"]),
        ("fun,good", ["x,X", "x,", ","]),
        ("fun,good", ["WAHR,ja", "✓,FALSCH", "✗,nein"]),
        ("Topic 1,Topic 2,Topic 3", ["fun,good,", ",fun,", ",,"]),
        ("labels", ["\"{'fun': 1.0, 'good': True}\"", "\"{'fun': 1, 'good': 0}\"", "{}"]),
    ],
)
def test_each_layout_gives_the_same_labels(header, cells):
    data = loaded(header, cells)
    assert [example.target for example in data.train] == [["fun", "good"], ["fun"], []]


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("labels", ["a|b", "a;c", ""], r"'\|' \(a.csv, line 2\) or ';' \(a.csv, line 3\)"),
        ("labels", ["a b", "a", "b"], "line 2: 'a b' may be one label or several"),
        ("tags,x,y", ["a|b,0,1", "a,1,1", ",0,0"], "tags or x,y.*task.label_field"),
        ("x,y", ["0,1", "1,", "0,0"], "a.csv, line 3: 'y' is ''"),
        ("x,y", ["0,1", "1,-1", "0,0"], "a.csv, line 3: 'y' is '-1'"),
        ("tag1,tag2", ["a;b,c", "a,", "b,"], "line 2: 'a;b' may be one label or several"),
        ("a,b", ["✓,x", "x,✓", "x,x"], "may mean yes or no"),
        ("label1,label2", ["tak,nie", "nie,nie", "tak,tak"], "line 2: 'label1' is 'tak'"),
        ("labels", ['"{a,b}"', "{a}", "{}"], "line 2: cannot read {a,b} as a list"),
    ],
)
def test_an_open_choice_is_refused(header, cells, message):
    with pytest.raises(shoestring.InputError, match=message):
        loaded(header, cells)


@pytest.mark.parametrize("cells", [["[1 1]", "[1. 0.]", "[0 0]"], ["1 1", '"1,0"', "0;0"]])
def test_a_zero_or_one_for_each_label_names_them_by_position(cells):
    assert [example.target for example in loaded("labels", cells).train] == [["0", "1"], ["0"], []]


def test_naming_the_columns_settles_it():
    data = loaded("tags,x,y", ["a|b,0,1", "a,1,1", ",0,0"], **{"task.label_field": "x,y"})
    assert data.labels == ("x", "y")


@pytest.mark.parametrize("spec", [MULTILABEL, CLASSIFY])
def test_a_label_never_taught_is_given_with_its_line(spec, caplog):
    Path("b.csv").write_text("text,label\nOne more,a\nAnd another,new\n", "utf-8")
    loaded("label", ["a", "b", "a"], spec)
    assert "'new' at b.csv, line 3" in caplog.text


def test_metrics_are_those_of_scikit_learn():
    truths, guesses = np.random.default_rng(0).random((2, 40, 4)) < 0.4
    ours = label_set_metrics(truths, guesses)
    assert ours["accuracy"] == pytest.approx(metrics.accuracy_score(truths, guesses))
    for kind in ("micro", "macro"):
        assert ours[f"{kind}_f1"] == pytest.approx(metrics.f1_score(truths, guesses, average=kind))


def test_baselines_score_the_held_out_rows():
    data = loaded("labels", ["a|b", "a|b", "c"])
    majority, linear = (MULTILABEL.baselines[name](data) for name in ("majority", "tfidf"))
    assert (majority["accuracy"], linear["micro_f1"]) == (pytest.approx(2 / 3), 1)


def test_the_stock_pipeline_gives_the_same_answers(trained):
    data = write_rows("data.jsonl", MULTILABEL.examples)
    valid = write_rows("valid.jsonl", MULTILABEL.examples)
    run = shoestring.finetune(trained, "multilabel", data, "5steps", valid=valid, quiet=True)
    shoestring.export(run, "out")
    stock = transformers.pipeline("text-classification", "out", top_k=None)
    for row, given in zip(shoestring.predict("out", data), MULTILABEL.examples, strict=True):
        chances = {each["label"]: each["score"] for each in stock([row["text"]])[0]}
        assert row["confidence"] == pytest.approx(chances, abs=1e-4)
        assert {*row["prediction"]} == {label for label in chances if chances[label] > 0.5}
        assert row["labels"] == given["labels"]
    with pytest.raises(shoestring.InputError, match=r"line 2: The model has no label 'new'"):
        shoestring.evaluate("out", write_rows("new.jsonl", [given, given | {"labels": ["new"]}]))


@pytest.mark.parametrize(
    "file",
    [
        "multi-label-spellings/cats.jsonl",
        "multi-label-spellings/label-1-label-2.csv",
        "multi-label-spellings/named-code.csv",
        "multi-label-spellings/one-or-blank.csv",
        "multi-label-spellings/sets.csv",
        "multi-label-spellings/tuples.csv",
        "multi-label-spellings/yes-no.csv",
        "numpy-lists/topics.csv",
        "sparse-columns/absent-flags.jsonl",
    ],
)
def test_each_row_has_the_labels_that_its_text_names(file):
    data = MULTILABEL.load(build({"corpus": str(CASES / file)}), None)
    assert len(data.labels) == 3 and len(data.labelled) == 40
    for example in data.labelled:
        assert set(example.target) == set(example.text.split()[4:-2]) - {"and"}


def test_a_stray_cell_does_not_drop_its_column():
    with pytest.raises(shoestring.InputError, match=r"line 19: 'travel' is '2'"):
        MULTILABEL.load(build({"corpus": str(CASES / "multi-label-spellings/stray-two.csv")}), None)


def test_a_held_out_file_may_lack_a_key_but_not_a_zero():
    rows = [{"text": TEXTS[0], "fun": True, "good": True}, {"text": TEXTS[1], "fun": True}]
    valid = write_rows("valid.jsonl", [{"text": TEXTS[2], "good": True}])
    data = MULTILABEL.load(build({"corpus": write_rows("a.jsonl", rows), "valid": valid}), None)
    assert [example.target for example in data.labelled] == [["fun", "good"], ["fun"], ["good"]]
    write_rows(valid, [{"text": TEXTS[2], "good": False}])
    with pytest.raises(shoestring.InputError, match=r"valid.jsonl, line 1: 'fun' is absent"):
        MULTILABEL.load(build({"corpus": "a.jsonl", "valid": valid}), None)


@pytest.mark.parametrize(
    ("file", "labels"),
    [("cats.jsonl", "cats.money cats.sport cats.travel"), ("named-code.csv", "money sport")],
)
def test_the_first_rules_keep_their_labels(file, labels):
    settings = build({"corpus": str(CASES / "multi-label-spellings" / file), "data.rules": 1})
    assert MULTILABEL.load(settings, None).labels == tuple(labels.split())
