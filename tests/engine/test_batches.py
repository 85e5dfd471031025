"""Each process collates its own share, and gets what collating the whole update would give it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import tiny_settings

from shoestring.budget.plans import plan_update, split_evenly
from shoestring.distributed.device import Hardware
from shoestring.distributed.group import ProcessGroup
from shoestring.engine.batches import BatchLoader
from shoestring.models.init import meta_model
from shoestring.objectives.base import objective_spec, text_tokens
from shoestring.tokenizer.special_tokens import Vocabulary


def tensors(batch):
    return [part for part in batch if torch.is_tensor(part)]


@pytest.mark.parametrize("design", ["qwen3", "bert", "t5"])
@pytest.mark.parametrize(("rows", "processes"), [(8, 1), (11, 3), (7, 2), (2, 4)])
def test_the_shares_make_up_the_whole_update(design, rows, processes):
    changes = {"model.design": design, "batch.micro": 2, "batch.short_until": 1}
    settings = tiny_settings(**changes, **{"objective.sentence_order": design == "bert"})
    model, vocab = meta_model(settings.architecture()), Vocabulary.placeholder(512)
    module = objective_spec(settings).module(model, settings, vocab, np.ones(512))
    examples = np.random.default_rng(0).integers(512, size=(rows, text_tokens(settings) + 1))
    plan = replace(plan_update(settings, 0, 0.0), rows=rows)
    whole = module.collate(examples, split_evenly(plan, processes))

    shares = [
        BatchLoader(module, Hardware(torch.device("cpu"), "fp32", group)).share(
            examples, plan, sync=False
        )
        for group in (ProcessGroup(rank, processes) for rank in range(processes))
    ]
    assert len({len(share.batches) for share in shares}) == 1
    for rank, share in enumerate(shares):
        counted = [b for b, weight in zip(share.batches, share.weights, strict=True) if weight]
        expected = whole.batches[rank::processes]
        torch.testing.assert_close([*map(tensors, counted)], [*map(tensors, expected)])
    assert sum(share.totals.tokens for share in shares) == whole.tokens
    assert sum(share.totals.flops for share in shares) == whole.flops
    for name, count in whole.counts.items():
        assert sum(share.totals.counts[name] for share in shares) == count
