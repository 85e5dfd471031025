"""`evaluate` on text, against transformers."""

import itertools
import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import ALICE, train_tiny
from torch.profiler import profile

import shoestring


def test_scores_match_transformers(trained):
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


def test_memory_does_not_grow_with_the_rows_scored(trained):
    def peak_bytes(rows):
        settings = {"eval.max_examples": rows, "device": "cpu"}
        with profile(profile_memory=True) as trace:
            assert shoestring.evaluate(trained, "alice.txt", settings=settings)["examples"] == rows
        events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return max(itertools.accumulate(event.nbytes() for event in events))

    Path("alice.txt").write_text(ALICE * 2, encoding="utf-8")
    assert 100_000 < peak_bytes(2000) <= 1.1 * peak_bytes(20)
