"""Does reading take time in proportion to the input, in flat memory? Needs Linux or macOS."""

import argparse
import csv
import json
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from measuring import measure

READ = """
import pathlib, sys, time
from shoestring.readers import columnar
from shoestring.readers.context import Reading
from shoestring.readers.files import read_documents
from shoestring.settings.schema import DataSettings
start = time.process_time()
count = sum(1 for _ in read_documents(pathlib.Path(sys.argv[1]), Reading(DataSettings())))
print(count, time.process_time() - start)
"""


def write(folder: Path, count: int) -> None:
    texts = (" ".join(f"word{n * k % 9973}" for k in range(50)) for n in range(count))
    rows = [{"id": n, "text": text} for n, text in enumerate(texts)]
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    (folder / "a.json").write_text(json.dumps(rows), "utf-8")
    with (folder / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *(row.values() for row in rows)])
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000, help="and ten times as many")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.write:  # in a process of its own, since a child's peak memory starts at its parent's
        sys.exit(write(args.write, args.rows))
    for rows in (args.rows, 10 * args.rows):
        with tempfile.TemporaryDirectory() as name:
            measure([__file__, "--rows", rows, "--write", name])
            for path in sorted(Path(name).iterdir()):
                run = measure(["-c", READ, path])
                count, seconds = map(float, run.output.split())
                memory = f"{run.peak_bytes / 1e6:.0f} MB"
                print(f"{path.suffix:9}{count:9,.0f} rows in {seconds:.2f} s of CPU, {memory}")
