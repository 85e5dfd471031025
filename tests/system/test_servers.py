"""A chat model behind other people's servers, each started here on a free port of this machine."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import TINY, write_rows

import shoestring

pytestmark = pytest.mark.slow
ANSWERS = {"Who is late?": "The White Rabbit.", "Who grins?": "The Cheshire Cat."}


@pytest.fixture(scope="module")
def talker(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("talker")
    sizes = TINY | {"model.width": 64, "data.length": 128}
    base = shoestring.train(corpus, "40steps", out=folder / "base", settings=sizes, quiet=True)
    rows = [
        {"prompt": question + " " * spaces, "response": answer}
        for question, answer in ANSWERS.items()
        for spaces in range(8)
    ]
    rows += [{"prompt": f"Who is number {n}?", "response": "Nobody."} for n in range(8)]
    data = write_rows(str(folder / "chats.jsonl"), rows)
    valid = write_rows(str(folder / "dev.jsonl"), [{"prompt": "Who?", "response": "Nobody."}])
    settings = {"optimizer.lr": 0.003, "eval.every": None}
    return shoestring.finetune(
        base,
        "chat",
        data,
        "300steps",
        valid=valid,
        out=folder / "run",
        settings=settings,
        quiet=True,
    )


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def serving(command, port, environment=None):
    with Path("server.log").open("wb") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        while True:
            assert server.poll() is None, Path("server.log").read_text("utf-8")
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield
    finally:
        server.terminate()
        server.wait()


def assert_answers(port, model):
    """By the chat endpoint that both servers share with OpenAI's."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for question, answer in ANSWERS.items():
        body = {"model": model, "messages": [{"role": "user", "content": question}]}
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/chat/completions",
            json.dumps(body | {"stream": False, "max_tokens": 30}).encode(),
            {"Content-Type": "application/json"},
        )
        with opener.open(request, timeout=120) as response:
            [choice] = json.load(response)["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama on the PATH")
def test_ollama_gives_the_taught_answers_and_stops(talker):
    folder = shoestring.export(talker, "out", format="gguf")
    port = find_free_port()
    own = {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": str(Path.cwd()), "OLLAMA_NO_CLOUD": "1"}
    with serving(["ollama", "serve"], port, os.environ | own):
        create = ["ollama", "create", "talker", "-f", "Modelfile"]
        subprocess.run(create, cwd=folder, env=os.environ | own, check=True, capture_output=True)
        assert_answers(port, "talker")


@pytest.mark.skipif(not find_spec("uvicorn"), reason="needs transformers[serving]")
def test_so_does_the_server_of_transformers(talker):
    port = find_free_port()
    program = Path(sys.executable).with_name("transformers")
    command = [program, "serve", talker.model, "--host", "127.0.0.1", "--port", str(port)]
    with serving(command, port):
        assert_answers(port, str(talker.model))
