"""Held-out text that the training text has too is not scored."""

import json
import random
from pathlib import Path

import pytest
from support import ALICE, texts, tokenized, train_tiny, write_rows

import shoestring

SEEN, FRESH = ALICE[:50_000], ALICE[60_000:70_000]
PREPARING = {"data.vocab_size": 512}


def noise(rng, size):
    return "".join(rng.choices("abcdefgh é電😀", k=size))


def windows(documents, size):
    encoded = [document.encode() for document in documents]
    return {text[n : n + size] for text in encoded for n in range(len(text) - size + 1)}


@pytest.mark.parametrize("seed", range(3))
def test_no_shared_passage_is_left_and_little_else_goes(seed, monkeypatch):
    monkeypatch.setattr("shoestring.data.overlap._HELD_OUT_BYTES", 3000)
    rng = random.Random(seed)
    train = [noise(rng, 400) for _ in range(30)]
    fresh = [(noise(rng, 200), noise(rng, 200)) for _ in train]
    copied = [text[rng.randrange(100) :][: rng.randrange(80, 300)] for text in train]
    valid = [a + copy + b for copy, (a, b) in zip(copied, fresh, strict=True)]
    names = write_rows("a.jsonl", train), write_rows("b.jsonl", [*valid, *train[:5]])
    store = tokenized(names[0], valid=names[1])
    scored = texts(store, store.valid)
    assert texts(store, store.train) == train
    assert not windows(scored, 24) & windows(train, 24)
    for part, whole in zip(scored, (text for pair in fresh for text in pair), strict=True):
        assert part in whole and len(part) > len(whole) - 16
    assert store.valid.bytes == len("".join(scored).encode())


def test_copies_in_a_corpus_are_not_held_out_against_each_other():
    rng = random.Random(0)
    documents = [noise(rng, rng.choice([9, 100])) for _ in range(400)]
    name = write_rows("a.jsonl", documents + documents[:250])
    store = tokenized(name)
    scored = set(texts(store, store.valid))
    assert scored and scored <= set(documents) - set(texts(store, store.train))
    report = shoestring.prepare(name, "out")
    assert report["bytes"] == len("".join(documents + documents[:250]).encode())


def test_runs_that_draw_different_text_are_scored_alike():
    name = write_rows("a.jsonl", [ALICE[n : n + 500] for n in range(0, 60_000, 500)])
    valid = write_rows("b.jsonl", [SEEN, FRESH])
    store = tokenized(name, valid=valid, **{"data.max_bytes": 2000})
    assert texts(store, store.valid) == [FRESH]


@pytest.mark.parametrize("is_prepared", [False, True])
def test_the_score_is_that_of_the_unseen_text_alone(is_prepared):
    corpus = write_rows("a.jsonl", [SEEN])
    if is_prepared:
        shoestring.prepare(corpus, corpus := "prepared", settings=PREPARING)
    copy, fresh = write_rows("copy.jsonl", [SEEN[:40_000]]), write_rows("fresh.jsonl", [FRESH])
    run = train_tiny(corpus, "2steps", valid=[copy, fresh])
    expected = shoestring.evaluate(run, fresh)
    for figure in ("examples", "loss", "bits_per_byte"):
        assert run.summary["valid"][figure] == pytest.approx(expected[figure], rel=1e-4)
    assert train_tiny(corpus, "2steps", "again", valid=copy).summary["valid"] is None


def test_a_corpus_of_copies_gets_no_score(caplog):
    run = train_tiny(write_rows("a.jsonl", [ALICE[:500]] * 100), "2steps")
    assert not run.summary.get("valid")
    assert "so the run gets no score" in caplog.text


def test_a_corpus_that_was_prepared_with_its_copies_loses_them_in_a_new_run():
    names = write_rows("a.jsonl", [SEEN]), write_rows("b.jsonl", [SEEN, FRESH])
    shoestring.prepare(names[0], "old", valid=names[1], settings=PREPARING | {"data.rules": 1})
    assert "unscored_bytes" not in json.loads(Path("old/corpus.json").read_bytes())
    store = tokenized("old")
    assert texts(store, store.valid) == [FRESH]
    assert store.valid.bytes == len(FRESH.encode())
    store = tokenized("old", **{"data.rules": 1})
    assert texts(store, store.valid) == [SEEN, FRESH]
