"""Sentence vectors, learned from pairs of texts that match or that have a similarity score."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shoestring.budget.flops import row_flops
from shoestring.errors import InputError
from shoestring.events import Scores, UpdatePlan
from shoestring.models.transformer import pool
from shoestring.protocols import MicroBatches, Term
from shoestring.scoring.similarity import (
    QUERIES_AT_ONCE,
    SIMILARITY,
    correlation_metrics,
    find_hits,
    retrieval_metrics,
)
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tables.examples import Cells, Encoded, Example, TaskData, frame
from shoestring.tables.pairs import load_held_out, load_pairs
from shoestring.tasks.base import FinetuneTask, TaskSpec, padded
from shoestring.tasks.preview import Piece, decode_all
from shoestring.tokenizer.tokenizer import Tokenizer

_SCALE = 20.0  # from cosines to logits


class PairBatch(NamedTuple):
    """A batch has both texts of each pair, sorted by length into parts that are run in turn."""

    parts: list[tuple[Tensor, Tensor]]  # the ids and masks of all its texts, longest first
    places: Tensor  # [2, pairs]: where in the parts each text is
    keys: Tensor  # [pairs, 2], equal for equal texts
    scores: Tensor | None


class Embedding(FinetuneTask):
    """Each text is read alone, and its vector is the mean of its last states.

    The losses compare the pairs of an update, so an update is always one batch. Where that is more
    than `batch.micro`, its parts are run in turn, and again in the backward pass.
    """

    head = "vector"
    needs_head = False
    needs_every_example = True

    @classmethod
    def require_model(cls, config: Architecture, name: str, task: str) -> None:
        """Refuse an encoder-decoder."""
        if config.decoder_layers:
            raise InputError(
                f"{name} is an encoder-decoder. For {task}, name an encoder or decoder."
            )

    @classmethod
    def with_head(cls, config: Architecture, data: TaskData) -> Architecture:
        """Return the architecture without any head."""
        return config.replace_head(
            labels=(), predicts_tokens=False, has_transform=False, pooler=False
        )

    @classmethod
    def encode(
        cls,
        examples: Sequence[Example],
        tokenizer: Tokenizer,
        config: Architecture,
        settings: Settings,
    ) -> list[Encoded]:
        """Return each pair as the ids of its first text, followed by those of its second."""
        length = settings.data.length
        firsts = frame([Example(each.text) for each in examples], tokenizer, config, length)
        seconds = frame([Example(each.pair or "") for each in examples], tokenizer, config, length)
        encoded = []
        for example, first, second in zip(examples, firsts, seconds, strict=True):
            is_cut = first.is_cut or second.is_cut
            encoded.append(Encoded(first.ids + second.ids, len(first.ids), is_cut, example.target))
        return encoded

    @classmethod
    def show_example(
        cls, example: Encoded, tokenizer: Tokenizer, config: Architecture
    ) -> list[Piece]:
        """Return the two texts as the model reads them, and how alike they are taught to be."""
        first, second = (decode_all(tokenizer, ids) for ids in _split_pair(example))
        taught = "match"
        if example.target is not None:
            taught = f"similarity {example.target:g}"
        return [Piece(first), Piece(" ↔ "), Piece(second), Piece(" → "), Piece(taught, True)]

    def flops(self, example: Encoded) -> float:
        """Return the cost of training on a pair, whose texts are read apart."""
        config = self.model.active_config
        return sum(row_flops(config, len(ids), len(ids)) for ids in _split_pair(example))

    def collate(self, examples: Sequence[Encoded], plan: UpdatePlan) -> MicroBatches:
        """Return the whole update as one batch, in parts of `plan.micro` texts."""
        return MicroBatches(
            batches=[self._batch_in_parts(examples, plan.micro)],
            counts={"loss": len(examples)},
            tokens=sum(len(example.ids) for example in examples),
            flops=sum(map(self.flops, examples)),
        )

    def batch(self, examples: Sequence[Encoded]) -> PairBatch:
        """Return a batch for scoring, in two parts."""
        return self._batch_in_parts(examples, len(examples))

    def _batch_in_parts(self, examples: Sequence[Encoded], rows: int) -> PairBatch:
        """Return the pairs as a batch whose parts have at most `rows` texts each."""
        texts = [ids for example in examples for ids in _split_pair(example)]
        order = sorted(range(len(texts)), key=lambda place: -len(texts[place]))
        parts = [
            padded([texts[place] for place in order[start : start + rows]], self.vocab.pad)
            for start in range(0, len(order), rows)
        ]
        targets = [example.target for example in examples]
        scores = None
        if None not in targets:
            scores = torch.tensor(targets)
        return PairBatch(
            parts=parts,
            places=torch.tensor(order).argsort().view(-1, 2).T,
            keys=torch.tensor([hash(tuple(ids)) for ids in texts]).view(-1, 2),
            scores=scores,
        )

    def _embed_texts(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Return a vector of unit length for each row."""
        return F.normalize(pool(self.model.hidden(ids, mask).float(), mask), dim=1)

    def _embed_pairs(self, batch: PairBatch) -> Tensor:
        """Return [2, pairs, width] vectors: those of the first texts, and of the second."""
        recomputes = torch.is_grad_enabled() and len(batch.parts) > 2
        vectors = []
        for ids, mask in batch.parts:
            inputs = self.masked(ids)
            if recomputes:
                vectors.append(checkpoint(self._embed_texts, inputs, mask, use_reentrant=False))
            else:
                vectors.append(self._embed_texts(inputs, mask))
        return torch.cat(vectors)[batch.places]

    def forward(self, batch: PairBatch) -> dict[str, Term]:
        """Return the batch's loss and, in scoring, what `summarise` needs of each pair."""
        firsts, seconds = self._embed_pairs(batch)
        pairs = len(batch.keys)
        with torch.autocast(firsts.device.type, enabled=False):  # cosines need their last digits
            if batch.scores is None:
                loss = contrastive_loss(firsts, seconds, batch.keys)
                kept = {"first": firsts, "second": seconds, "keys": batch.keys}
            else:
                cosines = (firsts * seconds).sum(dim=1)
                loss = cosent_loss(cosines, batch.scores)
                kept = {"guess": cosines, "truth": batch.scores}
        terms = {"loss": Term(loss * pairs, pairs)}
        if self.training:
            return terms
        return terms | {name: Term(loss.new_zeros(()), pairs, each) for name, each in kept.items()}

    def summarise(self, scores: Scores) -> Scores:
        """Score all the held-out pairs together, so that no score depends on `eval.batch`."""
        kept = scores.per_example
        if "truth" in kept:
            loss = cosent_loss(kept["guess"], kept["truth"])
            metrics = correlation_metrics(kept["truth"].numpy(), kept["guess"].numpy())
        else:
            firsts = kept["first"]
            seconds = kept["second"]
            loss = contrastive_loss(firsts, seconds, kept["keys"])
            hits = find_hits(kept["keys"].tolist(), lambda rows: (firsts[rows] @ seconds.T).numpy())
            error = float(hits.std()) / math.sqrt(len(hits))
            metrics = retrieval_metrics(hits) | {"standard_error": error}
        return Scores(scores.examples, {"loss": float(loss)} | metrics)

    def predictions(self, batch: PairBatch) -> list[Cells]:
        """Return the cosine of each pair as its `prediction`."""
        cosines = self._embed_pairs(batch).prod(dim=0).sum(dim=1).clamp(-1, 1)
        return [{"prediction": cosine} for cosine in cosines.tolist()]


def _split_pair(example: Encoded) -> tuple[list[int], list[int]]:
    """Return the ids of the first text and those of the second."""
    return example.ids[: example.second], example.ids[example.second :]


def contrastive_loss(firsts: Tensor, seconds: Tensor, keys: Tensor) -> Tensor:
    """Return the cross-entropy of each text picking out its partner, in both directions.

    Pairs that share a text, and so a key, are not each other's negatives.
    """
    everyone = torch.arange(len(keys), device=keys.device)
    losses = []
    for rows in everyone.split(QUERIES_AT_ONCE):
        shares_text = (keys[rows, None, :, None] == keys[None, :, None, :]).flatten(2).any(dim=2)
        hidden = shares_text & (rows[:, None] != everyone)
        for queries, candidates in ((firsts, seconds), (seconds, firsts)):
            logits = (_SCALE * queries[rows] @ candidates.T).masked_fill(hidden, -torch.inf)
            losses.append(F.cross_entropy(logits, rows, reduction="none"))
    return torch.cat(losses).mean()


def cosent_loss(cosines: Tensor, scores: Tensor) -> Tensor:
    """Return log(1 + Σ exp(20·(cosine j − cosine i))), over all i and j where j scores lower."""
    scores, order = scores.sort(stable=True)
    logits = _SCALE * cosines[order]
    lower = torch.searchsorted(scores, scores)  # how many pairs score lower than each
    terms = (logits.logcumsumexp(dim=0)[lower - 1] - logits).masked_fill(lower == 0, -torch.inf)
    return F.pad(terms, (1, 0)).logsumexp(dim=0)


EMBED = TaskSpec(
    Embedding,
    "score",
    load_pairs,
    load_held_out,
    examples=(
        {"query": "Who is late?", "document": "The White Rabbit."},
        {"query": "Where is the tea?", "document": "On a long table."},
        {"query": "What can grin?", "document": "A cat in a tree."},
    ),
    packages=("sklearn", "scipy"),
    batch_size=32,
    baselines=SIMILARITY,
    next_command=("embed", "FILE", "--out", "x.npy"),
)
