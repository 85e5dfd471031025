"""From the same weights and batches, a published recipe trains as its transformers class does.

The stock side shares only the batches and the rates with ours. Its loss is the class's own, and
its optimizer is written out here from the papers.
"""

import numpy as np
import pytest
import torch
import transformers as hf
from support import metrics, train_tiny

from shoestring.engine.step import TrainStep
from shoestring.hub.convert import to_hf

CLASSES = {
    "bert": hf.BertForPreTraining,
    "albert": hf.AlbertForPreTraining,
    "t5": hf.T5ForConditionalGeneration,
    "gpt2": hf.GPT2LMHeadModel,
}
SETTINGS = {"data.length": 128, "model.dropout": 0, "eval.enabled": False, "recovery.spike": None}
# T5's class folds 1/√(head width) into its queries, which changes their gradient's size. That
# matters only to clipping and to ε.
SCALE_FREE = {"optimizer.clip": None, "optimizer.epsilon": 1e-12}
# At the recipe's own rate, GPT-2's class drifts 0.07 from itself after a nudge of 1e-7.
STABLE_RATE = {"optimizer.lr": 1e-3}
IGNORED = -100


class PaperOptimizer:
    """AdamW, LAMB or AdamWScale, perhaps inside Lookahead."""

    def __init__(self, model, settings):
        self.settings = settings
        self.weights = dict(model.named_parameters())
        self.means = {name: torch.zeros_like(w) for name, w in self.weights.items()}
        self.squares = {name: torch.zeros_like(w) for name, w in self.weights.items()}
        self.slow = {name: w.detach().clone() for name, w in self.weights.items()}
        self.steps = 0

    def find_rate_and_decay(self, name, weight):
        given = self.settings
        if weight.ndim == 1:
            return given.lr * given.vector_scale, 0.0
        if any(part in name for part in ("lm_head", "seq_relationship", "sop_classifier")):
            return given.lr * given.head_scale, given.weight_decay
        if any(part in name for part in ("_embeddings", "shared", "attention_bias", "wte", "wpe")):
            return given.lr * given.embedding_scale, given.weight_decay
        return given.lr, given.weight_decay

    @torch.no_grad()
    def step(self, factor):
        given = self.settings
        self.steps += 1
        first = 1 - given.beta1**self.steps
        second = 1 - given.beta2**self.steps
        for name, weight in self.weights.items():
            lr, decay = self.find_rate_and_decay(name, weight)
            mean = self.means[name].lerp_(weight.grad, 1 - given.beta1)
            square = self.squares[name].lerp_(weight.grad**2, 1 - given.beta2)
            change = mean / first / ((square / second).sqrt() + given.epsilon) + decay * weight
            if given.name == "adamwscale":
                change *= max(1e-3, weight.square().mean().sqrt())
            has_ratio = given.name == "lamb" and (decay or not given.plain_undecayed)
            if has_ratio and weight.norm() > 0 and change.norm() > 0:
                change *= weight.norm() / change.norm()
            weight -= factor * lr * change
            if given.lookahead and self.steps % given.lookahead == 0:
                weight.copy_(self.slow[name].lerp_(weight, given.lookahead_share))


def compute_stock_loss(recipe, model, batch):
    if recipe == "gpt2":
        return model(
            batch.inputs, labels=batch.targets, shift_labels=batch.targets.contiguous()
        ).loss
    if recipe == "t5":
        return model(
            batch.inputs, labels=batch.targets, decoder_input_ids=batch.decoder_inputs
        ).loss
    labels = torch.full_like(batch.inputs, IGNORED)
    labels.view(-1)[batch.places] = batch.targets
    swapped = batch.swapped.where(batch.swapped >= 0, IGNORED)
    order_key = "next_sentence_label" if recipe == "bert" else "sentence_order_label"
    inputs = {"attention_mask": batch.attention_mask.long(), "token_type_ids": batch.segments}
    return model(batch.inputs, labels=labels, **inputs, **{order_key: swapped}).loss


@pytest.mark.parametrize("updates", [20, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("recipe", CLASSES)
def test_the_losses_follow_those_of_the_stock_class(recipe, updates, corpus, monkeypatch):
    start = []
    seen = []
    update = TrainStep.__call__

    def record(self, examples, cursor, plan):
        if not start:
            start.extend(to_hf(self.module.model))
        [batch] = self.module.collate(examples.read(cursor, plan.rows), plan).batches
        seen.append((batch, plan.rate))
        return update(self, examples, cursor, plan)

    monkeypatch.setattr(TrainStep, "__call__", record)
    settings = SETTINGS | {"batch.size": 16, "batch.short_until": 0, "optimizer.weight_decay": 0.01}
    if recipe == "t5":
        settings |= SCALE_FREE | {"optimizer.weight_decay": 0}
    if recipe == "gpt2":
        settings |= STABLE_RATE
    run = train_tiny(corpus, f"{updates}steps", recipe=recipe, settings=settings)
    ours = [line["loss"] + (line.get("order_loss") or 0) for line in metrics(run)]

    config, tensors, order_tensors = start
    kind = CLASSES[recipe]
    model = kind.from_pretrained(
        None, config=kind.config_class.from_dict(config), state_dict=tensors | order_tensors
    )
    optimizer = PaperOptimizer(model, run.settings.optimizer)
    theirs = []
    for batch, factor in seen:
        model.zero_grad()
        loss = compute_stock_loss(recipe, model, batch)
        loss.backward()
        if clip := run.settings.optimizer.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step(factor)
        theirs.append(loss.item())
    assert ours[-1] < ours[0] - 0.1
    # Rounding errors grow as they train, from 1e-6 in the first updates.
    np.testing.assert_allclose(ours[:3], theirs[:3], atol=5e-5)
    np.testing.assert_allclose(ours[:20], theirs[:20], atol=4e-3)
    assert np.abs(np.subtract(ours, theirs)).mean() < 0.03 * (ours[0] - ours[-1])
