"""Exports, against transformers."""

import os
from pathlib import Path

import pytest
import torch
import transformers as hf
from support import ALICE, random_decoder

import shoestring
from shoestring.hub.folder import load_model, save_model
from shoestring.tokenizer.train import train_tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer([ALICE[:20_000]], 512)


def test_every_key_loads_untied(trained):
    model, report = hf.AutoModelForCausalLM.from_pretrained(trained.model, output_loading_info=True)
    assert type(model) is hf.Qwen3ForCausalLM
    assert not any(report.values())
    assert not torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)
    assert model.num_parameters() == trained.summary["parameters"]
    assert model.config.max_position_embeddings == 32


@pytest.mark.parametrize("length", [32, 600])  # either side of the switch between attention kernels
def test_logits_match_on_a_padded_batch(tokenizer, length):
    ours = random_decoder(length=length)
    save_model(Path("model"), ours, tokenizer)
    ids = torch.randint(512, (2, length), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(length) < torch.tensor([[length], [11]])
    theirs = hf.AutoModelForCausalLM.from_pretrained("model")(
        ids * mask, attention_mask=mask
    ).logits
    for model in (ours, load_model(Path("model"))[0]):
        torch.testing.assert_close(model(ids)[mask], theirs[mask], atol=1e-4, rtol=0)


def test_the_exported_tokenizer_gives_the_training_ids(tokenizer):
    save_model(Path("model"), random_decoder(), tokenizer)
    theirs = hf.AutoTokenizer.from_pretrained("model")
    for text in ["Héllo  2024", "e\u0301 猫が好き🙂\r\n", "[MASK] <|endoftext|>", " a .\n\n"]:
        assert theirs(text).input_ids == tokenizer.encode(text)
        assert theirs.decode(theirs(text).input_ids) == text
    assert theirs("a cat", "sat").input_ids == tokenizer.encode("a cat") + tokenizer.encode("sat")
    assert theirs.eos_token_id == tokenizer.end_id != theirs.pad_token_id


@pytest.mark.skipif(os.name == "nt", reason="POSIX permissions")
def test_everyone_can_read_an_export(trained):
    before = os.umask(0o022)
    try:
        folder = shoestring.export(trained, "shared")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o644}
    assert folder.stat().st_mode & 0o777 == 0o755
    for path in folder.iterdir():
        assert path.read_bytes() == (trained.model / path.name).read_bytes()
