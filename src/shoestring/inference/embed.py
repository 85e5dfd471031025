"""One vector of unit length for each row of a file."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.distributed.device import Hardware
from shoestring.errors import InputError, ShoestringError
from shoestring.hub.sentence import usual_length
from shoestring.models.transformer import pool
from shoestring.readers.places import Place
from shoestring.readers.sources import find_files
from shoestring.settings.request import Request
from shoestring.store.load_model import open_sentence_encoder
from shoestring.tables.texts import stream_texts
from shoestring.tasks.base import padded
from shoestring.tokenizer.special_tokens import Vocabulary, around_text
from shoestring.tokenizer.unknown import Spelling
from shoestring.utils.console import Meter
from shoestring.utils.files import new_file, writing
from shoestring.utils.tally import Tally

log = logging.getLogger(__name__)
Item = TypeVar("Item")

# The most that is sorted by length together.
_WINDOW_ROWS = 8192
_WINDOW_BYTES = 2_000_000
_CPU_TOKENS = 1024  # in a batch, for each two threads
_ACCELERATOR_TOKENS = 32_768  # in a batch
_LONGEST = 2**16  # tokens in a row
_DTYPE = np.dtype("<f4")


class Embedded(NamedTuple):
    """The vectors, and the numbers of rows that were cut short, empty or not wholly spelt."""

    vectors: np.ndarray
    cut: int
    empty: int
    unspelt: int


class Embedder:
    """A model with its pooling, on its device."""

    def __init__(self, name: str, request: Request) -> None:
        settings = request.settings
        model, self._tokenizer, self._pipeline = open_sentence_encoder(name, settings)
        self._name = name
        self._hardware = Hardware.choose(settings)
        self._autocast = nullcontext if settings.precision == "auto" else self._hardware.autocast
        self._model = model.eval().to(self._hardware.device)
        self._layers = nn.Sequential(*self._pipeline.layers).eval().to(self._hardware.device)
        self._vocab = Vocabulary.of(self._tokenizer)
        self._before, self._after = self._pipeline.framing or around_text(self._vocab, model.config)
        framing = len(self._before) + len(self._after)
        self.length = self._choose_length(request, framing)
        self._room = self.length - framing  # for the prompt and the text
        self._prompt_size = len(self._tokenize([""])[0])
        self._unpooled = 0  # tokens at the start of a row that the pooling leaves out
        if self._pipeline.prompt and not self._pipeline.pools_prompt:
            self._unpooled = len(self._before) + self._prompt_size
        self._batch_rows = settings.eval.batch if request.is_given("eval.batch") else None
        self.cut = Tally()
        self.spelling = Spelling(self._tokenizer)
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
        length = self._pipeline.length or usual_length(config)
        if config.window:
            return length
        return min(length, config.length)

    def _report_prompt(self) -> None:
        pipeline = self._pipeline
        if pipeline.prompt:
            log.info(f"Each text follows the model's prompt {pipeline.prompt!r}.")
        elif pipeline.prompts:
            listed = "; ".join(f"{use}: {text!r}" for use, text in pipeline.prompts.items())
            log.warning(
                f"{self._name} has no default prompt. Start your texts with one of: {listed}."
            )

    def encode(self, texts: Sequence[tuple[Place, str]]) -> Iterator[list[int]]:
        """Turn each place and text into the model's input, and count what is lost on the way."""
        spelt = self._tokenize([text for _, text in texts])
        for (place, _), ids in zip(texts, spelt, strict=True):
            if len(ids) > self._room:
                self.cut.add(place)
            self.spelling.add(place, ids[self._prompt_size : self._room])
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
        prompted = [self._pipeline.prompt + text for text in texts]
        if self._pipeline.lower_case:
            prompted = [text.lower() for text in prompted]
        return self._tokenizer.encode_enough(prompted, self._room)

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
        pooled = [_pool(hidden, mask, mode, self._unpooled) for mode in self._pipeline.poolings]
        vectors = self._layers(torch.cat(pooled, dim=1))
        return F.normalize(vectors[:, : self._pipeline.dimensions], dim=1)


def _pool(hidden: Tensor, mask: Tensor, mode: str, start: int) -> Tensor:
    """Pool in a `mode` of sentence-transformers, from position `start` on or else the last one."""
    if mode == "lasttoken":
        return pool(hidden, mask, "last")
    positions = torch.arange(mask.shape[1], device=mask.device)
    starts = (mask.sum(dim=1, keepdim=True) - 1).clamp(max=start)
    if mode == "cls":
        return pool(hidden, positions == starts)
    mask = mask & (positions >= starts)
    if mode == "max":
        return hidden.masked_fill(~mask[..., None], -torch.inf).amax(dim=1)
    if mode == "weightedmean":
        return pool(hidden, torch.where(mask, positions + 1, 0))
    if mode == "mean_sqrt_len_tokens":
        return pool(hidden, mask) * mask.sum(dim=1, keepdim=True).sqrt()
    return pool(hidden, mask)


def embed_file(name: str, request: Request, out: Path | None) -> Embedded:
    """Embed each row of the request's files with the model `name`, into `out` if it is given.

    All rows are encoded first, into a scratch file, so that a bad one costs no model time.
    """
    files = list(find_files(request.settings.corpus))
    embedder = Embedder(name, request)
    folder = out.parent if out else Path(tempfile.gettempdir())
    with writing(out or folder), tempfile.TemporaryFile(dir=folder) as scratch:
        count, empty = _spool_ids(stream_texts(files, request.settings), embedder, scratch)
        embedder.spelling.settle(name)
        if empty.count:
            log.warning(f"Embedded as an empty text: {empty}.")
        if embedder.cut.count:
            log.warning(f"Cut short to data.length={embedder.length}: {embedder.cut}.")
        blocks = _embed_spooled(embedder, scratch)
        vectors = _save_vectors(out, blocks, count) if out else np.concatenate(list(blocks))
    return Embedded(vectors, embedder.cut.count, empty.count, embedder.spelling.unspelt.count)


def _spool_ids(
    texts: Iterable[tuple[Place, str]], embedder: Embedder, scratch: IO[bytes]
) -> tuple[int, Tally]:
    """Write a line of ids for each text. Return their number, and a tally of the empty ones."""
    count = 0
    empty = Tally()
    for window in _split_into_windows(texts, lambda each: len(each[1])):
        count += len(window)
        for place, text in window:
            if not text:
                empty.add(place)
        for ids in embedder.encode(window):
            scratch.write(json.dumps(ids, separators=(",", ":")).encode() + b"\n")
    return count, empty


def _embed_spooled(embedder: Embedder, scratch: IO[bytes]) -> Iterator[np.ndarray]:
    """Yield blocks of vectors for the lines that `_spool_ids` has just written."""
    meter = Meter("Embedding", scratch.tell())
    scratch.seek(0)
    for lines in _split_into_windows(scratch, len):
        yield embedder([json.loads(line) for line in lines])
        meter.advance(sum(map(len, lines)))


def _split_into_windows(
    items: Iterable[Item], size_of: Callable[[Item], int]
) -> Iterator[list[Item]]:
    """Yield the items in lists of a bounded number and size."""
    window: list[Item] = []
    size = 0
    for item in items:
        if len(window) == _WINDOW_ROWS or size > _WINDOW_BYTES:
            yield window
            window = []
            size = 0
        window.append(item)
        size += size_of(item)
    yield window


def _save_vectors(out: Path, blocks: Iterator[np.ndarray], count: int) -> np.ndarray:
    """Write `count` vectors to a .npy file block by block, and return it mapped into memory."""
    first = next(blocks)
    header = {"descr": _DTYPE.str, "fortran_order": False, "shape": (count, first.shape[1])}
    with new_file(out) as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(block.astype(_DTYPE).tobytes() for block in chain([first], blocks))
    return np.load(out, mmap_mode="r")
