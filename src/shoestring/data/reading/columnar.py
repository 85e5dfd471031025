"""Parquet and Arrow. Only the columns in use are turned into Python objects."""

from collections.abc import Iterator
from itertools import chain, count
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from shoestring.data.reading.context import (
    LONGEST_RECORD,
    Damage,
    Reading,
    require_sane_expansion,
    too_long,
)
from shoestring.data.reading.fields import SAMPLE_ROWS, Document, choose_field, read_records
from shoestring.errors import InputError

_BATCH_BYTES = 8_000_000


def read_columnar(file: IO[bytes], name: str, stored: int, reading: Reading) -> Iterator[Document]:
    head = file.read(6)
    file.seek(0)
    try:
        batches = _parquet(file, name, stored) if head.startswith(b"PAR1") else _arrow(file, head)
        first = next((batch for batch in batches if len(batch)), None)
        if first is None:
            return
        field, columns = None, first.schema.names
        if reading.rows is None:
            field = choose_field(_as_text(first.slice(0, SAMPLE_ROWS)).to_pylist(), name, reading)
            columns = [field if field in columns else field.partition(".")[0]]
        rows = _rows(chain([first], batches), columns, name, stored)
        records = zip((f"row {number}" for number in count(1)), rows, strict=False)
        yield from read_records(records, Damage(name, reading), reading, field)
    except MemoryError:
        raise too_long(name) from None
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(f"Cannot read {name}: {error}. Repair it or leave it out.") from error


def _parquet(file: IO[bytes], name: str, stored: int) -> Iterator[pa.RecordBatch]:
    table = pq.ParquetFile(file, buffer_size=2**20)
    groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
    if any(group.total_byte_size > 4 * LONGEST_RECORD * group.num_rows > 0 for group in groups):
        raise too_long(name)
    size = sum(group.total_byte_size for group in groups)
    require_sane_expansion(name, size, stored)
    rows = max(1, min(1000, _BATCH_BYTES * table.metadata.num_rows // max(1, size)))
    return table.iter_batches(rows, use_threads=False)


def _arrow(file: IO[bytes], head: bytes) -> Iterator[pa.RecordBatch]:
    if head != b"ARROW1":
        return iter(pa.ipc.open_stream(file))
    table = pa.ipc.open_file(file)
    return (table.get_batch(index) for index in range(table.num_record_batches))


def _rows(
    batches: Iterator[pa.RecordBatch], columns: list[str], name: str, stored: int
) -> Iterator[dict]:
    expanded = 0
    for batch in batches:
        batch = _as_text(batch.select(columns))
        require_sane_expansion(name, expanded := expanded + batch.nbytes, stored)
        for start in range(0, len(batch), 256):
            yield from batch.slice(start, 256).to_pylist()


def _as_text(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Some writers store strings as bare bytes."""
    for index, field in enumerate(batch.schema):
        if pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type):
            texts = [cell and cell.decode(errors="replace") for cell in batch[index].to_pylist()]
            if not any("\0" in text for text in texts if text):  # an image or a hash
                batch = batch.set_column(index, field.name, pa.array(texts, pa.large_string()))
    return batch
