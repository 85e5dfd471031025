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
    """Write the tokenizer's files, and return the special ids that belong in config.json."""
    write_json(folder / "tokenizer_config.json", _make_tokenizer_config(tokenizer, config))
    if config.origin.chat_template:
        write_text(folder / TEMPLATE_FILE, config.origin.chat_template)
    write_text(folder / "tokenizer.json", make_framing_backend(tokenizer, config).to_str())
    return _list_token_ids(Vocabulary.of(tokenizer), config)


def _make_tokenizer_config(tokenizer: Tokenizer, config: Architecture) -> dict[str, Any]:
    """Return the content of tokenizer_config.json."""
    input_names = ["input_ids", "attention_mask"]
    if config.segments > 1:
        input_names.insert(1, "token_type_ids")
    fields = {
        # A model's own tokenizer class would replace our pipeline, and give other ids.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_max_length": config.length,
        "model_input_names": input_names,
        **named_tokens(tokenizer, config),
    }
    if not config.origin.is_published:
        fields["end_token"] = tokenizer.end_token
        # As in training, text never becomes a control id. But masks and turns have to be typed.
        fields["split_special_tokens"] = config.causal and not config.origin.chat_template
    if config.origin.characters:
        fields[CHARACTERS] = [config.origin.characters]  # a list, which is never taken for a path
    return fields


def make_framing_backend(tokenizer: Tokenizer, config: Architecture) -> tokenizers.Tokenizer:
    """Return a copy of the tokenizer that puts the model's special tokens around each text."""
    if config.causal:
        backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    else:
        backend = with_typed_gaps(tokenizer)
    ids = special_ids(Vocabulary.of(tokenizer), config)
    names = {role: str(tokenizer.backend.id_to_token(index)) for role, index in ids.items()}
    special_tokens: list[Any] = sorted({(names[role], ids[role]) for role in ids})
    for word in _list_prompt_words(ids, tokenizer):  # whose text, such as ":", no template can hold
        special_tokens.remove((names[word], ids[word]))
        special_tokens.append({"id": f"id{word}", "ids": [ids[word]], "tokens": [names[word]]})
        names[word] = f"id{word}"
    single = [names.get(word, word) for word in template(config, is_pair=False)]
    pair = [names.get(word, word) for word in template(config, is_pair=True)]
    if pair == ["$A", "$B"]:
        return backend
    second_segment = len(pair)
    if config.segments > 1:
        second_segment = find_second_segment(config)
    first_words = [f"{word}:0" for word in pair[:second_segment]]
    second_words = [f"{word}:1" for word in pair[second_segment:]]
    backend.post_processor = TemplateProcessing(
        single=single,
        pair=first_words + second_words,
        special_tokens=special_tokens,
    )
    return backend


def _list_prompt_words(ids: dict[str, int], tokenizer: Tokenizer) -> list[str]:
    """Return the words of a template that stand for plain text, as a prompt's do."""
    return [word for word in ids if word.isdigit() and ids[word] not in tokenizer.special_ids]


def _list_token_ids(vocab: Vocabulary, config: Architecture) -> dict[str, Any]:
    """Return the special ids by their keys in config.json. A published model keeps its own."""
    token_ids = {
        f"{role}_token_id": index
        for role, index in special_ids(vocab, config).items()
        if role.isalpha() and role != "mask"
    }
    if config.decoder_layers:
        token_ids["decoder_start_token_id"] = decoder_start(vocab, config)
    stated = (config.origin.conventions or {}).get("token_ids", {})
    return token_ids | {key: index for key, index in stated.items() if index is not None}


def with_classifier_ids(config: Architecture, tokenizer: Tokenizer) -> Architecture:
    """Give a classifier on others' generative model the pad id and the end id of our rows.

    Its transformers class finds the end of each row by them.
    """
    is_by_others = config.origin.stock or config.origin.is_published
    if not (config.head.labels and config.family_spec.generates and is_by_others):
        return config
    vocab = Vocabulary.of(tokenizer)
    conventions = config.origin.conventions or {}
    ids = conventions.get("token_ids", {}) | {"pad_token_id": vocab.pad, "eos_token_id": vocab.end}
    return config.replace_origin(conventions=conventions | Conventions(token_ids=ids))


def with_typed_gaps(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """Return a copy that finds masks and sentinels in text, each with the space before it."""
    parts = json.loads(tokenizer.backend.to_str())
    is_byte_level = isinstance(tokenizer.backend.decoder, tokenizers.decoders.ByteLevel)
    for token in parts["added_tokens"]:
        is_gap = token["content"].lower().startswith(("[mask]", "<mask>", "<extra_id_"))
        if is_gap and is_byte_level:
            token["lstrip"] = True
    return tokenizers.Tokenizer.from_str(json.dumps(parts))
