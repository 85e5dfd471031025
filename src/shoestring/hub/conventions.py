"""What comes with a model's layers: special tokens, chat template, generation settings."""

from pathlib import Path
from typing import Any

import tokenizers

from shoestring.hub.contents import CHAT_TEMPLATES, matching, without_paths
from shoestring.hub.sentence import has_own_pipeline
from shoestring.settings.architecture import Architecture
from shoestring.settings.origin import Conventions
from shoestring.tokenizer.load import read_published_backend
from shoestring.utils.files import read_json

TEMPLATE_FILE = "chat_template.jinja"
GENERATION_FILE = "generation_config.json"
CHARACTERS = "training_characters"  # in tokenizer_config.json
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# The other keys of tokenizer_config.json only say how to build what tokenizer.json holds.
_TOKENIZER_KEYS = ("_token", "_special_tokens", "_side", "clean_up_tokenization_spaces")
_TEXTS = ("$A", "$B")  # what stands for the first and the second text in a template


def add_conventions(config: Architecture, folder: Path) -> Architecture:
    """Return the architecture with the conventions and the start id that its folder states."""
    tokenizer_config = _read_tokenizer_config(folder)
    is_published = "end_token" not in tokenizer_config  # which only our own models have
    found = Conventions()
    if template := _read_chat_templates(folder).get("default"):
        found["chat_template"] = template
    if is_published:
        hf_config = read_json(folder / "config.json")
        found["token_ids"] = {key: hf_config[key] for key in _TOKEN_IDS if key in hf_config}
        found["tokenizer"] = {
            key: _unwrap_tokens(value)
            for key, value in tokenizer_config.items()
            if key.endswith(_TOKENIZER_KEYS) and not key.startswith("add_")
        }
    if template or is_published:
        generation = _read_optional_json(folder / GENERATION_FILE)
        if generation:
            found["generation"] = without_paths(generation)

    backend = read_published_backend(folder / "tokenizer.json")
    backend.no_padding()
    single, _ = _read_framing(backend.encode("a"))
    pair, segments = _read_framing(backend.encode("a", "a"))
    if config.causal:
        start_id = int(single[0]) if single[0].isdigit() else None
        config = config.replace_origin(start_id=start_id)
    elif len(single) > 1 and (config.origin.stock or is_published):
        found["framing"] = [single, pair]
        if config.segments > 1:
            found["second_segment"] = _find_second_segment(segments, tokenizer_config)

    characters = tokenizer_config.get(CHARACTERS)
    if isinstance(characters, list):
        found["characters"] = "".join(map(str, characters))
    return config.replace_origin(conventions=found or None)


def list_unused_parts(folder: Path) -> list[str]:
    """Describe the parts of a model that loading leaves out, so that its successors lack them."""
    unused = []
    if others := [name for name in _read_chat_templates(folder) if name != "default"]:
        unused.append(f"its further chat templates ({', '.join(others)})")
    if has_own_pipeline(folder):
        unused.append("its sentence-transformers modules")
    return unused


def _read_chat_templates(folder: Path) -> dict[str, str]:
    """Return the chat templates by name. As in transformers, files outrank the tokenizer's JSON."""
    stated = _read_tokenizer_config(folder).get("chat_template") or []
    if isinstance(stated, str):
        templates = {"default": stated}
    else:
        templates = {each["name"]: each["template"] for each in stated}
    for file in matching(folder, CHAT_TEMPLATES):
        if file.name == TEMPLATE_FILE:
            templates["default"] = file.read_text("utf-8", "replace")
        elif file.suffix == ".jinja":
            templates[file.stem] = file.read_text("utf-8", "replace")
    return templates


def _read_framing(encoding: tokenizers.Encoding) -> tuple[list[str], list[int]]:
    """Return the template that these tokens follow, and the segment id of each of its words.

    A template has the id of each special token, and $A or $B for a text: ["101", "$A", "102"].
    """
    words: list[str] = []
    segments: list[int] = []
    tokens = zip(encoding.ids, encoding.sequence_ids, encoding.type_ids, strict=True)
    for token_id, text, segment in tokens:
        if text is None:
            words.append(str(token_id))
            segments.append(segment)
        elif _TEXTS[text] not in words:
            words.append(_TEXTS[text])
            segments.append(segment)
    return words or ["$A"], segments


def _find_second_segment(segments: list[int], tokenizer_config: dict[str, Any]) -> int:
    """Return where segment 1 begins, which is past the end if the model is never given any."""
    inputs = tokenizer_config.get("model_input_names", ["token_type_ids"])
    if 1 in segments and "token_type_ids" in inputs:
        return segments.index(1)
    return len(segments)


def _read_tokenizer_config(folder: Path) -> dict[str, Any]:
    """Return tokenizer_config.json, with what only special_tokens_map.json says."""
    special_tokens = _read_optional_json(folder / "special_tokens_map.json")
    return special_tokens | _read_optional_json(folder / "tokenizer_config.json")


def _read_optional_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    return read_json(path)


def _unwrap_tokens(value: Any) -> Any:
    """Reduce tokens that are written with their matching rules to their text."""
    if isinstance(value, list):
        return [_unwrap_tokens(each) for each in value]
    if isinstance(value, dict):
        return value.get("content", value)
    return value
