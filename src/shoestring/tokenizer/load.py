"""Opening a tokenizer that someone else made: a file, a folder or a name on the Hub."""

from pathlib import Path
from typing import Any

import tokenizers

from shoestring.errors import InputError
from shoestring.settings.schema import TOKENIZER_KINDS
from shoestring.tokenizer.tokenizer import END_OF_TEXT, Tokenizer, read_backend
from shoestring.utils.download import download
from shoestring.utils.files import read_json

_VOCABULARIES = ["vocab.*", "merges.txt", "*.model"]
FILES = ["tokenizer*.json", "special_tokens_map.json", "config.json", *_VOCABULARIES]
# transformers gives these no token for a space at the end, whatever their files say.
_SPACE_DROPPING = ("T5", "Albert", "XLMRoberta")
_END_KEYS = ("end_token", "eos_token", "sep_token")
_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]", "<sep>")


def open_tokenizer(name: str) -> Tokenizer:
    """Open a tokenizer by its file, its folder or its name on the Hub, to encode bare text."""
    file = _find_file(name)
    backend = read_published_backend(file)
    described = {}
    if file.name == "tokenizer.json":
        described = _read_description(file.parent)

    end = _choose_end_token(backend, described)
    added = backend.get_added_tokens_decoder().values()
    if not any(token.special and token.content == end for token in added):
        backend.add_special_tokens([end])

    splitters = tokenizers.pre_tokenizers
    is_bare = isinstance(backend.pre_tokenizer, splitters.Metaspace)
    if is_bare and str(described.get("tokenizer_class")).startswith(_SPACE_DROPPING):
        steps = [splitters.WhitespaceSplit(), backend.pre_tokenizer]
        backend.pre_tokenizer = splitters.Sequence(steps)
    backend.post_processor = None  # each kind of model frames its rows in its own way
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    return Tokenizer(backend, end)


def read_published_backend(file: Path) -> tokenizers.Tokenizer:
    """Read a tokenizer as its makers left it, with the special tokens that it puts around text."""
    if file.suffix != ".model" and file.name != "vocab.txt" and file.exists():
        return read_backend(file)
    return _convert_vocabulary(file.parent)


def _find_file(name: str) -> Path:
    """Return the path of a tokenizer's file, after downloading it if it is not on this machine."""
    path = Path(name).expanduser()
    if not path.exists():
        kinds = ", ".join(TOKENIZER_KINDS)
        remedy = f"Write {kinds}, or name a tokenizer.json, its folder or a Hub model."
        path = download(name, FILES, f"Setting data.tokenizer: there is no {name}", remedy)
    if path.is_dir():
        return path / "tokenizer.json"
    return path


def _read_description(folder: Path) -> dict[str, str | None]:
    """Return the end tokens and the class that the files beside a tokenizer name."""
    stored: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json", "run.json", "corpus.json"):
        if (folder / name).is_file():
            stored |= read_json(folder / name)
    described = {}
    for key in (*_END_KEYS, "tokenizer_class"):
        value = stored.get(key)
        if isinstance(value, dict):
            value = value["content"]
        described[key] = value
    return described


def _choose_end_token(backend: tokenizers.Tokenizer, described: dict[str, str | None]) -> str:
    """Return the token that ends a text: the one that is named, or else a usual one."""
    named = [described.get(key) for key in _END_KEYS]
    for token in (*named, *_USUAL_ENDS):
        if token and backend.token_to_id(token) is not None:
            return token
    return END_OF_TEXT


def _convert_vocabulary(folder: Path) -> tokenizers.Tokenizer:
    """Build a tokenizer from an older folder, with only a vocabulary or a SentencePiece model."""
    try:
        from transformers import AutoTokenizer

        if not any(file for pattern in _VOCABULARIES for file in folder.glob(pattern)):
            raise FileNotFoundError("it has no vocabulary either")
        loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return loaded.backend_tokenizer
    except Exception as error:  # a missing package or file, or any fault in converting
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise InputError(
            f"{folder} has no tokenizer.json, and transformers cannot make one: {reason}. Save the "
            "tokenizer with save_pretrained."
        ) from error
