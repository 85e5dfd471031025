"""The model card. It holds no path, file name or text from the user's machine."""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path, PureWindowsPath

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
TRAINING_HEADING = "## Training\n\nTrained with shoestring.\n"
_OUR_TAG = "tags:\n- shoestring\n"
_MOST_LABELS = 50
_MODEL_CARD = """---
library_name: transformers
{tags}---

# {class_name}

{about}

## Loading

```python
NAME = "."  # this folder, or its name on the Hub

{usage}
```

{history}"""


def read_card(folder: Path) -> str:
    """Return the text of the folder's model card, or "" if it has none."""
    if not (folder / CARD).is_file():
        return ""
    return (folder / CARD).read_text("utf-8", "replace")


def is_our_export(folder: Path) -> bool:
    return _OUR_TAG in read_card(folder)


def make_model_card(model: Model, tokenizer: Tokenizer, history: str) -> str:
    """Return a card with the model's sizes, code that runs it, and then `history`."""
    config = model.config
    if config.origin.module:
        class_name = public_plugin_name(config.origin.module)
        loading = f"`model.safetensors` is the `state_dict` of `{class_name}`"
        return f"{MODULE_CARD}\n\n{loading}, at the sizes in `config.json`.\n\n{history}"
    if isinstance(model, StockModel):
        class_name = type(model.network).__name__
    else:
        class_name = FORMATS[config.design].class_name(config)
    if pipeline := _choose_pipeline(config):
        tags = f"pipeline_tag: {pipeline}\n{_OUR_TAG}"
        usage = _show_pipeline_usage(pipeline, config, tokenizer)
    else:
        tags = _OUR_TAG
        usage = _show_seq2seq_usage(config)
    about = (
        f"Width {config.width}, layers {config.layers}, vocabulary {config.vocab_size:,}, "
        f"context {config.length:,}."
    )
    if config.head.labels:
        about += f" Its outputs are {_list_labels(config.head.labels)}."
    card = _MODEL_CARD.format(
        tags=tags, class_name=class_name, about=about, usage=usage, history=history
    )
    return card.rstrip() + "\n"


def _list_labels(labels: Sequence[str]) -> str:
    listed = ", ".join(_format_as_code(label) for label in labels[:_MOST_LABELS])
    if len(labels) > _MOST_LABELS:
        listed += f" and {len(labels) - _MOST_LABELS:,} more"
    return listed


def _choose_pipeline(config: Architecture) -> str | None:
    """Return the transformers pipeline for a model. An encoder-decoder's text has none."""
    if config.head.tags_tokens:
        return "token-classification"
    if config.head.labels:
        return "text-classification"
    if not config.head.predicts_tokens:
        return "feature-extraction"
    if config.decoder_layers:
        return None
    if config.causal:
        return "text-generation"
    return "fill-mask"


def _show_seq2seq_usage(config: Architecture) -> str:
    """Return Python code that has an encoder-decoder fill a gap."""
    prompt = config.family_spec.prompt.replace("[MASK]", "<extra_id_0>")
    return (
        "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer\n\n"
        "tokenizer = AutoTokenizer.from_pretrained(NAME)\n"
        "model = AutoModelForSeq2SeqLM.from_pretrained(NAME)\n"
        f'ids = model.generate(**tokenizer({prompt!r}, return_tensors="pt"))\n'
        "print(tokenizer.decode(ids[0]))"
    )


def _show_pipeline_usage(pipeline: str, config: Architecture, tokenizer: Tokenizer) -> str:
    """Return Python code that runs the model on an example, in a transformers pipeline."""
    loading = f'"{pipeline}", NAME'
    if _has_own_code(config):
        loading += ", trust_remote_code=True"
    arguments = repr(_choose_example(pipeline, config, tokenizer))
    if pipeline == "text-generation":
        arguments += ", max_new_tokens=40"
    elif config.head.tags_tokens:
        arguments += ', aggregation_strategy="first"'
    elif config.head.is_multilabel:
        arguments += ", top_k=None"
    return (
        "from transformers import pipeline\n\n"
        f"model = pipeline({loading})\n"
        f"print(model({arguments}))"
    )


def _choose_example(pipeline: str, config: Architecture, tokenizer: Tokenizer) -> object:
    """Return an input for the pipeline: a text, or the messages of a conversation."""
    if not config.head.predicts_tokens:
        return "Your text"
    if config.origin.chat_template and pipeline == "text-generation":
        return [{"role": "user", "content": "Hello!"}]
    prompt = config.family_spec.prompt
    if tokenizer.backend.token_to_id("[MASK]") is None:
        return prompt.replace("[MASK]", "<mask>")
    return prompt


def _has_own_code(config: Architecture) -> bool:
    """Tell whether the model's export comes with Python files that transformers must run."""
    if config.origin.stock:
        return config.origin.stock["has_own_code"]
    return FORMATS[config.design].modelling_file is not None


def training_section(settings: Settings, summary: Summary, hardware: str) -> str:
    """Return the card's section on a finished run: its budget, data and scores, as a table."""
    rows: dict[str, str] = {}
    if settings.task.name:
        rows["Task"] = settings.task.name
    else:
        rows["Recipe"] = settings.recipe
    rows["Started from"] = public_model_name(settings.from_model)
    if settings.lora.rank:
        rows["LoRA"] = f"rank {settings.lora.rank}, merged"
    data = [f"{count:,} {unit}" for unit, count in summary["data"].items() if "cut" not in unit]
    rows |= {
        "Budget": f"{settings.budget} ({summary['status'].replace('_', ' ')})",
        "Hardware": hardware,
        "Spent": f"{summary['steps']:,} updates, {format_count(summary['tokens'])} tokens, "
        f"{format_duration(summary['training_seconds'])}",
        "Weights": _describe_weights(summary),
        "Parameters": f"{summary['parameters']:,}",
        "Optimizer": f"{public_plugin_name(settings.optimizer.name)} at {settings.optimizer.lr:g}",
        "Training data": ", ".join(data),
    }
    rows |= _list_scores(summary)
    table = "".join(f"| {name} | {value} |\n" for name, value in rows.items())
    return f"{TRAINING_HEADING}\n| | |\n|---|---|\n{table}"


def _describe_weights(summary: Summary) -> str:
    """Say which update of the last fit the weights are from."""
    if "probe" in summary and summary["probe"]["is_kept"]:
        return "a linear head on the published layers, which are unchanged"
    updates = summary["steps"]
    if crossed := summary.get("cross_validation"):
        updates -= crossed["steps"]
    step = summary.get("weights_step") or updates
    return f"from update {step:,} of {updates:,}, in a fit of {summary['epochs']:.2f} epochs"


def _list_scores(summary: Summary) -> dict[str, str]:
    """Return the card's rows of scores, named after how they were measured."""
    rows: dict[str, str] = {}
    kind = "Held-out"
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


def public_model_name(model: str | None) -> str:
    """Return what a card may call a run's starting model. Only a name on the Hub is shown."""
    if model is None:
        return "random weights"
    if Path(model).exists() or PureWindowsPath(model).anchor:
        return "a local model"
    # A relative path that has moved looks like a name on the Hub.
    if not is_downloaded(without_revision(model)):
        return "another model"
    return _format_as_code(model)


def public_plugin_name(name: str) -> str:
    """Return a plug-in's name without its arguments, and without a module that is not installed."""
    plugin = re.match(r"(?P<package>\w+)[\w.]*:(?P<member>\w+)", name)
    if not plugin:
        return name
    if _is_installed(plugin["package"]):
        return plugin[0]
    return plugin["member"]


def _is_installed(package: str) -> bool:
    if package == "__main__":
        return False
    found = find_spec(package)
    return bool(found and re.search(r"(site|dist)-packages", found.origin or ""))


def _format_as_code(text: str) -> str:
    """Put the user's text in a code span, without whatever could end the span or its line."""
    shown = "".join(character if character.isprintable() else " " for character in text)
    words = re.sub(r"[`|<>]", " ", shown).split()
    return f"`{' '.join(words) or ' '}`"
