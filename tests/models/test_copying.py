"""The induction head that a decoder starts with, and the renaming that keeps it in use."""

import numpy as np
import pytest
import torch
from support import ALICE, assert_same_logits, stock_model, tiny_settings, train_tiny

from shoestring.errors import InputError
from shoestring.models.init import init_model
from shoestring.objectives.renaming import Renaming
from shoestring.store.load_model import latest_model
from shoestring.store.run_folder import RunFolder
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.train import train_tokenizer

TOKENIZER = train_tokenizer([ALICE[:30_000]], 512)
IDS = np.array(TOKENIZER.encode_all([ALICE[:30_000]])[0])
ROWS = IDS[: 64 * 129].reshape(64, 129)


def renaming(rate=0.5, seed=0):
    return Renaming(Vocabulary.of(TOKENIZER), np.bincount(IDS, minlength=512), rate, seed)


@pytest.mark.parametrize(("width", "heads"), [(96, 3), (128, 4), (256, 4)])
def test_before_any_training_it_continues_a_sequence_that_repeats(width, heads):
    def accuracy(induction):
        torch.manual_seed(0)
        shape = {"model.width": width, "model.heads": heads, "model.induction": induction}
        model = init_model(tiny_settings(**shape).architecture(512), "speedrun").eval()
        ids = torch.stack([torch.randperm(512)[:12].repeat(2) for _ in range(16)])
        return (model(ids[:, :-1]).argmax(dim=2) == ids[:, 1:])[:, 13:].float().mean()

    assert accuracy(False) < 0.02
    assert accuracy(True) > 0.3


def test_it_resumes_bit_for_bit_and_exports_a_stock_model_with_the_same_logits(corpus):
    settings = {"checkpoint.keep": 2, "model.induction": True, "model.dropout": 0.1}
    run = train_tiny(corpus, settings=settings)
    assert run.settings.objective.rename
    train_tiny(corpus, out="parts", settings=settings, pause_after="4steps")
    resumed = train_tiny(corpus, out="parts", settings=settings)
    assert resumed.summary["weights_sha256"] == run.summary["weights_sha256"]
    assert_same_logits(latest_model(RunFolder(run.folder))[0], stock_model(run.model, "decoder"))


def test_sampled_rows_of_the_head_are_those_of_the_whole_head():
    settings = tiny_settings(**{"model.induction": True, "model.spelling": True})
    model, ids = init_model(settings.architecture(512), "speedrun"), torch.tensor([5, 400, 77])
    torch.testing.assert_close(model.head_rows(ids), model.head_weight[ids])


def test_a_model_without_room_for_it_is_refused(corpus):
    with pytest.raises(InputError, match="needs two layers"):
        train_tiny(corpus, settings={"model.induction": True, "model.layers": 1})


def test_a_name_changes_all_through_its_row_and_is_a_target_once_it_has_been_seen():
    inputs, targets = renaming()(ROWS[:, :-1], ROWS[:, 1:])
    assert 0.05 < (inputs != ROWS[:, :-1]).mean() < 0.5
    for row, read, predicted in zip(ROWS, inputs, targets, strict=True):
        names = {}
        for place, (old, new) in enumerate(zip(row[:-1], read, strict=True)):
            if place:
                assert predicted[place - 1] == names.get(old, old)
            assert names.setdefault(old, new) == new
            if new != old:
                assert (row == old).sum() > 1
                before, after = (TOKENIZER.backend.decode([int(each)]) for each in (old, new))
                assert before.startswith(" ") == after.startswith(" ")
                assert before.strip().isalnum() or before.strip("’'").isalnum()


def test_a_row_is_renamed_alike_in_any_batch_but_not_under_another_seed():
    whole = renaming()(ROWS[:, :-1], ROWS[:, 1:]).inputs
    assert (renaming()(ROWS[9:20, :-1], ROWS[9:20, 1:]).inputs == whole[9:20]).all()
    assert (renaming(seed=1)(ROWS[:, :-1], ROWS[:, 1:]).inputs != whole).any()
