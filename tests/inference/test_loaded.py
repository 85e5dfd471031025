"""`shoestring.load` opens a model once, and then serves strings from memory."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from published_encoders import draw_rows, publish, write_topics
from support import python, write_rows

import shoestring
from shoestring import InputError, Texts

TEXTS = [row["text"] for row in draw_rows(20, seed=3)]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loaded")
    base = publish(folder=str(folder / "theirs"), pooling="mean")
    data = write_topics(str(folder / "topics.jsonl"))
    return shoestring.finetune(base, "classify", data, "3000tokens", out=folder / "run")


def test_it_gives_what_the_functions_give(classifier, trained):
    texts = [*TEXTS, "", "  soup  ", None, "notes.txt"]
    model = shoestring.load(classifier)
    for found, wanted in zip(
        model.predict(texts), shoestring.predict(classifier, Texts(texts)), strict=True
    ):
        assert found == pytest.approx(wanted, abs=1e-5)
    np.testing.assert_allclose(
        model.embed(texts), shoestring.embed(classifier, Texts(texts)), atol=1e-5
    )
    options = {"max_tokens": 9, "temperature": 1.0, "seed": 4}
    assert shoestring.load(trained).generate("Alice", **options) == shoestring.generate(
        trained, "Alice", **options
    )


@pytest.mark.parametrize(
    ("task", "row", "inputs"),
    [
        ("tag", lambda n: {"tokens": ["Ada", f"{n}"], "tags": ["B-PER", "O"]}, ["Ada left.", ""]),
        ("chat", lambda n: {"prompt": f"Is it {n}?", "response": "No."}, ["Is it 3?"]),
        ("seq2seq", lambda n: {"input": f"Is it {n}?", "output": "No."}, ["Is it 3?"]),
        (
            "classify",
            lambda n: {"premise": f"It is {n}", "hypothesis": "So", "label": n % 2},
            [("It is 3 now.", "It is so.")],
        ),
    ],
)
def test_every_kind_of_input_can_be_given_as_strings(trained, task, row, inputs):
    data = write_rows("rows.jsonl", map(row, range(20)))
    run = shoestring.finetune(trained, task, data, "2steps", settings={"eval.enabled": False})
    found = shoestring.load(run).predict(inputs)
    rows = [
        {"text": each[0], "pair": each[1]} if isinstance(each, tuple) else each for each in inputs
    ]
    wanted = shoestring.predict(run, Texts(rows))
    assert [each["prediction"] for each in found] == [each["prediction"] for each in wanted]
    assert [each.keys() for each in found] == [each.keys() for each in wanted]


def test_it_needs_its_folder_no_longer(classifier):
    shutil.copytree(classifier.model, "copy")
    model = shoestring.load("copy")
    shutil.rmtree("copy")
    assert model.predict(["soup bread salt"])[0]["prediction"] == "food"
    assert model.embed(["soup"]).shape == (1, 32)


def test_it_writes_nothing_even_where_no_kernels_are_cached(trained, classifier):
    code = (
        "import sys, shoestring\n"
        "writer, reader = map(shoestring.load, sys.argv[1:])\n"
        "writer.generate('Alice', max_tokens=3), writer.embed(['Alice'] * 70)\n"
        "reader.predict(['soup'] * 70)\n"
    )
    Path("empty").mkdir()
    places = dict.fromkeys(["XDG_CACHE_HOME", "TMPDIR"], str(Path("empty").absolute()))
    result = python("-c", code, trained.folder, classifier.folder, **places)
    assert result.returncode == 0, result.stderr
    assert [path for path in Path().rglob("*") if path.is_file()] == []


def test_threads_can_share_it(classifier, trained):
    reader = shoestring.load(classifier)
    writer = shoestring.load(trained)

    def serve(number):
        text = TEXTS[number]
        return (
            reader.predict([text]),
            reader.embed([text]).tolist(),
            writer.generate(text, max_tokens=4, seed=number),
        )

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(serve, range(20))) == list(map(serve, range(20)))


def test_no_texts_give_no_results(classifier):
    model = shoestring.load(classifier)
    assert model.predict([]) == []
    assert model.embed([]).shape == (0, 32)


def test_what_a_model_cannot_do_is_refused(classifier, trained):
    with pytest.raises(InputError, match=r"pass \[text\]"):
        shoestring.load(classifier).predict("soup")
    with pytest.raises(InputError, match="no head that predicts tokens"):
        shoestring.load(classifier).generate("soup")
    with pytest.raises(InputError, match="has not been fine-tuned"):
        shoestring.load(trained).predict(["soup"])
    with pytest.raises(InputError, match="--top-p must be"):
        shoestring.load(trained).generate("Alice", top_p=2)
