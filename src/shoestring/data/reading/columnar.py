"""Parquet and Arrow. For pretraining, only the column in use is turned into Python objects."""

import json
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from shoestring.data.reading import context
from shoestring.data.reading.context import Reading, Record, UnreadableError, too_long
from shoestring.data.reading.fields import SAMPLE_ROWS, choose_field, with_class_names


def read_columnar(file: IO[bytes], name: str, stored: int, reading: Reading) -> Iterator[Record]:
    columns, number, expanded = None, 0, 0
    try:
        schema, batches = _open(file, name, stored)
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features", {}) if reading.class_names else {}
        for batch in filter(len, batches):
            if columns is None and not reading.wants_rows:
                sample = batch.slice(0, SAMPLE_ROWS).to_pylist()
                field = choose_field([*map(_decoded, sample)], name, Reading(reading.settings))
                columns = [field if field in schema.names else field.partition(".")[0]]
            batch = batch.select(columns or schema.names)
            context.require_sane_expansion(name, expanded := expanded + batch.nbytes, stored)
            for start in range(0, len(batch), 256):
                for row in batch.slice(start, 256).to_pylist():
                    yield f"row {(number := number + 1)}", with_class_names(_decoded(row), features)
    except MemoryError:
        raise too_long(name) from None
    except pa.ArrowException as error:
        raise UnreadableError(f"Cannot read {name}: {error}. Repair it.") from error


def _open(file: IO[bytes], name: str, stored: int) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    head, _ = file.read(6), file.seek(0)
    if head == b"ARROW1":
        table = pa.ipc.open_file(file)
        return table.schema, map(table.get_batch, range(table.num_record_batches))
    if not head.startswith(b"PAR1"):
        return (stream := pa.ipc.open_stream(file)).schema, iter(stream)
    table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    groups = [*map(table.metadata.row_group, range(table.num_row_groups))]
    if any(
        each.total_byte_size > 4 * context.LONGEST_RECORD * each.num_rows > 0 for each in groups
    ):
        raise too_long(name)
    context.require_sane_expansion(name, size := sum(g.total_byte_size for g in groups), stored)
    rows = max(1, min(1000, 8_000_000 * table.metadata.num_rows // max(1, size)))
    return table.schema_arrow, table.iter_batches(rows, use_threads=False)


def _decoded(row: dict) -> dict:
    """Some writers store strings as bare bytes. Those with zeros are images or hashes."""
    return {
        key: cell.decode(errors="replace") if type(cell) is bytes and b"\0" not in cell else cell
        for key, cell in row.items()
    }
