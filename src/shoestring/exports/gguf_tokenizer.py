"""A tokenizer as GGUF describes it. llama.cpp has its own code for each kind, by name."""

import json
import re
from typing import Any

from shoestring.errors import InputError
from shoestring.settings.architecture import Architecture
from shoestring.tokenizer.special_tokens import Vocabulary, end_ids, named_tokens
from shoestring.tokenizer.tokenizer import WORDS, Tokenizer

_SPLITS = {  # the steps of a byte-level pre-tokenizer
    (WORDS,): "qwen2",
    (WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),): "llama-bpe",
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
}


def describe_tokenizer(writer: Any, tokenizer: Tokenizer, config: Architecture) -> None:
    from gguf import TokenType

    parts, vocab = json.loads(tokenizer.backend.to_str()), Vocabulary.of(tokenizer)
    model, tokens = parts["model"], [*map(tokenizer.backend.id_to_token, range(config.vocab_size))]
    kinds = [TokenType.NORMAL if token else TokenType.UNUSED for token in tokens]
    for added in parts["added_tokens"]:
        kinds[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if split := _byte_level_split(parts):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(split)
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    elif model["type"] == "BPE" and model["byte_fallback"]:  # SentencePiece's
        ranks = {"".join(pair): rank for rank, pair in [*enumerate(model["merges"])][::-1]}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token or "", len(ranks))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.backend.encode("a").tokens[0].startswith("▁"))
        for index, token in enumerate(tokens):
            if re.fullmatch("<0x[0-9A-F]{2}>", token or ""):
                kinds[index] = TokenType.BYTE
    else:
        raise InputError(
            "llama.cpp would split text differently from this model's tokenizer. Use --format "
            "transformers, or train with data.tokenizer=bpe and without clean.normalise."
        )
    writer.add_token_list([token or f"[PAD{index}]" for index, token in enumerate(tokens)])
    writer.add_token_types(kinds)
    start = tokenizer.backend.token_to_id(named_tokens(tokenizer, config).get("bos_token") or "")
    start = next(index for index in (config.origin.start_id, start, vocab.end) if index is not None)
    writer.add_bos_token_id(start)
    writer.add_add_bos_token(config.origin.start_id is not None)
    writer.add_eos_token_id(vocab.end)
    writer.add_eot_token_id(end_ids(vocab, config)[-1])
    writer.add_pad_token_id(vocab.pad)
    if config.origin.chat_template:
        writer.add_chat_template(config.origin.chat_template)


def _byte_level_split(parts: dict[str, Any]) -> str | None:
    """Qwen's NFC normalizer is let pass, as llama.cpp's own converter does."""
    normalizer, splitter = parts["normalizer"] or {"type": "NFC"}, parts["pre_tokenizer"] or {}
    steps = splitter.get("pretokenizers", [splitter])
    is_plain = normalizer["type"] == "NFC" or normalizer.get("normalizers") == []
    if parts["model"]["type"] != "BPE" or not is_plain or steps[-1].get("add_prefix_space", True):
        return None
    *splits, last = steps
    names = [
        "digits" if step.get("individual_digits") else step.get("pattern", {}).get("Regex")
        for step in splits
    ]
    return _SPLITS.get((*names, *(["words"] if last["use_regex"] else [])))
