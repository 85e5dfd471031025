"""An ONNX export runs by the code on its card, and gives what `predict` and `embed` give."""

import ast
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from published_encoders import draw_rows, publish, write_topics
from support import ALICE, ROOT, python, train_tiny, write_rows

import shoestring
from shoestring import InputError, Texts

TEXTS = [" soup and bread ", *(row["text"] for row in draw_rows(6, seed=3))]
QUICKLY = {"settings": {"eval.enabled": False, "task.folds": 1}, "quiet": True}


def card_code(folder, inputs):
    """The card's code, for this folder and with other inputs."""
    [code] = re.findall(r"(?s)```python\n(.*?)```", Path(folder, "README.md").read_text("utf-8"))
    code = code.replace('FOLDER = "."', f"FOLDER = {str(folder)!r}")
    return re.sub(
        r"(?m)^(texts|sentences) = \[(\"[A-Z]|[(\[]).*", lambda m: f"{m[1]} = {inputs!r}", code
    )


def run_card(folder, inputs):
    printed = []
    names = {"print": printed.append}
    exec(card_code(folder, inputs), names)
    return names["outputs"], printed


def confidences(logits):
    return (np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)).max(axis=-1)


def test_a_classifier_runs_without_torch_in_both_types():
    run = shoestring.finetune(
        publish(pooling="mean", prompt="query: "), "classify", write_topics(), "3000tokens"
    )
    wanted = shoestring.predict(run, Texts(TEXTS))
    labels = [row["prediction"] for row in wanted]
    for dtype, tolerance in (("f32", 1e-4), ("int8", 0.1)):
        folder = shoestring.export(run, dtype, format="onnx", dtype=dtype)
        files = {"model.onnx", "tokenizer.json", "config.json", "README.md"}
        assert {file.name for file in folder.iterdir()} == files
        logits, printed = run_card(folder, TEXTS)
        assert printed == [labels]
        np.testing.assert_allclose(
            confidences(logits), [row["confidence"] for row in wanted], atol=tolerance
        )
        content = (folder / "model.onnx").read_bytes()
        assert str(ROOT).encode() not in content
        assert b"site-packages" not in content
    assert "MatMulInteger" in {node.op_type for node in onnx.load("int8/model.onnx").graph.node}
    code = "import sys; sys.modules['torch'] = None\n" + card_code("int8", TEXTS)
    assert ast.literal_eval(python("-c", code).stdout) == labels


def test_the_second_text_of_a_pair_gets_its_segment():
    rows = [row | {"pair": "the ball"} for row in draw_rows(20)]
    run = shoestring.finetune(
        publish(), "classify", write_rows("a.jsonl", rows), "3steps", **QUICKLY
    )
    pairs = [
        (text.strip(), "a coin of the bank"[: 6 + 3 * n].strip())
        for n, text in enumerate(TEXTS[:2])
    ]
    logits, _ = run_card(shoestring.export(run, "out", format="onnx"), pairs)
    wanted = shoestring.predict(run, [{"text": text, "pair": pair} for text, pair in pairs])
    np.testing.assert_allclose(
        confidences(logits), [row["confidence"] for row in wanted], atol=1e-6
    )


def test_a_tagger_in_a_class_of_transformers_gives_each_word_its_tag():
    rows = [{"tokens": ["the", word], "tags": ["O", word]} for word in ("soup", "ball", "coin") * 5]
    run = shoestring.finetune(
        publish("distilbert"), "tag", write_rows("a.jsonl", rows), "9steps", **QUICKLY
    )
    sentences = [["the", "soup", "was", "a", "ball"], ["coin"]]
    _, printed = run_card(shoestring.export(run, "out", format="onnx"), sentences)
    wanted = shoestring.predict(run, [{"tokens": words} for words in sentences])
    assert printed == [row["prediction"] for row in wanted]


@pytest.mark.parametrize("kind", ["published", "ours"])
def test_an_embedder_gives_the_same_vectors_at_any_length(kind, corpus):
    if kind == "ours":
        model = train_tiny(corpus, "3steps", recipe="embedder")
        batches = [["Hi"], [ALICE[:3000].strip(), "Off with her head!"]]
    else:
        model = publish(pooling="cls", prompt="query: ")
        batches = [TEXTS, ["soup " * 40]]
    folder = shoestring.export(model, "out", format="onnx")
    for texts in batches:
        vectors, _ = run_card(folder, texts)
        np.testing.assert_allclose(vectors, shoestring.embed(model, Texts(texts)), atol=1e-4)


def test_a_model_that_writes_text_is_refused_before_anything_is_written(trained):
    with pytest.raises(InputError, match="for classifiers, taggers and embedders"):
        shoestring.export(trained, "out", format="onnx")
    assert list(Path().iterdir()) == []


def test_a_conversion_that_changes_the_outputs_is_refused(monkeypatch):
    from shoestring.exports import onnx as exporter

    trace = exporter._trace

    def trace_and_spoil(graph):
        network = trace(graph)
        graph.model.table.data.neg_()
        return network

    monkeypatch.setattr(exporter, "_trace", trace_and_spoil)
    with pytest.raises(InputError, match=r"would be \d+.*off"):
        shoestring.export(publish(), "out", format="onnx")
    assert not Path("out").exists()
