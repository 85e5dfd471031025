from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel

from shoestring import InputError
from shoestring.settings.keys import build
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.settings.yaml_io import parse_assignments, read_settings, to_yaml
from shoestring.utils.units import Amount, parse_budget


@pytest.mark.parametrize(
    ("text", "unit", "size"),
    [
        ("90s", "seconds", 90),
        ("10m", "seconds", 600),
        ("1h30m", "seconds", 5400),
        ("1.5 hours", "seconds", 5400),
        ("1d", "seconds", 86400),
        ("500steps", "steps", 500),
        ("1step", "steps", 1),
        ("20Mtokens", "tokens", 2e7),
        ("1e15flops", "flops", 1e15),
        ("3epochs", "epochs", 3),
    ],
)
def test_budgets(text, unit, size):
    budget = parse_budget(text)
    assert (budget.unit, budget.size) == (unit, size)


@pytest.mark.parametrize("text", ["90", "", "-5s", "0steps", "10M", "5ms", "1e999s", "1,5h", "50%"])
def test_bad_budgets(text):
    with pytest.raises(InputError):
        parse_budget(text)


def test_set_beats_flags_beat_config_beats_recipe():
    config = Path("settings.yaml")
    config.write_text("seed: 1\nbudget: 1m\noptimizer: {beta1: 0.5}", encoding="utf-8")
    settings = Request.gather({"seed": 2, "budget": "2m"}, config, {"seed": 3}).settings
    assert (settings.seed, str(settings.budget)) == (3, "2m")
    assert (settings.optimizer.beta1, settings.optimizer.name) == (0.5, "muon")


def test_each_layer_gives_way_as_it_should():
    request = Request.gather({"seed": 1}, overrides={"optimizer.rounds": "auto"})
    values = {"seed": 2, "batch.short_until": 0.1, "optimizer.rounds": 3}

    def origins_after(layer):
        return [layer(values, "task").origins[key] for key in values]

    assert origins_after(request.fill) == ["flag", "recipe", "task"]
    assert origins_after(request.suggest) == ["flag", "task", "task"]
    assert origins_after(request.override) == ["task", "task", "task"]
    assert request.suggest(values, "task").settings.seed == 1
    assert request.override(values, "task").given == {"seed": 1}


def test_the_recipe_of_a_model_keeps_what_the_user_and_a_deadline_decided():
    request = Request.gather({"budget": "1h"}, overrides={"model.dropout": 0.3})
    request = request.override({"budget": "1m"}, "deadline")
    settings = request.rebase({"recipe": "bert", "model.dropout": 0}, {}, "model").settings
    assert (settings.optimizer.name, settings.model.dropout) == ("lamb", 0.3)
    assert str(settings.budget) == "1m"


def test_u1_misspelt_setting_gets_a_suggestion():
    with pytest.raises(InputError, match=r"lerning_rate.*optimizer\.lr"):
        Request.gather({}, overrides={"lerning_rate": 1})
    Path("c.yaml").write_text("model:\n  widht: 64", encoding="utf-8")
    with pytest.raises(InputError, match=r"model\.widht.*c\.yaml.*model\.width"):
        Request.gather({}, "c.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_u1_exponents_are_numbers(encoding):
    Path("c.yaml").write_text("optimizer:\r\n  lr: 3e-4\r\n", encoding=encoding)
    assert read_settings(Path("c.yaml")) == {"optimizer.lr": 0.0003}
    assert parse_assignments(["optimizer.lr=3e-4"]) == {"optimizer.lr": 0.0003}


@pytest.mark.parametrize(
    "word", ["model.width=-2", "model.width=33", "optimizer.lr=nan", "precision=int4", "model=3"]
)
def test_bad_values_name_their_setting(word):
    with pytest.raises(InputError, match=word.partition("=")[0]):
        Request.gather({}, overrides=parse_assignments([word]))


def test_settings_survive_yaml():
    settings = build({"budget": "1e15flops", "optimizer.lr": 1e-5, "corpus": ["a: b.txt", "1e3"]})
    Path("c.yaml").write_text(to_yaml(settings), encoding="utf-8")
    assert build(read_settings(Path("c.yaml"))) == settings


def holds(kind, annotation):
    return annotation is kind or any(holds(kind, part) for part in get_args(annotation))


def keys_of(kind, section=Settings, prefix=""):
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from keys_of(kind, type(field.default), f"{name}.")
        elif holds(kind, field.annotation):
            yield prefix + name


UNITS = ("s", "steps", "tokens", "flops", "epochs", "%")
ABSURD = {
    int: [10**19, 10**400, -(10**19), 1e308, 1e-320],
    float: [1e38, 1e308, 10**400, -1e308, float("inf"), 1e-320, 1e-46],
    Amount: [f"{number}{unit}" for number in ("1e40", "1e308", "1e-320") for unit in UNITS],
}


@pytest.mark.parametrize(("key", "kind"), [(key, kind) for kind in ABSURD for key in keys_of(kind)])
def test_every_number_has_limits(key, kind):
    for value in ABSURD[kind]:
        if key == "recovery.stop_above" and 0 < value < 1:
            continue  # a threshold like any other
        is_table = key == "batch.accumulation"
        for written in ([[0, value]], [[0, 1], [value, 2]]) if is_table else [value]:
            with pytest.raises(InputError, match=rf"^Setting {key}\b"):
                Request.gather({}, overrides={key: written})


def test_the_limits_lie_above_the_largest_models_and_the_usual_nevers():
    build(
        {"budget": "1e27flops", "model.width": 32_768, "model.layers": 1000, "model.heads": 256}
        | {"model.feed_forward": 262_144, "data.length": 10 * 2**20, "batch.size": 10**6}
        | {"max_steps": 2**63 - 1, "checkpoint.keep": 10**9, "recovery.max_skips": 10**18}
        | {"optimizer.clip": 1e30, "optimizer.epsilon": 1e-30, "recovery.stop_above": 1e9}
        | {"eval.every": "1e18steps", "log.every": "1000%", "checkpoint.every": "999999d"}
    )
