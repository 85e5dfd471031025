"""The package as users get it: outside the checkout, with nothing but what it asks for."""

import json
import os
import re
import subprocess
import tomllib
import venv
from pathlib import Path

import openpyxl
import pytest
import zstandard
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from support import PARAGRAPHS, ROOT, TINY, flags, python, write_rows

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
CONSTRAINTS = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
PINS = [Requirement(line) for line in CONSTRAINTS if not line.startswith("#")]
# Every test keeps the tested torch, because each other build is gigabytes to download.
[TORCH] = [str(pin) for pin in PINS if pin.name == "torch"]
QUICKLY = ["--budget", "5steps", *flags(TINY)]

# The environment's own pyarrow writes the table, since an old one may not read a new one's.
WRITE_FILES = """
import pathlib, sys
import pyarrow, pyarrow.parquet
text = pathlib.Path(sys.argv[1]).read_text("utf-8")
pathlib.Path("texts/table").mkdir(parents=True)
table = pyarrow.table({"text": text.split("\\n\\n")})
pyarrow.parquet.write_table(table, "texts/table/train.parquet")
pathlib.Path("texts/old.txt").write_bytes(text.lower().encode("cp1252", "ignore"))
"""

# It gives each command's exit status and errors. One process saves importing torch for each.
RUN_COMMANDS = """
import contextlib, io, json, sys, traceback
from shoestring.cli.program import run
endings = []
for words in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            status = run(words)
        except Exception:
            status = 1
            traceback.print_exc()
        endings.append([status, sys.stderr.getvalue()])
print(json.dumps(endings))
"""


class Environment:
    """A new virtual environment, which sees none of the packages that run the tests."""

    def __init__(self, folder):
        builder = venv.EnvBuilder()
        builder.create(folder)
        paths = builder.ensure_directories(folder)
        self.python = paths.env_exe
        self.script = Path(paths.bin_path, "shoestring")
        self.install(TORCH)

    def install(self, *words):
        done = python("-m", "pip", "--python", self.python, "install", *words)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]

    def run(self, *words):
        variables = {"PYTHONPATH": "", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        command = list(map(str, words))
        done = subprocess.run(
            command, capture_output=True, encoding="utf-8", env=os.environ | variables
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        return done.stdout

    def attempt(self, *commands):
        listed = json.dumps([list(map(str, words)) for words in commands])
        return json.loads(self.run(self.python, "-c", RUN_COMMANDS, listed).splitlines()[-1])

    def carry_out(self, *commands):
        failures = [said for status, said in self.attempt(*commands) if status]
        assert not failures, "\n".join(failures)


def write_examples():
    """Write a small file for each kind of fine-tuning and of document."""
    texts = [" ".join(paragraph.split()[:8]) for paragraph in PARAGRAPHS[:60]]
    labels = ["yes", "no"] * 30
    pairs = list(zip(texts, labels, strict=True))
    write_rows("rows.jsonl", [{"text": text, "label": label} for text, label in pairs])
    write_rows(
        "tags.jsonl", [{"tokens": ["Alice", text], "tags": ["B-PER", "O"]} for text in texts]
    )
    chats = [
        {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": label}]}
        for text, label in pairs
    ]
    write_rows("chats.jsonl", chats)
    Path("page.html").write_text("".join(f"<p>{text}</p>" for text in PARAGRAPHS), encoding="utf-8")
    book = openpyxl.Workbook()
    for text in ["text", *PARAGRAPHS]:
        book.active.append([text])
    book.save("sheet.xlsx")


def finetuning(model, task, data, *more):
    return ["finetune", model, "--task", task, "--data", data, "--budget", "2steps", *more]


def test_the_constraints_hold_exact_versions_and_no_addresses():
    for pin in PINS:
        assert re.fullmatch(r"==[\w.]+", str(pin.specifier)), pin
    assert not any("://" in line for line in CONSTRAINTS)


def test_the_constraints_pin_every_requirement_within_its_bounds():
    """If this fails after a change to pyproject.toml, run .ci/pin."""
    for listed in (PROJECT["dependencies"], *EXTRAS.values()):
        for wanted in map(Requirement, listed):
            if wanted.name == "shoestring":
                continue
            pins = [pin for pin in PINS if pin.name == canonicalize_name(wanted.name)]
            assert pins, wanted
            for pin in pins:
                assert Version(str(pin.specifier).removeprefix("==")) in wanted.specifier


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    assert python("-m", "pip", "wheel", "--no-deps", "-w", folder, ROOT).returncode == 0
    [wheel] = folder.iterdir()
    environment = Environment(folder / "env")
    environment.install("--upgrade-strategy", "eager", "--upgrade", wheel, TORCH)
    return environment


@pytest.fixture
def from_git(tmp_path):
    """It holds the last commit, without the changes since."""
    environment = Environment(tmp_path / "env")
    environment.install("--upgrade-strategy", "eager", "--upgrade", f"git+{ROOT.as_uri()}", TORCH)
    return environment


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["from_wheel", "from_git"])
def test_a_plain_install_with_the_newest_dependencies_trains(origin, request):
    plain = request.getfixturevalue(origin)
    home = Path(
        plain.run(plain.python, "-c", "import shoestring; print(*shoestring.__path__)").strip()
    )
    assert not home.is_relative_to(ROOT)
    assert (home / "data/sample/CREDITS").is_file()
    said = plain.run(plain.script, "train", "sample", "--budget", "5steps", "--json")
    assert json.loads(said)["status"] == "finished"


def check_the_core(environment, corpus):
    """Run what needs no extra. It leaves the models gpt, encoder, seq2seq and sampling."""
    environment.run(environment.python, "-c", WRITE_FILES, corpus)
    Path("texts/packed.txt.zst").write_bytes(zstandard.compress(corpus.read_bytes().upper()))
    write_examples()
    environment.carry_out(
        ["train", "texts", *QUICKLY, "--out", "gpt", "--set", "data.length=64"],
        ["train", "texts", *QUICKLY, "--recipe", "encoder", "--out", "encoder"],
        ["train", "texts", *QUICKLY, "--recipe", "seq2seq", "--out", "seq2seq"],
        ["train", corpus, "--budget", "2steps", "--from", "gpt", "--out", "continued"],
        ["plan", corpus, "--budget", "100steps"],
        ["prepare", corpus, "--out", "prepared"],
        ["evaluate", "gpt/model", corpus],
        ["generate", "gpt", "Alice"],
        ["embed", "encoder", "rows.jsonl", "--out", "vectors.npy"],
        ["embed", "sentence-transformers/all-MiniLM-L6-v2", "rows.jsonl", "--out", "published.npy"],
        ["export", "gpt", "sampling"],
    )
    # Only a recent gguf can write sampling settings.
    Path("sampling/generation_config.json").write_text('{"do_sample": true}', encoding="utf-8")


def commands_by_extra(corpus):
    """List commands on the runs of `check_the_core`, each with the extra that it needs."""
    variants = ["--variant", "muon:", "--variant", "lion:optimizer.name=lion"]
    continuing = ["train", corpus, "--budget", "2steps", "--from", "gpt"]
    stock = ["--set", "model.implementation=transformers"]
    return [
        ("transformers", [*continuing, *stock, "--out", "stock"]),
        ("transformers", finetuning("gpt", "chat", "chats.jsonl")),
        ("lora", [*continuing, "--set", "lora.rank=2", "--out", "adapted"]),
        ("documents", ["prepare", "page.html", "--out", "converted"]),
        ("documents", ["prepare", "sheet.xlsx", "--out", "cells"]),
        ("datasets", ["prepare", "hf:texts/table", "--out", "streamed"]),
        ("finetune", finetuning("encoder", "classify", "rows.jsonl")),
        ("finetune", finetuning("encoder", "tag", "tags.jsonl")),
        ("finetune", finetuning("seq2seq", "seq2seq", "rows.jsonl")),
        ("study", ["compare", corpus, *QUICKLY, "--seeds", 2, *variants, "--out", "study"]),
        ("study", ["report", "gpt"]),
        ("gguf", ["export", "sampling", "gguf", "--format", "gguf"]),
        (
            "tensorboard",
            ["train", corpus, *QUICKLY, "--set", "log.tensorboard=true", "--out", "tb"],
        ),
        ("wandb", ["train", corpus, *QUICKLY, "--set", "log.wandb=true", "--out", "wb"]),
    ]


@pytest.mark.slow
def test_a_plain_install_runs_the_core_and_names_the_extra_for_the_rest(from_wheel, corpus):
    check_the_core(from_wheel, corpus)
    extras, commands = zip(*commands_by_extra(corpus), strict=True)
    assert set(extras) == EXTRAS.keys() - {"all", "dev"}
    endings = from_wheel.attempt(*commands)
    wrong = [
        f"{extra}: {said}"
        for extra, (status, said) in zip(extras, endings, strict=True)
        if status != 2 or f"'{extra}' extra: pip install" not in said or "Traceback" in said
    ]
    assert not wrong, "\n".join(wrong)


def lowest(requirements):
    pins = [TORCH]
    for each in map(Requirement, requirements):
        if each.name not in ("torch", "shoestring"):
            [bound] = [limit.version for limit in each.specifier if limit.operator == ">="]
            pins.append(f"{each.name}=={bound}")
    return pins


@pytest.mark.slow
def test_the_lowest_allowed_versions_work(corpus, tmp_path):
    """Run it on the oldest supported Python: the oldest packages have no wheels for newer ones."""
    oldest = Environment(tmp_path / "env")
    oldest.install(*lowest(PROJECT["dependencies"]), ROOT)
    check_the_core(oldest, corpus)

    # Some extras need more than the lowest core packages, which pip now raises.
    wanted = {each for name in EXTRAS.keys() - {"all", "dev"} for each in EXTRAS[name]}
    oldest.install(*lowest(wanted), f"{ROOT}[all]")
    oldest.carry_out(*(words for _, words in commands_by_extra(corpus)))
    # A tracker that fails only warns.
    assert [*Path("wb").glob("wandb/*/*.wandb")] and [*Path("tb").glob("tensorboard/*")]
    loading = "import transformers as t; t.pipeline('text-generation', 'gpt/model')('Alice')"
    oldest.run(oldest.python, "-c", loading)
