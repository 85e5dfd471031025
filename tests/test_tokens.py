"""The tokenizer, the token store and the order of rows."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from support import ALICE, tokenized, write_rows

from shoestring import InputError
from shoestring.data.sampler import Prefetched, Rows, shuffled
from shoestring.tokenizer.tokenizer import END_OF_TEXT, Tokenizer
from shoestring.tokenizer.train import train_tokenizer
from shoestring.utils.text import pieces


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer([ALICE[:50_000].encode("ascii", "ignore").decode()], 1000)


def stored(tokenizer, documents):
    return tokenized(write_rows("a.jsonl", documents), tokenizer, **{"data.holdout": 0})


def test_d1_large_ids_read_back():
    vocab = {END_OF_TEXT: 0} | {f"w{index}": index for index in range(1, 70_000)}
    large = Tokenizer(tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "w1")))
    assert stored(large, ["w69999"]).train.tokens.tolist() == [0, 69_999]


def test_d6_too_few_tokens_for_a_row():
    with pytest.raises(InputError, match=r"20 tokens.*64"):
        Rows(np.arange(21), length=64, seed=0)
    assert Rows(np.arange(65), length=64, seed=0).read(0, 1).tolist() == [list(range(65))]


def test_d7_the_stream_holds_no_filler(tokenizer, monkeypatch):
    monkeypatch.setattr("shoestring.data.tokenize._PIECE", 256)
    monkeypatch.setattr("shoestring.data.tokenize._BATCH", 256)
    documents = [ALICE[:2000], ALICE[2000:3500]]
    expected = [i for text in documents for i in [tokenizer.end_id, *tokenizer.encode(text)]]
    stream = stored(tokenizer, documents).train
    assert stream.tokens.tolist() == expected
    rows = Rows(stream.tokens, length=64, seed=0)
    targets = rows.read(0, rows.per_epoch())[:, 1:].ravel().tolist()
    assert Counter(targets) == Counter(expected[1 : len(targets) + 1])


def test_t1_special_strings_stay_text(tokenizer):
    text = "[MASK] </s> <pad> <|endoftext|> <extra_id_0>"
    store = stored(tokenizer, [text])
    assert not set(store.train.tokens[1:].tolist()) & set(tokenizer.special_ids)
    assert not set(store.tokenizer.encode(text)) & set(tokenizer.special_ids)
    assert list(store.texts()) == [text]


def test_t2_unseen_characters_round_trip(tokenizer):
    assert tokenizer.decode(tokenizer.encode("猫🙂")) == "猫🙂"
    assert tokenizer.byte_lengths[tokenizer.encode("猫🙂 é")].sum() == 10


def test_t2_stored_truncation_is_ignored(tokenizer):
    truncating = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    truncating.enable_truncation(8)
    truncating.save("tokenizer.json")
    loaded = Tokenizer.load(Path("tokenizer.json"))
    assert loaded.decode(loaded.encode("word " * 100)) == "word " * 100


def test_t4_training_twice_gives_one_file():
    for name in "ab":
        train_tokenizer([ALICE], 2000).save(Path(name))
    assert Path("a").read_bytes() == Path("b").read_bytes()


def test_cutting_changes_neither_text_nor_ids(tokenizer):
    rng = random.Random(0)
    words = ["the ", "cat. ", "it's ", "x\n\n", "a  ", "猫 ", "b \n", "7\n\t", "c.\n"]
    for _ in range(50):
        text = "".join(rng.choices(words, k=300))
        parts = list(pieces(text, 100))
        assert "".join(parts) == text
        assert max(map(len, parts)) <= 100
        assert [i for part in parts for i in tokenizer.encode(part)] == tokenizer.encode(text)


@pytest.mark.parametrize("size", [1, 2, 3, 17, 256, 1000])
def test_shuffling_is_a_permutation(size):
    assert sorted(shuffled(np.arange(size), size, key=5)) == list(range(size))


def test_rows_depend_on_seed_and_position_alone():
    tokens = np.arange(2001)
    whole = Rows(tokens, 20, seed=1).read(0, 250)
    ahead = Prefetched(Rows(tokens, 20, seed=1), block=16)
    for start, count in [(0, 5), (5, 40), (200, 50), (95, 10), (16, 16)]:
        assert (ahead.read(start, count) == whole[start : start + count]).all()
    assert (whole[:100] != whole[100:200]).any(axis=1).mean() > 0.9
    assert (whole != Rows(tokens, 20, seed=2).read(0, 250)).any(axis=1).mean() > 0.9
    assert abs(np.corrcoef(whole[:100, 0], np.arange(100))[0, 1]) < 0.3
