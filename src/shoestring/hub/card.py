"""The model card. It holds no path, file name or text from the user's machine."""

import re
from collections.abc import Sequence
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
from shoestring.utils.download import is_downloaded, without_revision
from shoestring.utils.units import format_count, format_duration

CARD = "README.md"
MODULE_CARD = "# A decoder from shoestring's model.module"
_TRAINING = "## Training\n\nTrained with shoestring.\n"
_OUR_TAG = "tags:\n- shoestring\n"
_MOST_LABELS = 50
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
    if config.origin.module:
        loading = (
            f"`model.safetensors` is the `state_dict` of `{_public_code(config.origin.module)}`"
        )
        return f"{MODULE_CARD}\n\n{loading}, at the sizes in `config.json`.\n\n{history}"
    if isinstance(model, StockModel):
        class_name = type(model.network).__name__
    else:
        class_name = FORMATS[config.design].class_name(config)
    tag = f"pipeline_tag: {pipeline}\n" if pipeline else ""
    return (
        f"---\nlibrary_name: transformers\n{tag}{_OUR_TAG}---\n\n# {class_name}\n\n"
        f"Width {config.width}, layers {config.layers}, vocabulary {config.vocab_size:,}, context "
        f"{config.length:,}.{_list_labels(config.head.labels)}\n\n## Loading\n\n"
        f'```python\nNAME = "."  # this folder, or its name on the Hub\n\n'
        f"{_usage(config, tokenizer)}\n```\n\n{history}"
    ).rstrip() + "\n"


def is_our_export(folder: Path) -> bool:
    return _OUR_TAG in _read_card(folder)


def _read_card(folder: Path) -> str:
    if not (folder / CARD).is_file():
        return ""
    return (folder / CARD).read_text("utf-8", "replace")


def _list_labels(labels: Sequence[str]) -> str:
    if not labels:
        return ""
    listed = ", ".join(map(_as_code, labels[:_MOST_LABELS]))
    if len(labels) > _MOST_LABELS:
        listed += f" and {len(labels) - _MOST_LABELS:,} more"
    return f" Its outputs are {listed}."


def _pipeline(config: Architecture) -> str | None:
    """Transformers has none for an encoder-decoder's text."""
    if config.head.tags_tokens:
        return "token-classification"
    if config.head.labels:
        return "text-classification"
    if not config.head.predicts_tokens:
        return "feature-extraction"
    if config.decoder_layers:
        return None
    return "text-generation" if config.causal else "fill-mask"


def _usage(config: Architecture, tokenizer: Tokenizer) -> str:
    prompt = config.family_spec.prompt if config.head.predicts_tokens else "Your text"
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
    code = (
        config.origin.stock["has_own_code"]
        if config.origin.stock
        else FORMATS[config.design].modelling_file
    )
    trust = ", trust_remote_code=True" if code else ""
    is_chat = config.origin.chat_template and pipeline == "text-generation"
    given = [{"role": "user", "content": "Hello!"}] if is_chat else prompt
    limit = ", max_new_tokens=40" if pipeline == "text-generation" else ""
    if config.head.tags_tokens:
        limit = ', aggregation_strategy="first"'
    elif config.head.is_multilabel:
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
        f"{format_duration(summary['training_seconds'])}",
        "Weights": _describe_weights(summary),
        "Parameters": f"{summary['parameters']:,}",
        "Optimizer": f"{_public_code(settings.optimizer.name)} at {settings.optimizer.lr:g}",
        "Training data": ", ".join(
            f"{n:,} {what}" for what, n in summary["data"].items() if "cut" not in what
        ),
    }
    rows |= _list_scores(summary)
    table = "".join(f"| {name} | {value} |\n" for name, value in rows.items())
    return f"{_TRAINING}\n| | |\n|---|---|\n{table}"


def _describe_weights(summary: Summary) -> str:
    """Say which update of the last fit the weights are from."""
    updates = summary["steps"]
    if crossed := summary.get("cross_validation"):
        updates -= crossed["steps"]
    step = summary.get("weights_step") or updates
    return f"from update {step:,} of {updates:,}, in a fit of {summary['epochs']:.2f} epochs"


def _list_scores(summary: Summary) -> dict[str, str]:
    """Return the card's rows of scores, named after how they were measured."""
    rows, kind = dict[str, str](), "Held-out"
    if crossed := summary.get("cross_validation"):
        kind = "Cross-validated"
        rows["Scores"] = (
            f"cross-validated in {crossed['folds']} folds, within the budget. This model then "
            "learnt from all the examples"
        )
    for name, score in (summary["valid"] or {}).items():
        if name == "examples":
            rows[f"{kind} examples"] = f"{score:,}"
        elif name == "standard_error":
            if score:
                rows["Standard error of the main score"] = f"{score:.4f}"
        elif isinstance(score, int | float):
            rows[f"{kind} {name.replace('_', ' ')}"] = f"{score:.4f}"
    return rows


def training_section_in(folder: Path) -> str:
    """Of an earlier export, so that it carries over to the next."""
    section = "".join(_read_card(folder).partition(_TRAINING)[1:])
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
    if not is_downloaded(without_revision(model)):
        return "another model"
    return _as_code(model)


def _public_code(name: str) -> str:
    """A plug-in without its arguments, and without its module unless that is an installed one."""
    if not (plugin := re.match(r"((\w+)[\w.]*):(\w+)", name)):
        return name
    found = None if plugin[2] == "__main__" else find_spec(plugin[2])
    is_installed = found and re.search(r"(site|dist)-packages", found.origin or "")
    return plugin[0] if is_installed else plugin[3]


def _as_code(text: str) -> str:
    """Put the user's text in a code span, without whatever could end the span or its line."""
    shown = "".join(character if character.isprintable() else " " for character in text)
    words = re.sub(r"[`|<>]", " ", shown).split()
    return f"`{' '.join(words) or ' '}`"
