import pytest
from support import metrics, train_tiny

from shoestring import InputError
from shoestring.budget.schedules import rate_factor
from shoestring.settings.keys import build
from shoestring.settings.validators import FACTORS, SHAPES

DEFAULT_FACTORS = "constant*linear_warmup*rsqrt_decay"


def schedule(name, **settings):
    return build({f"schedule.{k}": v for k, v in (settings | {"name": name}).items()}).schedule


@pytest.mark.parametrize(
    ("name", "settings", "factors"),
    [
        ("trapezoid", {}, [0, 0.5, 1, 1, 0.5, 0]),
        ("linear", {}, [0, 0.5, 1, 0.5, 0.25, 0]),
        ("polynomial", {"power": 2, "floor": 0.2}, [0, 0.5, 1, 0.4, 0.25, 0.2]),
        ("cosine", {}, [0, 0.5, 1, 0.5, 0.146447, 0]),
        ("half-start cosine", {}, [0.5, 0.75, 1, 0.50025, 0.146873, 0.0005]),
        ("one-cycle", {}, [0, 0.2, 0.4, 0.8, 0.4, 0]),
        ("inverse_root", {"cooldown": 0}, [0, 0.5, 1, 0.57735, 0.5, 0.447214]),
        ("inverse_root", {}, [0, 0.5, 1, 0.57735, 0.288675, 0]),
        ("t5_legacy", {"steps": 100_000}, [1, 1, 0.707107, 0.408248, 0.353553, 0]),
    ],
)
def test_shapes(name, settings, factors):
    shape = schedule(name, **{"warmup": "20%", "cooldown": 0.4} | settings)
    rates = [rate_factor(shape, 0, p) for p in (0, 0.1, 0.2, 0.6, 0.8, 1)]
    assert rates == pytest.approx(factors, abs=1e-6)


def test_the_triangle():
    rates = [rate_factor(schedule("triangle"), 0, p) for p in (0, 0.5, 0.75, 0.9)]
    assert rates == pytest.approx([0.25, 0.75, 1, 0.4])


def test_minigpts_rate():
    shape = schedule("floor_cosine", warmup=1000 / 21312)
    rates = [6e-4 * rate_factor(shape, t, t / 21312) for t in (0, 500, 1000, 11156, 21312)]
    assert rates == pytest.approx([6e-5, 3.3e-4, 6e-4, 3.3e-4, 6e-5])


@pytest.mark.parametrize(
    ("name", "step", "rate"),
    [
        (DEFAULT_FACTORS, 500, 0.0079057),
        (DEFAULT_FACTORS, 4000, 0.0079057),
        ("constant * rsqrt_normalized_decay", 4000, 0.25),
        ("decay_every", 45_000, 0.125),
        ("cosine_decay", 151_000, 0.25),
        ("linear_decay", 26_000, 0.375),
        ("linear_decay", 200_000, 0),
    ],
)
def test_factors_by_update_and_on_any_clock(name, step, rate):
    by_update = rate_factor(schedule(name), step, 0.5)
    by_progress = rate_factor(schedule(name, steps=10**6), 3, step / 10**6)
    assert 0.5 * by_update == 0.5 * by_progress == pytest.approx(rate, abs=1e-7)


def test_an_unknown_factor_is_refused():
    with pytest.raises(InputError, match=r"schedule\.name.*Did you mean rsqrt_decay"):
        schedule("constant*rsqrt")


def test_factors_fit_themselves_to_the_budget(corpus):
    run = train_tiny(corpus, "10240tokens", settings={"schedule.name": DEFAULT_FACTORS})
    rates = [line["lr"] for line in metrics(run)]
    assert max(rates) == pytest.approx(0.02, rel=0.01)
    assert rates[36] == pytest.approx(rates[9] / 2)


@pytest.mark.parametrize("name", SHAPES + FACTORS)
@pytest.mark.parametrize("warmup_steps", [0, 10])
def test_n5_rates_stay_within_the_peak_and_never_rise_after_the_end(name, warmup_steps):
    for steps in (1, 2, 10):
        shape = schedule(name, warmup=min(1, warmup_steps / steps), steps=steps)
        rates = [rate_factor(shape, step, step / steps) for step in range(3 * steps)]
        assert all(0 <= rate <= 1 for rate in rates)
        assert len(set(rates[steps:])) == 1
