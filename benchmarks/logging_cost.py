"""The time that default logging takes, against training's. python benchmarks/logging_cost.py"""

import tempfile
import time

import shoestring
from shoestring.engine.diagnostics import Watched
from shoestring.observers.console import ProgressDisplay
from shoestring.observers.files import MetricsFile

spent = []


def timed(function):
    def call(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        spent.append(time.perf_counter() - start)
        return result

    return call


if __name__ == "__main__":
    for kind, name in (
        (MetricsFile, "__call__"),
        (ProgressDisplay, "__call__"),
        (Watched, "_inspect"),
        (Watched, "_close_epoch"),
    ):
        setattr(kind, name, timed(getattr(kind, name)))
    with tempfile.TemporaryDirectory() as out:
        summary = shoestring.train("sample", "20s", out=out).summary
    print(f"{sum(spent) / summary['training_seconds']:.2%} over {summary['steps']} updates")
