"""Our model, of every family: an embedding, one stack or two, and heads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.models.attention import KeyValueCache
from shoestring.models.base import Model, TokenScorer, TokenStates, at_places
from shoestring.models.blocks import Stack
from shoestring.models.embedding import Embedding, SubwordEmbedding, Table, token_rows
from shoestring.models.induction import tied_rows
from shoestring.models.layers import Head, HeadTransform, Projection
from shoestring.models.loss import losses_and_errors, token_scores
from shoestring.models.pointer import Pointer, PointerWeights
from shoestring.protocols import Region
from shoestring.settings.architecture import Architecture

_SPARSE_FROM = 256  # rows


class Transformer(Model):
    """Its matrices are not set yet: see `init_model`."""

    implementation = "shoestring"

    def __init__(self, config: Architecture) -> None:
        super().__init__(config)
        width = config.width
        self.embedding = Embedding(config)
        self.stack = Stack(config, config.layers, config.causal, self.depth)
        self.decoder = (
            Stack(config, config.decoder_layers, True, self.depth)
            if config.decoder_layers
            else None
        )
        has_transform = config.head.has_transform or (
            config.embedding_width and config.head.predicts_tokens
        )
        self.transform = HeadTransform(config) if has_transform else nn.Identity()
        self.head = self.head_bias = self.head_spelling = self.pointer = None
        if config.head.predicts_tokens and not config.tied:
            self.head = Head(config.table_width, config.vocab_size, is_output=True)
            self.head_spelling = (
                SubwordEmbedding(config.vocab_size, width) if config.spelling else None
            )
        if config.head.predicts_tokens and config.pointer_width:
            self.pointer = Pointer(width, config.pointer_width)
        if config.head.predicts_tokens and config.head_bias:
            self.head_bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.pooler = Projection(width, width, bias=True) if config.head.pooler else None
        self.order = Projection(width, 2, bias=True) if config.head.predicts_order else None
        self.losses_and_errors = losses_and_errors  # here, so that it can be compiled
        self._kept: dict[str, Tensor] | None = None
        self.classifier = None
        if config.head.labels:
            has_bias = config.head.tags_tokens or not config.causal
            self.classifier = Projection(width, len(config.head.labels), bias=has_bias)

    @property
    def head_weight(self) -> Tensor:
        kept = {} if self._kept is None or torch.is_grad_enabled() else self._kept
        if "head" not in kept:
            kept["head"] = self._sum_head()
        return kept["head"]

    def _sum_head(self) -> Tensor:
        head = self._head_table.weight
        if self.head_spelling is not None:
            head = head + self.head_spelling.of_every_token()
        if self.config.induction:
            every_id = torch.arange(len(head), device=head.device)
            head = head + tied_rows(self.embedding.look_up(every_id))
        return head

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        outer, self._kept = self._kept, {}
        try:
            yield
        finally:
            self._kept = outer

    def head_rows(self, ids: Tensor) -> Tensor:
        rows = token_rows(self._head_table, self.head_spelling, ids)
        if self.config.induction:
            return rows + tied_rows(self.embedding.look_up(ids))
        return rows

    @property
    def _head_table(self) -> Table:
        return self.embedding.tokens if self.head is None else self.head

    def use_sparse_gradients(self) -> None:
        for table in self.modules():
            if isinstance(table, Table):
                table.sparse = table.weight.shape[0] >= _SPARSE_FROM

    @property
    def table(self) -> Tensor:
        return self.embedding.tokens.weight

    @property
    def classifier_bias(self) -> Tensor | None:
        return getattr(self.classifier, "bias", None)

    @property
    def active_config(self) -> Architecture:
        depths = (self.config.layers, self.config.decoder_layers)
        first, second = (len(self.depth.active(layers, self.training)) for layers in depths)
        is_whole = (first, second) == depths
        return (
            self.config if is_whole else replace(self.config, layers=first, decoder_layers=second)
        )

    def blocks(self) -> list[nn.Module]:
        return [*self.stack.blocks, *(self.decoder.blocks if self.decoder else ())]

    def regions(self) -> list[Region]:
        norms = [stack.final_norm for stack in (self.stack, self.decoder) if stack is not None]
        layers = (each for each in (self.embedding, *norms) if not isinstance(each, nn.Identity))
        return [*((layer, "forward") for layer in layers), (self, "losses_and_errors")]

    def hidden(
        self,
        ids: Tensor,
        attention_mask: Tensor | None = None,
        segments: Tensor | None = None,
        caches: Sequence[KeyValueCache] = (),
    ) -> Tensor:
        start = caches[0].length if caches else 0
        return self.stack(self.embedding(ids, start, segments), attention_mask, caches)

    def decoded(
        self,
        ids: Tensor,
        source: Tensor,
        source_mask: Tensor | None = None,
        caches: Sequence[KeyValueCache] = (),
    ) -> Tensor:
        """The states of an encoder-decoder's second stack, given those of its first."""
        assert self.decoder is not None
        return self.decoder(self.embedding(ids), None, caches, source, source_mask)

    def token_states(
        self,
        ids: Tensor,
        attention_mask: Tensor | None = None,
        segments: Tensor | None = None,
        decoder_ids: Tensor | None = None,
        places: Tensor | None = None,
    ) -> TokenStates:
        hidden = self._last_states(ids, attention_mask, segments, decoder_ids)
        copies = self.pointer_weights(hidden, ids)
        copies = copies.at(places) if copies and places is not None else copies
        return TokenStates(at_places(hidden, places), copies)

    def _last_states(
        self,
        ids: Tensor,
        attention_mask: Tensor | None,
        segments: Tensor | None,
        decoder_ids: Tensor | None,
    ) -> Tensor:
        hidden = self.hidden(ids, attention_mask, segments)
        return hidden if decoder_ids is None else self.decoded(decoder_ids, hidden, attention_mask)

    def head_input(self, hidden: Tensor) -> Tensor:
        hidden = self.transform(hidden)
        return hidden * self.config.width**-0.5 if self.config.scaled_head else hidden

    def scorer(self) -> Callable[[Tensor], Tensor]:
        head = self.head_weight
        return lambda hidden: F.linear(self.head_input(hidden), head, self.head_bias)

    def token_scorer(self) -> TokenScorer:
        head, bias = self.head_weight, self.head_bias
        return lambda outputs, targets: token_scores(
            self.head_input(outputs.states),
            head,
            targets,
            bias,
            outputs.copies,
            self.config.spelling,
        )

    def pointer_weights(self, hidden: Tensor, ids: Tensor) -> PointerWeights | None:
        """What each position of these whole rows would copy, if the model can."""
        return None if self.pointer is None else self.pointer(hidden, ids)

    def pooled(self, hidden: Tensor) -> Tensor:
        assert self.pooler is not None
        return self.pooler(hidden[:, 0]).tanh()

    def features(
        self,
        ids: Tensor,
        attention_mask: Tensor,
        segments: Tensor | None,
        decoder_ids: Tensor | None,
    ) -> Tensor:
        """[rows, width]: the states of whole rows, pooled."""
        hidden = self._last_states(ids, attention_mask, segments, decoder_ids)
        return pool(hidden, attention_mask, self.config.head.pooling)

    def summarise(self, features: Tensor) -> Tensor:
        """What the classifier reads of them."""
        return self.transform(features) if self.pooler is None else self.pooler(features).tanh()

    def logits(self, features: Tensor) -> Tensor:
        assert self.classifier is not None
        return self.classifier(F.dropout(features, self.config.dropout, self.training)).float()

    def classify(
        self,
        ids: Tensor,
        attention_mask: Tensor,
        segments: Tensor | None,
        decoder_ids: Tensor | None,
    ) -> Tensor:
        features = self.features(ids, attention_mask, segments, decoder_ids)
        return self.logits(self.summarise(features))

    def tag(self, ids: Tensor, attention_mask: Tensor, places: Tensor) -> Tensor:
        return self.logits(self.transform(at_places(self.hidden(ids, attention_mask), places)))

    def forward(
        self,
        ids: Tensor,
        attention_mask: Tensor | None = None,
        segments: Tensor | None = None,
        decoder_ids: Tensor | None = None,
    ) -> Tensor:
        """Logits at every position."""
        states, copies, _ = self.token_states(ids, attention_mask, segments, decoder_ids)
        logits = self.scorer()(states)
        return (copies.mixed_into(logits) if copies else logits).unflatten(0, (len(ids), -1))


def pool(hidden: Tensor, attention_mask: Tensor, pooling: str = "mean") -> Tensor:
    """One vector for each row: the `mean` of its tokens', the `first` or the `last`."""
    sizes = attention_mask.sum(dim=1)
    if pooling == "mean":
        return (hidden * attention_mask[..., None]).sum(dim=1) / sizes[:, None]
    rows = torch.arange(len(hidden), device=hidden.device)
    return hidden[:, 0] if pooling == "first" else hidden[rows, sizes - 1]
