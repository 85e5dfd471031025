"""A setting that has no effect on a run is named in a warning, and no other is."""

import re
from typing import get_args

import pytest
import torch
from support import PARAGRAPHS, train_tiny, write_rows

import shoestring
from shoestring.settings.effects import Job, Use, has_effect
from shoestring.settings.keys import DEFAULTS, build


def named(caplog):
    found = re.findall(r"no effect on [^:]+: (.*)\.", caplog.text)
    return {key for keys in found for key in keys.split(", ")}


@pytest.mark.parametrize(
    ("context", "idle"),
    [
        ({"schedule.name": "cosine"}, {"schedule.warmup_steps": 3, "schedule.cooldown": 0.2}),
        ({}, {"depth.first": 1, "depth.gamma": 3, "selection.beta": 2, "selection.free": True}),
        ({}, {"optimizer.rho": 1, "optimizer.curvature_every": 2, "objective.rate": 0.5}),
        ({}, {"task.holdout": 0.3, "parallel.strategy": "fsdp", "recovery.stop_after": 0.5}),
        ({"optimizer.name": "torch.optim:AdamW"}, {"optimizer.beta1": 0, "optimizer.rounds": 3}),
        ({"optimizer.name": "lion"}, {"optimizer.epsilon": 1, "optimizer.lookahead_share": 1}),
        ({"recipe": "gpt2"}, {"softmax.negatives": 9, "model.pair_rows": 9}),
        ({"eval.enabled": False}, {"eval.every": "2steps", "checkpoint.keep_best": True}),
        ({"depth.policy": "drop", "depth.gamma": 3}, {"depth.state": "copy"}),
        (
            {"recipe": "gpt2", "schedule.name": "trapezoid", "schedule.warmup": 0},
            {
                "schedule.floor": 0.5,
                "schedule.warmup_from_floor": False,
                "batch.length_ramp": True,
                "data.example": "file",
                "log.share_samples": True,
                "optimizer.table_beta2": 0.5,
            },
        ),
    ],
)
def test_exactly_the_settings_that_change_no_weight_are_named(corpus, caplog, context, idle):
    plain = train_tiny(corpus, "4steps", "plain", context).summary["weights_sha256"]
    before = named(caplog)
    assert train_tiny(corpus, "4steps", "idle", context | idle).summary["weights_sha256"] == plain
    assert named(caplog) - before == set(idle)
    assert not before & set(context)


@pytest.mark.parametrize(
    "settings",
    [
        {"depth.policy": "stack", "depth.state": "copy", "depth.growth": "add", "depth.first": 1},
        {"selection.policy": "backprop", "selection.beta": 0.5, "selection.free": True},
        {"recipe": "encoder", "objective.rate": 0.3, "eval.rate": 0.2, "eval.batch": 2},
        {"recovery.max_skips": 1, "recovery.max_rollbacks": 1, "checkpoint.keep": 2},
        {"log.histograms": True, "log.tensors": True, "log.every": "2steps", "log.prompt": "A"},
        {"eval.interim_examples": 2, "eval.max_examples": 4, "max_steps": 3, "seed": 3},
        {"schedule.name": "cosine", "schedule.warmup": 0.5, "schedule.floor": 0.1},
    ],
)
def test_settings_that_matter_only_later_are_not_named(corpus, caplog, settings):
    train_tiny(corpus, "4steps", settings=settings)
    assert not named(caplog)


@pytest.mark.parametrize(
    "settings", [*({"recipe": name} for name in shoestring.recipes()), {"optimizer.name": "lion"}]
)
def test_repeating_a_run_from_its_config_names_nothing(corpus, caplog, settings):
    first = train_tiny(corpus, "1steps", settings=settings)
    caplog.clear()
    shoestring.train(config=first.folder / "config.yaml", out="again", quiet=True)
    assert not named(caplog)


def test_fine_tuning_names_the_settings_of_pretraining(trained, caplog):
    rows = ({"text": text, "label": str(n % 2)} for n, text in enumerate(PARAGRAPHS[:30]))
    data = write_rows("labels.jsonl", rows)
    idle = {"batch.short_until": 0.9, "batch.short_length": 4, "model.init": "t5", "recipe": "t5"}
    idle |= {"task.mask_rate": 0.5, "task.max_answer": 3, "data.order": "length"}
    runs = [
        shoestring.finetune(trained, "classify", data, "2steps", out=out, settings=settings)
        for out, settings in (("plain", {}), ("idle", idle))
    ]
    assert runs[0].summary["weights_sha256"] == runs[1].summary["weights_sha256"]
    assert named(caplog) == set(idle)


def test_every_setting_says_when_it_applies():
    settings = build({})
    for job in get_args(Job):
        applying = [key for key in DEFAULTS if has_effect(key, Use(job, job, settings))]
        assert "device" in applying
        assert ("precision" in applying) == (job in ("pretrain", "finetune", "trainer", "embed"))


def test_the_other_commands_name_theirs(corpus, trained, caplog):
    rows = ({"text": text, "label": str(n % 2)} for n, text in enumerate(PARAGRAPHS[:30]))
    data, idle = write_rows("labels.jsonl", rows), {"softmax.negatives": 9}
    model = torch.nn.Linear(1, 1)
    commands = [
        lambda: shoestring.finetune(trained, "classify", data, "1steps", out="a", settings=idle),
        lambda: shoestring.predict("a", data, settings=idle),
        lambda: shoestring.evaluate(trained, corpus, settings=idle),
        lambda: shoestring.generate(trained, max_tokens=1, settings=idle),
    ]
    for command in commands:
        caplog.clear()
        command()
        assert named(caplog) == set(idle)
    own = {"optimizer": torch.optim.SGD(model.parameters()), "settings": {"optimizer.lr": 1}}
    list(shoestring.Trainer(model, lambda m, x: m(x).sum(), [torch.ones(1, 1)], "1steps", **own))
    assert "optimizer.lr" in named(caplog)
