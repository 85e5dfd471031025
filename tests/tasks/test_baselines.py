"""Baselines and standard errors, against scikit-learn, SciPy and worked examples."""

import logging
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics
from support import ALICE, tiny_settings

import shoestring
from shoestring.hub.folder import save_model
from shoestring.models.init import init_model
from shoestring.scoring import baselines, tfidf
from shoestring.scoring.metrics import class_figures, confusion_table, number_metrics
from shoestring.scoring.verdict import verdict
from shoestring.tables.examples import Example, Fields, TaskData
from shoestring.tasks import classification
from shoestring.tasks.text_to_text import SEQ2SEQ
from shoestring.tokenizer.train import train_tokenizer

FIELDS, WORDS = Fields("text", None, "label"), sorted(set(ALICE[:9000].lower().split()))


def base(design="modernbert"):
    torch.manual_seed(0)
    model = init_model(tiny_settings(**{"model.design": design}).architecture(512), "fan_in")
    save_model(Path("base"), model, train_tokenizer([ALICE[:30_000]], 512))
    return "base"


def table(header="text,label"):
    Path("data").mkdir()
    for name, count in {"train": 30, "dev": 24}.items():
        rows = (
            f"{name} {n} Alice,girl" if n % 3 else f"{name} {n} Rabbit,hare" for n in range(count)
        )
        Path(f"data/{name}.csv").write_text("\n".join([header, *rows]), encoding="utf-8")
    return "data"


def tune(model, task="classify", out="tuned", settings=None, **more):
    settings = {"device": "cpu", "precision": "fp32", "task.max_answer": 4} | (settings or {})
    return shoestring.finetune(
        model, task, "data", "4steps", out=out, settings=settings, quiet=True, **more
    )


def offer(monkeypatch, offered):
    monkeypatch.setattr(
        classification, "CLASSIFY", replace(classification.CLASSIFY, baselines=offered)
    )


def test_the_metrics_are_those_of_the_libraries():
    truths, guesses = np.random.default_rng(0).choice([0, 1, 3, 4], (2, 90))
    guesses[:30], guesses[-1] = truths[:30], 5
    figures = class_figures(truths, guesses, False)
    counts = confusion_table(truths, guesses, "abcdefg")["confusion"]["counts"]
    assert figures["macro_f1"] == pytest.approx(metrics.f1_score(truths, guesses, average="macro"))
    assert figures["matthews"] == pytest.approx(metrics.matthews_corrcoef(truths, guesses))
    assert counts == metrics.confusion_matrix(truths, guesses, labels=range(7)).tolist()
    assert class_figures(truths, 0 * guesses, False)["matthews"] == 0
    expected = {"pearson": stats.pearsonr, "spearman": stats.spearmanr}
    assert number_metrics(truths, guesses) == pytest.approx(
        {name: each(truths, guesses).statistic for name, each in expected.items()}
    )


def test_the_majority_has_the_binomial_error_and_scores_by_source():
    yes, no = Example("a", None, "yes"), Example("b", None, "no")
    valid = {"one": [yes] * 90 + [no] * 10, "two": [yes] * 50 + [no] * 50}
    data = TaskData(FIELDS, [yes, yes, no], valid, labels=("no", "yes"))
    scores = baselines.BINARY_CLASSIFICATION["majority"](data)
    assert (scores["accuracy"], scores["f1"]) == pytest.approx((0.7, 1.4 / 1.7))
    assert scores["standard_errors"]["accuracy"] == pytest.approx(math.sqrt(0.21 / 200), rel=0.15)
    assert [part["accuracy"] for part in scores["sources"].values()] == [0.9, 0.5]
    assert baselines.CLASSIFICATION["tfidf"](data)["accuracy"] == 1  # with no word of two letters


def test_pairs_are_judged_by_their_overlap():
    rng, pairs = np.random.default_rng(0), []
    for number in range(120):
        words, shared = rng.choice(WORDS, 12, replace=False), number % 6
        pairs.append(Example(" ".join(words[:6]), " ".join(words[6 - shared :][:6]), shared))
    data = TaskData(FIELDS, pairs[:90], {"dev": pairs[90:]})
    assert baselines.REGRESSION["tfidf"](data)["spearman"] > 0.9
    assert baselines.REGRESSION["majority"](data)["loss"] == pytest.approx(np.var(range(6)))
    pairs = [pair._replace(target="like" if pair.target > 2 else "unlike") for pair in pairs]
    data = TaskData(FIELDS, pairs[:90], {"dev": pairs[90:]}, labels=("like", "unlike"))
    assert baselines.CLASSIFICATION["tfidf"](data)["accuracy"] > 0.85


def test_the_commonest_and_the_nearest_answer():
    train = [Example(text, None, [answer]) for text, answer in [("cat", "meow"), ("dog", "woof")]]
    valid = [Example("a cat", None, ["purr", "meow"]), Example("a dog", None, ["woof"])]
    data = TaskData(FIELDS, [*train, Example("hound", None, ["woof"])], {"dev": valid})
    assert [each(data)["rouge_l"] for each in SEQ2SEQ.baselines.values()] == [50, 100]


def test_a_sample_is_announced(monkeypatch, caplog):
    monkeypatch.setattr(tfidf, "_MOST_CHARACTERS", 50)
    assert len(tfidf.sample_affordable([Example("0123456789")] * 20)) == 5
    assert "5 of the 20" in caplog.text


@pytest.mark.parametrize(
    ("score", "words"),
    [(0.7, "A baseline wins"), (0.8, "no better"), (0.82, "within the noise"), (0.83, "beats")],
)
def test_the_verdict(score, words):
    rivals = {"majority": {"f1": 0.5}, "tfidf": {"f1": 0.8, "standard_error": 0.01}}
    assert words in verdict({"examples": 900, "f1": score, "standard_error": 0.01}, rivals, "f1")


def test_they_are_scored_on_the_rows_of_valid_and_may_fail(monkeypatch, caplog, cli):
    seen = []

    def broken(data):
        seen.append([example.text.split()[1] for example in data.valid["dev"]])
        raise MemoryError

    offer(monkeypatch, {"broken": broken, **baselines.CLASSIFICATION})
    model, _ = base(), table()
    summary = tune(model, seeds=2, settings={"eval.max_examples": 6}).summary
    assert seen == 2 * [["0", "4", "8", "12", "16", "20"]] and "'broken'" in caplog.text
    assert summary["baselines_missing"] == ["broken"]
    found = summary["baselines"]
    assert [*found] == ["majority", "tfidf", "frozen"]
    assert found == summary["tasks"]["classify"]["baselines"]
    assert [found[name]["accuracy"] for name in ("majority", "tfidf")] == pytest.approx([4 / 6, 1])
    assert all("standard_error" in each for each in (summary["valid"], *found.values()))
    shoestring.report("tuned", out="page.html")
    assert " ± " in Path("page.html").read_text(encoding="utf-8")
    said = cli("finetune", model, "--task", "classify", "--data", "data", "--budget", "2steps").out
    assert "Baselines this model" in said and "TF-IDF" in said
    again = tune("tuned/classify/seed-0", out="again", settings={"eval.max_examples": 6}).summary
    first = summary["tasks"]["classify"]["seeds"]["0"]
    assert again["baselines"]["before"]["loss"] == pytest.approx(first["loss"], rel=1e-4)


def test_before_is_the_starting_model_even_after_a_resume():
    model, _ = base("t5"), table("input,target")
    whole = tune(model, "seq2seq", "whole").summary
    assert tune(model, "seq2seq", pause_after="2steps").summary["baselines"] == {}
    assert tune(model, "seq2seq").summary["baselines"] == whole["baselines"]
    before = whole["baselines"]["before"]
    assert before["loss"] > whole["valid"]["loss"] and before.keys() == whole["valid"].keys()
    assert "standard_error" in before


def test_they_are_skipped_with_a_word(monkeypatch, caplog):
    model, _ = base(), table()
    caplog.set_level(logging.INFO, "shoestring")
    assert tune(model, settings={"eval.enabled": False}).summary["baselines"] == {}
    monkeypatch.setattr("shoestring.runs.baselines._SPARE_SECONDS", 1000)
    summary = tune(model, out="late", deadline="10m").summary
    assert summary["baselines"] == {} and summary["weights_sha256"]
    assert "--deadline leaves no time" in caplog.text


def test_a_tasks_own_baseline_is_scored_once_in_one_command(monkeypatch, cli):
    calls = []

    def first_label(data):
        calls.append(data)
        guesses = [data.labels[0]] * len(baselines.held_out(data))
        return baselines.scored(
            data, guesses, lambda truths, guessed: {"macro_f1": np.mean(truths == guessed).item()}
        )

    offer(monkeypatch, {"first label": first_label})
    model, _ = base(), table()
    summary = tune(model, seeds=2).summary
    assert summary["baselines"]["first label"]["macro_f1"] == pytest.approx(2 / 3)
    assert len(calls) == 1
    said = cli("finetune", model, "--task", "classify", "--data", "data", "--budget", "1steps").out
    assert len(calls) == 2 and "first label" in said
