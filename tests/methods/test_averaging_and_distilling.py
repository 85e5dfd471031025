"""What a run does with time that one pass through the schedule cannot use."""

import math
import shutil

import pytest
import torch
from in_processes import run_of, together
from support import metrics, train_tiny, train_until_killed, write_rows

import shoestring
from shoestring.objectives.loss import distillation_loss
from shoestring.store.checkpoints import Checkpoints
from shoestring.store.load_model import open_model

# With nothing to fold, the export holds the very weights that were trained.
AVERAGED = {"recipe": "gpt2", "schedule.name": "trapezoid", "schedule.average": 0.6}
DISTILLED = {"schedule.teachers": 2, "schedule.average": 0.9, "model.dropout": 0.1}
WATCHED = {"log.every": "1steps", "log.tensors": True}
MATRIX = "stack.blocks.0.feed_forward.up.weight"


def matrix_after_each_update(events):
    return {e.step: e.weights[MATRIX] for e in events if isinstance(e, shoestring.Inspected)}


def test_the_export_is_the_mean_of_every_eighth_late_update(corpus):
    events = []
    run = train_tiny(corpus, "36steps", settings=AVERAGED | WATCHED, observers=events.append)
    after = matrix_after_each_update(events)
    exported = open_model(str(run.model))[0].state_dict()[MATRIX]
    torch.testing.assert_close(exported, (after[17] + after[25] + after[33]) / 3)
    assert not torch.allclose(exported, after[36])


def test_the_final_score_is_that_of_the_mean(corpus):
    unseen = write_rows("unseen.jsonl", ["The rain had stopped, and the road was dry again. " * 9])
    run = train_tiny(corpus, "36steps", settings=AVERAGED, valid=unseen)
    scored = shoestring.evaluate(run.model, unseen)
    assert run.summary["valid"]["loss"] == pytest.approx(scored["loss"], abs=1e-4)


def test_each_stage_goes_through_the_schedule_and_leaves_its_mean_as_a_teacher(corpus):
    events = []
    settings = AVERAGED | WATCHED | {"schedule.teachers": 2, "checkpoint.keep": 2}
    settings |= {"schedule.warmup": 0, "schedule.cooldown": 1, "schedule.average": 0.9}
    run = train_tiny(corpus, "80steps", settings=settings, observers=events.append)
    rates = [line["plan"]["rate"] for line in metrics(run)]
    assert rates == pytest.approx([1 - n / size for size in (20, 20, 40) for n in range(size)])
    after = matrix_after_each_update(events)
    teachers = Checkpoints(run.folder / "checkpoints").load(80)["updater"]["methods"]["teachers"]
    assert len(teachers) == 2
    torch.testing.assert_close(teachers[0][MATRIX], (after[9] + after[17]) / 2)
    torch.testing.assert_close(teachers[1][MATRIX], (after[25] + after[33]) / 2)
    flops = [0, *(line["flops"] for line in metrics(run))]
    assert flops[41] - flops[40] == pytest.approx(flops[1] * 4 / 3)


def test_the_students_loss_mixes_the_teachers_probabilities_with_the_true_token():
    student = torch.tensor([[[0.5, 0.25, 0.25]]]).log()
    teacher = torch.tensor([[[0.2, 0.2, 0.6]]]).log()
    loss = distillation_loss(student, teacher, torch.tensor([0]))
    # The target is 0.85·(0.2, 0.2, 0.6) + 0.15·(1, 0, 0) = (0.32, 0.17, 0.51).
    assert loss == pytest.approx(0.32 * math.log(2) + 0.68 * math.log(4))


@pytest.mark.parametrize("recipe", ["gpt", "gpt-max"])
def test_a_run_that_is_killed_in_each_stage_ends_with_the_same_weights(corpus, recipe):
    settings = DISTILLED | {"checkpoint.every": "3steps", "recipe": recipe}
    whole = train_tiny(corpus, "40steps", "whole", settings).summary
    for step in (10, 19, 26):
        train_until_killed(step, corpus, "40steps", settings=settings)
    resumed = train_tiny(corpus, "40steps", settings=settings).summary
    assert resumed["resumed_from_step"] == 24
    assert resumed["weights_sha256"] == whole["weights_sha256"]


def test_a_lost_export_is_averaged_again(corpus):
    settings = AVERAGED | {"checkpoint.keep": 2}
    first = train_tiny(corpus, "36steps", settings=settings)
    shutil.rmtree(first.model)
    again = train_tiny(corpus, "36steps", settings=settings)
    assert again.summary["weights_sha256"] == first.summary["weights_sha256"]


def test_two_processes_end_where_one_does(corpus):
    settings = DISTILLED | {"model.dropout": 0, "checkpoint.every": "9steps"}
    cases = {
        strategy: run_of(corpus, strategy, "40steps", settings | {"parallel.strategy": strategy})
        for strategy in ("ddp", "fsdp")
    }
    first, _ = together(2, cases)
    alone = train_tiny(corpus, "40steps", "alone", settings).summary
    for summary in first.values():
        assert summary["valid"]["loss"] == pytest.approx(alone["valid"]["loss"], abs=5e-3)


def test_teachers_are_refused_beside_a_method_that_they_would_undo(corpus):
    with pytest.raises(shoestring.InputError, match=r"does not go with depth\.policy"):
        train_tiny(corpus, settings={"schedule.teachers": 2, "depth.policy": "stack"})
