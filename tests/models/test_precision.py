import pytest
import torch
from support import tiny_settings

from shoestring.models.init import init_model
from shoestring.store.load_model import open_model


def gap_in_fp16(model, ids):
    with torch.no_grad():
        exact = model(ids, decoder_ids=ids)
        with torch.autocast("cpu", torch.float16):
            return (model(ids, decoder_ids=ids) - exact).norm() / exact.norm()


def test_a_t5_whose_feed_forward_passes_the_range_of_fp16_stays_right():
    torch.manual_seed(0)
    model = init_model(tiny_settings(**{"model.design": "t5"}).architecture(), "fan_in").eval()
    model.stack.blocks[0].feed_forward.out.weight.data *= 2e5
    assert gap_in_fp16(model, torch.arange(20, 36)[None]) < 0.02


@pytest.mark.slow
def test_flan_t5_works_in_fp16():
    model, tokenizer = open_model("google/flan-t5-small")
    ids = [*tokenizer.encode("Translate to German: How old are you?"), tokenizer.end_id]
    assert gap_in_fp16(model, torch.tensor([ids])) < 0.02
