"""Weighted mixtures of corpora."""

from pathlib import Path

import numpy as np
import pytest
from support import ALICE, TINY, train_tiny, train_until_killed

import shoestring
from shoestring import InputError
from shoestring.data.sampler import Mixture, Rows

NAMES, WEIGHTS = ["prose.txt", "sums.txt"], {"data.weights": "3,1"}


@pytest.fixture(autouse=True)
def _two_corpora():
    Path("prose.txt").write_text(ALICE[:30_000], encoding="utf-8")
    Path("sums.txt").write_text("".join(f"{n}+1={n + 1}\n" for n in range(2000)), encoding="utf-8")


def mixture(seed):
    small, large = Rows(np.arange(81), 8, seed), Rows(np.arange(1000, 9001), 8, seed)
    return Mixture([small, large], [0.3, 0.7])


def test_shares_hold_in_every_stretch_and_each_source_goes_through_its_rows():
    firsts = mixture(0).read(0, 25_000)[:, 0]
    assert np.abs(np.cumsum(firsts < 1000) - 0.3 * np.arange(1, 25_001)).max() <= 1
    assert sorted(firsts[firsts < 1000][:10]) == list(range(0, 80, 8))
    assert sorted(firsts[firsts >= 1000][:1000]) == list(range(1000, 9000, 8))


def test_rows_depend_on_seed_and_position_alone():
    whole = mixture(0).read(0, 21_000)
    for start, count in [(20_500, 77), (0, 1), (1, 1), (9990, 30)]:
        assert (mixture(0).read(start, count) == whole[start : start + count]).all()
    assert (mixture(1).read(0, 100) != whole[:100]).any()


def test_each_source_has_its_own_figures():
    valid = train_tiny(NAMES, "30steps", settings=WEIGHTS).summary["valid"]
    assert list(valid["sources"]) == NAMES
    assert sum(source["examples"] for source in valid["sources"].values()) == valid["examples"]
    losses = [source["loss"] for source in valid["sources"].values()]
    assert min(losses) < valid["loss"] < max(losses)


def test_each_valid_scores_as_it_would_alone():
    Path("a.txt").write_text(ALICE[40_000:42_000], encoding="utf-8")
    Path("b.txt").write_text("7+1=8\n" * 99, encoding="utf-8")
    run = train_tiny(NAMES, settings=WEIGHTS, valid=["a.txt", "b.txt"])
    for name, scores in run.summary["valid"]["sources"].items():
        assert scores == pytest.approx(shoestring.evaluate(run, name), rel=1e-4)


def test_a_mixture_resumes_and_is_prepared_with_its_weights():
    whole = train_tiny(NAMES, out="whole", settings=WEIGHTS).summary
    train_until_killed(6, NAMES, settings=WEIGHTS | {"checkpoint.every": "4steps"})
    shoestring.prepare(NAMES, "prepared", settings=TINY | WEIGHTS)
    for run in (shoestring.train(out="run", quiet=True), train_tiny("prepared", out="second")):
        assert (run.summary["weights_sha256"], run.summary["valid"]) == (
            whole["weights_sha256"],
            whole["valid"],
        )
    other = train_tiny("prepared", out="third", settings={"data.weights": [1, 3]})
    assert other.summary["weights_sha256"] != whole["weights_sha256"]


def test_the_wrong_number_of_weights():
    with pytest.raises(InputError, match=r"data\.weights has 3 numbers for 2"):
        train_tiny(NAMES, settings={"data.weights": "1,1,1"})
