"""A model to and from the configuration and tensors of its transformers class."""

import re
from dataclasses import replace

import torch

from shoestring.hub.formats.base import Format, HFConfig, Weights, older_keys
from shoestring.hub.formats.registry import FORMATS
from shoestring.models.init import meta_model, model_from_weights
from shoestring.models.transformer import Transformer
from shoestring.settings.architecture import Architecture
from shoestring.settings.designs import DESIGNS
from shoestring.settings.head import LabelKind, read_task_card, write_task_card

_TABLE, _HEAD = "embedding.tokens.weight", "head.weight"
_TASK = "shoestring_task"
_MULTILABEL = "multi_label_classification"
_ORDER_PARTS = ("pooler.", "order.")
# Older files store these. Transformers works them out afresh, or never uses them.
_UNUSED = re.compile(
    r".*\.(position_ids|token_type_ids|inv_freq|attn\.(masked_)?bias"
    r"|EncDecAttention\.relative_attention_bias\.weight)"
)


@torch.no_grad()
def to_hf(model: Transformer) -> tuple[HFConfig, Weights, Weights]:
    """The configuration, the class's tensors, and those that it has no place for."""
    format = FORMATS[model.config.design]
    state = {name: w for name, w in model.state_dict().items() if "spelling." not in name}
    if _HEAD in state:
        state[_HEAD] = model.head_weight.detach()
    state[_TABLE] = model.embedding.look_up(torch.arange(len(state[_TABLE]), device=model.device))
    state, config = format.exported(state, model.config)
    names, own, extra = format.names(config), Weights(), Weights()
    for ours, tensor in state.items():
        theirs = format.their_names(ours, names)
        layer = model.get_submodule(ours.rpartition(".")[0]) if len(theirs) > 1 else None
        sizes = getattr(layer, "parts", None) or len(tensor)  # a fused projection is split
        is_extra = ours.startswith(_ORDER_PARTS) and not config.head.labels
        for name, part in zip(theirs, tensor.split(sizes), strict=True):
            (extra if is_extra else own)[name] = part.cpu().contiguous().clone()
    if "head_bias" in state and not config.tied:
        head = format.their_names(_HEAD, names)[0]
        if "decoder." in head:
            own.setdefault(head.replace(".weight", ".bias"), state["head_bias"].cpu().clone())
    hf_config = format.to_config(config)
    return hf_config | older_keys(hf_config) | task_config(config), own, extra


def task_config(config: Architecture) -> HFConfig:
    hf_config: HFConfig = {}
    if card := write_task_card(config.head):
        hf_config[_TASK] = card
    if config.head.labels:
        hf_config["id2label"] = dict(enumerate(config.head.labels))
        hf_config["label2id"] = {label: number for number, label in enumerate(config.head.labels)}
    if config.head.labels and not config.head.tags_tokens:
        hf_config["problem_type"] = _problem_type(config)
    return hf_config


def _problem_type(config: Architecture) -> str:
    if config.head.is_multilabel:
        return _MULTILABEL
    return "single_label_classification" if len(config.head.labels) > 1 else "regression"


def task_card(hf_config: HFConfig) -> HFConfig | None:
    """Return the task card of a config.json, in its stored form.

    The class and the problem type outrank our own note, which other trainers pass on unchanged.
    """
    classes = str(hf_config.get("architectures"))
    label_kind: LabelKind = "single"
    usual_card = None
    if "ForTokenClassification" in classes:
        label_kind = "per_token"
        usual_card = {"name": "tag"}
    elif "ForSequenceClassification" in classes and hf_config.get("problem_type") == _MULTILABEL:
        label_kind = "set"
        usual_card = {"name": "multilabel"}
    noted_card = hf_config.get(_TASK)
    _, noted_kind = read_task_card(noted_card)
    if noted_kind == label_kind:
        return noted_card
    return usual_card


def architecture_of(hf_config: HFConfig) -> Architecture:
    """With the heads of its design. Raises ValueError if our layers cannot hold it."""
    if (format := FORMATS.get(str(hf_config.get("model_type")))) is None:
        raise ValueError(f"shoestring has no layers for '{hf_config.get('model_type')}' models")
    hf_config = format.defaults | hf_config
    dropout = next((hf_config[key] for key in format.dropouts if key in hf_config), 0.0)
    switches = format.to_switches(hf_config) | {"dropout": dropout, "task": task_card(hf_config)}
    config = Architecture.from_flat(switches)
    if config.head.tags_tokens and not DESIGNS[config.design].tags_tokens:
        raise ValueError(f"token classification with {config.design} is not supported")
    format.require_supported(hf_config, config)
    return config


def from_hf(hf_config: HFConfig, tensors: Weights) -> tuple[Transformer, list[str]]:
    """With whichever of our heads the tensors hold, and the names of those it has no place for."""
    config, format = architecture_of(hf_config), FORMATS[hf_config["model_type"]]
    hf_config = format.defaults | hf_config
    tensors = {_canonical(name, format): tensor for name, tensor in tensors.items()}
    for twin in ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"):
        if twin in tensors:
            tensors.setdefault("shared.weight", tensors[twin])
    names = format.names(config)

    def find(ours: str) -> torch.Tensor | None:
        try:
            return gather(ours)
        except KeyError:
            return None

    def gather(ours: str) -> torch.Tensor:
        parts = [tensors[_canonical(name, format)] for name in format.their_names(ours, names)]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    head = find(_HEAD)
    is_tied = hf_config.get("tie_word_embeddings", config.tied or not config.causal)
    is_tied = is_tied and (head is None or torch.equal(head, gather(_TABLE)))
    has_transform = config.head.has_transform and find("transform.dense.weight") is not None
    is_classifier = "ForSequenceClassification" in str(hf_config.get("architectures"))
    has_labels = is_classifier or config.head.tags_tokens
    labels = labels_in(hf_config, len(gather("classifier.weight"))) if has_labels else ()
    if config.head.tags_tokens and hf_config.get("token_classification_bias") is False:
        tensors[format.their_names("classifier.bias", names)[0]] = torch.zeros(len(labels))
    has_head = (is_tied or head is not None) and has_transform == config.head.has_transform
    config = replace(config, tied=is_tied).replace_head(
        labels=labels,
        predicts_tokens=has_head and not labels,
        has_transform=has_transform,
        pooler=find("pooler.weight") is not None and not config.head.tags_tokens,
        predicts_order=find("order.weight") is not None and find("pooler.weight") is not None,
    )
    if is_classifier and (problem := hf_config.get("problem_type")) not in (
        None,
        _problem_type(config),
    ):
        raise ValueError(f"problem_type={problem} with {len(labels)} labels is not supported")
    state = {ours: gather(ours) for ours in meta_model(config).state_dict()}
    used = {_canonical(name, format) for ours in state for name in format.their_names(ours, names)}
    shared = [state[ours] for ours in (_TABLE, "head_bias") if ours in state]
    dropped = [
        name
        for name, tensor in tensors.items()
        if name not in used and not _UNUSED.fullmatch(name)
        if not any(torch.equal(tensor, twin) for twin in shared)
    ]
    return model_from_weights(config, format.imported(state, config)), sorted(dropped)


def labels_in(hf_config: HFConfig, count: int) -> tuple[str, ...]:
    named = hf_config.get("id2label", {})
    return tuple(str(named.get(str(number), f"LABEL_{number}")) for number in range(count))


def _canonical(name: str, format: Format) -> str:
    """A file saved without heads lacks the prefix, and old ones have other names for norms."""
    name = re.sub(r"Norm\.gamma$", "Norm.weight", re.sub(r"Norm\.beta$", "Norm.bias", name))
    return name.removeprefix(format.prefix)
