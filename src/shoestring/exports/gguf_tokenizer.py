"""A tokenizer as GGUF describes it. llama.cpp has its own code for each kind, by name."""

import json
import re
from typing import Any

from gguf import TokenType

from shoestring.errors import InputError
from shoestring.settings.architecture import Architecture
from shoestring.tokenizer.special_tokens import Vocabulary, end_ids, named_tokens
from shoestring.tokenizer.tokenizer import WORDS, Tokenizer

TokenizerJSON = dict[str, Any]  # the content of tokenizer.json

_PRE_TOKENIZERS = {  # the steps of a byte-level pre-tokenizer, and llama.cpp's name for them
    (WORDS,): "qwen2",
    (WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),): "llama-bpe",
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
}
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


def require_known_tokenizer(tokenizer: Tokenizer) -> None:
    """Refuse a tokenizer that none of llama.cpp's would split text like."""
    parts = json.loads(tokenizer.backend.to_str())
    is_sentencepiece = parts["model"]["type"] == "BPE" and parts["model"]["byte_fallback"]
    if not (_name_pre_tokenizer(parts) or is_sentencepiece):
        raise InputError(
            "llama.cpp would split text differently from this model's tokenizer. Use --format "
            "transformers, or train with data.tokenizer=bpe and without clean.normalise."
        )


def add_tokenizer(writer: Any, tokenizer: Tokenizer, config: Architecture) -> None:
    """Add a byte-level or SentencePiece tokenizer, with its special ids and any chat template."""
    parts = json.loads(tokenizer.backend.to_str())
    merges = parts["model"]["merges"]
    # Rows that only pad the table have no token.
    tokens = [tokenizer.backend.id_to_token(index) or "" for index in range(config.vocab_size)]
    types = _list_token_types(tokens, parts)
    if pre_tokenizer := _name_pre_tokenizer(parts):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(_score_by_merge_order(tokens, merges))
        writer.add_add_space_prefix(tokenizer.backend.encode("a").tokens[0].startswith("▁"))
        for index, token in enumerate(tokens):
            if _BYTE_TOKEN.fullmatch(token):
                types[index] = TokenType.BYTE
    writer.add_token_list([token or f"[PAD{index}]" for index, token in enumerate(tokens)])
    writer.add_token_types(types)
    _add_special_ids(writer, tokenizer, config)
    if config.origin.chat_template:
        writer.add_chat_template(config.origin.chat_template)


def _list_token_types(tokens: list[str], parts: TokenizerJSON) -> list[TokenType]:
    types = [TokenType.NORMAL if token else TokenType.UNUSED for token in tokens]
    for added in parts["added_tokens"]:
        if added["special"]:
            types[added["id"]] = TokenType.CONTROL
        else:
            types[added["id"]] = TokenType.USER_DEFINED
    return types


def _score_by_merge_order(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """Return SentencePiece scores: the earlier the first merge that makes a token, the higher."""
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def _add_special_ids(writer: Any, tokenizer: Tokenizer, config: Architecture) -> None:
    vocab = Vocabulary.of(tokenizer)
    start = config.origin.start_id
    if start is None:
        start_token = named_tokens(tokenizer, config).get("bos_token") or ""
        start = tokenizer.backend.token_to_id(start_token)
    if start is None:
        start = vocab.end
    writer.add_bos_token_id(start)
    writer.add_add_bos_token(config.origin.start_id is not None)
    writer.add_eos_token_id(vocab.end)
    writer.add_eot_token_id(end_ids(vocab, config)[-1])
    writer.add_pad_token_id(vocab.pad)


def _name_pre_tokenizer(parts: TokenizerJSON) -> str | None:
    """Return llama.cpp's name for how a byte-level BPE splits text, or None if it has none."""
    normalizer = parts["normalizer"]
    # Qwen's NFC normalizer is let pass, as llama.cpp's own converter does.
    keeps_text = (
        not normalizer or normalizer["type"] == "NFC" or normalizer.get("normalizers") == []
    )
    if parts["model"]["type"] != "BPE" or not keeps_text:
        return None
    pre_tokenizer = parts["pre_tokenizer"] or {}
    *splits, to_bytes = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    if to_bytes.get("add_prefix_space", True):
        return None
    steps = []
    for split in splits:
        if split.get("individual_digits"):
            steps.append("digits")
        else:
            steps.append(split.get("pattern", {}).get("Regex"))
    if to_bytes["use_regex"]:
        steps.append("words")
    return _PRE_TOKENIZERS.get(tuple(steps))
