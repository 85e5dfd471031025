import gc
import json
import os
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from support import ALICE, ROOT, TINY

import shoestring
from shoestring.cli.program import run
from shoestring.distributed.device import Hardware
from shoestring.inference import generate

# Tests run side by side, and their models are too small to gain from threads.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or it tries each instruction set in a new process
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT / "tests/startup"), os.environ.get("PYTHONPATH")])
)
torch.set_num_threads(1)
gc.set_threshold(100_000)  # as the command line has it
generate.SAMPLE_TOKENS = 8  # or the closing sample would take a third of every tiny run


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all of torch and transformers


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _time_each_device_once():
    """Every run that shows its progress times the device first, which outlasts a tiny run."""
    measure = Hardware.peak_flops
    known = {}

    def remember(hardware):
        key = (str(hardware.device), hardware.dtype)
        if key not in known:
            known[key] = measure(hardware)
        return known[key]

    with patch.object(Hardware, "peak_flops", remember):
        yield


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "alice.txt"
    path.write_text(ALICE[:60_000], encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory, _private_cache):
    out = tmp_path_factory.mktemp("trained") / "run"
    return shoestring.train(corpus, "60steps", out=out, settings=TINY, quiet=True)


@pytest.fixture
def scoring_copies(monkeypatch):
    """Let a run score rows that it learns, for tests of whether a model can fit them at all."""
    monkeypatch.setattr("shoestring.tables.splitting._drop_copies", lambda _, valid, *__: valid)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def call(*words):
        capsys.readouterr()
        status = run([str(word) for word in words])
        return Result(status, *capsys.readouterr())

    return call
