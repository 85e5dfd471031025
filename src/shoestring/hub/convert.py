"""A model to and from the configuration and tensors of its transformers class."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from shoestring.hub.formats.base import Format, HFConfig, Weights, older_rope_keys
from shoestring.hub.formats.registry import FORMATS
from shoestring.models.init import meta_model, model_from_weights
from shoestring.models.layers import Projection
from shoestring.models.transformer import Transformer
from shoestring.settings.architecture import Architecture
from shoestring.settings.designs import DESIGNS
from shoestring.settings.head import Head, LabelKind, read_task_card, write_task_card

_TABLE = "embedding.tokens.weight"
_HEAD = "head.weight"
_TASK_KEY = "shoestring_task"
_MULTILABEL = "multi_label_classification"
_ORDER_PARTS = ("pooler.", "order.")
# Older files store these. Transformers works them out afresh, or never uses them.
_UNUSED = re.compile(
    r".*\.(position_ids|token_type_ids|inv_freq|attn\.(masked_)?bias"
    r"|EncDecAttention\.relative_attention_bias\.weight)"
)


@torch.no_grad()
def to_hf(model: Transformer) -> tuple[HFConfig, Weights, Weights]:
    """Return the model's config.json, its class's tensors, and any sentence-order head's."""
    format = FORMATS[model.config.design]
    state, config = format.export_weights(_fold_tables(model), model.config)
    names = format.weight_names(config)
    tensors: Weights = {}
    order_tensors: Weights = {}
    for ours, weight in state.items():
        theirs = format.translate_name(ours, names)
        parts: tuple[Tensor, ...] = (weight,)
        if len(theirs) > 1:  # a fused projection
            in_first_block = re.sub(r"\d+", "0", ours)  # since an export may add a block
            layer = model.get_submodule(in_first_block.rpartition(".")[0])
            assert isinstance(layer, Projection) and layer.parts
            parts = weight.split(list(layer.parts))
        for name, part in zip(theirs, parts, strict=True):
            stored = part.cpu().contiguous().clone()
            if ours.startswith(_ORDER_PARTS) and not config.head.labels:
                order_tensors[name] = stored
            else:
                tensors[name] = stored
    if "head_bias" in state and not config.tied:
        head = format.translate_name(_HEAD, names)[0]
        if "decoder." in head:  # an untied BERT keeps its bias under a second name too
            tensors.setdefault(head.replace(".weight", ".bias"), state["head_bias"].cpu().clone())
    hf_config = format.to_config(config)
    hf_config |= older_rope_keys(hf_config) | describe_head(config.head)
    return hf_config, tensors, order_tensors


def _fold_tables(model: Transformer) -> Weights:
    """Return the weights, with spelling, induction and any norm folded into the table and head."""
    state = {name: w for name, w in model.state_dict().items() if "spelling." not in name}
    if _HEAD in state:
        state[_HEAD] = model.head_weight.detach()
    every_id = torch.arange(len(state[_TABLE]), device=model.device)
    state[_TABLE] = model.embedding.look_up(every_id)
    return state


def describe_head(head: Head) -> HFConfig:
    """Return the keys of config.json that hold a head's task, labels and problem type."""
    hf_config: HFConfig = {}
    if card := write_task_card(head):
        hf_config[_TASK_KEY] = card
    if head.labels:
        hf_config["id2label"] = dict(enumerate(head.labels))
        hf_config["label2id"] = {label: number for number, label in enumerate(head.labels)}
    if head.labels and not head.tags_tokens:
        hf_config["problem_type"] = _name_problem_type(head)
    return hf_config


def _name_problem_type(head: Head) -> str:
    if head.is_multilabel:
        return _MULTILABEL
    if len(head.labels) > 1:
        return "single_label_classification"
    return "regression"


def find_task_card(hf_config: HFConfig) -> HFConfig | None:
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
    noted_card = hf_config.get(_TASK_KEY)
    _, noted_kind = read_task_card(noted_card)
    if noted_kind == label_kind:
        return noted_card
    return usual_card


def read_labels(hf_config: HFConfig, count: int) -> tuple[str, ...]:
    """Return the names of a classifier's outputs. One that has none is called like LABEL_0."""
    named = hf_config.get("id2label", {})
    return tuple(str(named.get(str(number), f"LABEL_{number}")) for number in range(count))


def parse_architecture(hf_config: HFConfig) -> Architecture:
    """Return the architecture of a config.json, with the usual head of its design.

    Raise ValueError if our layers cannot hold the model.
    """
    format = FORMATS.get(str(hf_config.get("model_type")))
    if format is None:
        raise ValueError(f"shoestring has no layers for '{hf_config.get('model_type')}' models")
    hf_config = format.defaults | hf_config
    switches = format.to_switches(hf_config)
    switches["dropout"] = next((hf_config[key] for key in format.dropouts if key in hf_config), 0.0)
    switches["task"] = find_task_card(hf_config)
    config = Architecture.from_flat(switches)
    if config.head.tags_tokens and not DESIGNS[config.design].tags_tokens:
        raise ValueError(f"token classification with {config.design} is not supported")
    format.require_supported(hf_config, config)
    return config


class _StoredTensors:
    """The tensors of a transformers folder, looked up by the names of our own weights."""

    def __init__(self, tensors: Weights, format: Format, config: Architecture) -> None:
        self._format = format
        self._names = format.weight_names(config)
        self._tensors = {self._normalise(name): tensor for name, tensor in tensors.items()}
        for twin in ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"):
            if twin in self._tensors:  # T5 may store its table under any of three names
                self._tensors.setdefault("shared.weight", self._tensors[twin])

    def __contains__(self, ours: str) -> bool:
        try:
            return all(name in self._tensors for name in self._translate(ours))
        except KeyError:  # the format has no such layer
            return False

    def __getitem__(self, ours: str) -> Tensor:
        parts = [self._tensors[name] for name in self._translate(ours)]
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts)

    def __setitem__(self, ours: str, tensor: Tensor) -> None:
        [name] = self._translate(ours)
        self._tensors[name] = tensor

    def list_left_out(self, state: Weights) -> list[str]:
        """Return the names of the stored tensors that are neither in `state` nor copies of one."""
        used = {name for ours in state for name in self._translate(ours)}
        tied = [state[ours] for ours in (_TABLE, "head_bias") if ours in state]
        left_out = []
        for name, tensor in self._tensors.items():
            if name in used or _UNUSED.fullmatch(name):
                continue
            if not any(torch.equal(tensor, twin) for twin in tied):
                left_out.append(name)
        return sorted(left_out)

    def _translate(self, ours: str) -> list[str]:
        return [self._normalise(name) for name in self._format.translate_name(ours, self._names)]

    def _normalise(self, name: str) -> str:
        """Drop the prefix, which a file without a head lacks, and rename old files' norms."""
        name = re.sub(r"Norm\.beta$", "Norm.bias", name)
        name = re.sub(r"Norm\.gamma$", "Norm.weight", name)
        return name.removeprefix(self._format.prefix)


def from_hf(hf_config: HFConfig, tensors: Weights) -> tuple[Transformer, list[str]]:
    """Return our model for a folder's content, and the names of the tensors that it leaves out."""
    config = parse_architecture(hf_config)
    format = FORMATS[hf_config["model_type"]]
    hf_config = format.defaults | hf_config
    stored = _StoredTensors(tensors, format, config)
    config = _match_stored_head(config, hf_config, stored)
    if config.head.tags_tokens and hf_config.get("token_classification_bias") is False:
        stored["classifier.bias"] = torch.zeros(len(config.head.labels))
    state = {ours: stored[ours] for ours in meta_model(config).state_dict()}
    left_out = stored.list_left_out(state)
    state, config = format.import_weights(state, config)
    return model_from_weights(config, state), left_out


def _match_stored_head(
    config: Architecture, hf_config: HFConfig, stored: _StoredTensors
) -> Architecture:
    """Return the architecture with whichever layers of a head the stored tensors hold."""
    is_tied = hf_config.get("tie_word_embeddings", config.tied or not config.causal)
    if is_tied and _HEAD in stored:
        is_tied = torch.equal(stored[_HEAD], stored[_TABLE])
    has_transform = config.head.has_transform and "transform.dense.weight" in stored
    has_token_head = (is_tied or _HEAD in stored) and has_transform == config.head.has_transform
    has_pooler = "pooler.weight" in stored

    is_classifier = "ForSequenceClassification" in str(hf_config.get("architectures"))
    labels: tuple[str, ...] = ()
    if is_classifier or config.head.tags_tokens:
        labels = read_labels(hf_config, len(stored["classifier.weight"]))
    config = replace(config, tied=is_tied).replace_head(
        labels=labels,
        predicts_tokens=has_token_head and not labels,
        has_transform=has_transform,
        pooler=has_pooler and not config.head.tags_tokens,
        predicts_order=has_pooler and "order.weight" in stored,
    )
    problem_type = hf_config.get("problem_type")
    if is_classifier and problem_type not in (None, _name_problem_type(config.head)):
        raise ValueError(f"problem_type={problem_type} with {len(labels)} labels is not supported")
    return config
