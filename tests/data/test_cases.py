"""Ordinary inputs that are easy to misread, each with its right result."""

import gzip
import io
import json
import shutil
import zipfile
from pathlib import Path

import datasets
import fsspec
import openpyxl
import pandas as pd
import pytest
import tokenizers
from support import ROOT, prepared, train_tiny, write_rows

import shoestring
from shoestring import InputError
from shoestring.api.arguments import to_request
from shoestring.readers import json_files
from shoestring.scoring.rouge import rouge_l
from shoestring.settings.yaml_io import read_settings
from shoestring.tables.cells import read_number
from shoestring.tasks.base import task_spec
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.tokenizer.unknown import report_unknown

CASES = ROOT / "tests/fixtures/cases"
KETTLE = "The kettle number 0 broke on the first day."
ROWS = [{"text": f"The lamp number {n} works well.", "label": "ab"[n % 2]} for n in range(20)]
TEXTS = [row["text"] for row in ROWS]


def load(data, task="classify", **settings):
    data = CASES / data if isinstance(data, str) and (CASES / data).exists() else data
    request = to_request(data, None, None, settings, **{"task.name": task})
    return task_spec(task).load(request.settings, None)


def texts_of(data):
    return sorted(example.text for example in data.labelled)


def tune(base, task, data, settings=None):
    return shoestring.finetune(base, task, data, "2steps", settings=settings, quiet=True)


@pytest.fixture(scope="module")
def classifier(trained, tmp_path_factory):
    out, data = tmp_path_factory.mktemp("tuned") / "run", CASES / "header-guess-eats-rows/nh.csv"
    return shoestring.finetune(trained, "classify", data, "2steps", out=out, quiet=True)


@pytest.mark.parametrize(
    ("file", "text", "count"),
    [
        ("wrong-text-column/src.csv", "review", 60),
        ("wrong-text-column/code.csv", "description", 60),
        ("second-text-guessed/why.csv", "review", 60),
        ("second-text-guessed/s140.csv", "6", 60),
        ("header-guess-eats-rows/nh.csv", "1", 61),
        ("header-guess-eats-rows/nhq.csv", "1", 60),
        ("misleading-one-column/lab.txt", "2", 60),
        ("misleading-one-column/ft.txt", "text", 60),
        ("misleading-one-column/cls", "text", 60),
        ("misleading-one-column/cols.json", "text", 60),
        ("unsupported-shapes/l.xlsx", "text", 60),
    ],
)
def test_every_row_is_read_from_the_right_column(file, text, count):
    data = load(file, **({"task.label_field": "1"} if "s140" in file else {}))
    assert (data.fields.text, data.fields.pair, len(data.labelled)) == (text, None, count)
    assert any(example.text.startswith(KETTLE) for example in data.labelled)
    assert len(data.labels) == (3 if "nhq" in file else 2)


def test_an_open_choice_is_refused_with_examples_and_a_guessed_pair_is_said(caplog):
    with pytest.raises(InputError, match=r"no column holds text: id \('1'\), label \('negative'\)"):
        load("wrong-text-column/notext.csv")
    rows = [{"claim": row["text"], "proof": KETTLE, "label": row["label"]} for row in ROWS]
    assert load(rows).fields == ("claim", "proof", "label")
    assert "Guessing that 'claim' and 'proof' are a pair" in caplog.text


def test_predict_and_embed_read_what_fine_tuning_does(classifier):
    rows = shoestring.predict(classifier, file := CASES / "header-guess-eats-rows/one.csv")
    assert len(rows) == len(shoestring.embed(classifier, file)) == 10
    assert len(shoestring.predict(classifier, file, settings={"data.header": True})) == 9
    both, alone = CASES / "wrong-text-column/src.csv", [KETTLE]
    assert shoestring.predict(classifier, both)[0]["confidence"] == pytest.approx(
        shoestring.predict(classifier, alone)[0]["confidence"], abs=1e-5
    )


@pytest.mark.parametrize("file", ["hot.csv", "hot.jsonl", "ids.jsonl", "commas.csv"])
def test_several_labels_in_a_cell_name_the_task_that_reads_them(file, caplog):
    try:
        load(f"multi-label/{file}")
    except InputError as error:
        assert "--task multilabel" in str(error)
    else:
        assert "'bug,ui' (" in caplog.text and "--task multilabel" in caplog.text
    assert max(len(e.target) for e in load(f"multi-label/{file}", "multilabel").train) > 1


@pytest.mark.parametrize(
    ("file", "odd"), [("nli.jsonl", "'-1' (2)"), ("typo.csv", "'positive.' (1)")]
)
def test_a_label_that_may_be_a_slip_is_named(file, odd, caplog):
    load(f"unlabelled-marker-as-class/{file}")
    assert f"an empty cell would be: {odd}." in caplog.text


def test_classes_keep_their_names():
    folder = CASES / "class-names-lost/hfds"
    for data in (
        folder,
        datasets.load_from_disk(folder),
        datasets.load_from_disk(folder / "train"),
    ):
        assert load(data).labels == ("negative", "positive")
    assert load(folder, **{"data.discovery": "basic"}).labels == ("0", "1")


@pytest.mark.parametrize("name", ["sp2", "archive.zip", "hub"])
def test_a_test_split_is_never_trained_on(name, trained):
    data = load(f"test-split-trained-on/{name}")
    assert (len(data.labelled), len(data.tests["test"])) == (40, 20)
    assert len(prepared(CASES / "test-split-trained-on" / name)[1]) == 40
    run = tune(trained, "classify", CASES / "test-split-trained-on" / name)
    assert shoestring.evaluate(run, CASES / "test-split-trained-on" / name)["examples"] == 20


def test_a_corpus_is_validated_on_its_own_split():
    report, _ = prepared(folder := CASES / "test-split-trained-on/splits", {"data.holdout": 0.05})
    assert report["documents"] == 50
    assert len(prepared(sorted(folder.iterdir()))[1]) == 40
    assert len(prepared(folder, {"data.discovery": "basic"})[1]) == 60
    Path("in").mkdir()
    for name in ("the-turing-test.txt", "emma.txt", "test_parser.py"):
        Path("in", name).write_text(name, "utf-8")
    assert len(prepared("in")[1]) == 3
    for split in ("train", "valid", "test"):
        Path(f"wiki.{split}.raw").write_text(split, "utf-8")
    assert prepared("wiki.*")[1] == ["train"]


def test_held_out_rows_are_stratified(caplog):
    data = load("class-missing-from-holdout/rare.csv")
    assert {example.target for example in data.valid["dev"]} == {"ham", "spam"}
    data = load("class-missing-from-holdout/few.csv")
    assert {e.target for e in data.train} == {e.target for e in data.valid["dev"]} == {*data.labels}
    load([*ROWS, {"text": KETTLE, "label": "c"}])
    assert "No held-out row has these labels, so they are not scored: 'c' (1)" in caplog.text


def test_limits_follow_the_data_and_travel_with_the_model(corpus, trained, caplog):
    base, data = (
        train_tiny(corpus, "1steps", "base", {"model.positions": 2048}),
        CASES / "long-answers-cut/long.jsonl",
    )
    run = tune(base, "seq2seq", data, {"eval.enabled": False})
    assert run.summary["data"]["cut_training"] == 0 and run.settings.task.max_answer > 128
    card = json.loads((run.model / "config.json").read_bytes())["shoestring_task"]
    assert (card["max_answer"], card["length"]) == (
        run.settings.task.max_answer,
        run.settings.data.length,
    )
    assert shoestring.generate(run, "Tell me ", max_tokens=0) == "Tell me\n"
    model, tokenizer = shoestring.store.load_model.open_model(str(trained.folder))
    examples = load(data, "seq2seq").train
    [cut] = task_spec("seq2seq").module.encode(
        examples[:1], tokenizer, model.config, trained.settings
    )
    assert cut.is_cut and tokenizer.end_id not in cut.answers[0]


def test_text_that_a_tokenizer_cannot_spell_is_counted_or_refused(caplog):
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({"<unk>": 0, "a": 1, "b": 2}, [], unk_token="<unk>")
    )
    backend.add_special_tokens(["<unk>", "</s>"])
    tokenizer = Tokenizer(backend, "</s>")
    report_unknown(tokenizer, ["ab ab {", "ab}"], "the targets", must_learn=True)
    assert "cannot spell 25.0% of the characters in the targets, such as { }" in caplog.text
    with pytest.raises(InputError, match=r"75\.0% .* such as 猫"):
        report_unknown(tokenizer, ["猫猫猫a"], "the texts", must_learn=True)


@pytest.mark.slow
def test_t5_says_what_it_cannot_spell(caplog):
    tune("google-t5/t5-small", "seq2seq", CASES / "unknown-tokens/json.jsonl")
    assert "in the targets, such as { }" in caplog.text
    with pytest.raises(InputError, match=r"cannot spell 100\.0%"):
        tune("google-t5/t5-small", "classify", CASES / "unknown-tokens/zh.jsonl")


@pytest.mark.parametrize(
    ("answer", "right", "score"),
    [
        ("Да!", "да", 100),
        ("猫很好", "猫不好", 200 / 3),
        ("नमस्ते दुनिया", "नमस्ते", 200 / 3),
        ("the cats", "The cat", 100),
        ("?", "?", 100),
        ("café", "cafè", 0),
    ],
)
def test_rouge_works_in_every_script(answer, right, score):
    assert rouge_l(answer, [right]) == pytest.approx(score)
    assert rouge_l("да", ["да"], is_english=True) == 0


@pytest.mark.parametrize("file", ["chat", "parts", "sg", "tools"])
def test_conversations_are_read_as_such(file):
    documents = prepared(path := CASES / f"chat-files/{file}.jsonl")[1]
    assert len(documents) == 60 and documents[0].startswith(KETTLE)
    examples = load(path, "seq2seq").labelled
    assert len(examples) == 60 and all("sounds" in example.target[0] for example in examples)


def test_document_markers_are_noticed_and_can_end_documents(caplog):
    file = CASES / "document-markers/eot.txt"
    assert len(prepared(file)[1]) == 1
    assert "--set 'data.separator=<|endoftext|>'" in caplog.text
    documents = prepared(file, {"data.separator": "<|endoftext|>"})[1]
    assert (len(documents), documents[0]) == (60, KETTLE)
    Path("wiki_00").write_text("".join(f'<doc id="1">\n{x}\n</doc>\n' for x in TEXTS), "utf-8")
    assert prepared("wiki_00", {"data.separator": "</doc>"})[1] == TEXTS


def test_a_repository_gives_its_source_files(caplog):
    shutil.copytree(CASES / "code-repository/js", "js")
    Path("js/.gitignore").write_text("dist/\n*.log\n", "utf-8")
    Path("js/src/.gitignore").write_text("!keep.log\n", "utf-8")
    Path("js/dist").mkdir()
    for name in ("dist/out.js", "src/debug.log", "src/keep.log"):
        Path("js", name).write_text(name, "utf-8")
    wanted = [
        Path("js", n).read_text("utf-8") for n in ("README.md", "src/keep.log", "src/main.js")
    ]
    assert prepared("js")[1] == wanted and prepared("js/**/*.js")[1] == wanted[2:]
    assert "ignored in js: js/dist, js/node_modules, js/src/debug.log" in caplog.text


def test_text_is_read_under_any_suffix_and_a_great_loss_is_said(caplog):
    assert len(prepared(CASES / "unknown-suffixes/baby/*.train")[1]) == 2
    shutil.copytree(CASES / "unknown-suffixes/baby_with_readme", "in")
    Path("in/weights.xyz").write_bytes(bytes(100_000))
    assert len(prepared("in")[1]) == 2
    assert "weights.xyz. That is most of it" in caplog.text
    pages = prepared(CASES / "unknown-suffixes/pages")[1]
    assert pages[0].startswith(KETTLE) and not any("<p>" in page for page in pages)


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def document(kind, text):
    page = f"<html><body><script>x()</script><p>{text}</p></body></html>"
    if kind == "pdf":
        from matplotlib.figure import Figure

        (figure := Figure()).text(0, 0.5, text)
        figure.savefig(file := io.BytesIO(), format="pdf")
        return file.getvalue()
    if kind == "docx":
        space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
        body = f"<w:body><w:p><w:r><w:t>{text}</w:t></w:r></w:p></w:body>"
        return zipped(**{"word/document.xml": f'<w:document xmlns:w="{space}">{body}</w:document>'})
    if kind == "epub":
        container = '<container><rootfile full-path="a.opf"/></container>'
        package = '<package><item id="a" href="a.xhtml"/><itemref idref="a"/></package>'
        return zipped(**{"META-INF/container.xml": container, "a.opf": package, "a.xhtml": page})
    return gzip.compress(page.encode("utf-16"))


@pytest.mark.parametrize("kind", ["html.gz", "epub", "docx", "pdf"])
def test_documents_give_their_text_and_a_damaged_one_is_counted(kind, caplog, monkeypatch):
    Path("in").mkdir()
    Path(f"in/a.{kind}").write_bytes(content := document(kind, "A café by the sea."))
    Path(f"in/b.{kind}").write_bytes(content[:40])
    report, documents = prepared("in")
    assert [text.strip() for text in documents] == ["A café by the sea."]
    assert report["dropped"] == {"unreadable": 1} and f"in/b.{kind}" in caplog.text
    monkeypatch.setattr("shoestring.utils.plugins.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r'pip install "markitdown\[docx,pdf\]"'):
        prepared(f"in/a.{kind}")


def test_a_sheet_may_have_titles_numbers_and_further_sheets(caplog):
    book = openpyxl.Workbook()
    for row in (
        ["Reviews of May"],
        [],
        ["Text", "Label"],
        *([x, n % 2] for n, x in enumerate(TEXTS)),
    ):
        book.active.append(row)
    book.create_sheet("Cover", 0).append(["A note"])
    book.save("a.xlsx")
    assert (len((data := load("a.xlsx")).labelled), data.labels) == (20, ("0", "1"))
    assert "Read only one sheet of: a.xlsx (Sheet)" in caplog.text


def test_squad_thousands_and_an_emptied_section():
    for settings in ({}, {"data.text_field": "paragraphs.context"}):
        documents = prepared(CASES / "unsupported-shapes/squad.json", settings)[1]
        assert (len(documents), documents[0]) == (60, KETTLE)
    assert 1250.5 in [
        e.target for e in load("unsupported-shapes/thousands.csv", "regress").labelled
    ]
    written = ["1.250,50", "1 250,5", "1'250.5", "1,250,000", "1.250", "0,5"]
    assert [read_number(x, "") for x in written] == [1250.5, 1250.5, 1250.5, 1_250_000, 1.25, 0.5]
    assert read_settings(CASES / "unsupported-shapes/empty_section.yaml") == {"budget": "20steps"}


@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
        lambda rows: datasets.DatasetDict(
            {k: datasets.Dataset.from_list(rows) for k in ("train", "test")}
        ),
        lambda rows: pd.DataFrame(rows).to_dict("list"),
        lambda rows: (row for row in rows),
        lambda rows: [(row["text"], row["label"]) for row in rows],
    ],
)
def test_tables_and_iterables_from_python_give_their_rows(make):
    assert prepared(make(ROWS))[1] == TEXTS
    found = sorted((example.text, example.target) for example in load(make(ROWS)).labelled)
    assert found == sorted((row["text"], row["label"]) for row in ROWS)


def test_an_fsspec_address_is_read_and_kept_up_to_date(tmp_path):
    store, top = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.pipe({f"{top}/a/one.txt": b"One", f"{top}/two.txt.gz": gzip.compress(b"Two")})
    assert prepared(top)[1] == ["One", "Two"]
    assert prepared(f"{top}/*.gz")[1] == prepared(f"{top}/two.txt.gz")[1] == ["Two"]
    store.rm(f"{top}/two.txt.gz"), store.pipe(f"{top}/a/one.txt", b"Once more")
    assert prepared(top)[1] == ["Once more"]
    assert len(load(Path(write_rows("a.jsonl", ROWS)).absolute().as_uri()).labelled) == 20
    with pytest.raises(InputError, match="Cannot find memory://nothing"):
        prepared("memory://nothing")


def test_every_command_says_what_it_read(cli, classifier, trained):
    data = CASES / "wrong-text-column/src.csv"
    for words in (["predict", classifier.folder], ["embed", trained.folder, "--out", "a.npy"]):
        said = cli(*words, data).err
        assert "Read 60 rows from src.csv" in said and "text from 'review'" in said
    for words in (["evaluate", trained.folder], ["prepare", "--out", "a"]):
        assert "Read 1 file: 60 documents" in cli(*words, data).err


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("piece", [7, 50, 2**22])
def test_nan_in_json_is_a_missing_value_and_in_a_string_is_text(indent, piece, monkeypatch):
    monkeypatch.setattr(json_files, "_PIECE", piece)
    rows = [row | {"text": f'{row["text"]} "NaN", NaN \\', "x": float("nan")} for row in ROWS]
    lost = {"text": float("nan"), "label": "a", "x": -float("inf")}
    Path("a.json").write_text(json.dumps([lost, *rows], indent=indent), encoding="utf-8")
    assert texts_of(load("a.json")) == sorted(row["text"] for row in rows)


@pytest.mark.parametrize(
    ("header", "first"),
    [
        ("Timestamp,How was your stay with us?,Would you recommend us?\n", "2024/01/02 10:00:{n},"),
        ("Ticket,What did you think of your stay?,Mood\n", "{n},"),
        (",0,1\n", "{n},"),
        ("0,1\n", ""),
        ("", "{n},"),
    ],
)
def test_a_header_of_questions_or_of_column_numbers_is_no_row(header, first):
    lines = (f"{first.format(n=n)}{row['text']},{row['label']}\n" for n, row in enumerate(ROWS))
    Path("a.csv").write_text(header + "".join(lines), encoding="utf-8")
    assert texts_of(load("a.csv")) == sorted(TEXTS)


@pytest.mark.parametrize(
    ("suffix", "settings", "predictions", "vectors"),
    [
        ("txt", {}, 6, 3),
        ("txt", {"data.example": "file"}, 3, 3),
        ("txt", {"data.example": "line"}, 6, 6),
        ("html", {}, 3, 3),
    ],
)
def test_a_file_can_be_one_example(classifier, suffix, settings, predictions, vectors):
    Path("inbox").mkdir()
    for n in range(3):
        Path(f"inbox/{n}.{suffix}").write_text(
            f"<p>Dear shop,</p>\n<p>{TEXTS[n]}</p>\n", encoding="utf-8"
        )
    assert len(shoestring.predict(classifier, "inbox", settings=settings)) == predictions
    assert len(shoestring.embed(classifier, "inbox", settings=settings)) == vectors
