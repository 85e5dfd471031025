"""A model to and from the configuration and tensors of its transformers class."""

import re
from dataclasses import replace

import torch

from shoestring.hub.formats.base import Config, Format, Weights, older_keys
from shoestring.hub.formats.registry import FORMATS
from shoestring.models.init import blank_model, model_with
from shoestring.models.transformer import Transformer
from shoestring.settings.architecture import Architecture

_TABLE, _HEAD = "embedding.tokens.weight", "head.weight"
_TASK = "shoestring_task"
_ORDER_PARTS = ("pooler.", "order.")
# Older files store these. Transformers works them out afresh, or never uses them.
_UNUSED = re.compile(
    r".*\.(position_ids|token_type_ids|inv_freq|attn\.(masked_)?bias"
    r"|EncDecAttention\.relative_attention_bias\.weight)"
)


@torch.no_grad()
def to_stock(model: Transformer) -> tuple[Config, Weights, Weights]:
    """The configuration, the class's tensors, and those that it has no place for."""
    format = FORMATS[model.shape.design]
    state = {name: w for name, w in model.state_dict().items() if "spelling." not in name}
    if _HEAD in state:
        state[_HEAD] = model.head_weight.detach()
    state[_TABLE] = model.embedding.look_up(torch.arange(len(state[_TABLE]), device=model.device))
    state, shape = format.exported(state, model.shape)
    names, own, beside = format.names(shape), Weights(), Weights()
    for ours, tensor in state.items():
        theirs = format.their_names(ours, names)
        parts = (
            getattr(model.get_submodule(ours.rpartition(".")[0]), "parts", None)
            if theirs[1:]
            else None
        )
        is_beside = ours.startswith(_ORDER_PARTS) and not shape.labels
        for name, part in zip(theirs, tensor.split(parts or len(tensor)), strict=True):
            (beside if is_beside else own)[name] = part.cpu().contiguous().clone()
    if (
        "head_bias" in state
        and not shape.tied
        and "decoder." in (head := format.their_names(_HEAD, names)[0])
    ):
        own.setdefault(head.replace(".weight", ".bias"), state["head_bias"].cpu().clone())
    config = format.to_config(shape)
    return config | older_keys(config) | _task_config(shape), own, beside


def _task_config(shape: Architecture) -> Config:
    config: Config = {_TASK: shape.task} if shape.task else {}
    if shape.labels:
        config["id2label"] = dict(enumerate(shape.labels))
        config["label2id"] = {label: number for number, label in enumerate(shape.labels)}
        config["problem_type"] = _problem_type(shape.labels)
    return config


def _problem_type(labels: tuple[str, ...]) -> str:
    return "single_label_classification" if labels[1:] else "regression"


def from_stock(config: Config, tensors: Weights) -> tuple[Transformer, list[str]]:
    """With whichever of our heads the tensors hold, and the names of those it has no place for."""
    format = FORMATS[config["model_type"]]
    config = format.defaults | config
    dropout = next((config[key] for key in format.dropouts if key in config), 0.0)
    shape = Architecture(**format.to_switches(config), dropout=dropout)
    format.require_supported(config, shape)
    tensors = {_plain(name, format): tensor for name, tensor in tensors.items()}
    for twin in ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"):
        if twin in tensors:
            tensors.setdefault("shared.weight", tensors[twin])
    names = format.names(shape)

    def find(ours: str) -> torch.Tensor | None:
        try:
            return gather(ours)
        except KeyError:
            return None

    def gather(ours: str) -> torch.Tensor:
        parts = [tensors[_plain(name, format)] for name in format.their_names(ours, names)]
        return torch.cat(parts) if parts[1:] else parts[0]

    head = find(_HEAD)
    is_tied = config.get("tie_word_embeddings", shape.tied or shape.family != "decoder")
    is_tied = is_tied and (head is None or torch.equal(head, gather(_TABLE)))
    has_transform = shape.head_transform and find("transform.dense.weight") is not None
    labels: tuple[str, ...] = ()
    if "ForSequenceClassification" in str(config.get("architectures")):
        named = config.get("id2label", {})
        count = len(gather("classifier.weight"))
        labels = tuple(str(named.get(str(number), f"LABEL_{number}")) for number in range(count))
        if (problem := config.get("problem_type")) not in (None, _problem_type(labels)):
            raise ValueError(f"problem_type={problem} with {count} labels is not supported")
    shape = replace(
        shape,
        labels=labels,
        task=config.get(_TASK),
        tied=is_tied,
        token_head=not labels
        and (is_tied or head is not None)
        and has_transform == shape.head_transform,
        head_transform=has_transform,
        pooler=find("pooler.weight") is not None,
        order_head=find("order.weight") is not None and find("pooler.weight") is not None,
    )
    state = {ours: gather(ours) for ours in blank_model(shape).state_dict()}
    used = {_plain(name, format) for ours in state for name in format.their_names(ours, names)}
    shared = [state[ours] for ours in (_TABLE, "head_bias") if ours in state]
    dropped = [
        name
        for name, tensor in tensors.items()
        if name not in used and not _UNUSED.fullmatch(name)
        if not any(torch.equal(tensor, twin) for twin in shared)
    ]
    return model_with(shape, format.imported(state, shape)), sorted(dropped)


def _plain(name: str, format: Format) -> str:
    """A file saved without heads lacks the prefix, and old ones have other names for norms."""
    name = re.sub(r"Norm\.gamma$", "Norm.weight", re.sub(r"Norm\.beta$", "Norm.bias", name))
    return name.removeprefix(format.prefix)
