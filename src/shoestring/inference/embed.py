"""One vector of unit length for each row of a file."""

import json
import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoestring.checkpoint.load_model import open_sentence_encoder
from shoestring.data.reading.context import Reading
from shoestring.data.reading.sources import find_files
from shoestring.distributed.device import Hardware
from shoestring.errors import InputError, ShoestringError
from shoestring.hub.sentence import usual_length
from shoestring.models.transformer import pool
from shoestring.settings.request import Request
from shoestring.settings.schema import Settings
from shoestring.tasks.base import padded
from shoestring.tasks.columns import Columns, find_fields, header_names, text_of
from shoestring.tasks.examples import Row
from shoestring.tasks.rows import stream_rows
from shoestring.tokenizer.special_tokens import Vocabulary, around_text
from shoestring.utils.console import Meter
from shoestring.utils.files import PARTIAL, sync, writing
from shoestring.utils.units import counted

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 1000  # that decide which column holds the text
_WINDOW_ROWS, _WINDOW_BYTES = 8192, 2_000_000  # the most that is sorted by length together
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 32_768  # in a batch; on a CPU, for each two threads
_DTYPE = np.dtype("<f4")


class Embedded(NamedTuple):
    vectors: np.ndarray
    cut: int
    empty: int


@dataclass
class _Tally:
    count: int = 0
    first: str = ""

    def add(self, place: str) -> None:
        self.count, self.first = self.count + 1, self.first or place

    def __str__(self) -> str:
        return f"{counted(self.count, 'row')}, the first at {self.first}"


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
        self.length = min(pipeline.length or usual_length(config), config.length)
        if "data.length" in request.given:
            self.length, shortest = settings.data.length, len(self._before + self._after) + 1
            longest = 2**16 if config.positions == "relative" else config.length
            if not shortest <= self.length <= longest:
                raise InputError(f"Setting data.length: {name} takes {shortest} to {longest}.")
        self._rows = settings.eval.batch if "eval.batch" in request.given else None
        self._unpooled = 0
        if pipeline.prompt and not pipeline.pools_prompt:
            self._unpooled = len(self._before) + len(self._tokenize([""])[0])
        if pipeline.prompt:
            log.info(f"Each text follows the model's prompt {pipeline.prompt!r}.")
        elif pipeline.prompts:
            listed = "; ".join(f"{use}: {text!r}" for use, text in pipeline.prompts.items())
            log.warning(f"{name} has no default prompt. Start your texts with one of: {listed}.")

    @torch.inference_mode()
    def __call__(self, texts: Sequence[str]) -> tuple[np.ndarray, list[int]]:
        """The vectors in the order of the texts, and the places of those that were cut."""
        room, whole = self.length - len(self._before + self._after), self._tokenize(texts)
        rows = [self._before + ids[:room] + self._after or [self._vocab.end] for ids in whole]
        order = sorted(range(len(rows)), key=lambda place: -len(rows[place]))
        parts = [*map(self._vectors, self._batches([rows[place] for place in order]))]
        vectors = torch.cat(parts).cpu()[torch.tensor(order).argsort()]
        if not vectors.isfinite().all():
            raise ShoestringError(
                f"{self._name} gives vectors that are not numbers. Use precision=fp32, or another "
                "model."
            )
        return vectors.numpy(), [place for place, ids in enumerate(whole) if len(ids) > room]

    def _tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        prompted = [self._pipeline.prompt + text for text in texts]
        lower = self._pipeline.lower_case
        return self._tokenizer.encode_all([text.lower() if lower else text for text in prompted])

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
    """All rows are read first, into a scratch file, so that a bad one costs no model time."""
    files, cut = [*find_files(request.settings.corpus)], _Tally()
    embedder = Embedder(name, request)
    with (
        writing(out or Path(tempfile.gettempdir())),
        tempfile.TemporaryFile(dir=out.parent if out else None) as scratch,
    ):
        count, empty = _spool(files, request.settings, scratch)
        meter = Meter("Embedding", scratch.tell())
        scratch.seek(0)

        def blocks() -> Iterator[np.ndarray]:
            for window in _windows(scratch):
                places, texts = zip(*map(json.loads, window), strict=True)
                vectors, too_long = embedder(texts)
                for place in too_long:
                    cut.add(places[place])
                meter.advance(sum(map(len, window)))
                yield vectors

        vectors = _saved(out, blocks(), count) if out else np.concatenate([*blocks()])
    if empty.count:
        log.warning(f"Embedded as an empty text: {empty}.")
    if cut.count:
        log.warning(f"Cut short to data.length={embedder.length}: {cut}.")
    return Embedded(vectors, cut.count, empty.count)


def _windows(lines: Iterable[bytes]) -> Iterator[list[bytes]]:
    window: list[bytes] = []
    size = 0
    for line in lines:
        if len(window) == _WINDOW_ROWS or size > _WINDOW_BYTES:
            yield window
            window, size = [], 0
        window.append(line)
        size += len(line)
    yield window


def _saved(out: Path, blocks: Iterator[np.ndarray], count: int) -> np.ndarray:
    """The file gets its name once it is whole."""
    first, partial = next(blocks), out.with_name(f".{out.name}{PARTIAL}")
    header = {"descr": _DTYPE.str, "fortran_order": False, "shape": (count, first.shape[1])}
    try:
        with partial.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(block.astype(_DTYPE).tobytes() for block in chain([first], blocks))
        sync(partial)
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)
    return np.load(out, mmap_mode="r")


def _spool(files: Sequence[Path], settings: Settings, scratch: IO[bytes]) -> tuple[int, _Tally]:
    """Write each row's place and text. Returns their number, and the empty ones."""
    count, empty = 0, _Tally()
    for file in files:
        reading = Reading(settings.data, wants_rows=True, columns=header_names(settings))
        rows = stream_rows([file], reading, must_match=True)
        column = _text_column(sample := [*islice(rows, _SAMPLE_ROWS)], settings)
        for place, cells in chain(sample, rows):
            if not (text := text_of(cells.get(column))):
                empty.add(place)
            scratch.write(json.dumps([place, text]).encode() + b"\n")
            count += 1
    return count, empty


def _text_column(sample: Sequence[Row], settings: Settings) -> str:
    columns = Columns(sample)
    if named := settings.data.text_field:
        return columns.named(named, "data.text_field")
    text, pair, _ = find_fields(sample, settings, None)
    if pair:
        raise columns.unclear("two columns hold text", [text, pair], "data.text_field")
    return text
