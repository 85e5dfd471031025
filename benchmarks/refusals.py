"""How quickly input past each limit is refused, under a cap on memory. Needs Linux.

Files get 2 GB and numbers 8 GB. Name `files` or `numbers` to try only those.
"""

import argparse
import gzip
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

NUMBERS = [
    "--budget 1e308s",
    "--budget 1e-320s",
    "--budget 10s --deadline 1e308s",
    "--budget 10s --set model.width=10000000000",
    "--budget 10s --set optimizer.lr=1e308",
    "--budget 10s --set model.width=4096 --set model.layers=8",
    "--budget 5steps --set model.width=4096 --set model.layers=8",
    "--budget 5steps --set batch.size=1000000 --set data.length=512",
    "--budget 5steps --set model.layers=4096 --set data.length=8192",
]


def write_files(folder: Path) -> None:
    long = b"word " * 20_000_000
    (folder / "long.jsonl").write_bytes(b'{"text": "' + long + b'"}\n')
    (folder / "long.json").write_bytes(b'[{"text": "' + long + b'"}]')
    (folder / "long.csv").write_bytes(b'text\n"' + long.replace(b"word word ", b"word word\n"))
    pq.write_table(pa.table({"text": [long.decode()]}), folder / "long.parquet")
    (folder / "deep.json").write_bytes(b"[" * 5_000_000)
    (folder / "bomb.txt.gz").write_bytes(gzip.compress(b"a" * 10**8) * 100)
    with (
        zipfile.ZipFile(folder / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("a.txt", "w") as member,
    ):
        member.writelines([b"a" * 10**8] * 5)
    packed = b"text"
    for _ in range(9):
        packed = gzip.compress(packed)
    (folder / "layers.txt.gz").write_bytes(packed)


def time_refusal(words: list[str], folder: str, cap: int) -> None:
    start = time.perf_counter()
    result = subprocess.run(
        [sys.executable, "-m", "shoestring", *words, "--out", "out", "--set", "data.cache=cache"],
        cwd=folder,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (cap, cap)),
    )
    message = result.stderr.splitlines()[-1][:90]
    print(f"{time.perf_counter() - start:5.1f} s  exit {result.returncode}  {message}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=["files", "numbers"])
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as name:
        if only != "numbers":
            write_files(Path(name))
            for file in sorted(Path(name).iterdir()):
                time_refusal(["prepare", file.name], name, 2 * 10**9)
        if only != "files":
            for flags in NUMBERS:
                time_refusal(["train", "sample", *flags.split()], name, 8 * 10**9)
