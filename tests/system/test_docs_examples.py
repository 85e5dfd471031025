"""The manual's examples, run in this process on tiny models.

A page's `sh` and `python` blocks run in order, in one folder. A `bash` block needs something that
tests lack, such as a cluster or a benchmark's data, so its shoestring commands are only parsed.
"""

import csv
import functools
import inspect
import io
import json
import re
import runpy
import shlex
import sys
import zipfile
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
import typer
from support import ALICE, MANUAL, ROOT, TINY, metrics, train_tiny, write_rows

import shoestring
from shoestring.cli.program import app
from shoestring.exports.registry import EXPORT_FORMATS, ExportFormat
from shoestring.settings.registry import OBJECTIVES, OPTIMIZERS, TASKS

SHORT = "2steps"
SMALL = TINY | {"data.length": 64, "eval.max_examples": 8}
SENTENCES = [" ".join(ALICE.split()[start : start + 6]) for start in range(100, 340, 6)]
# Local folders take the place of the published models, and of the README's first run.
STAND_INS = {
    "distilbert/distilgpt2": "my-run/model",
    "intfloat/e5-small-v2": "my-encoder/model",
    "sentence-transformers/all-MiniLM-L6-v2": "my-encoder/model",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "my-chat-model/model",
    "runs/sample-gpt-30s": "my-run",
}


def read_blocks(page):
    """Return the language and the text of each fenced block."""
    text = page.read_text(encoding="utf-8")
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def split_commands(block):
    lines = block.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.strip()]


def write_file(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")


def write_csv(name, header, rows):
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def write_texts():
    write_file("notes/one.txt", ALICE[:8000])
    write_file("notes/two.txt", ALICE[8000:16_000])
    write_file("unseen.txt", ALICE[16_000:17_000])
    write_file("code/module.py", inspect.getsource(shlex))
    write_file("sentences.txt", "\n".join(SENTENCES[:3]))


def write_tables():
    labelled = list(zip(SENTENCES, ["positive", "negative"] * 20, strict=True))
    write_csv("reviews.csv", ["text", "label"], labelled[:30])
    write_csv("more-reviews.csv", ["text", "label"], labelled[30:])
    write_csv("new.csv", ["text"], [[text] for text in SENTENCES[:3]])
    write_csv("pairs.csv", ["anchor", "positive"], [[text, text.upper()] for text in SENTENCES])
    write_rows("topics.jsonl", [{"text": text, "labels": [label]} for text, label in labelled])
    write_rows("chats.jsonl", [{"prompt": text, "completion": label} for text, label in labelled])
    tagged = [f"Alice NAME\n{word} OTHER\n" for word in sorted(set(ALICE[:300].split()))]
    write_file("treebank/train.conll", "\n".join(tagged[:20]))
    write_file("treebank/dev.conll", "\n".join(tagged[20:]))
    Path("blimp").mkdir()
    pairs = [{"sentence_good": text, "sentence_bad": text[::-1]} for text in SENTENCES[:4]]
    write_rows("blimp/order.jsonl", pairs)
    write_file("quiz.jsonl", dict(read_blocks(ROOT / "docs/using.md"))["json"])


def train_models():
    train_tiny("notes", SHORT, "my-run", SMALL)
    train_tiny("notes", SHORT, "my-encoder", SMALL, recipe="encoder")
    shoestring.finetune("my-encoder", "classify", "reviews.csv", SHORT, out="my-classifier")
    shoestring.finetune("my-run", "chat", "chats.jsonl", SHORT, out="my-chat-model")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, _private_cache):
    """Return a folder with the files and models that the examples take for granted."""
    folder = tmp_path_factory.mktemp("inputs")
    with chdir(folder):
        write_texts()
        write_tables()
        train_models()
    return folder


def shrink(arguments):
    """Change the arguments of a function that trains or plans, so that it takes next to no time."""
    if arguments.get("hardware"):  # an estimate trains nothing
        return
    is_finetuning = "model" in arguments
    if arguments.get("prices"):  # prices need a time budget
        arguments["budget"] = "0.01s"
    elif arguments.get("budget") or is_finetuning:
        arguments["budget"] = SHORT
    for name in ("pause_after", "extend", "task_budget"):
        if arguments.get(name):
            arguments[name] = "1steps"
    if arguments.get("grid"):  # two values of each setting
        arguments["grid"] = [",".join(axis.split(",")[:2]) for axis in arguments["grid"]]
    if "seeds" in arguments:
        arguments["seeds"] = 1
    if arguments.get("budget") and not is_finetuning and not arguments.get("from_model"):
        given = arguments.get("settings") or {}
        small = SMALL
        if "model.config" in given:  # it decides the model's sizes
            small = {key: value for key, value in SMALL.items() if not key.startswith("model.")}
        arguments["settings"] = small | given


def with_shrunk_arguments(function):
    @functools.wraps(function)
    def call(*positional, **named):
        arguments = inspect.signature(function).bind(*positional, **named).arguments
        shrink(arguments)
        return function(**arguments)

    return call


@pytest.fixture
def run_page(inputs, cli, monkeypatch):
    """Return a function that runs a page's examples, and returns the names that they define."""
    for entry in inputs.iterdir():
        Path(entry.name).symlink_to(entry)
    for name, model in STAND_INS.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(inputs / model)
    for name in ("train", "finetune", "plan", "compare", "calibrate"):
        monkeypatch.setattr(shoestring, name, with_shrunk_arguments(getattr(shoestring, name)))
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run_command(words):
        typed = "Hello"
        if words[0] == "echo":
            _, typed, _pipe, *words = words
        stdin = io.TextIOWrapper(io.BytesIO(f"{typed}\n".encode()), encoding="utf-8")
        monkeypatch.setattr("sys.stdin", stdin)
        program, *rest = words
        if program == "python":
            runpy.run_path(str(ROOT / rest[0]))
            return
        assert program == "shoestring"
        expected = 0
        if "--pause-after" in rest:
            expected = 75
        result = cli(*rest)
        assert result.status == expected, f"{shlex.join(words)}\n{result.err}"

    def run(page):
        names = {}
        for language, block in read_blocks(page):
            if language == "python":
                exec(block, names)
            elif language == "sh":
                for words in split_commands(block):
                    run_command(words)
        return names

    return run


def test_the_tutorial_ends_with_a_classifier_of_authors(run_page):
    names = run_page(ROOT / "docs/getting-started.md")
    [scores] = names["classify"]("The captain came aboard.")
    assert {"Austen", "Stevenson", "Sewell"} < {score["label"] for score in scores}


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "docs/pretraining.md",
        "docs/fine-tuning.md",
        "docs/using.md",
        "docs/data.md",
        "docs/comparing.md",
        "docs/hardware.md",
        "docs/recovery.md",
        "docs/sizing.md",
    ],
)
def test_the_examples_run(name, run_page):
    run_page(ROOT / name)


def test_the_notebook_runs(run_page):
    notebook = json.loads((ROOT / "docs/t4.ipynb").read_bytes())
    install, *cells = (each["source"] for each in notebook["cells"] if each["cell_type"] == "code")
    assert install[0].startswith("%pip install")
    names = {}
    for lines in cells:
        exec("".join(lines), names)
    assert "model.safetensors" in zipfile.ZipFile("my-model.zip").namelist()


def test_the_examples_of_extending_run_and_work_once_registered(run_page, monkeypatch):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    transformers.GPTNeoXConfig(num_hidden_layers=1, **sizes).save_pretrained("my-config")
    names = run_page(ROOT / "docs/extending.md")
    monkeypatch.setitem(sys.modules, "shoestring.added", SimpleNamespace(**names))
    monkeypatch.setitem(OPTIMIZERS, "sign_sgd", "added:SIGN_SGD")
    monkeypatch.setitem(OBJECTIVES, "penalised", "added:PENALISED")
    monkeypatch.setitem(TASKS, "count", "added:COUNT")
    monkeypatch.setitem(EXPORT_FORMATS, "npz", ExportFormat("added:prepare", dtypes=("float16",)))

    added = {"optimizer.name": "sign_sgd", "objective.name": "penalised"}
    run = shoestring.train("notes", SHORT, settings=added, quiet=True)
    assert metrics(run.folder)[-1]["penalty"] > 0

    rows = [{"text": text, "count": text.count("e")} for text in SENTENCES]
    tuned = shoestring.finetune(run, "count", write_rows("counts.jsonl", rows), quiet=True)
    assert all(row["prediction"] > 0 for row in shoestring.predict(tuned, "counts.jsonl"))

    table = np.load(shoestring.export(run, "arrays", format="npz") / "table.npz")["table"]
    assert (table.dtype, table.shape[1]) == (np.float16, SMALL["model.width"])


def test_the_example_of_a_settings_file_is_accepted(inputs):
    Path("notes").symlink_to(inputs / "notes")
    write_file("settings.yaml", dict(read_blocks(ROOT / "docs/settings.md"))["yaml"])
    settings = shoestring.plan(config="settings.yaml", hardware="t4").settings
    assert (settings.model.width, settings.optimizer.lr) == (256, 0.01)


def test_every_command_in_the_manual_parses():
    commands = typer.main.get_command(app).commands
    blocks = [text for page in MANUAL for kind, text in read_blocks(page) if kind in ("sh", "bash")]
    lines = [words for block in blocks for words in split_commands(block) if "shoestring" in words]
    assert lines
    for words in lines:
        name, *rest = words[words.index("shoestring") + 1 :]
        commands[name].make_context(name, rest)
