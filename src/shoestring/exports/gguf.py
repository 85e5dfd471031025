"""The GGUF format: a Llama-style or Qwen-style language model for llama.cpp and Ollama."""

import logging
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from torch import Tensor

from shoestring.errors import InputError
from shoestring.exports.gguf_tokenizer import add_tokenizer, require_known_tokenizer
from shoestring.exports.source import Source, Writer
from shoestring.hub.card import CARD
from shoestring.hub.convert import to_hf
from shoestring.models.positions import RotaryAngles
from shoestring.models.transformer import Transformer
from shoestring.settings.architecture import Architecture
from shoestring.settings.sampling import describe_sampling
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.files import write_text

log = logging.getLogger(__name__)

_FILE = "model.gguf"
# Our designs, and llama.cpp's architectures that run them.
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_FILE_TYPES = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "q8_0": "MOSTLY_Q8_0"}
_BLOCK = 32  # weights that share a scale in q8_0
_CARD = """---
tags:
- gguf
- shoestring
---

# A language model in GGUF

{about}

```sh
llama-completion -m {file} {flags}
ollama create my-model -f Modelfile && ollama run my-model
```

"""


def prepare(source: Source, dtype: str) -> Writer:
    """Return what writes the model as GGUF. Refuse one that llama.cpp would run differently."""
    model, tokenizer = source.load("GGUF", converter="llama.cpp")
    _require_known_layers(model.config)
    require_known_tokenizer(tokenizer)
    assert isinstance(model, Transformer)
    return partial(_write, model=model, tokenizer=tokenizer, history=source.history, dtype=dtype)


def _require_known_layers(config: Architecture) -> None:
    if _has_known_layers(config):
        return
    reason = ""
    if config.origin.stock:
        reason = f", and {config.origin.stock['reason']}"
    raise InputError(
        "Only a language model from the gpt recipe, or a plain one of the types "
        f"{', '.join(_ARCHITECTURES)}, goes into GGUF{reason}. Use --format transformers."
    )


def _has_known_layers(config: Architecture) -> bool:
    """Tell whether one of llama.cpp's architectures computes what this model does."""
    architecture = _ARCHITECTURES.get(config.design)
    if architecture is None or config.activation != "silu" or not config.head.predicts_tokens:
        return False
    if architecture == "llama":
        return True
    if config.rope_stretch:
        return False
    if architecture == "qwen2":
        return config.heads * config.head_width == config.width
    return not config.out_bias


def _write(
    folder: Path, model: Transformer, tokenizer: Tokenizer, history: str, dtype: str
) -> None:
    """Write the GGUF file, a Modelfile for Ollama, and a card that ends with `history`."""
    config = model.config
    with closing(gguf.GGUFWriter(folder / _FILE, _ARCHITECTURES[config.design])) as writer:
        writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[dtype]])
        _add_sizes(writer, config)
        _add_sampling_settings(writer, _choose_sampling(config))
        add_tokenizer(writer, tokenizer, config)
        _add_tensors(writer, model, dtype)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    _write_instructions(folder, config, history)


def _add_sizes(writer: Any, config: Architecture) -> None:
    writer.add_name("shoestring")
    writer.add_context_length(config.length)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.feed_forward)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.key_heads or config.heads)
    writer.add_key_length(config.head_width)
    writer.add_value_length(config.head_width)
    writer.add_rope_dimension_count(config.head_width)
    writer.add_rope_freq_base(config.rope_base)
    writer.add_layer_norm_rms_eps(config.norm_eps)


def _choose_sampling(config: Architecture) -> dict[str, float]:
    """Return Ollama's parameters for the model's sampling. Its own defaults differ."""
    sampling = describe_sampling(config)
    return {
        "temperature": sampling.get("temperature", 0.0),
        "top_k": sampling.get("top_k", 0),
        "top_p": sampling.get("top_p", 1.0),
        "min_p": config.origin.generation.get("min_p") or 0.0,
        "repeat_penalty": config.origin.generation.get("repetition_penalty") or 1.0,
    }


def _add_sampling_settings(writer: Any, sampling: dict[str, float]) -> None:
    writer.add_sampling_temp(sampling["temperature"])
    writer.add_sampling_top_k(sampling["top_k"])
    writer.add_sampling_top_p(sampling["top_p"])
    writer.add_sampling_min_p(sampling["min_p"])
    writer.add_sampling_penalty_repeat(sampling["repeat_penalty"])


class _ExplainingArray(np.ndarray):
    """An array whose failed write names the cause. NumPy's own says only how much it wrote."""

    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        file.write(self.data)


def _add_tensors(writer: Any, model: Transformer, dtype: str) -> None:
    """Add the weights under llama.cpp's names: matrices in `dtype`, and vectors in f32."""
    config = model.config
    architecture = _ARCHITECTURES[config.design]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.layers)
    _, tensors, _ = to_hf(model)
    unquantized = 0
    for name, tensor in tensors.items():
        if architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            tensor = _interleave_halves(tensor, config.head_width)
        tensor_dtype = dtype
        if tensor.ndim != 2:
            tensor_dtype = "f32"
        elif dtype == "q8_0" and tensor.shape[1] % _BLOCK:
            tensor_dtype = "f16"
            unquantized += 1
        stored_type = gguf.GGMLQuantizationType[tensor_dtype.upper()]
        array = gguf.quants.quantize(tensor.numpy(), stored_type).view(_ExplainingArray)
        their_name = names.get_name(name, try_suffixes=[".weight", ".bias"])
        writer.add_tensor(their_name, array, raw_dtype=stored_type)
    if config.rope_stretch and model.stack.rotary is not None:
        plain = RotaryAngles(config.head_width, config.rope_base).frequencies
        writer.add_tensor("rope_freqs.weight", (plain / model.stack.rotary.frequencies).numpy())
    if unquantized:
        log.warning(
            f"{unquantized} matrices stay in f16: q8_0 needs a multiple of {_BLOCK} columns."
        )


def _interleave_halves(rows: Tensor, head_width: int) -> Tensor:
    """Reorder the rows of a query or key map for llama.cpp's Llama.

    That rotates neighbouring channels together, where transformers pairs a head's two halves.
    """
    return rows.unflatten(0, (-1, 2, head_width // 2)).transpose(1, 2).flatten(0, 2)


def _write_instructions(folder: Path, config: Architecture, history: str) -> None:
    """Write the Modelfile for Ollama, and the card that says how to run the model."""
    if config.origin.chat_template:
        about = "It holds its chat template."
        flags = "-cnv --jinja"
        template = ""
    else:
        about = "It continues text, and has not been taught to chat."
        flags = '-p "Once upon a time"'
        prompt = "{{ .Prompt }}"
        if config.head.task:
            about += " End the prompt with a newline, as fine-tuning did."
            prompt += "\n"
        template = f'TEMPLATE """{prompt}"""\n'
    parameters = {"num_ctx": config.length} | _choose_sampling(config)
    lines = "".join(f"PARAMETER {name} {value}\n" for name, value in parameters.items())
    write_text(folder / "Modelfile", f"FROM ./{_FILE}\n{template}{lines}")
    write_text(folder / CARD, _CARD.format(about=about, file=_FILE, flags=flags) + history)
