"""What comes with a model's layers: special tokens, chat template, generation settings."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoestring.hub.contents import CHAT_TEMPLATES, matching, without_paths
from shoestring.hub.sentence import has_own_pipeline
from shoestring.settings.architecture import Architecture, Conventions
from shoestring.tokenizer.tokenizer import read_backend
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
    if (folder / "tokenizer.json").is_file():
        single, pair = (_framing(folder / "tokenizer.json", is_pair) for is_pair in (False, True))
        if config.causal:
            config = replace(config, start_id=int(single[0]) if single[0].isdigit() else None)
        elif config.stock and single[1:]:
            found["framing"] = [single, pair]
    if isinstance(characters := tokens.get(CHARACTERS), list):
        found["characters"] = "".join(map(str, characters))
    return replace(config, conventions=found or None)


def left_behind(folder: Path) -> Iterator[str]:
    """What a model that is trained from this one will lack."""
    if others := [name for name in _templates(folder) if name != "default"]:
        yield f"its further chat templates ({', '.join(others)})"
    if (folder / "adapter_config.json").is_file():
        yield "its adapter"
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


def _framing(tokenizer_file: Path, is_pair: bool) -> list[str]:
    backend = read_backend(tokenizer_file)
    backend.no_padding()
    encoding = backend.encode("a", "a" if is_pair else None)
    words: list[str] = []
    for index, text in zip(encoding.ids, encoding.sequence_ids, strict=True):
        word = str(index) if text is None else ("$A", "$B")[text]
        words += [word] if text is None or word not in words else []
    return words or ["$A"]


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
