"""The tokenizer as transformers should use it: framing each text as in training."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.processors import TemplateProcessing

from shoestring.hub.conventions import CHARACTERS, TEMPLATE_FILE
from shoestring.settings.architecture import Architecture
from shoestring.settings.origin import Conventions
from shoestring.tokenizer.special_tokens import (
    Vocabulary,
    decoder_start,
    find_second_segment,
    named_tokens,
    special_ids,
    template,
)
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.files import write_json, write_text


def write_tokenizer(folder: Path, tokenizer: Tokenizer, config: Architecture) -> dict[str, Any]:
    """Returns the special ids that belong in the model's configuration."""
    vocab, conventions = Vocabulary.of(tokenizer), config.origin.conventions or {}
    ids = special_ids(vocab, config)
    names = {role: str(tokenizer.backend.id_to_token(index)) for role, index in ids.items()}
    segment_ids = ["token_type_ids"] if config.segments > 1 else []
    tokens = named_tokens(tokenizer, config)
    if not config.origin.is_published:
        # As in training, text never becomes a control id. But masks and turns have to be typed.
        is_plain = config.causal and not config.origin.chat_template
        tokens |= {"end_token": tokenizer.end_token, "split_special_tokens": is_plain}
    if config.origin.characters:
        tokens[CHARACTERS] = [config.origin.characters]  # a list, which is never taken for a path
    write_json(
        folder / "tokenizer_config.json",
        {
            # A model's own tokenizer class would replace our pipeline, and give other ids.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_max_length": config.length,
            "model_input_names": ["input_ids", *segment_ids, "attention_mask"],
            **tokens,
        },
    )
    if config.origin.chat_template:
        write_text(folder / TEMPLATE_FILE, config.origin.chat_template)
    framed = _copy(tokenizer) if config.causal else with_typed_gaps(tokenizer)
    single, pair = (
        [names.get(word, word) for word in template(config, two)] for two in (False, True)
    )
    if pair != ["$A", "$B"]:
        second = find_second_segment(config) if segment_ids else len(pair)
        framed.post_processor = TemplateProcessing(
            single=single,
            pair=[f"{word}:{0 if place < second else 1}" for place, word in enumerate(pair)],
            special_tokens=sorted({(names[role], ids[role]) for role in ids}),
        )
    write_text(folder / "tokenizer.json", framed.to_str())
    own = {f"{role}_token_id": ids[role] for role in ids if role.isalpha() and role != "mask"}
    own |= {"decoder_start_token_id": decoder_start(vocab, config)} if config.decoder_layers else {}
    stated = conventions.get("token_ids", {})
    return own | {key: index for key, index in stated.items() if index is not None}


def with_classifier_ids(config: Architecture, tokenizer: Tokenizer) -> Architecture:
    """A stock classifier finds the end of each row by these, so they must be those of our rows."""
    if not (
        config.head.labels
        and config.family_spec.generates
        and (config.origin.stock or config.origin.is_published)
    ):
        return config
    vocab, conventions = Vocabulary.of(tokenizer), config.origin.conventions or {}
    ids = conventions.get("token_ids", {}) | {"pad_token_id": vocab.pad, "eos_token_id": vocab.end}
    return config.replace_origin(conventions=conventions | Conventions(token_ids=ids))


def with_typed_gaps(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """A copy that finds masks and sentinels in text. Each takes in the space before it."""
    parts = json.loads(tokenizer.backend.to_str())
    is_byte_level = isinstance(tokenizer.backend.decoder, tokenizers.decoders.ByteLevel)
    for token in parts["added_tokens"]:
        is_gap = token["content"].lower().startswith(("[mask]", "<mask>", "<extra_id_"))
        token["lstrip"] |= is_gap and is_byte_level
    return tokenizers.Tokenizer.from_str(json.dumps(parts))


def _copy(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
