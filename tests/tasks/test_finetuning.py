"""Fine-tuning, scoring and predicting, against stock transformers and scikit-learn."""

import csv
import json
import random
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers as hf
from rouge_score import rouge_scorer
from support import ALICE, randomise, tiny_settings, write_rows

import shoestring
from shoestring import InputError
from shoestring.hub.folder import save_model
from shoestring.models.init import init_model
from shoestring.scoring.metrics import class_figures, confusion_table
from shoestring.tables.examples import Encoded, Example, Fields, TaskData
from shoestring.tasks.base import task_spec
from shoestring.tasks.data_module import FinetuneDataModule
from shoestring.tasks.glue import GLUE
from shoestring.tasks.sampler import LengthGroupedSampler
from shoestring.tasks.sni import prompt
from shoestring.tasks.text_to_text import rouge_l
from shoestring.tokenizer.train import train_tokenizer

TOKENIZER = train_tokenizer([ALICE[:30_000]], 512)
WORDS = ["she", "was", "the", "and", "little", "down", "very", "said", "to", "it"]


def base(design="modernbert", folder="base"):
    torch.manual_seed(0)
    settings = tiny_settings(**{"model.design": design, "model.feed_forward": 64})
    save_model(Path(folder), init_model(settings.architecture(512), "fan_in"), TOKENIZER)
    return folder


def rows(count=120, seed=0):
    """The label follows from one word."""
    rng = random.Random(seed)
    for number in range(count):
        words = [*rng.choices(WORDS, k=rng.randint(3, 9)), "Alice" if number % 2 else "Rabbit"]
        yield {"text": " ".join(words), "label": "girl" if number % 2 else "hare"}


def write_table(name, table, **dialect):
    table = list(table)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, table[0], **dialect)
        writer.writeheader()
        writer.writerows(table)
    return name


def tune(model, task, data, budget="4steps", out="tuned", settings=None, **more):
    settings = {"device": "cpu", "precision": "fp32"} | (settings or {})
    return shoestring.finetune(
        model, task, data, budget, out=out, settings=settings, quiet=True, **more
    )


def test_worked_examples_of_the_metrics():
    truths, guesses = np.array([1, 1, 0, 0]), np.array([1, 1, 0, 1])
    figures = class_figures(truths, guesses, True)
    counts = confusion_table(truths, guesses, "ab")["confusion"]["counts"]
    assert (figures["matthews"], figures["f1"]) == pytest.approx((0.5774, 0.8), abs=1e-4)
    assert counts == [[1, 1], [0, 2]]
    assert rouge_l("the cats sat", ["dogs", "the cat sat down"]) == pytest.approx(85.71, abs=0.01)


@pytest.mark.parametrize(
    "design",
    [
        "modernbert",
        "bert",
        "roberta",
        "albert",
        "crammed-bert",
        "qwen3",
        "gpt-max",
        "gpt2",
        "stablelm",
        "t5",
    ],
)
def test_a_classifier_learns_and_agrees_with_the_stock_pipeline(design):
    pairs = [row | {"pair": row["text"].split()[0]} for row in rows()]
    run = tune(base(design), "classify", write_table("a.csv", pairs), "100steps")
    assert run.summary["valid"]["macro_f1"] > 0.9
    model, report = hf.AutoModelForSequenceClassification.from_pretrained(
        run.model, output_loading_info=True, trust_remote_code=True
    )
    assert not any(report.values())
    tokenizer = hf.AutoTokenizer.from_pretrained(run.model, trust_remote_code=True)
    stock = hf.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")
    ours = shoestring.predict(run, write_table("new.csv", pairs[:8]))  # in one padded batch
    for row in ours:
        expected = stock({"text": row["text"], "text_pair": row["pair"]})
        assert row["prediction"] == expected["label"]
        assert row["confidence"] == pytest.approx(expected["score"], abs=1e-5)


def test_it_resumes_bit_for_bit_and_runs_its_usual_epochs():
    model, data = base(), write_table("a.csv", rows(50))
    whole = tune(model, "classify", data, None, "whole").summary
    assert whole["budget"] == {"unit": "epochs", "total": 5, "spent": pytest.approx(5)}
    assert (
        tune(model, "classify", data, None, pause_after="7steps").summary["status"] == "interrupted"
    )
    assert tune(model, "classify", data, None).summary["weights_sha256"] == whole["weights_sha256"]
    with pytest.raises(InputError, match="has changed"):
        tune(model, "classify", write_table("a.csv", rows(51)), None)


def test_regression_in_any_unit():
    prices = (
        {"text": r["text"], "price": "9000,5" if r["label"] == "girl" else "7000"} for r in rows()
    )
    run = tune(base(), "regress", write_table("a.csv", prices, delimiter=";"), "80steps")
    assert run.summary["valid"]["pearson"] > 0.9 and run.summary["valid"]["loss"] < 400**2
    stock = hf.pipeline("text-classification", str(run.model), device="cpu")("said the Alice")
    [ours] = shoestring.predict(run, ["said the Alice"])
    assert ours["prediction"] == pytest.approx(stock[0]["score"], rel=1e-4)


@pytest.mark.parametrize("design", ["t5", "qwen3"])
def test_text_to_text(design):
    write_rows("a.jsonl", [{"input": row["text"], "output": row["label"]} for row in rows()])
    run = tune(base(design), "seq2seq", "a.jsonl", "150steps", settings={"task.max_answer": 6})
    assert run.summary["valid"]["rouge_l"] > 90
    assert shoestring.predict(run, ["she said to the Rabbit"])[0]["prediction"] == "hare"


def test_batches_hold_like_lengths_and_an_epoch_holds_each_example_once():
    rng = random.Random(0)
    examples = [Encoded([0] * rng.randint(1, 99), 0, False, number) for number in range(1003)]
    stream = LengthGroupedSampler(examples, 8, seed=0).read(0, 3 * 1003)
    for epoch in range(3):
        assert sorted(e.target for e in stream[epoch * 1003 :][:1003]) == list(range(1003))
    lengths = np.array([len(example.ids) for example in stream[:3008]]).reshape(-1, 8)
    assert lengths.max(axis=1).mean() < 1.06 * lengths.mean()
    assert LengthGroupedSampler(examples, 8, seed=0).read(1500, 8) == stream[1500:1508]


def own(path, kind="classify", **settings):
    return task_spec(kind).load(tiny_settings(corpus=[path], **settings), None)


def test_a_group_stays_on_one_side():
    table = [row | {"Patient": f"p{n % 20}"} for n, row in enumerate(rows())]
    data = own(write_table("a.csv", table), **{"task.group_field": "patient"})
    owner = {row["text"]: row["Patient"] for row in table}
    train, valid = ({owner[e.text] for e in part} for part in (data.train, data.valid["dev"]))
    assert (len(train), len(valid)) == (18, 2)


def test_instructions_with_inputs_and_odd_class_names():
    table = [
        {"instruction": "Say where it is.", "input": f"it was {n}", "output": ["NA", "-"][n % 2]}
        for n in range(40)
    ]
    for kind in ("seq2seq", "classify"):
        data = own(write_table("a.csv", table), kind, **{"task.label_field": "output"})
        assert (data.fields, len(data.train)) == (("instruction", "input", "output"), 36)
    assert data.labels == ("-", "NA")
    with pytest.raises(InputError, match="both text and target"):
        own("a.csv", **{"data.text_field": "input", "task.label_field": "input"})
    with pytest.raises(InputError, match="several labels"):
        own(write_rows("a.jsonl", [row | {"label": ["a", "b"]} for row in rows()]))


def test_labels_as_people_type_them(caplog):
    typed = ["Yes", "yes ", "Yes", "1.0", "1", "", "N/A", "Yes"] * 5
    table = [
        {"Review": f"it was very little {n}", "id": n, "Verdict": x} for n, x in enumerate(typed)
    ]
    data = own(write_table("a.tsv", table, delimiter="\t"))
    assert Counter(e.target for e in data.train + data.valid["dev"]) == {"Yes": 20, "1": 10}
    assert "10 rows without text or label, the first at a.tsv, line 7" in caplog.text


@pytest.mark.parametrize(
    ("kind", "cells", "message"),
    [
        ("classify", {"mood": "a", "topic": "b"}, r"mood .*, topic.*task\.label_field"),
        ("classify", {"label": None}, "'label' has 1 different values"),
        ("regress", {"score": "high"}, r"a\.csv, line \d+: 'high0?1?' is not a number"),
        ("regress", {"score": "1,23"}, r"Write 123\d or 1\.23\d"),
    ],
)
def test_what_is_unclear_is_refused(kind, cells, message):
    table = [
        {"text": row["text"]} | {k: f"{v}{n % 2}" if v else "x" for k, v in cells.items()}
        for n, row in enumerate(rows(20))
    ]
    with pytest.raises(InputError, match=message):
        own(write_table("a.csv", table), kind)


def test_predict_keeps_every_row_and_keeps_text_as_text(cli):
    long = {"text": "the " * 99, "label": "girl"}
    run = tune(base(), "classify", write_table("a.csv", [*rows(), long]))
    assert run.summary["data"]["cut_training"] + run.summary["data"]["cut_validation"] == 1
    Path("new.txt").write_text("=1+1\n\nthe Rabbit\n", encoding="utf-16")
    table = list(csv.reader(cli("predict", run.folder, "new.txt").out.splitlines()))
    assert [row[0] for row in table] == ["text", "'=1+1", "", "the Rabbit"]
    assert [bool(row[1]) for row in table] == [True, True, False, True]
    [row] = shoestring.predict(run, write_table("b.csv", [{"text": "she", "prediction": "mine"}]))
    assert row["old_prediction"] == "mine"
    scores = shoestring.evaluate(run, "a.csv")
    right = sum(row["label"] == row["prediction"] for row in shoestring.predict(run, "a.csv"))
    assert scores["accuracy"] == pytest.approx(right / 121)


def write_glue(folder):
    headers = {
        "mrpc": ["#1 String", "#2 String", "Quality"],
        "qqp": ["question1", "question2", "is_duplicate"],
    }
    for name, task in GLUE.items():
        label = {"stsb": "score", "mnli": "gold_label"}.get(name, "label")
        header = headers.get(name, [*(text.split("|")[0] for text in task.texts), label])
        splits = ["train", *(split + end for split in ("dev", "test") for end, _ in task.parts)]
        for split in splits:
            lines = [
                [
                    *[f'"{row["text"]}'] * len(task.texts),
                    task.labels[n % 2] if task.labels else f"{n % 5}.5",
                ]
                for n, row in enumerate(rows(12))
            ]
            if split.startswith("test"):
                lines = [
                    ["index", *header[:-1]],
                    *([str(n), *line[:-1]] for n, line in enumerate(lines)),
                ]
            else:
                lines = (
                    [["gj04", x, "", text] for text, x in lines]
                    if name == "cola"
                    else [header, *lines]
                )
            path = Path(folder, task.folder, f"{split}.tsv")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join("\t".join(line) + "\n" for line in lines), encoding="utf-8")


def test_glue_averages_nine_medians_and_writes_test_files():
    write_glue("glue")
    summary = tune(base(), "glue", "glue", "2steps", seeds=2).summary
    tasks = summary["tasks"]
    nine = [tasks[name]["valid"][task.metric] for name, task in GLUE.items() if name != "mnli"]
    nine += [part["accuracy"] for part in tasks["mnli"]["valid"]["sources"].values()]
    assert len(nine) == 9 and summary["valid"]["examples"] == 108
    assert summary["valid"]["average"] == pytest.approx(np.mean(nine))
    losses = [valid["loss"] for valid in tasks["rte"]["seeds"].values()]
    assert losses[0] != losses[1] and tasks["rte"]["valid"]["loss"] == pytest.approx(
        np.median(losses)
    )
    files = {
        path.stem: path.read_text("utf-8").splitlines()
        for path in Path("tuned/predictions").iterdir()
    }
    assert len(files) == 9 and {len(lines) for lines in files.values()} == {13}
    assert files["MNLI-mm"][1].split("\t")[1] in GLUE["mnli"].labels
    with pytest.raises(InputError, match="a model for each task"):
        shoestring.predict("tuned", "glue/RTE/test.tsv")
    again = shoestring.evaluate("tuned/rte/seed-1", "glue/RTE/dev.tsv")
    assert again["loss"] == pytest.approx(losses[1], rel=1e-4)


def test_glue_through_datasets(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    Path("set").mkdir()
    table = [
        {"sentence1": r["text"], "sentence2": "it", "label": n % 2} for n, r in enumerate(rows(9))
    ]
    for split in ("train", "validation"):
        write_rows(f"set/{split}.jsonl", table)
    files = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "validation")]
    card = json.dumps({"configs": [{"config_name": "rte", "data_files": files}]})
    Path("set/README.md").write_text(f"---\n{card}\n---\n", encoding="utf-8")
    confusion = tune(base(), "rte", "hf:set").summary["valid"]["confusion"]
    assert dict(zip(confusion["labels"], map(sum, confusion["counts"]), strict=True)) == {
        "entailment": 5,
        "not_entailment": 4,
    }


SNI = {
    "Definition": ["Name her"],
    "Positive Examples": [{"input": " a girl ", "output": "Alice!"}] * 3,
    "Instances": [{"input": r["text"], "output": ["she was", r["text"]]} for r in rows(7)],
}


def test_the_prompt_of_an_instruction():
    solved = " Positive Example {} -\nInput: a girl.\n Output: Alice!\n\n"
    ending = "Now complete the following example -\nInput: who?\nOutput: "
    start = "Definition: Name her.\n\n" + solved.format(1)
    assert prompt(SNI, "who?", lambda _: True) == start + solved.format(2) + ending
    assert prompt(SNI, "who?", lambda text: len(text) < 150) == start + ending


def test_instructions_score_as_stock_generate_and_rouge_do():
    for split in ("train", "test"):
        Path("sni", split).mkdir(parents=True)
        Path("sni", split, "task1.json").write_text(json.dumps(SNI), encoding="utf-16")
    settings = {"task.max_instances": 5, "task.max_answer": 8}
    run = tune(base("t5"), "sni", "sni", "25steps", settings=settings)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(run.model)
    tokenizer = hf.AutoTokenizer.from_pretrained(run.model)
    scorer, scores = rouge_scorer.RougeScorer(["rougeL"], use_stemmer=True), []
    for instance in SNI["Instances"][:5]:
        inputs = tokenizer(prompt(SNI, instance["input"], lambda _: True), return_tensors="pt")
        answer = tokenizer.decode(
            model.generate(**inputs, max_new_tokens=8)[0], skip_special_tokens=True
        )
        scores.append(100 * scorer.score_multi(instance["output"], answer)["rougeL"].fmeasure)
    ours = shoestring.evaluate(run, "sni", task="sni", settings=settings)["rouge_l"]
    assert ours == run.summary["valid"]["rouge_l"] == pytest.approx(np.mean(scores)) and ours > 0
    with pytest.raises(InputError, match="cannot write text"):
        tune(base(folder="encoder"), "sni", "sni", out="other")


@pytest.mark.parametrize("design", ["qwen3", "modernbert", "t5"])
def test_the_loss_of_each_token(design):
    settings = tiny_settings(**{"model.design": design})
    save_model(Path("m"), randomise(init_model(settings.architecture(512))), TOKENIZER)
    scores = shoestring.evaluate("m", ["said the Queen"], per_token=True)
    assert "".join(each["token"] for each in scores["tokens"]) == "said the Queen"
    ids, tokenizer = (
        [each["id"] for each in scores["tokens"]],
        hf.AutoTokenizer.from_pretrained("m"),
    )
    if design == "qwen3":
        assert np.mean([each["loss"] for each in scores["tokens"]]) == pytest.approx(scores["loss"])
        return
    gap = "[MASK]" if design == "modernbert" else "<extra_id_0>"
    inputs = tokenizer(TOKENIZER.decode(ids[:-1]) + gap, return_tensors="pt")
    if design == "t5":
        opening = torch.tensor([tokenizer.convert_tokens_to_ids(["<pad>", gap])])
        logits = hf.AutoModelForSeq2SeqLM.from_pretrained("m")(
            **inputs, decoder_input_ids=opening
        ).logits[0, 1]
    else:
        logits = hf.AutoModelForMaskedLM.from_pretrained("m")(**inputs).logits[0, -2]
    assert scores["tokens"][-1]["loss"] == pytest.approx(
        -logits.log_softmax(0)[ids[-1]].item(), abs=1e-4
    )


def test_predict_says_when_it_cuts_a_text(caplog):
    run = tune(base(), "classify", write_rows("own.jsonl", rows()))
    shoestring.predict(run, write_rows("long.jsonl", [ALICE[:2000], "short"]))
    assert "Cut short to data.length=32: 1 unlabelled" in caplog.text


@pytest.mark.parametrize(
    ("design", "task", "shown"),
    [
        ("bert", "classify", "<|endoftext|>she was[SEP] → «7»"),
        ("bert", "regress", "<|endoftext|>she was[SEP] → «7.0»"),
        ("qwen3", "seq2seq", "she was⏎ → «7<|endoftext|>»"),
    ],
)
def test_the_first_example_is_shown_as_the_model_reads_it(design, task, shown):
    settings = tiny_settings(**{"model.design": design, "task.name": task})
    config = settings.architecture(512).replace_head(labels=("5", "7"))
    target = {"classify": "7", "regress": 7.0, "seq2seq": ["7"]}[task]
    data = TaskData(Fields("text", None, "label"), [Example("she was", None, target)], {})
    assert FinetuneDataModule(data, TOKENIZER, config, settings).preview() == shown
