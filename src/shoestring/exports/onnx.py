"""The ONNX format: a classifier, a tagger or an embedder that runs without torch."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import tokenizers
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic

from shoestring.errors import InputError, is_out_of_memory
from shoestring.exports.onnx_card import make_onnx_card
from shoestring.exports.onnx_graphs import Graph, build_graph
from shoestring.exports.source import Source, Writer
from shoestring.hub.card import CARD
from shoestring.hub.convert import describe_head
from shoestring.hub.stock import summarise_error
from shoestring.kernels.build import without_kernels
from shoestring.settings.schema import Settings
from shoestring.store.load_model import open_with_pipeline, outline, parameters_of
from shoestring.utils.files import write_json, write_text

log = logging.getLogger(__name__)

VERSION = 1
_INPUTS = ("input_ids", "attention_mask")
_MOST_PARAMETERS = 500_000_000  # in float32, they fill the 2 GB that one ONNX file can hold
_TOLERANCES = {"f32": 1e-3, "int8": 0.3}  # of the outputs' error, over their size
_SENTENCE = "The old lighthouse keeper, who had 3 cats, wrote to London on Monday. "
_CHECKED_BATCHES = (  # each of another shape than the traced one
    ["Yes"],
    ["It was a fine day.", "No one in Paris would say why the train was late again.", "Why?"],
    [_SENTENCE * 40, _SENTENCE],
)


def prepare(source: Source, dtype: str) -> Writer:
    """Convert and check the model, and return what writes it. Refuse one that ONNX cannot hold."""
    if parameters_of(outline(source.name, None)) > _MOST_PARAMETERS:
        raise InputError(f"{source.name} is too large for one ONNX file. Choose a smaller model.")
    graph = build_graph(open_with_pipeline(source.name, Settings()), source.name)
    with torch.no_grad(), without_kernels(), _explaining_failure(source.name):
        network = _trace(graph)
        if dtype == "int8":
            network = _quantize(network)
        content = network.SerializeToString()
        error = _measure_error(content, graph)
    if not error <= _TOLERANCES[dtype]:
        remedy = "Leave out --dtype." if dtype == "int8" else "Use --format transformers."
        raise InputError(
            f"In ONNX, the outputs of {source.name} would be {error:.1%} off. {remedy}"
        )
    log.info(f"On a few test texts, ONNX's raw outputs are within {error:.1%} of torch's.")
    return partial(_write, content=content, graph=graph, history=source.history)


def _trace(graph: Graph) -> onnx.ModelProto:
    """Return the graph in ONNX, for any number of rows of any length."""
    ids = torch.zeros(2, graph.traced_length, dtype=torch.int64)
    sizes = {0: "rows", 1: "length"}
    program = torch.onnx.export(
        graph.eval(),
        (ids, torch.ones_like(ids)),
        input_names=_INPUTS,
        output_names=[graph.output],
        dynamic_shapes=(sizes, sizes),
        verbose=False,
    )
    assert program is not None
    network = program.model_proto
    del network.graph.value_info[:]  # shapes that the quantizer would find for itself, and dispute
    for part in (network, network.graph, *network.graph.node):
        del part.metadata_props[:]  # stack traces, with the paths of this machine
    return network


def _quantize(network: onnx.ModelProto) -> onnx.ModelProto:
    """Return the network with 8-bit matrices and tables. Activations are scaled as it runs."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        # With all 8 bits, sums overflow on x86 processors that lack VNNI.
        quantize_dynamic(
            network, path, per_channel=True, reduce_range=True, weight_type=QuantType.QInt8
        )
        return onnx.load(path)


def _measure_error(content: bytes, graph: Graph) -> float:
    """Return how far onnxruntime's outputs are from torch's at worst, as a share of their size."""
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    errors = []
    for texts in _CHECKED_BATCHES:
        ids, mask = _encode(graph.tokenizer, texts)
        [found] = session.run(None, dict(zip(_INPUTS, (ids, mask), strict=True)))
        wanted = graph(torch.tensor(ids), torch.tensor(mask)).numpy()
        if found.ndim == 3:  # a tagger's outputs at padding mean nothing
            found = found[mask == 1]
            wanted = wanted[mask == 1]
        # Logits that are all near zero would make any error look large.
        size = np.sqrt(np.square(wanted).sum(axis=1).mean()).clip(min=1)
        errors.append(np.linalg.norm(found - wanted, axis=1).max() / size)
    return float(np.max(errors))


def _encode(tokenizer: tokenizers.Tokenizer, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    rows = tokenizer.encode_batch(texts)
    ids = np.array([row.ids for row in rows], dtype=np.int64)
    return ids, np.array([row.attention_mask for row in rows], dtype=np.int64)


@contextmanager
def _explaining_failure(name: str) -> Iterator[None]:
    """Keep the exporter and the quantizer quiet, and turn their errors into a refusal."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    placeholder = logging.NullHandler()  # or the quantizer would give the root logger a handler
    logging.root.addHandler(placeholder)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()):
            yield
    except Exception as error:  # each layer that cannot be traced fails in its own way
        if is_out_of_memory(error) or isinstance(error, OSError):
            raise
        reason = summarise_error(
            error.__cause__ if isinstance(error.__cause__, Exception) else error
        )
        raise InputError(
            f"{name} cannot be converted to ONNX: {reason}. Use --format transformers."
        ) from error
    finally:
        logging.root.removeHandler(placeholder)
        logging.disable(level)


def _write(folder: Path, content: bytes, graph: Graph, history: str) -> None:
    config = graph.model.config
    described = {
        "shoestring_onnx_version": VERSION,
        "model_type": config.design,
        "output": graph.output,
        "max_length": graph.length,
    }
    if config.origin.stock:
        described["model_type"] = config.origin.stock["config"]["model_type"]
    (folder / "model.onnx").write_bytes(content)
    write_text(folder / "tokenizer.json", graph.tokenizer.to_str())
    write_json(folder / "config.json", described | describe_head(config.head))
    write_text(folder / CARD, make_onnx_card(config, graph.length) + history)
