"""Passage contrast: a vector for each text, such that the parts of one document lie together.

Each document is cut into passages. A passage's mean vector has to pick out the rest of its own
document from the documents near it in the batch. It is Contriever's idea (Izacard et al., 2022).
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shoestring.budget.flops import stack_flops
from shoestring.data.token_store import Stream
from shoestring.errors import InputError
from shoestring.events import UpdatePlan
from shoestring.models.base import Model
from shoestring.models.transformer import Transformer, pool
from shoestring.objectives.base import Objective, ObjectiveSpec, Sizing
from shoestring.objectives.framing import frame_texts
from shoestring.objectives.randomness import Purpose, uniforms
from shoestring.objectives.validation import Window, Windows
from shoestring.protocols import MicroBatches, Term, Validation
from shoestring.settings.architecture import Architecture
from shoestring.settings.schema import Settings
from shoestring.tokenizer.special_tokens import Vocabulary
from shoestring.tokenizer.tokenizer import Tokenizer

_GROUP_TOKENS = 8192  # whose documents are one another's negatives, whatever the micro-batch
_HELD_OUT_GROUP = 32  # windows
_TABLE_FLOPS = 30.0  # for each token and channel: two norms and the sum


class _Passage(NamedTuple):
    """A passage is a stretch of one row, all from one document."""

    row: int
    start: int
    end: int
    document: int  # counted over all the rows


class ContrastBatch(NamedTuple):
    """A batch has a row for each passage, and says which document each came from."""

    inputs: Tensor  # [passages, length]
    attention_mask: Tensor
    documents: Tensor  # of each passage, counted from 0
    groups: Tensor  # of each document
    is_paired: Tensor  # whether a passage's document has another


class PassageContrast(Objective):
    """This objective teaches an encoder to give like vectors to the passages of one document."""

    shapes_repeat = False

    def __init__(
        self, model: Model, settings: Settings, vocab: Vocabulary, counts: np.ndarray
    ) -> None:
        super().__init__(model, settings, vocab, counts)
        if settings.selection.policy != "all":
            raise InputError("selection.policy cannot rank the rows of a contrast. Leave it out.")
        self._passage = settings.objective.passage
        self._scale = settings.objective.scale
        self._table_only = settings.objective.table_only
        self._group_rows = max(2, _GROUP_TOKENS // settings.data.length)
        if self._table_only:
            for block in model.blocks():
                block.requires_grad_(False)

    def collates_by_row(self, plan: UpdatePlan) -> bool:
        """Return False, since rows are contrasted in groups."""
        return False

    def collate(self, examples: np.ndarray, plan: UpdatePlan) -> MicroBatches:
        """Cut the rows of one update into passages, in micro-batches of whole groups."""
        micro = self._group_rows * max(1, plan.micro // self._group_rows)
        parts = (examples[start : start + micro] for start in range(0, len(examples), micro))
        batches = [self._make_batch(part[:, :-1], part[:, -1], self._group_rows) for part in parts]
        paired = sum(int(batch.is_paired.sum()) for batch in batches)
        tokens = len(examples) * self.settings.data.length
        flops = tokens * _flops_per_token(self.settings, self.model.active_config)
        return MicroBatches(batches, {"loss": paired}, tokens, flops)

    def validation(self, stream: Stream, tokenizer: Tokenizer) -> Validation:
        """Return held-out batches of a fixed size, so that no score depends on `eval.batch`."""

        def to_batch(window: Window) -> ContrastBatch:
            text = np.where(window.mask, window.tokens[:, 1:], self.vocab.end)
            return self._make_batch(text, window.places[:, 0], _HELD_OUT_GROUP)

        scoring = self.settings.eval.model_copy(update={"batch": _HELD_OUT_GROUP})
        return Windows(stream, self.settings.data.length, scoring, to_batch)

    def forward(self, batch: ContrastBatch) -> dict[str, Term]:
        """Return the loss and accuracy of each passage in picking out its own document."""
        if self._table_only and self.training:
            vectors = self._mean_of_rows(batch.inputs, batch.attention_mask)
        else:
            hidden = self.model.hidden(batch.inputs, batch.attention_mask)
            vectors = pool(hidden, batch.attention_mask)
        with torch.autocast(vectors.device.type, enabled=False):
            logits = self._scale * similarities(vectors.float(), batch.documents, batch.groups)
        is_paired = batch.is_paired
        losses = F.cross_entropy(logits, batch.documents, reduction="none") * is_paired
        hits = (logits.argmax(dim=1) == batch.documents) & is_paired
        return {
            "loss": Term(losses.sum(), is_paired.sum()),
            "accuracy": Term(hits.sum(), is_paired.sum()),
        }

    def _mean_of_rows(self, ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return the vectors that the model gives while its blocks add nothing, without them."""
        assert isinstance(self.model, Transformer)
        embedding = self.model.embedding
        if embedding.tokens.sparse:
            distinct, places = ids.unique(return_inverse=True)
        else:  # finding them would wait for a GPU
            distinct = torch.arange(self.model.config.vocab_size, device=ids.device)
            places = ids
        rows = self.model.stack.final_norm(embedding.norm(embedding.look_up(distinct)))
        shares = attention_mask / attention_mask.sum(dim=1, keepdim=True)
        return F.embedding_bag(places, rows, mode="sum", per_sample_weights=shares)

    def _make_batch(self, text: np.ndarray, keys: np.ndarray, group_rows: int) -> ContrastBatch:
        """Cut rows of text into passages. Every `group_rows` rows make a group."""
        draws = uniforms(keys, text.shape[1], Purpose.PASSAGE_CUT)
        found = list(_find_passages(text, draws, self.vocab.end, self._passage))
        rows, starts, ends, documents = np.array(found).T
        sizes = (ends - starts)[:, None]
        columns = np.minimum(starts[:, None] + np.arange(sizes.max()), text.shape[1] - 1)
        passages = frame_texts(text[rows[:, None], columns], sizes, self.vocab)
        _, first_passages = np.unique(documents, return_index=True)
        return ContrastBatch(
            inputs=torch.tensor(passages.ids),
            attention_mask=torch.tensor(np.arange(passages.ids.shape[1]) < passages.sizes),
            documents=torch.tensor(documents),
            groups=torch.tensor(rows[first_passages] // group_rows),
            is_paired=torch.tensor(np.bincount(documents)[documents] > 1),
        )


def similarities(vectors: Tensor, documents: Tensor, groups: Tensor) -> Tensor:
    """Return [passages, documents] cosines. A passage's own document counts without it."""
    every_document = torch.arange(len(groups), device=groups.device)
    is_own = (documents[:, None] == every_document).to(vectors.dtype)
    wholes = is_own.T @ vectors
    cosines = F.normalize(vectors) @ F.normalize(wholes).T
    to_the_rest = F.cosine_similarity(vectors, is_own @ wholes - vectors)
    cosines = torch.where(is_own > 0, to_the_rest[:, None], cosines)
    return cosines.masked_fill(groups[documents, None] != groups, -math.inf)


def _find_passages(
    text: np.ndarray, draws: np.ndarray, end_id: int, longest: int
) -> Iterator[_Passage]:
    """Yield the passages of every document in the rows, each of at most `longest` tokens."""
    document = 0
    for number, row in enumerate(text):
        breaks = np.flatnonzero(row == end_id).tolist()
        if len(breaks) == len(row):  # a row without text must still give a passage
            breaks = []
        for before, end in pairwise([-1, *breaks, len(row)]):
            start = before + 1
            if start == end:
                continue
            for first, last in pairwise(_cut_document(start, end, longest, draws[number, start])):
                yield _Passage(number, first, last, document)
            document += 1


def _cut_document(start: int, end: int, longest: int, draw: float) -> list[int]:
    """Return the bounds of a document's passages.

    Their sizes must not tell which belong together, so they are all alike, or else random.
    """
    size = end - start
    if size >= 2 * longest:
        return list(range(start, end + 1, longest))
    least = max(size // 4, size - longest)
    most = min(longest, size - size // 4)
    middle = start + round(least + draw * (most - least))
    return sorted({start, middle, end})


def _flops_per_token(settings: Settings, config: Architecture) -> float:
    """Return the cost of training on one token, which leaves out blocks that are not run."""
    layers = config.layers
    if settings.objective.table_only:
        layers = 0
    return stack_flops(config, layers, settings.objective.passage) + _TABLE_FLOPS * config.width


PASSAGE_CONTRAST = ObjectiveSpec(
    PassageContrast,
    "encoder",
    Sizing(length=256, longest=256),
    flops_per_token=_flops_per_token,
    token_head=False,
    is_random=True,
    score_depends_on=("data.length",),
)
