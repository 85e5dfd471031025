"""Mounted, full and read-only disks: real ones, in a mount namespace of the test's own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import TINY, flags

UNSHARE = ["unshare", "--map-root-user", "--mount"]
SHELL = """
import contextlib, io, json, subprocess, sys
from shoestring.cli.program import run

results = []
for step in json.loads(sys.argv[1]):
    if isinstance(step, str):
        subprocess.run(step, shell=True, check=True)
        continue
    with contextlib.redirect_stderr(io.StringIO()) as said:
        results.append((run(step), said.getvalue()))
print(json.dumps(results))
"""


@pytest.fixture
def mounting():
    """Takes shell lines and our own commands, and gives the status and messages of the latter."""
    probe = [*UNSHARE, "mount", "-t", "tmpfs", "none", "."]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs mount namespaces")

    def carry_out(*steps):
        command = [*UNSHARE, sys.executable, "-c", SHELL, json.dumps(steps, default=str)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return carry_out


def disk(folder, size):
    return f"mkdir -p {folder} && mount -t tmpfs -o size={size} none {folder}"


def resize(folder, size):
    return f"mount -o remount,size={size} none {folder}"


def read_only(folder):
    return f"mount --bind {folder} {folder} && mount -o remount,bind,ro {folder}"


@pytest.fixture
def writers(trained, corpus):
    """Commands that lack only their folder."""
    return [
        ["export", trained.folder],
        ["export", "--format", "gguf", trained.folder],
        ["prepare", corpus, "--out"],
    ]


def test_a_volume_in_a_read_only_parent_can_be_written(mounting, writers):
    steps = ["mkdir -p root/0 root/1 root/2", read_only("root")]
    for n, words in enumerate(writers):
        steps += [disk(f"root/{n}", "8m"), f"mkdir root/{n}/lost+found", [*words, f"root/{n}"]]
    results = mounting(*steps, "cp -r root copy")
    assert [status for status, _ in results] == [0, 0, 0], results
    for name in ("0/model.safetensors", "1/model.gguf", "2/train.bin"):
        assert Path("copy", name).stat().st_size
    assert not list(Path("copy").glob("*/.*"))


def test_a_full_disk_is_named_and_does_not_block_the_retry(mounting, writers):
    steps = []
    for n, words in enumerate(writers):
        command, is_empty = [*words, f"disk{n}"], f'test -z "$(ls -A disk{n})"'
        steps += [disk(f"disk{n}", "56k"), command, is_empty, resize(f"disk{n}", "8m"), command]
    results = mounting(*steps)
    assert [status for status, _ in results] == [1, 0] * 3, results
    for n, (_, said) in enumerate(results[::2]):
        assert f"disk{n}" in said and ".partial" not in said
    assert "Make room" in results[2][1] and "Make room" in results[4][1]


def test_a_complete_read_only_cache_serves(mounting, corpus):
    cache = ["--set", "data.cache=cache"]
    train = ["train", corpus, "--budget", "6steps", "--out", "run", *flags(TINY), *cache]
    results = mounting(
        [*train, "--pause-after", "3steps"],
        evaluate := ["evaluate", "run", corpus, *cache],
        read_only("cache"),
        train,
        evaluate,
        ["evaluate", "run", "sample", *cache],
    )
    assert [status for status, _ in results[2:]] == [0, 0, 2], results
    assert json.loads(Path("run/summary.json").read_bytes())["status"] == "finished"
    assert "data.cache" in results[4][1]


def test_a_full_cache_names_the_place_and_the_remedy(mounting, corpus):
    command = ["prepare", corpus, "--out", "out", "--set", "data.cache=small"]
    steps = [step for size in ("16k", "80k", "8m") for step in (resize("small", size), command)]
    *failures, last = mounting(disk("small", "16k"), *steps)
    for status, said in failures:
        assert status == 1 and "Cannot write small/" in said and "data.cache" in said
    assert last[0] == 0


def test_a_file_that_does_not_fit_is_named_and_leaves_nothing(mounting, trained):
    report = ["report", trained.folder, "--out", "small/page.html"]
    [(status, said)] = mounting(disk("small", "4k"), report, 'test -z "$(ls -A small)"')
    assert status == 1 and "Cannot write small/page.html: No space" in said
