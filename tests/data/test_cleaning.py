"""Normalising, filtering and deduplication."""

import random

import numpy as np
import pytest
import tokenizers
from support import ALICE, prepared, train_tiny, write_rows
from transformers import AutoTokenizer

from shoestring import InputError


def test_the_default_changes_no_text():
    documents = ["Café  ÜBER ``µg''\n", "Café  ÜBER ``µg''\n", ALICE[:500] * 2]
    report, kept = prepared(documents)
    assert (kept, report["dropped"]) == (documents, {})


@pytest.mark.parametrize(
    ("mode", "expected"), [("ascii", 'cafe uber "5g"'), ("nfkc", 'café über "5μg"')]
)
def test_normalising_happens_in_the_exported_tokenizer(corpus, mode, expected):
    run = train_tiny(corpus, "2steps", settings={"clean.normalise": mode})
    exported = AutoTokenizer.from_pretrained(run.model)
    assert exported.decode(exported("Café  ÜBER ``5µg''").input_ids) == expected


def test_deletions_are_named(caplog):
    prepared(["5 µg of café"], {"clean.normalise": "ascii"})
    assert "such as µ." in caplog.text


def test_the_filter_passes_24_tokens_in_100_characters_and_fails_25():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "a": 1}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.save("words.json")
    documents = [("a " * count).ljust(100) for count in (24, 25)]
    report, _ = prepared(
        documents, {"data.tokenizer": "words.json", "clean.max_tokens_per_character": 0.25}
    )
    assert (report["tokens"], report["dropped"]) == (24, {"filtered": 1})


def test_the_filter_drops_noise():
    prose = [ALICE[start : start + 2000] for start in range(0, 100_000, 2000)]
    noise = random.Random(0).randbytes(1000).hex()
    assert prepared([*prose, noise], {"clean.max_tokens_per_character": 0.4})[1] == prose
    with pytest.raises(InputError, match="drops every document"):
        prepared(prose, {"clean.max_tokens_per_character": 0.01})


def test_duplicates_keep_their_first_copy():
    report, kept = prepared(["b b", "a a", "b b", "c c", "a a"], {"clean.duplicates": True})
    assert (kept, report["dropped"]) == (["b b", "a a", "c c"], {"duplicate": 2})


def without_repeats(documents, shortest):
    """By the definition: drop each character that lies wholly within passages seen before."""
    seen = set()
    for document in documents:
        text = document.encode()
        cut = np.zeros(len(text), dtype=bool)
        for start in range(len(text) - shortest + 1):
            cut[start : start + shortest] |= text[start : start + shortest] in seen
            seen.add(text[start : start + shortest])
        ends = np.cumsum([len(character.encode()) for character in document])
        starts = [0, *ends]
        yield "".join(
            c for c, a, b in zip(document, starts, ends, strict=False) if not cut[a:b].all()
        )


@pytest.mark.parametrize("seed", range(12))
def test_repeats_are_cut_as_the_definition_says(seed, monkeypatch):
    monkeypatch.setattr("shoestring.data.dedup._CHUNK", 1000)
    monkeypatch.setattr("shoestring.data.dedup._BUCKET_BYTES", 3000)
    rng = random.Random(seed)
    shortest = rng.choice([48, 75, 75, 200])

    def noise(size):
        return "".join(rng.choices("abcdefghij éè猫猴", k=size))

    planted = [noise(size) for size in (20, 45, 55, 70, 150, 900)] + ["=" * 300, "la di " * 60]
    documents = [
        "".join(
            rng.choice([noise(rng.randint(5, 200)), noise(9) + rng.choice(planted)])
            for _ in range(4)
        )
        for _ in range(30)
    ]
    documents.append(documents[3])
    expected = "\n".join(text for text in without_repeats(documents, shortest) if text.strip())
    report, kept = prepared(documents, {"clean.repeats": shortest})
    assert report["dropped"]["repeated_bytes"] == len("".join(documents).encode()) - report["bytes"]
    # A copy is compared with the first and the previous one. What it shares by chance with
    # another copy, a character or two at its edges, may stay. Nothing new may go.
    remaining = iter("\n".join(kept))
    assert all(character in remaining for character in expected)
    assert len("\n".join(kept)) - len(expected) <= 0.005 * len(expected)


def test_74_bytes_stay_and_75_go():
    first, second = ALICE[1000:1400].encode("ascii", "ignore").decode().partition(" and ")[::2]
    passage = (first + second)[:75]
    kept = prepared([passage, f"<{passage[:74]}>", f"({passage})"], {"clean.repeats": 75})[1]
    assert kept == [passage, f"<{passage[:74]}>", "()"]


def test_the_report_says_how_much_validation_text_is_in_training(caplog):
    write_rows("train.jsonl", [ALICE[:50_000], "A short row."])
    for valid, share in [
        ([ALICE[60_000:70_000]], 0),
        ([ALICE[47_500:57_500]], 0.25),
        (["A short row.", "Another one."], 0.5),
    ]:
        report, _ = prepared("train.jsonl", valid=write_rows("valid.jsonl", valid))
        assert report["valid_overlap"] == pytest.approx(share, abs=0.01)
    assert "50.0% of the held-out text" in caplog.text
