"""An embedder has to know where each text of a plain file ends."""

import random
from pathlib import Path

import pytest
from support import ALICE, texts, tokenized, train_tiny

import shoestring
from shoestring import InputError

CONTRAST = {"objective.name": "passage_contrast", "model.design": "modernbert", "data.holdout": 0}
PASSAGES = [text.strip() for text in ALICE.split("\n\n") if len(text) > 80][:300]
random.Random(0).shuffle(PASSAGES)
LINES = [" ".join(text.split()) for text in PASSAGES]


def documents(content, name="texts.txt", **settings):
    Path(name).write_text(content, "utf-8")
    store = tokenized(name, **CONTRAST | settings)
    return texts(store, store.train)


@pytest.mark.parametrize(
    ("expected", "separator"),
    [
        (LINES, "\n"),
        (LINES[:30], "\r\n"),
        ([line[:40] for line in LINES], "\n"),
        (LINES, "\n\n"),
        (PASSAGES, "<|endoftext|>"),
    ],
)
def test_each_text_is_a_document(expected, separator, caplog):
    assert documents(separator.join(expected)) == expected
    assert "Ended a document at each" in caplog.text


def test_a_book_markup_and_code_stay_whole():
    assert documents(ALICE) == [ALICE]
    for name in ("notes.md", "program.py"):
        assert len(documents("\n".join(LINES), name)) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"data.example": "file"},
        {"data.rules": 1},
        {"objective.name": "causal_lm", "model.design": "qwen3"},
    ],
)
def test_a_file_stays_whole_on_request_and_for_other_objectives(settings):
    assert len(documents("\n".join(LINES), **settings)) == 1


def test_lines_train_the_same_embedder_as_rows():
    Path("texts.txt").write_text("\n".join(LINES), "utf-8")
    embedder = {"recipe": "embedder", "model.layers": 1, "data.length": 64}
    runs = [
        train_tiny(corpus, "2steps", out, embedder)
        for corpus, out in (("texts.txt", "lines"), (shoestring.Texts(LINES), "rows"))
    ]
    assert runs[0].summary["weights_sha256"] == runs[1].summary["weights_sha256"]
    shoestring.prepare("texts.txt", "joined", settings={"data.vocab_size": 512})
    with pytest.raises(InputError, match="--recipe embedder"):
        train_tiny("joined", "2steps", settings=embedder)
    shoestring.prepare(
        "texts.txt", "apart", settings={"data.vocab_size": 512, "recipe": "embedder"}
    )
    run = train_tiny("apart", "2steps", settings=embedder)
    assert run.summary["weights_sha256"] == runs[0].summary["weights_sha256"]
