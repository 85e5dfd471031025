"""The card of an ONNX export, with the few lines that run it."""

from shoestring.settings.architecture import Architecture

ONNX_HEADING = "# A model in ONNX, from shoestring\n"
_CARD = """---
tags:
- onnx
- shoestring
---

{heading}
It needs only `pip install onnxruntime tokenizers`. The tokenizer pads the rows, and cuts a text
to {length:,} tokens.

```python
import json

import numpy as np
import onnxruntime
import tokenizers

FOLDER = "."  # this folder

config = json.load(open(f"{{FOLDER}}/config.json", encoding="utf-8"))
tokenizer = tokenizers.Tokenizer.from_file(f"{{FOLDER}}/tokenizer.json")
session = onnxruntime.InferenceSession(f"{{FOLDER}}/model.onnx")

{texts}
rows = tokenizer.encode_batch(texts)
ids = np.array([row.ids for row in rows], dtype=np.int64)
mask = np.array([row.attention_mask for row in rows], dtype=np.int64)
[outputs] = session.run(None, {{"input_ids": ids, "attention_mask": mask}})
{reading}
```

"""
_TEXTS = 'texts = ["A fine film.", "Dull, and far too long."]'
_PAIRS = 'texts = [("A fine film.", "I liked it."), ("Dull.", "It was far too long.")]'
_SENTENCES = """sentences = [["Ada", "left", "Rome", "."]]
texts = [" ".join(words) for words in sentences]"""
_READ_VECTORS = "print(outputs @ outputs.T)  # the vectors have unit length, so these are cosines"
_READ_NUMBERS = "print(outputs[:, 0].tolist())"
_READ_CLASSES = 'print([config["id2label"][str(best)] for best in outputs.argmax(axis=1)])'
_READ_LABEL_SETS = (
    'print([[config["id2label"][str(n)] for n in np.flatnonzero(each > 0)] for each in outputs])'
)
_READ_TAGS = """for words, row, logits in zip(sentences, rows, outputs):
    starts = np.cumsum([0] + [len(word) + 1 for word in words[:-1]])
    firsts = [row.char_to_token(int(start)) for start in starts]  # where each word's tag is read
    print([config["id2label"][str(logits[first].argmax())] for first in firsts])"""


def make_onnx_card(config: Architecture, length: int) -> str:
    """Return a card whose code runs the export, and reads its kind of output."""
    texts, reading = _choose_example(config)
    return _CARD.format(heading=ONNX_HEADING, length=length, texts=texts, reading=reading)


def _choose_example(config: Architecture) -> tuple[str, str]:
    """Return the code that names some inputs, and the code that prints what the outputs mean."""
    head = config.head
    if not head.labels:
        return _TEXTS, _READ_VECTORS
    if head.tags_tokens:
        return _SENTENCES, _READ_TAGS
    texts = _PAIRS if (head.task or {}).get("pair") else _TEXTS
    if head.is_multilabel:
        return texts, _READ_LABEL_SETS
    if len(head.labels) == 1:
        return texts, _READ_NUMBERS
    return texts, _READ_CLASSES
