"""The messages that are read from each layout of conversations."""

import csv
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, random_decoder, write_rows

from shoestring import InputError
from shoestring.settings.keys import build
from shoestring.tables.conversations import load_held_out, read_unanswered
from shoestring.tasks.text_to_text import SEQ2SEQ

CASES = ROOT / "tests/fixtures/cases"
SYSTEM = ("system", "Be brief.")
TURNS = (("user", "Tea?"), ("assistant", "Yes."), ("user", "More?"), ("assistant", "No."))
TEXTS = [text for _, text in TURNS]


def read(file, **settings):
    data = load_held_out(build({"corpus": [str(file)]} | settings), None, None)
    return [example.target for example in data.valid["dev"]]


def listed(turns=TURNS, speaker="role", content="content", wrap=str, roles=None):
    roles = roles or {}
    return [{speaker: roles.get(role, role), content: wrap(text)} for role, text in turns]


def blocks(text):
    return [{"type": "text", "text": text}]


GEMINI = listed(content="parts", wrap=lambda text: [{"text": text}], roles={"assistant": "model"})


@pytest.mark.parametrize(
    ("file", "more"),
    [
        ("bare-lists", []),
        ("columns-of-turns", []),
        ("history-of-messages", [("user", "Sure about 1?"), ("assistant", "Yes.")]),
        ("mixed", []),
        ("pairs", [("user", "Sure?"), ("assistant", "Yes.")]),
        ("parts", []),
        ("prompt-and-messages", []),
        ("role-and-text", []),
        ("strings", [("user", "Sure?"), ("assistant", "Yes.")]),
    ],
)
def test_every_conversation_is_whole_and_has_each_answer_once(file, more, caplog):
    found = read(CASES / f"chat-layouts/{file}.jsonl")
    assert found[1] == (("user", "What colour is lamp 1?"), ("assistant", "It is blue."), *more)
    assert [len(turns) for turns in found] == [2 + len(more)] * 20
    assert "WARNING" not in caplog.text


WITH_SYSTEM = {
    "OpenAI": {"messages": listed([("developer", SYSTEM[1]), *TURNS])},
    "Anthropic": {"system": blocks(SYSTEM[1]), "messages": listed(wrap=blocks)},
    "Gemini": {"systemInstruction": {"role": "system", "parts": [{"text": SYSTEM[1]}]}}
    | {"contents": GEMINI},
    "Gemini in Python": {"system_instruction": {"parts": {"text": SYSTEM[1]}}}
    | {"contents": listed(content="parts", wrap=lambda text: [text])},
    "XTuner": {
        "conversation": [
            {"system": SYSTEM[1], "input": "Tea?", "output": "Yes."},
            {"system": None, "input": "More?", "output": "No."},
        ]
    },
    "preferences": {"prompt": "Tea?", "chosen": listed([SYSTEM, *TURNS]), "rejected": listed()},
}
WITHOUT = {
    "ShareGPT": {"items": listed(TURNS, "from", "value", roles={"user": "human"})},
    "UltraChat": {"id": "0", "data": TEXTS},
    "pairs": {"conversation": [TEXTS[:2], TEXTS[2:]]},
    "a transcript": {
        "chosen": "\n\nHuman: Tea?\n\nAssistant: Yes.\n\nHuman: More?\n\nAssistant: No.",
        "rejected": "\n\nHuman: Tea?\n\nAssistant: Go away.",
    },
    "an answer apart": {"messages": listed(TURNS[:3]), "response": "No."},
    "a short answer too": {"messages": listed(), "answer": "0"},
}


@pytest.mark.parametrize("name", WITH_SYSTEM | WITHOUT)
def test_the_layouts_of_common_tools(name):
    row = (WITH_SYSTEM | WITHOUT)[name]
    expected = (SYSTEM, *TURNS) if name in WITH_SYSTEM else TURNS
    file = write_rows("a.jsonl", [row, row])
    assert read(file) == [expected] * 2
    _, _, prompts = read_unanswered(build({"corpus": [file]}), None)
    assert prompts[0].target == expected[:-1]


def test_joined_files_and_what_pandas_writes():
    rows = [{"messages": listed()}, {"contents": GEMINI}]
    rows += [{"instruction": "Tea?", "output": "Yes."}, {"prompt": "Tea?", "completion": "Yes."}]
    assert read(write_rows("a.jsonl", rows)) == [TURNS, TURNS, TURNS[:2], TURNS[:2]]
    by_key = {"role": np.array([role for role, _ in TURNS], object), "content": np.array(TEXTS)}
    with Path("a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["", "messages"], [0, np.array(listed())], [1, by_key]])
    assert read("a.csv") == [TURNS] * 2


def test_a_rendered_text_never_stands_in_for_a_missing_question(caplog):
    whole = {"instruction": "Tea?", "output": "Yes.", "text": "Q: Tea? A: Yes."}
    assert read(write_rows("a.jsonl", [whole, whole | {"instruction": None}])) == [TURNS[:2]]
    assert "Skipped 1 conversation with no user turn" in caplog.text


@pytest.mark.parametrize(
    "thought", [{"type": "thinking", "thinking": "Hm"}, {"thought": True, "text": "Hm"}]
)
def test_a_thought_is_a_field_and_no_part_of_the_answer(thought):
    answer = {"role": "assistant", "content": [thought, *blocks("Yes.")]}
    [(_, found)] = read(write_rows("a.jsonl", [{"messages": [*listed(TURNS[:1]), answer]}]))
    assert (found.content, found.fields) == ("Yes.", {"reasoning_content": "Hm"})


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"talk": TEXTS}, {}, "unclear which column holds the question or turns"),
        ({"talk": TEXTS}, {"data.text_field": "talk"}, "with no assistant turn"),
        ({"messages": listed(), "x": "So."}, {"task.label_field": "x"}, "end with another answer"),
        ({"contents": [{"role": "user", "parts": [{"fileData": {"a": 1}}]}]}, {}, "is not text"),
    ],
)
def test_a_refusal_shows_an_accepted_layout(row, settings, message):
    with pytest.raises(InputError, match=f"{message}.*An accepted layout"):
        read(write_rows("a.jsonl", [row, row]), **settings)


@pytest.mark.parametrize("settings", [{}, {"task.pair_field": "input"}])
def test_an_input_that_few_rows_have_is_in_their_questions(settings):
    found = read(CASES / "sparse-columns/rare-input.jsonl.gz", **settings)
    assert len(found) == 1200
    assert sum("\n\n" in question.content for question, _ in found) == 30


def test_seq2seq_takes_the_last_answer_and_refuses_one_that_is_an_object():
    def load(row):
        settings = build({"corpus": [write_rows("a.jsonl", [row, row])]})
        return SEQ2SEQ.load_held_out(settings, None, random_decoder().config).valid["dev"][0]

    for row in ({"messages": listed()}, {"contents": GEMINI}):
        assert load(row)[:3] == ("Tea?\n\nYes.\n\nMore?", None, ["No."])
    with pytest.raises(InputError, match="'output' holds an object"):
        load({"input": "Who is it?", "output": {"name": "It is Alice again", "age": 7}})
