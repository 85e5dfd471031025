"""Scenarios that tests run under torchrun, many to one start since starting is slow.

Each returns something for JSON, and each process writes what it got.
"""

import hashlib
import itertools
import json
import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch._dynamo  # noqa: F401  DDP imports it, which can outlast a short parallel.timeout
from safetensors.torch import save_file
from torch.distributed.launcher import LaunchConfig, elastic_launch
from torch.optim.optimizer import register_optimizer_step_post_hook

import shoestring
from shoestring.budget.plans import plan_update
from shoestring.data import raw_corpus
from shoestring.distributed.device import Hardware
from shoestring.distributed.dtensor import full_tensor, local
from shoestring.distributed.env import is_worker
from shoestring.distributed.group import init_process_group
from shoestring.engine.step import TrainStep, build_train_step
from shoestring.engine.stopwatch import Stopwatch
from shoestring.inference import generate
from shoestring.models.init import init_model
from shoestring.objectives.base import objective_spec
from shoestring.objectives.causal_lm import CausalLM
from shoestring.objectives.masked_lm import MaskedLM
from shoestring.optim.muon import Muon
from shoestring.runs.setup import resume_or_load
from shoestring.settings.keys import build
from shoestring.tokenizer.special_tokens import Vocabulary

generate.SAMPLE_TOKENS = 8  # as in conftest.py
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def train(corpus, budget, out, settings, **more):
    return shoestring.train(corpus, budget, out=out, settings=settings, quiet=True, **more).summary


def finetune(*arguments, **more):
    return shoestring.finetune(*arguments, quiet=True, **more).summary


def updates(out, settings, steps=1):
    """Of random weights on random rows. Saves the last gradients and the weights."""
    settings = build(settings)
    group = init_process_group(settings.parallel)
    torch.manual_seed(0)
    model = init_model(settings.architecture(), "fan_in")
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    module = objective_spec(settings).module(
        model, settings, Vocabulary.placeholder(512), np.ones(512)
    )
    train_step, optimizers = (
        build_train_step(settings, module, Hardware.choose(settings, group)),
        set(),
    )
    with register_optimizer_step_post_hook(lambda optimizer, *_: optimizers.add(optimizer)):
        for step in range(steps):
            rows = np.random.default_rng(step).integers(512, size=(settings.batch.size, 33))
            train_step.update(rows, replace(plan_update(settings, step, 0.0), rate=1.0))
    named = dict(model.named_parameters())
    tensors = {f"weight {name}": full_tensor(weight) for name, weight in named.items()}
    tensors |= {
        f"gradient {name}": full_tensor(weight.grad).clone() for name, weight in named.items()
    }
    if group.is_main:
        save_file(tensors, out)
    states = [v for each in optimizers for s in each.state.values() for v in s.values()]
    return sum(local(v).numel() for v in [*named.values(), *states] if torch.is_tensor(v))


def on_second_process(fault, step, **arguments):
    """Returns the summary, and a digest of this process's own weights."""
    update, forward, read, seen = TrainStep.update, CausalLM.forward, Stopwatch.read, {}

    def updating(self, examples, plan):
        seen.update(module=self.module, due=is_worker() and step in (plan.step, "always"))
        seen["late"] = seen.get("late") or seen["due"]
        if seen["due"] and fault == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        return update(self, examples, plan)

    def spoilt(self, *inputs):
        terms = forward(self, *inputs)
        if fault == "nan" and seen.get("due") and self.training:
            terms["loss"] = terms["loss"]._replace(total=terms["loss"].total * torch.nan)
        return terms

    def skewed(self):
        return read(self) + 5 * (fault == "clock" and bool(seen.get("late")))

    signal.signal(signal.SIGTERM, lambda *_: None)
    with (
        patch.object(TrainStep, "update", updating),
        patch.object(CausalLM, "forward", spoilt),
        patch.object(Stopwatch, "read", skewed),
    ):
        summary = train(**arguments)
    weights = b"".join(local(weight).numpy().tobytes() for weight in seen["module"].parameters())
    return summary | {"own": hashlib.sha256(weights).hexdigest()}


def rows_seen(**arguments):
    forward, rows = MaskedLM.forward, []

    def watching(self, batch, *more):
        if self.training and len(batch.places):
            text = (
                batch.inputs.flatten().scatter(0, batch.places, batch.targets).view_as(batch.inputs)
            )
            masks = batch.inputs == self.vocab.mask
            rows.extend(zip(map(str, text.tolist()), map(str, masks.tolist()), strict=True))
        return forward(self, batch, *more)

    def after_the_warm_up(*given):
        rows.clear()
        return resume_or_load(*given)

    with (
        patch.object(MaskedLM, "forward", watching),
        patch("shoestring.runs.train.resume_or_load", after_the_warm_up),
    ):
        train(**arguments)
    return rows


def slow_preparation(**arguments):
    write, calls = raw_corpus.write_token_store, []

    def slowly(*parts, **facts):
        calls.append(time.sleep(arguments["settings"]["parallel.timeout"] + 2))
        write(*parts, **facts)

    with patch.object(raw_corpus, "write_token_store", slowly):
        return train(**arguments) | {"preparations": len(calls)}


def full_disk(**arguments):
    with patch("shoestring.store.checkpoints.save_file", side_effect=OSError(28, "No space")):
        try:
            return train(**arguments)
        except shoestring.ShoestringError as error:
            return str(error)


def short_of_memory(stage, **arguments):
    """In the second process alone. Returns the summary, or the error's message."""
    owner, name = {"scoring": (CausalLM, "forward"), "step": (Muon, "step")}[stage]
    work, calls = getattr(owner, name), itertools.count(1)

    def limited(self, *given):
        fits = next(calls) < 3 if stage == "step" else self.training or len(given[0].inputs) < 5
        if is_worker() and not fits:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return work(self, *given)

    with patch.object(owner, name, limited):
        try:
            return train(**arguments)
        except shoestring.ShoestringError as error:
            return str(error)


def in_background(scenario, **arguments):
    """With checkpoints written as on a GPU."""
    with patch("shoestring.engine.recovery.saves_in_background", return_value=True):
        return globals()[scenario](**arguments)


def play(scenarios):
    return {name: globals()[kind](**given) for name, (kind, given) in scenarios.items()}


def together(count, scenarios):
    """Play the scenarios in that many processes, and return the results of each."""
    from support import python  # it imports transformers, which the workers can do without

    result = python(__file__, count, json.dumps(scenarios, default=str))
    assert result.returncode == 0, result.stderr[-5000:]
    return [json.loads(Path(f"results-{rank}.json").read_bytes()) for rank in range(count)]


def play_and_write(scenarios):
    Path(f"results-{os.environ['RANK']}.json").write_text(json.dumps(play(scenarios)), "utf-8")


def launch(count, scenarios):
    """Start the workers as torchrun does, but where it is safe as forks, which import nothing."""
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=count,
        run_id="scenarios",
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        start_method="fork" if sys.platform == "linux" else "spawn",
    )
    elastic_launch(config, play_and_write)(scenarios)


def run_of(corpus, out, budget="12steps", settings=None, kind="train", **more):
    from support import TINY

    settings = TINY | {"model.dropout": 0, "parallel.timeout": 60} | (settings or {})
    return kind, {"corpus": corpus, "budget": budget, "out": out, "settings": settings, **more}


if __name__ == "__main__":
    launch(int(sys.argv[1]), json.loads(sys.argv[2]))
