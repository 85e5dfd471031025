"""Small texts, settings and models that many tests use."""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
import transformers

import shoestring
from shoestring.data.corpus import open_corpus
from shoestring.data.token_store import TokenStore
from shoestring.models.init import init_model
from shoestring.readers.sources import find_files
from shoestring.settings.keys import build

ROOT = Path(__file__).parent.parent
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ALICE = next(iter(find_files(["sample"]))).read_text(encoding="utf-8")
PARAGRAPHS = ALICE.split("\n\n")[:200]
TINY = {
    "model.width": 32,
    "model.layers": 2,
    "model.heads": 2,
    "data.vocab_size": 512,
    "data.length": 32,
    "batch.size": 8,
    "batch.short_length": 16,
    "device": "cpu",
    "precision": "fp32",
}


def flags(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def tiny_settings(**changes):
    return build(TINY | {"budget": "10steps", "batch.micro": 8} | changes)


def train_tiny(corpus, budget="10steps", out="run", settings=None, **arguments):
    settings = TINY | (settings or {})
    return shoestring.train(corpus, budget, out=out, settings=settings, quiet=True, **arguments)


def write_rows(name, rows):
    """JSON Lines. A string stands for a row with that text."""
    rows = ({"text": row} if isinstance(row, str) else row for row in rows)
    content = "".join(json.dumps(row) + "\n" for row in rows).encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return name


def tokenized(corpus, tokenizer=None, **settings):
    chosen = build({"corpus": corpus, "data.cache": "cache"} | settings)
    opened = open_corpus(chosen, tokenizer)
    opened.read(chosen.data.max_bytes)
    return opened.tokenize(512)


def texts(store, stream):
    return [store.tokenizer.decode(ids.tolist()) for ids in stream.documents()]


def prepared(corpus, settings=None, **arguments):
    """The report, and the documents in order."""
    out = Path(tempfile.mkdtemp(dir="."), "out")
    settings = {"data.holdout": 0} | (settings or {})
    report = shoestring.prepare(corpus, out, settings=settings, **arguments)
    return report, list(TokenStore(out).texts())


def randomise(model):
    """Weights that start at zero or one would hide a wrong mapping."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.2 + (weight.ndim == 1))
    return model


def random_decoder(vocab_size=512, length=32):
    settings = tiny_settings(**{"data.length": length, "model.feed_forward": 48})
    return randomise(init_model(settings.architecture(vocab_size))).eval()


def metrics(run, event="update"):
    lines = Path(run, "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return [line for line in map(json.loads, lines) if line["event"] == event]


def snapshot(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) if path.is_file() else None
        for path in Path(folder).rglob("*")
    }


def python(*words, stdin="", **environment):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(
        command, input=stdin, capture_output=True, encoding="utf-8", env=os.environ | environment
    )


class Killed(BaseException):
    """Ends a run the way a kill does: with no chance to save."""


def at_update(step, action):
    """An observer that acts once that update is done."""

    def observe(event):
        if isinstance(event, shoestring.Updated) and event.step == step:
            action()

    return observe


def train_until_killed(step, *arguments, observers=(), **keywords):
    def die():
        raise Killed

    with pytest.raises(Killed):
        train_tiny(*arguments, observers=[*observers, at_update(step, die)], **keywords)


def checkpoint_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run, "checkpoints").glob("step-*"))


def start(*words):
    command = [sys.executable, "-m", "shoestring", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for_updates(run, count, process):
    path = Path(run, "metrics.jsonl")
    while not path.exists() or path.read_bytes().count(b"\n") < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def stock_model(folder, family, token_head=True):
    """It must load with no key missing or left over."""
    heads = {"decoder": "ForCausalLM", "encoder": "ForMaskedLM", "seq2seq": "ForSeq2SeqLM"}
    model, report = getattr(
        transformers, f"AutoModel{heads[family] if token_head else ''}"
    ).from_pretrained(folder, output_loading_info=True, trust_remote_code=True)
    assert not any(report.values()), report
    if model.can_generate():
        model.generation_config.do_sample = False
    return model


@torch.no_grad()
def assert_same_logits(ours, theirs, tolerance=1e-4, length=24):
    """On a padded batch."""
    ids = torch.randint(20, 500, (2, length), generator=torch.Generator().manual_seed(0))
    attention_mask = torch.arange(length) < torch.tensor([[length], [11]])
    ids = ids.where(attention_mask, theirs.config.pad_token_id or 0)
    segments, targets, more = None, None, {}
    if ours.config.segments > 1:
        segments = more["token_type_ids"] = (torch.arange(length) > 6).long().expand(2, -1)
    if ours.config.family == "seq2seq":
        targets = more["decoder_input_ids"] = ids.flip(1)
    expected = theirs(ids, attention_mask=attention_mask.long(), **more).logits[attention_mask]
    actual = ours(ids, attention_mask, segments, targets)[attention_mask]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
