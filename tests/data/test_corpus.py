"""From files to a prepared corpus."""

import hashlib
import json
import os
import pkgutil
import re
from collections import Counter
from pathlib import Path

import pytest
from support import (
    ALICE,
    PARAGRAPHS,
    prepared,
    texts,
    tokenized,
    train_tiny,
    write_rows,
)

import shoestring
from shoestring import InputError
from shoestring.data.token_store import TokenStore
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.tokenizer.train import train_tokenizer

SMALL = {"data.vocab_size": 512}


@pytest.mark.parametrize("name", ["rows.jsonl", "ROWS.JSONL.gz"])
def test_the_report_covers_every_document(name):
    write_rows(name, [{"text": text} for text in PARAGRAPHS])
    report = shoestring.prepare(name, "out", settings=SMALL)
    whole, tokenizer = "".join(PARAGRAPHS).encode(), TokenStore(Path("out")).tokenizer
    assert (report["documents"], report["bytes"]) == (200, len(whole))
    assert report["text_sha256"] == hashlib.sha256(whole).hexdigest()
    assert report["tokens"] == sum(map(len, tokenizer.encode_all(PARAGRAPHS)))


def test_rows_without_text_are_counted():
    write_rows("a.jsonl", [{"text": None}, {"id": 1}, {"text": ""}, {"text": "A real row."}])
    report = shoestring.prepare("a.jsonl", "out", settings=SMALL | {"data.holdout": 0})
    assert report["dropped"] == {"no_text": 2, "empty": 1}
    assert list(TokenStore(Path("out")).texts()) == ["A real row."]


def test_another_text_field():
    write_rows("a.jsonl", [{"id": 1, "title": "One", "summary": "Two"}])
    with pytest.raises(InputError, match=r"a\.jsonl.*title .*, summary.*data\.text_field"):
        shoestring.prepare("a.jsonl", "out")
    assert shoestring.prepare("a.jsonl", "out", settings={"data.text_field": "title"})["bytes"] == 3


def test_a_single_file_has_its_ending_held_out(corpus):
    store = tokenized(str(corpus))
    [train], [valid] = texts(store, store.train), texts(store, store.valid)
    assert train + valid == corpus.read_text(encoding="utf-8")
    assert 0.045 < len(valid) / 60_000 < 0.07


def test_short_documents_are_held_out_whole():
    rows = [f"Row number {index}." for index in range(500)]
    store = tokenized(write_rows("a.jsonl", [{"text": row} for row in rows]))
    train, valid = texts(store, store.train), texts(store, store.valid)
    assert sorted(train + valid) == sorted(rows)
    assert 24 <= len(valid) <= 27


def test_a_valid_file_inside_the_corpus_is_not_trained_on():
    Path("text").mkdir()
    Path("text/a.txt").write_text("apples", encoding="utf-8")
    Path("text/b.txt").write_text("bananas", encoding="utf-8")
    shoestring.prepare("text", "out", valid="text/b.txt")
    store = TokenStore(Path("out"))
    assert (texts(store, store.train), texts(store, store.valid)) == (["apples"], ["bananas"])


def test_a_run_inside_the_corpus_folder_is_not_text(corpus):
    Path("a.txt").write_bytes(corpus.read_bytes())
    assert train_tiny(".").summary == train_tiny(".").summary


def test_the_cache_is_reused(corpus, monkeypatch):
    first = tokenized(str(corpus))
    monkeypatch.delattr("shoestring.data.own_tokenizer.train_tokenizer")
    monkeypatch.delattr(Tokenizer, "encode_all")
    assert tokenized(str(corpus)).folder == first.folder


def test_an_edit_is_seen_at_equal_size_and_time():
    path = Path("a.txt")
    for word in ("cat ", "dog "):
        path.write_text(word * 50, encoding="utf-8")
        os.utime(path, (1e9, 1e9))
        assert "".join(tokenized("a.txt").texts()) == word * 50


def test_a_swapped_tokenizer_is_rebuilt_or_refused(corpus):
    other = train_tokenizer([ALICE[-20_000:]], 512)
    first = tokenized(str(corpus))
    assert tokenized(str(corpus), other).folder != first.folder
    other.save(first.folder / "tokenizer.json")
    assert tokenized(str(corpus)).tokenizer.identity == first.tokenizer.identity

    shoestring.prepare(corpus, "prepared", settings=SMALL)
    other.save(Path("prepared/tokenizer.json"))
    with pytest.raises(InputError, match=r"prepared is damaged.*tokenizer"):
        train_tiny("prepared")


@pytest.mark.parametrize("damaged", ["texts/*/text.bin", "tokens/*/train.bin"])
def test_a_cut_short_cache_is_rebuilt(corpus, damaged):
    expected = tokenized(str(corpus)).train.tokens.tolist()
    [path] = Path("cache").glob(damaged)
    os.truncate(path, 100)
    assert tokenized(str(corpus)).train.tokens.tolist() == expected
    assert path.stat().st_size > 100


@pytest.mark.parametrize(
    ("stage", "calls"),
    [("data.gathering.append_document", 130), ("tokenizer.tokenizer.Tokenizer.encode_all", 25)],
)
def test_a_killed_preparation_goes_on_where_it_was(monkeypatch, stage, calls):
    monkeypatch.setattr("shoestring.data.journal._NOTE_SECONDS", 0)
    monkeypatch.setattr("shoestring.data.tokenize._TASK_BYTES", 700)
    monkeypatch.setattr("shoestring.data.tokenize._PIECE", 200)
    names = [write_rows(f"{n}.jsonl", ["", *PARAGRAPHS[n::4]]) for n in range(4)]
    real, made = pkgutil.resolve_name(f"shoestring.{stage}"), []

    def counting(*arguments):
        made.append(arguments)
        if len(made) == limit:
            raise KeyboardInterrupt
        return real(*arguments)

    def attempt(cache):
        made.clear()
        return tokenized(names, **{"data.cache": cache}), len(made)

    monkeypatch.setattr(f"shoestring.{stage}", counting)
    limit = None
    whole, all_calls = attempt("other")
    with pytest.raises(KeyboardInterrupt):
        limit = calls
        attempt("cache")
    for path in Path("cache").glob("*/.*.partial/*.bin"):
        path.write_bytes(path.read_bytes() + b"half a wr")
    limit = None
    resumed, later_calls = attempt("cache")
    assert later_calls <= all_calls - calls / 2
    files = [{p.name: p.read_bytes() for p in s.folder.iterdir()} for s in (whole, resumed)]
    assert files[0] == files[1]


def test_huge_lines_lose_no_text():
    line, unbroken = "All work and no play. " * 950_000, "abcdefg猫" * 200_000
    Path("line.txt").write_text(line, encoding="utf-8")
    write_rows("unbroken.jsonl", [unbroken])
    assert "".join(prepared(["line.txt", "unbroken.jsonl"], SMALL)[1]) == line + unbroken


@pytest.mark.parametrize("count", [1, 3000])
def test_a_part_is_drawn_from_all_over(count):
    words = [f"w{index}é" for index in range(60_000)]
    step = len(words) // count
    write_rows("a.jsonl", [" ".join(words[i : i + step]) for i in range(0, len(words), step)])
    report, kept = prepared("a.jsonl", SMALL | {"data.max_bytes": 100_000})
    assert 95_000 < report["bytes"] < 101_000
    assert report["text_sha256"] == hashlib.sha256("".join(kept).encode()).hexdigest()
    assert report["documents"] + report["dropped"].get("beyond_budget", 0) == count
    numbers = [int(word[1:-1]) for word in " ".join(kept).split()]
    assert numbers == sorted(set(numbers))
    assert min(Counter(number // 6000 for number in numbers)[n] for n in range(10)) > 800


def test_a_short_run_prepares_little_of_a_huge_corpus(monkeypatch):
    monkeypatch.setattr("shoestring.planning.corpus._ALWAYS_TOKENIZED", 1000)
    monkeypatch.setattr("shoestring.data.raw_corpus._ALWAYS_READ", 1000)
    Path("shards").mkdir()
    for shard in range(200):
        write_rows(f"shards/{shard:03}.jsonl", [f"{shard} {text}" for text in PARAGRAPHS[:100]])
    report, kept = prepared("shards", budget="5000tokens")
    assert 5500 < report["tokens"] < 7200
    assert report["dropped"]["files_beyond_budget"] == 168
    assert {int(text.split()[0]) // 20 for text in kept} == set(range(10))
    run = train_tiny("shards", "5000tokens", pause_after="5steps")
    assert run.settings.data.max_bytes < 20_000
    monkeypatch.setattr("shoestring.planning.corpus._SPARE", 2.5)  # the run keeps its own text
    assert shoestring.train(out=run, quiet=True).summary["status"] == "finished"


@pytest.mark.parametrize("kind", ["long tokens", "short tokens", "mostly metadata", "mixture"])
def test_a_run_gets_a_little_more_text_than_it_reads(monkeypatch, kind):
    monkeypatch.setattr("shoestring.planning.corpus._ALWAYS_TOKENIZED", 1000)
    monkeypatch.setattr("shoestring.data.raw_corpus._ALWAYS_READ", 1000)
    long, short = ["incomprehensibilities " * 10] * 2000, PARAGRAPHS * 10
    train_tokenizer(long[:9], 512).save(Path("tokenizer.json"))
    extra = {"notes": "x" * 2000} if kind == "mostly metadata" else {}
    names = [write_rows("short.jsonl", [{"text": text} | extra for text in short])]
    settings = {"data.tokenizer": "tokenizer.json"}
    if kind == "long tokens":
        names = [write_rows("long.jsonl", long)]
    elif kind == "mixture":
        names.append(write_rows("long.jsonl", long))
        settings["data.weights"] = [1, 1]
    report, _ = prepared(names, settings, budget="8000tokens")
    if kind == "mixture":
        assert 1.05 < report["sources"]["long.jsonl"]["tokens"] / 4000 < 1.45
    else:
        assert 1.05 < report["tokens"] / 8000 < 1.45


def test_the_table_and_examples(cli, corpus):
    result = cli("prepare", corpus, "--out", "out", "--show", 2, "--set", "data.length=16")
    table, first, second = re.split(r"\n\nRow \d\n", result.out.removesuffix("\n"))
    assert all(word in table for word in ("Documents", "Tokens", "Bytes per token", "seen in"))
    assert first != second and first in ALICE and second in ALICE


def test_a_prepared_corpus_trains_like_its_text(corpus):
    shoestring.prepare(corpus, "prepared", settings=SMALL)
    raw, prepared = train_tiny(corpus, out="a").summary, train_tiny("prepared", out="b").summary
    assert (raw["weights_sha256"], raw["valid"]) == (prepared["weights_sha256"], prepared["valid"])
    with pytest.raises(InputError, match=r"data\.vocab_size=1024.*512 entries"):
        train_tiny("prepared", settings={"data.vocab_size": 1024})


ARRAYS = ["train.bin", "valid.bin", "train-offsets.bin", "valid-offsets.bin", "counts.bin"]


def overwrite_half(path, byte):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), byte))


def without_checksums(folder):
    manifest = json.loads(Path(folder, "corpus.json").read_bytes())
    manifest.pop("checksums", None)
    Path(folder, "corpus.json").write_text(json.dumps(manifest), encoding="utf-8")


@pytest.mark.parametrize(
    "name", ["texts/*/text.bin", "texts/*/ends.bin", *(f"tokens/*/{name}" for name in ARRAYS)]
)
def test_a_cache_damaged_at_equal_size_is_rebuilt(corpus, name):
    tokenized(str(corpus))
    [path] = Path("cache").glob(name)
    sound = path.read_bytes()
    overwrite_half(path, b"\x01")
    tokenized(str(corpus))
    assert path.read_bytes() == sound


def test_a_cached_tokenizer_that_still_parses_is_verified(corpus):
    first = tokenized(str(corpus)).tokenizer.identity
    [path] = Path("cache").glob("tokenizers/*/tokenizer.json")
    train_tokenizer([ALICE[-20_000:]], 512).save(path)
    assert tokenized(str(corpus)).tokenizer.identity == first


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("byte", [b"\x00", b"\xff"])
def test_a_damaged_prepared_corpus_is_refused_and_can_be_prepared_again(
    corpus, has_checksums, byte
):
    report = shoestring.prepare(corpus, "prepared", settings=SMALL)
    for name in ARRAYS:
        if not has_checksums:
            without_checksums("prepared")
        sound = Path("prepared", name).read_bytes()
        overwrite_half(Path("prepared", name), byte)
        with pytest.raises(InputError, match=rf"prepared is damaged.*{name}"):
            train_tiny("prepared")
        assert shoestring.prepare(corpus, "prepared", settings=SMALL) == report
        assert Path("prepared", name).read_bytes() == sound


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
def test_a_sound_corpus_without_checksums_is_left_as_it_is(corpus, kind):
    names = [corpus, write_rows("a.jsonl", ["猫 <pad> <|endoftext|>\0\r", *PARAGRAPHS] * 2)]
    settings = SMALL | {"data.tokenizer": kind, "data.weights": [1, 2], "data.holdout": 0.4}
    report = shoestring.prepare(names, "prepared", settings=settings)
    without_checksums("prepared")
    assert shoestring.prepare(names, "prepared", settings=settings) == report
    assert TokenStore(Path("prepared")).manifest["checksums"] == {}


def test_a_large_store_is_read_again_only_once_it_is_touched(corpus, monkeypatch):
    monkeypatch.setattr("shoestring.data.cache._ALWAYS_VERIFIED", 0)
    shoestring.prepare(corpus, "prepared", settings=SMALL)
    with monkeypatch.context() as patch:
        patch.delattr("shoestring.data.token_store.crc32")
        TokenStore(Path("prepared"))
    before = (path := Path("prepared/train.bin")).stat()
    overwrite_half(path, b"\x00")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match="damaged"):
        TokenStore(Path("prepared"))


@pytest.mark.parametrize("damage", ["cut short", "emptied", "deleted"])
def test_a_damaged_manifest_is_refused_and_can_be_prepared_again(corpus, damage):
    report = shoestring.prepare(corpus, "prepared", settings=SMALL)
    manifest = Path("prepared/corpus.json")
    sound = manifest.read_bytes()
    if damage == "deleted":
        manifest.unlink()
    else:
        manifest.write_bytes(sound[:100] if damage == "cut short" else b"{}")
    for names in ("prepared", ["prepared", corpus]):
        with pytest.raises(
            InputError, match=r"prepared is damaged: corpus\.json.*Prepare it again"
        ):
            train_tiny(names)
    with pytest.raises(InputError, match="not those of this text"):
        shoestring.prepare(write_rows("other.jsonl", PARAGRAPHS), "prepared", settings=SMALL)
    assert shoestring.prepare(corpus, "prepared", settings=SMALL) == report
    assert manifest.read_bytes() == sound


def test_a_corpus_from_a_newer_release_is_not_repaired(corpus):
    shoestring.prepare(corpus, "prepared", settings=SMALL)
    Path("prepared/corpus.json").write_bytes(b'{"version": 99}')
    with pytest.raises(InputError, match="Upgrade shoestring"):
        shoestring.prepare(corpus, "prepared", settings=SMALL)
