"""Records at the edge of what Python, or the reader's limits, can hold."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from shoestring import InputError
from shoestring.readers.context import Reading
from shoestring.readers.files import read_documents, read_rows
from shoestring.settings.schema import DataSettings


def rows_of(name, reading=None):
    reading = reading or Reading(DataSettings(), wants_rows=True)
    return [row for _, row in read_rows(Path(name), reading)]


def test_nanoseconds_are_read_without_pandas_types():
    when, nanoseconds = pa.timestamp("ns", "UTC"), 1_000_000_000_123_456_789
    columns = {
        "text": ["A text."],
        "at": pa.array([nanoseconds], when),
        "edits": pa.array([[nanoseconds]], pa.list_(when)),
        "meta": pa.array([{"took": 1500}], pa.struct({"took": pa.duration("ns")})),
    }
    pyarrow.parquet.write_table(pa.table(columns), "a.parquet")
    reading, time = (
        Reading(DataSettings(), wants_rows=True),
        datetime(2001, 9, 9, 1, 46, 40, 123456, UTC),
    )
    [row] = rows_of("a.parquet", reading)
    assert row == {"text": "A text.", "at": time, "edits": [time], "meta.took": timedelta(0, 0, 1)}
    assert type(row["at"]) is datetime
    assert reading.notices() == ["Cut times to whole microseconds in: a.parquet."]
    assert [*read_documents(Path("a.parquet"), Reading(DataSettings()))] == ["A text."]


def test_a_date_that_python_cannot_hold_is_refused_by_file():
    columns = {"text": ["A text."], "at": pa.array([10**15], pa.timestamp("ms"))}
    pyarrow.parquet.write_table(pa.table(columns), "a.parquet")
    with pytest.raises(InputError, match=r"a\.parquet.*drop its column"):
        rows_of("a.parquet")


@pytest.mark.parametrize("layout", ["[{}]", "[\n{}\n]", "{}\n", "{}"])
def test_the_limit_of_a_json_record_holds_in_every_layout(layout, monkeypatch):
    monkeypatch.setattr("shoestring.readers.limits.LONGEST_RECORD", 1000)
    record = {"text": "x" * 900}
    Path("a.json").write_text(layout.format(json.dumps(record)), "utf-8")
    assert rows_of("a.json") == [record]
    Path("a.json").write_text(layout.format(json.dumps(record | {"more": "y" * 120})), "utf-8")
    with pytest.raises(InputError, match="over 1,000 characters"):
        rows_of("a.json")


def test_a_line_past_the_limit_does_not_become_two_rows(monkeypatch):
    monkeypatch.setattr("shoestring.readers.limits.LONGEST_RECORD", 1000)
    monkeypatch.setattr("shoestring.readers.text.LONGEST_DOCUMENT", 300)
    Path("a.txt").write_text(f"Short.\n{'word ' * 400}\nShort.\n", "utf-8")
    with pytest.raises(InputError, match=r"a\.txt, line 2"):
        rows_of("a.txt")


def test_a_null_among_objects_adds_no_column():
    Path("a.jsonl").write_text('{"review": "One."}\nnull\n{"review": "Two."}\n', "utf-8")
    assert rows_of("a.jsonl") == [{"review": "One."}, {}, {"review": "Two."}]
