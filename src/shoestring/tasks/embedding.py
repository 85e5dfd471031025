"""Sentence vectors, learned from pairs of texts that match or that have a similarity score."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shoestring.budget.flops import row_flops
from shoestring.errors import InputError
from shoestring.events import Scores, ScoresJSON, UpdatePlan
from shoestring.models.transformer import pool
from shoestring.protocols import MicroBatches, Term
from shoestring.scoring.baselines import held_out, scored
from shoestring.scoring.metrics import number_metrics
from shoestring.settings.architecture import Architecture
from shoestring.settings.head import TaskCard
from shoestring.settings.schema import Settings
from shoestring.tables.columns import NUMBER, Columns, find_fields, header_names, to_examples
from shoestring.tables.examples import (
    Cells,
    Encoded,
    Example,
    Fields,
    Row,
    TaskData,
    frame,
    keep_found,
)
from shoestring.tables.rows import read_held_out, read_splits, reader
from shoestring.tables.splitting import held_apart
from shoestring.tasks.base import FinetuneTask, TaskSpec, padded
from shoestring.tokenizer.tokenizer import Tokenizer
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_SCALE = 20.0  # from cosines to logits
_QUERIES = 512  # that are compared with all held-out texts at once
_MOST_COUNTED = 20_000  # training pairs, for the frequencies of words
_FIRSTS = ("anchor", "query", "question")
_SECONDS = ("positive", "document", "passage", "answer")
_SCORES = ("score", "similarity", "relatedness", "label")


class PairBatch(NamedTuple):
    parts: list[tuple[Tensor, Tensor]]  # the ids and masks of all its texts, longest first
    places: Tensor  # [2, pairs]: where in the parts each text is
    keys: Tensor  # [pairs, 2], equal for equal texts
    scores: Tensor | None


class Embedding(FinetuneTask):
    """Each text is read alone, and its vector is the mean of its last states.

    The losses compare the pairs of an update, so an update is always one batch. Where that is more
    than `batch.micro`, its parts are run in turn, and again in the backward pass.
    """

    head, needs_every_example = "vector", True

    @classmethod
    def require_model(cls, config: Architecture, name: str, task: str) -> None:
        if config.decoder_layers:
            raise InputError(
                f"{name} is an encoder-decoder. For {task}, name an encoder or decoder."
            )

    @classmethod
    def with_head(cls, config: Architecture, data: TaskData) -> Architecture:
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
        texts = [Example(text or "") for example in examples for text in example[:2]]
        framed = frame(texts, tokenizer, config, settings.data.length)
        return [
            Encoded(one.ids + other.ids, len(one.ids), one.is_cut or other.is_cut, example.target)
            for example, one, other in zip(examples, framed[::2], framed[1::2], strict=True)
        ]

    def flops(self, example: Encoded) -> float:
        config = self.model.active_config
        return sum(row_flops(config, len(ids), len(ids)) for ids in _halves(example))

    def collate(self, examples: Sequence[Encoded], plan: UpdatePlan) -> MicroBatches:
        return MicroBatches(
            batches=[self._batch(examples, plan.micro)],
            counts={"loss": len(examples)},
            tokens=sum(len(example.ids) for example in examples),
            flops=sum(map(self.flops, examples)),
        )

    def batch(self, examples: Sequence[Encoded]) -> PairBatch:
        return self._batch(examples, len(examples))

    def _batch(self, examples: Sequence[Encoded], rows: int) -> PairBatch:
        texts = [ids for example in examples for ids in _halves(example)]
        order = sorted(range(len(texts)), key=lambda place: -len(texts[place]))
        parts = [
            padded([texts[place] for place in order[start : start + rows]], self.vocab.pad)
            for start in range(0, len(order), rows)
        ]
        scores = [example.target for example in examples]
        return PairBatch(
            parts,
            torch.tensor(order).argsort().view(-1, 2).T,
            torch.tensor([hash(tuple(ids)) for ids in texts]).view(-1, 2),
            None if None in scores else torch.tensor(scores),
        )

    def _vectors(self, batch: PairBatch) -> Tensor:
        """[2, pairs, width]"""

        def embed(ids: Tensor, mask: Tensor) -> Tensor:
            return F.normalize(pool(self.model.hidden(ids, mask).float(), mask), dim=1)

        recomputes = torch.is_grad_enabled() and len(batch.parts) > 2
        run = partial(checkpoint, embed, use_reentrant=False) if recomputes else embed
        return torch.cat([run(self.masked(ids), mask) for ids, mask in batch.parts])[batch.places]

    def forward(self, batch: PairBatch) -> dict[str, Term]:
        (firsts, seconds), pairs = self._vectors(batch), len(batch.keys)
        with torch.autocast(firsts.device.type, enabled=False):  # cosines need their last digits
            if batch.scores is None:
                loss = contrastive_loss(firsts, seconds, batch.keys)
                kept = {"first": firsts, "second": seconds, "keys": batch.keys}
            else:
                cosines = (firsts * seconds).sum(dim=1)
                loss = cosent_loss(cosines, batch.scores)
                kept = {"guess": cosines, "truth": batch.scores}
        scoring = {name: Term(loss.new_zeros(()), pairs, each) for name, each in kept.items()}
        return {"loss": Term(loss * pairs, pairs)} | ({} if self.training else scoring)

    def summarise(self, scores: Scores) -> Scores:
        """Over all the held-out pairs together, so that no score depends on `eval.batch`."""
        each = scores.per_example
        if "truth" in each:
            loss = cosent_loss(each["guess"], each["truth"])
            metrics = _correlations(each["truth"].numpy(), each["guess"].numpy())
        else:
            firsts, seconds, keys = each["first"], each["second"], each["keys"]
            loss = contrastive_loss(firsts, seconds, keys)
            hits = _hits(keys.tolist(), lambda rows: (firsts[rows] @ seconds.T).numpy())
            error = float(hits.std()) / math.sqrt(len(hits))
            metrics = _accuracy(np.ones_like(hits), hits) | {"standard_error": error}
        return Scores(scores.examples, {"loss": float(loss)} | metrics)

    def predictions(self, batch: PairBatch) -> list[Cells]:
        cosines = self._vectors(batch).prod(dim=0).sum(dim=1).clamp(-1, 1)
        return [{"prediction": cosine} for cosine in cosines.tolist()]


def _halves(example: Encoded) -> tuple[list[int], list[int]]:
    return example.ids[: example.second], example.ids[example.second :]


def contrastive_loss(firsts: Tensor, seconds: Tensor, keys: Tensor) -> Tensor:
    """Cross-entropy in both directions. Pairs that share a text are not each other's negatives."""
    everyone, losses = torch.arange(len(keys), device=keys.device), []
    for rows in everyone.split(_QUERIES):
        shares_text = (keys[rows, None, :, None] == keys[None, :, None, :]).flatten(2).any(dim=2)
        hidden = shares_text & (rows[:, None] != everyone)
        for queries, candidates in ((firsts, seconds), (seconds, firsts)):
            logits = (_SCALE * queries[rows] @ candidates.T).masked_fill(hidden, -torch.inf)
            losses.append(F.cross_entropy(logits, rows, reduction="none"))
    return torch.cat(losses).mean()


def cosent_loss(cosines: Tensor, scores: Tensor) -> Tensor:
    """log(1 + Σ exp(20·(cosine j − cosine i))), over all i and j where j has the lower score."""
    scores, order = scores.sort(stable=True)
    logits, lower = _SCALE * cosines[order], torch.searchsorted(scores, scores)
    terms = (logits.logcumsumexp(dim=0)[lower - 1] - logits).masked_fill(lower == 0, -torch.inf)
    return F.pad(terms, (1, 0)).logsumexp(dim=0)


def _correlations(truths: np.ndarray, guesses: np.ndarray) -> dict[str, float]:
    metrics = number_metrics(truths, guesses)
    return metrics | {"score": metrics["spearman"]}


def _accuracy(truths: np.ndarray, guesses: np.ndarray) -> dict[str, float]:
    return dict.fromkeys(("accuracy", "score"), float(np.mean(truths == guesses)))


def _hits(
    pairs: Sequence[Sequence[Hashable]], similarities: Callable[[slice], np.ndarray]
) -> np.ndarray:
    """For each first text, whether the nearest second text is one that it is paired with."""
    known, blocks = {*map(tuple, pairs)}, range(0, len(pairs), _QUERIES)
    nearest = np.concatenate([similarities(slice(n, n + _QUERIES)).argmax(axis=1) for n in blocks])
    hits = [(pair[0], pairs[at][1]) in known for pair, at in zip(pairs, nearest, strict=True)]
    return np.array(hits)


def _judged(data: TaskData, guesses: np.ndarray) -> ScoresJSON:
    """Of a baseline's cosines or, where pairs have no scores, its hits."""
    if data.fields.label:
        truths = np.array([each.target for each in held_out(data)])
        return scored(data, guesses, _correlations, truths)
    return scored(data, guesses, _accuracy, np.ones_like(guesses))


def _majority(data: TaskData) -> ScoresJSON:
    """One score for every pair, or the commonest second text for every first."""
    seconds = [each.pair for each in held_out(data)]
    if data.fields.label:
        return _judged(data, np.zeros(len(seconds)))
    [(commonest, _)] = Counter(seconds).most_common(1)
    return _judged(data, np.array([second == commonest for second in seconds]))


def _tfidf(data: TaskData) -> ScoresJSON:
    """Cosines of TF-IDF vectors. It also knows the held-out words, as a search index would."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    valid = held_out(data)
    known = (*data.train[:: len(data.train) // _MOST_COUNTED + 1], *valid)
    vectorizer = TfidfVectorizer(sublinear_tf=True, token_pattern=r"\w+|[^\w\s]")
    vectorizer.fit(dict.fromkeys(text for each in known for text in each[:2]))
    firsts, seconds = (vectorizer.transform([each[side] for each in valid]) for side in (0, 1))
    if data.fields.label:
        return _judged(data, np.asarray(firsts.multiply(seconds).sum(axis=1))[:, 0])
    pairs = [each[:2] for each in valid]
    return _judged(data, _hits(pairs, lambda rows: (firsts[rows] @ seconds.T).toarray()))


def _load(settings: Settings, _: Tokenizer) -> TaskData:
    if settings.batch.size < 2:
        raise InputError(
            "Setting batch.size: embed compares the pairs of a batch. Make it 2 or more."
        )
    train, valid, test = read_splits(settings, reader(settings, _headers(settings, ())))
    fields = _fields(train, settings, TaskCard())
    train, valid = held_apart(train, valid, fields, settings, by_either_text=not fields.label)
    data = TaskData(fields, _pairs(train, fields), {"dev": _pairs(valid, fields)})
    if fields.label and len({example.target for example in data.train}) < 2:
        raise InputError(
            f"Every training pair has the same '{fields.label}'. If they all match, say so: "
            "--set task.label_field=none."
        )
    if test:
        data.tests["test"] = [found or Example("", "") for found in to_examples(test, fields, None)]
    return data


def _load_held_out(settings: Settings, _: Tokenizer, config: Architecture) -> TaskData:
    card = config.head.task or TaskCard()
    headers = _headers(settings, (card.get("text"), card.get("pair"), card.get("label")))
    rows = read_held_out(settings, reader(settings, headers))
    fields = _fields(rows, settings, card)
    return TaskData(fields, [], {"dev": _pairs(rows, fields)})


def _headers(settings: Settings, more: Iterable[str | None]) -> tuple[str, ...]:
    named = (name.casefold() for name in more if name and not name.isdigit())
    return (*header_names(settings), *_FIRSTS, *_SECONDS, *_SCORES, *named)


def _fields(rows: Sequence[Row], settings: Settings, card: TaskCard) -> Fields:
    """The columns that the user named, or else those of training, or else the usual ones."""
    columns, task = Columns(rows), settings.task

    def first_of(*names: str | None) -> str | None:
        return columns.first_of(filter(None, names))

    text, pair = settings.data.text_field, task.pair_field
    usual = first_of(card.get("text"), *_FIRSTS), first_of(card.get("pair"), *_SECONDS)
    if not text and not pair and all(usual):
        text, pair = usual
    label = task.label_field or first_of(card.get("label"), *_SCORES)
    label = None if label == "none" else label
    named = {
        "data": settings.data.model_copy(update={"text_field": text}),
        "task": task.model_copy(update={"pair_field": pair, "label_field": label}),
    }
    fields = find_fields(rows, settings.model_copy(update=named), NUMBER if label else None)
    if not fields.pair:
        problem = "each row needs a second text. The columns are"
        raise columns.unclear(problem, columns.values, "task.pair_field")
    unused = [name for name in columns.values if name not in (*fields, task.group_field)]
    if unused and not label and not task.label_field:
        log.warning(
            f"Every pair in {columns.file} is taken to match. These columns are not used: "
            f"{', '.join(unused[:10])}. If one holds scores, name it: --set task.label_field=NAME."
        )
    return fields


def _pairs(rows: Sequence[Row], fields: Fields) -> list[Example]:
    found = to_examples(rows, fields, NUMBER if fields.label else None)
    needed = "two texts and a score" if fields.label else "two texts"
    lacking = [row[0] for row, each in zip(rows, found, strict=True) if not (each and each.pair)]
    if rows and len(lacking) == len(rows):
        raise InputError(f"No row has {needed}, from {lacking[0]} on. Fill them in.")
    if lacking:
        rows_skipped = counted(len(lacking), "row")
        log.warning(f"Skipped {rows_skipped} without {needed}, the first at {lacking[0]}.")
    return [each for each in keep_found(rows, found) if each.pair]


EMBED = TaskSpec(
    Embedding,
    "score",
    _load,
    _load_held_out,
    examples=(
        {"query": "Who is late?", "document": "The White Rabbit."},
        {"query": "Where is the tea?", "document": "On a long table."},
        {"query": "What can grin?", "document": "A cat in a tree."},
    ),
    packages=("sklearn", "scipy"),
    batch_size=32,
    baselines={"majority": _majority, "tfidf": _tfidf},
)
