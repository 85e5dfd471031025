"""Tagging words, checked against worked examples and the stock classes."""

import csv
import gzip
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from support import randomise, tiny_settings, train_tiny, write_rows

import shoestring
from shoestring.hub.convert import from_hf, to_hf
from shoestring.scoring.tag_scores import count_tags, tag_metrics
from shoestring.settings.keys import build
from shoestring.store.load_model import open_model
from shoestring.tables.examples import Example
from shoestring.tables.words import Sentence, split_words
from shoestring.tasks.preview import format_preview
from shoestring.tasks.tagging import TAG, Tagging

ROWS = TAG.examples * 8
CONLLU = "".join(
    "\t".join([*line.split(), *"______"]) + "\n" if line[:1].isdigit() else f"{line}\n"
    for line in (
        *("# text = Don't #go", "1-2 Don't _ _", "1 Do do AUX", "2 n't not PART"),
        *("2.1 you you PRON", "3 #go go VERB", ""),
    )
)


@pytest.fixture(scope="module")
def tagger(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    base = train_tiny(corpus, "2steps", folder / "base", recipe="encoder")
    train, valid = (write_rows(str(folder / name), ROWS) for name in ("a.jsonl", "b.jsonl"))
    arguments = {"valid": valid, "settings": {"optimizer.lr": 3e-3}, "quiet": True}
    return shoestring.finetune(base, "tag", train, "30steps", out=folder / "run", **arguments)


def loaded(corpus, **settings):
    return TAG.load(build({"corpus": corpus, "task.name": "tag"} | settings), None)


def test_a_treebank_is_read_by_its_file_names():
    Path("ud").mkdir()
    for split, copies in (("train", 3), ("dev", 2), ("test", 1)):
        text = CONLLU.replace("#go", "#went") if split == "dev" else CONLLU
        Path(f"ud/xx_latest-ud-{split}.conllu.gz").write_bytes(
            gzip.compress(text.encode() * copies)
        )
        Path(f"ud/xx_latest-ud-{split}.txt").write_text("Don't #go\n", "utf-8")
    data = loaded("ud")
    assert [*map(len, (data.train, data.valid["dev"], data.tests["test"]))] == [3, 2, 1]
    assert data.train[0].target == (["Do", "n't", "#go"], ["AUX", "PART", "VERB"])
    assert loaded("ud", **{"task.label_field": "lemma"}).labels == ("do", "go", "not")


@pytest.mark.parametrize("name", ["a.conll", "a.txt", "a.tsv", "eng.train"])
@pytest.mark.parametrize("gap", [" ", "\t"])
def test_columns_give_the_last_as_tags(name, gap):
    text = '-DOCSTART- -X- O\n\n# SYM O\n" SYM O\nRome NNP B-LOC\n \nAda NNP B-PER\nran VBD O\n'
    Path(name).write_text(text.replace(" ", gap), "utf-8")
    data = loaded(name)
    assert sorted(example.target for example in (*data.train, *data.valid["dev"])) == [
        (["#", '"', "Rome"], ["O", "O", "B-LOC"]),
        (["Ada", "ran"], ["B-PER", "O"]),
    ]


def test_faults_are_given_with_their_line(tagger, caplog):
    uneven = write_rows("uneven.jsonl", [ROWS[0], {"tokens": ["a", "b"], "tags": ["O"]}])
    with pytest.raises(shoestring.InputError, match=r"uneven.jsonl, line 2 has 2 tokens and 1 tag"):
        shoestring.evaluate(tagger, uneven)
    Path("short.conll").write_text("We O\nsaw\nRome B-LOC\n", "utf-8")
    with pytest.raises(shoestring.InputError, match=r"short.conll, line 2 has 1 of 2 columns"):
        shoestring.evaluate(tagger, "short.conll")
    Path("new.conll").write_text("We O\nsaw O\nIBM B-ORG\n", "utf-8")
    with pytest.raises(shoestring.InputError, match=r"new.conll, line 3: .* no label 'B-ORG'"):
        shoestring.evaluate(tagger, "new.conll")
    loaded(write_rows("gap.jsonl", [*ROWS[:2], {"tokens": [], "tags": []}]), valid="new.conll")
    assert "gap.jsonl, line 3" in caplog.text
    assert "'B-ORG' at new.conll, line 3" in caplog.text
    both = write_rows("both.jsonl", [{"tokens": ["a"], "pos_tags": [1], "ner_tags": [0]}])
    with pytest.raises(shoestring.InputError, match=r"pos_tags .*, ner_tags.*task\.label_field"):
        loaded(both)


def test_entities_count_as_in_conlleval():
    labels = ["O", "B-a", "I-a", "B-b"]
    # Found though it opens with I; cut short; of the wrong type; invented.
    truths, guesses = [[1, 2, 0], [1, 2], [3], [0]], [[2, 2, 0], [1, 0], [1], [3]]
    assert tag_metrics(count_tags(truths, guesses, labels)) == pytest.approx(
        {"accuracy": 3 / 7, "f1": 2 / 7, "precision": 1 / 4, "recall": 1 / 3}
    )
    assert [*tag_metrics(count_tags(truths, guesses, ["X", "DET", "B", "I"]))] == ["accuracy"]


def test_running_text_is_split_around_punctuation():
    words = split_words('"Well..." said (the U.S. man), @bo :) 3.5')
    assert " ".join(words) == '" Well ... " said ( the U.S. man ) , @bo :) 3.5'


def test_the_first_example_shows_each_word_with_its_tag(tagger):
    model, tokenizer = open_model(os.fspath(tagger))
    example = Example(
        "Ada left Rome", None, Sentence(["Ada", "left", "Rome"], ["B-PER", "O", "B-LOC"])
    )
    [encoded] = Tagging.encode([example], tokenizer, model.config, tiny_settings())
    shown = format_preview(Tagging.show_example(encoded, tokenizer, model.config))
    assert " Ada«B-PER» left«O» Rome«B-LOC» " in shown


def test_a_long_sentence_is_split_and_loses_nothing(tagger):
    model, tokenizer = open_model(os.fspath(tagger))
    words = ["Alice", "xqzj" * 20, *["wondered", "1865", "é"] * 30]
    example = Example(" ".join(words), None, Sentence(words, []))
    windows = Tagging.encode([example], tokenizer, model.config, tiny_settings())[0].target
    assert max(len(window.ids) for window in windows) <= 32
    assert [token for each in windows for token in each.ids[1:-1]] == tokenizer.encode(example.text)
    rows = shoestring.predict(tagger, write_rows("long.jsonl", [{"tokens": words}]))
    assert len(rows[0]["prediction"]) == len(words)


def test_the_stock_pipeline_gives_the_same_answers(tagger):
    shoestring.export(tagger, "out")
    Path("lines.txt").write_text("Ada Byron saw 12 unheard-of towns\n\nWe left Rome.\n", "utf-8")
    rows = shoestring.predict("out", "lines.txt")
    assert rows == shoestring.predict(tagger, "lines.txt")
    assert rows[1]["prediction"] is None
    stock = transformers.pipeline("token-classification", "out", ignore_labels=[])
    for row in rows[::2]:
        text = " ".join(row["tokens"])
        tokens = stock(text)
        starts = [0, *(at + 1 for at, letter in enumerate(text) if letter == " ")]
        firsts = [next(token for token in tokens if token["end"] > start) for start in starts]
        assert row["prediction"] == [token["entity"] for token in firsts]
        assert row["confidence"] == pytest.approx([token["score"] for token in firsts], abs=1e-4)


@pytest.mark.parametrize(
    "design", ["bert", "roberta", "albert", "gpt2", "llama", "qwen2", "qwen3", "stablelm"]
)
def test_stock_taggers_load_and_export(design):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    more = {"intermediate_size": 48, "num_key_value_heads": 2, "pad_token_id": 1, "num_labels": 3}
    config = transformers.AutoConfig.for_model(design, **sizes, **more)
    stock = randomise(transformers.AutoModelForTokenClassification.from_config(config)).eval()
    stock.config.architectures = [type(stock).__name__]
    model, _ = from_hf(stock.config.to_dict(), stock.state_dict())
    ids = torch.arange(2, 12)[None]
    ours = model.logits(model.transform(model.hidden(ids)))
    torch.testing.assert_close(ours, stock(ids).logits, atol=1e-4, rtol=1e-4)
    hf_config, weights, _ = to_hf(model)
    assert hf_config["architectures"] == stock.config.architectures
    assert weights.keys() == stock.state_dict().keys()


@pytest.mark.parametrize("design", ["t5", "gpt-max", "crammed-bert"])
def test_a_design_without_the_class_is_refused(design):
    config = replace(tiny_settings().architecture(), design=design)
    with pytest.raises(shoestring.InputError, match=f"has the design {design}"):
        Tagging.require_model(config, "run", "tag")


def test_baselines_score_the_held_out_words():
    held = [ROWS[0] | {"tokens": ["Ada", "Byron", "left", "!"]}]
    held.append(ROWS[1] | {"tokens": ["They", "saw", "Rome"]})
    data = loaded(write_rows("a.jsonl", ROWS), valid=write_rows("b.jsonl", held))
    majority, linear = (TAG.baselines[name](data) for name in ("majority", "tfidf"))
    assert (majority["accuracy"], majority["f1"]) == (pytest.approx(4 / 7), 0)
    assert (linear["examples"], linear["f1"]) == (2, 1)


@pytest.mark.slow
def test_a_published_tagger_finds_names():
    Path("line.txt").write_text("My name is Wolfgang and I live in Berlin.\n", "utf-8")
    (row,) = shoestring.predict("dslim/bert-base-NER", "line.txt")
    assert row["prediction"] == [*"OOO", "B-PER", *"OOOO", "B-LOC", "O"]


def test_the_stock_pipeline_finds_no_entity_in_a_space(corpus):
    words, tags = ["Ada", ",", "Rome", "."], ["B-PER", "O", "B-LOC", "O"]
    rows = [{"tokens": words[:n], "tags": tags[:n]} for n in (1, 3, 4)] * 8
    base = train_tiny(corpus, "2steps", "base", recipe="encoder")
    train, valid = (write_rows(name, rows) for name in ("a.jsonl", "b.jsonl"))
    run = shoestring.finetune(base, "tag", train, "60steps", valid=valid, quiet=True)
    tag = transformers.pipeline("token-classification", str(run.model), ignore_labels=[])
    spaces = [token for token in tag(" ".join(words)) if token["word"] == "Ġ"]
    assert len(spaces) >= 2
    assert all(token["entity"] == "O" and token["score"] > 0.8 for token in spaces)


def test_lists_in_a_table_of_predictions_are_json_that_reads_back(tagger, cli):
    data = write_rows("new.jsonl", [{"tokens": ["Zoë", "didn't", "see", "New York"]}])
    assert cli("predict", tagger.folder, data, "--out", "tagged.csv").status == 0
    [cells] = csv.DictReader(Path("tagged.csv").read_text("utf-8-sig").splitlines())
    assert [{name: json.loads(cells[name]) for name in cells}] == shoestring.predict(tagger, data)
    as_truth = {"task.label_field": "prediction"}
    assert shoestring.evaluate(tagger, "tagged.csv", settings=as_truth)["accuracy"] == 1


def test_a_table_with_a_word_in_each_row_is_refused():
    rows = [{"tokens": f"word{number}", "tags": ("O", "B-PER")[number % 2]} for number in range(20)]
    with pytest.raises(shoestring.InputError, match="every sentence has one word"):
        loaded(write_rows("words.jsonl", rows))
