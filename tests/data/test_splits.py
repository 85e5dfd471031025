"""Which split a file belongs to, by its name."""

import zipfile
from pathlib import Path

import pytest
from support import ALICE, ROOT, prepared, texts, tokenized, write_rows

from shoestring import InputError
from shoestring.api.arguments import to_request
from shoestring.readers.sources import find_split
from shoestring.readers.splits import by_split
from shoestring.tasks.base import task_spec


@pytest.mark.parametrize(
    "names",
    [
        "wnut17train.conll emerging.dev.conll emerging.test.annotated",
        "imdbtrain.csv imdbdev.csv imdbtest.csv",
        "ReviewsTrain.csv ReviewsVal.csv ReviewsTest.csv",
        "trainset.csv devset.csv testset.csv",
        "train_data.csv eval_data.csv holdout_data.csv",
        "eng.train eng.testa eng.testb",
        "train.tsv devel.tsv test.tsv",
        "training_set/a.txt validation_set/a.txt test_set/a_train_ride.txt",
    ],
)
def test_the_usual_spellings_are_told_apart(names):
    train, valid, test = names.split()
    found = by_split({name: name for name in names.split()})
    assert found == {"train": [train], "valid": [valid], "test": [test], None: []}


def test_held_out_files_are_found_beside_one_without_a_split():
    names = ["reviews.csv", "reviews_dev.csv", "reviews_test.csv"]
    found = by_split({name: name for name in names})
    assert (found[None], found["valid"], found["test"]) == tuple([name] for name in names)


@pytest.mark.parametrize(
    "names",
    [
        "the_test_of_time.txt alice.txt",
        "contest.txt latest.txt strain.txt interval.txt",
        "train.py test.py test_train.py",
        "requirements-dev.txt requirements-test.txt a.md b.md c.md",
        "train.txt child_development.txt protest.txt",
    ],
)
def test_a_title_holds_nothing_out(names):
    found = by_split({name: name for name in names.split()})
    assert not found["valid"] + found["test"]


@pytest.mark.parametrize(("rules", "sizes"), [(2, (40, 10, 10)), (1, (54, 6, 0))])
def test_wnut_is_pooled_only_for_a_run_that_began_so(rules, sizes):
    folder, settings = ROOT / "tests/fixtures/cases/splits-pooled", {"data.rules": rules}
    request = to_request(folder, None, None, settings, **{"task.name": "tag"})
    data = task_spec("tag").load(request.settings, None)
    assert (len(data.train), len(data.valid["dev"]), len(data.tests.get("test", ()))) == sizes


def test_pretraining_keeps_such_files_out_too():
    files = {f"web17{split}.txt": f"The text for {split}." for split in ("train", "dev", "test")}
    Path("web").mkdir()
    with zipfile.ZipFile("web.zip", "w") as archive:
        for name, text in files.items():
            Path("web", name).write_text(text, "utf-8")
            archive.writestr(name, text)
    store = tokenized("web")
    assert texts(store, store.train) == ["The text for train."]
    assert texts(store, store.valid) == ["The text for dev."]
    assert prepared("web.zip")[1] == ["The text for train."]


def test_an_archive_is_refused_if_only_all_its_names_show_a_test_split():
    with zipfile.ZipFile("imdb.zip", "w") as archive:
        for name in ("imdbtest.txt", "imdbtrain.txt"):
            archive.writestr(name, f"The text of {name}.")
    with pytest.raises(InputError, match=r"imdbtest\.txt.*Unpack it"):
        prepared("imdb.zip")


def test_a_published_task_may_be_in_any_format_and_beside_backups():
    for name in ("dev.xlsx", "dev.xlsx.bak", "dev_ids.tsv", "test.conll", "test_matched.tsv"):
        Path(name).write_text("text", "utf-8")
    assert find_split(Path(), "valid") == [Path("dev.xlsx")]
    assert find_split(Path(), "test") == [Path("test.conll")]
    assert find_split(Path(), "test", "_matched") == [Path("test_matched.tsv")]
    assert find_split(Path(), "train") == []


def test_whole_documents_are_held_out_where_there_are_enough():
    chapters = [ALICE[n * 4000 :][:4000] for n in range(30)]
    store = tokenized(write_rows("chapters.jsonl", chapters))
    held_out = texts(store, store.valid)
    assert held_out and set(held_out) <= set(chapters)
    assert not set(held_out) & set(texts(store, store.train))
