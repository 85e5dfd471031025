"""A clock that stands still while the process does: asleep, stopped or frozen."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_INTERVAL, _LONGEST_GAP = 0.1, 0.5  # seconds


class Stopwatch:
    """A thread looks at the time often. A long gap in which nothing computed was a suspension.

    A slow update or a wait for data lets the thread run, or uses the processor, and so counts.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._suspended = 0.0
        self._seen = time.perf_counter(), time.process_time()

    def read(self) -> float:
        with self._lock:
            before, self._seen = self._seen, (time.perf_counter(), time.process_time())
            gap, computed = self._seen[0] - before[0], self._seen[1] - before[1]
            if gap > _LONGEST_GAP and computed < gap / 2:
                self._suspended += gap - min(computed, _INTERVAL)
            return self._seen[0] - self._suspended

    @contextmanager
    def running(self) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            while not done.wait(_INTERVAL):
                self.read()

        threading.Thread(target=beat, name="stopwatch", daemon=True).start()
        try:
            yield
        finally:
            done.set()
