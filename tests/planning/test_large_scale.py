"""Defaults beyond our own sweeps, and on accelerators. The references are nanochat's."""

import logging
import re
from dataclasses import dataclass

import pytest
import torch
from support import TINY

from shoestring.distributed.device import Hardware
from shoestring.planning.cost import Resources, tokens_bought
from shoestring.planning.memory import peak_memory
from shoestring.planning.pretrain import plan_pretraining
from shoestring.planning.sizing import apply_rules, size_run
from shoestring.settings.keys import as_flat
from shoestring.settings.request import Request

CPU, GPU = Resources(1e12), Resources(1e12, accelerators=1)
FAST_RECIPES = ["gpt", "gpt-max", "encoder", "seq2seq"]
PLAIN = {
    "optimizer.rounds": 5,
    "optimizer.tables": "dense",
    "model.spelling": False,
    "batch.short_until": 0,
    "softmax.sampled_until": 0,
}


def asking(budget, **given):
    return Request.gather({"budget": budget}, overrides=given)


def for_tokens(tokens, resources=GPU, **given):
    return apply_rules(asking(f"{tokens:.0f}tokens", **given), resources, tokens).settings


@dataclass(frozen=True)
class Accelerator(Hardware):
    """Plans like one, and computes on the CPU."""

    room: float = 8e10
    is_accelerator = True

    def free_memory(self):
        return self.room


def planned(corpus, budget, room=8e10, **given):
    hardware = Accelerator(torch.device("cpu"), "fp32", room=room)
    return plan_pretraining(asking(budget, corpus=str(corpus), **given), hardware).forecast


def test_nanochats_reference_run_gets_nanochats_settings():
    settings = for_tokens(1.32e9)
    model, optimizer, schedule = settings.model, settings.optimizer, settings.schedule
    assert (model.width, model.layers, model.heads) == (768, 12, 6)
    assert (settings.data.vocab_size, settings.data.length) == (32_768, 2048)
    assert settings.batch.size * 2048 == 524_288
    rates = [optimizer.lr * by for by in (1, optimizer.embedding_scale, optimizer.head_scale)]
    assert rates == pytest.approx([0.02, 0.2, 0.004])
    assert (optimizer.beta1, optimizer.beta2) == (0.8, 0.95)
    assert schedule.warmup * 1.32e9 / 524_288 == pytest.approx(40, rel=0.01)
    assert schedule.cooldown == 0.65


def test_rates_and_decay_scale_as_in_nanochat():
    small, large = for_tokens(1.32e9).optimizer, (settings := for_tokens(9e9)).optimizer
    assert (settings.model.layers, settings.batch.size * 2048) == (24, 2**20)
    assert large.lr == pytest.approx(small.lr * 2**0.5, rel=0.01)
    assert large.head_scale == pytest.approx(small.head_scale * (768 / 1536) ** 0.5, rel=0.01)
    assert large.weight_decay == pytest.approx(small.weight_decay * 2**0.5 * 1.32 / 9, rel=0.01)


@pytest.mark.parametrize("recipe", FAST_RECIPES)
def test_short_cuts_end_where_their_evidence_does(recipe):
    small = as_flat(for_tokens(1e6, CPU, recipe=recipe))
    for tokens, resources in ((5e9, CPU), (3e8, GPU)):
        large = as_flat(for_tokens(tokens, resources, recipe=recipe))
        assert all(small[key] != plain == large[key] for key, plain in PLAIN.items())
        assert large["model.window"] is None
        assert not large["model.induction"]


def test_a_short_cut_that_was_asked_for_stays():
    given = {"optimizer.rounds": 3, "optimizer.tables": "rows", "model.spelling": True}
    given |= {"batch.short_until": 0.7, "softmax.sampled_until": 1, "model.window": 64}
    assert given.items() <= as_flat(for_tokens(1e10, recipe="encoder", **given)).items()


def test_a_wide_embedder_keeps_its_window_and_its_rate():
    settings = for_tokens(1e8, recipe="embedder", **{"model.width": 384})
    assert (settings.model.window, settings.optimizer.lr) == (16, 0.02)


def test_an_accelerator_never_samples_the_softmax_unasked():
    assert for_tokens(1e6, CPU).softmax.sampled_until == 1
    assert for_tokens(1e6, GPU).softmax.sampled_until == 0


def test_twice_the_steps_do_not_buy_a_run_of_another_order():
    short, long = (tokens_bought(size_run(asking(f"{n}steps"), GPU), GPU) for n in (3000, 6000))
    assert long < 10 * short


@pytest.mark.parametrize("recipe", ["gpt", "t5"])
def test_sizing_keeps_to_the_devices_memory(recipe):
    request = asking("1e21flops", recipe=recipe)
    sizes = [size_run(request, Resources(1e12, 1, device_bytes=room)) for room in (8e9, 1e12)]
    peaks = [peak_memory(s, s.architecture(), 1, precision="bf16", compiled=False) for s in sizes]
    assert 3e9 < peaks[0] < 8e9 < peaks[1]


def test_the_micro_batch_follows_free_memory(corpus):
    given = TINY | {"batch.size": 512}
    assert planned(corpus, "2steps", **given).settings.batch.micro == 512
    assert planned(corpus, "2steps", 2e7, **given).settings.batch.micro in (16, 32, 64)
    assert planned(corpus, "2steps", **given, **{"batch.micro": 3}).settings.batch.micro == 3


@pytest.mark.parametrize("budget", ["50Mtokens", "1e13flops", "100000steps", "900epochs"])
def test_a_budget_too_large_for_its_text_is_told_what_would_do(corpus, budget, caplog):
    with caplog.at_level(logging.WARNING):
        plan = planned(corpus, budget, **TINY)
    enough = re.search(r"--budget (\S+) would do", caplog.text)[1]
    assert planned(corpus, enough, **TINY).epochs == pytest.approx(592, rel=0.06)
    assert plan.epochs > 800
    assert ("50M tokens (0.2 GB)" in caplog.text) == (budget == "50Mtokens")
