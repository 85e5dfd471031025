"""What an ONNX export computes from ids and a mask, and the tokenizer that makes those."""

import tokenizers
from tokenizers import normalizers
from tokenizers.processors import TemplateProcessing
from torch import Tensor, nn

from shoestring.errors import InputError
from shoestring.hub.sentence import Pipeline, usual_length
from shoestring.hub.tokenizer import make_framing_backend
from shoestring.models.base import Model
from shoestring.store.load_model import Opened
from shoestring.tokenizer.special_tokens import (
    Vocabulary,
    around_text,
    find_second_segment,
    template,
)

_LEAST_TRACED_LENGTH = 8


class Graph(nn.Module):
    """A model from `input_ids` and `attention_mask` to one output."""

    output = "logits"

    def __init__(self, opened: Opened, length: int) -> None:
        super().__init__()
        self.model: Model = opened.model
        self.length = length
        self.vocab = Vocabulary.of(opened.tokenizer)
        self.tokenizer = self._make_tokenizer(opened)
        self.tokenizer.enable_truncation(length)
        pad_token = opened.tokenizer.backend.id_to_token(self.vocab.pad)
        self.tokenizer.enable_padding(pad_id=self.vocab.pad, pad_token=pad_token)

    @property
    def traced_length(self) -> int:
        """A length at which the model takes the path that is right for every length."""
        config = self.model.config
        if config.window:  # shorter rows skip the window's mask
            return config.window + _LEAST_TRACED_LENGTH
        return min(_LEAST_TRACED_LENGTH, config.length)

    def _make_tokenizer(self, opened: Opened) -> tokenizers.Tokenizer:
        backend = make_framing_backend(opened.tokenizer, self.model.config)
        _normalize_first(backend, [normalizers.Strip()])  # as the readers do
        return backend


class Classifier(Graph):
    """Gives [rows, labels] logits."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        mask = attention_mask.bool()
        return self.model.classify(input_ids, mask, self._find_segments(input_ids), None)

    def _find_segments(self, ids: Tensor) -> Tensor | None:
        """Mark the second text of a pair, which follows the first separator."""
        config = self.model.config
        if config.segments < 2 or find_second_segment(config) >= len(template(config, True)):
            return None
        is_separator = (ids == self.vocab.separator).long()
        return (is_separator.cumsum(dim=1) > is_separator).long()


class Tagger(Graph):
    """Gives [rows, length, labels] logits."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        logits = self.model.tag(input_ids, attention_mask.bool(), None)
        return logits.reshape(*input_ids.shape, logits.shape[-1])

    def _make_tokenizer(self, opened: Opened) -> tokenizers.Tokenizer:
        return make_framing_backend(opened.tokenizer, self.model.config)


class VectorMaker(Graph):
    """Gives [rows, dimensions] vectors of unit length."""

    output = "vectors"

    def __init__(self, opened: Opened, length: int) -> None:
        super().__init__(opened, length)
        self.pipeline = opened.require_pipeline()
        self.layers = nn.ModuleList(self.pipeline.layers)  # so that their weights are exported
        self.unpooled = self.pipeline.count_unpooled(opened.tokenizer, self._framing(opened)[0])

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        mask = attention_mask.bool()
        return self.pipeline.make_vectors(self.model.hidden(input_ids, mask), mask, self.unpooled)

    def _framing(self, opened: Opened) -> tuple[list[int], list[int]]:
        return opened.require_pipeline().framing or around_text(self.vocab, self.model.config)

    def _make_tokenizer(self, opened: Opened) -> tokenizers.Tokenizer:
        """Return a tokenizer that also does what the model's pipeline does before it."""
        backend = tokenizers.Tokenizer.from_str(opened.tokenizer.backend.to_str())
        _normalize_first(backend, _list_text_steps(opened.require_pipeline()))
        before, after = self._framing(opened)
        around = {"before": before, "after": after}
        backend.post_processor = TemplateProcessing(
            single="before $A after",
            special_tokens=[
                {"id": name, "ids": ids, "tokens": [backend.id_to_token(each) for each in ids]}
                for name, ids in around.items()
            ],
        )
        return backend


def build_graph(opened: Opened, name: str) -> Graph:
    """Return the graph for a model's head. Refuse a model that writes text."""
    config = opened.model.config
    if config.decoder_layers or (config.causal and config.head.predicts_tokens):
        raise InputError(
            f"{name} has a decoder that writes text, and --format onnx is for classifiers, taggers "
            "and embedders. Use --format gguf or transformers."
        )
    length = usual_length(config)
    if config.head.tags_tokens:
        return Tagger(opened, length)
    if config.head.labels:
        return Classifier(opened, length)
    return VectorMaker(opened, opened.require_pipeline().usual_length(config))


def _list_text_steps(pipeline: Pipeline) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = [normalizers.Strip()]
    if pipeline.prompt:
        steps.append(normalizers.Prepend(pipeline.prompt))
    if pipeline.lower_case:
        steps.append(normalizers.Lowercase())
    return steps


def _normalize_first(backend: tokenizers.Tokenizer, steps: list[normalizers.Normalizer]) -> None:
    """Put these steps before the tokenizer's own normalizer."""
    if backend.normalizer is not None:
        steps = [*steps, backend.normalizer]
    backend.normalizer = normalizers.Sequence(steps)
