"""Under `model.init=local`, a published encoder attends to its neighbours from the start."""

import pytest
import torch
import transformers as hf
from support import train_tiny

import shoestring

OFFSETS = [-1, 1, -2, 2]


@pytest.mark.parametrize("recipe", ["bert", "albert"])
def test_the_stock_class_sees_each_head_look_at_its_neighbour(recipe, corpus):
    settings = {"model.width": 64, "model.heads": 4, "data.length": 128, "optimizer.lr": 0}
    run = train_tiny(corpus, "1steps", recipe=recipe, settings=settings | {"eval.enabled": False})
    model = hf.AutoModel.from_pretrained(run.model, attn_implementation="eager")
    ids = torch.randint(200, 500, (1, 128), generator=torch.Generator().manual_seed(0))
    [weights] = model(ids, output_attentions=True).attentions[0]
    for head, offset in zip(weights, OFFSETS, strict=True):
        assert head.diagonal(offset).mean() > 0.5


@pytest.mark.parametrize(
    ("recipe", "init"),
    [("bert", "normal"), ("albert", "normal"), ("crammed-bert", "normal"), ("t5", "t5")],
)
def test_the_published_size_keeps_the_papers_first_weights(recipe, init):
    options = {"hardware": "h100", "corpus_tokens": "10B", "recipe": recipe}
    plan = shoestring.plan([], "1h", settings={"model.size": "published"}, **options)
    assert plan.settings.model.init == init
