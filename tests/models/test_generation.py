"""Sampling and the key-value cache."""

import dataclasses
import itertools
from pathlib import Path

import pytest
import torch
import transformers as hf
from support import ALICE, randomise, stock_model, tiny_settings, tokenized, train_tiny

import shoestring
from shoestring.hub.folder import load_model, save_model
from shoestring.inference.generate import write
from shoestring.models import generation
from shoestring.models.generation import SamplingConfig, answers
from shoestring.models.init import init_model

DECODERS = {
    "qwen3": {"key_heads": 1},
    "gpt2": {},
    "stablelm": {},
    "gpt-max": {"pair_rows": 97},
}
PROMPTS = [[*range(20 + 7 * size, 20 + 8 * size)] for size in (9, 1, 2, 31, 32, 40, 17, 5)]


def random_model(design):
    settings = tiny_settings(
        **{"recipe": "seq2seq" if design == "t5" else "gpt", "model.design": design}
    )
    config = dataclasses.replace(settings.architecture(512), **DECODERS.get(design, {}))
    return randomise(init_model(config)).eval()


def early_ends(rows):
    """No end at all, and the ids that end the most rows."""
    return [-1, *sorted({*itertools.chain(*rows)}, key=lambda t: -sum(t in r for r in rows))[:2]]


def until(end, tokens):
    return [*itertools.takewhile(end.__ne__, tokens)]


@pytest.fixture(params=[1, 4])
def tokens_per_wait(request, monkeypatch):
    monkeypatch.setattr(generation, "_tokens_per_wait", lambda _: request.param)


@pytest.mark.parametrize("design", DECODERS)
@pytest.mark.usefixtures("tokens_per_wait")
def test_a_batch_answers_as_each_prompt_does_alone_even_past_the_context(design):
    model = random_model(design)
    alone = [without_a_cache(model, each, 37) for each in PROMPTS]
    for end in early_ends(alone):
        assert answers(model, PROMPTS, (0, end), 37) == [until(end, row) for row in alone]
    assert answers(model, PROMPTS, (0, -1), 0) == [[]] * len(PROMPTS)


@pytest.mark.parametrize("design", [*DECODERS, "t5"])
@pytest.mark.usefixtures("tokens_per_wait")
def test_a_batch_answers_as_the_stock_class_does(design, trained):
    model, prompts = random_model(design), [each for each in PROMPTS if len(each) < 20]
    save_model(Path("model"), model, load_model(trained.model)[1])
    stock = stock_model("model", model.config.family)
    stock.generation_config.update(eos_token_id=None, suppress_tokens=None)
    start, expected = stock.config.pad_token_id, []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        written = stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=10)
        expected.append(written[0, -10:].tolist())
    for end in early_ends(expected):
        assert answers(model, prompts, (start, end), 10) == [until(end, row) for row in expected]


def test_greedy_text_matches_hf_generate(trained):
    theirs = hf.pipeline("text-generation", str(trained.model), device="cpu")
    [expected] = theirs("Alice was", max_new_tokens=20, do_sample=False)
    ours = shoestring.generate(trained, "Alice was", max_tokens=20, temperature=0)
    assert ours == expected["generated_text"] != "Alice was"


def without_a_cache(model, prompt, count):
    """A whole pass for each token. A full context goes on from its later half."""
    length, written = model.config.length, []
    window = prompt[-length:]
    for _ in range(count):
        written.append(int(model(torch.tensor([window]))[0, -1].argmax()))
        window = [*window, written[-1]]
        window = window[-(length // 2) :] if len(window) > length else window
    return written


def test_a_seed_repeats_the_text(trained):
    first, again, other = (shoestring.generate(trained, "The", seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "expected"),
    [
        (1, 0, 1, [0.1, 0.4, 0.2, 0.3]),
        (0.5, 0, 1, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (1, 2, 1, [0, 4 / 7, 0, 3 / 7]),
        (1, 0, 0.75, [0, 4 / 9, 2 / 9, 3 / 9]),
        (1, 0, 0.01, [0, 1, 0, 0]),
        (0, 0, 1, [0, 1, 0, 0]),
    ],
)
def test_sampling_worked_examples(temperature, top_k, top_p, expected):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
    chances = SamplingConfig(temperature, top_k, top_p, seed=0).probabilities(logits)
    assert chances.tolist() == pytest.approx(expected, abs=1e-6)


def test_the_model_follows_the_real_vocabulary():
    Path("small.txt").write_text(ALICE[:1000], encoding="utf-8")
    run = train_tiny("small.txt", "1steps", settings={"data.vocab_size": 5000})
    model, tokenizer = load_model(run.model)
    assert model.config.vocab_size == tokenizer.size < 1000
    hot = SamplingConfig(100, 0, 1, 0)
    drawn = {
        token
        for seed in range(4)
        for token in write(model, tokenizer, [0], 100, dataclasses.replace(hot, seed=seed))
    }
    assert len(drawn) > 100
    assert drawn & set(tokenizer.special_ids) <= {tokenizer.end_id}


@pytest.mark.parametrize("beams", [1, 3])
def test_an_exported_gpt_max_reads_each_token_once_and_writes_the_same(beams, corpus):
    save_model(Path("max"), random_model("gpt-max"), tokenized([str(corpus)]).tokenizer)
    model, lengths = stock_model("max", "decoder"), []
    model.model.embed_tokens.register_forward_hook(lambda _, x, y: lengths.append(y.shape[1]))
    ids = torch.tensor([[0, 0, 30, 31, 30], [40, 41, 42, 41, 44]])
    asked = {"attention_mask": (ids > 0).long(), "max_new_tokens": 6, "num_beams": beams}
    asked |= {"output_logits": True, "return_dict_in_generate": True}
    cached, plain = model.generate(ids, **asked), model.generate(ids, use_cache=False, **asked)
    assert lengths == [5, 1, 1, 1, 1, 1, 5, 6, 7, 8, 9, 10]
    torch.testing.assert_close(cached.logits, plain.logits, atol=1e-4, rtol=0)
