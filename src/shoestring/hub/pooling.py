"""Mean pooling in a stock BERT classifier, which reads only the first token, through a tanh.

The export gets one more block. Its queries and keys are zero, so it attends evenly, and it adds
the mean with so large a gain that the token's own state hardly counts. The pooler then scales the
vector down to where tanh is linear, and the classifier scales it back up.
"""

from dataclasses import replace

import torch

from shoestring.hub.formats.base import Weights
from shoestring.models.transformer import MEAN_GAIN
from shoestring.settings.architecture import Architecture

_POOLER_SCALE = 2**-10  # a power of two, so that scaling there and back changes no bit


def add_pooling_layers(state: Weights, config: Architecture) -> tuple[Weights, Architecture]:
    """Return a classifier's weights and architecture with its pooling written as stock layers."""
    if not _classifies_rows(config):
        return state, config
    if config.head.pooling == "normed_mean":
        state = state | _make_pooling_block(config, config.layers)
        config = replace(config, layers=config.layers + 1).replace_head(pooling="first")
    if not config.head.pooler:
        state = state | _make_linear_pooler(config)
        state["classifier.weight"] = state["classifier.weight"] / _POOLER_SCALE
        config = config.replace_head(pooler=True)
    return state, config


def remove_pooling_layers(state: Weights, config: Architecture) -> tuple[Weights, Architecture]:
    """Undo `add_pooling_layers`. A layer that someone has trained since stays as it is."""
    if not _classifies_rows(config):
        return state, config
    pooler = _make_linear_pooler(config)
    if _holds(state, pooler):
        state = _without(state, pooler)
        state["classifier.weight"] = state["classifier.weight"] * _POOLER_SCALE
        config = config.replace_head(pooler=False)
    block = _make_pooling_block(config, config.layers - 1)
    if _holds(state, block):
        state = _without(state, block)
        config = replace(config, layers=config.layers - 1).replace_head(pooling="normed_mean")
    return state, config


def _classifies_rows(config: Architecture) -> bool:
    return bool(config.head.labels) and not config.head.tags_tokens


def _make_linear_pooler(config: Architecture) -> Weights:
    width = config.width
    return {"pooler.weight": _POOLER_SCALE * torch.eye(width), "pooler.bias": torch.zeros(width)}


def _make_pooling_block(config: Architecture, number: int) -> Weights:
    """Return the weights of a block that computes Norm(x + MEAN_GAIN · the mean of all x)."""
    width = config.width
    identity = torch.eye(width)
    weights = {
        "attention.qkv": torch.cat([torch.zeros(2 * width, width), identity]),
        "attention.out": MEAN_GAIN * identity,
        "attention_norm": torch.ones(width),
        "feed_forward.up": torch.zeros(config.feed_forward, width),
        "feed_forward.out": torch.zeros(width, config.feed_forward),
        "feed_forward_norm": torch.ones(width),
    }
    block = {}
    for layer, weight in weights.items():
        block[f"stack.blocks.{number}.{layer}.weight"] = weight
        block[f"stack.blocks.{number}.{layer}.bias"] = torch.zeros(len(weight))
    return block


def _holds(state: Weights, layer: Weights) -> bool:
    """Tell whether the state has all of the layer's weights, with exactly their values."""
    return all(
        name in state and torch.equal(state[name].float(), weight) for name, weight in layer.items()
    )


def _without(state: Weights, layer: Weights) -> Weights:
    return {name: weight for name, weight in state.items() if name not in layer}
