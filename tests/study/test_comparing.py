import csv
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from support import ALICE, TINY, flags, train_tiny, write_rows

import shoestring
from shoestring import InputError
from shoestring.settings.keys import as_flat
from shoestring.store.run_folder import RunFolder
from shoestring.study.statistics import catch_up, judge

HOSTILE = "=<script>alert(1)</script>"
VARIANTS = {"base": {}, HOSTILE: {}, "crippled": {"optimizer.lr": 1e-5}}


@pytest.fixture(scope="module")
def compared(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("compared") / "out"
    settings = TINY | {"log.samples": "50%", "log.prompt": "<b>", "log.share_samples": True}
    return out, shoestring.compare(
        corpus, ["8steps", "24steps"], out=out, variants=VARIANTS, settings=settings, quiet=True
    )


def test_an_equal_variant_is_undecided_and_a_crippled_one_worse(compared):
    out, summary = compared
    assert (summary["metric"], summary["tuning"]) == ("bits_per_byte", "untuned")
    assert [row["verdict"] for row in summary["variants"]] == ["baseline", "undecided", "worse"]
    _, same, crippled = summary["variants"]
    assert same["catch_up"]["factor"] == pytest.approx(1) and crippled["catch_up"]["factor"] < 0.33
    table = list(csv.DictReader((out / "report.csv").read_text("utf-8-sig").splitlines()))
    assert [row["variant"] for row in table] == ["base", f"'{HOSTILE}", "crippled"] * 2


def test_the_interval_is_scipys():
    first, second = [1.0, 1.2, 1.1, 1.4], [0.9, 1.15, 1.02, 1.28]
    expected = stats.ttest_rel(second, first).confidence_interval(1 - 0.04 / 3)
    assert judge(first, second, claims=3)["interval"] == pytest.approx(list(expected))
    assert judge(first, second, 1)["verdict"] == "better"
    assert judge(first, second, 1, higher_is_better=True)["verdict"] == "worse"
    assert judge(first, [None] * 4, 1)["verdict"] == "worse"
    assert catch_up([1, 4], [2.0, 1.8], 1, 1.9) == {
        "factor": pytest.approx(2),
        "extrapolated": False,
    }


def test_without_a_true_difference_at_most_5_percent_claim_one():
    rng, claims = np.random.default_rng(0), 0
    for _ in range(2000):
        first, *others = (rng.normal(size=3) + 0.3 * rng.normal(size=(6, 3))).tolist()
        claims += any(judge(first, other, claims=5)["verdict"] != "undecided" for other in others)
    assert 40 < claims <= 100


def test_jobs_share_a_search_and_the_runs_after_it(cli, corpus):
    Path("v.yaml").write_text("base:\nslow: {optimizer: {lr: 0.001}}\n", encoding="utf-8")
    words = [
        "compare",
        corpus,
        "--budget",
        "6steps",
        "--seeds",
        2,
        "--search",
        3,
        "--variants",
        "v.yaml",
        "--out",
        "c",
        "--json",
        *flags(TINY),
    ]
    results = [cli(*words, "--part", part) for part in ("1/2", "2/2", "1/2", "2/2")]
    assert [result.status for result in results] == [75, 75, 75, 0]
    assert "Forecast: 5 runs" in results[0].err
    slow = results[-1].json["variants"][1]
    assert results[-1].json["tuning"] == "tuned"
    assert (slow["lr"], slow["lr_at_edge"]) == (0.002 * 2**5, True)  # five past the first three
    assert cli(*words).json == results[-1].json
    final, search = (
        RunFolder(Path("c/runs/6steps/2-slow", n)).read_settings() for n in ("seed-1", "search-0")
    )
    assert (final.eval.part, search.eval.part, search.seed) == ("even", "odd", 1000)
    kept = sorted(path.relative_to("c/runs/6steps") for path in Path("c").rglob("*.safetensors"))
    assert [path.parts[1:3] for path in kept] == [("seed-0", "model"), ("seed-1", "model")] * 2
    assert "seeds" in cli(*words, "--seeds", 1).json["error"]


def test_a_search_and_the_verdict_score_different_text(corpus):
    arguments = {"variants": ["a:", "b:"], "seeds": 1, "settings": TINY, "quiet": True}
    shoestring.compare(corpus, "1steps", out="whole", **arguments)
    shoestring.compare(corpus, "1steps", out="halves", search=2, **arguments)
    whole, searched, judged = (
        RunFolder(Path(folder, "runs/1steps/1-a", leaf)).read_summary()["valid"]["examples"]
        for folder, leaf in [("whole", "seed-0"), ("halves", "search-0"), ("halves", "seed-0")]
    )
    assert searched > 0 and judged > 0 and searched + judged == whole


@pytest.mark.parametrize("setting", ["data.length=16", "data.vocab_size=400"])
def test_a_search_that_would_leave_variants_different_text_is_refused(corpus, setting):
    variants = ["a:", f"b:{setting}"]
    with pytest.raises(InputError, match="--search needs one tokenizer and length"):
        shoestring.compare(corpus, "2steps", out="c", variants=variants, search=2, settings=TINY)


def test_another_optimizer_changes_only_its_own_settings_and_the_verdict_names_them(cli, corpus):
    variants = ["base:", "lion:optimizer.name=lion", "own:optimizer.name=lion schedule.warmup=auto"]
    words = [word for variant in variants for word in ("--variant", variant)]
    said = cli("compare", corpus, "--budget=4steps", "--seeds=1", "--out=c", *words, *flags(TINY))
    base, lion, own = (
        as_flat(RunFolder(path).read_settings()) for path in sorted(Path("c").glob("runs/*/*/*"))
    )
    changed = [key for key in base if base[key] != lion[key]]
    assert not base["checkpoint.export_best"]
    assert all(key.startswith("optimizer.") for key in changed)
    assert lion["optimizer.tables"] == base["optimizer.tables"] == "rows"
    for scale in ("optimizer.embedding_scale", "optimizer.head_scale"):
        rates = [each[scale] * each["optimizer.lr"] for each in (base, lion)]
        assert rates[1] == pytest.approx(rates[0], rel=0.01)
    changed.remove("optimizer.name")
    assert changed and all(f"{key}={lion[key]}" in said.out for key in changed)
    assert own["schedule.warmup"] > base["schedule.warmup"]


def test_variants_get_the_baselines_size_and_can_be_judged_by_a_task(corpus):
    write_rows("a.jsonl", [{"text": ALICE[n * 40 :][:40], "label": n % 2} for n in range(40)])
    variants = ["base:model.width=24", "other:recipe=crammed-bert"]
    summary = shoestring.compare(
        corpus,
        "3steps",
        out="c",
        variants=variants,
        seeds=1,
        recipe="encoder",
        task="classify",
        data="a.jsonl",
        task_budget="2steps",
        quiet=True,
    )
    tuned = shoestring.train(out="c/runs/3steps/2-other/seed-0-tuned")
    assert summary["variants"][1]["mean"] == tuned.summary["valid"][summary["metric"]]
    assert tuned.settings.task.folds == 1 and not [*Path("c").rglob("checkpoints")]
    assert (tuned.settings.model.design, tuned.settings.model.width) == ("crammed-bert", 24)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.vocab_size=400", "tokenizer"),
        ("eval.rate=0.3", "mask rate"),
        ("data.holdout=0.2", "validation text"),
        ("recipe=gpt", "family"),
        ("checkpoint.export_best=true", "scored on the same text"),
        ("schedule.plateau=2", "scored on the same text"),
        ("budget=9steps", "all must share"),
    ],
)
def test_losses_that_mean_different_things_are_refused(corpus, setting, message):
    with pytest.raises(InputError, match=message):
        shoestring.compare(
            corpus,
            "2steps",
            out="c",
            variants=["a:", f"b:{setting}"],
            recipe="encoder",
            settings=TINY,
        )
    assert not Path("c").exists()


def test_the_page_needs_nothing_else_and_keeps_text_as_text(compared, corpus):
    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            assert dict(attributes).get("src", "data:").startswith("data:")

    paused = train_tiny(corpus, pause_after="3steps")
    page, tags = shoestring.report([compared[0], paused], "all.html").read_text("utf-8"), []
    Reader().feed(page)
    Path("mine.csv").write_text("text,label", encoding="utf-8")
    with pytest.raises(InputError, match=r"would replace mine\.csv"):
        shoestring.report(paused, "mine.html")
    assert shoestring.report(paused, "all.html").stat().st_size < len(page)
    assert tags.count("img") == 10 and not {"script", "b", "link", "a"} & set(tags)
    assert all(
        part in page for part in ("&lt;script&gt;", "&lt;b&gt;", "optimizer.lr", "interrupted")
    )


def test_a_report_replaces_only_the_table_that_it_wrote(trained, compared):
    table = Path("results.csv")
    table.write_text(mine := "run,budget,notes\nfirst,1h,mine\n", "utf-8")
    with pytest.raises(InputError, match=r"would replace results\.csv"):
        shoestring.report(trained, "results.html")
    assert table.read_text("utf-8") == mine and not Path("results.html").exists()
    table.unlink()
    shoestring.report(trained, "results.html")
    shoestring.report(compared[0], "results.html")
    assert "crippled" in table.read_text("utf-8")
    table.write_bytes(edited := table.read_bytes() + b"a row of my own\n")
    with pytest.raises(InputError, match=r"would replace results\.csv"):
        shoestring.report(compared[0], "results.html")
    assert table.read_bytes() == edited


def test_a_report_quotes_samples_only_if_they_may_be_shared(trained, compared):
    assert trained.summary["sample"]
    assert "<pre>" not in shoestring.report(trained, "page.html").read_text("utf-8")
    assert "<pre>" in (compared[0] / "report.html").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.parametrize(("width", "columns"), [(1300, 3), (360, 1)])
def test_in_a_browser(compared, width, columns):
    shutil.copy(compared[0] / "report.html", ".")
    Path("frame.html").write_text(
        f"""<iframe src="report.html" width={width} height=900></iframe><script>onload = () => {{
        const page = frames[0].document, images = [...page.images], root = page.documentElement;
        document.title = [root.scrollWidth - root.clientWidth,
            images.filter(i => i.naturalWidth).length,
            new Set(images.map(i => i.x)).size] }}</script>""",
        encoding="utf-8",
    )
    options = (
        "--headless --no-sandbox --disable-background-networking --allow-file-access-from-files"
    )
    command = [
        "chromium",
        *options.split(),
        "--user-data-dir=profile",
        "--dump-dom",
        Path("frame.html").absolute().as_uri(),
    ]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=100).stdout
    assert re.search("<title>(.*?)<", shown)[1] == f"0,9,{columns}"
