"""Mounted, full and read-only disks: real ones, in a mount namespace of the test's own.

A scenario is a list of steps: a string is a shell line, and a list is a shoestring command. One
process plays them all, each in its own folder, since starting it takes longer than they do.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from support import TINY, flags

UNSHARE = ["unshare", "--map-root-user", "--mount"]
PLAYER = """
import contextlib, io, json, os, subprocess, sys
from shoestring.cli.program import run

def play(step):
    if isinstance(step, str):
        subprocess.run(step, shell=True, check=True)
        return []
    with contextlib.redirect_stderr(io.StringIO()) as said:
        return [(run(step), said.getvalue())]

results = {}
for name, steps in json.loads(sys.argv[1]).items():
    os.mkdir(name)
    with contextlib.chdir(name):
        results[name] = [ending for step in steps for ending in play(step)]
print(json.dumps(results))
"""


class Outcome(NamedTuple):
    """A scenario's folder, and the exit status and messages of each of its commands."""

    folder: Path
    statuses: list[int]
    messages: list[str]


def disk(folder, size):
    return f"mkdir -p {folder} && mount -t tmpfs -o size={size} none {folder}"


def resize(folder, size):
    return f"mount -o remount,size={size} none {folder}"


def read_only(folder):
    return f"mount --bind {folder} {folder} && mount -o remount,bind,ro {folder}"


def require_empty(folder):
    return f'test -z "$(ls -A {folder})"'


def list_writers(run, corpus):
    """Return commands that lack only the folder to write."""
    return [["export", run], ["export", "--format", "gguf", run], ["prepare", corpus, "--out"]]


def write_to_volumes(run, corpus):
    steps = ["mkdir -p root/0 root/1 root/2", read_only("root")]
    for n, words in enumerate(list_writers(run, corpus)):
        steps += [disk(f"root/{n}", "8m"), f"mkdir root/{n}/lost+found", [*words, f"root/{n}"]]
    return [*steps, "cp -r root copy"]


def fill_disks_and_retry(run, corpus):
    steps = []
    for n, words in enumerate(list_writers(run, corpus)):
        folder = f"disk{n}"
        command = [*words, folder]
        steps += [disk(folder, "56k"), command, require_empty(folder)]
        steps += [resize(folder, "8m"), command]
    return steps


def use_a_read_only_cache(corpus):
    cache = ["--set", "data.cache=cache"]
    train = ["train", corpus, "--budget", "6steps", "--out", "run", *flags(TINY), *cache]
    evaluate = ["evaluate", "run", corpus, *cache]
    evaluate_new_text = ["evaluate", "run", "sample", *cache]
    fill_cache = [[*train, "--pause-after", "3steps"], evaluate]
    return [*fill_cache, read_only("cache"), train, evaluate, evaluate_new_text]


def fill_the_cache(corpus):
    steps = [disk("small", "16k")]
    for size in ("16k", "80k", "8m"):
        steps.append(resize("small", size))
        steps.append(["prepare", corpus, "--out", "out", "--set", "data.cache=small"])
    return steps


def overfill_with_one_file(run):
    report = ["report", run, "--out", "small/page.html"]
    return [disk("small", "4k"), report, require_empty("small")]


@pytest.fixture(scope="module")
def outcomes(trained, corpus, tmp_path_factory):
    home = tmp_path_factory.mktemp("disks")
    probe = [*UNSHARE, "mount", "-t", "tmpfs", "none", home]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs mount namespaces")
    scenarios = {
        "volumes": write_to_volumes(trained.folder, corpus),
        "full-disks": fill_disks_and_retry(trained.folder, corpus),
        "read-only-cache": use_a_read_only_cache(corpus),
        "full-cache": fill_the_cache(corpus),
        "one-file": overfill_with_one_file(trained.folder),
    }
    command = [*UNSHARE, sys.executable, "-c", PLAYER, json.dumps(scenarios, default=str)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=home)
    assert not done.returncode, done.stderr
    return {
        name: Outcome(home / name, [status for status, _ in endings], [said for _, said in endings])
        for name, endings in json.loads(done.stdout.splitlines()[-1]).items()
    }


def test_a_volume_in_a_read_only_parent_can_be_written(outcomes):
    folder, statuses, messages = outcomes["volumes"]
    assert statuses == [0, 0, 0], messages
    for name in ("0/model.safetensors", "1/model.gguf", "2/train.bin"):
        assert (folder / "copy" / name).stat().st_size
    assert not list(folder.glob("copy/*/.*"))


def test_a_full_disk_is_named_and_does_not_block_the_retry(outcomes):
    _, statuses, messages = outcomes["full-disks"]
    assert statuses == [1, 0] * 3, messages
    for n, said in enumerate(messages[::2]):
        assert f"disk{n}" in said and ".partial" not in said
    assert "Make room" in messages[2] and "Make room" in messages[4]


def test_a_complete_read_only_cache_serves(outcomes):
    folder, statuses, messages = outcomes["read-only-cache"]
    assert statuses[2:] == [0, 0, 2], messages
    assert json.loads((folder / "run/summary.json").read_bytes())["status"] == "finished"
    assert "data.cache" in messages[4]


def test_a_full_cache_names_the_place_and_the_remedy(outcomes):
    _, statuses, messages = outcomes["full-cache"]
    assert statuses == [1, 1, 0], messages
    for said in messages[:2]:
        assert "Cannot write small/" in said and "data.cache" in said


def test_a_file_that_does_not_fit_is_named_and_leaves_nothing(outcomes):
    _, statuses, [said] = outcomes["one-file"]
    assert statuses == [1]
    assert "Cannot write small/page.html: No space" in said
