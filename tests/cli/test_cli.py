import os
import sys
from pathlib import Path

import pytest
from support import TINY, flags, metrics, python, snapshot, train_tiny

import shoestring

SUMMARY_KEYS = {
    *("status", "steps", "tokens", "parameters", "budget", "setup_seconds"),
    *("resumed_from_step", "weights_sha256", "valid"),
}


def test_help_imports_nothing_heavy():
    done = python("-X", "importtime", "-m", "shoestring", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "train" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "pydantic", "tokenizers"}


def test_every_command_prints_one_json_object(cli, corpus):
    tiny = [*flags(TINY), "--json"]
    assert cli("prepare", corpus, "--out", "prepared", *tiny).json["documents"] == 1
    assert cli("plan", "prepared", "--budget", "5steps", *tiny).json["tokens"] == 1280
    trained = cli("train", "prepared", "--budget", "5steps", "--out", "run", *tiny)
    assert trained.json.keys() >= SUMMARY_KEYS
    assert trained.json["budget"] == {"unit": "steps", "total": 5, "spent": 5}
    assert "tokens/s" in trained.err and "\x1b" not in trained.err
    scores = cli("evaluate", "run", corpus, "--json").json
    assert scores.keys() == {"examples", "loss", "accuracy", "bits_per_byte"}
    assert cli("generate", "run", "Alice", "--json").json["text"].startswith("Alice")
    assert cli("export", "run/model", "copy", "--json").json["folder"] == "copy"
    assert "gpt" in cli("recipes", "--json").json["recipes"]
    assert cli("recipes", "gpt", "--json").json["settings"]["model.width"] == "auto"


def test_the_same_command_on_a_finished_run_prints_its_summary(cli, corpus):
    command = ["train", corpus, "--budget", "5steps", *flags(TINY)]
    first = cli(*command)
    before = snapshot("runs")
    assert cli(*command).out == first.out
    assert "bits per byte" in first.out
    assert snapshot("runs") == before
    assert cli(*command, "--seed", "1").status == 0
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train missing.txt --budget 1s", "Cannot find missing.txt"),
        ("train none-*.txt --budget 1s", "Cannot find none-*.txt"),
        ("train empty.txt --budget 1s", "empty.txt is empty"),
        ("train hollow --budget 1s", "hollow has no text files"),
        ("train sample --valid empty.txt --budget 1s", "empty.txt is empty"),
        ("train sample --budget 60", "has no unit"),
        ("train sample", "--budget"),
        ("train --budget 1s", "no corpus"),
        ("train sample --budget 1s --set model.widht=64", "Did you mean model.width?"),
        ("train sample --budget 1s --set model.width", "key=value"),
        ("train sample --budget 1s --set device=cuda:99", "device=cuda:99"),
        ("train sample --budget 1s --recipe gtp", "Choose from"),
        ("train sample --budget 1s --config missing.yaml", "missing.yaml"),
        ("train sample --budget 1s --out full", "full is not empty"),
        ("train sample --budget 1s --out empty.txt/run", "empty.txt is a file"),
        ("train sample --budgte 1s", "--budget"),
        ("prepare sample --out full", "full is not empty"),
        ("export run full", "full is not empty"),
        ("generate full/missing hello", "no model at full/missing"),
        ("generate full hello --top-p 0", "--top-p"),
        ("generate full hello --top-p 1e-320", "--top-p"),
        ("generate full hello --temperature 1e308", "--temperature"),
        (f"generate full hello --max-tokens {10**30}", "--max-tokens"),
        (f"generate full hello --top-k {10**30}", "--top-k"),
        ("train sample --budget 1e308s", "budget"),
        ("train sample --budget 1e-320s", "budget"),
        ("train sample --budget 1s --deadline 1e308s", "--deadline"),
        ("train sample --budget 1s --pause-after 1e308s", "--pause-after"),
        ("train --out full --extend 1e308steps", "--extend"),
    ],
)
def test_bad_input_gets_one_message_and_touches_nothing(cli, command, message):
    Path("empty.txt").write_text(" \n", encoding="utf-8")
    Path("hollow").mkdir()
    Path("full").mkdir()
    Path("full/thesis.tex").write_text("years of work", encoding="utf-8")
    before = snapshot(".")
    result = cli(*command.split(), "--json")
    assert result.status == 2
    assert message in result.json["error"]
    assert result.err == f"Error: {result.json['error']}\n"
    assert snapshot(".") == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--set", "model.width=64"], "model.width is 32 there and 64 here"),
        (["--seed", "4"], "seed is 0 there and 4 here"),
        (["sample"], "other text"),
    ],
)
def test_another_run_in_the_same_folder_is_refused(cli, corpus, trained, change, message):
    before = snapshot(trained)
    command = ["train", corpus, "--budget", "60steps", "--out", trained.folder, *flags(TINY)]
    result = cli(*command, *change)
    assert result.status == 2
    assert message in result.err
    assert snapshot(trained) == before


def test_metrics_are_on_disk_as_the_run_goes(corpus):
    lines = []

    def count_lines(event):
        if isinstance(event, shoestring.Updated):
            lines.append(len(metrics("run")))

    train_tiny(corpus, "3steps", observers=[count_lines])
    assert lines == [1, 2, 3]


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_live_bar(corpus):
    words = ["-m", "shoestring", "train", str(corpus), "--budget", "1s", *flags(TINY)]
    script = f"import pty; pty.spawn({[sys.executable, *words]!r})"
    screen = python("-c", script, TERM="xterm", COLUMNS="100").stdout
    assert all(part in screen for part in ("━", "left", "loss", "tokens/s", "of peak"))


TOO_LARGE = [
    {"model.width": 2**17, "model.layers": 64},
    {"batch.size": 2**24, "data.length": 8192},
    {"batch.size": 2**20, "batch.accumulation": [[0, 2**20], [9, 1]]},
    {"recipe": "gpt-max", "model.pair_rows": 2**32, "model.width": 512},
    {"recipe": "gpt2", "model.positions": 2**32, "model.width": 512},
]


@pytest.mark.skipif(os.name == "nt", reason="only a GPU's memory is checked there")
@pytest.mark.parametrize(
    ("budget", "sizes"), [("1s", TOO_LARGE[0]), *(("5steps", each) for each in TOO_LARGE)]
)
def test_a_run_too_large_for_memory_is_planned_but_not_begun(cli, corpus, budget, sizes):
    words = [corpus, "--budget", budget, *flags(TINY | sizes), "--json"]
    refused, planned = cli("train", *words), cli("plan", *words)
    assert (refused.status, planned.status) == (2, 0)
    for key in sizes.keys() - {"recipe"}:
        assert key in refused.json["error"]
    assert f"Warning: {refused.json['error']}" in planned.err
    assert not any(Path().iterdir())


def test_the_longest_deadline_and_the_usual_nevers_change_nothing(corpus):
    keys = "max_steps batch.micro eval.batch eval.max_examples checkpoint.keep recovery.max_skips"
    nevers = dict.fromkeys(keys.split(), 2**63 - 1) | {"eval.every": "1e18steps"}
    plain = train_tiny(corpus, "3steps", "plain")
    run = train_tiny(corpus, "3steps", settings=nevers, deadline="1e10s", pause_after="1e18s")
    assert run.summary["weights_sha256"] == plain.summary["weights_sha256"]
