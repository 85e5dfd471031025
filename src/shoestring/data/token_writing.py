"""Writing a token store, and going on with one that a kill left unfinished."""

import logging
from array import array
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from shoestring.data.checksums import crc32
from shoestring.data.encoding import encoded_pieces
from shoestring.data.journal import Journal
from shoestring.data.texts import Passages
from shoestring.data.tokenizer import Tokenizer
from shoestring.data.tokens import ARRAYS, MANIFEST, VERSION
from shoestring.files import file_sha256, write_json
from shoestring.meter import Meter
from shoestring.settings.units import format_count

log = logging.getLogger(__name__)

Split = Mapping[str, Passages]  # by source
_STREAMS = ("train", "valid")


def write_token_store(
    folder: Path, tokenizer: Tokenizer, train: Split, valid: Split, **facts: Any
) -> None:
    tokenizer.save(folder / "tokenizer.json")
    dtype = np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")
    splits = dict(zip(_STREAMS, (train, valid), strict=True))
    files = [f"{name}{kind}.bin" for name in _STREAMS for kind in ("", "-offsets")]
    with Journal(folder, files) as journal:
        done = dict.fromkeys(_STREAMS, 0) | journal.state  # documents
        rest = {name: _after(splits[name], done[name]) for name in _STREAMS}
        total, left = (
            sum(part.size for name in _STREAMS for part in each[name].values())
            for each in (splits, rest)
        )
        going_on = f"the last {format_count(left)} of " if journal.state else ""
        log.info(f"Tokenizing {going_on}{format_count(total)} bytes of text.")
        meter = Meter("Tokenizing", total, total - left)
        for name in _STREAMS:
            _write_stream(journal, name, rest[name], done, tokenizer, dtype, meter)
        lengths = {name: journal.files[f"{name}.bin"].tell() // dtype.itemsize for name in _STREAMS}
        for name in _STREAMS:
            journal.files[f"{name}-offsets.bin"].write(np.array(lengths[name], "<i8").tobytes())
    (folder / "counts.bin").write_bytes(_counts(folder, train, dtype, tokenizer.size).tobytes())
    manifest = {
        "version": VERSION,
        "dtype": dtype.str,
        "tokenizer_sha256": file_sha256(folder / "tokenizer.json"),
        "checksums": {name: crc32(folder / name) for name in ARRAYS},
        "end_token": tokenizer.end_token,
        **{name: _describe(splits[name], lengths[name]) for name in _STREAMS},
    }
    write_json(folder / MANIFEST, manifest | facts)


def _write_stream(
    journal: Journal,
    name: str,
    split: Split,
    done: dict[str, int],
    tokenizer: Tokenizer,
    dtype: np.dtype,
    meter: Meter,
) -> None:
    tokens, offsets = journal.files[f"{name}.bin"], journal.files[f"{name}-offsets.bin"]
    for batch in encoded_pieces(chain.from_iterable(split.values()), tokenizer):
        whole = max((count for count, piece in enumerate(batch, 1) if piece.closes), default=0)
        for run in filter(None, (batch[:whole], batch[whole:])):
            ids = array("I")
            starts, written = [], tokens.tell() // dtype.itemsize
            for piece in run:
                if piece.opens:
                    starts.append(written + len(ids))
                    ids.append(tokenizer.end_id)
                ids.extend(piece.ids)
            tokens.write(np.asarray(ids).astype(dtype).tobytes())
            offsets.write(np.array(starts, "<i8").tobytes())
            done[name] += len(starts)
            if run[-1].closes:
                journal.note(done)
        meter.advance(sum(len(piece.text.encode()) for piece in batch))


def _after(split: Split, documents: int) -> Split:
    rest = {}
    for name, part in split.items():
        rest[name] = part.with_spans(part.spans[documents:])
        documents = max(0, documents - len(part))
    return rest


def _counts(folder: Path, train: Split, dtype: np.dtype, size: int) -> np.ndarray:
    counts = np.zeros((len(train) or 1, size), dtype="<i8")
    offsets = np.memmap(folder / "train-offsets.bin", "<i8", mode="r")
    bounds = offsets[np.cumsum([0, *map(len, train.values())])]
    with (folder / "train.bin").open("rb") as file:
        for source, left in enumerate(np.diff(bounds)):
            while len(ids := np.fromfile(file, dtype, min(left, 2**20))):
                counts[source] += np.bincount(ids, minlength=size)
                left -= len(ids)
    return counts


def _describe(split: Split, ids: int) -> dict[str, Any]:
    sources = [
        {"name": name, "documents": len(part), "bytes": part.size} for name, part in split.items()
    ]
    whole = {
        "documents": sum(map(len, split.values())),
        "ids": ids,
        "bytes": sum(part.size for part in split.values()),
    }
    return whole | ({"sources": sources} if len(sources) > 1 else {})
