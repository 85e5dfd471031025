"""What shoestring wrote is left out of a corpus folder."""

import shutil
from pathlib import Path

import pytest
import torch
from support import (
    PARAGRAPHS,
    TINY,
    flags,
    prepared,
    train_tiny,
    write_rows,
)

import shoestring
from shoestring import InputError
from shoestring.cli import program

SMALL = {"data.vocab_size": 512}


@pytest.fixture(scope="module")
def littered(tmp_path_factory, trained):
    """A folder with two texts, and everything that shoestring writes."""
    folder = tmp_path_factory.mktemp("littered") / "corp"
    shutil.copytree(trained.folder, folder / "deep/run")
    for number, name in enumerate(["a.md", "deep/README.md"]):
        (folder / name).write_text(PARAGRAPHS[number + 5], encoding="utf-8")
    shoestring.export(trained, folder / "export")
    shutil.copytree(folder / "export", folder / "published")
    (folder / "published/README.md").write_text("Its maker's own card.", encoding="utf-8")
    shoestring.export(trained, folder / "gguf", format="gguf")
    shoestring.report(trained, folder / "deep/page.html")
    cache = {"data.cache": str(folder / "cache")}
    shoestring.prepare(shoestring.Texts(PARAGRAPHS), folder / "prepared", settings=SMALL | cache)
    shoestring.calibrate(folder / "prices.json", "10steps", settings=TINY)
    module, batches = torch.nn.Linear(1, 1), [torch.ones(1, 1)]
    list(shoestring.Trainer(module, lambda m, x: m(x).sum(), batches, "2steps", out=folder / "own"))
    rows = [{"text": text, "label": "ab"[n % 2]} for n, text in enumerate(PARAGRAPHS[:40])]
    data = write_rows(str(folder.parent / "rows.jsonl"), rows)
    tuning = {"task": "classify", "data": data, "budget": "2steps", "seeds": 2, "quiet": True}
    shoestring.finetune(trained, out=folder / "suite", **tuning)
    for name in ("said.csv", "said.jsonl"):
        words = ["predict", folder / "suite/classify/seed-0", data, "--out", folder / name]
        assert program.run([*map(str, words)]) == 0
    return folder


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*", "**/*.md", "**/*.*"])
def test_our_own_output_is_not_text(littered, pattern, caplog):
    assert prepared(str(littered / pattern), SMALL)[1] == PARAGRAPHS[5:7]
    assert caplog.text.count("Left out") == 1 and "Skipped" not in caplog.text


def test_our_own_output_is_read_only_as_a_file_named_outright(littered):
    for name in ("export", "export/*.md", "*/*/*/*/*.json"):
        with pytest.raises(InputError, match="own output"):
            prepared(str(littered / name))
    card = littered / "export/README.md"
    assert prepared(card, SMALL)[1] == [card.read_text(encoding="utf-8")]


def test_files_that_only_share_our_names_are_text():
    Path("corp/texts").mkdir(parents=True)
    names = ["comparison.json", "summary.json", "corpus.json", "run.json", f"texts/{'0' * 24}.json"]
    for name in names:
        write_rows(f"corp/{name}", [{"version": 1, "text": name}])
    assert sorted(prepared("corp", SMALL)[1]) == sorted(names)


def test_a_paused_run_on_a_glob_goes_on_beside_other_runs(corpus):
    shutil.copy(corpus, "a.md")
    train_tiny("**/*.md", pause_after="5steps")
    whole = train_tiny("**/*.md", out="other").summary
    assert train_tiny("**/*.md").summary["weights_sha256"] == whole["weights_sha256"]


def test_a_comparison_can_lie_inside_its_corpus(cli, corpus):
    Path("corp").mkdir()
    shutil.copy(corpus, "corp")
    asked = [
        "--budget",
        "3steps",
        "--seeds",
        1,
        "--variant",
        "base",
        "--variant",
        "slow:optimizer.lr=1e-4",
    ]
    result = cli("compare", "corp", "--out", "corp/cmp", *asked, *flags(TINY))
    assert result.status == 0, result.err
    assert prepared("corp/**", SMALL)[1] == [corpus.read_text(encoding="utf-8")]
