"""Sampling and the key-value cache."""

import itertools
from pathlib import Path

import pytest
import torch
import transformers as hf
from support import ALICE, random_decoder, train_tiny

import shoestring
from shoestring.hub.folder import load_model, suppressed_ids
from shoestring.models.generation import SamplingConfig, continuation


def test_greedy_text_matches_hf_generate(trained):
    theirs = hf.pipeline("text-generation", str(trained.model), device="cpu")
    [expected] = theirs("Alice was", max_new_tokens=20, do_sample=False)
    ours = shoestring.generate(trained, "Alice was", max_tokens=20, temperature=0)
    assert ours == expected["generated_text"] != "Alice was"


def test_the_cache_gives_what_a_whole_pass_gives():
    model, ids = random_decoder(), [5, 6, 7]
    drawn = list(itertools.islice(continuation(model, ids, SamplingConfig(0, 0, 1, 0)), 100))
    assert model(torch.tensor([ids + drawn[:29]]))[0, 2:].argmax(dim=1).tolist() == drawn[:30]
    assert int(model(torch.tensor([drawn[14:30]]))[0, -1].argmax()) == drawn[30]  # past the context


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
    tokens = continuation(
        model, [0], SamplingConfig(100, 0, 1, 0), suppressed_ids(model, tokenizer)
    )
    drawn = set(itertools.islice(tokens, 300))
    assert len(drawn) > 100
    assert drawn & set(tokenizer.special_ids) <= {tokenizer.end_id}
