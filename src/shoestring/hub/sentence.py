"""The files with which sentence-transformers turns a model's states into one vector for a text."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from shoestring.errors import InputError
from shoestring.hub.contents import WEIGHTS, matching
from shoestring.hub.formats.base import HFConfig
from shoestring.models.transformer import pool
from shoestring.settings.architecture import Architecture
from shoestring.tokenizer.tokenizer import Tokenizer, read_backend
from shoestring.utils.files import read_json, write_json

MODULES = "modules.json"
_WHOLE_DOCUMENT = 8192  # tokens
_POOLINGS = {  # by their older keys, in the order in which several are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_OLDEST_POOLINGS = list(_POOLINGS)[:4]  # the keys that every release reads
_ACTIVATIONS = {
    kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)
}
# Keys of which we can follow one value only.
_REQUIRED_OF_MODEL = {"model_type": "SentenceTransformer"}
_REQUIRED_OF_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    **dict.fromkeys(["processing_kwargs", "query_length", "document_length", "query_expansion"]),
}
_REQUIRED_OF_LAYER = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
    "use_residual": False,
}


class Normalize(nn.Module):
    """A layer that scales each vector to unit length."""

    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=1)


@dataclass(frozen=True)
class Pipeline:
    """The steps before and after a model that make a text's vector. The defaults are ours."""

    length: int | None = None
    framing: tuple[list[int], list[int]] | None = None  # the ids around a text, if not the usual
    lower_case: bool = False
    prompt: str = ""  # before every text
    prompts: dict[str, str] = field(default_factory=dict)  # that the user may choose from
    pools_prompt: bool = True
    poolings: tuple[str, ...] = ("mean",)
    layers: tuple[nn.Module, ...] = ()
    dimensions: int | None = None  # if only the first are kept

    @property
    def is_plain(self) -> bool:
        """Tell whether it does nothing that an export of ours would not."""
        extras = (self.lower_case, self.prompts, self.dimensions, self.layers)
        return self.poolings == ("mean",) and not any(extras)

    def usual_length(self, config: Architecture) -> int:
        """Return the tokens in a row, unless the user says otherwise."""
        length = self.length or usual_length(config)
        if config.window:
            return length
        return min(length, config.length)

    def prepare_text(self, text: str) -> str:
        """Return what the tokenizer is given for a text."""
        if self.lower_case:
            return (self.prompt + text).lower()
        return self.prompt + text

    def count_unpooled(self, tokenizer: Tokenizer, before: list[int]) -> int:
        """Count the tokens at a row's start that pooling leaves out: none, or up to the text."""
        if self.pools_prompt or not self.prompt:
            return 0
        return len(before) + len(tokenizer.encode(self.prepare_text("")))

    def make_vectors(self, hidden: Tensor, mask: Tensor, unpooled: int) -> Tensor:
        """Turn [rows, length, width] states into a vector of unit length for each row."""
        vectors = torch.cat([_pool(hidden, mask, mode, unpooled) for mode in self.poolings], dim=1)
        for layer in self.layers:
            vectors = layer(vectors)
        return F.normalize(vectors[:, : self.dimensions], dim=1)


def _pool(hidden: Tensor, mask: Tensor, mode: str, start: int) -> Tensor:
    """Pool in a `mode` of sentence-transformers, from position `start` on or else the last one."""
    if mode == "lasttoken":
        return pool(hidden, mask, "last")
    positions = torch.arange(mask.shape[1], device=mask.device)
    starts = (mask.sum(dim=1, keepdim=True) - 1).clamp(max=start)
    if mode == "cls":
        return pool(hidden, positions == starts)
    mask = mask & (positions >= starts)
    if mode == "max":
        return hidden.masked_fill(~mask[..., None], -torch.inf).amax(dim=1)
    if mode == "weightedmean":
        return pool(hidden, torch.where(mask, positions + 1, 0))
    if mode == "mean_sqrt_len_tokens":
        return pool(hidden, mask) * mask.sum(dim=1, keepdim=True).sqrt()
    return pool(hidden, mask)


class _Module(NamedTuple):
    """An entry of modules.json: a class's name, and the subfolder of its files."""

    kind: str
    path: str


def is_sentence_encoder(config: Architecture) -> bool:
    """Tell whether a model is a pretrained encoder, or was fine-tuned to embed."""
    if config.head.labels:
        return False
    if config.head.task:
        return not config.head.predicts_tokens
    return not config.family_spec.generates


def usual_length(config: Architecture) -> int:
    """Return how many tokens of a text the model embeds, unless the user says otherwise.

    A fine-tuned model reads as much as in training, and one with local attention a whole document.
    """
    if config.head.task and "length" in config.head.task:
        return config.head.task["length"]
    if config.window:
        return max(config.length, _WHOLE_DOCUMENT)
    return config.length


def write_pipeline(folder: Path, config: Architecture) -> None:
    """Write the files for mean pooling and unit length, as old and new releases read them."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(paths.items())
    ]
    write_json(folder / MODULES, modules)
    limits = {"max_seq_length": usual_length(config), "do_lower_case": False}
    write_json(folder / "sentence_bert_config.json", limits)
    pooling = folder / paths["Pooling"]
    pooling.mkdir()
    modes = {key: _POOLINGS[key] == "mean" for key in _OLDEST_POOLINGS}
    write_json(pooling / "config.json", {"word_embedding_dimension": config.width} | modes)


def read_pipeline(folder: Path, name: str) -> Pipeline:
    """Read a model's sentence-transformers files, if any. Refuse a step that we cannot take."""
    if not (folder / MODULES).is_file():
        return Pipeline()
    _, pooling_module, *layer_modules = _read_modules(folder, name)
    model = _read_settings(folder, "config_sentence_transformers.json", _REQUIRED_OF_MODEL, name)
    transformer = _read_settings(folder, "sentence_*_config.json", _REQUIRED_OF_TRANSFORMER, name)
    pooling = read_json(folder / pooling_module.path / "config.json")
    poolings = _list_pooling_modes(pooling, name)
    layers = [_load_layer(folder / module.path, module.kind, name) for module in layer_modules]
    if layers and isinstance(layers[-1], Normalize):  # every vector ends with that anyway
        layers.pop()
    prompts = {key: text for key, text in (model.get("prompts") or {}).items() if text}
    tokenizer = _read_settings(folder, "tokenizer_config.json", {}, name)
    length = transformer.get("max_seq_length") or tokenizer.get("model_max_length")
    return Pipeline(
        length=int(length) if length else None,
        lower_case=bool(transformer.get("do_lower_case")),
        prompt=prompts.get(model.get("default_prompt_name"), ""),
        prompts=prompts,
        pools_prompt=pooling.get("include_prompt", True),
        poolings=poolings,
        layers=tuple(layers),
        dimensions=model.get("truncate_dim"),
    )


def framing_of(tokenizer_file: Path) -> tuple[list[int], list[int]]:
    """Return the ids that a tokenizer puts before a text, and those that it puts after."""
    backend = read_backend(tokenizer_file)
    backend.no_padding()
    encoding = backend.encode("a")
    text = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return encoding.ids[: text[0]], encoding.ids[text[-1] + 1 :]


def has_own_pipeline(folder: Path) -> bool:
    """Tell whether a model has sentence-transformers steps that our own exports would lack."""
    try:
        return not read_pipeline(folder, "").is_plain
    except InputError:
        return True


def _read_modules(folder: Path, name: str) -> list[_Module]:
    """Read modules.json, which must list a Transformer, a Pooling, and then only plain layers."""
    try:
        listed = json.loads((folder / MODULES).read_text("utf-8-sig"))
        entries = [(str(each["type"]), str(each["path"])) for each in listed]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"Cannot read {folder / MODULES}: {error!r}. Restore it from a copy."
        ) from error
    if len(entries) < 2:
        raise _unsupported_error(name, "no Pooling module")
    modules = []
    for place, (class_path, path) in enumerate(entries):
        kind = class_path.rpartition(".")[2]
        known_kinds = {0: ("Transformer",), 1: ("Pooling",)}.get(place, ("Dense", "Normalize"))
        if not class_path.startswith("sentence_transformers.") or kind not in known_kinds:
            raise _unsupported_error(name, f"{class_path} as its module {place}")
        stays_inside = Path(path).name == path and path != ".."
        if (path and place == 0) or not stays_inside:
            raise _unsupported_error(name, f"its module {place} in the folder '{path}'")
        modules.append(_Module(kind, path))
    return modules


def _read_settings(folder: Path, pattern: str, required: HFConfig, name: str) -> HFConfig:
    """Read the first JSON file that matches, if any. Refuse other values than the required ones."""
    files = matching(folder, [pattern])
    if not files:
        return {}
    found = read_json(files[0])
    for key, value in required.items():
        if found.get(key) and found[key] != value:
            raise _unsupported_error(name, f"{key}={found[key]}")
    return found


def _list_pooling_modes(pooling: HFConfig, name: str) -> tuple[str, ...]:
    """Return the poolings whose vectors are joined, from either spelling of a Pooling's config."""
    modes = pooling.get("pooling_mode")
    if not modes:
        modes = [mode for key, mode in _POOLINGS.items() if pooling.get(key)]
    if isinstance(modes, str):
        modes = [modes]
    for mode in modes:
        if mode not in _POOLINGS.values():
            raise _unsupported_error(name, f"the pooling {mode}")
    return tuple(modes) or ("mean",)


def _load_layer(folder: Path, kind: str, name: str) -> nn.Module:
    """Load a Dense or a Normalize module from its subfolder."""
    config = _read_settings(folder, "config.json", _REQUIRED_OF_LAYER, name)
    if kind == "Normalize":
        return Normalize()
    activation = str(config.get("activation_function", "torch.nn.Tanh"))
    activation_class = _ACTIVATIONS.get(activation.rpartition(".")[2])
    if activation_class is None or not activation.startswith("torch."):
        raise _unsupported_error(name, f"the activation {activation} in {folder.name}")
    try:
        linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        weights = load_file(folder / WEIGHTS)
        linear.load_state_dict({key.removeprefix("linear."): w for key, w in weights.items()})
    except (OSError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"Cannot load the layer {folder.name} of {name}: {error}. Save it as {WEIGHTS}."
        ) from error
    return nn.Sequential(linear, activation_class())


def _unsupported_error(name: str, what: str) -> InputError:
    return InputError(
        f"{name} has {what}, which is not supported. Run it with sentence-transformers, or choose "
        "another model."
    )
