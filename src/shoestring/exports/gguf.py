"""A Llama-style or Qwen-style language model for llama.cpp and Ollama."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from shoestring.errors import InputError
from shoestring.exports.gguf_tokenizer import describe_tokenizer
from shoestring.hub.card import CARD
from shoestring.hub.convert import to_hf
from shoestring.hub.folder import writing
from shoestring.models.base import Model
from shoestring.models.positions import RotaryAngles
from shoestring.models.transformer import Transformer
from shoestring.settings.architecture import Architecture
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.files import write_text

log = logging.getLogger(__name__)

_FILE = "model.gguf"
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


class _Array(np.ndarray):
    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        """NumPy's own tells how much it wrote, but not why it stopped."""
        file.write(self.data)


def save_gguf(folder: Path, model: Model, tokenizer: Tokenizer, history: str, dtype: str) -> None:
    import gguf

    config = model.config
    _require_layout(config)
    assert isinstance(model, Transformer)
    kind = _ARCHITECTURES[config.design]
    with writing(folder) as fresh, closing(gguf.GGUFWriter(fresh / _FILE, kind)) as writer:
        writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[dtype]])
        _describe_model(writer, config)
        describe_tokenizer(writer, tokenizer, config)
        _add_tensors(writer, model, dtype)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        _write_instructions(fresh, config, history)


def _require_layout(config: Architecture) -> None:
    has_odd_bias = config.design == "qwen3" and config.out_bias
    is_odd = has_odd_bias or config.activation != "silu" or not config.head.predicts_tokens
    is_odd |= bool(config.rope_stretch) and _ARCHITECTURES.get(config.design) != "llama"
    is_odd |= config.design == "qwen2" and config.heads * config.head_width != config.width
    if config.design not in _ARCHITECTURES or is_odd:
        reason = f", and {config.origin.stock['reason']}" if config.origin.stock else ""
        raise InputError(
            "Only a language model from the gpt recipe, or a plain one of the types "
            f"{', '.join(_ARCHITECTURES)}, goes into GGUF{reason}. Use --format transformers."
        )


def _describe_model(writer: Any, config: Architecture) -> None:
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
    if config.origin.generation.get("do_sample"):
        writer.add_sampling_temp(config.origin.generation.get("temperature") or 1.0)
        writer.add_sampling_top_k(config.origin.generation.get("top_k") or 50)
        writer.add_sampling_top_p(config.origin.generation.get("top_p") or 1.0)
    if penalty := config.origin.generation.get("repetition_penalty"):
        writer.add_sampling_penalty_repeat(penalty)


def _add_tensors(writer: Any, model: Transformer, dtype: str) -> None:
    import gguf

    config, kind, unfit = model.config, _ARCHITECTURES[model.config.design], 0
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], config.layers)
    for name, tensor in to_hf(model)[1].items():
        if kind == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            tensor = _interleaved(tensor, config.head_width)
        own = dtype if tensor.ndim == 2 else "f32"
        if own == "q8_0" and tensor.shape[1] % _BLOCK:
            own, unfit = "f16", unfit + 1
        stored = gguf.GGMLQuantizationType[own.upper()]
        array = gguf.quants.quantize(tensor.numpy(), stored).view(_Array)
        writer.add_tensor(
            names.get_name(name, try_suffixes=[".weight", ".bias"]), array, None, stored
        )
    if config.rope_stretch and model.stack.rotary is not None:
        plain = RotaryAngles(config.head_width, config.rope_base).frequencies
        writer.add_tensor("rope_freqs.weight", (plain / model.stack.rotary.frequencies).numpy())
    if unfit:
        log.warning(f"{unfit} matrices stay in f16: q8_0 needs a multiple of {_BLOCK} columns.")


def _interleaved(rows: Tensor, head_width: int) -> Tensor:
    """llama.cpp's Llama turns neighbouring channels, where transformers pairs the two halves."""
    return rows.unflatten(0, (-1, 2, head_width // 2)).transpose(1, 2).flatten(0, 2)


def _write_instructions(folder: Path, config: Architecture, history: str) -> None:
    about, flags, template = "It holds its chat template.", "-cnv --jinja", ""
    if not config.origin.chat_template:
        about = "It continues text, and has not been taught to chat."
        about += " End the prompt with a newline, as fine-tuning did." if config.head.task else ""
        ending, flags = "\n" if config.head.task else "", '-p "Once upon a time"'
        template = 'TEMPLATE """{{ .Prompt }}' + ending + '"""\n'
    write_text(
        folder / "Modelfile", f"FROM ./{_FILE}\n{template}PARAMETER num_ctx {config.length}\n"
    )
    write_text(folder / CARD, _CARD.format(about=about, file=_FILE, flags=flags) + history)
