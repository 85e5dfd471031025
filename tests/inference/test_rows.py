"""`predict` and `embed` give one result for each row, in order, or refuse with the line."""

import csv
import io
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from support import ALICE, python, randomise, tiny_settings, write_rows

import shoestring
from shoestring.hub.folder import save_model
from shoestring.inference import embed as embedding
from shoestring.inference import predict as predicting
from shoestring.models.init import init_model
from shoestring.settings.keys import build
from shoestring.tasks.classification import CLASSIFY
from shoestring.tokenizer.train import train_tokenizer

LONG = " ".join(ALICE.split()[100:4000])
ONE_LINE = [
    *("She was late, and the Rabbit ran.", "Down; down | down it went.", "Héllo, 猫 and 電影 too."),
    *('He said "no" to the Queen.', '"Off with her head!" she said.', "It was 10 past 3."),
    *("", "", "  ", LONG),
]
TEXTS = [*ONE_LINE, "One line,\n\nand then a third."]
WRITERS = {
    "rows.csv": lambda table, name: table.to_csv(name, index=False),
    "indexed.csv": lambda table, name: table.to_csv(name),
    "excel.csv": lambda table, name: table.to_csv(name, index=False, sep=";", encoding="utf-8-sig"),
    "spaced.csv": lambda table, name: table.to_csv(name, index=False, lineterminator="\r\r\n"),
    "rows.tsv.gz": lambda table, name: table.to_csv(name, index=False, sep="\t"),
    "rows.jsonl": lambda table, name: table.to_json(
        name, orient="records", lines=True, force_ascii=False
    ),
    "rows.json": lambda table, name: table.to_json(name, orient="records", indent=1),
    "rows.parquet": lambda table, name: table.to_parquet(name),
    "rows.xlsx": lambda table, name: table.to_excel(name, index=False),
    "rows.txt": lambda table, name: write(name, "".join(table["text"].fillna("") + "\n")),
}


def write(name, text):
    Path(name).write_bytes(text.encode(errors="surrogateescape"))
    return name


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A classifier with random weights, which gives each text a confidence of its own."""
    folder = tmp_path_factory.mktemp("rows") / "model"
    config = tiny_settings(**{"model.design": "bert", "model.feed_forward": 64}).architecture(512)
    config = config.replace_head(labels=("no", "yes"), predicts_tokens=False, pooler=True)
    save_model(folder, randomise(init_model(config)), train_tokenizer([ALICE[:20_000]], 512))
    return folder


@pytest.fixture(scope="module")
def expected(model):
    """The vector and the confidence that transformers gives to each text."""
    tokenizer = hf.AutoTokenizer.from_pretrained(model)
    stock = hf.AutoModelForSequenceClassification.from_pretrained(model)
    results = {}
    for text in TEXTS:
        inputs = tokenizer(text.strip(), truncation=True, max_length=32, return_tensors="pt")
        with torch.no_grad():
            output = stock(**inputs, output_hidden_states=True)
        mean = output.hidden_states[-1][0].mean(dim=0)
        results[text] = (mean / mean.norm(), output.logits.softmax(dim=1).max().item())
    return results


@pytest.mark.filterwarnings("error:.*merged_cells")
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", WRITERS)
def test_each_row_gets_its_own_result(model, expected, name, seed):
    rng = random.Random(f"{name} {seed}")
    texts = rng.choices(ONE_LINE if name == "rows.txt" else TEXTS, k=rng.randint(1, 12))
    # A sheet does not store its last rows if they are empty.
    texts.insert(len(texts) if name == "rows.xlsx" else rng.randint(0, len(texts)), TEXTS[0])
    table = pd.DataFrame({"text": [text or None for text in texts]})
    if seed % 2:
        table["note"] = rng.choices(["x", None], k=len(texts))
    WRITERS[name](table, name)

    vectors = np.stack([expected[text][0] for text in texts])
    np.testing.assert_allclose(shoestring.embed(model, name), vectors, atol=1e-4)
    for row, text in zip(shoestring.predict(model, name), texts, strict=True):
        assert (row["text"] or "").strip() == text.strip()
        if text.strip():
            assert row["confidence"] == pytest.approx(expected[text][1], abs=1e-4)
            assert row.get("cut", False) == (text == LONG)
        else:
            assert row["prediction"] is None


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("a.csv", "7,a comma, without quotes"),
        ("a.csv", '7,"a quote" out of place'),
        ("a.csv", "7,a stray \udcff byte"),
        ("a.csv", "id,text"),
        ("a.jsonl", '{"id": 7, "text": "cut sho'),
        ("a.jsonl", '{"id": 7, "text": "a stray \udcff byte"}'),
        ("a.txt", "a stray \udcff byte"),
    ],
)
def test_a_broken_row_is_refused_with_its_line(model, name, broken, seed):
    rng = random.Random(f"{broken!r} {seed}")
    texts = [TEXTS[2], *rng.choices(ONE_LINE, k=rng.randint(5, 200))]
    table = pd.DataFrame({"id": range(len(texts)), "text": texts})
    WRITERS[name.replace("a.", "rows.")](table, name)
    lines = Path(name).read_text("utf-8").splitlines()
    lines.insert(position := rng.randint(1, len(lines)), broken)
    write(name, "\n".join(lines) + "\n")
    for command in (shoestring.embed, shoestring.predict):
        with pytest.raises(shoestring.InputError, match=rf"{name}, line {position + 1}\b"):
            command(model, name)


@pytest.mark.parametrize("data", ["splits", "splits.zip"])
def test_the_test_split_of_fine_tuning_keeps_its_numbering(data):
    def load_tests(table):
        write("splits/test.csv", table)
        shutil.make_archive("splits", "zip", "splits")
        return CLASSIFY.load(build({"corpus": [data]}), None).tests["test"]

    Path("splits").mkdir()
    rows = "".join(f"Text {n} is here.,{'ab'[n % 2]}\n" for n in range(20))
    write("splits/train.csv", f"text,label\n{rows}a broken, training row,a\n")
    assert [example.text for example in load_tests('text\nOne.\n""\nTwo.\n')] == [
        "One.",
        "",
        "Two.",
    ]
    with pytest.raises(shoestring.InputError, match=r"test\.csv, line 3"):
        load_tests("id,text\n1,One.\n2,Two, three.\n")


def test_a_blank_line_is_a_cell_only_in_a_lone_column(model):
    lone = shoestring.predict(model, write("a.csv", "text\nShe was.\n\nIt is.\nWe go.\n\n\n"))
    assert [row["text"] for row in lone] == ["She was.", "", "It is.", "We go."]
    wide = shoestring.predict(model, write("b.csv", "id,text\n1,She was.\n\n \n,\n3,It is.\n"))
    assert [row["id"] for row in wide] == ["1", "", "3"]


def test_a_first_row_that_may_be_data_is_not_guessed_at(model):
    write("a.csv", "Rome\nParis\nOslo\n")
    with pytest.raises(shoestring.InputError, match="'Rome' is the header or a row"):
        shoestring.embed(model, "a.csv")
    assert len(shoestring.embed(model, "a.csv", settings={"data.header": False})) == 3


def test_no_column_is_lost(model, cli):
    header = "id,text,note,note,prediction,old_prediction,cut"
    write("a.csv", f"{header}\n1,{'Down ' * 99},a,b,c,d,e\n")
    [row] = csv.DictReader(io.StringIO(cli("predict", model, "a.csv").out))
    theirs = ("note", "note.1", "old_old_prediction", "old_prediction", "old_cut")
    assert [row[name] for name in theirs] == [*"abcde"]
    assert row["prediction"] in ("no", "yes")


@pytest.mark.parametrize("out", [[], ["--out", "out.csv"]])
def test_a_carriage_return_cannot_start_a_formula(model, cli, out):
    write("a.jsonl", json.dumps({"text": "fine\r=1+1"}) + "\n")
    table = cli("predict", model, "a.jsonl", *out).out
    if out:
        table = Path("out.csv").read_bytes().decode("utf-8-sig")
    assert [row[0] for row in csv.reader(io.StringIO(table, newline=""))] == ["text", "fine\r=1+1"]


def test_output_is_utf8_in_any_locale(model):
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = python("-m", "shoestring", "predict", model, write("a.txt", "café 電影\n"), **locale)
    assert done.stdout.splitlines()[1].startswith("café 電影,")


def test_of_two_commands_with_one_output_the_later_is_refused(model, expected, monkeypatch):
    embed_rows = embedding.Embedder.__call__
    monkeypatch.setattr("shoestring.inference.embed_files._WINDOW_ROWS", 1)

    def embed_beside_another(self, rows):
        if [*Path().glob(".*.partial")]:
            monkeypatch.setattr(embedding.Embedder, "__call__", embed_rows)
            shoestring.embed(model, shoestring.Texts(TEXTS[2:3]), "v.npy")
        return embed_rows(self, rows)

    monkeypatch.setattr(embedding.Embedder, "__call__", embed_beside_another)
    with pytest.raises(shoestring.InputError, match=r"v\.npy appeared"):
        shoestring.embed(model, shoestring.Texts(TEXTS[:2]), "v.npy")
    np.testing.assert_allclose(np.load("v.npy"), expected[TEXTS[2]][0][None], atol=1e-4)
    assert sorted(path.name for path in Path().iterdir()) == ["v.csv", "v.npy"]


def test_predict_leaves_a_file_that_appeared_meanwhile(model, cli, monkeypatch):
    def predict_slowly(*_):
        write("out.csv", "mine")
        return [{"prediction": "yes"}]

    monkeypatch.setattr(predicting.Predictor, "predict", predict_slowly)
    assert cli("predict", model, write("a.txt", "Down"), "--out", "out.csv").status == 2
    assert Path("out.csv").read_text("utf-8") == "mine"


@pytest.mark.parametrize("settings", [{}, {"data.cache": "own"}])
def test_texts_are_not_kept(model, settings, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    rows = [{"text": "A secret request.", "label": label} for label in ("yes", "no")]
    for command in (shoestring.predict, shoestring.embed, shoestring.evaluate):
        command(model, rows, settings=settings)
    with pytest.raises(shoestring.InputError):
        shoestring.predict(model, rows, settings=settings | {"data.text_field": "absent"})
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert "data.cache" not in caplog.text


def test_a_folder_is_reported_in_a_few_lines(model, cli):
    Path("notes").mkdir()
    for number in range(50):
        write(f"notes/{number:02}.txt", ("It’s late.", "Lost \ufffd\ufffd", "é")[number % 3])
    result = cli("embed", model, "notes", "--out", "v.npy")
    assert len(np.load("v.npy")) == 50
    assert result.err.startswith("Read 50 rows from 50 files") and result.err.count("\n") == 1


def test_a_character_across_the_end_of_the_first_block_is_utf8(model, caplog):
    shoestring.embed(model, write("a.txt", "a" * (2**20 - 1) + "電影\n"))
    assert "encoding" not in caplog.text


PEAKS = """
import resource, sys, shoestring
for name in ("short", "long"):
    data = f"{name}.jsonl"
    shoestring.embed(sys.argv[1], data)
    shoestring.predict(sys.argv[1], data)
    shoestring.finetune(sys.argv[1], "classify", data, "1steps", out=name, quiet=True)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count memory otherwise")
def test_the_part_of_a_text_that_is_cut_costs_only_its_reading(model):
    rows = [{"text": f"Text {n} is here.", "label": ("no", "yes")[n % 2]} for n in range(12)]
    for name, size in (("short", 10**6), ("long", 10**7)):
        write_rows(f"{name}.jsonl", [*rows, {"text": (ALICE * 80)[:size], "label": "no"}])
    done = python("-c", PEAKS, model)
    assert done.returncode == 0, done.stderr
    short, long = map(int, done.stdout.split())
    assert long - short < 150_000  # kB, where tokenizing it all would take 2 GB
