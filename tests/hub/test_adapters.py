"""A LoRA adapter in peft's format, named wherever a model can be."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from support import ROOT, randomise

import shoestring
from shoestring import InputError
from shoestring.store.find_model import model_identity
from shoestring.store.load_model import open_model

IDS = torch.arange(40, 60)[None]
CHAT = {"task.chat_template": "chatml", "device": "cpu", "eval.enabled": False}


@pytest.fixture(autouse=True)
def _case(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/cases/adapter-as-model", tmp_path, dirs_exist_ok=True)


def load_base():
    return hf.AutoModelForCausalLM.from_pretrained("base")


def configure(**changes):
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), "utf-8")


@torch.no_grad()
def assert_computes(name, theirs):
    torch.testing.assert_close(open_model(name)[0](IDS), theirs.eval()(IDS).logits)


def test_an_adapter_runs_on_the_base_that_it_names(cli, monkeypatch):
    theirs = peft.PeftModel.from_pretrained(load_base(), "adapter")
    assert not torch.allclose(theirs(IDS).logits, load_base()(IDS).logits, atol=1e-4)
    assert_computes("adapter", theirs)
    assert_computes("adapter", hf.AutoModelForCausalLM.from_pretrained(export("adapter")))
    result = cli("generate", "./adapter", "Hello", "--max-tokens", 2)
    assert result.status == 0 and "merged into base" in result.err
    shutil.copy("base/config.json", "adapter")  # as some trainers leave it
    assert_computes("adapter", theirs)
    monkeypatch.chdir("adapter")
    assert_computes(".", theirs)


def export(name):
    return shoestring.export(name, "exported")


@pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about the tied table
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [45, 257]},
        {"target_modules": ["v_proj"], "use_dora": True, "use_rslora": True},
    ],
)
def test_other_kinds_of_lora_compute_what_peft_does(options):
    theirs = peft.get_peft_model(load_base(), peft.LoraConfig(task_type="CAUSAL_LM", **options))
    randomise(torch.nn.ParameterList(w for w in theirs.parameters() if w.requires_grad))
    theirs.save_pretrained("other", save_embedding_layers=False)
    assert_computes("other", theirs)


def adapt_bart(targets, brings_table=False):
    """Save a small encoder-decoder, and an adapter for it that may bring a changed table."""
    tokenizer = hf.AutoTokenizer.from_pretrained("base")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    stacks = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = hf.BartConfig(vocab_size=len(tokenizer), d_model=16, **stacks)
    hf.BartForConditionalGeneration(config).save_pretrained("bart")
    tokenizer.save_pretrained("bart")
    base = hf.BartForConditionalGeneration.from_pretrained("bart")
    if brings_table:
        base.get_input_embeddings().weight.detach().neg_()
    theirs = peft.get_peft_model(base, peft.LoraConfig(target_modules=targets)).eval()
    randomise(torch.nn.ParameterList(w for w in theirs.parameters() if w.requires_grad))
    theirs.save_pretrained("other", save_embedding_layers=brings_table)
    return theirs


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("targets", "brings_table"), [(["lm_head"], False), (["q_proj"], True)])
def test_an_encoder_decoders_adapter_computes_what_peft_does(targets, brings_table):
    theirs = adapt_bart(targets, brings_table)
    expected = theirs(input_ids=IDS, decoder_input_ids=IDS).logits
    torch.testing.assert_close(open_model("other")[0](IDS, None, None, IDS), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("target", ["shared", "embed_tokens"])
def test_an_adapter_on_the_table_of_an_encoder_decoder_is_refused(target):
    adapt_bart([target])
    with pytest.raises(InputError, match="encoder and decoder share"):
        open_model("other")


def test_an_adapter_brings_its_classifier():
    base = hf.AutoModelForSequenceClassification.from_pretrained("base", num_labels=3)
    theirs = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS"))
    randomise(torch.nn.ParameterList(w for w in theirs.parameters() if w.requires_grad))
    theirs.save_pretrained("other")
    merged = hf.AutoModelForSequenceClassification.from_pretrained(export("other"))
    torch.testing.assert_close(merged(IDS).logits, theirs.eval()(IDS).logits)


def test_an_adapter_can_be_tuned_further_and_our_own_stands_for_its_model():
    settings = CHAT | {"lora.rank": 2}
    run = shoestring.finetune(
        "adapter", "chat", "chats.jsonl", budget="2steps", out="run", settings=settings, quiet=True
    )
    assert_computes("run/model/adapter", hf.AutoModelForCausalLM.from_pretrained(run.model))


def test_an_adapter_can_be_planned_for_and_trained_on_text(corpus):
    ours, base = (
        shoestring.plan(corpus, "9steps", from_model=name, hardware="a100")
        for name in ("adapter", "base")
    )
    assert (ours.parameters, ours.tokens) == (base.parameters, base.tokens)
    settings = {"device": "cpu", "data.length": 16, "optimizer.lr": 0}
    run = shoestring.train(corpus, "1steps", from_model="adapter", settings=settings, quiet=True)
    assert_computes(str(run.folder), peft.PeftModel.from_pretrained(load_base(), "adapter"))


def test_an_adapters_identity_includes_its_base():
    before = model_identity("adapter")
    randomise(load_base()).save_pretrained("base")
    assert model_identity("adapter") != before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": "./gone"}, r"adapter for \./gone.*no model at"),
        ({"base_model_name_or_path": None}, "does not say which model"),
        ({"base_model_name_or_path": "adapter"}, "another adapter"),
        ({"peft_type": "PREFIX_TUNING"}, "only LoRA"),
        ({"target_modules": ["k_proj"]}, "only one of them has"),
        ({"r": 4}, "trained on that model"),
    ],
)
def test_an_adapter_that_cannot_be_used_is_refused(changes, message):
    configure(**changes)
    with pytest.raises(InputError, match=message):
        open_model("adapter")


def test_an_adapter_beside_whole_weights_is_never_left_out():
    shutil.copytree("adapter", "base", dirs_exist_ok=True)
    for use in (open_model, export):
        with pytest.raises(InputError, match="weights and an adapter"):
            use("base")
