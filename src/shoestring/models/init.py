"""Giving a model its weights: fresh ones, stored ones, or those of another model."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from shoestring.models.base import Model
from shoestring.models.blocks import Block
from shoestring.models.embedding import BigramEmbedding, SubwordEmbedding
from shoestring.models.induction import build_induction
from shoestring.models.layers import Projection
from shoestring.models.positions import BUCKETS, FARTHEST, RelativeBias, bucket_of
from shoestring.models.transformer import Transformer
from shoestring.settings.architecture import Architecture, Init


@torch.no_grad()
def init_model(config: Architecture, init: Init = "normal") -> Transformer:
    model = Transformer(config)
    for name, layer in model.named_modules():
        if isinstance(layer, RelativeBias) and init == "speedrun":
            layer.weight.copy_(_distance_prior(layer))
        elif isinstance(layer, SubwordEmbedding | BigramEmbedding):
            layer.weight.zero_()
        elif isinstance(layer, Projection | nn.Embedding):
            std = _init_std(name, layer, config, init)
            layer.weight.normal_(std=std)
            if init == "minigpt":
                nn.init.trunc_normal_(layer.weight, 0, std, -2 * std, 2 * std)
        if isinstance(layer, Projection) and layer.bias is not None:
            layer.bias.zero_()
    if config.induction:
        layers = [block.attention for block in model.blocks() if isinstance(block, Block)]
        build_induction(model.table, layers, config)
    return model


def meta_model(config: Architecture) -> Transformer:
    """Without any memory for its weights."""
    with torch.device("meta"):
        return Transformer(config)


def model_from_weights(config: Architecture, weights: Mapping[str, Tensor]) -> Transformer:
    model = meta_model(config)
    wide = {name: w.float() if w.is_floating_point() else w for name, w in weights.items()}
    model.load_state_dict({name: w.contiguous() for name, w in wide.items()}, assign=True)
    return model.eval()


def inherited(config: Architecture, source: Model) -> dict[str, Tensor]:
    """Its weights, less a classifier for other labels."""
    is_same_task, weights = (
        source.config.head.labels == config.head.labels,
        source.state_dict().items(),
    )
    return {name: w for name, w in weights if is_same_task or not name.startswith("classifier.")}


def _init_std(
    name: str, layer: Projection | nn.Embedding, config: Architecture, init: Init
) -> float:
    fan_out, fan_in = layer.weight.shape
    is_table, is_output = isinstance(layer, nn.Embedding), getattr(layer, "is_output", False)
    if init in ("normal", "gpt2"):
        return 0.02 / (2 * config.layers) ** 0.5 if init == "gpt2" and is_output else 0.02
    if init == "minigpt":
        return fan_in**-0.5 / (10 if is_table or is_output or name == "transform.dense" else 1)
    if isinstance(layer, RelativeBias):
        return config.width**-0.5
    if is_table or (name == "head" and init == "t5"):
        return fan_in**-0.5 if config.tied else 1.0
    if init != "speedrun":
        return fan_in**-0.5
    fan_out = (getattr(layer, "parts", None) or [fan_out])[0]
    return 0.0 if is_output else min(1, fan_out / fan_in) ** 0.5 / fan_in**0.5


def _distance_prior(table: RelativeBias) -> Tensor:
    """Scores that fall with distance, more steeply in some heads, as training would make them."""
    distances = torch.arange(-FARTHEST, 1 if table.causal else FARTHEST + 1)
    far = torch.zeros(BUCKETS).scatter_reduce(
        0, bucket_of(distances, table.causal), distances.abs().float(), "mean", include_self=False
    )
    slopes = torch.linspace(2.0, 1.0, table.embedding_dim)
    return -far.log1p()[:, None] * slopes
