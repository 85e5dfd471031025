"""A `gpt` model for llama.cpp and Ollama."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from shoestring.errors import InputError
from shoestring.hub.card import CARD
from shoestring.hub.convert import to_hf
from shoestring.hub.folder import writing
from shoestring.models.transformer import Transformer
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.tokenizer import WORDS, Tokenizer
from shoestring.utils.files import write_text

_FILE = "model.gguf"
_CARD = f"""---
tags:
- gguf
- shoestring
---

# A language model in GGUF

It continues text, and has not been taught to chat.
If it was fine-tuned, end the prompt with a newline.

```sh
llama-completion -m {_FILE} -p "Once upon a time"
ollama create my-model -f Modelfile && ollama run my-model "Once upon a time"
```

"""


class _Array(np.ndarray):
    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        """NumPy's own tells how much it wrote, but not why it stopped."""
        file.write(self.data)


def save_gguf(folder: Path, model: Transformer, tokenizer: Tokenizer, history: str) -> None:
    import gguf

    config, parts = model.config, json.loads(tokenizer.backend.to_str())
    if config.design != "qwen3" or not config.token_head or config.out_bias or config.rope_stretch:
        raise InputError(
            "Only a language model from the gpt recipe goes into GGUF. Use --format transformers."
        )
    steps = (parts["pre_tokenizer"] or {}).get("pretokenizers", [{}])
    is_known = parts["model"]["type"] == "BPE" and steps[0].get("pattern") == {"Regex": WORDS}
    if not is_known or parts["normalizer"]:
        raise InputError(
            "llama.cpp would split text differently from this model's tokenizer. Train with "
            "data.tokenizer=bpe and without clean.normalise."
        )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.layers)
    with writing(folder) as fresh, closing(gguf.GGUFWriter(fresh / _FILE, "qwen3")) as writer:
        _describe_model(writer, model)
        _describe_tokenizer(writer, tokenizer, config.vocab_size, parts["model"]["merges"])
        for name, tensor in to_hf(model)[1].items():
            theirs = str(names.get_name(name, try_suffixes=[".weight"]))
            writer.add_tensor(theirs, tensor.numpy().view(_Array))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        ending = "\n" if config.task else ""  # as fine-tuning had it
        template = 'TEMPLATE """{{ .Prompt }}' + ending + '"""'
        write_text(
            fresh / "Modelfile", f"FROM ./{_FILE}\n{template}\nPARAMETER num_ctx {config.length}\n"
        )
        write_text(fresh / CARD, _CARD + history)


def _describe_model(writer: Any, model: Transformer) -> None:
    config = model.config
    writer.add_name("shoestring")
    writer.add_file_type(0)  # all float32
    writer.add_context_length(config.length)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.feed_forward)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.key_heads or config.heads)
    writer.add_key_length(config.head_width)
    writer.add_value_length(config.head_width)
    writer.add_rope_freq_base(config.rope_base)
    writer.add_layer_norm_rms_eps(config.norm_eps)


def _describe_tokenizer(
    writer: Any, tokenizer: Tokenizer, size: int, merges: list[list[str]]
) -> None:
    from gguf import TokenType

    vocab, tokens = Vocabulary.of(tokenizer), [*map(tokenizer.backend.id_to_token, range(size))]
    kinds = [TokenType.NORMAL if is_text else TokenType.CONTROL for is_text in vocab.is_text]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([token or f"[PAD{index}]" for index, token in enumerate(tokens)])
    writer.add_token_types(kinds + [TokenType.UNUSED] * (size - len(kinds)))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(vocab.end)
    writer.add_eos_token_id(vocab.end)
    writer.add_pad_token_id(vocab.pad)
    writer.add_add_bos_token(False)
