"""The Hugging Face Trainer on a BERT or a T5, with the tokens of a prepared corpus.

    trainer_denoisers.py PREPARED_FOLDER encoder|seq2seq OUT_FOLDER --seconds 120

Score OUT_FOLDER with `shoestring evaluate`, whose masks are the same for every model.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from timed_trainer import train, with_choices

from shoestring.data.token_store import TokenStore
from shoestring.hub.tokenizer import write_tokenizer
from shoestring.objectives.span_corruption import corrupt, fitted_spans
from shoestring.settings.keys import build
from shoestring.tokenizer.special_tokens import Vocabulary

SUITED = {
    "encoder": {
        "design": "modernbert",
        "width": 64,
        "layers": 2,
        "length": 32,
        "batch": 32,
        "lr": 3e-3,
        "rate": 0.3,
    },
    "seq2seq": {"design": "t5", "width": 64, "layers": 1, "batch": 8, "lr": 1e-2, "rate": 0.15},
}


def encoder(args: argparse.Namespace, ids: dict, tokens: np.ndarray, vocab: Vocabulary):
    sizes = {
        "vocab_size": len(vocab.is_text),
        "hidden_size": args.width,
        "num_hidden_layers": args.layers,
        "num_attention_heads": args.width // 32,
        "max_position_embeddings": args.length,
    }
    if args.design == "bert":
        plain = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = hf.BertConfig(**sizes, **ids, **plain, intermediate_size=4 * args.width)
    else:
        config = hf.ModernBertConfig(
            **sizes,
            **{"cls_token_id": vocab.start, "sep_token_id": vocab.separator} | ids,
            intermediate_size=2 * args.width,
            global_attn_every_n_layers=1,
            sparse_prediction=True,  # the head runs only at the masks
        )
    text = rows_of(tokens, args.length - 2)
    rows = np.pad(text, [(0, 0), (1, 1)], constant_values=(vocab.start, vocab.separator))
    tokenizer = hf.AutoTokenizer.from_pretrained(args.out)
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm_probability=args.rate)
    return hf.AutoModelForMaskedLM.from_config(config), torch.from_numpy(rows), collator.torch_call


def seq2seq(args: argparse.Namespace, ids: dict, tokens: np.ndarray, vocab: Vocabulary):
    """transformers has no collator for spans, so this borrows ours."""
    config = hf.T5Config(
        vocab_size=len(vocab.is_text),
        d_model=args.width,
        d_kv=32,
        d_ff=2 * args.width,
        num_layers=args.layers,
        num_heads=args.width // 32,
        dropout_rate=0.0,
        feed_forward_proj="gated-gelu",
        n_positions=args.length,
        use_cache=False,
        decoder_start_token_id=vocab.pad,
        **ids,
    )
    spans, random = fitted_spans(args.length, args.rate, 3.0), np.random.default_rng(args.seed)

    def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        keys = random.integers(2**62, size=len(rows))
        inputs, labels = corrupt(torch.stack(rows).numpy(), keys, spans, vocab)
        return {"input_ids": torch.tensor(inputs), "labels": torch.tensor(labels)}

    rows = torch.from_numpy(rows_of(tokens, spans.raw))
    return hf.T5ForConditionalGeneration(config), rows, collate


def rows_of(tokens: np.ndarray, length: int) -> np.ndarray:
    return tokens[: len(tokens) // length * length].reshape(-1, length).astype(np.int64)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("family", choices=SUITED)
    parser.add_argument("--like", help="an export, whose class and shape it trains from scratch")
    args = with_choices(parser, lambda args: {"length": 128} | SUITED[args.family])
    store = TokenStore(args.corpus)
    config = build({"model.design": args.design, "data.length": args.length}).architecture()
    Path(args.out).mkdir(exist_ok=True)
    ids = write_tokenizer(Path(args.out), store.tokenizer, config)
    hf.set_seed(args.seed)
    assemble = encoder if args.family == "encoder" else seq2seq
    model, rows, collate = assemble(args, ids, store.train.tokens, Vocabulary.of(store.tokenizer))
    if args.like:
        kind = hf.AutoModelForMaskedLM if args.family == "encoder" else hf.AutoModelForSeq2SeqLM
        model = kind.from_config(hf.AutoConfig.from_pretrained(args.like))
    train(model, rows, collate, args)
