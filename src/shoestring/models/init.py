"""Giving a model its weights: fresh ones, stored ones, or those of another model."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from shoestring.models.base import Model
from shoestring.models.blocks import Block
from shoestring.models.embedding import BigramEmbedding, SubwordEmbedding
from shoestring.models.induction import build_induction
from shoestring.models.layers import Projection
from shoestring.models.neighbours import attend_to_neighbours
from shoestring.models.positions import BUCKETS, FARTHEST, RelativeBias, bucket_of
from shoestring.models.transformer import Transformer
from shoestring.settings.architecture import Architecture, Init

_NORMAL_STD = 0.02  # as in GPT-2 and BERT
_MINIGPT_SHRINK = 10  # of its tables and output maps
# For `local` weights. docs/sizing.md gives the sweep.
_LOCAL_OUTPUTS = 0.4  # the factor on the maps that end a branch
_QUIET_LAYERS = {"embedding.segments": 0.2, "order": 0.01}  # which at first are only noise
_STEEPER_PRIOR = 2
_HEAD_BIAS = -2.0  # it changes no probability, but LAMB can only move a weight that has a size


@torch.no_grad()
def init_model(config: Architecture, init: Init = "normal") -> Transformer:
    """Build a model with random starting weights, by the scheme that `init` names."""
    model = Transformer(config)
    for name, layer in model.named_modules():
        if isinstance(layer, RelativeBias) and init == "speedrun":
            layer.weight.copy_(_make_distance_prior(layer))
        elif isinstance(layer, SubwordEmbedding | BigramEmbedding):
            layer.weight.zero_()
        elif isinstance(layer, Projection | nn.Embedding):
            std = _choose_std(name, layer, config, init)
            layer.weight.normal_(std=std)
            if init == "minigpt":
                nn.init.trunc_normal_(layer.weight, 0, std, -2 * std, 2 * std)
        if isinstance(layer, Projection) and layer.bias is not None:
            layer.bias.zero_()
    if init == "local":
        _start_local(model)
    if config.induction:
        layers = [block.attention for block in model.blocks() if isinstance(block, Block)]
        build_induction(model.table, layers, config)
    return model


def _start_local(model: Transformer) -> None:
    """Turn `fan_in` weights into ones from which a small published design soon uses context."""
    for name, layer in model.named_modules():
        if isinstance(layer, RelativeBias):
            layer.weight.copy_(_STEEPER_PRIOR * _make_distance_prior(layer))
        elif name in _QUIET_LAYERS:
            layer.get_parameter("weight").mul_(_QUIET_LAYERS[name])
        elif isinstance(layer, Projection) and layer.is_output and name != "head":
            layer.weight.mul_(_LOCAL_OUTPUTS)
    if model.head_bias is not None:
        model.head_bias.fill_(_HEAD_BIAS)
    if model.embedding.positions is not None:
        attend_to_neighbours(model)


def meta_model(config: Architecture) -> Transformer:
    """Build a model whose weights have shapes, but no memory."""
    with torch.device("meta"):
        return Transformer(config)


def model_from_weights(config: Architecture, weights: Mapping[str, Tensor]) -> Transformer:
    """Build a model in evaluation mode around these weights, widened to float32."""
    state = {}
    for name, weight in weights.items():
        if weight.is_floating_point():
            weight = weight.float()
        state[name] = weight.contiguous()
    model = meta_model(config)
    model.load_state_dict(state, assign=True)
    return model.eval()


def inherited(config: Architecture, source: Model) -> dict[str, Tensor]:
    """Return the weights of `source`, less a classifier for other labels than `config` has."""
    weights = dict(source.state_dict())
    if source.config.head.labels == config.head.labels:
        return weights
    return {name: w for name, w in weights.items() if not name.startswith("classifier.")}


def _choose_std(
    name: str, layer: Projection | nn.Embedding, config: Architecture, init: Init
) -> float:
    """Return the standard deviation of a layer's starting weights."""
    fan_out, fan_in = layer.weight.shape
    is_table = isinstance(layer, nn.Embedding)
    is_output = getattr(layer, "is_output", False)
    if init == "gpt2" and is_output:
        return _NORMAL_STD / (2 * config.layers) ** 0.5
    if init in ("normal", "gpt2"):
        return _NORMAL_STD
    if init == "minigpt":
        if is_table or is_output or name == "transform.dense":
            return fan_in**-0.5 / _MINIGPT_SHRINK
        return fan_in**-0.5
    if isinstance(layer, RelativeBias):
        return config.width**-0.5
    if is_table or (name == "head" and init == "t5"):
        return fan_in**-0.5 if config.tied else 1.0
    if init != "speedrun":
        return fan_in**-0.5
    if is_output:
        return 0.0
    if parts := getattr(layer, "parts", None):
        fan_out = parts[0]
    return min(1, fan_out / fan_in) ** 0.5 / fan_in**0.5


def _make_distance_prior(table: RelativeBias) -> Tensor:
    """Return relative biases that fall with distance, more steeply in some heads, as if trained."""
    farthest_ahead = 0 if table.causal else FARTHEST
    distances = torch.arange(-FARTHEST, farthest_ahead + 1)
    mean_distances = torch.zeros(BUCKETS).scatter_reduce(
        0, bucket_of(distances, table.causal), distances.abs().float(), "mean", include_self=False
    )
    slopes = torch.linspace(2.0, 1.0, table.embedding_dim)
    return -mean_distances.log1p()[:, None] * slopes
