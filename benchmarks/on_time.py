"""Does a deadline hold, and what do checkpoints cost?"""

import argparse
import json
import tempfile
from pathlib import Path

from measuring import SHOESTRING, measure

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="+")
    corpus = parser.parse_args().corpus
    with tempfile.TemporaryDirectory() as out:
        words = ["train", *corpus, "--budget", "1h", "--deadline", "60s", "--out", out]
        run = measure([*SHOESTRING, *words, "--json"], cold=True)
        lines = map(json.loads, Path(out, "metrics.jsonl").read_bytes().splitlines())
        rates = [line["plan"]["rate"] for line in lines if line["event"] == "update"]
    summary = json.loads(run.output)
    trained = summary["training_seconds"]
    print(
        f"{summary['status']} after {run.seconds:.1f}s, of which {trained:.1f}s training; "
        f"last rate {rates[-1]:.2%} of the peak; saving {summary['saving_seconds'] / trained:.1%} "
        "of the training time"
    )
