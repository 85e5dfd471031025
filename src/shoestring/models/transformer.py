"""The model of every family: an embedding, one stack or two, and heads."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.models.attention import KeyValueCache
from shoestring.models.blocks import Depth, Stack
from shoestring.models.embedding import Embedding, Spelling, once_each
from shoestring.models.layers import Head, HeadTransform, Projection
from shoestring.models.pointer import Copies, Pointer
from shoestring.settings.architecture import Architecture

_SPARSE_FROM = 256  # rows


class Transformer(nn.Module):
    """Its matrices are not set yet: see `building`."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape, width = shape, shape.width
        self.depth = Depth()
        self.embedding = Embedding(shape)
        self.stack = Stack(shape, shape.layers, shape.family == "decoder", self.depth)
        self.decoder = (
            Stack(shape, shape.decoder_layers, True, self.depth) if shape.decoder_layers else None
        )
        has_transform = shape.head_transform or (shape.embedding_width and shape.token_head)
        self.transform = HeadTransform(shape) if has_transform else nn.Identity()
        self.head = self.head_bias = self.head_spelling = self.pointer = None
        if shape.token_head and not shape.tied:
            self.head = Head(shape.table_width, shape.vocab_size, is_output=True)
            self.head_spelling = Spelling(shape.vocab_size, width) if shape.spelling else None
        if shape.token_head and shape.pointer_width:
            self.pointer = Pointer(width, shape.pointer_width)
        if shape.token_head and shape.head_bias:
            self.head_bias = nn.Parameter(torch.zeros(shape.vocab_size))
        self.pooler = Projection(width, width, bias=True) if shape.pooler else None
        self.order = Projection(width, 2, bias=True) if shape.order_head else None
        self.classifier = None
        if shape.labels:
            self.classifier = Projection(width, len(shape.labels), bias=shape.family != "decoder")

    @property
    def head_weight(self) -> Tensor:
        if self.head_spelling is None:
            return self._head_table.weight
        return self._head_table.weight + self.head_spelling.of_every_token()

    def head_rows(self, ids: Tensor) -> Tensor:
        return once_each(self._head_rows, ids) if self._head_table.sparse else self._head_rows(ids)

    def _head_rows(self, ids: Tensor) -> Tensor:
        rows = F.embedding(ids, self._head_table.weight, sparse=self._head_table.sparse)
        return rows if self.head_spelling is None else rows + self.head_spelling(ids)

    @property
    def _head_table(self) -> nn.Embedding | Head:
        return self.embedding.tokens if self.head is None else self.head

    def give_sparse_gradients(self) -> None:
        for table in self.modules():
            if isinstance(table, nn.Embedding | Head):
                table.sparse = table.weight.shape[0] >= _SPARSE_FROM

    @property
    def device(self) -> torch.device:
        return self.embedding.tokens.weight.device

    @property
    def active_shape(self) -> Architecture:
        """With only the blocks that a pass would run now."""
        depths = (self.shape.layers, self.shape.decoder_layers)
        first, second = (len(self.depth.active(layers, self.training)) for layers in depths)
        is_whole = (first, second) == depths
        return self.shape if is_whole else replace(self.shape, layers=first, decoder_layers=second)

    def blocks(self) -> list[nn.Module]:
        return [*self.stack.blocks, *(self.decoder.blocks if self.decoder else ())]

    def hidden(
        self,
        ids: Tensor,
        real: Tensor | None = None,
        segments: Tensor | None = None,
        caches: Sequence[KeyValueCache] = (),
    ) -> Tensor:
        """[rows, length] ids to the [rows, length, width] states of the first or only stack."""
        start = caches[0].length if caches else 0
        return self.stack(self.embedding(ids, start, segments), real, caches)

    def decoded(
        self,
        ids: Tensor,
        source: Tensor,
        source_real: Tensor | None = None,
        caches: Sequence[KeyValueCache] = (),
    ) -> Tensor:
        """The states of an encoder-decoder's second stack, given those of its first."""
        assert self.decoder is not None
        return self.decoder(self.embedding(ids), None, caches, source, source_real)

    def head_input(self, hidden: Tensor) -> Tensor:
        hidden = self.transform(hidden)
        return hidden * self.shape.width**-0.5 if self.shape.scaled_head else hidden

    def scorer(self) -> Callable[[Tensor], Tensor]:
        """From states to logits. Making it can cost more than using it, so keep it."""
        head = self.head_weight
        return lambda hidden: F.linear(self.head_input(hidden), head, self.head_bias)

    def copies(self, hidden: Tensor, ids: Tensor) -> Copies | None:
        """What each position of these whole rows would copy, if the model can."""
        return None if self.pointer is None else self.pointer(hidden, ids)

    def pooled(self, hidden: Tensor) -> Tensor:
        assert self.pooler is not None
        return self.pooler(hidden[:, 0]).tanh()

    def classify(
        self, ids: Tensor, real: Tensor, segments: Tensor | None, decoder_ids: Tensor | None
    ) -> Tensor:
        """[rows, labels] logits, as the stock class for sequences computes them."""
        assert self.classifier is not None
        hidden = self.hidden(ids, real, segments)
        if decoder_ids is not None:
            hidden = self.decoded(decoder_ids, hidden, real)
        sizes = real.sum(dim=1)
        if self.shape.pooling == "mean":
            summary = (hidden * real[..., None]).sum(dim=1) / sizes[:, None]
        else:
            rows = torch.arange(len(ids), device=ids.device)
            summary = hidden[:, 0] if self.shape.pooling == "first" else hidden[rows, sizes - 1]
        summary = self.transform(summary) if self.pooler is None else self.pooler(summary).tanh()
        return self.classifier(F.dropout(summary, self.shape.dropout, self.training)).float()

    def forward(
        self,
        ids: Tensor,
        real: Tensor | None = None,
        segments: Tensor | None = None,
        decoder_ids: Tensor | None = None,
    ) -> Tensor:
        """Logits at every position."""
        hidden = self.hidden(ids, real, segments)
        if decoder_ids is not None:
            return self.scorer()(self.decoded(decoder_ids, hidden, real))
        logits, copies = self.scorer()(hidden), self.copies(hidden, ids)
        return copies.mixed_into(logits.flatten(0, 1)).view_as(logits) if copies else logits
