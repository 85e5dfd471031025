"""Models that others made, in our layers."""

import inspect
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from support import (
    ALICE,
    assert_same_logits,
    randomise,
    stock_model,
    train_until_killed,
)
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

import shoestring
from shoestring import InputError
from shoestring.hub.folder import load_model, save_model
from shoestring.hub.formats.registry import FORMATS
from shoestring.settings.keys import build
from shoestring.store.find_model import model_identity
from shoestring.store.load_model import open_model, outline
from shoestring.tables.examples import Example, frame
from shoestring.tokenizer.train import train_tokenizer

SIZES = {
    "vocab_size": 576,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 1,
}
SHARED = SIZES | {"num_key_value_heads": 2}
T5 = {"vocab_size": 576, "d_model": 32, "d_ff": 48, "d_kv": 4, "num_heads": 3, "num_layers": 2}
STRETCH = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "Qwen3ForCausalLM": SHARED | {"head_dim": 16, "tie_word_embeddings": True},
    "Qwen2ForCausalLM": SHARED,
    "MistralForCausalLM": SHARED | {"max_position_embeddings": 64, "sliding_window": 64},
    "LlamaForCausalLM": SHARED
    | {"attention_bias": True, "mlp_bias": True, "rope_parameters": STRETCH},
    "StableLmForCausalLM": SHARED | {"use_qkv_bias": True},
    "GPT2LMHeadModel": {"vocab_size": 576, "n_embd": 32, "n_layer": 2, "n_head": 4},
    "BertForMaskedLM": SIZES,
    "RobertaForMaskedLM": SIZES,
    "XLMRobertaForMaskedLM": SIZES | {"type_vocab_size": 1},
    "AlbertForMaskedLM": SIZES | {"embedding_size": 16},
    "ModernBertForMaskedLM": SIZES | {"global_attn_every_n_layers": 1, "norm_bias": True},
    "T5ForConditionalGeneration": T5 | {"num_decoder_layers": 3},
}
BRIEF = {"data.length": 16, "batch.size": 2, "eval.max_examples": 2}


def save_hf(name, **config):
    kind = getattr(hf, name)
    model = randomise(kind(kind.config_class(**config))).eval()
    model.save_pretrained("theirs", max_shard_size="50kB")
    train_tokenizer([ALICE[:9000]], 512).save(Path("theirs/tokenizer.json"))
    return model


def configure(folder, file="config.json", **changes):
    """None removes a key."""
    path = Path(folder, file)
    fields = (json.loads(path.read_bytes()) if path.exists() else {}) | changes
    path.write_text(json.dumps({k: v for k, v in fields.items() if v is not None}), "utf-8")


@pytest.mark.parametrize("name", VARIANTS)
def test_an_hf_class_comes_in_and_goes_out_unchanged(name, caplog):
    theirs = save_hf(name, **VARIANTS[name])
    caplog.clear()
    ours, tokenizer = load_model(Path("theirs"))
    assert not caplog.records
    assert_same_logits(ours, theirs)
    assert sum(weight.numel() for weight in ours.parameters()) == theirs.num_parameters()
    save_model(Path("rewritten"), ours, tokenizer)  # as after training
    for folder in (Path("rewritten"), shoestring.export("theirs", "copied")):
        again = stock_model(folder, ours.config.family)
        assert type(again) is type(theirs)
        assert_same_logits(ours, again)
        # Readers before transformers 5 do not know this key.
        configure(folder, rope_parameters=None)
        assert_same_logits(ours, stock_model(folder, ours.config.family))


@pytest.mark.parametrize("implementation", ["fastest", "transformers"])
def test_a_model_without_a_head_cannot_fill_masks(implementation):
    save_hf("BertModel", **SIZES)
    with pytest.raises(InputError, match="no head that predicts tokens"):
        shoestring.generate("theirs", "a [MASK]", settings={"model.implementation": implementation})


@pytest.mark.parametrize("name", VARIANTS)
def test_every_key_that_transformers_reads_is_accounted_for(name):
    theirs = save_hf(name, **VARIANTS[name])
    code = inspect.getsource(sys.modules[type(theirs).__module__])
    keys = {*re.findall(r'config(?:\.|, ")(\w+)', code), *theirs.config.to_dict()}
    keys |= {*theirs.config.attribute_map}
    config = load_model(Path("theirs"))[0].config
    assert FORMATS[config.design].list_unknown_keys(dict.fromkeys(keys), config) == []


LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("Qwen3ForCausalLM", {"rope_scaling": LINEAR}, "linear in rope_scaling"),
        ("Qwen3ForCausalLM", {"is_causal": False}, "is_causal"),
        ("Qwen2ForCausalLM", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("BertForMaskedLM", {"is_causal": True}, "is_causal"),
        ("GPT2LMHeadModel", {"num_attention_heads": 2}, "num_attention_heads"),
        ("ModernBertForMaskedLM", {"rope_parameters": {"full_attention": LINEAR}}, "rope_type"),
        ("T5ForConditionalGeneration", {"dense_act_fn": "mish"}, "activation mish"),
        (
            "ModernBertForMaskedLM",
            {"layer_types": ["full_attention", "sliding_attention"]},
            "local",
        ),
    ],
)
def test_a_field_that_our_layers_cannot_obey_leaves_the_model_to_transformers(name, changes, named):
    save_hf(name, **VARIANTS[name])
    configure("theirs", **changes)
    assert named in outline("theirs", None).origin.stock["reason"]
    if "layer_types" not in changes and "rope_parameters" not in changes:  # these are incomplete
        ours = open_model("theirs")[0]
        assert_same_logits(ours, stock_model("theirs", ours.config.family))
    exported = json.loads((shoestring.export("theirs", "again") / "config.json").read_bytes())
    assert exported.items() >= changes.items()


def test_a_sliding_window_does_not_shorten_the_context(corpus):
    theirs = save_hf("MistralForCausalLM", **SHARED, max_position_embeddings=64, sliding_window=8)
    ours = open_model("theirs")[0]
    assert ours.config.length == 64
    assert_same_logits(ours, theirs, length=40)
    run = shoestring.train(corpus, "1steps", from_model="theirs", settings=BRIEF, quiet=True)
    config = hf.AutoConfig.from_pretrained(run.model)
    assert (config.max_position_embeddings, config.sliding_window) == (64, 8)


@pytest.mark.parametrize("implementation", ["fastest", "transformers"])
@pytest.mark.parametrize(
    ("name", "pair", "has_segments"),
    [
        ("BertForMaskedLM", "[CLS] $A [SEP] [SEP] $B [SEP]", True),
        ("BertForMaskedLM", "[CLS] $A [SEP] [SEP]:1 $B:1 [SEP]:1", True),
        ("BertForMaskedLM", "[CLS] $A [SEP] $B:1 [SEP]:1", False),
        ("XLMRobertaForMaskedLM", "[CLS] $A [SEP] $B [SEP]", False),
    ],
)
def test_a_pair_is_framed_as_its_tokenizer_frames_it(name, pair, has_segments, implementation):
    def encode(folder):
        inputs = hf.AutoTokenizer.from_pretrained(folder)(*texts)
        return inputs.input_ids, inputs.get("token_type_ids", [0] * len(inputs.input_ids))

    save_hf(name, **VARIANTS[name])
    backend, texts = Tokenizer.from_file("theirs/tokenizer.json"), ("Alice was", "very tired")
    backend.add_special_tokens(["[CLS]", "[SEP]"])
    specials = [(word, backend.token_to_id(word)) for word in ("[CLS]", "[SEP]")]
    backend.post_processor = TemplateProcessing("[CLS] $A [SEP]", pair, specials)
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * has_segments]
    theirs = hf.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs)
    theirs.save_pretrained("theirs")
    model, tokenizer = open_model("theirs", asked=build({"model.implementation": implementation}))
    [ours] = frame([Example(*texts)], tokenizer, model.config, 64)
    ids, segments = encode("theirs")
    assert ours.ids == ids
    if model.config.segments > 1:
        assert [int(place >= ours.second) for place in range(len(ids))] == segments
    save_model(Path("rewritten"), model, tokenizer)
    assert encode("rewritten") == (ids, segments)


def test_dropout_that_our_layers_lack_is_kept_by_transformers(corpus):
    for name, rate, implementation in (
        ("even", 0.1, "shoestring"),
        ("uneven", 0.3, "transformers"),
    ):
        save_hf("BertForMaskedLM", **SIZES, attention_probs_dropout_prob=rate)
        run = shoestring.train(corpus, "1steps", from_model="theirs", out=name, settings=BRIEF)
        config = hf.AutoConfig.from_pretrained(run.model)
        assert (config.hidden_dropout_prob, config.attention_probs_dropout_prob) == (0.1, rate)
        assert run.summary["implementation"] == implementation


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Qwen3ForCausalLM", {"rope_scaling": STRETCH}),
        ("LlamaForCausalLM", {"original_max_position_embeddings": 16}),
        ("T5ForConditionalGeneration", {"dense_act_fn": "gelu"}),
    ],
)
def test_a_field_that_overrides_another_is_obeyed(name, changes):
    save_hf(name, **VARIANTS[name])
    configure("theirs", **changes)
    ours, tokenizer = open_model("theirs")
    save_model(Path("rewritten"), ours, tokenizer)
    for folder in ("theirs", "rewritten"):
        assert_same_logits(ours, stock_model(folder, ours.config.family))


def test_a_head_that_we_lack_is_exported_and_named_when_left_out(caplog):
    name = "BertForQuestionAnswering"
    theirs = save_hf(name, **SIZES, id2label={0: "O", 1: "B-PER"})
    again = type(theirs).from_pretrained(shoestring.export("theirs", "again"))
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    assert (again.config.architectures, again.config.id2label[1]) == ([name], "B-PER")
    assert "fill-mask" not in Path("again/README.md").read_text("utf-8")
    configure("theirs", made_up=1)
    open_model("theirs")
    assert "left out: qa_outputs.bias" in caplog.text
    assert "ignored: made_up" in caplog.text


def save_chat_model():
    save_hf("Qwen3ForCausalLM", **VARIANTS["Qwen3ForCausalLM"])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_file="theirs/tokenizer.json")
    tokenizer.add_special_tokens({"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"})
    tokenizer.chat_template = "<|im_start|>{{ messages[0].content }}<|im_end|>"
    tokenizer.save_pretrained("theirs")
    configure("theirs", "generation_config.json", do_sample=True, temperature=0.3)
    return tokenizer


@pytest.mark.parametrize("implementation", [None, "fastest", "transformers"])
def test_a_chat_model_keeps_its_conventions_when_exported_or_trained(implementation, corpus):
    theirs, turns = save_chat_model(), [{"role": "user", "content": "hi"}]
    settings, model = BRIEF | {"model.implementation": implementation}, "theirs"
    if implementation:
        model = shoestring.train(corpus, "1steps", from_model=model, settings=settings, quiet=True)
    for _ in range(2):
        again = hf.AutoTokenizer.from_pretrained(shoestring.export(model, "again"))
    assert again.apply_chat_template(turns) == theirs.apply_chat_template(turns)
    assert again("<|im_start|>").input_ids == [again.bos_token_id] == [theirs.bos_token_id]
    assert hf.GenerationConfig.from_pretrained("again").temperature == 0.3


def test_generate_follows_the_models_settings_and_names_the_rest(caplog):
    save_chat_model()
    configure("theirs", "generation_config.json", top_k=2, repetition_penalty=1.2)
    own = shoestring.generate("theirs", "Alice")
    assert "not applied: repetition_penalty" in caplog.text
    assert own == shoestring.generate("theirs", "Alice", temperature=0.3, top_k=2)
    assert own != shoestring.generate("theirs", "Alice", temperature=0.8, top_k=49)


@pytest.mark.parametrize("is_sharded", [True, False])
def test_stray_weights_are_neither_loaded_nor_exported(is_sharded):
    theirs = save_hf("Qwen2ForCausalLM", **SHARED)
    if not is_sharded:
        theirs.save_pretrained("theirs")
    save_file({"model.norm.weight": torch.zeros(32)}, "theirs/model_ema.safetensors")
    assert_same_logits(open_model("theirs")[0], theirs)
    assert not (shoestring.export("theirs", "again") / "model_ema.safetensors").exists()


def test_an_index_cannot_point_outside_its_folder():
    save_hf("Qwen2ForCausalLM", **SHARED)
    configure("theirs", "model.safetensors.index.json", weight_map={"a": "../b.safetensors"})
    with pytest.raises(InputError, match="not a safetensors file in that folder"):
        shoestring.export("theirs", "again")


def test_a_copy_holds_no_local_paths():
    save_hf("Qwen2ForCausalLM", **SHARED)
    configure("theirs", _name_or_path="acme/base", data="/home/acme/text")
    configure("theirs", "tokenizer_config.json", vocab_file="acme/vocab.json")
    Path("theirs/README.md").write_text("Tuned from /home/acme/base.", "utf-8")
    shard = next(Path("theirs").glob("*.safetensors"))
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    save_file(tensors, shard, {"format": "pt", "source": "/home/acme/base"})
    folder = shoestring.export("theirs", "again")
    assert not [path for path in folder.iterdir() if b"acme" in path.read_bytes()]
    stock_model(folder, "decoder")


def test_identity_follows_content_and_not_place(trained, corpus):
    first = model_identity(str(trained.folder))
    shutil.copytree(trained.model, "copy")
    Path("copy/README.md").unlink()
    assert model_identity("copy") == first
    seen = {first}
    for file in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        configure("copy", file, changed=True)
        seen.add(model_identity("copy"))
    save_file({"other": torch.zeros(1)}, "copy/model.safetensors")
    seen.add(model_identity("copy"))
    for step in (3, 5):
        train_until_killed(step, corpus, settings={"checkpoint.every": "2steps"})
        seen.add(model_identity("run"))
    assert len(seen) == 7
    assert model_identity(str(shutil.copytree("run", "moved"))) == model_identity("run")
    with pytest.raises(InputError, match="no model at nowhere"):
        model_identity("nowhere")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("dslim/bert-base-NER", "TokenClassification"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM"),
    ],
)
def test_a_hub_model_comes_out_as_it_went_in(name, auto):
    places, text = (name, shoestring.export(name, "again")), "<|im_start|>user\nhi<|im_end|>"
    theirs, again = map(getattr(hf, f"AutoModelFor{auto}").from_pretrained, places)
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    assert again.config.id2label == theirs.config.id2label
    theirs, again = map(hf.AutoTokenizer.from_pretrained, places)
    assert (again(text), again.chat_template) == (theirs(text), theirs.chat_template)
    assert re.fullmatch(f"{name}@[0-9a-f]{{40}}", model_identity(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prompt", "answer"),
    [
        ("distilbert/distilgpt2", "One, two, three,", "One, two, three, four"),
        ("google-bert/bert-base-uncased", "The [MASK] of France is Paris.", "The capital of"),
        ("FacebookAI/roberta-base", "The sky is [MASK].", "The sky is blue."),
        ("google/flan-t5-small", "Translate to German: Thank you.", "Danke"),
        ("google-t5/t5-small", "translate English to German: Thank you.", "Vielen Dank."),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "One, two, three,", "One, two, three, four"),
    ],
)
def test_published_weights(name, prompt, answer):
    ours, _ = open_model(name)
    auto = {"decoder": "CausalLM", "encoder": "MaskedLM", "seq2seq": "Seq2SeqLM"}[
        ours.config.family
    ]
    theirs = getattr(hf, f"AutoModelFor{auto}").from_pretrained(name, dtype="float32")
    assert_same_logits(ours, theirs, tolerance=1e-3)
    assert shoestring.generate(name, prompt, temperature=0, max_tokens=6).startswith(answer)
    save_model(folder := Path("again"), *open_model(name))  # as after training
    assert_same_logits(ours, stock_model(folder, ours.config.family), tolerance=1e-3)
    texts = ("Héllo 2024 猫", "And a second.")
    again, original = (hf.AutoTokenizer.from_pretrained(where) for where in (folder, name))
    assert again(*texts).input_ids == original(*texts).input_ids


@pytest.mark.slow
def test_a_published_tagger_tags_the_same_words_here_and_after_export():
    name, text = "dslim/bert-base-NER", "Ada Lovelace met Charles Babbage in London ."
    before, after = (
        [(each["word"], each["entity"]) for each in hf.pipeline("ner", str(place))(text)]
        for place in (name, shoestring.export(name, "again"))
    )
    [row] = shoestring.predict("again", shoestring.Texts([text]))
    assert before == after and ("London", "B-LOC") in after
    assert row["prediction"] == ["B-PER", "I-PER", "O", "B-PER", "I-PER", "O", "B-LOC", "O"]
