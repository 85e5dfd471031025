"""Make a benchmark's corpus from text files.

Each file, which may be gzipped, is a document. Copies and very long files are left out.
"""

import argparse
import gzip
import hashlib
import json
from itertools import accumulate
from pathlib import Path

LONGEST, HELD_OUT = 60_000, 400_000  # characters


def read(path: Path) -> str:
    data = path.read_bytes()
    return (gzip.decompress(data) if path.suffix == ".gz" else data).decode(errors="replace")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pattern", help="a glob within the folder, such as '**/*.py'")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    texts = {read(path) for path in args.folder.glob(args.pattern) if path.is_file()}
    kept = (text for text in texts if 0 < len(text) <= LONGEST)
    shuffled = sorted(kept, key=lambda text: hashlib.sha256(text.encode()).digest())
    cut = sum(size <= HELD_OUT for size in accumulate(map(len, shuffled)))
    args.out.mkdir(parents=True)
    for name, part in [("valid", shuffled[:cut]), ("train-0", shuffled[cut:])]:
        with gzip.open(args.out / f"{name}.jsonl.gz", "wt", encoding="utf-8") as lines:
            lines.writelines(json.dumps({"text": text}) + "\n" for text in part)
        print(f"{name}: {len(part):,} documents, {sum(map(len, part)):,} characters")
