"""Streamed datasets: local folders, and a stand-in for the Hub on this machine."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import pytest
from support import PARAGRAPHS, prepared, python, tokenized, write_rows

from shoestring.data.corpus import open_corpus
from shoestring.data.token_store import TokenStore
from shoestring.settings.keys import build

IMPATIENT = """
import time, datasets
from shoestring.cli.app import main

time.sleep = lambda _: None  # the clients wait between attempts, for minutes in all
datasets.config.USE_PARQUET_EXPORT = False  # which asks another host
main()
"""


@pytest.fixture(autouse=True)
def _private_datasets(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def write_shards(sizes):
    Path("set").mkdir()
    shards = [[f"Shard {n:03}, row {row:03}." for row in range(k)] for n, k in enumerate(sizes)]
    for number, rows in enumerate(shards):
        write_rows(f"set/train-{number:03}.jsonl", rows)
    return [row for rows in shards for row in rows]


@pytest.mark.parametrize("sizes", [[2] * 70, [90, 1, 1, 1]])
def test_a_dataset_is_read_whole_if_the_budget_needs_it(monkeypatch, sizes):
    monkeypatch.setattr("shoestring.data.raw_corpus._ALWAYS_READ", 1000)
    rows = write_shards(sizes)
    report, kept = prepared("hf:set", {"data.max_bytes": len("".join(rows))})
    assert sorted(kept) == rows and not report["dropped"]


def test_what_is_left_of_a_dataset_is_counted_and_said(monkeypatch, caplog):
    monkeypatch.setattr("shoestring.data.raw_corpus._ALWAYS_READ", 1000)
    write_shards([4] * 70)
    dropped = tokenized("hf:set", **{"data.max_bytes": 1000}).manifest["dropped"]
    assert (dropped["shards_beyond_budget"], dropped["shards_cut_by_budget"]) == (6, 64)
    assert "of 70 shards, 6 unread and 64 cut short" in caplog.text


def test_a_run_that_began_on_a_short_sample_keeps_it():
    rows = write_shards([1] * 70)
    corpus = open_corpus(build({"corpus": "hf:set", "data.holdout": 0}), sample_only=True)
    corpus.read(2**24)
    assert list(corpus.tokenize(512).texts()) == [rows[n * 70 // 64] for n in range(64)]


class Hub(ThreadingHTTPServer):
    """Serves one dataset, us/set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.failing, self.fetched = {}, None, []

    def publish(self, shards):
        self.files = {
            f"train-{n}.jsonl": "".join(json.dumps({"text": row}) + "\n" for row in rows).encode()
            for n, rows in enumerate(shards)
        }
        self.commit = hashlib.sha1(repr(shards).encode()).hexdigest()

    def run(self, *words):
        self.fetched.clear()
        return python(
            "-c",
            *words,
            HF_ENDPOINT=f"http://127.0.0.1:{self.server_port}",
            HF_HOME=str(Path("hf").absolute()),
            XDG_CACHE_HOME=str(Path("cache").absolute()),
            HF_UPDATE_DOWNLOAD_COUNTS="0",
            HF_HUB_DISABLE_TELEMETRY="1",
            HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
            NO_PROXY="127.0.0.1",
            USE_TORCH="0",
        )

    def prepare(self, out, name="hf:us/set"):
        return self.run(IMPATIENT, "prepare", name, "--out", out, "--set", "data.holdout=0")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        name = path.rpartition("/")[2]
        listing = [
            {"type": "file", "path": file, "size": len(content), "oid": hub.commit}
            for file, content in hub.files.items()
        ]
        if re.fullmatch(r"/api/datasets/us/set(/revision/\w+)?", path):
            self.answer({"id": "us/set", "sha": hub.commit})
        elif re.fullmatch(r"/api/datasets/us/set/tree/\w+", path):
            self.answer(listing)
        elif path.startswith("/api/datasets/us/set/paths-info/"):
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.answer([file for file in listing if file["path"] in asked["paths"]])
        elif "/us/set/" not in path:
            self.answer(b"", 404, "RepoNotFound")
        elif name not in hub.files:
            self.answer(b"", 404, "EntryNotFound")
        elif name != hub.failing:  # else the connection closes without an answer
            hub.fetched.append(name)
            first, last = re.findall(r"\d+", self.headers.get("Range", "0-999999999"))
            self.answer(hub.files[name][int(first) : int(last) + 1])

    do_HEAD = do_POST = do_GET

    def answer(self, content, status=200, error=""):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def documents(folder):
    return list(TokenStore(Path(folder)).texts())


def test_a_new_revision_is_read_and_the_last_one_serves_offline(hub):
    for out, rows in (("old", PARAGRAPHS[:9]), ("new", PARAGRAPHS[9:20])):
        hub.publish([rows])
        assert hub.prepare(out).returncode == 0
        assert documents(out) == rows
    mistyped = hub.prepare("none", "hf:us/sett")
    assert mistyped.returncode == 2 and "Check the name" in mistyped.stderr
    hub.shutdown()
    hub.server_close()
    assert "Cannot ask the Hub" in hub.prepare("offline").stderr
    assert documents("offline") == rows
    asking = "from shoestring.readers.hub_datasets import revisions as r; print(r({}))"
    answer = hub.run(asking.format(["hf:us/set", "hf:new", "sample"])).stdout
    assert answer.strip() == str({"hf:us/set": hub.commit})


def test_a_stream_goes_on_after_a_network_error(hub):
    shards = [[f"Shard {n}, row {row}." for row in range(120)] for n in range(5)]
    hub.publish(shards)
    hub.failing = "train-3.jsonl"
    failed = hub.prepare("out")
    assert failed.returncode == 1, failed.stderr
    assert "disconnected" in failed.stderr.splitlines()[-1].lower()
    assert "Check the name" not in failed.stderr
    hub.failing = None
    assert hub.prepare("out").returncode == 0
    assert not {"train-1.jsonl", "train-2.jsonl"} & set(hub.fetched)
    assert documents("out") == [row for rows in shards for row in rows]
