"""LoRA where it meets the table of tokens and the head."""

import json

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from support import ALICE, ROOT, stock_model, write_rows

import shoestring
from shoestring import InputError
from shoestring.store.load_model import starting_model
from shoestring.store.run_folder import RunFolder
from shoestring.tokenizer.train import train_tokenizer

CHATS = ROOT / "tests/fixtures/cases/lora-cannot-stop/chats.jsonl"
TOKENIZER = train_tokenizer([ALICE[:9000]], 512)
SIZES = {"vocab_size": 512, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 0}
SIZES |= {"hidden_size": 32, "intermediate_size": 48, "max_position_embeddings": 96}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2}
LORA = {"device": "cpu", "precision": "fp32", "batch.size": 4, "eval.every": None}
LORA |= {"lora.rank": 4, "optimizer.lr": 0.02, "checkpoint.export_best": False}


def publish(name="LlamaForCausalLM", **config):
    kind = getattr(hf, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES | config)).eval()
    model.save_pretrained("theirs")
    tokens = {"eos_token": "<|endoftext|>", "pad_token": "<pad>", "mask_token": "[MASK]"}
    hf.PreTrainedTokenizerFast(tokenizer_object=TOKENIZER.backend, **tokens).save_pretrained(
        "theirs"
    )
    return model


def train(corpus, targets):
    settings = LORA | {"lora.targets": targets, "data.length": 32, "eval.max_examples": 4}
    return shoestring.train(corpus, "4steps", from_model="theirs", settings=settings, quiet=True)


def tune(task, budget, settings=None, **more):
    data, settings = CHATS, LORA | (settings or {})
    if task == "chat":
        settings |= {"task.chat_template": "chatml", "task.max_answer": 16}
    else:
        rows = (json.loads(line)["messages"] for line in CHATS.read_bytes().splitlines())
        data = write_rows("a.jsonl", ({"input": a["content"], "output": "Yes"} for a, _ in rows))
        settings |= {"task.max_answer": 16}
    return shoestring.finetune("theirs", task, data, budget, settings=settings, quiet=True, **more)


def assert_exported_whole(run, base, auto=hf.AutoModelForCausalLM):
    """The merged model must be the base under its adapter, as peft runs it."""
    ids = torch.tensor([[0, 40, 300, 0, 50, 3]])
    before = base(ids).logits
    adapted = peft.PeftModel.from_pretrained(base, run.model / "adapter").eval()(ids).logits
    assert not torch.allclose(adapted, before, atol=1e-2)
    merged = auto.from_pretrained(run.model)(ids).logits
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("LlamaForCausalLM", ["lm_head"]),
        ("LlamaForCausalLM", ["embed_tokens", "q_proj"]),
        ("LlamaForCausalLM", ["embed_tokens", "lm_head"]),
        ("BertForMaskedLM", ["word_embeddings"]),
        ("BertForMaskedLM", ["decoder"]),
    ],
)
def test_an_adapter_on_a_tied_layer_is_merged_into_that_layer_alone(name, targets, corpus):
    base = publish(name, tie_word_embeddings=True)
    auto = hf.AutoModelForMaskedLM if "Masked" in name else hf.AutoModelForCausalLM
    assert_exported_whole(train(corpus, targets), base, auto)


def test_an_adapter_on_the_shared_table_of_an_encoder_decoder_is_refused(corpus):
    publish("T5ForConditionalGeneration", d_ff=48, decoder_start_token_id=1)
    with pytest.raises(InputError, match=r"lora\.targets: .* share one table"):
        train(corpus, ["lm_head"])


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("task", "is_tied", "targets"),
    [
        ("chat", True, []),
        ("chat", False, []),
        ("seq2seq", True, []),
        ("chat", True, ["embed_tokens", "v_proj"]),
        ("chat", True, ["lm_head", "v_proj"]),
    ],
)
def test_a_decoder_learns_to_stop_though_its_end_token_was_never_trained(task, is_tied, targets):
    """The rows of a random head are too short for adapters alone to make any token likely."""
    base = publish(tie_word_embeddings=is_tied)
    run = tune(task, "100steps", {"lora.targets": targets})
    merged, tokenizer = (
        stock_model(run.model, "decoder"),
        hf.AutoTokenizer.from_pretrained(run.model),
    )
    text = "What colour is basket 0?\nYes"
    if task == "chat":
        messages = json.loads(CHATS.read_bytes().splitlines()[0])["messages"]
        text = tokenizer.apply_chat_template(messages, tokenize=False).removesuffix(
            "<|endoftext|>\n"
        )
    chances = merged(torch.tensor([tokenizer(text).input_ids])).logits[0, -1].softmax(dim=0)
    assert chances[TOKENIZER.end_id] > 0.5
    assert run.summary["parameters"] == base.num_parameters()
    assert_exported_whole(run, base)


def test_a_run_with_such_rows_resumes_bit_for_bit():
    publish(tie_word_embeddings=True)
    whole = tune("chat", "4steps", out="whole")
    tune("chat", "4steps", out="parts", pause_after="2steps")
    resumed = tune("chat", "4steps", out="parts")
    assert resumed.summary["weights_sha256"] == whole.summary["weights_sha256"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_frozen_blocks_keep_their_16_bits_and_learn_as_in_float32(dtype):
    network = publish(attention_bias=True).to(dtype)
    network.save_pretrained("theirs")
    narrow = tune("chat", "3steps", out="narrow")
    folder = RunFolder(narrow.folder)
    model = starting_model(folder.read_architecture(), narrow.settings)
    [block] = model.blocks()
    frozen = [
        weight for weight in block.parameters() if weight.ndim == 2 and not weight.requires_grad
    ]
    assert len(frozen) == 7
    assert {weight.dtype for weight in frozen} == {dtype}
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {
        torch.float32
    }

    network.float().save_pretrained("theirs")
    wide = tune("chat", "3steps", out="wide")
    exports = [load_file(run.model / "model.safetensors") for run in (narrow, wide)]
    torch.testing.assert_close(*exports, atol=1e-5, rtol=0)
