"""Parquet and Arrow. For pretraining, only the column in use is turned into Python objects."""

import json
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from shoestring.readers import limits
from shoestring.readers.context import Reading, UnreadableError
from shoestring.readers.fields import SAMPLE_ROWS, SURE, plain, with_class_names
from shoestring.readers.places import Place, Record
from shoestring.readers.text_field import choose_text_field, has_usual_name

_BATCH_ROWS = 1000  # at most
_BATCH_BYTES = 8_000_000  # about
_CONVERTED_ROWS = 256  # that are Python objects at a time
_WIDEST_CHARACTER = 4  # bytes, in UTF-8


def read_columnar(
    file: IO[bytes], name: str, stored_bytes: int, reading: Reading
) -> Iterator[Record]:
    """Yield the rows of a Parquet or Arrow file, in which no time is finer than a microsecond."""
    number = 0
    try:
        schema, batches = _open_table(file, name, stored_bytes)
        features = _find_features(schema) if reading.class_names else {}
        for batch in _narrow_batches(batches, name, stored_bytes, reading):
            for start in range(0, len(batch), _CONVERTED_ROWS):
                for row in _to_rows(batch.slice(start, _CONVERTED_ROWS), name):
                    number += 1
                    yield Place(name, number, "row"), with_class_names(row, features)
    except MemoryError:
        raise limits.too_long(name) from None
    except pa.ArrowException as error:
        raise UnreadableError(f"Cannot read {name}: {error}. Repair it.") from error


def _open_table(
    file: IO[bytes], name: str, stored_bytes: int
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Return the schema and the batches of Parquet, an Arrow file or an Arrow stream."""
    magic = file.read(len(b"ARROW1"))
    file.seek(0)
    if magic == b"ARROW1":
        table = pa.ipc.open_file(file)
        return table.schema, map(table.get_batch, range(table.num_record_batches))
    if not magic.startswith(b"PAR1"):
        stream = pa.ipc.open_stream(file)
        return stream.schema, iter(stream)
    table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    groups = [table.metadata.row_group(number) for number in range(table.num_row_groups)]
    longest_row = _WIDEST_CHARACTER * limits.LONGEST_RECORD
    if any(group.total_byte_size > longest_row * group.num_rows > 0 for group in groups):
        raise limits.too_long(name)
    size = sum(group.total_byte_size for group in groups)
    limits.require_sane_expansion(name, size, stored_bytes)
    fitting_rows = _BATCH_BYTES * table.metadata.num_rows // max(1, size)
    batch_rows = max(1, min(_BATCH_ROWS, fitting_rows))
    return table.schema_arrow, table.iter_batches(batch_rows, use_threads=False)


def _find_features(schema: pa.Schema) -> dict[str, Any]:
    """Return what `datasets` wrote about the columns, if it wrote the file."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return described.get("info", {}).get("features", {})


def _narrow_batches(
    batches: Iterator[pa.RecordBatch], name: str, stored_bytes: int, reading: Reading
) -> Iterator[pa.Table]:
    """Yield the batches that have rows, with only the columns in use and no nanoseconds."""
    columns = None
    expanded_bytes = 0
    has_cut_times = False
    for batch in batches:
        if not len(batch):
            continue
        table = pa.Table.from_batches([batch])
        if columns is None:
            columns = _choose_columns(table, name, reading)
        table = table.select(columns)
        expanded_bytes += table.nbytes
        limits.require_sane_expansion(name, expanded_bytes, stored_bytes)
        if not has_cut_times:
            try:
                yield _cast_to_microseconds(table, may_cut=False)
                continue
            except pa.ArrowInvalid:
                has_cut_times = True
                reading.note("Cut times to whole microseconds in", name)
        yield _cast_to_microseconds(table, may_cut=True)


def _choose_columns(table: pa.Table, name: str, reading: Reading) -> list[str]:
    """Return the columns to read: all for rows, and otherwise those that may be the text."""
    names = table.schema.names
    if reading.wants_rows:
        return names
    sample = _to_rows(_cast_to_microseconds(table.slice(0, SAMPLE_ROWS), may_cut=True), name)
    # Any notice of the choice is given later, when it is made again among the columns read.
    field = choose_text_field(sample, name, Reading(reading.settings))
    column = field if field in names else field.partition(".")[0]
    is_certain = reading.settings.text_field is not None or plain(field) in SURE
    if is_certain or not reading.rules.finds_late_fields:
        return [column]
    empty = [other for other in names if not any(row[other] for row in sample)]
    return [column] + [other for other in empty if other != column and has_usual_name(other)]


def _to_rows(table: pa.Table, name: str) -> list[dict[str, Any]]:
    """Return the rows as Python objects."""
    try:
        rows = table.to_pylist()
    except (OverflowError, ValueError) as error:  # such as a date after the year 9999
        raise UnreadableError(
            f"Cannot read a cell of {name}: {error}. Repair it, or drop its column."
        ) from error
    for row in rows:
        for column, cell in row.items():
            # Some writers store strings as bare bytes. Those with zeros are images or hashes.
            if type(cell) is bytes and b"\0" not in cell:
                row[column] = cell.decode(errors="replace")
    return rows


def _cast_to_microseconds(table: pa.Table, may_cut: bool) -> pa.Table:
    """Return the table with times that Python can hold. Unless it `may_cut`, a loss is an error."""
    schema = pa.schema([_coarsen_field(field) for field in table.schema])
    if schema.equals(table.schema):
        return table
    return table.cast(schema, safe=not may_cut)


def _coarsen_field(field: pa.Field) -> pa.Field:
    """Return the field with microseconds in place of nanoseconds."""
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
