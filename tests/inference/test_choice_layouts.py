"""The questions, choices and answers that are read from each layout of multiple choice."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, write_rows

from shoestring import InputError
from shoestring.settings.request import Request
from shoestring.tables.questions import read_questions

CASES = ROOT / "tests/fixtures/cases"
ASK = "Which one barks?"
PETS = ["a cat", "a dog", "an owl"]
TALE = "Rex is a dog, and he is loud."
WHY = "Dogs bark, and the others do not."


def read(file, **settings):
    """Return each question as its right text, and the set of its wrong ones."""
    request = Request.gather({"corpus": str(file)}, overrides=settings)
    found = []
    for question in read_questions("choice", request):
        texts = question.texts()
        found.append((texts.pop(question.answer), set(texts)))
    return found


def asked(context, right="a dog", choices=PETS):
    return f"{context} {right}", {f"{context} {choice}" for choice in choices if choice != right}


def write_table(rows):
    with Path("a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return "a.csv"


def spread(names, values=PETS):
    return dict(zip(names, values, strict=True))


@pytest.mark.parametrize(
    "file",
    [
        "index-as-choice/no-index.csv",
        "index-as-choice/numbers.csv",
        "index-as-choice/letters.csv",
        "numpy-lists/quiz.csv",
        "choice-layouts/answer-and-index.jsonl",
        "choice-layouts/distractors.jsonl",
        "choice-layouts/marked-choices.jsonl",
        "choice-layouts/options-by-letter.jsonl",
        "choice-layouts/python-list.csv",
        "choice-layouts/target-scores.jsonl",
    ],
)
def test_one_quiz_in_many_layouts(file):
    with (CASES / "index-as-choice/no-index.csv").open(encoding="utf-8") as lines:
        rows = list(csv.DictReader(lines))
    expected = [asked(r["question"], r[r["answer"]], [r["A"], r["B"], r["C"]]) for r in rows]
    assert len(expected) == 12 and read(CASES / file) == expected


def test_a_passage_a_blank_and_a_cause_are_put_in_their_places():
    folder = CASES / "choice-layouts"
    room = "Room 0 holds one basket, which is white.\nThe basket in room 0 is"
    assert read(folder / "article.jsonl")[0] == asked(room, "white", ["red", "green"])
    blank = "The lamp did not fit in box 1 because the {} was too small."
    assert read(folder / "blank.jsonl")[1] == (blank.format("box"), {blank.format("lamp")})
    cause, effect = read(folder / "cause-or-effect.jsonl")[:2]
    assert cause[0] == "The kettle fell off shelf 0 because the cat pushed it."
    assert effect[0] == "The lamp fell off shelf 1 therefore it broke in two."


@pytest.mark.parametrize(
    ("question", "right"),
    [
        ("_ barks.", "a dog barks."),
        ('He said "____" twice.', 'He said "a dog" twice.'),
        ("What is _ in Python?", "What is _ in Python? a dog"),
        ("x_1 and {y}_{2} make", "x_1 and {y}_{2} make a dog"),
        ("_ chases _", "_ chases _ a dog"),
    ],
)
def test_only_a_lone_blank_is_filled(question, right):
    rows = [{"question": each, "choices": PETS, "answer": "B"} for each in (question, ASK)]
    assert read(write_rows("a.jsonl", rows))[0][0] == right


NAMED = [{"text": text, "label": label} for label, text in spread("ABC").items()]
BY_NUMBER = {"text": PETS, "label": ["1", "2", "3"]}
SETS = {
    "ARC": {"id": "x", "question": ASK, "choices": BY_NUMBER, "answerKey": "2"},
    "ARC as published": {"question": {"stem": ASK, "choices": NAMED}, "answerKey": "B"},
    "OpenBookQA": {"question_stem": ASK, "choices": BY_NUMBER, "answerKey": "2", "fact1": WHY},
    "CommonsenseQA": {"question": ASK, "question_concept": "a pet at home"}
    | {"choices": {"label": [*"ABC"], "text": PETS}, "answerKey": "B"},
    "HellaSwag": {"ind": 4, "activity_label": "Walking the dog", "ctx_a": ASK, "ctx_b": ""}
    | {"ctx": ASK, "endings": PETS, "split": "val", "label": "1"},
    "SWAG": {"startphrase": ASK, "sent1": ASK, "label": 1}
    | spread(["ending0", "ending1", "ending2"]),
    "MMLU": {"question": ASK, "subject": "high school biology", "choices": PETS, "answer": 1},
    "MedMCQA": {"question": ASK, "cop": 1, "exp": WHY} | spread(["opa", "opb", "opc"]),
    "TruthfulQA": {"question": ASK, "mc1_targets": spread(PETS, [0, 1, 0])}
    | {"mc2_targets": spread(PETS, [1, 1, 0])},
    "BIG-bench": {"inputs": ASK, "targets": ["a dog"], "multiple_choice_targets": PETS}
    | {"multiple_choice_scores": [0, 1, 0]},
    "trivia": {"question": ASK, "correct_answer": "a dog", "incorrect_answers": PETS[::2]},
}
WITH_PASSAGES = {
    "Social IQa": {"context": TALE, "question": ASK, "label": "2"}
    | spread(["answerA", "answerB", "answerC"]),
    "SciQ": {"question": ASK, "support": TALE}
    | spread(["distractor2", "correct_answer", "distractor1"]),
    "ReClor": {"context": TALE, "question": ASK, "answers": PETS, "label": 1},
    "a text": {"text": TALE, "question": ASK, "options": PETS, "answer": "B"},
}


def as_pandas_writes(cell):
    """Return a cell of Parquet as it stands in the CSV file that pandas makes of that."""
    if isinstance(cell, list):
        return np.array(cell, dtype=object)
    if isinstance(cell, dict):
        return {key: as_pandas_writes(value) for key, value in cell.items()}
    return cell


@pytest.mark.parametrize("name", SETS | WITH_PASSAGES)
def test_well_known_sets_as_json_and_as_csv(name):
    row = (SETS | WITH_PASSAGES)[name]
    expected = [asked(ASK if name in SETS else f"{TALE}\n{ASK}")] * 2
    assert read(write_rows("a.jsonl", [row, row])) == expected
    cells = [as_pandas_writes(cell) for cell in row.values()]
    assert read(write_table([["", *row], [0, *cells], [1, *cells]])) == expected


def test_an_empty_wrong_choice_is_left_out_and_counted(caplog):
    row = {"question": ASK, "mc1_targets": {"choices": ["", *PETS], "labels": [0, 0, 1, 0]}}
    assert read(write_rows("a.jsonl", [row, row])) == [asked(ASK)] * 2
    assert "empty wrong choice of 2 questions" in caplog.text


def test_an_empty_last_column_is_no_answer():
    assert read(write_table([[ASK, *PETS, letter, ""] for letter in "BCB"]))[0] == asked(ASK)


def test_an_index_is_no_choice_among_numbered_ones():
    rows = [["", "question", 0, 1, 2, "answer"], [0, ASK, *PETS, 0], [1, ASK, *PETS, 1]]
    assert read(write_table(rows)) == [asked(ASK, "a cat"), asked(ASK)]


def test_labels_may_stand_in_a_file_of_their_own():
    row = {"question": ASK} | spread(["answerA", "answerB", "answerC"])
    Path("dev-labels.lst").write_text("2\n3\n", "utf-8")
    assert read(write_rows("dev.jsonl", [row, row])) == [asked(ASK), asked(ASK, "an owl")]


@pytest.mark.parametrize(("column", "yes", "no"), [("answer", True, False), ("label", 1, 0)])
def test_boolq_is_answered_with_yes_or_no(column, yes, no):
    rows = [{"question": "is rex loud", "passage": TALE, column: each} for each in (yes, no)]
    context = f"{TALE}\nQuestion: is rex loud?\nAnswer:"
    expected = [asked(context, each, ["yes", "no"]) for each in ("yes", "no")]
    assert read(write_rows("a.jsonl", rows)) == expected


@pytest.mark.parametrize("settings", [{}, {"data.text_field": "1", "task.label_field": "6"}])
def test_mmlu_needs_no_header(settings):
    questions = read(CASES / "choice-layouts/no-header.csv", **settings)
    assert len(questions) == 12
    assert questions[0] == asked("The basket in room 0 is", "white", ["red", "green", "blue"])


@pytest.mark.parametrize(
    "rows",
    [
        [[TALE, ASK, *PETS, letter] for letter in "ABCABC"],
        [[f"q{number}", ASK, *PETS, letter] for number, letter in enumerate("ABCABC")],
        [[ASK, *PETS, number] for number in (1, 2, 1, 2)],
        [["question", "sentence", "label"], [ASK, TALE, 0], [ASK, TALE, 1]],
    ],
)
def test_columns_that_may_be_no_choices_are_refused(rows):
    with pytest.raises(InputError, match=r"which columns hold the choices.*An accepted layout"):
        read(write_table(rows))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"choices": PETS, "answer": "B", "answer_index": 0}, "line 1 the columns answer, answer_"),
        ({"target_scores": spread(PETS, [1, 1, 0])}, "line 1 has the marks 1, 1, 0"),
        (spread("ABC") | {"answer": 2}, "could be an index from 0 or an index from 1"),
        ({"choices": "['a' 'b' ... 'z']", "answer": 0}, "line 1: cannot read"),
    ],
)
def test_an_unclear_answer_is_refused(row, message):
    with pytest.raises(InputError, match=message):
        read(write_rows("a.jsonl", [{"question": ASK} | row] * 2))


def test_an_unknown_passage_is_never_dropped_unasked():
    row = {"reading": TALE, "question": ASK, "choices": PETS, "answer": "B"}
    Path("a.json").write_text(json.dumps([row, row]), "utf-8")
    with pytest.raises(InputError, match=r"task\.pair_field=reading.*task\.pair_field=none"):
        read("a.json")
    assert read("a.json", **{"task.pair_field": "reading"})[0] == asked(f"{TALE}\n{ASK}")
    assert read("a.json", **{"task.pair_field": "none"})[0] == asked(ASK)
