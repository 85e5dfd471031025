"""`finetune --task embed`."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from support import ALICE, tiny_settings, write_rows

import shoestring
from shoestring.hub.folder import save_model
from shoestring.models.init import init_model
from shoestring.settings.keys import build
from shoestring.tables.examples import Example, Fields, TaskData
from shoestring.tasks.embedding import EMBED, contrastive_loss, cosent_loss
from shoestring.tokenizer.train import train_tokenizer

pytestmark = pytest.mark.usefixtures("scoring_copies")

TOKENIZER = train_tokenizer([ALICE[:20_000]], 512)
WORDS = ["she", "was", "the", "and", "little", "down", "very", "said"]
PAIRS = [{"anchor": word, "positive": f"{n}"} for n, word in enumerate(WORDS)]
SCORED = [pair | {"score": n} for n, pair in enumerate(PAIRS)]


def tuned(rows, design="modernbert", budget="30steps", out="run", **settings):
    if not Path("base").exists():
        torch.manual_seed(0)
        sizes = tiny_settings(**{"model.design": design, "model.feed_forward": 64})
        save_model(Path("base"), init_model(sizes.architecture(512), "fan_in"), TOKENIZER)
    data, valid = write_rows("pairs.jsonl", rows), write_rows("same.jsonl", rows)
    usual = {"optimizer.lr": 3e-3, "batch.size": 8, "model.dropout": 0, "precision": "fp32"}
    usual["task.mask_rate"] = 0
    arguments = {"out": out, "valid": valid, "settings": usual | settings, "quiet": True}
    return shoestring.finetune("base", "embed", data, budget, **arguments)


def test_the_losses_on_worked_examples():
    cosines, scores = torch.tensor([0.3, 0.1, 0.2, 0.25]), torch.tensor([1.0, 5, 1, 3])
    gaps = [0.3 - 0.1, 0.2 - 0.1, 0.25 - 0.1, 0.3 - 0.25, 0.2 - 0.25]
    expected = math.log(1 + sum(math.exp(20 * gap) for gap in gaps))
    assert float(cosent_loss(cosines, scores)) == pytest.approx(expected)
    assert cosent_loss(cosines, torch.ones(4)) == 0
    same = torch.ones(3, 1)  # the first two pairs share a text, so each has one negative
    loss = contrastive_loss(same, same, torch.tensor([[1, 2], [1, 3], [4, 5]]))
    assert float(loss) == pytest.approx((2 * math.log(2) + math.log(3)) / 3)


@pytest.mark.parametrize(("design", "rows"), [("modernbert", SCORED), ("qwen3", PAIRS)])
def test_it_learns_and_other_programs_run_the_export(design, rows):
    run = tuned(rows, design)
    model = SentenceTransformer(str(run.model), device="cpu")
    firsts, seconds = (model.encode([row[key] for row in rows]) for key in ("anchor", "positive"))
    cosines = [row["prediction"] for row in shoestring.predict(run, "pairs.jsonl")]
    np.testing.assert_allclose(cosines, (firsts * seconds).sum(axis=1), atol=1e-4)
    np.testing.assert_allclose(shoestring.embed(run, shoestring.Texts(WORDS)), firsts, atol=1e-4)
    mean = np.mean(hf.pipeline("feature-extraction", str(run.model))(WORDS[0])[0], axis=0)
    np.testing.assert_allclose(mean / np.linalg.norm(mean), firsts[0], atol=1e-4)
    scores = shoestring.evaluate(run, "pairs.jsonl", settings={"eval.batch": 3})
    accuracy = np.mean((firsts @ seconds.T).argmax(axis=1) == np.arange(8))
    expected = spearmanr(cosines, range(8)).statistic if rows is SCORED else accuracy
    assert scores["score"] == pytest.approx(expected) and expected > 0.8
    assert scores["loss"] == pytest.approx(run.summary["valid"]["loss"], abs=1e-4)


def test_the_micro_batch_does_not_change_the_weights():
    runs = (tuned(PAIRS, budget="3steps", out=f"{n}", **{"batch.micro": n}) for n in (8, 3))
    whole, parts = (load_file(run.model / "model.safetensors") for run in runs)
    torch.testing.assert_close(parts, whole, atol=2e-4, rtol=0)


def test_rows_and_columns_that_are_left_out_are_said(caplog):
    rows = [pair | {"negative": "no"} for pair in PAIRS]
    rows[2]["positive"] = ""
    tuned(rows, budget="1steps")
    assert "pairs.jsonl, line 3" in caplog.text and "not used: negative" in caplog.text
    with pytest.raises(shoestring.InputError, match="label_field=none"):
        tuned([pair | {"label": 1} for pair in PAIRS], out="constant")


def test_the_baselines():
    texts = [("red fox", "red fox"), ("old cat", "old hen"), ("a dog", "blue sky"), ("ox", "ox ox")]
    matching = TaskData(Fields("a", "b", None), [], {"dev": [Example(*pair) for pair in texts]})
    assert EMBED.baselines["majority"](matching)["accuracy"] == 0.25
    assert EMBED.baselines["tfidf"](matching)["accuracy"] == 0.75
    assert EMBED.baselines["bm25"](matching)["accuracy"] == 0.75
    examples = [Example(*pair, -n) for n, pair in enumerate(texts[:3])]
    scored = TaskData(Fields("a", "b", "score"), [], {"dev": examples})
    assert EMBED.baselines["tfidf"](scored)["spearman"] == pytest.approx(1)
    assert EMBED.baselines["bm25"](scored) is None


def test_a_pair_without_its_second_text_is_named_in_predicting(caplog):
    run = tuned(PAIRS, budget="1steps")
    shoestring.predict(run, write_rows("new.jsonl", [PAIRS[0], PAIRS[1] | {"positive": ""}]))
    assert "1 row without a second, the first at new.jsonl, line 2" in caplog.text


def load_pairs(column, values, texts=("premise", "hypothesis"), **settings):
    rows = [
        {texts[0]: f"The lamp {number} is lit.", texts[1]: f"It is {number}.", column: value}
        for number, value in enumerate(values)
    ]
    files = {"corpus": write_rows("pairs.jsonl", rows), "valid": write_rows("same.jsonl", rows)}
    return EMBED.load(build(files | {"batch.size": 2} | settings), None)


@pytest.mark.parametrize(
    ("column", "values", "scores"),
    [
        ("label", ["entailment", "neutral", "contradiction", -1], [1, 0.5, 0]),
        ("gold_label", ["CONTRADICTION", "ENTAILMENT", "-"], [0, 1]),
        ("judgment", ["e", "n", "c"], [1, 0.5, 0]),
        ("label", ["not_entailment", "entailment"], [0.5, 1]),
        ("score", [0, 1, 2], [0, 1, 2]),
    ],
)
def test_entailments_score_highest_and_contradictions_lowest(column, values, scores):
    assert [example.target for example in load_pairs(column, values).train] == scores


@pytest.mark.parametrize(
    ("column", "values", "texts"),
    [
        ("label", [0, 1, 2], ("premise", "hypothesis")),
        ("label", [0, 1], ("premise", "hypothesis")),
        ("gold_label", [-1, 0, 1, 2], ("sentence1", "sentence2")),
    ],
)
@pytest.mark.parametrize("is_named", [False, True])
def test_numbered_classes_are_not_taken_for_scores(column, values, texts, is_named):
    named = {"task.label_field": column} if is_named else {}
    with pytest.raises(shoestring.InputError, match=r"\(NLI\).*Write entailment"):
        load_pairs(column, values, texts, **named)
    assert load_pairs("label", [0, 1, 2], **{"data.rules": 1}).train[2].target == 2


def test_classes_in_an_unknown_spelling_are_not_taken_to_match():
    with pytest.raises(shoestring.InputError, match=r"line 1: 'implies' is no score.*NLI"):
        load_pairs("relation", ["implies", "opposes"])


def test_a_column_that_may_say_which_pairs_match_is_not_passed_over():
    texts = ("question1", "question2")
    with pytest.raises(shoestring.InputError, match=r"is_duplicate.*task\.label_field"):
        load_pairs("is_duplicate", [0, 1], texts)
    data = load_pairs("is_duplicate", [0, 1], texts, **{"task.label_field": "is_duplicate"})
    assert [example.target for example in data.train] == [0, 1]
