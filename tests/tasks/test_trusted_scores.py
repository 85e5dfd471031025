"""No score comes from rows that were learnt, or that chose the weights."""

import json
import logging
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch
from support import ALICE, TINY, checkpoint_steps, metrics, tiny_settings, write_rows

import shoestring
from shoestring.errors import InputError
from shoestring.hub.folder import save_model
from shoestring.models.init import init_model
from shoestring.scoring.metrics import average_folds
from shoestring.scoring.verdict import verdict
from shoestring.settings.keys import build
from shoestring.tables.splitting import split_into_folds
from shoestring.tasks import classification
from shoestring.tasks.base import task_spec
from shoestring.tokenizer.train import train_tokenizer

WORDS = sorted(set(ALICE[:9000].lower().split()))
CPU = {"device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base") / "model"
    torch.manual_seed(0)
    architecture = tiny_settings(**{"model.design": "modernbert"}).architecture(512)
    save_model(folder, init_model(architecture, "fan_in"), train_tokenizer([ALICE[:30_000]], 512))
    return folder


@pytest.fixture
def only_majority(monkeypatch):
    """TF-IDF would take most of a test's time."""
    offered = {"majority": classification.CLASSIFY.baselines["majority"]}
    spec = replace(classification.CLASSIFY, baselines=offered)
    monkeypatch.setattr(classification, "CLASSIFY", spec)


def random_rows(count, seed=0):
    draw = random.Random(seed)
    return [
        {"text": " ".join(draw.sample(WORDS, 5)), "label": draw.choice(["yes", "no"])}
        for _ in range(count)
    ]


def easy_rows(count, seed=0, labels=("yes", "no")):
    signs = {"yes": ("Alice", labels[0]), "no": ("Rabbit", labels[1])}
    return [
        {"text": f"{signs[row['label']][0]} " * 4 + row["text"], "label": signs[row["label"]][1]}
        for row in random_rows(count, seed)
    ]


def tune(base, data, budget, out="tuned", settings=None, **more):
    settings = CPU | (settings or {})
    return shoestring.finetune(
        base, "classify", data, budget, out=out, settings=settings, quiet=True, **more
    )


def load(task, data, **settings):
    return task_spec(task).load(build({"corpus": [data], "task.name": task} | settings), None)


def test_random_labels_score_as_chance_does(base, only_majority):
    scores = []
    for draw in range(6):
        rows = write_rows(f"{draw}.jsonl", random_rows(200, draw))
        summary = tune(base, rows, "1epochs", f"run-{draw}", {"task.folds": 2}).summary
        assert summary["valid"]["examples"] == 200
        scores.append(summary["valid"]["accuracy"])
    standard_error = 0.5 / 1200**0.5
    assert abs(fmean(scores) - 0.5) < 3 * standard_error


def test_few_labels_are_cross_validated_within_the_budget_and_all_learnt(base, cli):
    rows = write_rows("rows.jsonl", easy_rows(40))
    words = ["finetune", base, "--task", "classify", "--data", rows, "--budget", "30steps"]
    printed = cli(*words, "--out", "tuned")
    summary = json.loads(Path("tuned/summary.json").read_bytes())
    assert "5 folds" in printed.out
    assert "That rests on only 40 rows." in printed.out
    assert summary["budget"] == {"unit": "steps", "total": 30, "spent": 30}
    assert summary["cross_validation"]["steps"] + summary["weights_step"] == 30
    assert summary["data"]["examples"] == 40
    for scores in (summary["valid"], *summary["baselines"].values()):
        assert scores["examples"] == 40
    assert sum(map(sum, summary["valid"]["confusion"]["counts"])) == 40
    assert summary["valid"]["accuracy"] > 0.8
    assert not [*Path("tuned/folds").rglob("step-*")]
    with pytest.raises(InputError, match="cross-validated"):
        shoestring.train(out="tuned", extend="5steps")


def test_a_run_paused_in_any_fold_ends_as_an_unbroken_one(base, only_majority):
    rows = write_rows("rows.jsonl", random_rows(40))
    whole = tune(base, rows, "30steps", "whole").summary
    statuses = []
    while "finished" not in statuses:
        summary = tune(base, rows, "30steps", pause_after="7steps").summary
        statuses.append(summary["status"])
    assert len(statuses) == 5
    for key in ("weights_sha256", "valid", "baselines", "steps"):
        assert summary[key] == whole[key]


def test_a_small_budget_holds_rows_out_and_says_how_few(base, only_majority, caplog):
    caplog.set_level(logging.INFO)
    summary = tune(base, write_rows("rows.jsonl", random_rows(200)), "2steps").summary
    assert "cross_validation" not in summary
    assert f"the score rests on {summary['valid']['examples']} held-out rows" in caplog.text


def test_folds_score_each_row_once_and_keep_groups_and_copies_together():
    rows = [
        {"text": f"text {n}", "label": "rare" if n % 10 == 0 else "usual", "who": n // 2}
        for n in range(100)
    ]
    rows += [{"text": "TEXT  3", "label": "usual", "who": 77}]
    data = load("classify", write_rows("rows.jsonl", rows), **{"task.group_field": "who"})
    folds = split_into_folds(data, 5)
    scored = [{example.text for example in fold.valid["dev"]} for fold in folds]
    assert sum(map(len, scored)) == len(set().union(*scored)) == 101
    for fold, texts in zip(folds, scored, strict=True):
        assert not texts & {example.text for example in fold.train}
        assert Counter(example.target for example in fold.valid["dev"])["rare"] == 2
        assert all((f"text {n}" in texts) == (f"text {n + 1}" in texts) for n in range(0, 100, 2))
        assert ("TEXT  3" in texts) == ("text 3" in texts)


def test_the_mean_of_folds_is_a_worked_example():
    first = {"examples": 10, "accuracy": 0.5, "standard_error": 0.12}
    second = {"examples": 30, "accuracy": 0.9, "standard_error": 0.16 / 3}
    expected = {"examples": 40, "accuracy": 0.8, "standard_error": 0.05}
    assert average_folds([first, second]) == pytest.approx(expected)


def test_the_classes_of_folds_are_pooled():
    def fold(counts):
        confusion = {"labels": ["usual", "rare"], "counts": counts}
        return {"examples": 4, "macro_f1": 0.0, "confusion": confusion}

    pooled = average_folds([fold([[3, 1], [0, 0]]), fold([[2, 0], [1, 1]])])
    assert pooled["macro_f1"] == pytest.approx((10 / 12 + 2 / 4) / 2)


def test_copies_of_training_rows_in_a_dev_file_are_not_scored(caplog):
    Path("data").mkdir()
    write_rows("data/train.jsonl", rows := random_rows(50))
    write_rows("data/dev.jsonl", rows[:7] + random_rows(5, seed=1))
    assert len(load("classify", "data").valid["dev"]) == 5
    assert "has the same text: 7 rows, the first at data/dev.jsonl, line 1" in caplog.text
    write_rows("data/dev.jsonl", rows[:7])
    data = load("classify", "data")
    assert len(data.labelled) == 50
    assert not {each.text for each in data.train} & {each.text for each in data.valid["dev"]}


def test_a_group_on_both_sides_is_not_scored():
    Path("data").mkdir()
    write_rows("data/train.jsonl", [r | {"who": n % 5} for n, r in enumerate(random_rows(50))])
    write_rows("data/dev.jsonl", [r | {"who": n} for n, r in enumerate(random_rows(8, seed=1))])
    assert len(load("classify", "data", **{"task.group_field": "who"}).valid["dev"]) == 3


def test_a_held_out_document_has_none_of_its_queries_in_training():
    rows = [{"query": f"question {n}", "document": f"answer {n // 3}"} for n in range(90)]
    data = load("embed", write_rows("pairs.jsonl", rows), **{"batch.size": 8})
    assert len(data.valid["dev"]) == 9
    assert not {each.pair for each in data.train} & {each.pair for each in data.valid["dev"]}


def test_weights_that_overfit_are_not_exported_nor_scored_on_what_chose_them(trained):
    Path("little.txt").write_text(ALICE[70_000:71_500], encoding="utf-8")
    Path("other.txt").write_text(ALICE[80_000:83_000], encoding="utf-8")

    def train(out, settings):
        arguments = {"from_model": trained, "valid": "other.txt", "out": out, "quiet": True}
        settings = CPU | {"optimizer.lr": 0.02, "batch.size": 16} | settings
        return shoestring.train("little.txt", "150steps", settings=settings, **arguments)

    last, best = train("last", {"checkpoint.export_best": False}), train("best", {})
    assert best.summary["weights_step"] < last.summary["weights_step"] == 150
    losses = [shoestring.evaluate(run, "other.txt")["loss"] for run in (best, last)]
    assert losses[0] < losses[1] - 0.1
    watched = metrics(best, "evaluation")[0]["valid"]["examples"]
    assert watched + best.summary["valid"]["examples"] == last.summary["valid"]["examples"]
    assert len(checkpoint_steps(best)) == 1


def test_a_finished_run_keeps_one_checkpoint_and_can_be_extended(corpus):
    run = shoestring.train(corpus, "20steps", out="run", settings=TINY, quiet=True)
    assert len(checkpoint_steps(run)) == 1
    assert shoestring.train(out="run", extend="5steps", quiet=True).summary["steps"] == 25
    assert len(checkpoint_steps(run)) == 1


def test_a_stop_during_the_baselines_leaves_a_run_that_goes_on(base, monkeypatch):
    control, usual = shoestring.Control(), classification.CLASSIFY

    def stop(data):
        control.request_stop()
        return usual.baselines["majority"](data)

    rows = write_rows("rows.jsonl", random_rows(200))
    stopping = replace(usual, baselines={**usual.baselines, "majority": stop})
    monkeypatch.setattr(classification, "CLASSIFY", stopping)
    stopped = tune(base, rows, "2steps", control=control).summary
    assert (stopped["status"], stopped["baselines"]) == ("interrupted", {})
    monkeypatch.setattr(classification, "CLASSIFY", usual)
    summary = tune(base, rows, "2steps").summary
    assert (summary["status"], summary["resumed_from_step"]) == ("finished", 2)
    assert summary["baselines"].keys() == {"majority", "tfidf", "frozen"}
    assert summary["weights_sha256"] == stopped["weights_sha256"]


def test_a_verdict_claims_no_more_than_its_rows_and_baselines_show():
    def scores(accuracy, rows=1000, error=0.01):
        return {"examples": rows, "accuracy": accuracy, "standard_error": error}

    said = verdict(scores(0.9), {"majority": scores(0.5)}, "accuracy", ["tfidf"])
    assert "every baseline" not in said
    assert "Not scored: TF-IDF." in said
    said = verdict(scores(0.6, 20, 0.1), {"tfidf": scores(0.75, 20, 0.1)}, "accuracy")
    assert said.startswith("No winner")
    assert "only 20 rows" in said
    rivals = {"frozen": scores(0.9), "tfidf": scores(0.5)}
    assert "no better" in verdict(scores(0.9), rivals, "accuracy", probe={"is_kept": False})
    assert "TF-IDF" in verdict(scores(0.9), rivals, "accuracy", probe={"is_kept": True})
    said = verdict(scores(1.0, 2, 0.0), {"tfidf": scores(0.0, 2, 0.0)}, "accuracy")
    assert said.startswith("No winner")


def test_evaluate_scores_the_test_split_beside_the_baselines(base, cli):
    Path("data").mkdir()
    write_rows("data/train.jsonl", learnt := easy_rows(40))
    write_rows("data/dev.jsonl", easy_rows(10, seed=1))
    write_rows("data/test.jsonl", (test := easy_rows(30, seed=2)) + learnt[:4])
    run = tune(base, "data", "2steps")
    scores = shoestring.evaluate(run, "data")
    commonest = Counter(row["label"] for row in learnt).most_common(1)[0][0]
    assert scores["examples"] == 30
    assert scores["baselines"]["tfidf"]["accuracy"] == 1
    expected = fmean(row["label"] == commonest for row in test)
    assert scores["baselines"]["majority"]["accuracy"] == pytest.approx(expected)
    assert "tfidf" in cli("evaluate", "tuned/model", "data").out
    fit = shoestring.evaluate(run, "data/train.jsonl")
    assert fit["trained_on"] == 40
    assert "baselines" not in fit
    write_rows("data/test.jsonl", [{"text": row["text"], "label": -1} for row in test])
    assert shoestring.evaluate(run, "data")["examples"] == 10
    Path("data/train.jsonl").unlink()
    assert "baselines" not in shoestring.evaluate(run, "data/dev.jsonl")
