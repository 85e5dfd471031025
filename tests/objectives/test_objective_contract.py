"""What every objective in the registry has to do."""

import pytest
from support import metrics, stock_model, train_tiny

import shoestring
from shoestring.settings.architecture import FAMILIES
from shoestring.settings.registry import OBJECTIVES, load_spec


def settings_for(name):
    return {"objective.name": name, "recipe": FAMILIES[load_spec(OBJECTIVES[name]).family].recipe}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_it_learns_resumes_bit_for_bit_and_exports(corpus, name):
    whole = train_tiny(corpus, "40steps", "whole", settings_for(name))
    untrained = train_tiny(corpus, "1steps", "untrained", settings_for(name) | {"optimizer.lr": 0})
    assert whole.summary["valid"]["loss"] < 0.95 * untrained.summary["valid"]["loss"]
    train_tiny(corpus, "40steps", "parts", settings_for(name), pause_after="17steps")
    resumed = shoestring.train(out="parts", quiet=True)
    assert resumed.summary["weights_sha256"] == whole.summary["weights_sha256"]
    stock_model(whole.model, whole.settings.model.family, load_spec(OBJECTIVES[name]).token_head)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_split_into_micro_batches_changes_no_gradient(corpus, name):
    def norms(micro):
        run = train_tiny(corpus, "3steps", str(micro), settings_for(name) | {"batch.micro": micro})
        return [line["gradient_norm"] for line in metrics(run)]

    assert norms(3) == pytest.approx(norms(8), rel=1e-3)


def test_one_for_another_family_is_refused(corpus):
    with pytest.raises(shoestring.InputError, match="masked_lm is for the encoder family"):
        train_tiny(corpus, settings={"objective.name": "masked_lm"})
