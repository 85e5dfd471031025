"""The rules for a text that a budget reads many times, and for wide models on a CPU."""

import random

import pytest
from support import ALICE, TINY, write_rows

import shoestring
from shoestring.planning.cost import Resources, tokens_bought
from shoestring.planning.sizing import size_run
from shoestring.settings.request import Request
from shoestring.tokenizer.words import measure_novelty, weigh_by_spread

PLAYS = Resources(3e5, novelty=0.033)


def sized(budget, resources, **settings):
    return size_run(Request.gather({"budget": budget}, overrides=settings), resources)


def test_novelty_is_the_share_of_words_that_occur_once():
    assert measure_novelty(["the cat, the dog", "a dog 12"]) == 2 / 6
    assert measure_novelty(["猫猫犬猫"]) == 1 / 4


def test_a_word_of_one_part_counts_for_less_than_one_from_all_over():
    parts = [" and" * 60 + " so" * 40] * 31 + [" and" * 60 + " Bob" * 39]
    words = [*weigh_by_spread(parts)]
    assert words.count(" and") == 32 * 60
    assert words.count(" Bob") == 1


def test_the_vocabulary_is_small_only_where_new_text_has_new_words():
    closed = Resources(3e5, novelty=1e-5)
    assert sized("1e13flops", PLAYS).data.vocab_size == 2048
    assert sized("1e13flops", closed).data.vocab_size == 16_384


def test_a_run_counts_the_words_of_its_own_text():
    words = sorted(set(ALICE.split()))[1000:1800]
    draw = random.Random(0)
    closed = write_rows("closed.jsonl", [" ".join(draw.choices(words, k=25_000))])
    prose = write_rows("prose.jsonl", [ALICE])
    sizes = [shoestring.plan(text, "1Mtokens").settings.data.vocab_size for text in (prose, closed)]
    assert sizes[0] <= 1024 < sizes[1]


def test_a_longer_budget_grows_the_model_and_then_only_waits_for_the_same_cool_down():
    runs = [sized(f"{flops}flops", PLAYS) for flops in ("3e12", "3e13", "1e16", "1e17")]
    widths = [run.model.width for run in runs]
    assert widths[0] < widths[1] < widths[2] == widths[3]
    assert runs[0].model.dropout < runs[2].model.dropout == runs[3].model.dropout
    cooling = [run.schedule.cooldown * tokens_bought(run, PLAYS) for run in runs[2:]]
    assert cooling[0] == pytest.approx(cooling[1], rel=0.03)
    assert runs[2].batch == runs[3].batch
    assert runs[2].optimizer.weight_decay == pytest.approx(runs[3].optimizer.weight_decay, 0.03)


def test_time_that_one_model_cannot_use_goes_to_a_mean_and_then_to_teachers():
    runs = [sized(f"{epochs}epochs", PLAYS).schedule for epochs in (3, 30, 100, 400, 10_000)]
    assert [run.teachers for run in runs] == [0, 0, 2, 4, 8]
    assert runs[0].average == 0
    assert all(0 < run.average < run.cooldown for run in runs[1:])
    for obstacle in ({"max_steps": 10}, {"depth.policy": "drop"}, {"recipe": "encoder"}):
        assert not sized("400epochs", PLAYS, **obstacle).schedule.teachers


@pytest.mark.parametrize("recipe", ["encoder", "seq2seq"])
def test_a_masked_objective_gets_no_dropout_on_repeated_text(recipe):
    assert sized("100epochs", PLAYS, recipe=recipe).model.dropout == 0


def test_the_table_of_pairs_follows_the_text():
    assert sized("3epochs", PLAYS, recipe="gpt-max").model.pair_rows == 16_384
    assert sized("30epochs", PLAYS, recipe="gpt-max").model.pair_rows == 1024


@pytest.mark.parametrize("recipe", ["gpt", "gpt-max", "encoder", "seq2seq"])
def test_on_a_cpu_more_compute_buys_more_tokens_at_every_doubling(recipe):
    ample = Resources(1e12)
    runs = [sized(f"{2.5e14 * 2**n}flops", ample, recipe=recipe) for n in range(7)]
    bought = [tokens_bought(run, ample) for run in runs]
    assert bought == sorted(bought)
    assert runs[-1].model.width >= 256
    assert runs[-1].optimizer.tables == "rows"


@pytest.mark.parametrize(("tokens", "limit"), [("100k", "text"), ("500M", "time")])
def test_plan_says_what_limits_a_text_that_is_not_here(cli, tokens, limit):
    words = ["plan", "--budget", "1e15flops", "--corpus-tokens", tokens]
    assert cli(*words, "--json").json["limit"] == limit
    assert f"Limit     {limit}:" in cli(*words).out


def test_plan_times_this_machine_for_such_a_text():
    short, long = (
        shoestring.plan(budget=budget, corpus_tokens="500M", settings=TINY)
        for budget in ("1m", "10m")
    )
    assert long.tokens == pytest.approx(10 * short.tokens, rel=0.1)
    assert (long.corpus_tokens, long.hardware[:3]) == (5e8, "cpu")
