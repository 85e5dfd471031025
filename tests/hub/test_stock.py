"""Models that run in the classes of transformers, with and without LoRA."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from support import ALICE, assert_same_logits, metrics, python, stock_model, write_rows
from tokenizers.processors import TemplateProcessing

import shoestring
from shoestring import InputError
from shoestring.store.load_model import latest_model, open_model
from shoestring.store.run_folder import RunFolder
from shoestring.tokenizer.train import train_tokenizer

pytestmark = pytest.mark.usefixtures("scoring_copies")

IDS = {"vocab_size": 576, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 0}
SIZES = IDS | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
SHARED = SIZES | {"num_key_value_heads": 2}
ARCHITECTURES = {
    "GPTNeoXForCausalLM": SIZES,
    "Gemma2ForCausalLM": SHARED | {"head_dim": 8, "final_logit_softcapping": 0.5},
    "MixtralForCausalLM": SHARED | {"num_local_experts": 4, "output_router_logits": True},
    "OPTForCausalLM": SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 16, "layerdrop": 0.3},
    "MambaForCausalLM": IDS | {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
    "DistilBertForMaskedLM": SIZES | {"hidden_dim": 48, "dropout": 0.2},
    "DebertaV2ForMaskedLM": SIZES | {"pooler_hidden_size": 32, "relative_attention": True},
    "MPNetForMaskedLM": SIZES,
    "BartForConditionalGeneration": IDS
    | {"d_model": 32, "max_position_embeddings": 64, "decoder_start_token_id": 0}
    | {
        f"{side}_{key}": 2
        for side in ("encoder", "decoder")
        for key in ("layers", "attention_heads")
    }
    | {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48},
}
SMALL = {"device": "cpu", "precision": "fp32", "batch.size": 4, "eval.every": None}
SHORT = SMALL | {"data.length": 32, "eval.max_examples": 4}
LORA = {"lora.rank": 4}
LABELLED = [{"text": f"{a} was {b}", "label": b} for a in "abcdefgh" for b in ("good", "bad")]
TOKENIZER = train_tokenizer([ALICE[:9000]], 512).backend.to_str()


def publish(name, folder="theirs", config=None):
    """A tiny random model with a tokenizer, as others save them."""
    kind = getattr(hf, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**(config or ARCHITECTURES[name]))).eval()
    model.save_pretrained(folder)
    stored = TOKENIZER.replace("<extra_id_", "<spare_") if "Bart" in name else TOKENIZER
    backend = hf.tokenization_utils_tokenizers.TokenizerFast.from_str(stored)
    if "Causal" not in name:  # with the doubled separator of RoBERTa
        ends = [("[SEP]", 3), ("<|endoftext|>", 0)]
        end = "<|endoftext|>" if "Bart" in name else "[SEP]"
        start = "[SEP]" if "Bart" in name else "<|endoftext|>"
        single = f"{start} $A {end}"
        backend.post_processor = TemplateProcessing(single, f"{single} {end} $B {end}", ends)
    tokens = {"eos_token": "<|endoftext|>", "pad_token": "<pad>", "mask_token": "[MASK]"}
    hf.PreTrainedTokenizerFast(tokenizer_object=backend, **tokens).save_pretrained(folder)
    return model


def train(corpus, out, settings=None, **more):
    settings = SHORT | (settings or {})
    return shoestring.train(
        corpus, "4steps", from_model="theirs", out=out, settings=settings, quiet=True, **more
    )


def tune(task, rows, budget="4steps", settings=None, out="tuned", model="theirs", **more):
    data, valid = write_rows("train.jsonl", rows), write_rows("valid.jsonl", rows)
    more |= {"valid": valid, "settings": SMALL | (settings or {}), "quiet": True}
    return shoestring.finetune(model, task, data, budget, out=out, **more)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_trains_resumes_bit_for_bit_and_exports_with_equal_logits(name, corpus):
    theirs = publish(name)
    assert_same_logits(open_model("theirs")[0], theirs)
    whole = train(corpus, "whole", {"checkpoint.keep": 2})
    assert whole.summary["implementation"] == "transformers"
    assert whole.summary["parameters"] == theirs.num_parameters()
    train(corpus, "parts", pause_after="2steps")
    shutil.rmtree("theirs")
    resumed = shoestring.train(out="parts", quiet=True)
    assert resumed.summary["weights_sha256"] == whole.summary["weights_sha256"]
    ours = latest_model(RunFolder(whole.folder))[0]
    exported = stock_model(shoestring.export(whole, "again"), ours.config.family)
    assert type(exported) is type(theirs)
    assert not torch.equal(ours.table, theirs.get_input_embeddings().weight)
    assert_same_logits(ours, exported)
    before, after = theirs.config.to_dict(), exported.config.to_dict()
    assert {key for key in before if before[key] != after[key]} <= {"_name_or_path", "dtype"}


@pytest.mark.parametrize("name", ["Gemma2ForCausalLM", "MambaForCausalLM", "OPTForCausalLM"])
def test_a_decoder_scores_and_writes_as_in_transformers(name):
    theirs, text = publish(name), "Alice was beginning to get very tired"
    tokenizer = hf.AutoTokenizer.from_pretrained("theirs")
    ids = torch.tensor([[0, *tokenizer(text).input_ids]])
    found = shoestring.evaluate("theirs", write_rows("a.jsonl", [text]), per_token=True)["tokens"]
    mean = sum(each["loss"] for each in found) / len(found)
    logits = theirs(ids).logits[0, :-1]
    assert mean == pytest.approx(torch.nn.functional.cross_entropy(logits, ids[0, 1:]).item(), 1e-4)
    banned = [*range(1, 12), *range(512, 576)]
    greedy = theirs.generate(ids[:, 1:], max_new_tokens=6, do_sample=False, suppress_tokens=banned)
    expected = tokenizer.decode(greedy[0], skip_special_tokens=True)
    assert shoestring.generate("theirs", text, max_tokens=6, temperature=0) == expected
    assert shoestring.generate("theirs", text, max_tokens=80).startswith(text)  # past its context


@pytest.mark.parametrize("lora", [{}, LORA], ids=["whole", "lora"])
@pytest.mark.parametrize(
    "name", ["GPTNeoXForCausalLM", "DebertaV2ForMaskedLM", "BartForConditionalGeneration"]
)
def test_a_classifier_of_pairs_gives_the_stock_pipelines_answers(name, lora):
    publish(name)
    rows = [row | {"pair": "and so on"[: 3 + n % 5].strip()} for n, row in enumerate(LABELLED)]
    run = tune("classify", rows, settings=lora)
    pipeline = hf.pipeline("text-classification", str(run.model))
    theirs = pipeline([{"text": row["text"], "text_pair": row["pair"]} for row in rows])
    ours = shoestring.predict(run, "valid.jsonl")
    assert [row["prediction"] for row in ours] == [each["label"] for each in theirs]
    assert [row["confidence"] for row in ours] == pytest.approx([x["score"] for x in theirs], 1e-4)
    assert shoestring.evaluate(run, "valid.jsonl")["loss"] == pytest.approx(
        run.summary["valid"]["loss"], rel=1e-4
    )


@pytest.mark.parametrize("lora", [{}, LORA], ids=["whole", "lora"])
@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("tag", "DistilBertForMaskedLM"),
        ("embed", "MPNetForMaskedLM"),
        ("regress", "Gemma2ForCausalLM"),
        ("multilabel", "DistilBertForMaskedLM"),
        ("seq2seq", "BartForConditionalGeneration"),
        ("seq2seq", "MixtralForCausalLM"),
    ],
)
def test_every_kind_of_task_learns_and_scores_as_in_training(task, name, lora):
    publish(name)
    settings = lora | {"optimizer.lr": 3e-3, "checkpoint.export_best": False, "task.max_answer": 6}
    settings["task.probe"] = False  # which would leave nothing to learn
    run = tune(task, shoestring.tasks.base.task_spec(task).examples * 4, "12steps", settings)
    losses = [line["loss"] for line in metrics(run.folder)]
    assert sum(losses[-4:]) < sum(losses[:4])
    scores = shoestring.evaluate(run, "valid.jsonl", settings={"task.max_answer": 6})
    assert scores["loss"] == pytest.approx(run.summary["valid"]["loss"], rel=1e-3)
    assert len(shoestring.predict(run, "valid.jsonl", settings={"task.max_answer": 6})) >= 8


def test_an_encoder_fills_masks_and_embeds_as_in_transformers():
    theirs, text = publish("DistilBertForMaskedLM"), "Alice was [MASK] tired"
    inputs = hf.AutoTokenizer.from_pretrained("theirs")("Alice was tired", return_tensors="pt")
    mean = theirs.distilbert(**inputs)[0][0].mean(dim=0).detach()
    [vector] = shoestring.embed("theirs", shoestring.Texts(["Alice was tired"]))
    torch.testing.assert_close(torch.tensor(vector), mean / mean.norm())
    assert "[MASK]" not in shoestring.generate("theirs", text)


def test_a_classifier_keeps_its_head_and_labels_only_for_those_labels():
    labels = {"id2label": {0: "GOOD", 1: "BAD"}}
    config = ARCHITECTURES["DistilBertForMaskedLM"] | labels
    theirs = publish("DistilBertForSequenceClassification", config=config)
    others = [row | {"label": row["label"] + "ish"} for row in LABELLED]
    for rows, is_kept in ((LABELLED, True), (others, False)):
        run = tune("classify", rows, "1steps", {"optimizer.lr": 0}, out=str(is_kept))
        again = type(theirs).from_pretrained(run.model)
        assert (again.config.id2label == labels["id2label"]) == is_kept
        assert torch.equal(again.classifier.weight, theirs.classifier.weight) == is_kept
        assert ("before" in run.summary["baselines"]) == is_kept
        assert again.config.dropout == (0.2 if is_kept else 0)  # a new head starts as a probe


def test_a_router_is_balanced_if_its_configuration_says_so(corpus):
    def norm(weight):
        config = ARCHITECTURES["MixtralForCausalLM"] | {"router_aux_loss_coef": weight}
        publish("MixtralForCausalLM", config=config)
        first = metrics(train(corpus, str(weight)).folder)[0]
        return first["loss"], first["gradient_norm"]

    (plain_loss, plain), (balanced_loss, balanced) = norm(0.0), norm(100.0)
    assert plain_loss == pytest.approx(balanced_loss) and balanced > 2 * plain


def test_lora_saves_only_adapters_and_exports_them_merged_and_for_peft(corpus):
    theirs = publish("GPTNeoXForCausalLM")
    whole = train(corpus, "whole", LORA | {"optimizer.lr": 0.02, "checkpoint.keep": 2})
    train(corpus, "parts", LORA | {"optimizer.lr": 0.02}, pause_after="2steps")
    for file in Path("parts/checkpoints").glob("*/state.json"):
        names = json.loads(file.read_bytes())["updater"]["weights"]
        assert names and all("lora_" in name for name in names)
    shoestring.generate("parts", "Alice", max_tokens=2)
    assert (
        shoestring.train(out="parts").summary["weights_sha256"] == whole.summary["weights_sha256"]
    )
    assert whole.summary["parameters"] == theirs.num_parameters()
    folder, ours = shoestring.export(whole, "again"), latest_model(RunFolder(whole.folder))[0]
    with pytest.raises(AssertionError):
        assert_same_logits(ours, theirs)
    assert_same_logits(ours, stock_model(folder, "decoder"))
    assert_same_logits(ours, peft.PeftModel.from_pretrained(theirs, folder / "adapter"))
    assert not [f for f in folder.rglob("*.*") if str(Path.cwd()).encode() in f.read_bytes()]


def test_a_classifiers_adapter_holds_its_head():
    publish("DistilBertForMaskedLM")
    run, ids = tune("classify", LABELLED, settings=LORA), torch.tensor([[0, 40, 50, 3]])
    base, merged = map(hf.AutoModelForSequenceClassification.from_pretrained, ("theirs", run.model))
    adapted = peft.PeftModel.from_pretrained(base, run.model / "adapter")
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits)


def test_adapters_refuse_another_base(corpus):
    publish("GPTNeoXForCausalLM")
    train(corpus, "run", LORA, pause_after="2steps")
    publish("GPTNeoXForCausalLM", config=SIZES | {"initializer_range": 0.1})
    for use in (lambda: shoestring.train(out="run"), lambda: shoestring.generate("run")):
        with pytest.raises(InputError, match=r"belong to .*theirs, which has changed"):
            use()


def test_our_own_model_takes_lora_and_either_implementation(trained, corpus):
    assert trained.summary["implementation"] == "shoestring"
    stock = {"model.implementation": "transformers"}
    ours, theirs = (shoestring.evaluate(trained, corpus, settings=s)["loss"] for s in ({}, stock))
    assert ours == pytest.approx(theirs, rel=1e-5)
    run = tune("classify", LABELLED, settings=LORA, model=trained)
    assert open_model(str(run.folder))[0].implementation == "shoestring"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora.rank": 2, "lora.targets": "q_proj"}, "no layer 'q_proj'. It has dense, "),
        ({"depth.policy": "drop"}, "depth.policy needs shoestring's own layers"),
    ],
)
def test_a_setting_that_the_model_cannot_obey_is_refused(corpus, settings, message):
    publish("GPTNeoXForCausalLM")
    with pytest.raises(InputError, match=message):
        train(corpus, "run", settings)


def test_what_transformers_lacks_is_refused(corpus):
    publish("MambaForCausalLM")
    with pytest.raises(InputError, match="no AutoModelForSequenceClassification for those"):
        tune("classify", LABELLED)
    hf.ViTConfig().save_pretrained("theirs")
    with pytest.raises(InputError, match="'vit' model, which transformers does not have as a"):
        shoestring.generate("theirs")
    with pytest.raises(InputError, match=r"lora\.rank is for a trained model"):
        shoestring.plan(corpus, "1steps", settings=LORA)


def test_a_model_too_large_is_refused_from_its_configuration_with_the_remedy(corpus, monkeypatch):
    """There are no weights to load. 6.7B parameters take 27 GB, and four times that to train."""
    hf.LlamaConfig().save_pretrained("theirs")
    monkeypatch.setattr("shoestring.planning.published.host_memory", lambda: 40e9)
    with pytest.raises(InputError, match=r"at least 107\.8 GB.* lora\.rank=8 it needs 27\.0 GB"):
        tune("classify", LABELLED)
    monkeypatch.setattr("shoestring.store.load_model.host_memory", lambda: 20e9)
    with pytest.raises(InputError, match=r"takes 27\.0 GB in float32"):
        shoestring.generate("theirs")


def test_plan_shows_the_memory_that_lora_saves(corpus):
    publish("GPTNeoXForCausalLM")
    tiny = {"data.length": 4, "batch.size": 1}
    whole, lora = (
        shoestring.plan(corpus, "9steps", from_model="theirs", settings=tiny | more)
        for more in ({}, LORA)
    )
    process = 1e9
    assert lora.memory_bytes - process < 0.5 * (whole.memory_bytes - process)
    assert "LoRA of rank 4, through the classes of transformers, in about" in str(lora)


OWN_CODE = """
from pathlib import Path
from transformers import OPTConfig, OPTForCausalLM
Path({mark!r}).touch()
class OwnConfig(OPTConfig):
    model_type = "own"
class OwnModel(OPTForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_asked(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    publish("OPTForCausalLM")
    mark, config = tmp_path / "ran", Path("theirs/config.json")
    Path("theirs/own.py").write_text(OWN_CODE.format(mark=str(mark)), "utf-8")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    fields = json.loads(config.read_bytes()) | {"model_type": "own", "auto_map": classes}
    config.write_text(json.dumps(fields), "utf-8")
    with pytest.raises(InputError, match=r"model\.trust_remote_code=true"):
        shoestring.generate("theirs")
    shoestring.export("theirs", "copy")
    assert not mark.exists()
    trust = {"model.trust_remote_code": True}
    train(corpus, "run", trust, pause_after="2steps")
    assert mark.exists()
    with pytest.raises(InputError, match=r"model\.trust_remote_code=true"):
        shoestring.generate("run")
    run = shoestring.train(out="run", quiet=True)
    assert shoestring.generate(shoestring.export(run, "out"), "A", max_tokens=2, settings=trust)


ON_TWO = """
import json, sys, shoestring
for name, more in json.loads(sys.argv[2]):
    out = f"two-{name}-{len(more)}"
    shoestring.train(sys.argv[1], "4steps", from_model=name, out=out, quiet=True, settings=more)
"""


def test_two_processes_give_the_result_of_one(corpus):
    Path("both.py").write_text(ON_TWO, "utf-8")
    plain, jobs = SHORT | {"batch.micro": 2}, []
    for name, config in ARCHITECTURES.items():
        still = {
            key: 0.0
            for key in hf.AutoConfig.for_model(publish(name, name).config.model_type).to_dict()
            if "drop" in key
        }
        publish(name, name, config | still)
        jobs.append((name, plain))
    sharded = plain | {"parallel.strategy": "fsdp"}
    jobs += [(name, more) for name in ["Gemma2ForCausalLM"] for more in (sharded, sharded | LORA)]
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    done = python(*launch, "both.py", corpus, json.dumps(jobs))
    assert done.returncode == 0, done.stderr
    for name, more in jobs:
        one = shoestring.train(corpus, "4steps", from_model=name, settings=more, quiet=True)
        two = RunFolder(Path(f"two-{name}-{len(more)}")).read_summary()
        assert two["valid"]["loss"] == pytest.approx(one.summary["valid"]["loss"], rel=1e-5), name
