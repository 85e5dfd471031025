from collections import Counter

import numpy as np
import pytest
import torch
from support import ALICE, tiny_settings, train_tiny, write_rows

import shoestring
from shoestring import InputError
from shoestring.events import UpdatePlan
from shoestring.models.init import init_model
from shoestring.models.positions import bucket_of
from shoestring.objectives.base import objective_spec
from shoestring.objectives.causal_lm import CausalLM
from shoestring.objectives.framing import frame_pairs
from shoestring.objectives.masked_lm import MaskedLM
from shoestring.objectives.masking import choose_tokens, hide_tokens
from shoestring.objectives.span_corruption import Spans, corrupt, fitted_spans
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.train import train_tokenizer

TOKENIZER = train_tokenizer([ALICE], 2048)
VOCAB = Vocabulary.of(TOKENIZER)
TEXT = np.array(TOKENIZER.encode(ALICE))


def rows(count, length):
    return TEXT[: count * length].reshape(count, length), np.arange(count)


def test_t5_buckets():
    distances = torch.tensor([-200, -20, -1, 0, 1, 20])
    assert bucket_of(distances, causal=False).tolist() == [15, 10, 1, 0, 17, 26]
    assert bucket_of(distances, causal=True).tolist() == [31, 17, 1, 0, 0, 0]


def test_a_quarter_of_128_tokens_splits_26_3_3():
    changes = {"model.design": "crammed-bert", "data.length": 128, "objective.rate": 0.25}
    settings = tiny_settings(**changes)
    task = MaskedLM(init_model(settings.architecture(2048)), settings, VOCAB, np.ones(2048))
    [batch] = task.collate(rows(8, 127)[0], UpdatePlan(0, 0, 1, 8, 8, 128)).batches
    shown = batch.inputs.flatten()[batch.places].view(8, 32)
    assert (shown == VOCAB.mask).sum(dim=1).tolist() == [26] * 8
    assert (shown == batch.targets.view(8, 32)).sum(dim=1).tolist() == [3] * 8


@pytest.mark.parametrize("masking", ["tokens", "words", "ngrams"])
def test_special_tokens_are_never_chosen_or_drawn(masking):
    text, keys = rows(200, 40)
    text = np.where(np.arange(40) % 5 == 0, VOCAB.end, text)
    chosen = choose_tokens(text, keys, np.full(200, 12), masking, VOCAB)
    assert not chosen[:, ::5].any()
    assert chosen.sum(axis=1).max() == 12 and chosen.sum(axis=1).mean() > 11.5
    hidden = hide_tokens(text, chosen, keys, VOCAB)
    assert (hidden[~chosen] == text[~chosen]).all()
    assert set(hidden[chosen]) & set(TOKENIZER.special_ids) == {VOCAB.mask}


def test_whole_words_are_masked_together():
    words = [" extraordinarily", " the", " Jabberwocky", ",", " naïvely", " a"]
    pieces = [TOKENIZER.encode(word) for word in words * 5]
    owners = np.repeat(np.arange(len(pieces)), [*map(len, pieces)])
    text = np.tile(np.concatenate(pieces), (50, 1))
    for chosen in choose_tokens(text, np.arange(50), np.full(50, 15), "words", VOCAB):
        assert set(owners[chosen]).isdisjoint(owners[~chosen])


def test_runs_of_n_words_come_with_a_chance_of_one_over_n():
    text = np.full((300, 4000), TOKENIZER.encode(" the")[0])
    chosen = choose_tokens(text, np.arange(300), np.full(300, 60), "ngrams", VOCAB)
    edges = np.flatnonzero(np.diff(np.pad(chosen, [(0, 0), (1, 1)]).ravel()))
    lengths = Counter(edges[1::2] - edges[::2])
    shares = [lengths[n] / lengths.total() for n in (1, 2, 3)]
    assert shares == pytest.approx([6 / 11, 3 / 11, 2 / 11], abs=0.025)


def test_pairs_are_consecutive_whole_sentences_swapped_half_of_the_time():
    text, keys = rows(250, 144)
    pairs = frame_pairs(text, keys, 128, VOCAB)
    for ids, [size], [cut], swapped in zip(*pairs, strict=True):
        assert (ids[0], ids[cut - 1], ids[size - 1]) == (VOCAB.start, *[VOCAB.separator] * 2)
        assert set(ids[size:]) <= {VOCAB.pad}
        if swapped >= 0:
            parts = [TOKENIZER.decode(part.tolist()) for part in (ids[:cut], ids[cut:])]
            assert "".join(parts[:: -1 if swapped else 1]) in ALICE
            assert all(VOCAB.ends_sentence[ids[[cut - 2, size - 2]]])
    labels = Counter(pairs.swapped)
    assert labels[0] + labels[1] > 200 and abs(labels[0] - labels[1]) < 45


def test_span_sizes():
    for length, expected in {512: (568, 85, 28, 114), 128: (141, 21, 7, 29)}.items():
        spans = fitted_spans(length, 0.15, 3.0)
        assert (*spans, spans.target_length) == expected


@pytest.mark.parametrize("length", [3, 8, 33, 2048])
def test_input_and_target_rebuild_the_row(length):
    names = {f"<extra_id_{n}>": 9000 - n for n in range(200)}
    vocab = Vocabulary(names | {"</s>": 9001}, 9001, 9002, list)
    spans = fitted_spans(length, 0.15, 3.0)
    text, keys = rows(6, spans.raw)
    for row, source, target in zip(text, *corrupt(text, keys, spans, vocab), strict=True):
        assert len(source) == length and source[-1] == target[-1] == 9001
        assert source[source > 8000][:-1].tolist() == [*names.values()][: spans.number]
        fillings = {
            part[0]: part[1:] for part in np.split(target, np.flatnonzero(target > 8000))[1:]
        }
        rebuilt = [token for held in source for token in fillings.get(held, [held])]
        assert rebuilt == row.tolist()


def test_too_few_sentinels_is_refused(corpus):
    with pytest.raises(InputError, match=r"512 tokens needs 28 sentinels.* has 8.*data\.length"):
        train_tiny(corpus, recipe="t5", settings={"data.length": 512})
    assert Spans.of(1, 0.15, 3.0) == (1, 1, 1)


@pytest.mark.parametrize("recipe", ["encoder", "bert", "albert", "seq2seq"])
def test_rows_with_nothing_to_predict_stay_finite(recipe):
    write_rows("a.jsonl", ["a"] * 60)
    length = 5 if "bert" in recipe else 3
    settings = {"data.length": length, "batch.size": 1, "recovery.policy": "stop"}
    valid = write_rows("b.jsonl", ["b"] * 6)
    run = train_tiny("a.jsonl", "50steps", recipe=recipe, settings=settings, valid=valid)
    summary = run.summary
    assert summary["status"] == "finished" and np.isfinite(summary["valid"]["loss"])


@pytest.mark.parametrize("design", ["qwen3", "t5"])
def test_a_real_end_token_is_a_target(design):
    settings = tiny_settings(**{"model.design": design})
    model = init_model(settings.architecture(2048))
    task, text = (
        objective_spec(settings).module(model, settings, VOCAB, np.ones(2048)),
        rows(1, 33)[0],
    )
    text[0, -2:] = VOCAB.end
    work = task.collate(text, UpdatePlan(0, 0, 1, 1, 1, 32))
    assert work.batches[0].targets[0, -1] == VOCAB.end != VOCAB.pad
    assert task(work.batches[0])["loss"].items == work.batches[0].targets.numel()


def test_validation_masks_are_the_same_for_any_recipe_seed_and_length(corpus, monkeypatch):
    seen, forward = [], MaskedLM.forward

    def watching(self, batch, *more):
        if not self.training:
            seen[-1].update(
                zip(
                    batch.inputs.flatten()[batch.places].tolist(),
                    batch.targets.tolist(),
                    strict=True,
                )
            )
        return forward(self, batch, *more)

    monkeypatch.setattr(MaskedLM, "forward", watching)
    for seed, (recipe, length) in enumerate({"encoder": 32, "albert": 48}.items()):
        seen.append(Counter())
        settings = {"data.length": length, "eval.every": None}
        run = train_tiny(corpus, "2steps", recipe, settings, recipe=recipe, seed=seed)
    assert seen[0] == seen[1] and seen[0].total() > 100
    assert set(run.summary["valid"]) == {
        "examples",
        "loss",
        "accuracy",
        "order_loss",
        "order_accuracy",
    }
    assert shoestring.evaluate(run, corpus) == shoestring.evaluate(run, corpus)


def test_restarts_replace_some_paragraph_ends_in_the_inputs_alone():
    settings = tiny_settings(**{"objective.restart_every": 4, "data.length": 8})
    vocab = Vocabulary({}, 0, 512, lambda: ["", ".\n\n", "\n", *[" a"] * 509])
    objective = CausalLM(init_model(settings.architecture()), settings, vocab, np.ones(512))
    rows = np.array([[1, 3, 1, 3, 2, 3, 3, 3, 1], [3, 3, 3, 3, 1, 3, 3, 1, 3]])
    (batch,) = objective.collate(rows, UpdatePlan(0, 0.9, 1.0, 2, 2, 8)).batches
    assert batch.inputs.tolist() == [[0, 3, 1, 3, 2, 3, 3, 3], [3, 3, 3, 3, 0, 3, 3, 1]]
    assert batch.targets.tolist() == rows[:, 1:].tolist()


@pytest.mark.parametrize("count", [1, 3, 4, 5, 7])
def test_a_row_with_few_targets_still_has_some_random_and_some_kept(count):
    text = np.tile(VOCAB.text_ids[:24], (4000, 1))
    keys = np.arange(len(text))
    chosen = choose_tokens(text, keys, np.full(len(text), count), "tokens", VOCAB)
    hidden = hide_tokens(text, chosen, keys, VOCAB)[chosen]
    assert np.mean(hidden == VOCAB.mask) == pytest.approx(0.8, abs=0.02)
    assert np.mean(hidden == text[chosen]) == pytest.approx(0.1, abs=0.02)
