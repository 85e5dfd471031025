"""Exports, scores and generated text, against stock transformers."""

import itertools
import json
import math
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import ALICE, random_decoder, train_tiny
from torch.profiler import profile

import shoestring
from shoestring.hub.folder import load_model, save_model, suppressed_ids
from shoestring.models.generation import SamplingConfig, continuation
from shoestring.tokenizer.train import train_tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer([ALICE[:20_000]], 512)


def test_e1_every_key_loads_untied(trained):
    model, report = hf.AutoModelForCausalLM.from_pretrained(trained.model, output_loading_info=True)
    assert type(model) is hf.Qwen3ForCausalLM
    assert not any(report.values())
    assert not torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)
    assert model.num_parameters() == trained.summary["parameters"]
    assert model.config.max_position_embeddings == 32


@pytest.mark.parametrize("length", [32, 600])  # either side of the switch between attention kernels
def test_e2_logits_match_on_a_padded_batch(tokenizer, length):
    ours = random_decoder(length=length)
    save_model(Path("model"), ours, tokenizer)
    ids = torch.randint(512, (2, length), generator=torch.Generator().manual_seed(0))
    real = torch.arange(length) < torch.tensor([[length], [11]])
    theirs = hf.AutoModelForCausalLM.from_pretrained("model")(
        ids * real, attention_mask=real
    ).logits
    for model in (ours, load_model(Path("model"))[0]):
        torch.testing.assert_close(model(ids)[real], theirs[real], atol=1e-4, rtol=0)


def test_e3_the_exported_tokenizer_gives_the_training_ids(tokenizer):
    save_model(Path("model"), random_decoder(), tokenizer)
    stock = hf.AutoTokenizer.from_pretrained("model")
    for text in ["Héllo  2024", "e\u0301 猫が好き🙂\r\n", "[MASK] <|endoftext|>", " a .\n\n"]:
        assert stock(text).input_ids == tokenizer.encode(text)
        assert stock.decode(stock(text).input_ids) == text
    assert stock("a cat", "sat").input_ids == tokenizer.encode("a cat") + tokenizer.encode("sat")
    assert stock.eos_token_id == tokenizer.end_id != stock.pad_token_id


@pytest.mark.skipif(os.name == "nt", reason="POSIX permissions")
def test_e4_everyone_can_read_an_export(trained):
    before = os.umask(0o022)
    try:
        folder = shoestring.export(trained, "shared")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o644}
    assert folder.stat().st_mode & 0o777 == 0o755
    for path in folder.iterdir():
        assert path.read_bytes() == (trained.model / path.name).read_bytes()


def test_scores_match_stock_transformers(trained):
    documents = [ALICE[100_000:100_700], "é猫", ALICE[110_000:110_150]]
    Path("a.jsonl").write_text("\n".join(json.dumps({"text": d}) for d in documents), "utf-8")
    model = hf.AutoModelForCausalLM.from_pretrained(trained.model)
    tokenizer = hf.AutoTokenizer.from_pretrained(trained.model)
    losses, hits = [], []
    for text in documents:
        ids = torch.tensor([tokenizer.eos_token_id, *tokenizer(text, verbose=False).input_ids])
        for window in (ids[start : start + 33] for start in range(0, len(ids) - 1, 32)):
            logits = model(window[None, :-1]).logits[0].detach()
            losses.append(F.cross_entropy(logits, window[1:], reduction="none"))
            hits.append(logits.argmax(dim=1) == window[1:])
    expected = {
        "examples": len(losses),
        "loss": torch.cat(losses).mean().item(),
        "accuracy": torch.cat(hits).float().mean().item(),
        "bits_per_byte": torch.cat(losses).sum().item()
        / math.log(2)
        / len("".join(documents).encode()),
    }
    for batch in (1, 5):
        scores = shoestring.evaluate(trained, "a.jsonl", settings={"eval.batch": batch})
        assert scores == pytest.approx(expected, rel=1e-5)


def test_a_run_reports_the_score_of_its_export(corpus):
    Path("valid.txt").write_text(ALICE[-3000:], encoding="utf-8")
    run = train_tiny(corpus, valid="valid.txt", settings={"precision": "bf16"})
    assert shoestring.evaluate(run, "valid.txt") == pytest.approx(run.summary["valid"], rel=1e-5)


def test_f4_memory_does_not_grow_with_the_rows_scored(trained):
    def peak_bytes(rows):
        settings = {"eval.max_examples": rows, "device": "cpu"}
        with profile(profile_memory=True) as trace:
            assert shoestring.evaluate(trained, "alice.txt", settings=settings)["examples"] == rows
        events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return max(itertools.accumulate(event.nbytes() for event in events))

    Path("alice.txt").write_text(ALICE * 2, encoding="utf-8")
    assert 100_000 < peak_bytes(2000) <= 1.1 * peak_bytes(20)


def test_greedy_text_matches_stock_generate(trained):
    stock = hf.pipeline("text-generation", str(trained.model), device="cpu")
    [expected] = stock("Alice was", max_new_tokens=20, do_sample=False)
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


def test_t3_the_model_follows_the_real_vocabulary():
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
