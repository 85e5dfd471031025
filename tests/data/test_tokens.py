"""The token store holds exactly the tokenizer's ids."""

from collections import Counter

import pytest
import tokenizers
from support import ALICE, tokenized, write_rows

from shoestring.data.sampler import Rows
from shoestring.tokenizer.tokenizer import END_OF_TEXT, Tokenizer
from shoestring.tokenizer.train import train_tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer([ALICE[:50_000].encode("ascii", "ignore").decode()], 1000)


def stored(tokenizer, documents):
    return tokenized(write_rows("a.jsonl", documents), tokenizer, **{"data.holdout": 0})


def test_large_ids_read_back():
    vocab = {END_OF_TEXT: 0} | {f"w{index}": index for index in range(1, 70_000)}
    large = Tokenizer(tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "w1")))
    assert stored(large, ["w69999"]).train.tokens.tolist() == [0, 69_999]


def test_the_stream_holds_no_filler(tokenizer, monkeypatch):
    monkeypatch.setattr("shoestring.data.tokenize._PIECE", 256)
    monkeypatch.setattr("shoestring.data.tokenize._BATCH", 256)
    documents = [ALICE[:2000], ALICE[2000:3500]]
    expected = [i for text in documents for i in [tokenizer.end_id, *tokenizer.encode(text)]]
    stream = stored(tokenizer, documents).train
    assert stream.tokens.tolist() == expected
    rows = Rows(stream.tokens, length=64, seed=0)
    targets = rows.read(0, rows.per_epoch())[:, 1:].ravel().tolist()
    assert Counter(targets) == Counter(expected[1 : len(targets) + 1])


def test_special_strings_stay_text(tokenizer):
    text = "[MASK] </s> <pad> <|endoftext|> <extra_id_0>"
    store = stored(tokenizer, [text])
    assert not set(store.train.tokens[1:].tolist()) & set(tokenizer.special_ids)
    assert not set(store.tokenizer.encode(text)) & set(tokenizer.special_ids)
    assert list(store.texts()) == [text]
