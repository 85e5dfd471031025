"""`plan --hardware`, against runs that others have published."""

import json

import pytest

import shoestring
from shoestring.planning.cards import CARDS, card_of

AS_PUBLISHED = {"model.size": "published"}
NANOCHAT = {"model.width": 1536, "model.layers": 24}
SPEEDRUN = {"model.width": 768, "model.layers": 11, "data.vocab_size": 50_304, "data.length": 2048}
# The cards, the recipe, its settings, what the run read, and the hours that it took.
PUBLISHED = {
    "MiniGPT": ("a100", "minigpt", AS_PUBLISHED, f"{26 * 3600 * 114_000}tokens", 26),
    "nanoT5": ("a100-80gb", "t5", AS_PUBLISHED, "65536steps", 10.2),
    "nanoT5, 256 rows": ("a100-80gb", "t5", AS_PUBLISHED | {"batch.size": 256}, "53332steps", 16),
    "ALBERT": ("64xv100-32gb", "albert", AS_PUBLISHED, "125000steps", 20),
    "llm.c": ("8xh100", "gpt2", AS_PUBLISHED, "10Btokens", 45 / 60),
    "modded-nanogpt": ("8xh100", "gpt", SPEEDRUN | {"compile": True}, "400Mtokens", 1.23 / 60),
    "nanochat": ("8xh100", "gpt", NANOCHAT, "5.84Btokens", 1.65),
}


def published_plan(name):
    hardware, recipe, settings, budget, _ = PUBLISHED[name]
    return shoestring.plan(budget=budget, recipe=recipe, settings=settings, hardware=hardware)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_time_is_within_a_factor_of_two_of_a_published_run(name):
    assert 1 / 2 < published_plan(name).seconds / 3600 / PUBLISHED[name][-1] < 2


def test_three_hours_on_eight_h100s_buy_about_nanochats_model(cli):
    words = ("plan", "--budget", "3h", "--hardware", "8xh100", "--corpus-tokens", "100B")
    plan = json.loads(cli(*words, "--json").out)
    model, batch = plan["settings"]["model"], plan["settings"]["batch"]
    assert 20 <= model["layers"] <= 26
    assert model["width"] == 64 * model["layers"] == 128 * model["heads"]
    assert batch["size"] * 2048 in (2**19, 2**20)
    assert plan["flops"] == pytest.approx(4.33e19 * 3 / 3.04, rel=0.25)  # as its log has them
    assert plan["seconds"] == pytest.approx(3 * 3600)
    assert 12 * plan["parameters"] < plan["memory_bytes"] < 80e9
    assert all(word in cli(*words).out for word in ("Estimate", "989 TFLOPs", "bf16", "exchanges"))


@pytest.mark.parametrize("recipe", shoestring.recipes())
def test_any_recipe_gets_a_plan_that_fits_a_small_card(recipe):
    plan = shoestring.plan(budget="1e19flops", recipe=recipe, hardware="t4", corpus_tokens=1e15)
    assert plan.settings.precision == "fp16"
    assert plan.memory_bytes < 16e9
    assert plan.seconds > 1e19 / 65e12


def test_the_units_of_budget_agree():
    def plan(budget):
        settings = NANOCHAT | {"batch.size": 256, "data.length": 2048}
        return shoestring.plan((), budget, settings=settings, hardware="4xa100", corpus_tokens="5B")

    timed = plan("10h")
    for unit in ("tokens", "steps", "flops", "epochs"):
        assert plan(f"{getattr(timed, unit)}{unit}").seconds == pytest.approx(36_000, rel=0.001)


def test_a_corpus_is_sized_without_tokenizing_it(corpus, tmp_path):
    plan = shoestring.plan(corpus, "1epochs", hardware="l4")
    assert plan.corpus_tokens == pytest.approx(corpus.stat().st_size / 4, rel=0.01)
    report = shoestring.prepare(corpus, tmp_path / "ready", settings={"data.vocab_size": 512})
    plan = shoestring.plan(tmp_path / "ready", "1epochs", hardware="l4")
    assert plan.vocab_size == 512
    assert plan.corpus_tokens == pytest.approx(report["tokens"] - report["valid_tokens"], rel=0.05)


@pytest.mark.parametrize(
    ("hardware", "given", "remedy"),
    [
        ("8xa100", {"model.width": 2560, "model.layers": 40}, {"parallel.strategy": "fsdp"}),
        ("a100", NANOCHAT | {"data.length": 65_536}, {"parallel.recompute": "true"}),
    ],
)
def test_a_model_that_does_not_fit_is_told_what_would(hardware, given, remedy, caplog):
    assert shoestring.plan((), "1Btokens", settings=given, hardware=hardware).memory_bytes > 34e9
    assert "--set {}={} would make".format(*next(iter(remedy.items()))) in caplog.text
    caplog.clear()
    plan = shoestring.plan((), "1Btokens", settings=given | remedy, hardware=hardware)
    assert plan.memory_bytes < 40e9
    assert not caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hardware": "8xh900"}, "Choose from: t4, v100"),
        ({"hardware": "0xh100"}, "from 1 to"),
        ({"hardware": "t4", "corpus_tokens": "plenty"}, "like 500M"),
        ({"hardware": "t4", "corpus_tokens": 0}, "like 500M"),
        ({"hardware": "t4", "prices": "t5"}, "Leave one out"),
        ({"hardware": "t4", "budget": "2epochs"}, "--corpus-tokens"),
        ({"hardware": "t4", "budget": None}, "no budget"),
    ],
)
def test_what_cannot_be_estimated_is_refused(arguments, message):
    with pytest.raises(shoestring.InputError, match=message):
        shoestring.plan(**{"budget": "1h"} | arguments)


def test_torchs_names_lead_to_their_cards():
    names = {
        "Tesla T4": "t4",
        "Tesla V100-SXM2-32GB": "v100-32gb",
        "NVIDIA L4": "l4",
        "NVIDIA L40S": "l40s",
        "NVIDIA A10G": "a10g",
        "NVIDIA GeForce RTX 4090": "rtx4090",
        "NVIDIA RTX A6000": "a6000",
        "NVIDIA A100-SXM4-40GB": "a100",
        "NVIDIA A100 80GB PCIe": "a100-80gb",
        "NVIDIA H100 80GB HBM3": "h100",
        "NVIDIA H100 PCIe": "h100-pcie",
        "NVIDIA H200": "h200",
        "NVIDIA GeForce RTX 4090 Laptop GPU": None,
        "NVIDIA RTX A4000": None,
    }
    assert {name: card_of(name) for name in names} == {n: CARDS.get(k) for n, k in names.items()}
