"""What holds for every export format, and for a new one that is a file and a registry line."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file
from support import ALICE, random_decoder, randomise, tiny_settings
from tokenizers import normalizers

import shoestring
import shoestring.exports
from shoestring import InputError
from shoestring.exports.registry import EXPORT_FORMATS, ExportFormat
from shoestring.hub.folder import load_model, save_model
from shoestring.models.init import init_model
from shoestring.settings.architecture import Architecture
from shoestring.tokenizer.train import train_tokenizer

EXAMPLES = Path(__file__).parents[1] / "fixtures/export_formats"
FORMATS = [*EXPORT_FORMATS, "npz"]


@pytest.fixture(autouse=True)
def npz(monkeypatch):
    """Make the example's file part of the package, and add its line to the registry."""
    places = [*shoestring.exports.__path__, str(EXAMPLES)]
    monkeypatch.setattr(shoestring.exports, "__path__", places)
    line = ExportFormat("exports.npz:prepare", dtypes=("float32", "float16"), files=("table.npz",))
    monkeypatch.setitem(EXPORT_FORMATS, "npz", line)


@pytest.fixture
def tokenizer():
    return train_tokenizer([ALICE[:20_000]], 512)


def random_encoder():
    settings = tiny_settings(**{"model.design": "modernbert"})
    return randomise(init_model(settings.architecture(512)))


def read_files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_new_format_works_from_the_command_line(tokenizer, cli):
    model = random_decoder()
    save_model(Path("model"), model, tokenizer)
    assert cli("export", "model", "out", "--format", "npz", "--dtype", "float16").status == 0
    expected = load_file("model/model.safetensors")["model.embed_tokens.weight"].half().numpy()
    assert np.array_equal(np.load("out/table.npz")["table"], expected)
    with pytest.raises(InputError, match="npz, and is one of: float32, float16"):
        shoestring.export("model", "other", format="npz", dtype="q8_0")
    with pytest.raises(InputError, match=r"Choose from: transformers, .*npz"):
        shoestring.export("model", "other", format="npy")


@pytest.mark.parametrize("format", [each for each in FORMATS if each != "onnx"])  # of decoders
def test_an_export_can_be_repeated_but_never_replaces_another(format, tokenizer):
    model = random_decoder()
    save_model(Path("first"), model, tokenizer)
    model.table.detach().neg_()
    save_model(Path("second"), model, tokenizer)
    written = read_files(shoestring.export("first", "out", format=format))
    shoestring.export("first", "out", format=format)
    with pytest.raises(InputError, match="new or empty folder"):
        shoestring.export("second", "out", format=format)
    assert read_files("out") == written


@pytest.mark.parametrize(
    ("format", "fault", "message"),
    [
        ("npz", "encoder", "no decoder"),
        ("gguf", "encoder", "goes into GGUF"),
        ("gguf", "tokenizer", "split text differently"),
        *[(format, "weights", "Cannot load") for format in FORMATS],
    ],
)
def test_a_refused_model_leaves_nothing_behind(format, fault, message, tokenizer):
    model = random_encoder() if fault == "encoder" else random_decoder()
    if fault == "tokenizer":
        tokenizer.backend.normalizer = normalizers.Lowercase()
    save_model(Path("model"), model, tokenizer)
    if fault == "weights":
        Path("model/model.safetensors").write_bytes(b"not tensors")
    with pytest.raises(InputError, match=message):
        shoestring.export("model", "parent/out", format=format)
    assert not Path("parent").exists()


@pytest.mark.parametrize("label_kind", ["single", "set", "per_token"])
def test_a_new_tasks_kind_of_labels_is_stored_and_exported(label_kind, tokenizer):
    config = random_encoder().config.replace_head(
        predicts_tokens=False, labels=("a", "b"), label_kind=label_kind, task={"name": "new"}
    )
    assert Architecture.from_flat(config.to_flat()) == config
    save_model(Path("model"), init_model(config), tokenizer)
    loaded, _ = load_model(Path("model"))
    assert loaded.config.head == config.head
