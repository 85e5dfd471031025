"""The simulated GPU changes torch for good, so its tests run in a process of their own."""

import ast
import re
from pathlib import Path

import pytest
from support import ROOT, TINY, flags, metrics, python, train_tiny

HERE, SOURCE = Path(__file__).parent, ROOT / "src/shoestring"
SIMULATOR = HERE / "simulated_gpu.py"


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_on_the_simulated_gpu(marks, tmp_path):
    options = ["-n0", "-q", "-m", marks, "-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner"]
    result = python(SIMULATOR, "h100", "-m", "pytest", HERE / "on_gpu.py", *options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_simulated_gpus_train_as_one_cpu_does(strategy, corpus):
    settings = {"softmax.sampled_until": 0, "optimizer.tables": "dense", "compile": False}
    given = flags(TINY | settings | {"device": "cuda", "parallel.strategy": strategy})
    words = ["train", corpus, "--budget", "4steps", "--devices", "2", "--out", "two", *given]
    result = python(SIMULATOR, "h100", "-m", "shoestring", *words)
    assert result.returncode == 0, result.stderr
    assert "2 × simulated NVIDIA H100" in result.stdout + result.stderr
    train_tiny(corpus, "4steps", "one", settings)
    one, two = ([line["loss"] for line in metrics(run)] for run in ("one", "two"))
    assert two == pytest.approx(one, abs=1e-3)


def words_in_code(path):
    """Of its names and strings, but not docstrings, comments or what it takes from devices.py."""
    nodes = [*ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    fields = (value for n in nodes if n not in docstrings for _, value in ast.iter_fields(n))
    imports = (n for n in nodes if getattr(n, "module", None) == "shoestring.devices")
    ours = {alias.name for each in imports for alias in each.names}
    text = " ".join(value for value in fields if isinstance(value, str) and value not in ours)
    return set(re.findall("[a-z]+", text.lower()))


def test_only_one_module_names_a_kind_of_device():
    paths = (path for path in SOURCE.rglob("*.py") if words_in_code(path) & {"cuda", "mps"})
    naming = {path.relative_to(SOURCE).as_posix() for path in paths}
    assert naming - {"settings/schema.py", "planning/cards.py"} == {"devices.py"}
