"""Grids, the search for a rate, scaling laws and the tidy table."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from support import TINY, train_tiny

import shoestring
from shoestring import InputError
from shoestring.study.charts import scaling_charts
from shoestring.study.scaling import Point, fit_scaling
from shoestring.study.variants import parse_variants

ALPHA, BETA = 0.34, 0.28  # of Hoffmann et al.'s L = E + A/N^α + B/D^β


def loss_of(size, flops):
    return 1.69 + 406.4 / size**ALPHA + 410.7 / (flops / 6 / size) ** BETA


def best_size(flops):
    scale = (ALPHA * 406.4 / (BETA * 410.7)) ** (1 / (ALPHA + BETA))
    return scale * (flops / 6) ** (BETA / (ALPHA + BETA))


def runs(seed=0, noise=0.005, budgets=(1e15, 1e16, 1e17), factors=(1 / 4, 1 / 2, 1, 2, 4)):
    random = np.random.default_rng(seed)
    return [
        Point(flops, size, flops / 6 / size, loss_of(size, flops) + noise * random.normal())
        for flops in budgets
        for size in best_size(flops) * np.array(factors)
        for _ in range(2)
    ]


@pytest.mark.parametrize("noise", [0.03, 0.01])
def test_intervals_cover_the_truth_about_as_often_as_they_claim(noise):
    fits = [fit_scaling(runs(seed, noise), seed) for seed in range(100)]
    truths = [
        ("exponents", "parameters", BETA / (ALPHA + BETA)),
        ("exponents", "tokens", ALPHA / (ALPHA + BETA)),
        ("exponents", "loss", -ALPHA * BETA / (ALPHA + BETA)),
        ("forecast", "parameters", best_size(1e18)),
        ("forecast", "loss", loss_of(best_size(1e18), 1e18)),
    ]
    for part, key, truth in truths:
        intervals = [fit[part][key]["interval"] for fit in fits]
        assert 88 <= sum(low <= truth <= high for low, high in intervals) <= 99, (part, key)


@pytest.mark.parametrize(
    ("points", "problem"),
    [
        (runs(budgets=(1e15, 1e16)), "needs 3 budgets"),
        (runs(factors=(1, 2)), "fewer than 3 sizes"),
        (runs(factors=(1 / 16, 1 / 8, 1 / 4), noise=0), "Add larger"),
        (runs(factors=(0.99, 1, 1.01), noise=0.1), "noise|outside"),
        (runs(factors=(0.5, 1, 2))[::2], "Add seeds"),
    ],
)
def test_runs_that_cannot_support_a_fit_are_said_to(points, problem):
    assert any(word in fit_scaling(points)["problem"] for word in problem.split("|"))


def test_larger_sizes_are_not_advised_under_a_budget_of_steps():
    points = runs(factors=(1 / 16, 1 / 8, 1 / 4), noise=0)
    assert "1e+15 flops" in fit_scaling(points)["problem"]
    assert "budgets of time or FLOPs" in fit_scaling(points, unit="steps")["problem"]


def test_a_fit_is_drawn():
    charts = scaling_charts(runs(), fit_scaling(runs()), "loss", "flops")
    assert len(charts) > 1
    assert all(ElementTree.fromstring(svg).tag.endswith("svg") for svg in charts.values())


def test_a_grid_gives_every_variant_every_combination():
    found = parse_variants(["a:", "b:batch.size=2"], None, ["model.layers=1,2"])
    assert [*found.values()] == [
        more | {"model.layers": n} for more in ({}, {"batch.size": 2}) for n in (1, 2)
    ]
    for grid, message in [("model.layers=", "no values"), ("model.layer=1,2", "model.layers")]:
        with pytest.raises(InputError, match=message):
            parse_variants([], None, [grid])
    with pytest.raises(InputError, match="Keep one"):
        parse_variants(["a:model.layers=3"], None, ["model.layers=1,2"])


def test_a_grid_is_run_drawn_and_tabled(corpus):
    grid = {"model.layers": [1, 2], "model.width": [32, 64]}
    settings = {key: value for key, value in TINY.items() if key not in grid}
    summary = shoestring.compare(
        corpus, ["2steps", "4steps"], out="study", grid=grid, seeds=1, settings=settings, quiet=True
    )
    assert "needs 3 budgets" in summary["scaling"]["problem"]
    alone = train_tiny(corpus)
    table = pd.DataFrame(shoestring.results(["study", alone]))
    assert len(table) == 9
    last = table[table.budget == "4steps"]
    assert [*last[summary["metric"]]] == [row["mean"] for row in summary["variants"]]
    assert [*last["model.width"]] == [32, 64, 32, 64]
    shoestring.report("study", svg="charts")
    assert "model.layers" in Path("charts/grid-at-4steps.svg").read_text("utf-8")
    assert "No fit" in Path("study/report-scaling.csv").read_text("utf-8")
    with pytest.raises(InputError, match="--svg"):
        shoestring.report("study", svg="charts")


def test_the_search_goes_on_until_its_best_rate_is_not_at_an_edge(corpus):
    variants = {"low": {"optimizer.lr": 0.002}, "hopeless": {"optimizer.lr": 1e-7}}
    summary = shoestring.compare(
        corpus, "8steps", out="s", variants=variants, seeds=1, search=3, settings=TINY, quiet=True
    )
    low, hopeless = summary["variants"]
    assert low["lr"] > 0.004
    assert not low["lr_at_edge"]
    assert (hopeless["lr"], hopeless["lr_at_edge"]) == (pytest.approx(64e-7), True)
