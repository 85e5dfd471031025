"""`embed` reads a folder a file to a document, and says which file and row each vector is of."""

import csv
from pathlib import Path

import numpy as np
import pytest
from support import write_rows

import shoestring
from shoestring import InputError, Texts


def read_index(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return [tuple(row.values()) for row in csv.DictReader(file)]


@pytest.fixture
def notes():
    Path("notes/deep").mkdir(parents=True)
    Path("notes/a.txt").write_text("The first line.\n\nThe second line.\n", encoding="utf-8")
    Path("notes/deep/b.md").write_text("# Title\nSome words.\n", encoding="utf-8")
    rows = [{"author_id": 7, "id": "x1", "text": "One row."}, {"id": "=2", "text": "Another."}]
    write_rows("notes/c.jsonl", rows)
    return "notes"


def test_each_file_is_a_document_and_each_row_of_a_table(trained, notes, cli):
    result = cli("embed", trained.folder, notes, "--out", "v.npy", "--json")
    assert result.json["index"] == "v.csv"
    texts = {
        ("notes/a.txt", "1", ""): "The first line.\n\nThe second line.",
        ("notes/c.jsonl", "1", "x1"): "One row.",
        ("notes/c.jsonl", "2", "'=2"): "Another.",
        ("notes/deep/b.md", "1", ""): "# Title\nSome words.",
    }
    index = read_index("v.csv")
    assert sorted(index) == sorted(texts)
    wanted = shoestring.embed(trained, Texts([texts[entry] for entry in index]))
    np.testing.assert_allclose(np.load("v.npy"), wanted, atol=1e-5)


def test_lines_can_still_be_asked_for(trained, notes):
    shoestring.embed(trained, notes, "v.npy", settings={"data.example": "line"})
    assert [row for file, row, _ in read_index("v.csv") if "a.txt" in file] == ["1", "2", "3"]


def test_a_damaged_file_in_a_folder_is_named_and_left_out(trained, notes, caplog):
    Path("notes/broken.txt.gz").write_bytes(b"\x1f\x8b\x08\x00 cut off")
    assert len(shoestring.embed(trained, notes, "v.npy")) == len(read_index("v.csv")) == 4
    assert "broken.txt.gz" in caplog.text


def test_an_earlier_index_in_the_folder_is_no_document(trained, notes):
    shoestring.embed(trained, notes, "notes/v.npy")
    assert len(shoestring.embed(trained, notes)) == 4


def test_the_index_never_replaces_a_file(trained, caplog):
    table = "text\nA fine film.\nDull and long.\n"
    Path("films.csv").write_text(table, encoding="utf-8")
    shoestring.embed(trained, "films.csv", "films.npy")
    assert Path("films.csv").read_text(encoding="utf-8") == table
    assert read_index("films.rows.csv") == [("films.csv", "1", ""), ("films.csv", "2", "")]
    assert "films.rows.csv" in caplog.text
    Path("other.csv").write_text("mine", encoding="utf-8")
    with pytest.raises(InputError, match=r"other\.csv"):
        shoestring.embed(trained, "films.csv", "other.npy")
    assert not Path("other.npy").exists()
