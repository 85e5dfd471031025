"""Tiny encoders as others would publish them, and rows to fine-tune them on."""

import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers as hf
from support import write_rows

TOPICS = {
    "food": ["soup", "bread", "salt", "apple", "rice", "cheese"],
    "sport": ["goal", "ball", "team", "race", "coach", "match"],
    "money": ["bank", "loan", "coin", "price", "debt", "cash"],
}
FILLERS = ["the", "a", "of", "and", "was", "very", "query", ":"]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [
    *SPECIAL,
    *FILLERS,
    *"bcdefghijklmnopqrstuvwxyz",
    *(word for words in TOPICS.values() for word in words),
]
CONTEXT = 24
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "pad_token_id": 0,
}
CLASSES = {
    "bert": (hf.BertModel, SIZES),
    "roberta": (hf.RobertaModel, SIZES | {"max_position_embeddings": CONTEXT + 1}),
    "albert": (hf.AlbertModel, SIZES | {"embedding_size": 16}),
    "modernbert": (hf.ModernBertModel, SIZES | {"global_attn_every_n_layers": 1}),
    "distilbert": (
        hf.DistilBertModel,
        {"vocab_size": len(WORDS), "dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4},
    ),
}


def publish(design="bert", folder="theirs", pooling=None, prompt=None):
    """With `pooling`, it is a sentence-transformers model."""
    kind, sizes = CLASSES[design]
    torch.manual_seed(0)
    kind(kind.config_class(**sizes, initializer_range=0.1)).save_pretrained(folder)
    numbers = {word: number for number, word in enumerate(WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(numbers, unk_token="[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    backend.add_special_tokens(SPECIAL)
    backend.save(f"{folder}/tokenizer.json")
    named = {f"{word[1:-1].lower()}_token": word for word in SPECIAL}
    _write(
        f"{folder}/tokenizer_config.json", named | {"tokenizer_class": "PreTrainedTokenizerFast"}
    )
    if pooling:
        paths = {"Transformer": "", "Pooling": "1_Pooling"}
        modules = [
            {"idx": 0, "name": name, "path": path, "type": f"sentence_transformers.models.{name}"}
            for name, path in paths.items()
        ]
        _write(f"{folder}/modules.json", modules)
        mode = {"word_embedding_dimension": 32, "pooling_mode": pooling}
        _write(f"{folder}/1_Pooling/config.json", mode)
    if prompt:
        prompts = {"prompts": {"query": prompt}, "default_prompt_name": "query"}
        _write(f"{folder}/config_sentence_transformers.json", prompts)
    return folder


def _write(path, content):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps(content), encoding="utf-8")


def draw_rows(count, seed=0, shares=(6, 3, 1)):
    """Each text has some words of its topic among fillers."""
    rng = random.Random(seed)
    rows = []
    for label in rng.choices(list(TOPICS), shares, k=count):
        words = rng.choices(TOPICS[label], k=3) + rng.choices(FILLERS[:6], k=rng.randint(3, 9))
        rng.shuffle(words)
        rows.append({"text": " ".join(words), "label": label})
    return rows


def write_topics(name="topics.jsonl", count=120, **options):
    return write_rows(name, draw_rows(count, **options))
