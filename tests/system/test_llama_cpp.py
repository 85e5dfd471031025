"""A GGUF export, run by llama.cpp."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ALICE

import shoestring
from shoestring.checkpoint.load_model import open_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp on the PATH"),
]


@pytest.fixture
def llama(trained):
    file = shoestring.export(trained, "out", format="gguf") / "model.gguf"

    def call(program, *words):
        command = [f"llama-{program}", "-m", file, "--no-escape", *map(str, words)]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        return result.stdout.decode(errors="replace")

    return call


def test_it_gives_the_same_ids(trained, llama):
    text = ALICE[:3000] + "Héllo  2024 猫🙂 [MASK]\tI'M"
    Path("a.txt").write_bytes(text.encode())
    ids = json.loads(llama("tokenize", "-f", "a.txt", "--ids", "--no-parse-special"))
    assert ids == open_model(str(trained.folder))[1].encode(text)


def test_it_gives_the_same_greedy_text(trained, llama):
    # By default it keeps keys and values in half precision, which can break a near tie.
    greedy = ["--temp", 0, "-n", 16, "-no-cnv", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    for prompt in ("Once upon a time", "The Queen said,", "It is 1865 and", "Alice", "He"):
        theirs = llama("completion", *greedy, "-p", prompt).removesuffix("[end of text]\n\n\n")
        ours = shoestring.generate(trained, prompt, max_tokens=16, temperature=0)
        assert ours.strip() == theirs.strip()
