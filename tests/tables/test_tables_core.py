"""Cells, columns and schemas: what every task's reading rests on."""

import json
import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT, write_rows

from shoestring import InputError
from shoestring.settings.keys import build
from shoestring.tables.lists import as_list
from shoestring.tables.texts import stream_texts
from shoestring.tasks.base import task_spec
from shoestring.tasks.preview import Piece, format_preview

CASES = ROOT / "tests/fixtures/cases"
WORDS = ["it's", 'a "b"', "c, d", "]", "é!", "", "back\\slash", "two\nlines"]


def load(data, task="classify", **settings):
    return task_spec(task).load(build({"corpus": [str(data)], "task.name": task} | settings), None)


def texts_in(*files, **settings):
    return [each.text for each in stream_texts([*map(Path, files)], build(settings))]


def reviews(count=40):
    return pd.DataFrame(
        {
            "wording": [f"The lamp number {n} works well." for n in range(count)],
            "stars": [n % 2 + 1 for n in range(count)],
        }
    )


@pytest.mark.parametrize("items", [[], ["one"], WORDS * 9, [1, 0, -1], [0.5, -1e-7], [True, False]])
@pytest.mark.parametrize(
    "write",
    [
        json.dumps,
        str,
        lambda items: str(tuple(items)),
        lambda items: str(np.array(items)),
        lambda items: repr(np.array(items, dtype=object)),
        lambda items: str(list(np.array(items))),
    ],
)
def test_a_list_is_read_back_however_it_was_written(items, write):
    assert as_list(write(items)) == items


def test_sets_and_arrays_of_objects_are_lists():
    assert sorted(as_list(str({"b", "a"}))) == ["a", "b"]
    assert as_list(str(set())) == []
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": None}]
    assert as_list(str(np.array(turns))) == turns


@pytest.mark.parametrize(
    "text",
    ["[sic]", "[1] [2]", "(a, b)", "(1), (2)", "(1)", "(0, 10]", "{}", "[print(1)]", "[1+1]"],
)
def test_other_brackets_are_no_list(text):
    assert as_list(text) is None


@pytest.mark.parametrize("write", [np.array, tuple, set])
def test_classify_takes_a_list_of_one_and_points_to_multilabel_for_more(write):
    table = reviews().assign(label=[str(write([name])) for name in ["sport", "money"] * 20])
    table.to_csv("a.csv", index=False)
    assert load("a.csv").labels == ("money", "sport")
    table.loc[7, "label"] = str(write(["sport!", "money"]))
    table.to_csv("a.csv", index=False)
    with pytest.raises(InputError, match=r"a\.csv, line 9 has several labels.*multilabel"):
        load("a.csv")


def test_numpy_lists_are_refused_as_classes_but_for_a_paused_run_of_the_first_rules():
    topics = CASES / "numpy-lists/topics.csv"
    with pytest.raises(InputError, match="--task multilabel"):
        load(topics)
    assert "['sport' 'money']" in load(topics, **{"data.rules": 1}).labels


@pytest.mark.parametrize("cell", ["['sport', 'mon", str(np.arange(2000))])
def test_a_list_that_is_cut_off_is_no_class(cell):
    reviews().assign(label=["a", "b", cell, "b"] * 10).to_csv("a.csv", index=False)
    with pytest.raises(InputError, match=r"a\.csv, line \d+: cannot read .* as a list"):
        load("a.csv")


@pytest.mark.parametrize("task", ["classify", "regress"])
@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.parquet", "twice.csv"])
def test_the_index_of_pandas_is_no_role(task, name):
    table = reviews().set_axis([5, 3, 8, 1] * 10)
    if name == "twice.csv":
        table = table.reset_index(names="Unnamed: 0")
    kind = Path(name).suffix.replace(".xlsx", ".excel").removeprefix(".")
    getattr(table, f"to_{kind}")(name)
    assert load(name, task).fields == ("wording", None, "stars")


@pytest.mark.parametrize("header", [["text"], ["wording"], False])
def test_an_index_is_not_taken_for_the_labels_that_a_table_lacks(header):
    reviews()[["wording"]].to_csv("a.csv", header=header)
    with pytest.raises(InputError, match="no labels"):
        load("a.csv", "regress")


def test_a_column_that_few_rows_have_is_found():
    rows = [{"text": f"Row {n} is here.", "label": "ab"[n % 2]} for n in range(1200)]
    rows[601]["pair"] = "Its only partner."
    data = load(write_rows("a.jsonl", rows))
    assert [each.pair for each in data.labelled if each.pair] == ["Its only partner."]
    assert load("a.jsonl", **{"data.rules": 1}).fields.pair is None


def test_a_split_may_lack_a_column_only_if_some_training_rows_do():
    Path("data").mkdir()
    rows = [{"text": f"Row {n} is here.", "pair": "Yes.", "label": "ab"[n % 2]} for n in range(20)]
    write_rows("data/dev.jsonl", [{"text": "A new row.", "label": "a"}])
    write_rows("data/train.jsonl", rows)
    with pytest.raises(InputError, match=r"dev\.jsonl there is no column 'pair'.*pair_field"):
        load("data")
    write_rows("data/train.jsonl", [*rows, {"text": "An old row.", "label": "b"}])
    assert len(load("data").valid["dev"]) == 1


def test_a_text_column_that_begins_late_is_the_one_to_embed():
    rows = [{"title": f"The title number {n}"} for n in range(2500)] + [{"text": "The last."}]
    for settings in ({}, {"data.text_field": "text"}):
        assert texts_in(write_rows("a.jsonl", rows), **settings) == [""] * 2500 + ["The last."]
    assert sum(map(bool, texts_in(CASES / "sparse-columns/late-text.jsonl.gz"))) == 190


def test_quoted_line_ends_in_a_lone_column_stay_in_their_row():
    notes = CASES / "one-column-newlines/notes.csv"
    assert texts_in(notes) == pd.read_csv(notes).iloc[:, 0].str.strip().tolist()


def test_files_may_spell_a_column_in_different_cases():
    Path("data").mkdir()
    table = reviews().set_axis(["text", "label"], axis=1)
    table[:20].to_csv("data/a.csv", index=False)
    table[20:].rename(columns=str.title).to_csv("data/b.csv", index=False)
    assert len(load("data").labelled) == 40


def test_splits_with_a_name_before_their_word_are_kept_apart():
    Path("data").mkdir()
    table = reviews(60)
    table[:40].to_csv("data/shop17train.csv", index=False)
    table[40:52].to_csv("data/lamps.dev.csv", index=False)
    table[52:].to_csv("data/lamps.test.csv", index=False)
    data = load("data")
    assert [len(data.train), len(data.valid["dev"]), len(data.tests["test"])] == [40, 12, 8]


def test_one_account_says_what_is_taken_guessed_and_left(caplog):
    caplog.set_level(logging.INFO)
    reviews().rename(columns={"wording": "text"}).assign(id=range(40)).to_csv("a.csv", index=False)
    load("a.csv")
    assert (
        "Taking the text from 'text', the label from 'stars'. Not used: id. Guessed from the "
        "cells: the label (see task.label_field)."
    ) in caplog.messages


def test_a_refusal_shows_a_layout_that_is_accepted_and_the_setting():
    reviews().assign(shop=["a", "b"] * 20).to_csv("a.csv", index=False)
    with pytest.raises(InputError, match=r"stars .*shop .*--set task\.label_field=NAME") as refusal:
        load("a.csv")
    assert load("a.csv", **{"task.label_field": "stars"}).labels == ("1", "2")
    row = json.loads(str(refusal.value).partition("An accepted layout: ")[2])
    others = [{name: f"{cell} {n}" for name, cell in row.items()} for n in range(9)]
    assert row["label"] in load(write_rows("a.jsonl", [row, *others])).labels


def test_a_preview_is_short_and_safe_and_keeps_what_is_taught():
    question = Piece("<s>«a»\n\x1b[2J\u202e" + "word " * 999 + "</s>")
    line = format_preview([question, question, question, Piece("yes", True)] * 50)
    assert line.startswith("<s>‹a›⏎") and "</s>«yes»" in line
    assert line.isprintable() and len(line) < 600
