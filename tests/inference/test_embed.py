"""`embed`, against sentence-transformers and transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import ALICE, PARAGRAPHS, randomise, tiny_settings, write_rows

import shoestring
from shoestring.hub.folder import save_model
from shoestring.models.init import init_model
from shoestring.tokenizer.train import train_tokenizer

TOKENIZER = train_tokenizer([ALICE[:20_000]], 512)
TEXTS = ["She was late.", "Down", ALICE[2000:2600].strip(), "Héllo, 猫 and the Rabbit", "it was"]


def exported(design="modernbert", folder="model"):
    settings = tiny_settings(**{"model.design": design, "model.feed_forward": 64})
    save_model(Path(folder), randomise(init_model(settings.architecture(512))), TOKENIZER)
    return folder


def ours(model, texts=TEXTS, **settings):
    return shoestring.embed(model, shoestring.Texts(texts), settings=settings)


def theirs(model, texts=TEXTS):
    loaded = SentenceTransformer(model, device="cpu", trust_remote_code=True)
    return loaded.encode(texts, normalize_embeddings=True)


def edit(file, change):
    Path(file).write_text(json.dumps(change(json.loads(Path(file).read_text("utf-8")))), "utf-8")


@pytest.mark.parametrize("design", ["modernbert", "bert", "albert", "crammed-bert"])
def test_sentence_transformers_gives_the_same_vectors_for_our_encoders(design, caplog):
    copy = shoestring.export(exported(design), "copy")
    vectors = ours("model")
    assert "modules" not in caplog.text
    loaded = SentenceTransformer(str(copy), device="cpu", trust_remote_code=True)
    np.testing.assert_allclose(vectors, loaded.encode(TEXTS), atol=1e-4)
    Path("model/modules.json").unlink()  # as earlier releases wrote it
    np.testing.assert_array_equal(ours("model"), vectors)


@pytest.mark.parametrize("design", ["qwen3", "t5"])
def test_other_families_take_the_mean_of_their_first_stack(design):
    model = hf.AutoModel.from_pretrained(exported(design))
    tokenizer, stack = hf.AutoTokenizer.from_pretrained("model"), getattr(model, "encoder", model)
    for text, vector in zip(TEXTS, ours("model"), strict=True):
        ids = tokenizer(text, truncation=True, return_tensors="pt").input_ids
        mean = stack(ids).last_hidden_state[0].mean(dim=0).detach()
        np.testing.assert_allclose(vector, mean / mean.norm(), atol=1e-4)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_published_pipeline_is_followed(include_prompt):
    torch.manual_seed(0)
    modes = modules.Pooling.POOLING_MODES
    steps = [
        modules.Transformer(exported("bert"), max_seq_length=20),
        modules.Pooling(32, modes, include_prompt=include_prompt),
        modules.Normalize(),
        modules.Dense(32 * len(modes), 12),
    ]
    prompts = {"prompts": {"query": "Find:"}, "default_prompt_name": "query"}
    SentenceTransformer(modules=steps, device="cpu", **prompts).save("published")
    np.testing.assert_allclose(ours("published"), theirs("published"), atol=1e-4)


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("modules.json", lambda old: [*old, {"type": "acme.Whiten", "path": "3"}], "acme.Whiten"),
        ("1_Pooling/config.json", lambda old: old | {"pooling_mode": "median"}, "median"),
        ("sentence_bert_config.json", lambda old: old | {"query_length": 8}, "query_length"),
    ],
)
def test_a_step_that_we_lack_is_refused_by_name(file, change, named):
    edit(Path(exported(), file), change)
    with pytest.raises(shoestring.InputError, match=named):
        ours("model")


def test_rows_keep_their_order_and_those_cut_or_empty_are_said(cli, monkeypatch):
    lines = ["She was late.", "", "the Rabbit " * 40, "Down", " ", "it was"]
    Path("lines.txt").write_text("\n".join(lines), "utf-8")
    alone = ours(exported(), lines, **{"eval.batch": 1})
    monkeypatch.setattr("shoestring.inference.embed_files._WINDOW_ROWS", 4)
    result = cli("embed", "model", "lines.txt", "--out", "v.npy", "--json")
    counts = {"rows": 6, "dimensions": 32, "cut": 1, "empty": 2}
    assert result.json == {"out": "v.npy", "index": "v.csv", **counts}
    assert "lines.txt, line 2" in result.err and "lines.txt, line 3" in result.err
    np.testing.assert_allclose(np.load("v.npy"), alone, atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(alone, axis=1), 1, atol=1e-5)
    assert cli("embed", "model", "lines.txt", "--out", "v.npy").status == 2


def test_lines_stay_whole_across_the_pieces_of_a_long_file(monkeypatch):
    monkeypatch.setattr("shoestring.readers.text.LONGEST_DOCUMENT", 4)
    Path("a.txt").write_text("a\nb c d e\n\nf\n", "utf-8")
    model, lines = exported(), shoestring.Texts(["a", "b c d e", "", "f"])
    assert (shoestring.embed(model, "a.txt") == shoestring.embed(model, lines)).all()


def test_a_row_that_is_broken_or_has_two_texts_is_refused():
    model = exported()
    Path("broken.jsonl").write_text('{"text": "a"}\n{"text": \n{"text": "b"}\n', "utf-8")
    with pytest.raises(shoestring.InputError, match=r"broken\.jsonl, line 2"):
        shoestring.embed(model, "broken.jsonl", "v.npy")
    assert not [*Path().glob("*v.npy*")]
    pairs = write_rows("pairs.jsonl", [{"sentence1": "Down", "sentence2": "it was"}])
    with pytest.raises(shoestring.InputError, match=r"data\.text_field"):
        shoestring.embed(model, pairs)
    second = shoestring.embed(model, pairs, settings={"data.text_field": "sentence2"})
    np.testing.assert_array_equal(second, ours(model, ["it was"]))


def test_local_attention_reads_past_the_length_of_pretraining(caplog):
    settings = tiny_settings(**{"model.design": "modernbert", "model.window": 4})
    save_model(Path("model"), randomise(init_model(settings.architecture(512))), TOKENIZER)
    texts = [ALICE[2000:2600] + end for end in ("Alice", "the Queen")]
    vectors = ours("model", texts)
    assert "Cut short" not in caplog.text
    assert not np.allclose(*vectors, atol=1e-4)
    np.testing.assert_allclose(vectors, theirs("model", texts), atol=1e-4)
    np.testing.assert_array_equal(ours("model", texts, **{"data.length": 8192}), vectors)


def test_text_that_the_tokenizer_cannot_spell_is_refused_or_counted(cli):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "it", "was", "late"]
    hf.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained("english")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = hf.BertConfig(vocab_size=len(words), intermediate_size=8, **sizes)
    hf.BertForSequenceClassification(config).save_pretrained("english")
    for command in (shoestring.embed, shoestring.predict):
        with pytest.raises(shoestring.InputError, match="cannot spell half or more of 2 rows"):
            command("english", shoestring.Texts(["อาหารอร่อยมาก", "👎"]))
    Path("a.txt").write_text("it was late\nit was 👍\nit was 👎\n", "utf-8")
    result = cli("embed", "english", "a.txt", "--out", "v.npy", "--json")
    assert result.json["unspelt"] == 2
    assert "2 rows, the first at a.txt, line 2" in result.err


@pytest.mark.parametrize("from_end", [False, True])
def test_a_long_text_is_tokenized_only_as_far_as_it_is_kept(from_end):
    [whole] = TOKENIZER.encode_all([ALICE])
    [enough] = TOKENIZER.encode_enough([ALICE], 100, from_end)
    assert 100 < len(enough) < len(whole) / 10
    kept = slice(-100, None) if from_end else slice(100)
    assert enough[kept] == whole[kept]


@pytest.mark.slow
def test_minilm_agrees_with_its_own_library():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [*TEXTS, *(text.strip() for text in PARAGRAPHS[10:20]), "", ALICE[:3000]]
    np.testing.assert_allclose(ours(name, texts), theirs(name, texts), atol=1e-3)
