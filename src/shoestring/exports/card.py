"""The parts of a model card that only a copy of a model needs."""

import re
from pathlib import Path

from shoestring.hub.card import TRAINING_HEADING, public_model_name, public_plugin_name, read_card
from shoestring.hub.formats.base import HFConfig

_PIPELINES = {  # by the ending of a class's name
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForMaskedLM": "fill-mask",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
}
_CLASS_CARD = """---
library_name: transformers
{tags}---

# {class_name}

## Loading

```python
NAME = "."  # this folder, or its name on the Hub

from transformers import AutoTokenizer, {class_name}

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = {class_name}.from_pretrained(NAME)
```
"""
_STARTING_MODEL = re.compile(r"(?<=\| Started from \| )`(.*)`")
_OPTIMIZER = re.compile(r"(?s)(?<=\| Optimizer \| ).*?(?= at \S+ \|\n)")


def make_class_card(hf_config: HFConfig) -> str:
    """Return a card for a model of which only its transformers class is known."""
    classes = hf_config.get("architectures") or ["AutoModel"]
    class_name = re.sub(r"\W", "", str(classes[0]))
    tags = "".join(
        f"pipeline_tag: {pipeline}\n"
        for ending, pipeline in _PIPELINES.items()
        if class_name.endswith(ending)
    )
    return _CLASS_CARD.format(tags=tags, class_name=class_name)


def read_training_section(folder: Path) -> str:
    """Return the section on training from the folder's card, or "" if we did not write one.

    Its rows are filtered again, since a stored card may name a path or a plug-in's arguments.
    """
    _, heading, rest = read_card(folder).partition(TRAINING_HEADING)
    section = _STARTING_MODEL.sub(lambda match: public_model_name(match[1]), heading + rest)
    return _OPTIMIZER.sub(lambda match: public_plugin_name(match[0]), section)
