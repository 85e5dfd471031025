"""One vector of unit length for each text."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from shoestring.distributed.device import Hardware
from shoestring.errors import InputError, ShoestringError
from shoestring.readers.places import Row
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.store.load_model import Opened
from shoestring.tables.texts import Text, read_texts
from shoestring.tasks.base import padded
from shoestring.tokenizer.special_tokens import Vocabulary, around_text
from shoestring.tokenizer.unknown import Spelling
from shoestring.utils.tally import Tally

log = logging.getLogger(__name__)

_CPU_TOKENS = 1024  # in a batch, for each two threads
_ACCELERATOR_TOKENS = 32_768  # in a batch
_LONGEST = 2**16  # tokens in a row


@dataclass
class Losses:
    """What was lost of the texts of one call."""

    spelling: Spelling
    cut: Tally = field(default_factory=Tally)
    empty: Tally = field(default_factory=Tally)


class Embedder:
    """A model with its pooling, on its device."""

    def __init__(self, opened: Opened, name: str, request: Request) -> None:
        settings = request.settings
        self._pipeline = opened.require_pipeline()
        self._model = opened.model
        self._tokenizer = opened.tokenizer
        self._name = name
        self._hardware = Hardware.choose(settings)
        self._autocast = nullcontext if settings.precision == "auto" else self._hardware.autocast
        for layer in self._pipeline.layers:
            layer.eval().to(self._hardware.device)
        self._vocab = Vocabulary.of(self._tokenizer)
        usual_framing = around_text(self._vocab, self._model.config)
        self._before, self._after = self._pipeline.framing or usual_framing
        framing = len(self._before) + len(self._after)
        self.length = self._choose_length(request, framing)
        self._room = self.length - framing  # for the prompt and the text
        self._prompt_size = len(self._tokenize([""])[0])
        self._unpooled = self._pipeline.count_unpooled(self._tokenizer, self._before)
        self._batch_rows = settings.eval.batch if request.is_given("eval.batch") else None
        self._report_prompt()

    def _choose_length(self, request: Request, framing: int) -> int:
        """Return the tokens in a row: the user's `data.length`, or else the model's usual one."""
        config = self._model.config
        if request.is_given("data.length"):
            longest = config.length
            if config.positions == "relative" or config.window:  # these work at any length
                longest = _LONGEST
            length = request.settings.data.length
            if not framing < length <= longest:
                raise InputError(
                    f"Setting data.length: {self._name} takes {framing + 1} to {longest}."
                )
            return length
        return self._pipeline.usual_length(config)

    def _report_prompt(self) -> None:
        pipeline = self._pipeline
        if pipeline.prompt:
            log.info(f"Each text follows the model's prompt {pipeline.prompt!r}.")
        elif pipeline.prompts:
            listed = "; ".join(f"{use}: {text!r}" for use, text in pipeline.prompts.items())
            log.warning(
                f"{self._name} has no default prompt. Start your texts with one of: {listed}."
            )

    @contextmanager
    def counting_losses(self) -> Iterator[Losses]:
        """Yield what `encode` counts in, and then report it, or refuse unreadable texts."""
        losses = Losses(Spelling(self._tokenizer))
        yield losses
        losses.spelling.settle(self._name)
        if losses.empty.count:
            log.warning(f"Embedded as an empty text: {losses.empty}.")
        if losses.cut.count:
            log.warning(f"Cut short to data.length={self.length}: {losses.cut}.")

    def encode(self, texts: Sequence[Text], losses: Losses) -> Iterator[list[int]]:
        """Turn each text into the model's input, and count what is lost on the way."""
        spelt = self._tokenize([each.text for each in texts])
        for (place, text, _), ids in zip(texts, spelt, strict=True):
            if not text:
                losses.empty.add(place)
            if len(ids) > self._room:
                losses.cut.add(place)
            losses.spelling.add(place, ids[self._prompt_size : self._room])
            framed = self._before + ids[: self._room] + self._after
            yield framed or [self._vocab.end]

    @torch.inference_mode()
    def __call__(self, rows: Sequence[list[int]]) -> np.ndarray:
        """Compute the vector of each encoded row, in their order."""
        order = sorted(range(len(rows)), key=lambda place: -len(rows[place]))
        batches = self._split_into_batches([rows[place] for place in order])
        parts = [self._embed_batch(batch) for batch in batches]
        vectors = torch.cat(parts).cpu()[torch.tensor(order).argsort()]
        if not vectors.isfinite().all():
            raise ShoestringError(
                f"{self._name} gives vectors that are not numbers. Use precision=fp32, or another "
                "model."
            )
        return vectors.numpy()

    def _tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        return self._tokenizer.encode_enough(map(self._pipeline.prepare_text, texts), self._room)

    def _split_into_batches(self, longest_first: list[list[int]]) -> Iterator[list[list[int]]]:
        """Yield batches of about the same number of tokens, unless the user set their rows."""
        tokens = _CPU_TOKENS * max(1, torch.get_num_threads() // 2)
        if self._hardware.is_accelerator:
            tokens = _ACCELERATOR_TOKENS
        start = 0
        while start < len(longest_first):
            size = self._batch_rows or max(1, tokens // len(longest_first[start]))
            yield longest_first[start : start + size]
            start += size

    def _embed_batch(self, rows: list[list[int]]) -> Tensor:
        ids, mask = self._hardware.move(padded(rows, self._vocab.pad))
        with self._autocast():
            hidden = self._model.hidden(ids, mask).float()
        return self._pipeline.make_vectors(hidden, mask, self._unpooled)


def embed_rows(embedder: Embedder, rows: list[Row], settings: Settings) -> np.ndarray:
    """Return the vector of each row's text."""
    if not rows:
        return embedder([[0]])[:0]
    with embedder.counting_losses() as losses:
        encoded = list(embedder.encode(read_texts(rows, settings), losses))
    return embedder(encoded)
