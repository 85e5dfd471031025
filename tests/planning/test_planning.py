import math
from pathlib import Path

import pytest
from support import TINY, train_tiny

import shoestring
from shoestring.budget.flops import block_weights
from shoestring.budget.plans import plan_update
from shoestring.distributed.device import Hardware
from shoestring.planning.cost import Resources, mean_flops_per_token, tokens_bought
from shoestring.planning.sizing import size_run
from shoestring.settings.keys import as_flat, build
from shoestring.settings.request import Request

PUBLISHED = {"model.size": "published"}


def weights_of(settings):
    return settings.model.layers * block_weights(settings.architecture())


def sized(budget, means, **overrides):
    return size_run(Request.gather({"budget": budget}, overrides=overrides), means)


def test_twenty_seconds_on_a_laptop():
    means = Resources(corpus_tokens=2e7, flops_per_second=5e10)
    settings = sized("20s", means)
    assert 48 <= settings.model.width <= 128
    assert tokens_bought(settings, means) / (settings.batch.size * settings.data.length) > 100


def test_a_day_on_eight_gpus():
    means = Resources(corpus_tokens=1e11, accelerators=8, flops_per_second=8 * 4e14)
    settings = sized("24h", means)
    weights = weights_of(settings)
    assert 0.8e9 < weights < 2.5e9
    assert 12 < tokens_bought(settings, means) / weights < 35
    assert 2**18 <= settings.batch.size * settings.data.length <= 2**21
    assert (settings.data.length, settings.softmax.sampled_until) == (2048, 0)


def test_more_compute_never_buys_a_smaller_model():
    runs = [sized(f"1e{power}flops", Resources(1e12)) for power in range(9, 23)]
    weights = [weights_of(settings) for settings in runs]
    assert weights == sorted(weights)
    assert all(math.isfinite(mean_flops_per_token(settings)) for settings in runs)


def test_a_small_corpus_gets_a_small_and_restrained_model():
    small, large = (sized("1e16flops", Resources(tokens)) for tokens in (1e5, 1e10))
    assert weights_of(small) < weights_of(large) / 20
    assert small.model.dropout > large.model.dropout == 0
    assert small.optimizer.head_decay > 10 * large.optimizer.head_decay


@pytest.mark.parametrize(
    "fixed", [{"model.width": 100}, {"model.heads": 6}, {"model.layers": 7}, {"batch.size": 7}]
)
def test_sizing_works_around_what_is_fixed(fixed):
    settings = sized("1e14flops", Resources(1e9), **fixed)
    [(key, value)] = fixed.items()
    section, name = key.split(".")
    assert getattr(getattr(settings, section), name) == value


RAMP = {"batch.size": 64, "batch.ramp_step": 1, "batch.ramp_until": 0.6}
TABLE = {"batch.size": 32, "batch.accumulation": [[0, 1], [20, 16]]}


@pytest.mark.parametrize(
    ("budget", "settings"),
    [
        ("30ktokens", RAMP | {"recipe": "crammed-bert"}),
        ("1epochs", RAMP),
        ("30ktokens", RAMP | {"max_steps": 12}),
        ("7steps", RAMP),
        ("10ktokens", TABLE),
        ("10ktokens", TABLE | {"schedule.steps": 50, "recipe": "t5"}),
        ("30steps", TABLE | {"max_steps": 21}),
        ("8ktokens", {"optimizer.name": "sophia", "optimizer.curvature_every": 2}),
    ],
)
def test_the_forecast_counts_the_updates_that_the_run_makes(corpus, budget, settings):
    plan = shoestring.plan(corpus, budget, settings=TINY | settings)
    summary = train_tiny(corpus, budget, settings=settings).summary
    assert plan.steps == pytest.approx(summary["steps"], abs=2)  # the last ones are trimmed
    assert plan.tokens == pytest.approx(summary["tokens"], rel=0.04)


def test_the_probe_charges_one_optimizer_step_to_an_update(corpus, monkeypatch):
    """On a clock where a row takes 1 ms and a step 300 ms, an update of 16 rows takes 316 ms."""

    def time_by_kind(hardware, work, repeats, *_):
        is_step = work.func.__name__ == "step"
        return [0.3 if is_step else 0.001 * work.args[0].rows] * repeats

    monkeypatch.setattr(Hardware, "time", time_by_kind)
    settings = {"batch.size": 16, "batch.micro": 1, "recipe": "gpt2", "data.cache": "own-cache"}
    plan = shoestring.plan(corpus, "31.6s", settings=TINY | settings)
    assert plan.steps == pytest.approx(100, rel=0.05)


def test_a_plan_says_who_decided_each_setting(corpus):
    Path("c.yaml").write_text("seed: 3\nmodel: {layers: 1}", encoding="utf-8")
    plan = shoestring.plan(corpus, "2steps", config="c.yaml", settings=TINY)
    expected = {
        "recovery.policy": "default",
        "optimizer.name": "recipe",
        "optimizer.lr": "sizing",
        "data.max_bytes": "data",
        "compile": "hardware",
        "seed": "config",
        "corpus": "flag",
        "budget": "flag",
        "model.layers": "set",
        "device": "set",
    }
    assert {key: plan.origins[key] for key in expected} == expected
    assert plan.as_json()["origins"].keys() == as_flat(plan.settings).keys()


def test_pretraining_refuses_to_cross_validate(corpus):
    with pytest.raises(shoestring.InputError, match=r"task\.folds is for fine-tuning"):
        train_tiny(corpus, "1steps", settings={"task.folds": 3})


def test_a_trained_model_decides_its_own_sizes(corpus, trained):
    plan = shoestring.plan(corpus, "2steps", from_model=trained, settings={"model.layers": 2})
    origins = [plan.origins[key] for key in ("model.width", "optimizer.name", "model.layers")]
    assert origins == ["model", "model", "set"]


def test_the_latest_row_of_an_accumulation_table_applies():
    settings = build({"batch.size": 6, "batch.accumulation": [[0, 1], [5, 4], [9, 2]]})
    assert [plan_update(settings, step, 0).rows for step in (0, 4, 5, 8, 9)] == [3, 3, 12, 12, 6]
    minigpt = sized("1h", Resources(1e9, flops_per_second=1e12), recipe="minigpt", **PUBLISHED)
    rows = [plan_update(minigpt, 0, t / 21312).rows for t in (8749, 8750, 13125)]
    assert rows == [512, 1024, 2048]
