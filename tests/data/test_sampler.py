"""The order of training rows."""

import numpy as np
import pytest
from support import PARAGRAPHS, tiny_settings, tokenized, write_rows

from shoestring import InputError
from shoestring.data.sampler import Prefetched, Rows, training_rows
from shoestring.data.shuffling import shuffled


def test_too_few_tokens_for_a_row():
    with pytest.raises(InputError, match=r"20 tokens.*64"):
        Rows(np.arange(21), length=64, seed=0)
    assert Rows(np.arange(65), length=64, seed=0).read(0, 1).tolist() == [list(range(65))]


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


@pytest.mark.parametrize("order", ["sentences", "separators", "length", "rare", "common"])
def test_sorted_rows_are_read_in_order(order):
    store = tokenized(write_rows("a.jsonl", PARAGRAPHS))
    rows = training_rows(store, tiny_settings(**{"data.order": order}), length=32)
    read = rows.read(0, rows.per_epoch())[:, 1:]
    chances = np.log(np.bincount(store.train.tokens, minlength=store.tokenizer.size) + 1)
    key = {
        "sentences": lambda row: -store.tokenizer.decode(row).count("."),
        "separators": lambda row: -row.count(store.tokenizer.end_id),
        "length": lambda row: sum(len(store.tokenizer.backend.id_to_token(i)) for i in row if i),
        "rare": lambda row: round(chances[row].mean(), 6),
        "common": lambda row: -round(chances[row].mean(), 6),
    }[order]
    keys = [key(row) for row in read.tolist()]
    assert keys == sorted(keys) and keys[0] < keys[-1]
    assert sorted(read.tolist()) == sorted(
        store.train.tokens[1 : read.size + 1].reshape(-1, 32).tolist()
    )
