"""Parquet and Arrow. For pretraining, only the column in use is turned into Python objects."""

import json
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from shoestring.readers import context
from shoestring.readers.context import Reading, Record, UnreadableError, too_long
from shoestring.readers.fields import SAMPLE_ROWS, choose_field, with_class_names


def read_columnar(file: IO[bytes], name: str, stored: int, reading: Reading) -> Iterator[Record]:
    columns, number, expanded = None, 0, 0
    has_cut_times = False
    try:
        schema, batches = _open(file, name, stored)
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features", {}) if reading.class_names else {}
        for batch in filter(len, batches):
            if columns is None and not reading.wants_rows:
                sample = _to_rows(batch.slice(0, SAMPLE_ROWS), name)
                field = choose_field([*map(_decoded, sample)], name, Reading(reading.settings))
                columns = [field if field in schema.names else field.partition(".")[0]]
            batch = batch.select(columns or schema.names)
            context.require_sane_expansion(name, expanded := expanded + batch.nbytes, stored)
            if not has_cut_times and _has_nanoseconds(batch):
                has_cut_times = True
                reading.note("Cut times to whole microseconds in", name)
            for start in range(0, len(batch), 256):
                for row in _to_rows(batch.slice(start, 256), name):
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


def _to_rows(batch: pa.RecordBatch, name: str) -> list[dict]:
    """Return the rows as Python objects, whose times hold nothing finer than microseconds."""
    try:
        return _in_microseconds(batch, safe=False).to_pylist()
    except (OverflowError, ValueError) as error:  # such as a date after the year 9999
        raise UnreadableError(
            f"Cannot read a cell of {name}: {error}. Repair it, or drop its column."
        ) from error


def _has_nanoseconds(batch: pa.RecordBatch) -> bool:
    try:
        _in_microseconds(batch, safe=True)
    except pa.ArrowInvalid:
        return True
    return False


def _in_microseconds(batch: pa.RecordBatch, safe: bool) -> pa.Table:
    schema = pa.schema(map(_coarsen_field, batch.schema))
    return pa.Table.from_batches([batch]).cast(schema, safe=safe)


def _coarsen_field(field: pa.Field) -> pa.Field:
    return field.with_type(_coarsen_type(field.type))


def _coarsen_type(kind: pa.DataType) -> pa.DataType:
    """Return the type with microseconds in place of nanoseconds, at any depth."""
    if "[ns" not in str(kind):
        return kind
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    if pa.types.is_duration(kind):
        return pa.duration("us")
    if pa.types.is_time64(kind):
        return pa.time64("us")
    if pa.types.is_struct(kind):
        return pa.struct(map(_coarsen_field, kind))
    if pa.types.is_map(kind):
        return pa.map_(_coarsen_field(kind.key_field), _coarsen_field(kind.item_field))
    if pa.types.is_dictionary(kind):
        return _coarsen_type(kind.value_type)
    return pa.large_list(_coarsen_field(kind.value_field))


def _decoded(row: dict) -> dict:
    """Some writers store strings as bare bytes. Those with zeros are images or hashes."""
    return {
        key: cell.decode(errors="replace") if type(cell) is bytes and b"\0" not in cell else cell
        for key, cell in row.items()
    }
