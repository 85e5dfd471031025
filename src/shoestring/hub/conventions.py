"""What comes with a model's layers: special tokens, chat template, generation settings."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers

from shoestring.hub.contents import CHAT_TEMPLATES, matching, without_paths
from shoestring.hub.sentence import has_own_pipeline
from shoestring.settings.architecture import Architecture
from shoestring.settings.origin import Conventions
from shoestring.tokenizer.load import read_published_backend
from shoestring.utils.files import read_json

TEMPLATE_FILE, GENERATION_FILE = "chat_template.jinja", "generation_config.json"
CHARACTERS = "training_characters"  # in tokenizer_config.json
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# The other keys of tokenizer_config.json only say how to build what tokenizer.json holds.
_TOKENIZER_KEYS = ("_token", "_special_tokens", "_side", "clean_up_tokenization_spaces")


def with_conventions(config: Architecture, folder: Path) -> Architecture:
    tokens, found = _tokenizer_config(folder), Conventions()
    if template := _templates(folder).get("default"):
        found["chat_template"] = template
    if "end_token" not in tokens:  # which only our own models have
        hf_config = read_json(folder / "config.json")
        found["token_ids"] = {key: hf_config[key] for key in _TOKEN_IDS if key in hf_config}
        found["tokenizer"] = {
            key: _plain(value)
            for key, value in tokens.items()
            if key.endswith(_TOKENIZER_KEYS) and not key.startswith("add_")
        }
    if found and (generation := _optional(folder / GENERATION_FILE)):
        found["generation"] = without_paths(generation)
    backend = read_published_backend(folder / "tokenizer.json")
    backend.no_padding()
    single, _ = _read_framing(backend.encode("a"))
    pair, segments = _read_framing(backend.encode("a", "a"))
    if config.causal:
        config = config.replace_origin(start_id=int(single[0]) if single[0].isdigit() else None)
    elif single[1:] and (config.origin.stock or "tokenizer" in found):
        found["framing"] = [single, pair]
        if config.segments > 1:
            found["second_segment"] = _find_second_segment(segments, tokens)
    if isinstance(characters := tokens.get(CHARACTERS), list):
        found["characters"] = "".join(map(str, characters))
    return config.replace_origin(conventions=found or None)


def left_behind(folder: Path) -> Iterator[str]:
    """What a model that is trained from this one will lack."""
    if others := [name for name in _templates(folder) if name != "default"]:
        yield f"its further chat templates ({', '.join(others)})"
    if has_own_pipeline(folder):
        yield "its sentence-transformers modules"


def _templates(folder: Path) -> dict[str, str]:
    """By name. As in transformers, files outrank tokenizer_config.json."""
    stated = _tokenizer_config(folder).get("chat_template") or []
    listed = [{"name": "default", "template": stated}] if isinstance(stated, str) else stated
    return {each["name"]: each["template"] for each in listed} | {
        "default" if file.name == TEMPLATE_FILE else file.stem: file.read_text("utf-8", "replace")
        for file in matching(folder, CHAT_TEMPLATES)
        if file.suffix == ".jinja"
    }


def _read_framing(encoding: tokenizers.Encoding) -> tuple[list[str], list[int]]:
    """Return the template that these tokens follow, and the segment id of each of its words."""
    words: list[str] = []
    segments: list[int] = []
    tokens = zip(encoding.ids, encoding.sequence_ids, encoding.type_ids, strict=True)
    for index, text, segment in tokens:
        word = str(index) if text is None else ("$A", "$B")[text]
        if text is None or word not in words:
            words.append(word)
            segments.append(segment)
    return words or ["$A"], segments


def _find_second_segment(segments: list[int], tokenizer_config: dict[str, Any]) -> int:
    """Return where segment 1 begins, which is past the end if the model is never given any."""
    inputs = tokenizer_config.get("model_input_names", ["token_type_ids"])
    if 1 in segments and "token_type_ids" in inputs:
        return segments.index(1)
    return len(segments)


def _tokenizer_config(folder: Path) -> dict[str, Any]:
    return _optional(folder / "special_tokens_map.json") | _optional(
        folder / "tokenizer_config.json"
    )


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _plain(value: Any) -> Any:
    """A token may be written with its matching rules, which tokenizer.json has too."""
    if isinstance(value, list):
        return [*map(_plain, value)]
    return value.get("content", value) if isinstance(value, dict) else value
