"""Zero-shot scores, against one sequence at a time through stock classes."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from support import ALICE, TINY, flags, train_tiny, write_rows

import shoestring
from shoestring import InputError
from shoestring.settings.request import Request
from shoestring.store.load_model import open_model
from shoestring.tables.questions import read_questions

WORDS = ALICE[5000:9000].split()
PHRASES = [" ".join(WORDS[n : n + 2 + n % 2]) for n in range(0, 360, 3)]
PAIRS = [
    {"sentence_good": f"It {good}", "sentence_bad": f"It {bad}", "field": field}
    for good, bad, field in zip(PHRASES[:30], PHRASES[30:], ["syntax", "semantics"] * 15)  # noqa: B905
]
QUIZ = [
    {"question": PHRASES[n], "choices": PHRASES[n + 1 : n + 3 + n % 3], "answer": n % 2}
    for n in range(0, 100, 5)
]
ANIMALS = {"question": "Which barks?", "choices": ["a cat", "a dog", "an owl"]}


def causal_scorer(folder):
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)

    @torch.no_grad()
    def score(context, continuation, length=1024):
        before, ids = tokenizer([context, context + continuation], verbose=False).input_ids
        count, ids = len(ids) - len(before), [tokenizer.eos_token_id, *ids][-length - 1 :]
        logs = model(torch.tensor([ids[:-1]])).logits[0, -count:].log_softmax(dim=1)
        return logs[range(count), ids[-count:]].sum().item(), logs.argmax(1).tolist() == ids[
            -count:
        ]

    return score


def read(name, **settings):
    return read_questions("choice", Request.gather({"corpus": name}, overrides=settings))


def test_blimp_is_the_mean_over_files_and_the_cap_is_for_each(trained, cli):
    score = causal_scorer(trained.model)
    right = [score("", p["sentence_good"])[0] > score("", p["sentence_bad"])[0] for p in PAIRS]
    Path("blimp").mkdir()
    write_rows("blimp/a.jsonl", PAIRS[:20])
    write_rows("blimp/b.jsonl.gz", PAIRS[20:])
    scores = shoestring.evaluate(trained, "blimp", task="blimp")
    assert scores["accuracy"] == pytest.approx((np.mean(right[:20]) + np.mean(right[20:])) / 2)
    words = ("evaluate", trained.model, "blimp", "--task", "BLiMP", "--set", "task.max_instances=8")
    capped, taken = cli(*words, "--json").json, right[:8] + right[20:28]
    assert (capped["examples"], capped["chance"]) == (16, 0.5)
    assert capped["standard_error"] == pytest.approx(np.std(taken) / 4)
    assert capped["fields"]["syntax"]["accuracy"] == pytest.approx(np.mean(taken[::2]))
    shown = cli(*words)
    assert shown.out.count("chance 50.0%") == shown.out.count("standard error") == 3
    assert "16 of 30 rows" in shown.err and "no effect" not in shown.err


def test_lambada_keeps_the_end_of_a_long_passage(trained, caplog):
    passages = [*PHRASES, " ".join(WORDS[:90])]
    write_rows("a.jsonl", passages)
    score, parts = causal_scorer(trained.model), [text.rpartition(" ") for text in passages]
    logs, hits = zip(*(score(context, f" {word}", 32) for context, _, word in parts), strict=True)
    scores = shoestring.evaluate(trained, "a.jsonl", task="lambada")
    assert scores["perplexity"] == pytest.approx(math.exp(-np.mean(logs)), rel=1e-4)
    assert (scores["accuracy"], scores["examples"], scores["cut"]) == (np.mean(hits), 121, 1)
    assert "a.jsonl, line 121" in caplog.text


def test_a_pointer_takes_part(corpus):
    run = train_tiny(corpus, recipe="gpt-max")
    model, tokenizer = open_model(str(run.folder))
    assert model.pointer is not None
    passages, losses = [f"{phrase} and {phrase}" for phrase in PHRASES[:9]], []
    for text in passages:
        ids = torch.tensor([tokenizer.end_id, *tokenizer.encode(text)])
        start = len(tokenizer.encode(text.rpartition(" ")[0]))
        logs = model.eval()(ids[None, :-1])[0].detach().log_softmax(dim=1)
        losses.append(-logs.gather(1, ids[1:, None])[start:].sum().item())
    scores = shoestring.evaluate(run, passages, task="lambada")
    assert scores["perplexity"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)


def test_a_word_longer_than_the_context_is_scored_whole(trained):
    short, long = (
        shoestring.evaluate(trained, [f"Say {'zq' * n}"], task="lambada") for n in (10, 20)
    )
    assert math.log(long["perplexity"]) == pytest.approx(2 * math.log(short["perplexity"]), rel=0.1)
    assert (short["cut"], long["cut"]) == (0, 1)


def expected_accuracies(score, rows):
    plain, normalised = [], []
    for row in rows:
        logs = np.array([score(row["question"], f" {choice}") for choice in row["choices"]])
        plain.append(logs.argmax() == row["answer"])
        normalised.append((logs / [*map(len, row["choices"])]).argmax() == row["answer"])
    return pytest.approx((np.mean(plain), np.mean(normalised)))


def test_choice_and_piqa_plain_and_by_length(trained):
    score = causal_scorer(trained.model)
    write_rows("quiz.jsonl", QUIZ)
    scores = shoestring.evaluate(trained, "quiz.jsonl", task="choice")
    expected = expected_accuracies(lambda *texts: score(*texts, 32)[0], QUIZ)
    assert (scores["accuracy"], scores["accuracy_norm"]) == expected
    assert scores["chance"] == pytest.approx(np.mean([1 / len(row["choices"]) for row in QUIZ]))
    Path("piqa").mkdir()
    write_rows(
        "piqa/valid.jsonl",
        [{"goal": r["question"], "sol1": r["choices"][0], "sol2": r["choices"][1]} for r in QUIZ],
    )
    with pytest.raises(InputError, match=r"valid-labels\.lst"):
        shoestring.evaluate(trained, "piqa", task="piqa")
    Path("piqa/valid-labels.lst").write_text("0\n1\n" * 10, encoding="utf-8")
    scores = shoestring.evaluate(trained, "piqa", task="piqa")
    asked = [
        row | {"question": f"Question: {row['question']}\nAnswer:", "choices": row["choices"][:2]}
        for row in QUIZ
    ]
    expected = expected_accuracies(lambda *texts: score(*texts, 32)[0], asked)
    assert (scores["accuracy"], scores["accuracy_norm"]) == expected


def test_an_encoder_masks_each_token_in_turn(corpus):
    run = train_tiny(corpus, "30steps", recipe="encoder")
    model = hf.AutoModelForMaskedLM.from_pretrained(run.model)
    tokenizer = hf.AutoTokenizer.from_pretrained(run.model)

    @torch.no_grad()
    def score(context, continuation):
        before, ids = tokenizer([context, context + continuation]).input_ids
        total = 0
        for place in range(len(before) - 1, len(ids) - 1):
            masked = torch.tensor([[*ids[:place], tokenizer.mask_token_id, *ids[place + 1 :]]])
            total += model(masked).logits[0, place].log_softmax(dim=0)[ids[place]].item()
        return total

    write_rows("quiz.jsonl", QUIZ)
    scores = shoestring.evaluate(run, "quiz.jsonl", task="choice")
    assert (scores["accuracy"], scores["accuracy_norm"]) == expected_accuracies(score, QUIZ)
    assert shoestring.evaluate(run, "quiz.jsonl", task="choice", settings={"data.length": 4})["cut"]
    with pytest.raises(InputError, match="is an encoder"):
        shoestring.evaluate(run, PHRASES, task="lambada")


@pytest.mark.parametrize(
    "row",
    [
        *(ANIMALS | {"answer": answer} for answer in (1, "1", "B", "(b)", "A Dog")),
        {"prompt": "Which barks?", "options": ANIMALS["choices"], "label": 1},
        {"question": "Which barks?", "A": "a cat", "B": "a dog", "C": "an owl", "gold": "B"},
        {
            "question": "Which barks?",
            "choices": {"text": ANIMALS["choices"], "label": ["X", "Y", "Z"]},
            "answerKey": "Y",
        },
    ],
)
def test_the_usual_layouts(row):
    write_rows("a.jsonl", [row, row])
    assert read("a.jsonl")[0][1:4] == ("Which barks?", ANIMALS["choices"], 1)


def test_tables_and_awkward_choices(caplog):
    Path("a.csv").write_text(
        "question,option1,option2,option3,answer\nQ,x,y,,2\nR,x,y,z,1\n", "utf-8"
    )
    assert [(each.choices, each.answer) for each in read("a.csv")] == [([*"xy"], 1), ([*"xyz"], 0)]
    Path("b.csv").write_text('question,choices,answer\nQ,"[""x"", ""y""]",2\n', "utf-8")
    assert read("b.csv")[0].answer == 1 and "count from 1" in caplog.text
    rows = [{"question": "1+1=", "choices": ["1", "2", "two\n\nor so"], "answer_text": 2}] * 2
    write_rows("c.jsonl", rows)
    assert read("c.jsonl")[0][2:4] == (rows[0]["choices"], 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"choices": ["1", "2", "3"], "answer": 2}, "line 1: .* an index from 0 or the text"),
        ({"choices": ["B", "A"], "answer": "A"}, "line 1: .* a letter or the text"),
        ({"answer": 7}, "line 1: .* none of the 3 choices"),
        ({"answer": ""}, "line 1: 'answer' is empty"),
        ({"choices": ["only"]}, "line 1 needs two or more"),
        ({"label": 2}, "task.label_field"),
        ({"options": ["x", "y"]}, "which columns hold the choices"),
    ],
)
def test_what_is_ambiguous_is_refused(changes, message):
    write_rows("a.jsonl", [ANIMALS | {"answer": 0} | changes] * 2)
    with pytest.raises(InputError, match=message):
        read("a.jsonl")


def test_a_near_miss_gets_the_names(cli):
    result = cli("evaluate", "model", "a.jsonl", "--task", "lambda")
    assert result.status == 2 and "Did you mean lambada?" in result.err
    assert "blimp, lambada, piqa, choice" in result.err


def compare(cli, corpus, *words):
    shared = ("--budget", "3steps", "--seeds", 1, "--out", "c", "--variant", "a:", *flags(TINY))
    return cli("compare", corpus, *shared, *words)


def test_compare_scores_once_and_again_if_the_examples_change(cli, corpus):
    write_rows("a.jsonl", PAIRS)
    words = ("--task", "blimp", "--data", "a.jsonl", "--set", "task.max_instances=12")
    assert "encoder-decoder" in compare(cli, corpus, *words, "--variant", "b:recipe=seq2seq").err
    words += ("--variant", "b:recipe=encoder")
    summary = compare(cli, corpus, *words, "--json").json
    own = shoestring.evaluate("c/runs/3steps/2-b/seed-0", PAIRS[:12], task="blimp")
    assert (summary["metric"], summary["chance"]) == ("accuracy", 0.5)
    second = summary["variants"][1]
    assert (second["mean"], second["standard_error"]) == (own["accuracy"], own["standard_error"])
    again = compare(cli, corpus, *words)
    assert "scoring on" not in again.err and "chance 0.5000" in again.out
    write_rows("a.jsonl", PAIRS[5:])
    assert compare(cli, corpus, *words).err.count("scoring on") == 2


def test_compare_passes_task_settings_on_and_opens_version_1(cli, corpus):
    write_rows("a.jsonl", [{"text": p, "x": n % 2, "z": n % 3} for n, p in enumerate(PHRASES[:20])])
    words = ("--variant", "b:", "--task", "classify", "--data", "a.jsonl", "--json")
    words += ("--task-budget", "2steps", "--set", "task.label_field=z")
    summary = compare(cli, corpus, *words).json
    assert shoestring.train(out="c/runs/3steps/1-a/seed-0-tuned").settings.task.label_field == "z"
    record = json.loads(Path("c/comparison.json").read_text("utf-8")) | {"version": 1}
    question = record["question"]
    question["given"]["task.label_field"] = question["tuning"].pop("task.label_field")
    del question["scoring"]
    Path("c/comparison.json").write_text(json.dumps(record), "utf-8")
    assert compare(cli, corpus, *words).json == summary


def test_compare_by_a_suite(cli, corpus):
    Path("glue/SST-2").mkdir(parents=True)
    table = "sentence\tlabel\n" + "".join(f"word {n}\t{n % 2}\n" for n in range(12))
    for split in ("train", "dev"):
        Path(f"glue/SST-2/{split}.tsv").write_text(table, "utf-8")
    words = ("--variant", "b:", "--task", "glue", "--data", "glue", "--task-budget", "2steps")
    summary = compare(cli, corpus, *words, "--json").json
    assert summary["metric"] == "average" and summary["variants"][1]["mean"] is not None
    assert compare(cli, corpus, *words, "--json").json == summary


@pytest.mark.slow
def test_a_published_decoder():
    name = "distilbert/distilgpt2"
    score = causal_scorer(name)
    passages = [
        "We flew from Boston to the city of New York",
        "Mara handed the key to Tom. He thanked her and pocketed the key",
        "The lighthouse keeper's parrot was called Bartholomew",
    ]
    parts = [text.rpartition(" ") for text in passages]
    logs, hits = zip(*(score(context, f" {word}") for context, _, word in parts), strict=True)
    scores = shoestring.evaluate(name, passages, task="lambada")
    assert scores["perplexity"] == pytest.approx(math.exp(-np.mean(logs)), rel=1e-3)
    assert 0 < scores["accuracy"] == np.mean(hits) < 1
    pairs = [
        {"sentence_good": "The dogs are asleep.", "sentence_bad": "The dogs is asleep."},
        {"sentence_good": "She has eaten already.", "sentence_bad": "She has ate already."},
    ]
    assert shoestring.evaluate(name, pairs, task="blimp")["accuracy"] == 1
    quiz = [
        {"question": "He spread the bread with", "choices": ["gravel", "butter"], "answer": 1},
        {"question": "It was raining, so I took", "choices": ["an umbrella", "a"], "answer": 0},
    ]
    scores = shoestring.evaluate(name, quiz, task="choice")
    expected = expected_accuracies(lambda *texts: score(*texts)[0], quiz)
    assert (scores["accuracy"], scores["accuracy_norm"]) == expected


@pytest.mark.parametrize(
    ("row", "task"),
    [
        (ANIMALS | {"answer": 1}, "choice"),
        ({"text": "Which barks?", "A": "a cat", "B": "a dog", "label": "B"}, "choice"),
        ({"goal": "To be heard", "sol1": "bark", "sol2": "nod"}, "piqa"),
        (PAIRS[0], "blimp"),
        ({"text": "A dog barks.", "label": "true"}, None),
    ],
)
def test_questions_scored_as_plain_text_get_a_hint(trained, caplog, row, task):
    with suppress(InputError):  # where no column is clearly the text
        shoestring.evaluate(trained, write_rows("rows.jsonl", [row] * 3))
    assert re.findall(r"add --task (\w+)", caplog.text) == ([task] if task else [])


def test_every_row_is_scored_unless_a_limit_is_set(trained):
    pairs = [{"sentence_good": f"Alice had {n}", "sentence_bad": "had Alice"} for n in range(101)]
    assert (
        shoestring.evaluate(trained, write_rows("a.jsonl", pairs), task="blimp")["examples"] == 101
    )
