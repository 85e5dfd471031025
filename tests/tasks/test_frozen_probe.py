"""A published encoder gets a linear head first, and its layers are tuned only if that gains."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from published_encoders import CLASSES, CONTEXT, TOPICS, draw_rows, publish, write_topics
from safetensors.torch import load_file, save_file
from sklearn.metrics import f1_score
from support import write_rows

import shoestring
from shoestring.planning.folds import count_tuned_folds
from shoestring.settings.keys import build
from shoestring.store.load_model import open_model
from shoestring.tasks.frozen import FrozenEncoder
from shoestring.tasks.probe import classifier_input, fit_balanced_classes

TEXTS = [row["text"] for row in draw_rows(12, seed=9)]
TOO_LITTLE_TO_TUNE = "3000tokens"  # embedding the rows takes half of that
RUINOUS = {"optimizer.lr": 0.3, "recovery.spike": None}


def tune(model, budget, data=None, settings=None, task="classify", out="run", **options):
    settings = {"precision": "fp32"} | (settings or {})
    data = data or write_topics()
    return shoestring.finetune(model, task, data, budget, out=out, settings=settings, **options)


def has_published_layers(run, base="theirs"):
    tuned = load_file(run.model / "model.safetensors")
    published = load_file(f"{base}/model.safetensors")
    return all(
        torch.equal(tuned[f"bert.{name}"], weight)
        for name, weight in published.items()
        if "pooler" not in name
    )


@pytest.mark.parametrize("design", CLASSES)
def test_the_export_is_a_stock_classifier_that_predicts_as_we_do(design):
    run = tune(publish(design), "6steps", settings={"task.folds": 1, "eval.every": None})
    model, report = hf.AutoModelForSequenceClassification.from_pretrained(
        run.model, output_loading_info=True
    )
    assert not any(report.values())
    assert type(model).__module__.startswith("transformers.")
    theirs = hf.pipeline("text-classification", str(run.model))(TEXTS, batch_size=5)
    ours = shoestring.predict(run, shoestring.Texts(TEXTS))
    assert [row["prediction"] for row in ours] == [row["label"] for row in theirs]
    np.testing.assert_allclose(
        [row["confidence"] for row in ours], [row["score"] for row in theirs], atol=1e-4
    )


@pytest.mark.parametrize(
    ("pooling", "prompt"), [("mean", None), ("cls", None), ("mean", "query: ")]
)
def test_the_head_reads_the_vectors_that_sentence_transformers_gives(pooling, prompt):
    from sentence_transformers import SentenceTransformer

    run = tune(publish(pooling=pooling, prompt=prompt), TOO_LITTLE_TO_TUNE)
    inputs = hf.AutoTokenizer.from_pretrained(run.model)(TEXTS, padding=True, return_tensors="pt")
    model, _ = open_model(str(run.model))
    with torch.no_grad():
        read = classifier_input(model, inputs.input_ids, inputs.attention_mask.bool(), None, None)
    theirs = SentenceTransformer("theirs").encode(TEXTS, convert_to_tensor=True)
    assert torch.cosine_similarity(read, theirs).min() > 0.9999
    assert model.config.layers == 2


def test_a_pooling_block_that_someone_has_trained_is_kept():
    run = tune(publish(), TOO_LITTLE_TO_TUNE)
    folder = shoestring.export(run, "copy")
    weights = load_file(folder / "model.safetensors")
    weights["bert.encoder.layer.2.output.dense.bias"][0] = 3.0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    theirs = hf.pipeline("text-classification", str(folder))(TEXTS)
    ours = shoestring.predict(folder, shoestring.Texts(TEXTS))
    np.testing.assert_allclose(
        [row["confidence"] for row in ours], [row["score"] for row in theirs], atol=1e-4
    )


def test_a_small_budget_buys_the_probe_alone_scored_in_every_fold():
    summary = (run := tune(publish(), TOO_LITTLE_TO_TUNE)).summary
    assert has_published_layers(run)
    assert summary["probe"] | {"seconds": 0} == {
        "rows": 120,
        "seconds": 0,
        "tuned_folds": 0,
        "is_kept": True,
    }
    assert summary["valid"] == summary["baselines"]["frozen"]
    assert summary["valid"]["examples"] == 120
    assert summary["valid"]["macro_f1"] > 0.7
    assert summary["budget"]["spent"] == summary["tokens"] <= 3000


@pytest.mark.parametrize("has_dev_file", [False, True])
def test_tuning_that_loses_is_undone(has_dev_file):
    valid = write_topics("dev.jsonl", 60, seed=1) if has_dev_file else None
    run = tune(publish(), "2epochs", settings=RUINOUS, valid=valid)
    assert run.summary["probe"]["is_kept"]
    assert has_published_layers(run)
    assert run.summary["valid"] == run.summary["baselines"]["frozen"]


@pytest.mark.parametrize("has_dev_file", [False, True])
def test_tuning_that_gains_is_kept(has_dev_file):
    valid = write_topics("dev.jsonl", 200, seed=1) if has_dev_file else None
    settings = {"optimizer.lr": 0.003, "model.dropout": 0}
    run = tune(publish(pooling="cls"), "12epochs", settings=settings, valid=valid)
    assert not run.summary["probe"]["is_kept"]
    assert not has_published_layers(run)
    assert run.summary["valid"]["loss"] < run.summary["baselines"]["frozen"]["loss"]


def test_the_frozen_baseline_is_the_model_that_no_tuning_would_export():
    options = {"valid": write_topics("dev.jsonl", 80, seed=1)}
    last_weights = {"eval.every": None}
    tuned = tune(publish(), "2epochs", settings=RUINOUS | last_weights, **options).summary
    untuned = tune("theirs", "1steps", settings=last_weights, out="untuned", **options).summary
    assert tuned["valid"]["loss"] > untuned["valid"]["loss"]
    assert tuned["baselines"]["frozen"]["loss"] == pytest.approx(untuned["valid"]["loss"], rel=1e-4)


def test_each_row_is_embedded_once_and_a_stop_in_between_changes_nothing(monkeypatch):
    whole = tune(publish(), "2epochs", out="whole")
    control = shoestring.Control()
    embed = FrozenEncoder.embed
    embedded = []

    def count_and_stop(self, examples):
        for rows, cost in embed(self, examples):
            embedded.append(rows)
            if len(embedded) == 1:
                control.request_stop()
            yield rows, cost

    monkeypatch.setattr(FrozenEncoder, "embed", count_and_stop)
    assert tune("theirs", "2epochs", control=control).summary["status"] == "interrupted"
    assert tune("theirs", "2epochs", pause_after="3steps").summary["status"] == "interrupted"
    resumed = tune("theirs", "2epochs")
    assert sum(embedded[1:]) == 120
    assert resumed.summary["weights_sha256"] == whole.summary["weights_sha256"]
    assert resumed.summary["valid"] == whole.summary["valid"]


def test_a_budget_that_cannot_embed_every_row_is_kept_and_says_so(caplog):
    caplog.set_level("INFO")
    run = tune(publish(), "4000tokens", write_topics(count=1200))
    assert 0 < run.summary["probe"]["rows"] < 600
    assert run.summary["budget"]["spent"] < 4400
    assert "which is all that the budget allows" in caplog.text


def test_a_timed_run_replays_to_the_same_weights():
    run = tune(publish(), "1s", valid=write_topics("dev.jsonl", 40, seed=1))
    again = shoestring.train(replay=run.folder, out="again", quiet=True)
    assert again.summary["weights_sha256"] == run.summary["weights_sha256"]


@pytest.mark.parametrize(("epochs", "folds"), [(1.7, 0), (1.9, 1), (8, 2), (15.5, 5), (500, 5)])
def test_a_larger_budget_tries_tuning_in_more_folds(epochs, folds):
    assert count_tuned_folds(build({"budget": "60s", "task.folds": 5}), epochs, 1e9) == folds


def test_a_long_text_is_read_to_its_end(caplog):
    rows = draw_rows(90, shares=(1, 1, 1))
    for row in rows:
        row["text"] = "the " * (2 * CONTEXT) + " ".join([row["text"]] * 2)
    run = tune(publish(), "14000tokens", write_rows("long.jsonl", rows))
    assert run.summary["data"]["cut_training"] == 0
    assert run.summary["valid"]["macro_f1"] > 0.7
    texts = shoestring.Texts(
        ["the " * 2 * CONTEXT + " ".join(words * 2) for words in TOPICS.values()]
    )
    assert [row["prediction"] for row in shoestring.predict(run, texts)] == list(TOPICS)
    assert "Cut short" not in caplog.text
    cut = shoestring.predict(run, texts, settings={"data.length": 10})
    assert all(row["cut"] for row in cut)


@pytest.mark.parametrize(
    ("task", "target", "settings"),
    [
        ("regress", lambda label: len(label) + label.count("o"), {}),
        ("multilabel", lambda label: [label, "any"][: 1 + (label != "food")], {}),
        ("classify", str, {"lora.rank": 2}),
    ],
)
def test_other_heads_and_lora_start_from_a_probe_too(task, target, settings):
    rows = [row | {"label": target(row["label"])} for row in draw_rows(150, shares=(1, 1, 1))]
    valid = write_rows("dev.jsonl", rows[120:])
    settings = settings | {"eval.every": None, "optimizer.lr": 0}
    summary = tune(
        publish(), "2epochs", write_rows("a.jsonl", rows[:120]), settings, task, valid=valid
    ).summary
    assert summary["valid"]["loss"] == pytest.approx(
        summary["baselines"]["frozen"]["loss"], rel=1e-3
    )
    assert summary["probe"]["rows"] == 120


def test_a_tuned_classifier_can_be_tuned_further_under_its_own_head():
    first = tune(publish(), TOO_LITTLE_TO_TUNE)
    second = tune(first, "1steps", out="second", settings={"task.folds": 1})
    assert "probe" not in second.summary
    texts = shoestring.Texts(TEXTS)
    assert shoestring.predict(second, texts) == shoestring.predict(first, texts)


def test_without_the_probe_the_export_has_the_published_depth():
    run = tune(publish(), "2steps", settings={"task.probe": False})
    assert json.loads(Path(run.model, "config.json").read_bytes())["num_hidden_layers"] == 2
    assert "probe" not in run.summary
    assert run.summary["baselines"]["frozen"]["macro_f1"] > 0.5


def test_the_linear_head_does_not_give_up_a_rare_class():
    rng = np.random.default_rng(0)

    def draw(count):
        classes = rng.choice(2, count, p=[0.95, 0.05])
        return rng.normal(size=(count, 8)) + 0.5 * classes[:, None], classes

    weight, bias = fit_balanced_classes(*draw(600), classes=2)
    features, classes = draw(4000)
    guesses = (features @ weight.numpy().T + bias.numpy()).argmax(axis=1)
    assert guesses[classes == 1].mean() > 0.6
    assert f1_score(classes, guesses) > 0.15
