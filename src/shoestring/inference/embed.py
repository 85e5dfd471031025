"""One vector of unit length for each row of a file."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain, groupby, islice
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
from shoestring.readers.context import Reading
from shoestring.readers.sources import find_files
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.store.load_model import open_sentence_encoder
from shoestring.tables.columns import Columns, find_fields, header_names, text_of
from shoestring.tables.examples import Row
from shoestring.tables.rows import stream_rows
from shoestring.tasks.base import padded
from shoestring.tokenizer.special_tokens import Vocabulary, around_text
from shoestring.tokenizer.unknown import Spelling
from shoestring.utils.console import Meter
from shoestring.utils.files import new_file, writing
from shoestring.utils.tally import Tally

log = logging.getLogger(__name__)
Item = TypeVar("Item")

_SAMPLE_ROWS = 1000  # that decide which column holds the text
_WINDOW_ROWS, _WINDOW_BYTES = 8192, 2_000_000  # the most that is sorted by length together
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 32_768  # in a batch; on a CPU, for each two threads
_LONGEST = 2**16  # tokens in a row
_DTYPE = np.dtype("<f4")


class Embedded(NamedTuple):
    vectors: np.ndarray
    cut: int
    empty: int
    unspelt: int


class Embedder:
    """A model with its pooling, on its device."""

    def __init__(self, name: str, request: Request) -> None:
        model, self._tokenizer, self._pipeline = open_sentence_encoder(name, request.settings)
        config, pipeline, settings = model.config, self._pipeline, request.settings
        self._name, self._hardware = name, Hardware.choose(settings)
        self._autocast = nullcontext if settings.precision == "auto" else self._hardware.autocast
        self._model = model.eval().to(self._hardware.device)
        self._layers = nn.Sequential(*pipeline.layers).eval().to(self._hardware.device)
        self._vocab = Vocabulary.of(self._tokenizer)
        self._before, self._after = pipeline.framing or around_text(self._vocab, config)
        # Relative positions and local attention work at any length.
        is_unbounded = config.positions == "relative" or config.window
        longest = _LONGEST if is_unbounded else config.length
        self.length = pipeline.length or usual_length(config)
        if not config.window:
            self.length = min(self.length, config.length)
        framing = len(self._before + self._after)
        if "data.length" in request.given:
            self.length = settings.data.length
            if not framing < self.length <= longest:
                raise InputError(f"Setting data.length: {name} takes {framing + 1} to {longest}.")
        self._room = self.length - framing
        self.cut = Tally()
        self.spelling = Spelling(self._tokenizer)
        self._prompt_size = len(self._tokenize([""])[0])
        self._rows = settings.eval.batch if "eval.batch" in request.given else None
        self._unpooled = 0
        if pipeline.prompt and not pipeline.pools_prompt:
            self._unpooled = len(self._before) + self._prompt_size
        if pipeline.prompt:
            log.info(f"Each text follows the model's prompt {pipeline.prompt!r}.")
        elif pipeline.prompts:
            listed = "; ".join(f"{use}: {text!r}" for use, text in pipeline.prompts.items())
            log.warning(f"{name} has no default prompt. Start your texts with one of: {listed}.")

    def encode(self, texts: Sequence[tuple[str, str]]) -> Iterator[list[int]]:
        """Turn each place and text into the model's input, and count what is lost on the way."""
        spelt = self._tokenize([text for _, text in texts])
        for (place, _), ids in zip(texts, spelt, strict=True):
            if len(ids) > self._room:
                self.cut.add(place)
            self.spelling.add(place, ids[self._prompt_size : self._room])
            yield self._before + ids[: self._room] + self._after or [self._vocab.end]

    @torch.inference_mode()
    def __call__(self, rows: Sequence[list[int]]) -> np.ndarray:
        """Compute the vector of each encoded row, in their order."""
        order = sorted(range(len(rows)), key=lambda place: -len(rows[place]))
        parts = [*map(self._vectors, self._batches([rows[place] for place in order]))]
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

    def _batches(self, longest_first: list[list[int]]) -> Iterator[list[list[int]]]:
        start, on_cpu = 0, _CPU_TOKENS * max(1, torch.get_num_threads() // 2)
        tokens = _ACCELERATOR_TOKENS if self._hardware.is_accelerator else on_cpu
        while start < len(longest_first):
            size = self._rows or max(1, tokens // len(longest_first[start]))
            yield longest_first[start : start + size]
            start += size

    def _vectors(self, rows: list[list[int]]) -> Tensor:
        ids, mask = self._hardware.move(padded(rows, self._vocab.pad))
        with self._autocast():
            hidden = self._model.hidden(ids, mask).float()
        pooled = [_pool(hidden, mask, mode, self._unpooled) for mode in self._pipeline.poolings]
        vectors = self._layers(torch.cat(pooled, dim=1))
        return F.normalize(vectors[:, : self._pipeline.dimensions], dim=1)


def _pool(hidden: Tensor, mask: Tensor, mode: str, start: int) -> Tensor:
    """Over the positions from `start` on, and the last one at least."""
    if mode == "lasttoken":
        return pool(hidden, mask, "last")
    positions = torch.arange(mask.shape[1], device=mask.device)
    starts = (mask.sum(dim=1, keepdim=True) - 1).clamp(max=start)
    if mode == "cls":
        return pool(hidden, positions == starts)
    mask = mask & (positions >= starts)
    if mode == "max":
        return hidden.masked_fill(~mask[..., None], -torch.inf).amax(dim=1)
    means = pool(hidden, torch.where(mask, positions + 1, 0) if mode == "weightedmean" else mask)
    return means * mask.sum(dim=1, keepdim=True).sqrt() if mode == "mean_sqrt_len_tokens" else means


def embed_file(name: str, request: Request, out: Path | None) -> Embedded:
    """All rows are encoded first, into a scratch file, so that a bad one costs no model time."""
    files = [*find_files(request.settings.corpus)]
    embedder = Embedder(name, request)
    with (
        writing(out or Path(tempfile.gettempdir())),
        tempfile.TemporaryFile(dir=out.parent if out else None) as scratch,
    ):
        count, empty = _spool(_read_texts(files, request.settings), embedder, scratch)
        embedder.spelling.settle(name)
        if empty.count:
            log.warning(f"Embedded as an empty text: {empty}.")
        if embedder.cut.count:
            log.warning(f"Cut short to data.length={embedder.length}: {embedder.cut}.")
        meter = Meter("Embedding", scratch.tell())
        scratch.seek(0)

        def blocks() -> Iterator[np.ndarray]:
            for window in _windows(scratch, len):
                yield embedder([*map(json.loads, window)])
                meter.advance(sum(map(len, window)))

        vectors = _save(out, blocks(), count) if out else np.concatenate([*blocks()])
    return Embedded(vectors, embedder.cut.count, empty.count, embedder.spelling.unspelt.count)


def _windows(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    window: list[Item] = []
    size = 0
    for item in items:
        if len(window) == _WINDOW_ROWS or size > _WINDOW_BYTES:
            yield window
            window, size = [], 0
        window.append(item)
        size += size_of(item)
    yield window


def _save(out: Path, blocks: Iterator[np.ndarray], count: int) -> np.ndarray:
    first = next(blocks)
    header = {"descr": _DTYPE.str, "fortran_order": False, "shape": (count, first.shape[1])}
    with new_file(out) as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(block.astype(_DTYPE).tobytes() for block in chain([first], blocks))
    return np.load(out, mmap_mode="r")


def _spool(
    texts: Iterable[tuple[str, str]], embedder: Embedder, scratch: IO[bytes]
) -> tuple[int, Tally]:
    """Write a line of ids for each text. Returns their number, and the empty ones."""
    count = 0
    empty = Tally()
    for window in _windows(texts, lambda each: len(each[1])):
        count += len(window)
        for place, text in window:
            if not text:
                empty.add(place)
        for ids in embedder.encode(window):
            scratch.write(json.dumps(ids, separators=(",", ":")).encode() + b"\n")
    return count, empty


def _read_texts(files: Sequence[Path], settings: Settings) -> Iterator[tuple[str, str]]:
    """Yield the place and the text of each row. Files with the same columns are read alike."""
    names = header_names(settings)
    reading = Reading(settings.data, wants_rows=True, columns=names, must_match=True)
    chosen: dict[frozenset[str], str] = {}
    for _, rows in groupby(stream_rows(files, reading), lambda row: row[0].rpartition(", ")[0]):
        sample = [*islice(rows, _SAMPLE_ROWS)]
        columns = frozenset(name for _, cells in sample for name in cells)
        if columns not in chosen:
            chosen[columns] = _text_column(sample, settings)
        for place, cells in chain(sample, rows):  # the rest, after the sample
            yield place, text_of(cells.get(chosen[columns]))


def _text_column(sample: Sequence[Row], settings: Settings) -> str:
    columns = Columns(sample)
    if named := settings.data.text_field:
        return columns.named(named, "data.text_field")
    if len(columns.values) == 1:  # even if its first rows are empty
        return next(iter(columns.values))
    text, pair, _ = find_fields(sample, settings, None)
    if pair:
        raise columns.unclear("two columns hold text", [text, pair], "data.text_field")
    return text
