"""The `embedder` recipe, from unlabelled text to a classifier, against stock libraries."""

import dataclasses
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from support import ALICE, metrics, randomise, stock_model, train_tiny, write_rows

import shoestring
from shoestring.hub.folder import save_model
from shoestring.models.init import init_model
from shoestring.objectives.passage_contrast import similarities
from shoestring.store.run_folder import RunFolder

WORDS = sorted({word for word in ALICE.lower().split() if word.isalpha()})[:120]
EMBEDDER = {"recipe": "embedder", "model.layers": 1, "data.length": 64, "batch.size": 32}


def topical(count, words, seed):
    """Each topic has a third of the words to itself."""
    rng = random.Random(seed)
    return [
        {"text": " ".join(rng.choices(WORDS[n % 3 :: 3], k=words)), "label": "abc"[n % 3]}
        for n in range(count)
    ]


@pytest.fixture(scope="module")
def unlabelled(tmp_path_factory):
    return write_rows(str(tmp_path_factory.mktemp("topics") / "text.jsonl"), topical(600, 30, 0))


@pytest.fixture(scope="module")
def run(unlabelled):
    return train_tiny(unlabelled, "120steps", Path(unlabelled).parent / "run", EMBEDDER)


def test_a_passage_meets_its_own_document_without_itself():
    vectors = torch.tensor([[1.0, 0], [1, 1], [0, 2], [5, 5]])
    found = similarities(vectors, torch.tensor([0, 0, 1, 2]), torch.tensor([0, 0, 1]))
    half, far = math.sqrt(0.5), -math.inf  # the last document is in another group
    expected = [[half, 0, far], [half, half, far], [1 / math.sqrt(5), 0, far], [far, far, 0]]
    torch.testing.assert_close(found, torch.tensor(expected))


def test_it_resumes_bit_for_bit(run, unlabelled):
    train_tiny(unlabelled, "120steps", settings=EMBEDDER, pause_after="37steps")
    assert shoestring.train(out="run").summary["weights_sha256"] == run.summary["weights_sha256"]


def test_pretraining_is_what_makes_a_few_labels_enough(run, unlabelled):
    untrained = train_tiny(unlabelled, "1steps", settings=EMBEDDER | {"optimizer.lr": 0})
    few, test = topical(9, 3, seed=1), topical(150, 3, seed=2)
    arguments = {"valid": write_rows("test.jsonl", test), "quiet": True}
    without, tuned = (
        shoestring.finetune(base, "classify", write_rows("few.jsonl", few), out=out, **arguments)
        for base, out in [(untrained, "without"), (run, "with")]
    )
    assert tuned.settings.task.probe
    assert tuned.summary["valid"]["accuracy"] > 0.9
    assert without.summary["valid"]["accuracy"] < 0.7
    classify = hf.pipeline("text-classification", str(tuned.model), device="cpu")
    answers = classify([row["text"] for row in test])
    right = [ours["label"] == row["label"] for ours, row in zip(answers, test, strict=True)]
    assert np.mean(right) == pytest.approx(tuned.summary["valid"]["accuracy"])


def test_sentence_transformers_gives_the_same_vectors(run):
    texts = ["said the", ALICE[:300].strip(), ALICE[:4000].strip()]
    theirs = SentenceTransformer(str(run.model), device="cpu").encode(texts)
    np.testing.assert_allclose(shoestring.embed(run, shoestring.Texts(texts)), theirs, atol=1e-4)


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("length", [12, 40, 151])  # the last is cut into chunks
@torch.no_grad()
def test_sliding_attention_is_that_of_transformers(run, layers, length):
    config = RunFolder(run.folder).read_architecture()
    ours = randomise(init_model(dataclasses.replace(config, window=4, layers=layers))).eval()
    save_model(Path("model"), ours, RunFolder(run.folder).read_tokenizer())
    ids = torch.randint(20, 200, (2, length), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(length) < torch.tensor([[length], [length // 3]])
    theirs = stock_model("model", "encoder", token_head=False)(ids, attention_mask=mask.long())
    actual, expected = ours.hidden(ids, mask)[mask], theirs.last_hidden_state[mask]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_the_shortcut_of_training_gives_the_models_own_loss(unlabelled):
    losses = []
    for table_only in (True, False):
        settings = EMBEDDER | {"objective.table_only": table_only}
        run = train_tiny(unlabelled, "1steps", str(table_only), settings)
        losses.append(metrics(run.folder)[0]["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_training_goes_on_from_its_export(run, unlabelled):
    more = shoestring.train(unlabelled, "3steps", from_model=run, out="more", quiet=True)
    assert more.settings.objective.name == "passage_contrast"


def test_it_fills_no_masks_and_says_so(run):
    with pytest.raises(shoestring.InputError, match="embed"):
        shoestring.generate(run, "said the [MASK]")
