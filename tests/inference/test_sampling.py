"""Whose sampling settings hold: the user's, then the model's, then the command's."""

import json
from pathlib import Path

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
