"""Layouts in which a reader could find the wrong documents or rows, each with the right ones."""

import csv
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from shoestring import InputError
from shoestring.readers.context import Reading
from shoestring.readers.files import read_documents, read_rows
from shoestring.readers.places import Place
from shoestring.settings.schema import DataSettings

NOTES = [f"The lamp came on day {n}.\nIt was blue, and bent.\n\nWe kept it." for n in range(20)]
TITLES = [{"title": f"A short note on item {n}"} for n in range(110)]
TEXTS = [f"Item {n} arrived on a wet day, and works well." for n in range(30)]
SENTENCES = [
    [("Hugo", "PROPN"), ("Quill", "PROPN"), ("reached", "VERB"), ("Eldham", "PROPN")],
    [("Joss", "PROPN"), ("left", "VERB"), (".", "PUNCT")],
    [("Ada", "PROPN"), ("left", "VERB"), ("Eldham", "PROPN")],
]
WORDS = [[word for word, _ in sentence] for sentence in SENTENCES]
TAGS = [[tag for _, tag in sentence] for sentence in SENTENCES]


def documents_of(name, content=None, **settings):
    if content is not None:
        Path(name).write_text(content, "utf-8")
    reading = Reading(DataSettings(**settings))
    return list(read_documents(Path(name), reading)), reading.dropped


def rows_of(name, content, rules=2, **options):
    Path(name).write_text(content, "utf-8")
    reading = Reading(DataSettings(rules=rules), wants_rows=True, **options)
    return list(read_rows(Path(name), reading))


def column_of(rows, name):
    return [row.cells[name] for row in rows]


def to_lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def to_conll(line, comment=""):
    blocks = [
        "".join(line.format(n=n, word=word, tag=tag) for n, (word, tag) in enumerate(sentence, 1))
        for sentence in SENTENCES
    ]
    return "\n".join(comment + block for block in blocks)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize("header", [[], [["text"]], [["remark"]]])
@pytest.mark.parametrize("first", [[], ["One line.", "Another line, here."], ['A 5" nail.']])
def test_a_quoted_cell_of_several_lines_is_one_document_in_a_lone_column(name, header, first):
    file = io.StringIO()
    writer = csv.writer(file, delimiter="," if name == "a.csv" else "\t")
    writer.writerows(header + [[text] for text in first + NOTES])
    assert documents_of(name, file.getvalue())[0] == first + NOTES


def test_a_code_fence_around_a_table_is_no_row():
    assert documents_of("a.tsv", "```tsv\ntext\tid\nOne.\t1\nTwo.\t2\n```\n")[0] == ["One.", "Two."]


@pytest.mark.parametrize("name", ["text", "wording"])
def test_rows_know_their_file_and_line_under_the_header_of_pandas(name):
    rows = rows_of("a.csv", f',{name}\n0,"Two\nlines."\n1,One line.\n')
    assert rows == [
        (Place("a.csv", 2), {"Unnamed: 0": "0", name: "Two\nlines."}),
        (Place("a.csv", 4), {"Unnamed: 0": "1", name: "One line."}),
    ]
    assert str(rows[1].place) == "a.csv, line 4"


def test_a_notebook_gives_the_source_of_each_cell_as_it_was_typed():
    sources = ["# The count\nWe add up every kettle.", "def count():\n\n    return 3\n", "count()"]
    output = {"output_type": "stream", "text": ["There are three of them in the house.\n"]}
    cells = [
        {"cell_type": "code", "source": source.splitlines(keepends=True), "outputs": [output]}
        for source in sources
    ]
    notebook = json.dumps({"cells": cells, "nbformat": 4}, indent=1)
    assert documents_of("a.ipynb", notebook)[0] == sources
    assert documents_of("a.ipynb", text_field="source")[0] == sources
    first, *_ = documents_of("a.ipynb", text_field="source", rules=1)[0]
    assert first == "# The count\n\n\nWe add up every kettle."


def test_a_list_of_lines_is_joined_as_it_is_and_one_of_paragraphs_is_spaced():
    rows = [{"text": ["One\n", "two\n"]}, {"text": ["One.", "Two."]}]
    assert documents_of("a.jsonl", to_lines(rows))[0] == ["One\ntwo\n", "One.\n\nTwo."]


@pytest.mark.parametrize("field", ["text", "Body"])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_field_that_begins_late_is_the_text(field, is_named):
    texts = ["Fine.", *TEXTS]
    rows = TITLES + [TITLES[0] | {field: text} for text in texts]
    settings = {"text_field": field.lower()} if is_named else {}
    assert documents_of("a.jsonl", to_lines(rows), **settings) == (texts, {"no_text": 110})


def test_a_column_that_is_empty_at_first_is_the_text():
    columns = {"title": ["A short note on an item"] * 140, "body": [None] * 110 + TEXTS}
    pyarrow.parquet.write_table(pa.table(columns), "a.parquet")
    assert documents_of("a.parquet") == (TEXTS, {"no_text": 110})


def test_a_field_that_begins_too_late_is_refused_until_it_is_named(monkeypatch):
    monkeypatch.setattr("shoestring.readers.text_field._LOOK_AHEAD_ROWS", 5)
    with pytest.raises(InputError, match=r"'text' begins only at a\.jsonl, line 111.*text_field"):
        documents_of("a.jsonl", to_lines(TITLES + [{"text": text} for text in TEXTS]))
    assert documents_of("a.jsonl", text_field="text")[0] == TEXTS
    assert len(documents_of("a.jsonl", text_field="title")[0]) == 110
    with pytest.raises(InputError, match=r"has no field 'txet'. Its fields are: title"):
        documents_of("a.jsonl", text_field="txet")


def test_a_late_field_changes_nothing_unless_it_could_be_the_text():
    rows = [{"content": TEXTS[0]}] * 110
    late = to_lines([*rows, {"content": TEXTS[0], "remark": TEXTS[1]}])
    assert documents_of("a.jsonl", late)[0] == [TEXTS[0]] * 111
    with pytest.raises(InputError, match=r"unclear which field .* content .*, text "):
        documents_of("a.jsonl", to_lines([*rows, {"text": TEXTS[1]}]))


@pytest.mark.parametrize("write", [to_lines, json.dumps, lambda rows: json.dumps(rows, indent=1)])
def test_a_bare_list_is_one_row(write):
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": "Good."}]
        for text in TEXTS
    ]
    assert column_of(rows_of("a.json", write(chats)), "messages") == chats
    assert documents_of("a.json")[0] == [f"{text}\n\nGood." for text in TEXTS]
    pairs = rows_of("a.json", write([[text, "good"] for text in TEXTS]))
    assert [row.cells for row in pairs] == [{"1": text, "2": "good"} for text in TEXTS]


def test_batches_of_rows_on_each_line_are_rows():
    batches = to_lines([{"text": text} for text in TEXTS[n : n + 10]] for n in (0, 10, 20))
    assert column_of(rows_of("a.jsonl", batches), "text") == TEXTS


@pytest.mark.parametrize(
    "content",
    [
        to_conll("{n}\t{word}\t{tag}\n"),
        to_conll("{n} {word} {tag} O\n"),
        to_conll("{n}\t{word}\t{tag}\n", comment="#\tGazette\t[2010]\n"),
        to_conll("1-{n}\t{word}\t{tag}\n"),
    ],
)
def test_a_column_that_counts_the_words_is_not_the_words(content):
    rows = rows_of("a.conll", content, words="tagged")
    assert (column_of(rows, "2"), column_of(rows, "3")) == (WORDS, TAGS)
    assert "tokens" not in rows[0].cells


def test_a_comment_with_as_many_cells_as_a_word_is_no_word():
    content = to_conll("{word} _ _ {tag}\n", comment="# id 5f0a\tdomain=en\n")
    assert column_of(rows_of("a.conll", content, words="tagged"), "tokens") == WORDS


def test_words_that_are_numbers_stay_words():
    rows = rows_of("a.conll", "7 ODD\n2 EVEN\n9 ODD\n\n4 EVEN\n4 EVEN\n", words="tagged")
    assert column_of(rows, "tokens") == [["7", "2", "9"], ["4", "4"]]


@pytest.mark.parametrize(
    "content",
    [
        to_conll("{word} {tag}\n"),
        to_conll("{word} {tag}\n").replace("PROPN", "nr").replace("VERB", "v"),
        to_conll("{word} x {tag}\n"),
        to_conll("{word} _\n"),
        to_conll("{word}\n"),
    ],
)
def test_a_word_on_each_line_is_read_as_sentences_whatever_the_tags(content):
    assert column_of(rows_of("test.txt", content, words="any"), "tokens") == WORDS


@pytest.mark.parametrize(
    "content",
    [
        "Hugo reached Eldham .\nJoss left Rushby .\n\nAda left Eldham .\nAda left Rushby .\n",
        "Hugo left\nJoss left\nAda left\n",
        "Hugo left today\n\nJoss left today\n\nAda left today\n",
        "他们走了。\n她也走了。\n\n天气很好。\n我们来了。\n",
    ],
)
def test_lines_of_running_text_stay_a_sentence_each(content):
    assert column_of(rows_of("test.txt", content, words="any"), "text") == content.splitlines()
