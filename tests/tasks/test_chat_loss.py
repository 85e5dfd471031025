"""Which tokens of a conversation are taught, whatever its file and its template do."""

import json
import shutil
from itertools import groupby
from pathlib import Path

import pytest
import tokenizers
import transformers as hf
from support import ALICE, ROOT, random_decoder, write_rows

import shoestring
from shoestring import InputError
from shoestring.settings.keys import build
from shoestring.tables.conversations import load_held_out
from shoestring.tasks.chat import Chat
from shoestring.tasks.text_to_text import SEQ2SEQ
from shoestring.tokenizer.chat import ChatFormat, Message, RejectedError
from shoestring.tokenizer.train import train_tokenizer

CASES = ROOT / "tests/fixtures/cases"
TOKENIZER = train_tokenizer([ALICE[:9000]], 512)
CONFIG = random_decoder().config
FIELDS = (CASES / "chat-fields-dropped/fields.jinja").read_text("utf-8")
SMALL = {"device": "cpu", "precision": "fp32", "eval.every": None}


def looping(content="m.content", over="messages"):
    turn = f"## {{{{ m.role }}}}\n{{{{ {content} }}}}<|endoftext|>"
    opening = "{% if add_generation_prompt %}## assistant\n{% endif %}"
    return f"{{% for m in {over} %}}{turn}{{% endfor %}}{opening}"


def with_template(template):
    return CONFIG.replace_origin(conventions={"chat_template": template})


def show(ids, places):
    """The text, with «» around what is taught and $ for the end token."""
    text = ""
    for is_taught, run in groupby(range(len(ids)), key=set(places).__contains__):
        part = TOKENIZER.backend.decode([ids[place] for place in run], skip_special_tokens=False)
        text += f"«{part}»" if is_taught else part
    return text.replace("<|endoftext|>", "$")


def taught(file, template=None, **settings):
    settings = build({"corpus": [str(file)], "data.length": 512} | settings)
    examples = load_held_out(settings, None, None).valid["dev"]
    encoded = Chat.encode(examples, TOKENIZER, with_template(template or looping()), settings)
    return [show(each.ids, each.target) for each in encoded]


def chat(*turns, **columns):
    return {"messages": [{"role": role, "content": text} for role, text in turns], **columns}


TURNS = [("user", "Tea?"), ("assistant", " <think>Hm</think>Yes\n")]
TURNS += [("user", "More?"), ("assistant", "<think>So</think>No ")]
PAIRS = (
    "{% for m in messages if m.role == 'assistant' %}"
    "Q:{{ messages[2 * loop.index0].content }}\nA:{{ m.content }}<|endoftext|>{% endfor %}"
)
TEMPLATES = {
    "trims": (looping("m.content | trim"), ["<think>Hm</think>Yes$", "<think>So</think>No$"]),
    "strips": (looping("m.content.split('</think>')[-1]"), ["Yes\n$", "No $"]),
    "keeps the start": (looping("m.content[:9]"), [" <think>H$", "<think>So$"]),
    "shouts": (looping("m.content[-4:] | upper"), ["YES\n$", ">NO $"]),
    "quotes": (looping("m.content[-4:] | tojson | trim('\"')"), ["Yes\\n$", ">No $"]),
    "reverses": (looping("m.content[-4:]", "messages | reverse"), [">No $", "Yes\n$"]),
    "sorts": (
        looping("m.content[-4:]", "messages | sort(attribute='role', reverse=true)"),
        ["Yes\n$", ">No $"],
    ),
    "forgets": (looping(over="messages[-2:]"), ["<think>So</think>No $"]),
    "writes whole exchanges": (PAIRS, [" <think>Hm</think>Yes\n$", "<think>So</think>No $"]),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_answers_are_taught_whatever_the_template_does_to_them(name):
    template, answers = TEMPLATES[name]
    format = ChatFormat(TOKENIZER, with_template(template))
    ids, places, _ = format.encode_for_training([Message(*turn) for turn in TURNS])
    assert [part.partition("»")[0] for part in show(ids, places).split("«")[1:]] == answers

    plain = tokenizers.Tokenizer.from_str(TOKENIZER.backend.to_str())
    theirs = hf.PreTrainedTokenizerFast(tokenizer_object=plain, chat_template=template)
    assert ids == theirs.apply_chat_template(chat(*TURNS)["messages"]).input_ids[: len(ids)]


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ messages[-1].content }}" + looping(), "more than once"),
        ("{{ messages[-1].content | length }}" + looping(), "mixes an answer"),
        (looping(over="messages if m.role == 'user'"), "leaves out the last answer"),
    ],
)
def test_a_template_whose_answers_cannot_be_told_apart_is_refused(template, reason):
    with pytest.raises(RejectedError, match=reason):
        ChatFormat(TOKENIZER, with_template(template)).encode_for_training(
            [Message(*turn) for turn in TURNS]
        )


def test_the_first_example_is_shown_with_only_its_answers_marked():
    settings = build({"corpus": [str(CASES / "untaught-turns/weight.jsonl")]})
    config = with_template(looping())
    examples = load_held_out(settings, None, None).valid["dev"]
    first = Chat.encode(examples, TOKENIZER, config, settings)[0]
    pieces = Chat.show_example(first, TOKENIZER, config)
    assert [piece.text for piece in pieces if piece.is_taught] == ["It is white.<|endoftext|>"]
    assert "No idea, go away." in pieces[0].text


def test_files_that_render_alike_train_alike(caplog):
    folder = CASES / "user-turn-taught"
    template = (folder / "earlier-turns.jinja").read_text("utf-8")
    rows = taught(folder / "think.jsonl", template)
    assert rows == taught(folder / "already-stripped.jsonl", template)
    assert rows[0] == (
        "## user\nWhat colour is basket 0?$\n## assistant\n«It is white.$»\n"
        "## user\nAre you sure?$\n## assistant\n«<think>Check again.</think>Yes.$»"
    )
    assert caplog.text.count("rewrites a turn of the assistant in 20 conversations") == 1


@pytest.mark.parametrize("file", ["weight", "label"])
def test_a_turn_that_is_marked_is_only_context(file, caplog):
    caplog.set_level("INFO")
    rows = taught(CASES / f"untaught-turns/{file}.jsonl")
    unmarked = taught(CASES / "untaught-turns/unmarked.jsonl")
    assert rows == [row.replace("«No idea, go away.$»", "No idea, go away.$") for row in unmarked]
    assert rows != unmarked and "only context: 20 answers" in caplog.text


def test_rows_that_are_marked_as_bad_are_skipped(caplog):
    rows = taught(CASES / "untaught-turns/rejected-rows.jsonl")
    assert len(rows) == 20 and not any("go away" in row for row in rows)
    assert "Skipped 20 conversations marked as not to be learnt, the first at" in caplog.text
    Path("a.csv").write_text("prompt,completion,Label\na,b,FALSE\nc,d,TRUE\n", "utf-8")
    assert taught("a.csv") == ["## user\nc$## assistant\n«d$»"]
    Path("b.csv").write_text("prompt,completion,label\na,b,0\nc,d,1\n", "utf-8")
    with pytest.raises(InputError, match="'label' holds 0 and 1"):
        taught("b.csv")


@pytest.mark.parametrize(
    ("file", "written", "lost"),
    [
        (
            "reasoning.jsonl",
            "«<think>The list has it.</think>It is",
            "the field 'reasoning_content'",
        ),
        ("name.jsonl", "## user clerk\n", "the field 'name'"),
        ("tools.jsonl", '## tools\n[{"type": "function", "function": {"name": "look"', "the tools"),
        ("capital-system.csv", "## system\nAnswer as a pirate.$", "a turn of the system"),
        ("system-message.jsonl", "## system\nAnswer as a pirate.$", "a turn of the system"),
    ],
)
def test_every_field_reaches_the_template_or_is_named(file, written, lost, caplog):
    path = CASES / "chat-fields-dropped" / file
    assert all(written in row and row.count("«") == 1 for row in taught(path, FIELDS))
    assert "WARNING" not in caplog.text
    taught(path, looping(over="messages if m.role != 'system'"))
    assert f"leaves out or rewrites {lost} in 20 conversations" in caplog.text


def test_an_unused_column_is_named_and_a_control_string_in_a_field_stays_text(caplog):
    caplog.set_level("INFO")
    row = chat(("user", "a"), ("assistant", "b"), topic="tea", tools=[{"name": "<|endoftext|>"}])
    settings = build({"corpus": [write_rows("a.jsonl", [row])]})
    examples = load_held_out(settings, None, None).valid["dev"]
    [encoded] = Chat.encode(examples, TOKENIZER, with_template(FIELDS), settings)
    assert encoded.ids.count(TOKENIZER.end_id) == 2 and "Not used: topic." in caplog.text


@pytest.mark.parametrize(
    ("file", "first", "second"),
    [
        ("indent", "    y = x + 0\n    return y\n", "    y = x + 1\n    return y\n"),
        ("object", '{"colour": "white", "sure": true, "note": null}', '{"colour": "blue"'),
        ("list", '["white", "grey"]', '["blue", "grey"]'),
        ("json-text", "[]", '[{"name": "Bram"}]'),
        ("zero", "0", "1"),
    ],
)
@pytest.mark.parametrize("task", ["chat", "seq2seq"])
def test_an_answer_is_taught_as_it_was_written(task, file, first, second):
    path = CASES / f"chat-answers-altered/{file}.jsonl"
    if task == "chat":
        answers = [row.partition("«")[2].removesuffix("$»") for row in taught(path)]
    else:
        data = SEQ2SEQ.load_held_out(build({"corpus": [str(path)]}), TOKENIZER, CONFIG)
        answers = [example.target[0] for example in data.valid["dev"]]
    assert len(answers) == 20 and answers[0] == first and answers[1].startswith(second)


def test_an_answer_that_was_split_into_columns_is_refused():
    write_rows("a.jsonl", [{"instruction": "Who?", "output": {"name": "Alice"}}])
    with pytest.raises(InputError, match="line 1: 'output' holds an object"):
        taught("a.jsonl")
    assert taught("a.jsonl", **{"task.label_field": "output.name"})[0].endswith("«Alice$»")


def test_no_answer_is_taught_or_scored_without_its_question(trained, caplog):
    assert len(taught(CASES / "null-question/chat.jsonl")) == 15
    assert "Skipped 5 conversations with an empty user turn" in caplog.text
    with pytest.raises(InputError, match="20 conversations with tool calls or content that is not"):
        taught(CASES / "null-question/part.jsonl")
    with pytest.raises(InputError, match="1 conversation with no user turn"):
        taught(write_rows("a.jsonl", [{"instruction": None, "context": "A tale", "response": "b"}]))
    with pytest.raises(InputError, match="line 6: 'question' is empty"):
        shoestring.evaluate(trained, CASES / "null-question/quiz.jsonl", task="choice")


def test_a_stored_run_keeps_the_examples_that_it_began_with():
    rules = {"data.rules": 1}
    assert (
        "«y = x + 0\n    return y$»"
        in taught(CASES / "chat-answers-altered/indent.jsonl", **rules)[0]
    )
    assert len(taught(CASES / "untaught-turns/rejected-rows.jsonl", **rules)) == 40


def test_only_as_much_of_a_long_conversation_is_tokenized_as_fits():
    format = ChatFormat(TOKENIZER, with_template(looping()))
    turns = [Message("user", "Tea?"), Message("assistant", ALICE), Message("user", ALICE)]
    ids, places, _ = format.encode_for_training(turns[:2], room=50)
    whole, all_places, _ = format.encode_for_training(turns[:2])
    assert (ids[:50], places[:20]) == (whole[:50], all_places[:20]) and 50 < len(ids) < 2000
    prompt = format.encode_prompt(turns, room=50).ids
    assert prompt[-50:] == format.encode_prompt(turns).ids[-50:] and 50 < len(prompt) < 2000


@pytest.mark.parametrize("template", ["chatml", "own.jinja"])
def test_a_given_template_begins_with_one_start_token(template):
    shutil.copytree(CASES / "start-token-missing", ".", dirs_exist_ok=True)
    Path("own.jinja").write_text("{{ bos_token }}" + looping(), "utf-8")
    settings = SMALL | {"task.chat_template": template}
    run = shoestring.finetune("./base", "chat", "chats.jsonl", "1steps", settings=settings)
    first = json.loads(Path("chats.jsonl").read_bytes().splitlines()[0])["messages"]
    ids = hf.AutoTokenizer.from_pretrained(run.model).apply_chat_template(first).input_ids
    assert ids[0] == 256 and ids.count(256) == 1
