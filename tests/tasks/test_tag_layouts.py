"""The layouts of tagged sentences, each read to the same words and tags or refused."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import write_rows

from shoestring import InputError
from shoestring.scoring.tag_scores import count_tags, tag_metrics
from shoestring.settings.keys import build
from shoestring.tasks.tagging import TAG

CASES = Path(__file__).parents[1] / "fixtures" / "cases"
WORDS = ["Finn", "Thorn", "painted", "Ostby", "today", "."]
TAGS = ["B-PER", "I-PER", "O", "B-LOC", "O", "O"]
NAMES = ("Finn", "Hugo", "Ines", "Edda")


def load(corpus, **settings):
    return TAG.load(build({"corpus": str(corpus), "task.name": "tag"} | settings), None)


def sentences(data):
    return [example.target for example in data.labelled]


def write_lines(name, line, header="", gap=""):
    """Write four sentences, with each word's `line` filled in."""
    text = header
    for sentence, first in enumerate(NAMES):
        for number, (word, tag) in enumerate(zip([first, *WORDS[1:]], TAGS, strict=True), 1):
            text += line.format(sentence=sentence, number=number, word=word, tag=tag, id=len(tag))
            text += "\n"
        text += gap
    Path(name).write_text(text, "utf-8")
    return name


def write_spans(spans, text="Finn Thorn painted Ostby today.", sound=0):
    rows = [{"text": f"{text} {number}", "entities": spans} for number in range(2)]
    rows += [{"text": f"Ada left {n}", "entities": [[0, 3, "PER"]]} for n in range(sound)]
    return write_rows("spans.jsonl", rows)


@pytest.mark.parametrize(
    "file",
    [
        "numbered-conll/three-columns.conll",
        "numbered-conll/nested.tsv",
        "numpy-lists/tags.csv",
        "tag-layouts/span-lists.jsonl",
        "tag-layouts/span-objects.jsonl",
        "tag-layouts/text-and-entities.json",
        "tag-layouts/word-per-row.csv",
        "tag-layouts/word-per-row-ids.csv",
    ],
)
def test_what_common_tools_write_is_read(file):
    data = load(CASES / file)
    assert data.labels == ("B-LOC", "B-PER", "I-PER", "O")
    assert len(sentences(data)) == 40 and (WORDS, TAGS) in sentences(data)


@pytest.mark.parametrize(
    ("name", "line", "header", "gap"),
    [
        ("a.conll", "{number} {word} NN {tag}", "", "\n"),
        ("a.conll", "{number} {word} NN B-NP {tag}", "", "\n"),
        ("a.conll", "{word} {tag} O O", "", "\n"),
        ("a.bio", "{tag}\t{word}", "", "\n"),
        ("a.txt", "{word} {tag}", "word tag\n", "\n"),
        ("a.tsv", "{word}\t{tag}", "token\tlabel\n", "\n"),
        ("a.csv", "{word},{tag}", "word,tag\n", ",\n"),
        ("a.csv", "{sentence},{number},{word},{tag},{id}", "doc_id,id,token,ner,tag_id\n", ""),
        ("a.jsonl", '{{"sent_id": {sentence}, "text": "{word}", "label": "{tag}"}}', "", ""),
    ],
)
def test_a_word_to_a_line_in_other_dialects(name, line, header, gap):
    found = sentences(load(write_lines(name, line, header, gap)))
    assert sorted(found) == [([first, *WORDS[1:]], TAGS) for first in sorted(NAMES)]


def test_a_first_column_of_ids_is_not_taken_for_the_words():
    write_lines("a.conll", "doc{sentence} {number} {word} {tag}", gap="\n")
    with pytest.raises(InputError, match=r"does not seem to hold the words.*data\.text_field"):
        load("a.conll")
    assert (WORDS, TAGS) in sentences(load("a.conll", **{"data.text_field": "3"}))


def test_the_first_rules_still_take_the_first_and_last_columns():
    data = load(CASES / "numbered-conll/nested.tsv", **{"data.rules": 1})
    assert data.labels == ("B-LOC", "O") and data.train[0].text.startswith("1 2 3")


@pytest.mark.parametrize("folder", ["splits-pooled", "tag-test-as-lines"])
def test_each_split_is_read_as_sentences(folder):
    data = load(CASES / folder)
    assert [len(part) for part in (data.train, data.valid["dev"])] == [40, 10]
    assert [len(example.target.words) for example in data.tests["test"]] == [6] * 10


@pytest.mark.parametrize(
    "file", ["tag-test-as-lines/test.txt", "tag-layouts/word-per-row.csv", "numpy-lists/tags.csv"]
)
def test_predict_reads_sentences_whatever_the_model_was_trained_on(file):
    config = SimpleNamespace(head=SimpleNamespace(task={"text": "2", "label": "3"}))
    _, _, examples = TAG.read_inputs(build({"corpus": str(CASES / file)}), config)
    assert {len(example.target.words) for example in examples} == {6}
    assert {example.target.words[-2] for example in examples} == {"today"}


@pytest.mark.parametrize(
    "spans",
    [
        [[21, 26, "LOC"], [2, 12, "PER"], [2, 12, "PER"]],
        [{"start": 1, "end": 13, "labels": ["PER"]}, {"start": 21, "end": 26, "type": "LOC"}],
        str([(2, 12, "PER"), (21, 26, "LOC")]),
    ],
)
def test_offsets_count_leading_spaces_and_may_meet_punctuation(spans):
    [(words, tags), _] = sentences(load(write_spans(spans, "  Finn Thorn painted Ostby's hall")))
    assert words[:6] == ["Finn", "Thorn", "painted", "Ostby", "'s", "hall"]
    assert tags[:6] == TAGS


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([[0, 9, "PER"]], r"line 1: .*\[Finn Thor\]n.* inside a word"),
        ([[0, 10, "PER"], [5, 10, "LOC"]], "line 1: .*overlaps"),
        ([[19, 99, "LOC"]], "line 1: .*ends after the text"),
        ([[0, 10, "PER"], [19, "LOC"]], "line 1: .*no span"),
        ([["Finn Thorn", "PER"]], "line 1: .*character spans"),
    ],
)
def test_spans_that_no_tags_can_express_are_refused(spans, message):
    with pytest.raises(InputError, match=message):
        load(write_spans(spans))


def test_a_few_misfit_spans_are_skipped_and_counted(caplog):
    write_rows("valid.jsonl", [{"text": "Bo left", "entities": []}])
    assert len(load(write_spans([[0, 9, "PER"]], sound=60), valid="valid.jsonl").train) == 60
    assert "Skipped 2 rows with a span" in caplog.text and "spans.jsonl, line 1" in caplog.text


def test_spans_that_were_rejected_are_not_taught():
    answers = dict(zip(NAMES, ["accept", "reject", "accept", "ignore"], strict=True))
    rows = [{"text": f"{x} left", "spans": [[0, 4, "PER"]], "answer": answers[x]} for x in NAMES]
    kept = sentences(load(write_rows("judged.jsonl", rows)))
    assert sorted(words[0] for words, _ in kept) == ["Finn", "Ines"]


def test_tags_come_before_spans_that_count_words():
    row = {"tags": TAGS, "entities": [{"start": 0, "end": 2, "type": "PER"}]}
    lines = [json.dumps(row | {"tokens": [name, *WORDS[1:]]}) for name in NAMES]
    Path("both.jsonl").write_text("\n".join(lines), "utf-8")
    assert (WORDS, TAGS) in sentences(load("both.jsonl"))


@pytest.mark.parametrize(
    "tags",
    [
        "B-a M-a E-a S-a O",
        "B-a I-a L-a U-a O",
        "B_a M_a E_a W_a o",
        "a-B a-I a-I a-B O",
        "I-a I-a E-a I-a O",
        "B M E S O",
    ],
)
def test_each_scheme_marks_the_same_two_entities(tags):
    labels = sorted(set(tags.split()))
    truth = [labels.index(tag) for tag in tags.split()]
    without_second = [*truth[:3], truth[4], truth[4]]
    scores = tag_metrics(count_tags([truth], [without_second], labels))
    assert (scores["precision"], scores["recall"]) == (1, 0.5)


def test_entity_scores_are_given_for_bmes_and_their_absence_is_explained(caplog):
    assert TAG.baselines["majority"](load(CASES / "bmes-no-f1/people.bmes"))["f1"] == 0
    assert "accuracy alone" not in caplog.text
    load(
        write_rows("io.jsonl", [{"tokens": [name, "ran"], "tags": ["PER", "O"]} for name in NAMES])
    )
    assert "These have none: PER" in caplog.text
