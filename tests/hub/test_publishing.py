"""Model cards, GGUF and the Hub."""

import base64
import json
import os
import re
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import gguf
import pytest
from huggingface_hub import ModelCard, constants
from support import at_update, python, train_tiny

import shoestring
from shoestring import InputError
from shoestring.hub.card import make_model_card, training_section
from shoestring.store.load_model import open_model


def test_the_card_tells_of_the_run_and_its_code_works(trained, corpus, monkeypatch, capsys):
    run = shoestring.train(corpus, "2steps", out="more", from_model=trained, quiet=True)
    card = ModelCard.load(shoestring.export(run, "shared") / "README.md")
    assert card.data.pipeline_tag == "text-generation"
    assert all(
        part in card.text for part in ("2steps", "cpu", f"{run.summary['valid']['loss']:.4f}")
    )
    for path in Path("shared").iterdir():
        assert trained.folder.parent.name.encode() not in path.read_bytes()
        assert corpus.name.encode() not in path.read_bytes()
    monkeypatch.chdir("shared")
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1])
    assert "generated_text" in capsys.readouterr().out


def test_the_card_says_which_update_and_which_rows_its_figures_are_of(trained):
    earlier = trained.summary | {"weights_step": 15}
    assert "| from update 15 of 60," in training_section(trained.settings, earlier, "cpu")
    folds = {"folds": 5, "steps": 50, "tokens": 1, "seconds": 1.0}
    crossed = trained.summary | {"cross_validation": folds, "weights_step": 10}
    section = training_section(trained.settings, crossed, "cpu")
    assert "in 5 folds" in section and "| Cross-validated loss |" in section
    assert "Held-out" not in section and "from update 10 of 10," in section


def test_a_label_cannot_become_markdown_in_the_card(trained):
    model, tokenizer = open_model(str(trained.folder))
    breaks = ["\n\n", "\r\r", "\u2028", "` ", "\x0c"]
    labels = [f"a{each}# [b](c) <img src=d>" for each in breaks] + ["", *map(str, range(50))]
    model.config = model.config.replace_head(labels=tuple(labels))
    [line] = (line for line in make_model_card(model, tokenizer, "").splitlines() if "[b]" in line)
    outside_code = re.sub("`[^`]+`", "", line)
    assert outside_code.endswith(f"Its outputs are {', ' * 49} and 6 more.")


@pytest.mark.parametrize("name", ["run", "run/model"])
def test_damaged_weights_of_a_run_are_neither_scored_nor_exported(trained, corpus, cli, name):
    weights = shutil.copytree(trained.folder, Path("run")) / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4000] + bytes(4000))
    for words in (["evaluate", name, corpus], ["export", name, "out"], ["generate", name]):
        result = cli(*words)
        assert result.status == 2 and "does not match the hash" in result.err
    shutil.rmtree("run/model")  # as the message advises
    shoestring.train(out="run", quiet=True)
    assert weights.read_bytes() == (trained.model / "model.safetensors").read_bytes()


def test_gguf_holds_the_weights_and_the_vocabulary(trained, corpus):
    reader = gguf.GGUFReader(shoestring.export(trained, "out", format="gguf") / "model.gguf")
    model, tokenizer = open_model(str(trained.folder))
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    assert (tensors["output.weight"] == model.head.weight.detach().numpy()).all()
    assert sum(data.size for data in tensors.values()) == trained.summary["parameters"]
    assert reader.get_field("tokenizer.ggml.tokens").contents(400) == tokenizer.backend.id_to_token(
        400
    )
    assert Path("out/Modelfile").read_text("utf-8").startswith("FROM ./model.gguf")
    with pytest.raises(InputError, match="gpt recipe"):
        shoestring.export(train_tiny(corpus, "1steps", recipe="gpt2"), "other", format="gguf")


@pytest.mark.parametrize(("dtype", "error"), [("f16", 1e-3), ("q8_0", 1e-2)])
def test_gguf_rounds_its_matrices_and_holds_the_chat_template(trained, dtype, error):
    (shutil.copytree(trained.model, Path("talker")) / "chat_template.jinja").write_text(
        "{{ a }}", "utf-8"
    )
    folder = shoestring.export("talker", "out", format="gguf", dtype=dtype)
    reader, head = (
        gguf.GGUFReader(folder / "model.gguf"),
        open_model("talker")[0].head.weight.detach(),
    )
    kinds = {(len(each.shape), each.tensor_type.name) for each in reader.tensors}
    assert kinds == {(1, "F32"), (2, dtype.upper())}
    [stored] = (each for each in reader.tensors if each.name == "output.weight")
    values = gguf.quants.dequantize(stored.data, stored.tensor_type)
    assert 0 < abs(values - head.numpy()).max() < error * head.abs().max()
    assert reader.get_field("tokenizer.chat_template").contents() == "{{ a }}"
    with pytest.raises(InputError, match="--dtype goes with --format gguf"):
        shoestring.export("talker", "other", dtype=dtype)


def test_a_card_names_no_plug_in_argument_or_moved_model(trained, corpus):
    Path("acme_code.py").write_text(
        "import torch\n\ndef Mine(groups, log, **_):\n    return torch.optim.SGD(groups, 0.1)\n",
        "utf-8",
    )
    shutil.copytree(trained.model, "acme/base")
    settings = {"from_model": "acme/base", "optimizer.name": "acme_code:Mine(log='/home/acme')"}
    move = at_update(1, lambda: shutil.move("acme", "elsewhere"))
    run = shoestring.train(corpus, "2steps", out="run", settings=settings, observers=[move])
    card = (run.model / "README.md").read_text("utf-8")
    assert "| Optimizer | Mine at" in card
    assert not [path for path in run.model.iterdir() if b"acme" in path.read_bytes()]

    older = card.replace("Mine", settings["optimizer.name"])
    older = re.sub("(another|a local) model", "`acme/base`", older)
    (run.model / "README.md").write_text(older, "utf-8")
    for format in ("transformers", "gguf"):
        card = (shoestring.export(run, format, format=format) / "README.md").read_text("utf-8")
        assert "Mine" in card and "acme" not in card


@pytest.mark.parametrize("recipe", ["gpt-max", "crammed-bert", "minigpt", "albert", "t5"])
def test_our_own_export_is_copied_whole_and_without_a_warning(recipe, corpus, caplog):
    run = train_tiny(corpus, "1steps", recipe=recipe)
    caplog.clear()
    open_model(str(run.folder))
    copy, original = (
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}
        for folder in (shoestring.export(run, "out"), run.model)
    )
    assert copy == original
    assert not caplog.records


@pytest.mark.skipif(os.name == "nt", reason="POSIX limits")
@pytest.mark.parametrize("format", ["transformers", "gguf"])
def test_a_failed_write_names_its_cause_and_can_be_repeated(trained, cli, format):
    import resource

    words = ["export", trained.folder, "out", "--format", format]
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))
    try:
        result = cli(*words)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert result.status == 1
    assert re.search(r"Cannot write the model to out: .*File too large", result.err)
    assert cli(*words).status == 0


REFUSALS = {"gated": (403, "GatedRepo"), "absent": (404, "RepoNotFound"), "broken": (500, "")}


def test_each_failure_to_download_has_its_own_cause(hub):
    program = (
        "import sys; from shoestring.cli.program import run\n"
        "for name in sys.argv[1:]: print(run(['export', name, 'out']))"
    )

    def export(address, *names, offline="0"):
        where = {"HF_ENDPOINT": address, "HF_HOME": "hf", "HF_HUB_CACHE": "hf/hub", "HF_TOKEN": ""}
        result = python("-c", program, *names, **where, HF_HUB_OFFLINE=offline, NO_PROXY="*")
        return result.stdout.split(), result.stderr

    statuses, said = export(hub[0], *(f"me/{word}" for word in REFUSALS))
    assert statuses == ["2", "2", "1"]
    assert "me/gated is gated" in said and "no model at me/absent" in said
    assert "me/broken from the Hub: it answered 500" in said
    statuses, said = export(hub[0], "me/model", offline="1")
    assert statuses == ["1"] and "HF_HUB_OFFLINE" in said
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        statuses, said = export(f"http://127.0.0.1:{deaf.getsockname()[1]}", "me/model")
    assert statuses == ["1"] and "refused" in said


def log_in(monkeypatch, address, token="right"):
    """Send this process's pushes to a local address."""
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


def test_a_push_that_cannot_connect_says_so_and_keeps_the_export(trained, cli, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        log_in(monkeypatch, f"http://127.0.0.1:{deaf.getsockname()[1]}")
        result = cli("export", trained.folder, "out", "--push", "me/model")
    assert result.status == 1 and "refused" in result.err and "token" not in result.err
    assert Path("out/model.safetensors").is_file()


@pytest.fixture
def hub():
    """A stand-in that keeps what it is sent."""
    repositories, files = {"me/open": False}, {}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            for word, (status, code) in REFUSALS.items():
                if f"/me/{word}" in self.path:
                    return self.answer(status, {"error": "as asked"}, code)
            name = self.path.removeprefix("/api/models/")
            if name not in repositories:
                return self.answer(404, {"error": "no"}, "RepoNotFound")
            siblings = [{"rfilename": path} for path in files]
            about = {"id": name, "private": repositories[name], "siblings": siblings}
            return self.answer(200, about)

        def do_PUT(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            name = self.path.removeprefix("/api/models/").removesuffix("/settings")
            repositories[name] = asked.get("private") or asked.get("visibility") == "private"
            return self.answer(200, {})

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.headers["Authorization"] != "Bearer right":
                return self.answer(401, {"error": "no"})
            if self.path == "/api/repos/create":
                asked = json.loads(body)
                name = f"{asked['organization']}/{asked['name']}"
                status = 409 if name in repositories else 200
                repositories.setdefault(
                    name, asked.get("private") or asked.get("visibility") == "private"
                )
                return self.answer(status, {"url": f"{address}/{name}"})
            if "/preupload/" in self.path:
                modes = {"uploadMode": "regular", "shouldIgnore": False}
                return self.answer(
                    200, {"files": [{"path": f["path"]} | modes for f in json.loads(body)["files"]]}
                )
            for line in map(json.loads, body.splitlines()):
                if line.get("key") == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                if line.get("key") == "deletedFile":
                    del files[line["value"]["path"]]
            return self.answer(200, {"commitUrl": f"{address}/me/model/commit/1", "commitOid": "1"})

        def answer(self, status, content, code=""):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", str(len(data := json.dumps(content).encode())))
            self.end_headers()
            self.wfile.write(data)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield address, repositories, files
        server.shutdown()


def test_a_push_is_private_and_can_be_repeated(trained, hub, cli, monkeypatch):
    address, repositories, files = hub

    def push(name, token):
        log_in(monkeypatch, address, token)
        return cli("export", trained.folder, "out", "--push", name)

    assert "401" in push("me/model", "wrong").err
    assert "me/open is public" in push("me/open", "right").err and not files
    assert push("me/model", "right").status == 0
    assert repositories["me/model"] is True
    assert files == {path.name: path.read_bytes() for path in trained.model.iterdir()}


def test_a_second_push_replaces_the_model_and_can_make_it_public(trained, hub, cli, monkeypatch):
    address, repositories, files = hub
    log_in(monkeypatch, address)
    talker = shutil.copytree(trained.model, Path("talker"))
    (talker / "chat_template.jinja").write_text("{{ a }}", "utf-8")
    assert cli("export", talker, "first", "--push", "me/model").status == 0
    assert "chat_template.jinja" in files and repositories["me/model"] is True
    own = {"notes.txt": b"mine", "results/config.json": b"{}"}
    files |= own | {"adapter/adapter_config.json": b"{}", "model-00001-of-00002.safetensors": b""}
    result = cli("export", trained.folder, "second", "--push", "me/model", "--public")
    assert files == own | {path.name: path.read_bytes() for path in trained.model.iterdir()}
    assert repositories["me/model"] is False
    assert "notes.txt" in result.err and "chat_template.jinja" in result.err
