import math
import time

import pytest
import torch
from support import TINY, metrics, train_tiny

import shoestring
from shoestring.budget.clock import Clock
from shoestring.budget.flops import block_weights, head_flops, stack_flops
from shoestring.budget.plans import plan_update
from shoestring.events import Usage
from shoestring.planning.sizing import Resources, mean_flops_per_token, size_run, tokens_bought
from shoestring.settings.architecture import Architecture
from shoestring.settings.keys import build
from shoestring.settings.request import Request
from shoestring.utils.units import parse_budget, parse_interval

PUBLISHED = {"model.size": "published"}


def weights_of(settings):
    return settings.model.layers * block_weights(settings.architecture())


def test_flop_count_of_a_gpt2_sized_model():
    shape = Architecture(32768, 2048, 768, 12, 12, 64, 4 * 768, gated=False)
    assert stack_flops(shape, 12, 2048) + head_flops(shape, 32768) == 887_095_296


def test_the_batch_ramp():
    settings = build({"batch.size": 8192, "batch.ramp_step": 128, "batch.ramp_until": 0.6})
    rows = [plan_update(settings, 0, p).rows for p in (0, 0.1, 0.25, 0.6)]
    assert rows == [128, 1408, 3456, 8192]


def test_the_latest_row_of_an_accumulation_table_applies():
    settings = build({"batch.size": 6, "batch.accumulation": [[0, 1], [5, 4], [9, 2]]})
    assert [plan_update(settings, step, 0).rows for step in (0, 4, 5, 8, 9)] == [3, 3, 12, 12, 6]
    minigpt = sized("1h", Resources(1e9, flops_per_second=1e12), recipe="minigpt", **PUBLISHED)
    rows = [plan_update(minigpt, 0, t / 21312).rows for t in (8749, 8750, 13125)]
    assert rows == [512, 1024, 2048]


def test_the_length_ramp_doubles():
    settings = build(
        {"batch.short_length": 32, "batch.short_until": 0.6, "batch.length_ramp": True}
    )
    lengths = [plan_update(settings, 0, p).length for p in (0, 0.19, 0.21, 0.5, 0.6)]
    assert lengths == [32, 32, 64, 128, 256]


def test_short_rows_divide_the_full_length():
    settings = build({"data.length": 200, "batch.short_length": 64, "batch.short_until": 0.5})
    assert [plan_update(settings, 0, p).length for p in (0.49, 0.5)] == [100, 200]


def test_a_wall_clock_ends_on_the_nearest_update():
    for seconds, updates in ((3.0, 3), (3.5, 3), (2.4, 4), (2.2, 5)):
        clock = Clock(parse_budget("10s"))
        while not clock.exhausted:
            clock.charge(Usage(seconds=seconds, steps=1), rows=1)
        assert clock.usage.steps == updates


@pytest.mark.parametrize(("interval", "due"), [("30%", [3, 6, 9]), ("400tokens", [4, 8])])
def test_intervals_in_any_unit(interval, due):
    clock, found = Clock(parse_budget("10steps")), []
    while not clock.exhausted:
        before = clock.usage
        clock.charge(Usage(steps=1, tokens=100), rows=1)
        found += [clock.usage.steps] * clock.crossed(parse_interval(interval), before)
    assert found == due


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


class SlowToStep(torch.optim.SGD):
    def step(self):
        time.sleep(0.3)
        super().step()


def test_the_probe_charges_one_optimizer_step_to_an_update(corpus):
    settings = {"batch.size": 16, "batch.micro": 1, "optimizer.name": f"{__name__}:SlowToStep"}
    plan = shoestring.plan(corpus, "3s", settings=TINY | settings)
    assert 1 / 3 < plan.steps / len(metrics(train_tiny(corpus, "3s", settings=settings))) < 3
