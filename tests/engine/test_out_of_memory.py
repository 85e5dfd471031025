"""Running out of memory at any stage leaves the trained model."""

import itertools
import json
import traceback
from pathlib import Path

import pytest
import torch
from support import ALICE, checkpoint_steps, metrics, train_tiny, write_rows

import shoestring
from shoestring.engine.optimizers import _is_finite
from shoestring.objectives.causal_lm import CausalLM
from shoestring.optim.muon import Muon
from shoestring.runs import finish
from shoestring.runs import train as runs_train
from shoestring.scoring.baseline_jobs import BaselineScores
from shoestring.tasks.classification import Classification

SETTINGS = {"eval.every": "2steps", "eval.max_examples": 11, "log.every": "2steps"}


def short_of_memory(monkeypatch, owner, name, when=lambda *_: True):
    work = getattr(owner, name)

    def limited(*arguments, **keywords):
        if when(*arguments):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return work(*arguments, **keywords)

    monkeypatch.setattr(owner, name, limited)


def is_not_the_clip(_):
    return all(frame.name != "reduce_and_clip" for frame in traceback.extract_stack(limit=6))


def scoring_over(rows):
    return lambda module, batch: not module.training and len(batch.inputs) > rows


@pytest.fixture(scope="module")
def roomy(corpus, tmp_path_factory):
    return train_tiny(corpus, "4steps", tmp_path_factory.mktemp("roomy"), SETTINGS).summary


def test_scoring_frees_the_gradients_and_halves_its_batch(corpus, roomy, monkeypatch, caplog):
    def is_short(module, batch):
        assert module.training or all(weight.grad is None for weight in module.parameters())
        return scoring_over(2)(module, batch)

    short_of_memory(monkeypatch, CausalLM, "forward", is_short)
    run = train_tiny(corpus, "4steps", settings=SETTINGS)
    assert run.summary["valid"] == pytest.approx(roomy["valid"], rel=1e-5)
    assert run.summary["weights_sha256"] == roomy["weights_sha256"]
    assert len(metrics(run, "evaluation")) == 2
    assert caplog.text.count("Out of memory") == 2 and "eval.batch=2" in caplog.text


def test_with_no_memory_for_anything_else_the_model_is_exported(corpus, roomy, monkeypatch, caplog):
    short_of_memory(monkeypatch, CausalLM, "forward", scoring_over(0))
    short_of_memory(monkeypatch, runs_train, "sample_text")
    short_of_memory(monkeypatch, finish, "sample_text")
    short_of_memory(monkeypatch, torch.nn.utils, "get_total_norm", is_not_the_clip)
    settings = SETTINGS | {"log.samples": "4steps", "log.every": "4steps", "eval.batch": 1}
    settings["checkpoint.keep"] = 2
    run = train_tiny(corpus, "4steps", settings=settings, deadline="4m")
    summary = json.loads(Path("run/summary.json").read_bytes())
    assert (summary["status"], summary["valid"], summary["sample"]) == ("finished", None, None)
    assert summary["weights_sha256"] == roomy["weights_sha256"] and checkpoint_steps(run)[-1] == 4
    for job in ("the deadline's", "an eval", "the final", "the weights'", "a sample", "the sample"):
        assert f"going on without {job}" in caplog.text


def test_fine_tuning_scores_and_predicts_in_smaller_batches(trained, monkeypatch, caplog):
    def finetune(out):
        run = shoestring.finetune(
            trained.folder,
            "classify",
            "data",
            budget="2steps",
            out=out,
            settings=settings,
            quiet=True,
        )
        return run.summary, [*Path(out, "predictions").glob("*")]

    settings = {"eval.batch": 4, "eval.every": None, "task.probe": False}
    Path("data").mkdir()
    for split in ("train", "valid", "test"):
        rows = [{"text": f"{split} {ALICE[n * 40 :][:40]}", "label": n % 2} for n in range(12)]
        write_rows(f"data/{split}.jsonl", rows)
    monkeypatch.setattr("shoestring.runs.finish.score_baselines", lambda *_: BaselineScores({}, []))
    expected, _ = finetune("roomy")
    short_of_memory(monkeypatch, Classification, "forward", scoring_over(2))
    short_of_memory(monkeypatch, Classification, "predictions", scoring_over(1))
    summary, [predictions] = finetune("tight")
    assert summary["valid"]["loss"] == pytest.approx(expected["valid"]["loss"], rel=1e-4)
    assert len(predictions.read_text(encoding="utf-8").splitlines()) == 13
    short_of_memory(monkeypatch, Classification, "forward", scoring_over(0))
    short_of_memory(monkeypatch, Classification, "predictions")
    summary, predictions = finetune("none")
    assert summary["weights_sha256"] and (summary["valid"], predictions) == (None, [])
    assert "going on without the test predictions" in caplog.text


def test_a_step_cut_off_while_making_its_state_is_repeated(monkeypatch, caplog):
    def trained_weight(failing_call):
        model, calls = torch.nn.Linear(1, 1, bias=False), itertools.count()
        torch.nn.init.ones_(model.weight)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        trainer = shoestring.Trainer(
            model, lambda m, x: m(x).square(), [torch.ones(1, 1)], "3steps", optimizer=optimizer
        )
        with monkeypatch.context() as patch:
            short_of_memory(patch, torch, "zeros_like", lambda *_: next(calls) == failing_call)
            list(trainer)
        return model.weight.item()

    assert trained_weight(1) == trained_weight(None) < 1  # between Adam's two moments
    assert caplog.text.count("repeating update 1") == 1


def test_a_step_that_never_fits_saves_the_run(corpus, roomy, monkeypatch):
    calls = itertools.count(1)
    with monkeypatch.context() as patch:
        short_of_memory(patch, Muon, "step", lambda *_: next(calls) > 3)
        with pytest.raises(shoestring.ShoestringError, match="Out of memory in the optimizer"):
            train_tiny(corpus, "4steps", settings=SETTINGS)
    summary = train_tiny(corpus, "4steps").summary
    assert (summary["status"], summary["resumed_from_step"]) == ("finished", 3)
    assert summary["weights_sha256"] == roomy["weights_sha256"]


@pytest.mark.parametrize("value", [1.0, 3e38, torch.inf, -torch.inf, torch.nan])
def test_finite_means_every_number_and_not_their_norm(value):
    tensor, others = torch.full((3,), value), [torch.ones(2).half(), torch.ones(0), torch.arange(2)]
    assert _is_finite([tensor, *others], []) == tensor.isfinite().all()
    assert _is_finite(others, [tensor]) != tensor.isnan().any()
