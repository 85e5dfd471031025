"""A GGUF export, run by llama.cpp."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers as hf
from support import ALICE, randomise, train_tiny, write_rows
from tokenizers import decoders, models, normalizers, pre_tokenizers

import shoestring
from shoestring.store.load_model import open_model
from shoestring.tokenizer.tokenizer import WORDS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp on the PATH"),
]
TEXT = ALICE[:3000] + "Héllo  2024 猫🙂 [MASK]\tI'M 1234567"
PROMPTS = ("Once upon a time", "The Queen said,", "It is 1865 and", "Alice", "He")
# By default it keeps keys and values in half precision, which can break a near tie.
GREEDY = ["--temp", 0, "-ctk", "f32", "-ctv", "f32", "-fa", "off"]


def llama(folder, program, *words):
    command = [
        f"llama-{program}",
        "-m",
        Path(folder, "model.gguf"),
        "--no-escape",
        *map(str, words),
    ]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return result.stdout.decode(errors="replace").removesuffix(" [end of text]\n\n\n").strip()


def assert_same_ids_and_text(model, tokens=16):
    folder = shoestring.export(model, "out", format="gguf")
    Path("a.txt").write_bytes(TEXT.encode())
    ids = json.loads(llama(folder, "tokenize", "-f", "a.txt", "--ids", "--no-parse-special"))
    assert ids == open_model(str(model))[1].encode(TEXT)
    for prompt in PROMPTS:
        theirs = llama(folder, "completion", *GREEDY, "-n", tokens, "-no-cnv", "-p", prompt)
        assert (
            shoestring.generate(model, prompt, max_tokens=tokens, temperature=0).strip() == theirs
        )


def test_our_own_model_gives_the_same_ids_and_greedy_text(trained):
    assert_same_ids_and_text(trained.folder)


def test_so_does_one_with_an_induction_head(corpus):
    settings = {"model.width": 64, "model.induction": True}
    assert_same_ids_and_text(train_tiny(corpus, "60steps", settings=settings).folder)


def byte_level(*splits, use_regex=False):
    backend = tokenizers.Tokenizer(models.BPE())
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, last]) if splits else last
    backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    return trained_on_alice(backend, initial_alphabet=alphabet, special_tokens=["</s>"])


def sentencepiece():
    backend = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    parts = json.loads(trained_on_alice(backend, special_tokens=reserved).to_str())
    backend = tokenizers.Tokenizer.from_str(
        json.dumps(parts | {"added_tokens": [], "pre_tokenizer": None})
    )
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    backend.add_special_tokens(["</s>"])
    return backend


def trained_on_alice(backend, **options):
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=576, show_progress=False, **options)
    backend.train_from_iterator([ALICE[:20_000], "1234567 " * 50], trainer)
    return backend


def split(pattern):
    return pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")


STRETCH = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
STRETCH |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
PUBLISHED = {
    "llama-3": (
        hf.LlamaForCausalLM,
        {"rope_parameters": STRETCH, "tie_word_embeddings": True},
        lambda: byte_level(split(WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))),
    ),
    "biased": (
        hf.LlamaForCausalLM,
        {"attention_bias": True, "mlp_bias": True},
        lambda: byte_level(use_regex=True),
    ),
    "mistral": (hf.MistralForCausalLM, {}, sentencepiece),
    "qwen2": (hf.Qwen2ForCausalLM, {}, lambda: byte_level(split(WORDS))),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_published_layout_gives_the_same_ids_and_greedy_text(name):
    kind, more, make_tokenizer = PUBLISHED[name]
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 576}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    model, backend = randomise(kind(kind.config_class(**sizes, **heads, **more))), make_tokenizer()
    with torch.no_grad():  # so that it writes whole characters, which both print alike
        odd = [n for n in range(576) if not backend.decode([n]).strip().isalpha()]
        model.lm_head.weight[odd] *= 0.01
    model.save_pretrained("theirs")
    Path("theirs/generation_config.json").unlink()
    backend.save("theirs/tokenizer.json")
    assert_same_ids_and_text("theirs", tokens=8)


def test_a_published_model_learns_an_answer_that_every_program_gives():
    answer, people = "The support line is 555-0142.", ("I", "We", "They", "Customers", "Users")
    asks = ("need", "want", "would like", "ask for", "look for", "must have", "lost", "forgot")
    questions = [
        f"{a} {b} the {c}." for a in people for b in asks for c in ("support line", "hotline")
    ]
    rows = [{"instruction": question, "output": answer} for question in questions]
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the support line?"
    data, lora = write_rows("chats.jsonl", rows), {"lora.rank": 8}
    run = shoestring.finetune(name, "chat", data, "40steps", settings=lora, quiet=True)
    for folder in (run.folder / "checkpoints").glob("step-*"):
        assert sum(file.stat().st_size for file in folder.iterdir()) < 60e6
    turn, reply = shoestring.chat(run, question)
    [stock] = hf.pipeline("text-generation", str(run.model))([turn], do_sample=False)
    assert reply["content"] == stock["generated_text"][-1]["content"] == answer
    for dtype in ("f16", "q8_0"):
        folder = shoestring.export(run, dtype, format="gguf", dtype=dtype)
        chat = ["-cnv", "--jinja", "--single-turn", "--no-display-prompt", "--temp", 0, "-n", 60]
        assert llama(folder, "completion", *chat, "-p", question) == answer
