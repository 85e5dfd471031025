import pytest

from shoestring.budget.clock import Clock
from shoestring.budget.flops import block_weights, head_flops, stack_flops
from shoestring.budget.plans import plan_update
from shoestring.events import Usage
from shoestring.settings.architecture import Architecture
from shoestring.settings.keys import build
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
            clock.charge(Usage(seconds=seconds, steps=1), rows=1, bill=None)
        assert clock.usage.steps == updates


@pytest.mark.parametrize(("interval", "due"), [("30%", [3, 6, 9]), ("400tokens", [4, 8])])
def test_intervals_in_any_unit(interval, due):
    clock, found = Clock(parse_budget("10steps")), []
    while not clock.exhausted:
        before = clock.usage
        clock.charge(Usage(steps=1, tokens=100), rows=1, bill=None)
        found += [clock.usage.steps] * clock.crossed(parse_interval(interval), before)
    assert found == due
