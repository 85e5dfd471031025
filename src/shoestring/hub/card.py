"""The model card. It holds no path, file name or text from the user's machine."""

import re
from importlib.util import find_spec
from pathlib import Path, PureWindowsPath

from shoestring.hub.formats.base import HFConfig
from shoestring.hub.formats.registry import FORMATS
from shoestring.models.base import Model
from shoestring.models.stock import StockModel
from shoestring.records import Summary
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.download import is_downloaded
from shoestring.utils.units import format_count, format_duration

CARD = "README.md"
MODULE_CARD = "# A decoder from shoestring's model.module"
_TRAINING = "## Training\n\nTrained with shoestring.\n"
_HEAD_TAGS = {
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForMaskedLM": "fill-mask",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
}


def copy_card(hf_config: HFConfig) -> str:
    """For a model that we did not train, of which only its class is known."""
    class_name = re.sub(r"\W", "", str((hf_config.get("architectures") or ["AutoModel"])[0]))
    tags = [
        f"pipeline_tag: {tag}\n" for head, tag in _HEAD_TAGS.items() if class_name.endswith(head)
    ]
    return (
        f"---\nlibrary_name: transformers\n{''.join(tags)}---\n\n# {class_name}\n\n## Loading\n\n"
        '```python\nNAME = "."  # this folder, or its name on the Hub\n\n'
        f"from transformers import AutoTokenizer, {class_name}\n\n"
        f"tokenizer = AutoTokenizer.from_pretrained(NAME)\n"
        f"model = {class_name}.from_pretrained(NAME)\n"
        "```\n"
    )


def model_card(model: Model, tokenizer: Tokenizer, history: str) -> str:
    config, pipeline = model.config, _pipeline(model.config)
    if config.module:
        loading = f"`model.safetensors` is the `state_dict` of `{_public_code(config.module)}`"
        return f"{MODULE_CARD}\n\n{loading}, at the sizes in `config.json`.\n\n{history}"
    if isinstance(model, StockModel):
        class_name = type(model.network).__name__
    else:
        class_name = FORMATS[config.design].class_name(config)
    tag = f"pipeline_tag: {pipeline}\n" if pipeline else ""
    labels = (
        f" Its outputs are {', '.join(map(_as_code, config.labels[:50]))}." if config.labels else ""
    )
    return (
        f"---\nlibrary_name: transformers\n{tag}tags:\n- shoestring\n---\n\n# {class_name}\n\n"
        f"Width {config.width}, layers {config.layers}, vocabulary {config.vocab_size:,}, context "
        f"{config.length:,}.{labels}\n\n## Loading\n\n"
        f'```python\nNAME = "."  # this folder, or its name on the Hub\n\n'
        f"{_usage(config, tokenizer)}\n```\n\n{history}"
    ).rstrip() + "\n"


def _pipeline(config: Architecture) -> str | None:
    """Transformers has none for an encoder-decoder's text."""
    if config.tags_tokens:
        return "token-classification"
    if config.labels:
        return "text-classification"
    if not config.token_head:
        return "feature-extraction"
    if config.decoder_layers:
        return None
    return "text-generation" if config.causal else "fill-mask"


def _usage(config: Architecture, tokenizer: Tokenizer) -> str:
    prompt = config.family_spec.prompt if config.token_head else "Your text"
    pipeline = _pipeline(config)
    if pipeline is None:
        prompt = prompt.replace("[MASK]", "<extra_id_0>")
        return (
            "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer\n\n"
            "tokenizer = AutoTokenizer.from_pretrained(NAME)\n"
            "model = AutoModelForSeq2SeqLM.from_pretrained(NAME)\n"
            f'ids = model.generate(**tokenizer({prompt!r}, return_tensors="pt"))\n'
            "print(tokenizer.decode(ids[0]))"
        )
    if tokenizer.backend.token_to_id("[MASK]") is None:
        prompt = prompt.replace("[MASK]", "<mask>")
    code = config.stock["has_own_code"] if config.stock else FORMATS[config.design].modelling_file
    trust = ", trust_remote_code=True" if code else ""
    is_chat = config.chat_template and pipeline == "text-generation"
    given = [{"role": "user", "content": "Hello!"}] if is_chat else prompt
    limit = ", max_new_tokens=40" if pipeline == "text-generation" else ""
    if config.tags_tokens:
        limit = ', aggregation_strategy="first"'
    elif config.is_multilabel:
        limit = ", top_k=None"
    return (
        "from transformers import pipeline\n\n"
        f'model = pipeline("{pipeline}", NAME{trust})\nprint(model({given!r}{limit}))'
    )


def training_section(settings: Settings, summary: Summary, hardware: str) -> str:
    rows = {
        "Task" if settings.task.name else "Recipe": settings.task.name or settings.recipe,
        "Started from": _public_name(settings.from_model),
        **({"LoRA": f"rank {settings.lora.rank}, merged"} if settings.lora.rank else {}),
        "Budget": f"{settings.budget} ({summary['status'].replace('_', ' ')})",
        "Hardware": hardware,
        "Spent": f"{summary['steps']:,} updates, {format_count(summary['tokens'])} tokens, "
        f"{summary['epochs']:.2f} epochs, {format_duration(summary['training_seconds'])}",
        "Parameters": f"{summary['parameters']:,}",
        "Optimizer": f"{_public_code(settings.optimizer.name)} at {settings.optimizer.lr:g}",
        "Training data": ", ".join(
            f"{n:,} {what}" for what, n in summary["data"].items() if "cut" not in what
        ),
    }
    for name, score in (summary["valid"] or {}).items():
        if isinstance(score, int | float):
            rows[f"Held-out {name.replace('_', ' ')}"] = (
                f"{score:,}" if name == "examples" else f"{score:.4f}"
            )
    table = "".join(f"| {name} | {value} |\n" for name, value in rows.items())
    return f"{_TRAINING}\n| | |\n|---|---|\n{table}"


def training_section_in(folder: Path) -> str:
    """Of an earlier export, so that it carries over to the next."""
    card = (folder / CARD).read_text("utf-8", "replace") if (folder / CARD).is_file() else ""
    section = "".join(card.partition(_TRAINING)[1:])
    # The first release wrote these two rows unfiltered.
    section = re.sub(r"(?<=\| Started from \| )`(.*)`", lambda m: _public_name(m[1]), section)
    optimizer = r"(?s)(?<=\| Optimizer \| ).*?(?= at \S+ \|\n)"
    return re.sub(optimizer, lambda match: _public_code(match[0]), section)


def _public_name(model: str | None) -> str:
    if model is None:
        return "random weights"
    if Path(model).exists() or PureWindowsPath(model).anchor:
        return "a local model"
    # A relative path that has moved looks like a name on the Hub.
    return _as_code(model) if is_downloaded(model) else "another model"


def _public_code(name: str) -> str:
    """A plug-in without its arguments, and without its module unless that is an installed one."""
    if not (plugin := re.match(r"((\w+)[\w.]*):(\w+)", name)):
        return name
    found = None if plugin[2] == "__main__" else find_spec(plugin[2])
    is_installed = found and re.search(r"(site|dist)-packages", found.origin or "")
    return plugin[0] if is_installed else plugin[3]


def _as_code(text: str) -> str:
    return f"`{re.sub(r'[`|<>]', ' ', text)}`"
