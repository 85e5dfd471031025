"""Whose sampling settings hold: the user's, then the model's, then the command's."""

import json
from pathlib import Path

import gguf
import pytest
import transformers
from support import ALICE, random_decoder

import shoestring
from shoestring.hub.folder import save_model
from shoestring.tokenizer.train import train_tokenizer

TOKENIZER = train_tokenizer([ALICE[:20_000]], 512)
TEMPLATE = "{% for m in messages %}{{ m['content'] }}<|endoftext|>{% endfor %}"


def saved(folder, **generation):
    save_model(Path(folder), random_decoder(), TOKENIZER)
    Path(folder, "chat_template.jinja").write_text(TEMPLATE, "utf-8")
    path = Path(folder, "generation_config.json")
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | generation), "utf-8")
    return folder


def test_the_usual_values_beat_the_models_own_when_they_are_asked_for(cli):
    narrow = saved("narrow", do_sample=True, top_k=1, top_p=0.01)
    plain = saved("plain")
    words = ["Alice", "--max-tokens", 12, "--temperature", 1]
    greedy = shoestring.generate(plain, "Alice", max_tokens=12, temperature=0)
    assert cli("generate", narrow, *words, "--json").json["text"] == greedy
    asked = cli("generate", narrow, *words, "--top-k", 50, "--top-p", 1, "--json").json["text"]
    assert asked == cli("generate", plain, *words, "--json").json["text"] != greedy


def test_chat_samples_unless_the_model_says_otherwise(caplog):
    def answer(model, **sampling):
        return shoestring.chat(model, "Tea?", max_tokens=12, **sampling)[1]["content"]

    plain = saved("plain")
    greedy = saved("greedy", do_sample=False)
    assert answer(plain) == answer(plain, temperature=0.7, top_k=50, top_p=0.9)
    assert answer(plain) != answer(plain, temperature=0) == answer(greedy)
    assert "no effect" not in caplog.text
    assert answer(greedy, top_k=5) == answer(greedy)
    assert "no effect at temperature 0" in caplog.text


def test_an_export_tells_other_programs_how_we_sample(trained):
    stock = transformers.GenerationConfig.from_pretrained(trained.model)
    assert (stock.do_sample, stock.temperature, stock.top_k, stock.top_p) == (True, 0.8, 50, 1.0)
    folder = shoestring.export(trained, "out", format="gguf")
    fields = gguf.GGUFReader(folder / "model.gguf").fields
    assert fields["general.sampling.temp"].contents() == pytest.approx(0.8)
    assert fields["general.sampling.min_p"].contents() == 0
    lines = (folder / "Modelfile").read_text("utf-8").splitlines()
    assert {"PARAMETER temperature 0.8", "PARAMETER repeat_penalty 1.0"} <= set(lines)


@pytest.mark.parametrize(
    ("generation", "line"),
    [
        ({"do_sample": None, "top_p": None}, "PARAMETER top_p 0.9"),
        ({"do_sample": False}, "PARAMETER temperature 0.0"),
        ({"do_sample": True, "temperature": 0.3}, "PARAMETER temperature 0.3"),
    ],
)
def test_ollama_gets_a_chat_models_own_sampling_or_else_that_of_chat(generation, line):
    folder = shoestring.export(saved("talker", **generation), "out", format="gguf")
    assert line in (folder / "Modelfile").read_text("utf-8").splitlines()
