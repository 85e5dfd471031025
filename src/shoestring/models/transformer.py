"""Our model, of every family: an embedding, one stack or two, and heads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.models.attention import KeyValueCache
from shoestring.models.base import Model, TokenScorer, TokenStates, at_places
from shoestring.models.blocks import Stack, count_cached
from shoestring.models.embedding import Embedding, SubwordEmbedding, Table, look_up_rows
from shoestring.models.induction import tied_rows
from shoestring.models.layers import HeadTransform, Projection, TokenHead
from shoestring.models.loss import losses_and_errors, token_scores
from shoestring.models.pointer import Pointer, PointerWeights
from shoestring.protocols import Region
from shoestring.settings.architecture import Architecture

_SPARSE_FROM = 256  # rows
MEAN_GAIN = 1024  # see hub/pooling.py


class Transformer(Model):
    """Our own layers, as an `Architecture` switches them. `init_model` sets their weights."""

    implementation = "shoestring"

    def __init__(self, config: Architecture) -> None:
        super().__init__(config)
        width = config.width
        head = config.head
        # Starting weights are drawn in the order in which the layers are made.
        self.embedding = Embedding(config)
        self.stack = Stack(config, config.layers, config.causal, self.depth)
        self.decoder = None
        if config.decoder_layers:
            self.decoder = Stack(config, config.decoder_layers, causal=True, depth=self.depth)
        self.transform: nn.Module = nn.Identity()
        if head.has_transform or (config.embedding_width and head.predicts_tokens):
            self.transform = HeadTransform(config)

        self.head: TokenHead | None = None
        self.head_spelling: SubwordEmbedding | None = None
        self.pointer: Pointer | None = None
        self.head_bias: nn.Parameter | None = None
        if head.predicts_tokens:
            self._add_token_head()

        self.pooler = None
        if head.pooler:
            self.pooler = Projection(width, width, bias=True)
        self.order = None
        if head.predicts_order:
            self.order = Projection(width, 2, bias=True)
        self.classifier = None
        if head.labels:
            has_bias = head.tags_tokens or not config.causal
            self.classifier = Projection(width, len(head.labels), bias=has_bias)
        self.losses_and_errors = losses_and_errors  # here, so that it can be compiled
        self._cache: dict[str, Tensor] | None = None  # while the weights are unchanging

    def _add_token_head(self) -> None:
        """Make the layers that predict tokens. A tied model uses the embedding's table for that."""
        config = self.config
        if not config.tied:
            self.head = TokenHead(config.table_width, config.vocab_size, is_output=True)
            if config.spelling:
                self.head_spelling = SubwordEmbedding(config.vocab_size, config.width)
        if config.pointer_width:
            self.pointer = Pointer(config.width, config.pointer_width)
        if config.head_bias:
            self.head_bias = nn.Parameter(torch.zeros(config.vocab_size))

    @property
    def head_weight(self) -> Tensor:
        """Return the [vocabulary, width] matrix that makes logits, as an export holds it."""
        if self._cache is None or torch.is_grad_enabled():
            return self._sum_head()
        if "head" not in self._cache:
            self._cache["head"] = self._sum_head()
        return self._cache["head"]

    def _sum_head(self) -> Tensor:
        """Add up the head's own table, its spelling and its share of the embedding."""
        head = self._head_table.weight
        if self.head_spelling is not None:
            head = head + self.head_spelling.of_every_token()
        if self.config.induction:
            every_id = torch.arange(len(head), device=head.device)
            head = head + tied_rows(self.embedding.look_up(every_id))
        return head

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        outer = self._cache
        self._cache = {}
        try:
            yield
        finally:
            self._cache = outer

    def head_rows(self, ids: Tensor) -> Tensor:
        """Return `head_weight[ids]`, without working out the other rows."""
        rows = look_up_rows(self._head_table, self.head_spelling, ids)
        if self.config.induction:
            return rows + tied_rows(self.embedding.look_up(ids))
        return rows

    @property
    def _head_table(self) -> Table:
        if self.head is None:
            return self.embedding.tokens
        return self.head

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
        config = self.config
        layers = len(self.depth.active(config.layers, self.training))
        decoder_layers = len(self.depth.active(config.decoder_layers, self.training))
        if layers == config.layers and decoder_layers == config.decoder_layers:
            return config
        return replace(config, layers=layers, decoder_layers=decoder_layers)

    @property
    def output_layer(self) -> nn.Linear:
        assert self.classifier is not None
        return self.classifier

    def blocks(self) -> list[nn.Module]:
        return [block for stack in self._list_stacks() for block in stack.blocks]

    def regions(self) -> list[Region]:
        layers = [self.embedding, *(stack.final_norm for stack in self._list_stacks())]
        regions: list[Region] = [
            (layer, "forward") for layer in layers if not isinstance(layer, nn.Identity)
        ]
        return [*regions, (self, "losses_and_errors")]

    def _list_stacks(self) -> list[Stack]:
        return [stack for stack in (self.stack, self.decoder) if stack is not None]

    def hidden(
        self,
        ids: Tensor,
        attention_mask: Tensor | None = None,
        segments: Tensor | None = None,
        caches: Sequence[KeyValueCache] = (),
    ) -> Tensor:
        """Return the first stack's states for `ids`, which follow any tokens in `caches`."""
        x = self.embedding(ids, count_cached(caches), segments)
        return self.stack(x, attention_mask, caches)

    def decoded(
        self,
        ids: Tensor,
        source: Tensor,
        source_mask: Tensor | None = None,
        caches: Sequence[KeyValueCache] = (),
    ) -> Tensor:
        """Return the states of an encoder-decoder's second stack, given those of its first."""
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
        if copies and places is not None:
            copies = copies.at(places)
        return TokenStates(at_places(hidden, places), copies)

    def _last_states(
        self,
        ids: Tensor,
        attention_mask: Tensor | None,
        segments: Tensor | None,
        decoder_ids: Tensor | None,
    ) -> Tensor:
        """Return the decoder's states if there are `decoder_ids`, or else the first stack's."""
        hidden = self.hidden(ids, attention_mask, segments)
        if decoder_ids is None:
            return hidden
        return self.decoded(decoder_ids, hidden, attention_mask)

    def head_input(self, hidden: Tensor) -> Tensor:
        """Turn the last stack's states into the vectors that `head_weight` multiplies."""
        hidden = self.transform(hidden)
        if self.config.scaled_head:
            return hidden * self.config.width**-0.5
        return hidden

    def scorer(self) -> Callable[[Tensor], Tensor]:
        head = self.head_weight
        return lambda hidden: F.linear(self.head_input(hidden), head, self.head_bias)

    def token_scorer(self) -> TokenScorer:
        head = self.head_weight

        def score(outputs: TokenStates, targets: Tensor) -> tuple[Tensor, Tensor]:
            hidden = self.head_input(outputs.states)
            rare_come_last = self.config.spelling
            return token_scores(
                hidden, head, targets, self.head_bias, outputs.copies, rare_come_last
            )

        return score

    def pointer_weights(self, hidden: Tensor, ids: Tensor) -> PointerWeights | None:
        """Return what each position of these whole rows would copy, or None without a pointer."""
        if self.pointer is None:
            return None
        return self.pointer(hidden, ids)

    def pooled(self, hidden: Tensor) -> Tensor:
        """Return BERT's summary of each row: the pooler's output for its first token."""
        assert self.pooler is not None
        return self.pooler(hidden[:, 0]).tanh()

    def features(
        self,
        ids: Tensor,
        attention_mask: Tensor,
        segments: Tensor | None,
        decoder_ids: Tensor | None,
    ) -> Tensor:
        """Run the model, and pool each row's states into one vector: [rows, width]."""
        hidden = self._last_states(ids, attention_mask, segments, decoder_ids)
        return pool(hidden, attention_mask, self.config.head.pooling)

    def summarise(self, features: Tensor) -> Tensor:
        """Turn pooled vectors into the classifier's input, by the pooler or else the transform."""
        if self.pooler is None:
            return self.transform(features)
        return self.pooler(features).tanh()

    def logits(self, features: Tensor) -> Tensor:
        """Return the classifier's logits for its input, after dropout and in float32."""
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

    def tag(self, ids: Tensor, attention_mask: Tensor, places: Tensor | None) -> Tensor:
        states = at_places(self.hidden(ids, attention_mask), places)
        return self.logits(self.transform(states))

    def forward(
        self,
        ids: Tensor,
        attention_mask: Tensor | None = None,
        segments: Tensor | None = None,
        decoder_ids: Tensor | None = None,
    ) -> Tensor:
        """Return the [rows, length, vocabulary] logits at every position."""
        states, copies, _ = self.token_states(ids, attention_mask, segments, decoder_ids)
        logits = self.scorer()(states)
        if copies:
            logits = copies.mixed_into(logits)
        return logits.unflatten(0, (len(ids), -1))


def pool(hidden: Tensor, attention_mask: Tensor, pooling: str = "mean") -> Tensor:
    """Return one vector for each row: the `mean` of its tokens', the `first` or the `last`.

    `normed_mean` is the mean as the export of a BERT classifier can compute it.
    """
    if pooling == "normed_mean":
        summed = hidden[:, 0] + MEAN_GAIN * pool(hidden, attention_mask)
        return F.layer_norm(summed, hidden.shape[-1:])
    sizes = attention_mask.sum(dim=1)
    if pooling == "mean":
        return (hidden * attention_mask[..., None]).sum(dim=1) / sizes[:, None]
    if pooling == "first":
        return hidden[:, 0]
    rows = torch.arange(len(hidden), device=hidden.device)
    return hidden[rows, sizes - 1]
