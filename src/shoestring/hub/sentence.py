"""The files with which sentence-transformers turns a model's states into one vector for a text."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from shoestring.errors import InputError
from shoestring.hub.contents import WEIGHTS, matching
from shoestring.hub.formats.base import HFConfig
from shoestring.settings.architecture import Architecture
from shoestring.tokenizer.tokenizer import read_backend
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
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=1)


@dataclass(frozen=True)
class Pipeline:
    """What comes before and after the model. The defaults are those of our own."""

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
        """Whether it does nothing that an export of ours would not."""
        extras = (self.lower_case, self.prompts, self.dimensions, self.layers)
        return self.poolings == ("mean",) and not any(extras)


class _Module(NamedTuple):
    kind: str
    path: str


def is_sentence_encoder(config: Architecture) -> bool:
    """Whether its export is one: a pretrained encoder, or a model fine-tuned to embed."""
    if config.head.task:
        return config.head.task.get("name") == "embed"
    return not config.family_spec.generates and not config.head.labels


def usual_length(config: Architecture) -> int:
    """A fine-tuned model reads as much as in training, and local attention a whole document."""
    if config.head.task and "length" in config.head.task:
        return config.head.task["length"]
    if config.window:
        return max(config.length, _WHOLE_DOCUMENT)
    return config.length


def write_pipeline(folder: Path, config: Architecture) -> None:
    """Mean pooling and unit length, in the spelling that old and new releases read."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(paths.items())
    ]
    write_json(folder / MODULES, modules)
    limits = {"max_seq_length": usual_length(config), "do_lower_case": False}
    write_json(folder / "sentence_bert_config.json", limits)
    (pooling := folder / paths["Pooling"]).mkdir()
    modes = {key: mode == "mean" for key, mode in [*_POOLINGS.items()][:4]}
    write_json(pooling / "config.json", {"word_embedding_dimension": config.width} | modes)


def read_pipeline(folder: Path, name: str) -> Pipeline:
    """`name` is the user's for the model. A step that we cannot take is refused."""
    if not (folder / MODULES).is_file():
        return Pipeline()
    modules = _modules(folder, name)
    model = _settings(folder, "config_sentence_transformers.json", _REQUIRED_OF_MODEL, name)
    transformer = _settings(folder, "sentence_*_config.json", _REQUIRED_OF_TRANSFORMER, name)
    pooling = read_json(folder / modules[1].path / "config.json")
    modes = pooling.get("pooling_mode") or [_POOLINGS[key] for key in _POOLINGS if pooling.get(key)]
    modes = (modes,) if isinstance(modes, str) else (*modes,) or ("mean",)
    if strange := [mode for mode in modes if mode not in _POOLINGS.values()]:
        raise _unsupported(name, f"the pooling {strange[0]}")
    layers = [_layer(folder / module.path, module.kind, name) for module in modules[2:]]
    if layers and isinstance(layers[-1], Normalize):  # every vector ends with that anyway
        layers.pop()
    prompts = {key: text for key, text in (model.get("prompts") or {}).items() if text}
    tokenizer = _settings(folder, "tokenizer_config.json", {}, name)
    length = transformer.get("max_seq_length") or tokenizer.get("model_max_length")
    return Pipeline(
        length=int(length) if length else None,
        lower_case=bool(transformer.get("do_lower_case")),
        prompt=prompts.get(model.get("default_prompt_name"), ""),
        prompts=prompts,
        pools_prompt=pooling.get("include_prompt", True),
        poolings=modes,
        layers=(*layers,),
        dimensions=model.get("truncate_dim"),
    )


def framing_of(tokenizer_file: Path) -> tuple[list[int], list[int]]:
    """The ids that it puts before and after a text. Some decoders pool at an end token."""
    backend = read_backend(tokenizer_file)
    backend.no_padding()
    encoding = backend.encode("a")
    text = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return encoding.ids[: text[0]], encoding.ids[text[-1] + 1 :]


def has_own_pipeline(folder: Path) -> bool:
    """One that a model trained from this one would lack."""
    try:
        return not read_pipeline(folder, "").is_plain
    except InputError:
        return True


def _modules(folder: Path, name: str) -> list[_Module]:
    try:
        listed = json.loads((folder / MODULES).read_text("utf-8-sig"))
        modules = [_Module(str(each["type"]), str(each["path"])) for each in listed]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"Cannot read {folder / MODULES}: {error!r}. Restore it from a copy."
        ) from error
    if len(modules) < 2:
        raise _unsupported(name, "no Pooling module")
    for place, (kind, path) in enumerate(modules):
        known = {0: ("Transformer",), 1: ("Pooling",)}.get(place, ("Dense", "Normalize"))
        if not kind.startswith("sentence_transformers.") or kind.rpartition(".")[2] not in known:
            raise _unsupported(name, f"{kind} as its module {place}")
        if (path and place == 0) or Path(path).name != path or path == "..":
            raise _unsupported(name, f"its module {place} in the folder '{path}'")
    return [_Module(kind.rpartition(".")[2], path) for kind, path in modules]


def _settings(folder: Path, pattern: str, required: HFConfig, name: str) -> HFConfig:
    found = next(map(read_json, matching(folder, [pattern])), {})
    for key, value in required.items():
        if found.get(key) and found[key] != value:
            raise _unsupported(name, f"{key}={found[key]}")
    return found


def _layer(folder: Path, kind: str, name: str) -> nn.Module:
    config = _settings(folder, "config.json", _REQUIRED_OF_LAYER, name)
    if kind == "Normalize":
        return Normalize()
    activation = str(config.get("activation_function", "torch.nn.Tanh"))
    activate = _ACTIVATIONS.get(activation.rpartition(".")[2])
    if activate is None or not activation.startswith("torch."):
        raise _unsupported(name, f"the activation {activation} in {folder.name}")
    try:
        linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        weights = load_file(folder / WEIGHTS)
        linear.load_state_dict({key.removeprefix("linear."): w for key, w in weights.items()})
    except (OSError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"Cannot load the layer {folder.name} of {name}: {error}. Save it as {WEIGHTS}."
        ) from error
    return nn.Sequential(linear, activate())


def _unsupported(name: str, what: str) -> InputError:
    return InputError(
        f"{name} has {what}, which is not supported. Run it with sentence-transformers, or choose "
        "another model."
    )
