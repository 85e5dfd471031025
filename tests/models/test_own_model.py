"""A researcher's own model: a transformers configuration, or a plain module."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from support import ROOT, assert_same_logits, python, stock_model

import shoestring
from shoestring import InputError
from shoestring.budget.flops import row_flops
from shoestring.store.load_model import latest_model
from shoestring.store.run_folder import RunFolder
from shoestring.utils.plugins import load

SHORT = {"data.vocab_size": 512, "data.length": 32, "batch.size": 4, "precision": "fp32"}
MODULE = {"model.module": "own_attention:Decoder", "model.width": 32, "model.layers": 1}
OWN = {"config": SHORT | {"model.config": "neox"}, "module": SHORT | MODULE}
FAULTY = """
import torch
from own_attention import Decoder

class Transposed(Decoder):
    def forward(self, ids):
        return super().forward(ids).transpose(1, 2)

class Peeking(Decoder):
    def forward(self, ids):
        logits = super().forward(ids)
        return logits + logits.mean(dim=1, keepdim=True)

class PeekingLater(Decoder):
    def __init__(self, vocab_size, length):
        super().__init__(vocab_size, length, 32, 1, 1)
        self.gate = torch.nn.Parameter(torch.zeros(()))

    def forward(self, ids):
        logits = super().forward(ids)
        return logits + self.gate * logits.roll(-1, 1)

class Failing(Decoder):
    def forward(self, ids):
        return ids[0, 0, 0]
"""
ON_TWO = """
import json, sys, shoestring
for name, settings in json.loads(sys.argv[2]).items():
    shoestring.train(sys.argv[1], "4steps", out=f"two-{name}", settings=settings, quiet=True)
"""


@pytest.fixture(autouse=True)
def _own_files(_work_in_a_scratch_folder):
    shutil.copy(ROOT / "examples/own_attention.py", ".")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    hf.GPTNeoXConfig(num_hidden_layers=1, **sizes).save_pretrained("neox")


def train(corpus, settings, out="run", budget="4steps", **more):
    return shoestring.train(corpus, budget, out=out, settings=settings, quiet=True, **more)


@pytest.mark.parametrize("kind", OWN)
def test_it_learns_resumes_bit_for_bit_and_exports(kind, corpus):
    whole = train(corpus, OWN[kind] | {"checkpoint.keep": 2}, "whole", "30steps")
    assert whole.summary["valid"]["loss"] < 6.1  # a uniform guess has ln 512 = 6.24
    train(corpus, OWN[kind], "parts", "30steps", pause_after="9steps")
    shutil.rmtree("neox")
    if kind == "module":
        with pytest.raises(InputError, match="Resume it first"):
            shoestring.export("parts", "early")
    resumed = shoestring.train(out="parts", quiet=True)
    assert resumed.summary["weights_sha256"] == whole.summary["weights_sha256"]
    ours = latest_model(RunFolder(whole.folder), asked=whole.settings)[0].eval()
    if kind == "config":
        exported = stock_model("whole/model", "decoder")
        assert type(exported) is hf.GPTNeoXForCausalLM
        assert_same_logits(ours, exported)
    else:
        own = load("own_attention:Decoder", "")(512, 32, 32, 1, ours.config.heads)
        own.load_state_dict(load_file("whole/model/model.safetensors"))
        ids = torch.arange(20)[None]
        assert torch.equal(own(ids), ours(ids))


def test_two_processes_give_the_result_of_one(corpus):
    Path("both.py").write_text(ON_TWO, "utf-8")
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    done = python(*launch, "both.py", corpus, json.dumps(OWN))
    assert done.returncode == 0, done.stderr
    for name, settings in OWN.items():
        one, two = train(corpus, settings, name), RunFolder(Path(f"two-{name}")).read_summary()
        assert two["valid"]["loss"] == pytest.approx(one.summary["valid"]["loss"], rel=1e-4)


def test_flops_are_those_of_a_worked_example(corpus):
    summary = train(corpus, OWN["module"] | {"model.heads": 2}).summary
    matrices = 12 * 32 * 32 + 32 * 2 + 32 * 512
    attention = 2 * 32 * 32  # scores and mixing, over the row
    assert summary["flops"] / summary["tokens"] == pytest.approx(6 * (matrices + attention), 0.01)


def test_so_are_those_of_the_other_families(corpus):
    def counted(config, name):
        config.save_pretrained(name)
        run = train(corpus, SHORT | {"model.config": name}, f"{name}-run")
        return row_flops(RunFolder(run.folder).read_architecture(), 100, 30) / 6

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    block, square = 4 * 32 * 32 + 2 * 32 * 48, 32 * 32
    encoder = 100 * (block + 2 * 32 * 100)
    decoder = 30 * (block + 2 * 32 * 30) + 2 * square * (100 + 30) + 2 * 32 * 100 * 30
    bert = counted(hf.BertConfig(intermediate_size=48, **sizes), "bert")
    assert bert == pytest.approx(encoder + 100 * square)  # with the map before its head
    t5 = hf.T5Config(d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2)
    assert counted(t5, "t5") == pytest.approx(encoder + decoder)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Transposed", r"wrong shape: \[2, 512, 32\]"),
        ("Peeking", "can see future tokens"),
        ("PeekingLater", "can see future tokens"),
        ("Failing", "fails on ids"),
    ],
)
def test_a_faulty_module_is_caught_before_training(name, message, corpus):
    Path("faulty_modules.py").write_text(FAULTY, "utf-8")
    with pytest.raises(InputError, match=message):
        train(corpus, OWN["module"] | {"model.module": f"faulty_modules:{name}"})
    assert not Path("run/metrics.jsonl").exists()


def test_a_folder_does_not_decide_which_code_is_imported(corpus):
    run, trusting = train(corpus, OWN["module"]), {"model.trust_remote_code": True}
    with pytest.raises(InputError, match="needs the class own_attention:Decoder"):
        shoestring.generate("run/model", "Alice", max_tokens=3)
    text = shoestring.generate("run/model", "Alice", max_tokens=3, settings=trusting)
    assert text.startswith("Alice")
    assert shoestring.evaluate(run, corpus, settings=trusting)["loss"] < 7


def test_bad_choices_of_a_model_are_refused(corpus):
    with pytest.raises(InputError, match=r"has no config\.json"):
        train(corpus, {"model.config": "nowhere"})
    with pytest.raises(InputError, match="each name a model"):
        train(corpus, OWN["module"] | OWN["config"])
    with pytest.raises(InputError, match="names a decoder"):
        train(corpus, OWN["module"], recipe="encoder")
