"""Linear probes, the overlap of a pair, and keeping the best weights."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from support import ALICE, metrics, tiny_settings, write_rows

import shoestring
from shoestring.hub.folder import save_model
from shoestring.models.init import init_model
from shoestring.tasks.probe import fit_classes, fit_numbers
from shoestring.tokenizer.train import train_tokenizer

pytestmark = pytest.mark.usefixtures("scoring_copies")

TOKENIZER = train_tokenizer([ALICE[:30_000]], 512)
WORDS = ["she", "was", "the", "and", "little", "down", "very", "said", "to", "it", "Alice", "of"]


def tune(task, rows, valid, budget, settings=None, out="run", table_size=1):
    torch.manual_seed(0)
    sizes = tiny_settings(**{"model.design": "modernbert", "model.feed_forward": 64})
    model = init_model(sizes.architecture(512), "fan_in")
    model.embedding.tokens.weight.data *= table_size
    save_model(Path("base"), model, TOKENIZER)
    settings = {"device": "cpu", "precision": "fp32"} | (settings or {})
    more = {"valid": write_rows("valid.jsonl", valid), "out": out, "quiet": True}
    data = write_rows("train.jsonl", rows)
    return shoestring.finetune("base", task, data, budget, settings=settings, **more)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_probe_gives_the_probabilities_of_logistic_regression(classes):
    rng, targets = np.random.default_rng(0), np.arange(90) % classes
    features = 7 + 3 * (rng.normal(size=(90, 4)) + np.eye(4)[targets])
    weight, bias = fit_classes(features, targets, classes, has_bias=True, strengths=[1.0])
    ours = (torch.tensor(features).float() @ weight.T + bias).softmax(dim=1)
    centred = features - features.mean(axis=0)
    scaled = centred / np.sqrt(np.square(centred).sum(axis=1).mean())
    theirs = LogisticRegression().fit(scaled, targets).predict_proba(scaled)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_probe_finds_a_linear_rule():
    features = np.random.default_rng(0).normal(5, 2, size=(200, 2))
    weight, bias = fit_numbers(features, features @ [3.0, -1.0] + 40, has_bias=True)
    assert [*weight[0].tolist(), bias.item()] == pytest.approx([3, -1, 40], abs=0.01)


def test_the_probe_alone_makes_a_classifier():
    rows = [{"text": f"{a} {b}", "label": a} for a in WORDS[:3] for b in WORDS[3:]]
    frozen = {"optimizer.lr": 0}
    assert tune("classify", rows, rows, "1steps", frozen).summary["valid"]["accuracy"] == 1
    without = tune("classify", rows, rows, "1steps", frozen | {"task.probe": False}, "without")
    assert without.summary["valid"]["accuracy"] < 0.8


def test_a_small_encoder_learns_how_far_two_texts_overlap():
    rng = random.Random(0)

    def pair():
        words, shared = rng.sample(WORDS, 8), rng.randint(0, 4)
        second = rng.sample(words[4 - shared : 8 - shared], 4)
        return {"sentence1": " ".join(words[:4]), "sentence2": " ".join(second), "score": shared}

    rows = [pair() for _ in range(1200)]
    run = tune("regress", rows[100:], rows[:100], "250steps")
    assert run.summary["valid"]["pearson"] > 0.8
    losses = [line["overlap_loss"] for line in metrics(run.folder)]
    assert np.mean(losses[-20:]) < 0.5 * np.mean(losses[:20])


def test_the_weights_that_scored_best_are_exported():
    """The held-out labels are the opposite of the training ones, so training only does harm."""
    rows = 3 * [{"text": f"{a} {b}", "label": a} for a in WORDS[:2] for b in WORDS[2:]]
    opposite = [row | {"label": WORDS[row["label"] == WORDS[0]]} for row in rows]
    settings = {"task.probe": False, "eval.every": "1steps", "task.mask_rate": 0}
    best = tune("classify", rows, opposite, "30steps", settings)
    settings["checkpoint.export_best"] = False
    last = tune("classify", rows, opposite, "30steps", settings, "last")
    assert best.summary["weights_step"] < last.summary["weights_step"] == 30
    scores = [shoestring.evaluate(run, "valid.jsonl")["macro_f1"] for run in (best, last)]
    assert scores[0] > scores[1] + 0.2
    assert best.summary["valid"]["examples"] == best.summary["baselines"]["tfidf"]["examples"] == 30


def test_fine_tuning_is_the_same_whatever_size_pretraining_left_the_table():
    """A norm follows the table, so a table 100 times as large is the same model."""
    rows = [{"sentence1": a, "sentence2": b, "score": len(a + b)} for a in WORDS for b in WORDS]
    usual, large = (tune("regress", rows, rows, "8steps", None, f"x{n}", n) for n in (1, 100))
    assert large.summary["valid"]["loss"] == pytest.approx(usual.summary["valid"]["loss"], rel=0.01)
