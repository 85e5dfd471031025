"""Preparing text on several cores gives the same files, and leaves no process behind."""

import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import ALICE, PARAGRAPHS, tokenized, write_rows

from shoestring import InputError, ShoestringError
from shoestring.data import gathering
from shoestring.data.workers import Workers
from shoestring.tokenizer.train import train_tokenizer
from shoestring.utils.cores import usable_cores

SCRIPT = """
import sys, shoestring
from shoestring.data import workers
workers._BYTES_PER_WORKER, workers.usable_cores = 1000, lambda: 2
real = workers.Workers.close
def close(self):
    print(len(self), *self.map(eval, ["'torch' in __import__('sys').modules"] * 4))
    real(self)
workers.Workers.close = close
shoestring.prepare(sys.argv[1], "out", settings={"data.tokenizer": "tokenizer.json"})
print("torch" in sys.modules)
"""
BUSY = """
import time
from shoestring.data import workers
workers.usable_cores = lambda: 2
pool = workers.Workers()
pool.start(1e9)
print(*pool.map(abs, [1, 2]), flush=True)
[*pool.map(time.sleep, [600, 600])]
"""


@pytest.fixture
def cores(monkeypatch):
    """Sets their number, and lets a tiny corpus use them."""
    monkeypatch.setattr("shoestring.data.workers._BYTES_PER_WORKER", 100)
    monkeypatch.setattr("shoestring.data.gathering._GROUP_BYTES", 8000)
    monkeypatch.setattr("shoestring.data.tokenize._TASK_BYTES", 3000)
    monkeypatch.setattr("shoestring.data.overlap._TASK_CHUNKS", 1)
    monkeypatch.setattr("shoestring.data.overlap._CHUNK", 5000)
    return lambda count: monkeypatch.setattr("shoestring.data.workers.usable_cores", lambda: count)


def stored(cache):
    files = (path for path in Path(cache).rglob("*") if path.is_file())
    return {path.relative_to(cache): path.read_bytes() for path in files}


@pytest.mark.parametrize("is_sampled", [False, True])
def test_the_cores_change_no_file_even_after_a_kill(cores, monkeypatch, is_sampled):
    tokenizer = train_tokenizer([ALICE[:20_000]], 512)
    tokenizer.save(Path("tokenizer.json"))
    for name in "ab":
        Path(name).mkdir()
    for n in range(8):
        rows = [{"body": text} for text in ["", None, 7, "Short.", *PARAGRAPHS[n::5]]]
        write_rows(f"a/{n}.jsonl.gz", rows)
        write_rows(f"b/{n}.jsonl", [{"input_ids": [*range(20 + n, 300)]}] * 3)
    Path("b/book.txt").write_text(ALICE[:40_000], encoding="utf-8")
    settings = {"data.tokenizer": "tokenizer.json", "data.weights": [1, 1]}
    if is_sampled:
        monkeypatch.setattr("shoestring.data.raw_corpus._ALWAYS_READ", 1000)
        settings |= {"data.max_bytes": 25_000, "clean.max_tokens_per_character": 0.9}

    def prepare(cache):
        return tokenized(["a", "b"], **settings, **{"data.cache": cache})

    others = psutil.Process().children()
    cores(1)
    assert prepare("one").manifest["valid_overlap"] > 0 or is_sampled
    cores(2)
    real, calls = gathering.append_store, []

    def interrupted(*arguments):
        calls.append(real(*arguments))
        if len(calls) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(gathering, "append_store", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prepare("two")
    assert psutil.Process().children() == others
    prepare("two")
    assert psutil.Process().children() == others
    assert len(calls) > 3 and stored("two") == stored("one")


def test_the_first_bad_file_is_the_one_reported(cores):
    cores(2)
    names = [write_rows(f"{n}.jsonl", [{"text": 7}] * 900 if n else PARAGRAPHS) for n in range(3)]
    with pytest.raises(InputError, match=r"1\.jsonl, line 1"):
        tokenized(names)


def test_a_script_needs_no_guard_and_nothing_imports_torch(corpus):
    train_tokenizer([ALICE[:20_000]], 512).save(Path("tokenizer.json"))
    Path("scripts").mkdir()
    Path("scripts/mine.py").write_text(SCRIPT, encoding="utf-8")
    Path("pickle.py").write_text("raise SystemExit('not the library')", encoding="utf-8")
    output = subprocess.check_output([sys.executable, "scripts/mine.py", corpus], text=True)
    assert output.split() == ["2", *["False"] * 5]


def test_busy_workers_end_with_a_parent_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline().split() == [b"1", b"2"]
        workers = psutil.Process(parent.pid).children()
        parent.kill()

    def is_alive(worker):
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(is_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert len(workers) == 2 and not any(map(is_alive, workers))


def test_a_worker_that_dies_is_an_error_and_not_a_wait(cores):
    cores(2)
    workers = Workers()
    workers.start(1000)
    with pytest.raises(ShoestringError, match="status 7"), workers.closed_on_error():
        [*workers.map(os._exit, [7])]


def test_a_small_corpus_starts_no_process(corpus, monkeypatch):
    monkeypatch.delattr("shoestring.data.workers._Worker")
    tokenized([str(corpus), write_rows("a.jsonl", PARAGRAPHS)])


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_a_containers_quota_limits_the_cores(monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    Path("cpu").mkdir()
    for name, content in files.items():
        Path(name).write_text(content + "\n", encoding="utf-8")
    assert usable_cores(Path()) == expected


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
def test_a_workers_tokenizer_gives_the_same_ids(kind):
    tokenizer, texts = train_tokenizer([ALICE[:10_000]], 512, kind), ["<pad> 猫", *PARAGRAPHS]
    assert pickle.loads(pickle.dumps(tokenizer)).encode_all(texts) == tokenizer.encode_all(texts)
