"""Tests that need the simulated GPU. test_devices.py runs them, and so does this:

    python tests/devices/simulated_gpu.py h100 -m pytest -n0 tests/devices/on_gpu.py

It raises on any tensor that is on the wrong device, so every test here also checks that.
"""

import gc
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from simulated_gpu import CARDS, plug_in
from simulated_kernels import gpu
from support import TINY, Killed, metrics, write_rows

import shoestring
from shoestring.budget.plans import plan_update
from shoestring.distributed.device import Hardware, _warn_once
from shoestring.engine import loop
from shoestring.engine.batches import BatchLoader
from shoestring.engine.recovery import Recovery
from shoestring.engine.step import TrainStep
from shoestring.models.attention import attend
from shoestring.models.loss import summed_cross_entropy
from shoestring.objectives.causal_lm import CausalLM
from shoestring.planning.memory import peak_memory
from shoestring.planning.probe import random_rows, throwaway
from shoestring.settings.request import Request
from shoestring.tasks.base import task_spec

pytestmark = pytest.mark.usefixtures("scoring_copies")

SLOW = pytest.mark.slow
RECIPES, DEFAULT_RECIPES = [*shoestring.recipes()], ["gpt", "encoder", "seq2seq"]
TASKS = {"classify": "encoder", "regress": "bert", "multilabel": "gpt", "tag": "encoder"}
TASKS |= {"embed": "encoder", "seq2seq": "seq2seq"}  # each with a recipe that suits it
PRECISIONS = {"h100": "bf16", "t4": "fp16", "mps": "fp32"}
ON_CPU, ON_GPU = {"device": "cpu", "precision": "fp32"}, {"device": "auto", "precision": "auto"}
QUIET = {"eval.every": None, "eval.max_examples": 6, "log.every": None, "compile": False}
SMALLEST = TINY | QUIET | ON_GPU | {"model.layers": 1, "data.vocab_size": 500, "batch.micro": 4}
SMALLEST |= {"softmax.sampled_until": 0}  # as on a GPU, so that the CPU's losses compare


def on_every_card(names):
    """By default the cards take turns, and the other pairs are slow."""
    return [
        pytest.param(name, card, marks=() if number % len(CARDS) == turn else SLOW)
        for number, name in enumerate(names)
        for turn, card in enumerate(CARDS)
    ]


@pytest.fixture
def card():
    return "h100"


@pytest.fixture(autouse=True)
def _fresh_gpu(card, monkeypatch):
    plug_in(card)
    gc.freeze()  # or each shortage of memory would search all of torch for garbage
    _warn_once.cache_clear()
    # A run's closing sample would take longer than all its updates.
    monkeypatch.setattr("shoestring.runs.train.sample_text", lambda *_, **__: "")


class Moment(NamedTuple):
    waits: int
    launches: int
    graphs: int
    eager_calls: int

    @classmethod
    def now(cls):
        return cls(len(gpu.waits), gpu.launches, gpu.graphs, gpu.eager_calls.total())


class Updates:
    """Watches them from inside the loop, since observers run in a thread of their own."""

    def __init__(self):
        self.starts, self.ends, self.micro_limits, self.kill_at = [], [], [], None

    def assert_one_wait_each(self):
        """Up to the start of the next. MPS copies each batch from the memory that it shares."""
        moments = [*self.starts, self.ends[-1]]
        for start, end in pairwise(moments):
            waits = gpu.waits[start.waits : end.waits]
            waits = [w for w in waits if gpu.card != "mps" or "in shoestring.devices" not in w]
            assert len(waits) == 1, waits


@pytest.fixture
def updates(monkeypatch):
    seen, update, save = Updates(), TrainStep.update, Recovery.save

    def watched(step, rows, plan):
        if plan.step == seen.kill_at:
            seen.kill_at = None
            raise Killed
        seen.starts.append(Moment.now())
        seen.micro_limits.append(step.micro_limit)
        result = update(step, rows, plan)
        seen.ends.append(Moment.now())
        return result

    def uncounted(recovery):
        """A checkpoint has to wait, and is off the clock."""
        count = len(gpu.waits)
        yield from save(recovery)
        del gpu.waits[count:]

    monkeypatch.setattr(TrainStep, "update", watched)
    monkeypatch.setattr(Recovery, "save", uncounted)
    return seen


def train(corpus, out="run", recipe="gpt", settings=None, budget="4steps"):
    settings = SMALLEST | (settings or {})
    return shoestring.train(corpus, budget, recipe=recipe, out=out, settings=settings, quiet=True)


def finetune(base, task, settings=None):
    data, valid = (
        write_rows(name, task_spec(task).examples * 2) for name in ("a.jsonl", "b.jsonl")
    )
    settings = QUIET | {"batch.size": 4, "task.max_answer": 2} | (settings or {})
    settings["optimizer.loss_scale"] = 1024  # an overflow is checked for with a second wait
    return shoestring.finetune(
        base, task, data, "2steps", valid=valid, settings=settings, quiet=True
    )


def losses(run):
    return [line["loss"] for line in metrics(run)] + [run.summary["valid"]["loss"]]


@pytest.fixture(scope="module")
def pretrained(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    return lambda recipe: train(corpus, folder / recipe, recipe, ON_CPU)


def test_the_simulator_refuses_and_counts_as_a_device_would():
    ones = torch.ones(256, device="sim")
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(256)
    gpu.capacity = gpu.allocated + 1023
    with pytest.raises(torch.OutOfMemoryError):
        ones.clone()
    plug_in("mps")
    with pytest.raises(TypeError, match="float64"):
        ones.double()
    ones.sum().item(), ones.cpu(), ones[ones > 0], ones * 2
    assert len(gpu.waits) == 3
    plug_in("t4")
    heads = ones.view(1, 1, 16, 16)
    F.scaled_dot_product_attention(heads, heads, heads, heads.mT)
    assert gpu.attention == {"math": 1}


@pytest.mark.parametrize(("recipe", "card"), on_every_card(RECIPES))
def test_a_runs_life(recipe, card, corpus, updates, pretrained):
    whole = train(corpus, "whole", recipe)
    assert whole.settings.device == ("mps" if card == "mps" else "cuda:0")
    assert whole.settings.precision == PRECISIONS[card]
    updates.assert_one_wait_each()
    margin = 0.15 if whole.settings.model.dropout else 0.05  # each device draws its own dropout
    assert losses(whole) == pytest.approx(losses(pretrained(recipe)), abs=margin)

    updates.kill_at, saving = 3, {"checkpoint.every": "2steps"}
    with pytest.raises(Killed):
        train(corpus, "killed", recipe, saving)
    resumed = train(corpus, "killed", recipe, saving)
    assert resumed.summary["resumed_from_step"] == 2
    assert resumed.summary["weights_sha256"] == whole.summary["weights_sha256"]

    tuned = finetune(resumed, "classify", {"eval.enabled": False})
    assert (tuned.summary["status"], tuned.settings.device) == ("finished", whole.settings.device)
    exported = shoestring.export(resumed, "exported")
    if recipe == "embedder":  # which has no head to generate with
        there, here = (
            shoestring.embed(exported, ["A day."], settings={"device": d}) for d in ("auto", "cpu")
        )
        np.testing.assert_allclose(there, here, atol=1e-4)
    else:
        there, here = (
            shoestring.generate(exported, "A [MASK] day", max_tokens=3, settings={"device": device})
            for device in ("auto", "cpu")
        )
        assert there == here
    assert card == "mps" or "math" not in gpu.attention
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_waits_once_in_every_precision(recipe, card, updates):
    two_phases(settings_of(recipe, {}))
    updates.assert_one_wait_each()
    assert card == "mps" or "math" not in gpu.attention


@pytest.mark.parametrize(
    "changes",
    [
        {"softmax.sampled_until": 1, "softmax.negatives": 32},
        {"parallel.recompute": True},
        {"precision": "fp32"},
        *({"optimizer.name": name} for name in ("lion", "sophia")),
    ],
    ids=str,
)
def test_other_settings_wait_once_too(changes, updates):
    """But not torch's Adafactor, which reads two numbers for each weight."""
    two_phases(settings_of("gpt", changes))
    updates.assert_one_wait_each()


def two_phases(settings):
    """An early and a late update, on random rows."""
    step, rows = throwaway(settings, Hardware.choose(settings)), random_rows(settings, 8)
    for number, progress in enumerate((0.1, 0.95), 1):
        step.update(rows, replace(plan_update(settings, number, progress), rows=8, micro=8))


def settings_of(recipe, changes):
    given = SMALLEST | {"recipe": recipe, "budget": "4steps"} | changes
    return Request.gather({}, overrides=given).settings


@pytest.mark.parametrize(("task", "card"), on_every_card(TASKS))
def test_a_task_waits_once_and_scores_as_on_the_cpu(task, card, pretrained, updates):
    base = pretrained(TASKS[task])
    updates.starts.clear()
    run = finetune(base, task)
    updates.assert_one_wait_each()
    there, here = ({"device": device, "task.max_answer": 2} for device in ("auto", "cpu"))
    expected = shoestring.evaluate(run, "b.jsonl", settings=here)["loss"]
    assert run.summary["valid"]["loss"] == pytest.approx(expected, abs=1e-4)
    assert shoestring.evaluate(run, "b.jsonl", settings=there)["loss"] == pytest.approx(
        expected, abs=1e-4
    )
    predicted = (shoestring.predict(run, "b.jsonl", settings=each) for each in (there, here))
    for ours, cpus in zip(*predicted, strict=True):
        assert ours["prediction"] == pytest.approx(cpus["prediction"], abs=1e-4)
    assert card == "mps" or "math" not in gpu.attention


@pytest.mark.parametrize(("recipe", "card"), on_every_card(DEFAULT_RECIPES))
def test_scores_and_vectors_are_the_cpus(recipe, card, pretrained):
    run, texts = pretrained(recipe), ["The White Rabbit was late again", "So was she"]
    pairs = [{"sentence_good": "The dogs are asleep.", "sentence_bad": "The dogs is asleep."}]
    quiz = [{"question": "It rained, so I took", "choices": ["a coat", "tea"], "answer": 0}]

    def results(device):
        settings, launches = {"device": device}, gpu.launches
        scores = shoestring.evaluate(run, texts, per_token=recipe == "gpt", settings=settings)
        numbers = [scores["loss"], *(token["loss"] for token in scores.get("tokens", ()))]
        numbers += [*shoestring.embed(run, texts, settings=settings).flat]
        if recipe != "seq2seq":
            for task, rows in (("blimp", pairs), ("choice", quiz)):
                numbers += [
                    shoestring.evaluate(run, rows, task=task, settings=settings)["accuracy"]
                ]
        if recipe == "gpt":
            scores = shoestring.evaluate(run, texts, task="lambada", settings=settings)
            numbers += [np.log(scores["perplexity"])]
        assert (gpu.launches > launches) == (device == "auto")
        return numbers

    assert results("auto") == pytest.approx(results("cpu"), abs=1e-4)
    assert card == "mps" or "math" not in gpu.attention


def test_the_next_update_is_collated_while_the_gpu_works(corpus, updates, monkeypatch):
    collated, collate = [], CausalLM.collate
    monkeypatch.setattr(
        CausalLM, "collate", lambda *a: collated.append(Moment.now()) or collate(*a)
    )
    ahead = train(corpus, "ahead")
    for start, end in [*zip(updates.starts, updates.ends, strict=True)][1:3]:
        [moment] = [each for each in collated if start.launches <= each.launches < end.launches]
        assert moment.launches > start.launches and moment.waits == start.waits
    monkeypatch.setattr(BatchLoader, "prefetch", lambda *_: None)
    plain = train(corpus, "plain")
    assert ahead.summary["weights_sha256"] == plain.summary["weights_sha256"]


@pytest.mark.parametrize(("layers", "card"), [(1, "h100"), pytest.param(3, "t4", marks=SLOW)])
@pytest.mark.parametrize("recipe", DEFAULT_RECIPES)
def test_the_warm_up_compiles_all_that_training_runs(recipe, layers, corpus, updates, caplog):
    """A graph break is an error, which would leave the run eager."""
    train(corpus, "run", recipe, {"compile": True, "model.layers": layers})
    assert "Cannot compile" not in caplog.text
    assert updates.ends[-1].graphs == updates.starts[0].graphs == gpu.graphs
    assert updates.ends[-1].eager_calls == 0, gpu.eager_calls
    regions = {"Block.forward", "Embedding.forward", "losses_and_errors", "Muon.orthogonalised"}
    assert regions <= {*gpu.compiled_calls}
    updates.assert_one_wait_each()


def peak_of(work):
    gc.collect()
    before = gpu.peak = gpu.allocated
    work()
    return gpu.peak - before


@pytest.mark.parametrize("card", ["mps"])
def test_attention_drops_on_mps_where_nothing_has_a_gradient(card):
    ones = torch.ones(1, 2, 8, 16, device="sim")
    assert attend(ones, ones, ones, None, causal=False, dropout=0.5).std() > 0
    assert not gpu.attention["fused"]  # a real one would refuse


@pytest.mark.parametrize(
    ("recipe", "card"), [*((r, "h100") for r in DEFAULT_RECIPES), ("gpt", "mps")]
)
def test_planned_memory_is_near_the_peak(recipe, card):
    sizes = {"model.width": 128, "model.layers": 4, "model.feed_forward": 384, "data.length": 128}
    sizes |= {"data.vocab_size": 2048, "batch.size": 16, "batch.micro": 8}
    if card == "mps":  # which stores the scores
        sizes |= {"device": "mps", "data.length": 512, "model.heads": 4}
    settings = settings_of(recipe, sizes)

    def two_updates():
        step, rows = throwaway(settings, Hardware.choose(settings)), random_rows(settings, 16)
        step.update(rows[:1], replace(plan_update(settings, 0, 0.95), rows=1))  # for its state
        step.update(rows, plan_update(settings, 1, 0.95))

    precision = PRECISIONS[card]
    planned = peak_memory(settings, settings.architecture(), 8, precision=precision, compiled=False)
    assert planned == pytest.approx(peak_of(two_updates), rel=0.15)


@pytest.mark.parametrize(
    "recipe", ["encoder", *(pytest.param(r, marks=SLOW) for r in ("gpt", "seq2seq"))]
)
def test_a_micro_batch_that_barely_does_not_fit_is_halved_in_the_warm_up(
    recipe, corpus, updates, caplog
):
    """Though the full-length rows, and the optimizer's state, come only later."""
    settings = {"batch.size": 16, "batch.micro": 8, "eval.enabled": False}
    peak = peak_of(lambda: train(corpus, "roomy", recipe, settings))
    gc.collect()
    gpu.capacity = gpu.allocated + int(0.97 * peak)
    run = train(corpus, "tight", recipe, settings)
    assert caplog.text.count("Out of memory") == 1
    assert updates.micro_limits == [None] * 4 + [4] * 4 and run.summary["status"] == "finished"


@pytest.mark.parametrize(("room", "is_scored"), [(2**19, True), (0, False)])
def test_a_shortage_in_scoring_leaves_the_model(room, is_scored, corpus, monkeypatch, caplog):
    evaluate = loop.evaluate

    def cramped(*arguments):
        gpu.capacity = gpu.allocated + room
        return evaluate(*arguments)

    monkeypatch.setattr(loop, "evaluate", cramped)
    run = train(corpus, settings={"eval.batch": 16, "eval.max_examples": 16}, budget="2steps")
    assert "Out of memory" in caplog.text
    assert (run.summary["status"], bool(run.summary["valid"])) == ("finished", is_scored)
    assert shoestring.generate(run, "A", max_tokens=1, settings={"device": "cpu"})


def test_an_unusable_gpu_gives_its_reason(corpus, caplog):
    gpu.fault = "The NVIDIA driver on your system is too old (found version 11040)."
    assert train(corpus, budget="1steps").settings.device == "cpu"
    assert caplog.text.count(gpu.fault) == 1
    with pytest.raises(
        shoestring.InputError, match=r"device=cpu.*driver on your system is too old"
    ):
        train(corpus, "named", settings={"device": "cuda"})


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_padded_vocabulary_changes_no_loss_or_gradient(has_bias):
    torch.manual_seed(0)
    given = [torch.randn(40, 16), torch.randn(131, 16), *[torch.randn(131)] * has_bias]
    targets = torch.randint(131, [40])
    here = [each.clone().requires_grad_() for each in given]
    there = [each.to("sim").requires_grad_() for each in given]
    expected = F.cross_entropy(F.linear(*here), targets, reduction="sum")
    actual = summed_cross_entropy(*there[:2], targets.to("sim"), *there[2:])
    torch.testing.assert_close(
        [each.cpu() for each in (actual, *torch.autograd.grad(actual, there))],
        [expected, *torch.autograd.grad(expected, here)],
    )
