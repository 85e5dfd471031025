"""The contract of every recipe that predicts tokens, against transformers."""

import math
from pathlib import Path

import pytest
import torch
import transformers as hf
from support import ALICE, TINY, assert_same_logits, randomise, stock_model, train_tiny

import shoestring
from shoestring import InputError
from shoestring.hub.folder import load_model, save_model
from shoestring.models.embedding import SubwordEmbedding
from shoestring.models.init import init_model
from shoestring.store.run_folder import RunFolder

RECIPES = [name for name in shoestring.recipes() if name != "embedder"]  # see test_embedder.py


@pytest.fixture(scope="module", params=RECIPES)
def run(request, corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp(request.param) / "run"
    return train_tiny(corpus, "90steps", out, {"model.dropout": 0.05}, recipe=request.param)


def test_it_learns_and_resumes_bit_for_bit(run, corpus):
    assert run.summary["valid"]["loss"] < math.log(512) - 0.25
    train_tiny(
        corpus,
        "90steps",
        settings={"model.dropout": 0.05},
        recipe=run.settings.recipe,
        pause_after="37steps",
    )
    assert shoestring.train(out="run").summary["weights_sha256"] == run.summary["weights_sha256"]


def test_random_weights_load_whole_and_give_the_same_logits(run):
    folder = RunFolder(run.folder)
    ours = randomise(init_model(folder.read_architecture())).eval()
    save_model(Path("model"), ours, folder.read_tokenizer())
    theirs = stock_model("model", ours.config.family)
    is_tied = theirs.get_input_embeddings().weight is theirs.get_output_embeddings().weight
    assert is_tied == (ours.config.tied and run.settings.recipe != "minigpt")
    assert theirs.config.max_position_embeddings == 32
    assert_same_logits(ours, theirs)
    assert_same_logits(load_model(Path("model"))[0], theirs)


def test_the_hf_tokenizer_and_pipeline_agree_with_ours(run):
    ours, family = RunFolder(run.folder).read_tokenizer(), run.settings.model.family
    theirs = hf.AutoTokenizer.from_pretrained(run.model, trust_remote_code=True)
    first, second = ours.encode("Héllo  2024"), ours.encode("猫が好き")
    before = [theirs.cls_token_id] if family == "encoder" else []
    after = [] if family == "decoder" else [theirs.eos_token_id]
    assert theirs("Héllo  2024").input_ids == before + first + after
    assert theirs("Héllo  2024", "猫が好き").input_ids == before + first + after + second + after
    if family == "encoder":
        fill = hf.pipeline("fill-mask", str(run.model), device="cpu", trust_remote_code=True)
        expected = fill("said the [MASK] to her")[0]["sequence"]
        filled = shoestring.generate(run, "said the [MASK] to her")
        assert filled == expected
    else:
        prompt = "said the" if family == "decoder" else "said the <extra_id_0> to her"
        model, inputs = stock_model(run.model, family), theirs(prompt, return_tensors="pt")
        [ids] = model.generate(**inputs, max_new_tokens=8, do_sample=False).tolist()
        expected = theirs.decode(
            [i for i in ids if i not in (theirs.pad_token_id, theirs.eos_token_id)]
        )
        assert shoestring.generate(run, prompt, max_tokens=8, temperature=0) == expected


def test_training_goes_on_from_its_export(run):
    paragraphs = ALICE[70_000:100_000].split("\n\n")
    Path("more.txt").write_text("\n\n".join(paragraphs[::2]), encoding="utf-8")
    Path("valid.txt").write_text("\n\n".join(paragraphs[1::2]), encoding="utf-8")
    before = shoestring.evaluate(run, "valid.txt")["loss"]
    arguments = {"valid": "valid.txt", "from_model": run, "settings": {"batch.size": 16}}
    shoestring.train("more.txt", "20steps", out="more", pause_after="5steps", **arguments)
    more = shoestring.train("more.txt", "20steps", out="more", **arguments)
    assert before - 1 < more.summary["valid"]["loss"] < before
    again = shoestring.evaluate(more, "valid.txt")["loss"]
    assert more.summary["valid"]["loss"] == pytest.approx(again, rel=1e-4)


@pytest.mark.parametrize(
    ("recipe", "parameters"),
    {
        "gpt2": 124_439_808,
        "minigpt": 105_204_480,
        "crammed-bert": 119_589_889,
        "bert": 110_106_428,
        "albert": 11_813_810,
        "t5": 247_577_856,
    }.items(),
)
def test_published_sizes(corpus, recipe, parameters):
    plan = shoestring.plan(corpus, "10steps", recipe=recipe, settings={"model.size": "published"})
    assert plan.parameters == parameters


@pytest.mark.parametrize("recipe", ["encoder", "bert", "seq2seq"])
def test_micro_batches_do_not_change_the_result(corpus, recipe):
    losses = [
        train_tiny(
            corpus,
            "6steps",
            f"run{micro}",
            {"batch.micro": micro, "model.dropout": 0},
            recipe=recipe,
        ).summary["valid"]["loss"]
        for micro in (8, 3)
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def test_another_optimizer_does_not_inherit_the_recipes_constants(corpus):
    settings = TINY | {"optimizer.name": "lion"}
    optimizer = shoestring.plan(
        corpus, "9steps", recipe="albert", settings=settings
    ).settings.optimizer
    assert (optimizer.beta2, optimizer.lookahead) == (0.99, 0) and optimizer.lr < 1e-3


def test_what_does_not_fit_a_model_is_refused(trained, corpus):
    for arguments, message in [
        ({"recipe": "bert"}, "another family"),
        ({"settings": {"model.width": 64}}, r"model\.width is decided by the model"),
        ({"settings": {"data.length": 64}}, "32 tokens at most"),
    ]:
        with pytest.raises(InputError, match=message):
            shoestring.train(corpus, "1steps", from_model=trained, **arguments)
    with pytest.raises(InputError, match="gpt has no published size"):
        shoestring.plan(corpus, "1steps", settings={"model.size": "published"})


def test_gpt_max_writes_the_same_after_padding_on_the_left(corpus):
    folder = RunFolder(train_tiny(corpus, "1steps", recipe="gpt-max").folder)
    save_model(
        Path("model"), randomise(init_model(folder.read_architecture())), folder.read_tokenizer()
    )
    model, ids = stock_model("model", "decoder"), torch.tensor([[1, 1, 40, 41, 42]])
    padded = model.generate(ids, attention_mask=(ids > 1).long(), max_new_tokens=6)
    assert torch.equal(padded[:, 2:], model.generate(ids[:, 2:], max_new_tokens=6))
    assert model(ids, labels=ids).loss > 0


def test_generating_sums_the_subword_embeddings_once(corpus, monkeypatch):
    run, calls, summed = (
        train_tiny(corpus, pause_after="2steps"),
        [],
        SubwordEmbedding.of_every_token,
    )
    monkeypatch.setattr(
        SubwordEmbedding, "of_every_token", lambda self: calls.append(1) or summed(self)
    )
    shoestring.generate(run, "said the", max_tokens=20)
    assert len(calls) == 1
