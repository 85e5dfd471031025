"""Tokenizers of every kind, trained here or brought along."""

import argparse
import inspect
import random
from pathlib import Path

import pytest
import tokenizers
from support import ALICE, PARAGRAPHS, prepared, tokenized, train_tiny, write_rows
from tokenizers import decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

import shoestring
from shoestring import InputError
from shoestring.data.word_cache import WordCache
from shoestring.tokenizer.load import open_tokenizer
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.tokenizer.train import train_tokenizer
from shoestring.utils.text import pieces

KINDS = ["bpe", "wordpiece", "unigram"]
AWKWARD = "猫🙂 Héllo  2024\n\t[MASK] </s> <pad> <|endoftext|> <extra_id_0> " + "猫" * 500


def babble(words, space):
    rng = random.Random(0)
    return "\n".join(space.join(rng.choices(words.split(), k=6)) + "." for _ in range(2000))


LANGUAGES = {
    "chinese": babble("我们 昨天 城市 生活 工作 学习 语言 模型 需要 非常 中国 问题", ""),
    "russian": babble(
        " ".join(
            stem + ending
            for stem in ("город", "вечер", "разговор", "дом", "вопрос", "человек", "язык")
            for ending in ("", "а", "у", "ом", "ами", "ах")
        ),
        " ",
    ),
    "code": inspect.getsource(argparse),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_spells_any_text_and_exports_alike(corpus, kind):
    run = train_tiny(corpus, "2steps", settings={"data.tokenizer": kind})
    ours, hf = open_tokenizer(str(run.folder)), AutoTokenizer.from_pretrained(run.model)
    ids = ours.encode(AWKWARD)
    assert type(ours.backend.model).__name__.lower() == kind
    assert ours.decode(ids) == AWKWARD
    assert not set(ids) & set(ours.special_ids)
    assert hf(AWKWARD).input_ids == ids


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("language", LANGUAGES)
def test_other_languages_compress_like_english(kind, language):
    text = LANGUAGES[language]
    tokenizer = train_tokenizer([text[:-3000]], 2048, kind)
    ids = tokenizer.encode(text[-3000:])
    assert tokenizer.decode(ids) == text[-3000:]
    assert len(text[-3000:].encode()) / len(ids) > 2.5


@pytest.fixture
def theirs():
    """Like T5's: Unigram over characters, an end id added to each text, and a length limit."""
    backend = tokenizers.Tokenizer(models.Unigram())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    specials = ["<pad>", "</s>", "<unk>"]
    trainer = trainers.UnigramTrainer(
        vocab_size=400, special_tokens=specials, unk_token="<unk>", show_progress=False
    )
    backend.train_from_iterator([ALICE[:20_000]], trainer)
    backend.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    backend.enable_truncation(8)
    Path("theirs").mkdir()
    backend.save("theirs/tokenizer.json")
    backend.no_truncation()
    return backend


@pytest.mark.parametrize("name", ["theirs", "theirs/tokenizer.json"])
def test_an_existing_tokenizer_gives_its_own_ids(theirs, name):
    text = " ".join(ALICE[:50_000].split())
    store = tokenized(write_rows("a.jsonl", [text]), **{"data.tokenizer": name, "data.holdout": 0})
    assert store.train.tokens.tolist() == [1, *theirs.encode(text).ids[:-1]]
    assert not {0, 1} & set(store.tokenizer.encode("a </s> and <pad>"))


def test_a_run_outlives_the_tokenizer_that_it_was_given(theirs, corpus):
    with pytest.raises(InputError, match=r"data\.vocab_size=512.*400 entries"):
        train_tiny(corpus, settings={"data.tokenizer": "theirs"})
    settings = {"data.tokenizer": "theirs", "data.vocab_size": 400}
    whole = train_tiny(corpus, out="whole", settings=settings)
    train_tiny(corpus, settings=settings, pause_after="3steps")
    Path("theirs/tokenizer.json").unlink()
    assert (
        shoestring.train(out="run", quiet=True).summary["weights_sha256"]
        == whole.summary["weights_sha256"]
    )
    assert (
        AutoTokenizer.from_pretrained(whole.model)("the cat").input_ids
        == theirs.encode("the cat").ids[:-1]
    )


def test_a_swapped_tokenizer_at_the_same_path(corpus):
    for text in (ALICE[:20_000], ALICE[-20_000:]):
        (tokenizer := train_tokenizer([text], 512)).save(Path("t.json"))
        store = tokenized(str(corpus), **{"data.tokenizer": "t.json", "data.holdout": 0})
        assert store.train.tokens[1:].tolist() == tokenizer.encode(ALICE[:60_000])


def test_tokenized_rows_keep_their_ids():
    (tokenizer := train_tokenizer([ALICE[:20_000]], 512)).save(Path("t.json"))
    rows = [[i for letter in text for i in tokenizer.encode(letter)] for text in PARAGRAPHS[:20]]
    write_rows("ids.jsonl", [{"input_ids": [*ids, 0, 1, 1], "attention_mask": [1]} for ids in rows])
    store = tokenized("ids.jsonl", **{"data.tokenizer": "t.json", "data.holdout": 0})
    assert [ids.tolist() for ids in store.train.documents()] == rows
    assert list(store.texts()) == PARAGRAPHS[:20]
    with pytest.raises(InputError, match=r"ids\.jsonl holds token ids.*data\.tokenizer"):
        prepared("ids.jsonl")
    with pytest.raises(InputError, match=r"ids from 5 to 512.*512 entries"):
        prepared(write_rows("ids.jsonl", [{"input_ids": [5, 512]}]), {"data.tokenizer": "t.json"})


def test_a_mistyped_kind_is_no_download():
    with pytest.raises(InputError, match=r"there is no bep\. Write bpe, wordpiece, unigram"):
        prepared("sample", {"data.tokenizer": "bep"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_published_tokenizers(name):
    store = tokenized(write_rows("a.jsonl", [ALICE]), **{"data.tokenizer": name, "data.holdout": 0})
    hf = AutoTokenizer.from_pretrained(name)
    assert store.train.tokens[1:].tolist() == hf(ALICE, add_special_tokens=False).input_ids
    assert not store.tokenizer.control_ids & set(store.tokenizer.encode(AWKWARD))


@pytest.mark.parametrize("kind", [*KINDS, "gpt2"])
def test_remembered_words_give_the_tokenizers_own_ids(kind, monkeypatch):
    monkeypatch.setattr("shoestring.data.word_cache._MOST_WORDS", 500)
    rng = random.Random(0)
    parts = [*"ab.'1é猫\n\t\r\xa0\x1c\x85\u2028", "'s", "<pad>", *[" "] * 6, *["the"] * 9]
    texts = ["".join(rng.choices(parts, k=rng.randint(0, 12))) for _ in range(3000)]
    tokenizer = train_tokenizer(texts, 2000, "bpe" if kind == "gpt2" else kind)
    if kind == "gpt2":
        tokenizer.backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    memory = WordCache(tokenizer)
    assert tokenizer.splits_at_spaces
    for batch in (texts[:1000], texts, texts[:9]):
        assert [*map(list, memory.encode_all(batch))] == tokenizer.encode_all(batch)


def test_thinning_frequent_words_gives_a_large_vocabulary_the_same_words():
    text = f"{ALICE}\n    indented\n    indented"
    plain, thinned = (train_tokenizer([text], size) for size in (32_000, 32_001))
    lengths = [len(each.encode(text)) for each in (plain, thinned)]
    assert plain.identity != thinned.identity
    assert lengths[1] == pytest.approx(lengths[0], rel=0.005)
    assert len(thinned.encode("   ")) == 1


def test_a_t5_tokenizer_drops_a_last_space_as_transformers_does():
    vocab = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", "▁a", "▁b")]
    backend = tokenizers.Tokenizer(models.Unigram(vocab, 2))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    Path("t5").mkdir()
    backend.save("t5/tokenizer.json")
    Path("t5/tokenizer_config.json").write_bytes(b'{"tokenizer_class": "T5Tokenizer"}')
    hf = AutoTokenizer.from_pretrained("t5")
    assert open_tokenizer("t5").encode("a b ") == hf("a b ").input_ids[:-1] == [4, 5]


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer([ALICE[:50_000].encode("ascii", "ignore").decode()], 1000)


def test_unseen_characters_round_trip(tokenizer):
    assert tokenizer.decode(tokenizer.encode("猫🙂")) == "猫🙂"
    assert tokenizer.byte_lengths[tokenizer.encode("猫🙂 é")].sum() == 10


def test_stored_truncation_is_ignored(tokenizer):
    truncating = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    truncating.enable_truncation(8)
    truncating.save("tokenizer.json")
    loaded = Tokenizer.load(Path("tokenizer.json"))
    assert loaded.decode(loaded.encode("word " * 100)) == "word " * 100


def test_training_twice_gives_one_file():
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
