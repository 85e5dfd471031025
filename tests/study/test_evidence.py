"""A comparison can grow, says one line of each run, and reports what its verdicts rest on."""

import base64
import csv
import re
from pathlib import Path

import pytest
from support import TINY, flags, snapshot

import shoestring
from shoestring import InputError

VARIANTS = {"base": {}, "slow": {"optimizer.lr": 1e-4}}
LION = {"lion": {"optimizer.name": "lion"}}
SETTINGS = TINY | {"eval.every": None, "eval.max_examples": 8}


def compare(corpus, budget="6steps", out="out", variants=VARIANTS, settings=SETTINGS, **options):
    return shoestring.compare(
        corpus, budget, out=out, variants=variants, settings=settings, quiet=True, **options
    )


def read_charts(page):
    images = re.findall(r'<img alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]*)"', page)
    return {name: base64.b64decode(content).decode() for name, content in images}


def test_more_seeds_variants_and_budgets_give_what_asking_at_once_does(corpus):
    compare(corpus, seeds=2)
    before = snapshot("out/runs")
    larger = {"budget": ["3steps", "6steps"], "variants": VARIANTS | LION, "seeds": 3}
    grown = compare(corpus, **larger)
    assert before.items() <= snapshot("out/runs").items()
    assert grown == compare(corpus, out="at-once", **larger)
    assert len(shoestring.results("out")) == 18


def test_a_larger_budget_and_a_variant_in_between_keep_the_searched_runs(corpus):
    first = compare(corpus, seeds=1, search=2)
    before = snapshot("out/runs")
    variants = {"base": {}} | LION | VARIANTS
    grown = compare(corpus, ["6steps", "8steps"], variants=variants, seeds=2, search=2)
    assert before.items() <= snapshot("out/runs").items()
    assert [row["name"] for row in grown["variants"]] == ["base", "slow", "lion"]
    for earlier, now in zip(first["variants"], grown["budgets"]["6steps"], strict=False):
        assert (now["lr"], now["scores"][0]) == (earlier["lr"], earlier["scores"][0])

    page = Path("out/report.html").read_text("utf-8")
    headings = re.findall("<h2>(.*?)</h2>", page)
    assert headings[:3] == ["Verdict", "How the variants differ", "Evidence"]
    differences = page.split("<h2>")[2]
    assert all(f"<td>optimizer.{key}</td>" in differences for key in ("name", "lr", "beta1"))
    assert "model.width" not in differences
    charts = read_charts(page)
    assert next(iter(charts)) == "bits per byte against budget"
    assert all(name in charts["rates searched at 8steps"] for name in variants)
    assert not any("active layers" in name or "held-out loss" in name for name in charts)
    base, slow, *_ = csv.DictReader(Path("out/report.csv").read_text("utf-8-sig").splitlines())
    difference = float(slow["bits_per_byte"]) - float(base["bits_per_byte"])
    assert float(slow["mean difference"]) == pytest.approx(difference)
    assert grown["budgets"]["6steps"][1]["difference"] == pytest.approx(difference)


@pytest.mark.parametrize(
    ("change", "what"),
    [
        ({"seeds": 1}, "seeds"),
        ({"seeds": 3, "seed": 1}, "settings|seeds"),
        ({"budget": "4steps"}, "budgets"),
        ({"variants": LION | VARIANTS}, "variants"),
        ({"variants": {"base": {}} | LION}, "variants"),
        ({"variants": VARIANTS | {"slow": {"optimizer.lr": 1e-3}}}, "variants"),
    ],
)
def test_nothing_can_be_taken_away_or_changed(corpus, change, what):
    compare(corpus, "2steps", seeds=2)
    before = snapshot("out")
    with pytest.raises(InputError, match=f"other ({what})"):
        compare(corpus, **{"budget": "2steps", "seeds": 2} | change)
    assert snapshot("out") == before


def test_the_terminal_shows_a_forecast_with_the_search_and_a_line_for_each_run(corpus, cli):
    words = ["--variant", "a:", "--variant", "b:model.dropout=0.1", "--seeds", 1, "--search", 2]
    result = cli("compare", corpus, "--budget", "3steps", "--out", "out", *words, *flags(TINY))
    lines = result.err.partition("Forecast: ")[2].splitlines()
    assert re.match(r"6 runs to do.*4 search for rates.*at worst 10", lines[0])
    runs = [line for line in lines[1:] if not line.startswith("Warning")]
    assert len(runs) == len(list(Path("out/runs").glob("*/*/*/summary.json")))
    assert re.fullmatch(
        r"b at 3steps, seed-0: bits per byte [\d.]+ at rate [\d.e-]+, in .*", runs[-1]
    )
