"""The tokenizer as transformers should use it: framing each text as in training."""

import json
from pathlib import Path

import tokenizers
from tokenizers.processors import TemplateProcessing

from shoestring.settings.architecture import Architecture
from shoestring.tokenizer.special_tokens import Vocabulary, special_ids, template
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.files import write_json, write_text


def write_tokenizer(folder: Path, tokenizer: Tokenizer, config: Architecture) -> dict[str, int]:
    """Returns the special ids that belong in the model's configuration."""
    ids = special_ids(Vocabulary.of(tokenizer), config)
    names = {role: str(tokenizer.backend.id_to_token(index)) for role, index in ids.items()}
    segment_ids = ["token_type_ids"] if config.segments > 1 else []
    write_json(
        folder / "tokenizer_config.json",
        {
            # A model's own tokenizer class would replace our pipeline, and give other ids.
            "tokenizer_class": "PreTrainedTokenizerFast",
            **{f"{role}_token": name for role, name in names.items()},
            "end_token": tokenizer.end_token,
            # As in training, text never becomes a control id. But masks have to be typed.
            "split_special_tokens": config.causal,
            "clean_up_tokenization_spaces": False,
            "model_max_length": config.length,
            "model_input_names": ["input_ids", *segment_ids, "attention_mask"],
        },
    )
    framed = _copy(tokenizer) if config.causal else with_typed_gaps(tokenizer)
    single, pair = (
        [names.get(word, word) for word in template(config, two)] for two in (False, True)
    )
    if pair != ["$A", "$B"]:
        second = pair.index("$B") if segment_ids else len(pair)
        framed.post_processor = TemplateProcessing(
            single=single,
            pair=[f"{word}:{0 if place < second else 1}" for place, word in enumerate(pair)],
            special_tokens=sorted({(names[role], ids[role]) for role in ids}),
        )
    write_text(folder / "tokenizer.json", framed.to_str())
    return {f"{role}_token_id": index for role, index in ids.items() if role != "mask"}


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
