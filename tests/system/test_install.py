"""The package as users get it: outside the checkout, with nothing but what it ships."""

import json
import os
import subprocess
import tomllib
import venv
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from support import ROOT, TINY, flags, python

pytestmark = pytest.mark.slow

# A file for each library that reads one, and labelled rows.
WRITE_FILES = """
import json, pathlib, sys
import pyarrow, pyarrow.parquet, zstandard
text = pathlib.Path(sys.argv[1]).read_text("utf-8")
parts = text.split("\\n\\n")
pathlib.Path("texts/table").mkdir(parents=True)
pyarrow.parquet.write_table(pyarrow.table({"text": parts}), "texts/table/train.parquet")
pathlib.Path("texts/packed.txt.zst").write_bytes(zstandard.compress(text.upper().encode()))
pathlib.Path("texts/old.txt").write_bytes(text.lower().encode("cp1252", "ignore"))
rows = [{"text": part, "label": "yes" if "Alice" in part else "no"} for part in parts[:40]]
pathlib.Path("rows.jsonl").write_text("\\n".join(map(json.dumps, rows)))
"""


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_trains(origin):
    source = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        assert python("-m", "pip", "wheel", "--no-deps", "-w", "dist", ROOT).returncode == 0
        [source] = Path("dist").iterdir()
    assert python("-m", "pip", "install", "--no-deps", "--target", "site", source).returncode == 0
    site = str(Path("site").absolute())
    assert site in python("-c", "import shoestring as s; print(s.__file__)", PYTHONPATH=site).stdout
    words = ["train", "sample", "--budget", "5steps", "--json"]
    done = python("site/bin/shoestring", *words, PYTHONPATH=site)
    assert json.loads(done.stdout)["status"] == "finished"
    assert Path("site/shoestring/data/sample/CREDITS").is_file()


def lowest(requirements):
    """Torch stays at the tested release, because each other build is gigabytes to download."""
    pins = []
    for each in map(Requirement, requirements):
        [bound] = [limit.version for limit in each.specifier if limit.operator == ">="]
        pin = Version(version("torch")).public if each.name == "torch" else bound
        pins.append(f"{each.name}=={pin}")
    return pins


def test_the_lowest_allowed_versions_work(corpus):
    """Run it on the oldest supported Python: the oldest packages have no wheels for newer ones."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    builder = venv.EnvBuilder()
    builder.create("env")
    interpreter = builder.ensure_directories("env").env_exe

    def install(*words):
        done = python("-m", "pip", "--python", interpreter, "install", *words)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]

    def run(*words):
        environment = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        command = [interpreter, *map(str, words)]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", env=environment)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        return done

    def shoestring(*words):
        return json.loads(run("-m", "shoestring", *words, "--json").stdout)

    install(*lowest(project["dependencies"]), ROOT)
    run("-c", WRITE_FILES, corpus)
    tiny = ["--budget", "5steps", *flags(TINY)]
    for recipe in ("gpt", "encoder", "seq2seq"):
        summary = shoestring("train", "texts", *tiny, "--recipe", recipe, "--out", recipe)
        assert summary["status"] == "finished"
    assert shoestring("evaluate", "gpt/model", corpus)["loss"] > 0
    assert shoestring("generate", "gpt", "Alice")["text"].startswith("Alice")

    # Some extras need more than the lowest core packages, which pip now raises.
    extras = project["optional-dependencies"]
    wanted = {each for name in extras.keys() - {"all", "dev"} for each in extras[name]}
    install(*lowest(wanted), ROOT)
    trackers = flags({"log.tensorboard": True, "log.wandb": True})
    said = run("-m", "shoestring", "train", corpus, *tiny, *trackers, "--out", "tracked").stderr
    assert "Warning" not in said, said  # a tracker that fails only warns
    assert [*Path("tracked").glob("wandb/*/*.wandb")] and [*Path("tracked").glob("tensorboard/*")]
    shoestring("export", "gpt", "gguf", "--format", "gguf")
    variants = ["--variant", "muon:", "--variant", "lion:optimizer.name=lion"]
    shoestring("compare", corpus, *tiny, "--seeds", 2, *variants, "--out", "study")
    for model, task in (("encoder", "classify"), ("seq2seq", "seq2seq")):
        shoestring("finetune", model, "--task", task, "--data", "rows.jsonl", "--budget", "2steps")
    assert shoestring("prepare", "hf:texts/table", "--out", "streamed")["tokens"]
    run("-c", "import transformers as t; t.pipeline('text-generation', 'gpt/model')('Alice')")
