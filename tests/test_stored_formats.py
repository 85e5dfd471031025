"""Whatever a release has stored must open, whole, in every later one.

This file uses only the public interface, so it stays as it is when modules move.
"""

import json
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch
import transformers

import shoestring

FIXTURES = Path(__file__).with_name("fixtures")
VERSIONS = sorted(path.parent.name for path in FIXTURES.glob("v*/raw"))
LATER_PAUSED = sorted(path.name for path in FIXTURES.glob("v2/runs/*"))
PAUSED = [(path.parts[-4], path.name) for path in sorted(FIXTURES.glob("v*/raw/runs/*"))]
AUTO_CLASSES = {
    "encoder": "AutoModelForMaskedLM",
    "lookahead-lamb": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "tuning": "AutoModelForSequenceClassification",
}


def close_to(expected):
    """Another processor rounds otherwise."""
    return pytest.approx(expected, rel=1e-4)


def losses(run):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_bytes().splitlines())
    return [line["loss"] for line in lines if line["event"] == "update"]


def assert_same_scores(found, expected):
    """Not the accuracy, which rounding can change by a whole token."""
    smooth = expected.keys() & {"examples", "loss", "bits_per_byte"}
    assert {key: found[key] for key in smooth} == close_to({key: expected[key] for key in smooth})


def assert_same_outcome(run, expected):
    assert run.summary["status"] == "finished"
    assert losses(run) == close_to(expected["losses"])
    assert_same_scores(run.summary["valid"], expected["valid"])


def stock_model(folder, auto):
    model, report = getattr(transformers, auto).from_pretrained(
        folder, output_loading_info=True, trust_remote_code=True
    )
    assert not any(report.values()), report
    return model


@pytest.fixture(params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture
def expected(version):
    shutil.copytree(FIXTURES / version, ".", dirs_exist_ok=True, ignore=lambda *_: ["raw"])
    return json.loads(Path("expected.json").read_bytes())


@pytest.fixture
def unpack(tmp_path_factory, monkeypatch):
    """Copy a folder of fixtures to a machine with nothing in its cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))

    def copy(folder):
        shutil.copytree(folder, ".", dirs_exist_ok=True)
        names = ("config.yaml", "run.json", "comparison.json")
        for path in (path for name in names for path in Path().rglob(name)):
            path.write_bytes(path.read_bytes().replace(b"$FIXTURES", bytes(Path.cwd())))
        return json.loads(Path("expected.json").read_bytes())

    return copy


@pytest.fixture
def raw(version, unpack):
    return unpack(FIXTURES / version / "raw")


@pytest.fixture
def later(unpack, monkeypatch):
    """What commit b78b6c8 stored."""
    expected = unpack(FIXTURES / "v2")
    monkeypatch.syspath_prepend(Path.cwd())
    return expected


def test_the_prepared_corpus_opens(expected):
    report = shoestring.prepare("corpus", "copy")
    assert {key: report[key] for key in expected["corpus"]} == expected["corpus"]
    assert shoestring.train("corpus", "2steps", quiet=True).summary["status"] == "finished"


@pytest.mark.parametrize("run", ["paused", "finished"])
def test_the_models_score_as_they_did(expected, run):
    assert shoestring.evaluate(run, "corpus") == pytest.approx(expected[run], rel=1e-4, abs=1e-3)


def test_the_paused_run_ends_where_the_finished_one_did(expected):
    run = shoestring.train(out="paused", quiet=True)
    assert run.summary["resumed_from_step"] == 6
    assert losses(run) == close_to(losses("finished"))


def test_the_finished_run_replays_and_extends(expected):
    summary = shoestring.train("corpus", "20steps", out="finished").summary
    again = shoestring.train(replay="finished", out="again", quiet=True).summary
    assert again["valid"]["loss"] == close_to(summary["valid"]["loss"])
    assert shoestring.train(out="finished", extend="5steps", quiet=True).summary["steps"] == 25


@pytest.mark.parametrize(("version", "name"), PAUSED)
def test_a_paused_run_scores_resumes_and_exports(raw, name):
    folder, expected = f"runs/{name}", raw["runs"][name]
    if name == "tuning":
        assert_same_scores(shoestring.evaluate(folder, "labelled.csv"), expected["paused"])
        run = shoestring.finetune(
            "base", "classify", "labelled.csv", "20steps", out=folder, quiet=True
        )
    else:
        assert_same_scores(shoestring.evaluate(folder, "texts"), expected["paused"])
        run = shoestring.train(out=folder, quiet=True)
    assert run.summary["resumed_from_step"] == 8
    assert_same_outcome(run, expected)
    stock_model(shoestring.export(run, "out"), AUTO_CLASSES.get(name, "AutoModelForCausalLM"))


def test_a_paused_run_exports_the_model_that_it_scores(raw):
    folder = shoestring.export("runs/decoder", "out")
    assert_same_scores(shoestring.evaluate(folder, "texts"), raw["runs"]["decoder"]["paused"])
    Path("line.txt").write_text("Alice was", "utf-8")
    ours = shoestring.evaluate("runs/decoder", "line.txt")["loss"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.encode("Alice was", add_special_tokens=False)
    ids = torch.tensor([[tokenizer.eos_token_id, *text]])
    assert stock_model(folder, "AutoModelForCausalLM")(ids, labels=ids).loss.item() == close_to(
        ours
    )


def test_a_run_goes_on_each_time_that_its_cache_is_deleted(raw):
    cache = {"data.cache": "cache"}
    shoestring.train("texts", out="runs/decoder", settings=cache, pause_after="4steps", quiet=True)
    shutil.rmtree("cache")
    run = shoestring.train("texts", "20steps", out="runs/decoder", quiet=True)
    assert run.summary["resumed_from_step"] == 12
    assert_same_outcome(run, raw["runs"]["decoder"])


def test_the_classifier_scores_predicts_and_exports(raw):
    scores, rows = raw["classifier"]["scores"], raw["classifier"]["predictions"]
    found = shoestring.evaluate("classifier", "labelled.csv")
    assert_same_scores(found, scores)
    assert found["confusion"] == scores["confusion"]
    assert shoestring.predict("classifier", "labelled.csv") == [
        pytest.approx(row | {"cut": ANY}, abs=1e-3) for row in rows
    ]
    stock = transformers.pipeline(
        "text-classification", str(shoestring.export("classifier", "out"))
    )
    answers = stock([row["text"] for row in rows], truncation=True)
    assert [each["label"] for each in answers] == [row["prediction"] for row in rows]
    confidences = [row["confidence"] for row in rows]
    assert [each["score"] for each in answers] == pytest.approx(confidences, abs=1e-3)


def test_the_half_done_comparison_keeps_its_runs_and_reaches_the_same_scores(raw):
    summaries = [model.with_name("summary.json") for model in Path("comparison").rglob("model")]
    done = {path: path.read_bytes() for path in summaries}
    answer = shoestring.compare(**raw["comparison"]["question"], out="comparison", quiet=True)
    expected = raw["comparison"]["answer"]["variants"]
    assert {row["name"]: row["scores"] for row in answer["variants"]} == {
        row["name"]: close_to(row["scores"]) for row in expected
    }
    assert len(done) == 2 and {path: path.read_bytes() for path in done} == done


def test_a_report_covers_stored_runs(raw):
    page = shoestring.report(["classifier", "runs/stacking", "comparison"], "page.html")
    assert "stacking" in page.read_text(encoding="utf-8")


def test_the_price_file_buys_the_same_updates(raw):
    settings = {"model.dropout": 0, "device": "cpu", "precision": "fp32"}
    run = shoestring.train(
        "texts", raw["priced_budget"], prices="prices.json", settings=settings, quiet=True
    )
    assert run.summary["steps"] == len(raw["runs"]["priced"]["losses"])


def test_the_settings_file_means_the_same_run(raw):
    assert_same_outcome(shoestring.train(config="settings.yaml", quiet=True), raw["settings"])


def test_the_settings_of_a_stored_run_repeat_it(raw):
    """Not an encoder with Muon, whose first updates magnify rounding."""
    run = shoestring.train(config="runs/lookahead-lamb/config.yaml", out="again", quiet=True)
    assert_same_outcome(run, raw["runs"]["lookahead-lamb"])


@pytest.mark.parametrize("name", LATER_PAUSED)
def test_a_later_paused_run_ends_as_it_would_have(later, name):
    expected = later["runs"][name]
    command = shoestring.finetune if len(expected["arguments"]) == 3 else shoestring.train
    more = {"out": f"runs/{name}", "settings": expected["settings"], "quiet": True}
    run = command(*expected["arguments"], "20steps", **more)
    assert run.summary["resumed_from_step"] == 8
    assert_same_outcome(run, expected)


def test_the_export_of_a_users_module_scores_as_it_did(later):
    trust = {"model.trust_remote_code": True}
    scores = shoestring.evaluate("module-export", "texts", settings=trust)
    assert_same_scores(scores, later["module"])


def test_the_half_done_zero_shot_comparison_reaches_the_same_scores(later):
    answer = shoestring.compare(**later["comparison"]["question"], out="comparison", quiet=True)
    expected = later["comparison"]["answer"]["variants"]
    assert {row["name"]: row["scores"] for row in answer["variants"]} == {
        row["name"]: close_to(row["scores"]) for row in expected
    }
